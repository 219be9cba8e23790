package memory

import (
	"testing"

	"github.com/stretchr/testify/require"
)

const mib = 1 << 20

func TestDataMeter_ExcludesConnections(t *testing.T) {
	// Each case is two polls of a process with 50 MiB of data. 28 MiB of connections are 12 of heap and 16 of stacks.
	type poll struct {
		heap        heap
		connections connectionUsage
	}
	open := poll{heap{cycles: 1, live: 62 * mib, stacks: 16 * mib}, connectionUsage{peakBytes: 28 * mib}}
	for name, second := range map[string]poll{
		"open":                         {heap{cycles: 2, live: 62 * mib, stacks: 16 * mib}, connectionUsage{peakBytes: 28 * mib}},
		"closed during the collection": {heap{cycles: 2, live: 62 * mib, stacks: 16 * mib}, connectionUsage{}},
	} {
		var meter dataMeter
		meter.update(&open.heap, open.connections)
		require.True(t, meter.update(&second.heap, second.connections), name)
		require.EqualValues(t, 50*mib, meter.latest.dataBytes, name)
	}
}

func TestDataMeter_ChargesUnreservedMemoryToConnections(t *testing.T) {
	var closed dataMeter
	closed.update(&heap{cycles: 1, live: 55 * mib}, connectionUsage{retainedBytes: 5 * mib})
	require.Equal(t, measurement{dataBytes: 50 * mib, unavailableBytes: 55 * mib}, closed.latest)

	var grownStacks dataMeter
	grownStacks.update(&heap{cycles: 1, live: 59 * mib, stacks: 60 * mib}, connectionUsage{peakBytes: 30 * mib})
	require.Equal(t, measurement{dataBytes: 50 * mib, unavailableBytes: 89 * mib}, grownStacks.latest)
}

func TestDataMeter_DropsAnOldPeak(t *testing.T) {
	var meter dataMeter
	meter.update(&heap{cycles: 1, live: 50 * mib}, connectionUsage{})
	require.False(t, meter.update(&heap{cycles: 1, live: 50 * mib}, connectionUsage{peakBytes: 28 * mib}))
	meter.update(&heap{cycles: 2, live: 78 * mib}, connectionUsage{})
	require.EqualValues(t, 50*mib, meter.latest.dataBytes)
	meter.update(&heap{cycles: 3, live: 70 * mib}, connectionUsage{})
	require.EqualValues(t, 70*mib, meter.latest.dataBytes)
	require.EqualValues(t, 50*mib, meter.getConfirmed().dataBytes)
}

func TestGauge_ConfirmsPressureOnlyWithManyConnections(t *testing.T) {
	gauge := &Gauge{Limit: 128 * mib}
	meter := &dataMeter{latest: measurement{dataBytes: gauge.RefusalBytes()}}
	require.False(t, gauge.needsConfirmation(meter))
	meter.latestPeakBytes = 28 * mib
	require.True(t, gauge.needsConfirmation(meter))
	gauge.level.Store(uint32(Short))
	require.False(t, gauge.needsConfirmation(meter), "the pressure is already confirmed")
}
