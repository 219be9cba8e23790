//go:build long

package sim

import (
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/tests/workload"
)

func TestLongSimulation_ThreeNodes(t *testing.T) {
	simulate(t, simulationConfig{kinds: slices.Concat(catalogue, memberChanges, raftFaults), faultCount: 480})
}

func TestLongSimulation_FiveNodes(t *testing.T) {
	simulate(t, simulationConfig{kinds: slices.Concat(catalogue, memberChanges, raftFaults), clusterSize: 5, faultCount: 80})
}

func TestLongSimulation_Shards(t *testing.T) {
	simulate(t, simulationConfig{kinds: slices.Concat(catalogue, shardFaults), sharded: true, faultCount: 1})
}

func TestTheGlobalBoundCanFail(t *testing.T) {
	for name, c := range map[string]struct {
		sabotage   sabotage
		objections []error
	}{
		"blocks are larger than their charges": {sabotage{forge: func(r *limiter.Result) { r.Granted *= 4 }}, []error{errNotCharged, errWindowExceeded, errSpanExceeded}},
		"blocks outlive their windows":         {sabotage{forge: func(r *limiter.Result) { r.Reset += limiter.Second }}, []error{errWindowExceeded}},
		"blocks outlive their second":          {sabotage{slowdown: 3}, []error{errBlockTooOld}},
	} {
		t.Run(name, func(t *testing.T) {
			const worlds, faults = 20, 3
			missing := c.objections
			for seed := *firstSeed; seed < *firstSeed+worlds && len(missing) > 0; seed++ {
				tally := workload.NewTally(nil)
				r := regionRun{run: run{seed: seed, faults: faults, tally: tally}, sabotage: c.sabotage, history: globalHistory{tally: tally}}
				err := r.do(t)
				missing = slices.DeleteFunc(missing, func(objection error) bool { return errors.Is(err, objection) })
			}
			require.Empty(t, missing)
		})
	}
}
