//go:build long

package tests

import (
	"flag"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

var migrationScale = flag.Int("migration-scale", 1, "multiplies the sizes in TestMigration_LargeSlot; 5 gives 2M keys and 1M leases")

// latencyProbe charges one key in a loop.
type latencyProbe struct {
	limiter     string
	chargeCount int64
	maxLatency  time.Duration
	failures    []string
}

func startLatencyProbe(t *testing.T, s *testbed.Server, key string, stopped *atomic.Bool, running *sync.WaitGroup) *latencyProbe {
	probe, client := &latencyProbe{limiter: key + " fixed 1000000000 366d"}, connect(t, s)
	running.Go(func() {
		for ; !stopped.Load(); time.Sleep(time.Millisecond) {
			began := time.Now()
			if reply := say(client, "RL.CHECK "+probe.limiter); strings.HasPrefix(reply, "1 ") {
				probe.chargeCount++
			} else {
				probe.failures = append(probe.failures, reply)
			}
			probe.maxLatency = max(probe.maxLatency, time.Since(began))
		}
	})
	return probe
}

// sendInBatches sends the commands with indexes from first to first+count, and returns how many were allowed.
func sendInBatches(conn socket, first, count int, command func(index int) string) (allowedCount int) {
	const batchSize = 5000
	for sent := 0; sent < count; sent += batchSize {
		allowedCount += allowed(conn.exchange(pipeline(first+sent, min(batchSize, count-sent), command)))
	}
	return allowedCount
}

// The slot of the hash tag "foo" migrates to the second shard, and that of "bar" stays.
func TestMigration_LargeSlot(t *testing.T) {
	for _, test := range []struct {
		name        string
		size        int
		memoryBytes int
		// command adds an element. It is allowed once for "keys", and is idempotent otherwise.
		command string
		// usage, if set, is a command whose remaining count is 1000000000 less the number of elements.
		usage string
	}{
		{"keys", 400_000, 32 * mib, "RL.CHECK {foo}:%d fixed 1 366d", ""},
		{"pool", 180_000, 80 * mib, "RL.ACQUIRE {foo}:pool 1000000000 1d lease-%d", "RL.ACQUIRE {foo}:pool 1000000000 1d probe COST 0"},
		{"log with IDs", 100_000, 20 * mib, "RL.CHECK {foo}:log log 1000000000 1d KEEP 1d ID id-%d", "RL.PEEK {foo}:log log 1000000000 1d"},
	} {
		t.Run(test.name, func(t *testing.T) {
			size, memoryBytes := test.size**migrationScale, 64*mib+test.memoryBytes**migrationScale
			memoryFlag := fmt.Sprint("--max-memory=", memoryBytes/mib, "MiB")
			source, destination := startShard(t, memoryFlag), startShard(t, memoryFlag)
			command := func(index int) string { return fmt.Sprintf(test.command, index) }
			require.Equal(t, size, sendInBatches(dial(t, source.Addr), 0, size, command))
			residentBefore := resident(t, source, residentPeak)

			var stopped atomic.Bool
			var running sync.WaitGroup
			defer stopped.Store(true)
			probes := []*latencyProbe{
				startLatencyProbe(t, source, "{foo}:probe", &stopped, &running),
				startLatencyProbe(t, source, "{bar}:probe", &stopped, &running),
			}
			client, began := connect(t, source), time.Now()
			expect(t, client, "RL.SHARD ADD second "+destination.PeerAddr, "OK")
			// RL.SHARD STATUS would count all keys, so the test polls the slot map.
			const writesPerPoll = 20
			addedCount := 0
			for !strings.Contains(say(client, "CLUSTER NODES"), "8192-16383") {
				require.Less(t, time.Since(began), 3*time.Minute, "the migration has not finished")
				require.Equal(t, writesPerPoll, sendInBatches(dial(t, source.Addr), size+addedCount, writesPerPoll, command))
				addedCount += writesPerPoll
				time.Sleep(10 * time.Millisecond)
			}
			duration := time.Since(began)
			stopped.Store(true)
			running.Wait()
			sourcePeak, destinationPeak := resident(t, source, residentPeak), resident(t, destination, residentPeak)
			t.Logf("%d elements and %d more during %v; longest latency %v on the slot and %v on another",
				size, addedCount, duration, probes[0].maxLatency, probes[1].maxLatency)
			t.Logf("peak resident MiB of %d: source %d (%d before), destination %d",
				memoryBytes/mib, sourcePeak/mib, residentBefore/mib, destinationPeak/mib)

			require.Less(t, max(sourcePeak, destinationPeak), int64(memoryBytes)*6/5)
			for _, probe := range probes {
				require.Empty(t, probe.failures)
				require.Equal(t, probe.chargeCount, used(t, client, probe.limiter))
			}
			total := size + addedCount
			if test.usage == "" {
				require.Zero(t, sendInBatches(dial(t, destination.Addr), 0, total, command))
				return
			}
			expectedUsage := fmt.Sprintf("1 1000000000 %d # #", 1_000_000_000-total)
			expect(t, client, test.usage, expectedUsage)
			require.Equal(t, total, sendInBatches(dial(t, destination.Addr), 0, total, command))
			expect(t, client, test.usage, expectedUsage)
		})
	}
}
