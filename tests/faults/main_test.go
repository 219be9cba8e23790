//go:build long

package faults

import (
	"flag"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

var (
	firstSeed  = flag.Uint64("seed", 1, "the first seed")
	seedCount  = flag.Uint64("seeds", 1, "how many seeds to run, each on servers of its own")
	faultCount = flag.Int("faults", 0, "faults for each seed's cluster, and a tenth for each single node; 0 is every kind once")
	onlyFaults = flag.String("only", "", "strike only with the faults whose names match this regular expression")
	killCount  = flag.Int("kills", 2, "how often TestFailover kills the leader")
	soakFor    = flag.Duration("soak", 0, "how long TestSoak runs; 0 skips it")
)

// releaseBinary is the server as it ships, which TestMain built.
var releaseBinary string

func TestMain(m *testing.M) { testbed.Main(&releaseBinary, m.Run) }

var buildFaulty = sync.OnceValues(func() (string, error) { return testbed.Build(filepath.Dir(releaseBinary), "faults") })

// faultyBinary returns the server that has the hooks of internal/fault.
func faultyBinary(t *testing.T) string {
	path, err := buildFaulty()
	require.NoError(t, err)
	return path
}
