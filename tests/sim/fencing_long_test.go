//go:build long

package sim

import (
	"testing"

	"github.com/stretchr/testify/require"
)

var directoryFaults = []directoryFault{
	rollBackMain,
	{"main rolled back to before the first addition", 0, 0},
	{"shard rolled back by one addition", 1, 1},
	{"shard rolled back to before its addition", 1, 0},
	{"main wiped", 0, wipedDirectory},
	{"shard wiped", 2, wipedDirectory},
}

func TestSimulatedDirectoryFaults(t *testing.T) {
	for index := range max(*faultCount, len(directoryFaults)) {
		f := directoryFaults[index%len(directoryFaults)]
		t.Run(f.name, func(t *testing.T) { require.NoError(t, f.simulate(t, *firstSeed+uint64(index))) })
	}
}
