package sim

import (
	"flag"
	"fmt"
	"log/slog"
	"os"
	"regexp"
	"runtime"
	"runtime/debug"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/workload"
)

// A world has few faults, so that a failure has a short schedule and the checkers short histories.
const faultsPerWorld = 80

var (
	firstSeed  = flag.Uint64("seed", 1, "the first world's seed; each further world has the next")
	faultCount = flag.Int("faults", 0, "how many faults to strike with in all; 0 is as many as CI has time for")
	onlyFaults = flag.String("only", "", "strike only with the faults whose names match this regular expression")
	logLines   = flag.Int("log-lines", 60, "how much of the servers' log a failure shows")
	logLevel   slog.Level
)

func TestMain(m *testing.M) {
	flag.TextVar(&logLevel, "log-level", slog.LevelInfo, "debug adds all that Raft says to the log that a failure shows")
	// Little can run at once on virtual time, so more threads would mostly wake each other. -cpu overrides this.
	runtime.GOMAXPROCS(1)
	debug.SetGCPercent(400)
	os.Exit(m.Run())
}

// detectingRaces reports whether the race detector is on, which makes a fault ten times as dear.
func detectingRaces() bool {
	info, _ := debug.ReadBuildInfo()
	return slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

func TestSimulatedClusters(t *testing.T) {
	simulate(t, simulationConfig{kinds: slices.Concat(catalogue, memberChanges, raftFaults), faultCount: 1})
}

// Without -faults, only the faults that depend on the cluster's size run. long_test.go runs all.
func TestSimulatedFiveNodes(t *testing.T) {
	if *faultCount == 0 && detectingRaces() {
		t.Skip("it takes a minute under the race detector, which TestSimulatedClusters runs the same code under; -faults runs it")
	}
	kinds := slices.Concat(raftFaults, memberChanges)
	if *faultCount > 0 {
		kinds = append(kinds, catalogue...)
	}
	simulate(t, simulationConfig{kinds: kinds, clusterSize: 5, faultCount: 1})
}

// A fault among three shards takes about ten times the CPU, so without -faults only shardFaults and one fault of
// the catalogue run. long_test.go runs all.
func TestSimulatedShards(t *testing.T) {
	if *faultCount == 0 && (testing.Short() || detectingRaces()) {
		t.Skip("it takes several seconds, or minutes under the race detector; -faults runs it")
	}
	kinds := append(slices.Clone(shardFaults), killLeader)
	if *faultCount > 0 {
		kinds = slices.Concat(catalogue, shardFaults)
	}
	simulate(t, simulationConfig{kinds: kinds, sharded: true, faultCount: 1})
}

// simulationConfig selects the faults and the topology for simulate. The fields are those of run.
type simulationConfig struct {
	kinds       []kind
	faultCount  int
	clusterSize int
	sharded     bool
}

// simulate runs simulations with consecutive seeds until config.faultCount faults, or -faults, have been injected.
// Each run injects every kind at least once.
func simulate(t *testing.T, config simulationConfig) {
	filter := regexp.MustCompile(*onlyFaults)
	kinds := slices.DeleteFunc(config.kinds, func(k kind) bool { return !filter.MatchString(k.name) })
	if len(kinds) == 0 {
		t.Skip("-only matches none of its faults")
	}
	goal, name := *faultCount, t.Name()
	switch {
	case goal > 0:
	case testing.Short() || detectingRaces():
		goal = 1 // The shortest schedule has every kind once.
	default:
		goal = config.faultCount
	}

	total, seed := workload.NewTally(nil), *firstSeed
	var simulated time.Duration
	for struck := 0; struck < goal; struck, seed = total.Total(workload.FaultsHeading), seed+1 {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			r := run{
				seed: seed, kinds: kinds, sharded: config.sharded, clusterSize: config.clusterSize,
				faults: min(faultsPerWorld, goal-struck), tally: workload.NewTally(total),
			}
			if err := r.do(t); err != nil {
				// -faults adds kinds to some tests, which changes the schedule, so it is printed only if it is needed.
				flags := fmt.Sprintf("-seed %d -only '%s'", seed, *onlyFaults)
				if *faultCount > 0 || config.faultCount > 1 {
					flags += fmt.Sprint(" -faults ", r.faults)
				}
				t.Errorf("%v\nTo run it again: go test -tags long ./tests/sim -run %s %s", err, name, flags)
			}
			simulated += r.simulated
		})
		require.Greater(t, total.Total(workload.FaultsHeading), struck, "the world struck with no fault")
	}
	calls := total.Total(string(workload.Answered)) + total.Total(string(workload.Refused)) + total.Total(string(workload.Unknown))
	t.Logf("%d faults and %d calls, in %v of virtual time over seeds %d to %d:%v",
		total.Total(workload.FaultsHeading), calls, simulated.Round(time.Second), *firstSeed, seed-1, total)
}
