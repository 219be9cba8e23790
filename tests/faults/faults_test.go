//go:build long

package faults

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
	"github.com/limitkv/limitkv/tests/workload"
)

func TestClusterUnderFaults(t *testing.T) {
	forEachSeed(t, func(t *testing.T, seed uint64, total *workload.Tally) {
		endure(newClusterRig(t, seed), clusterFaults, *faultCount, total)
	})
}

func TestSingleNodeUnderFaults(t *testing.T) {
	forEachSeed(t, func(t *testing.T, seed uint64, total *workload.Tally) {
		for i, fsync := range []string{"everysec", "always"} {
			t.Run(fsync, func(t *testing.T) {
				endure(newSingleRig(t, 2*seed+uint64(i), fsync), singleFaults, *faultCount/10, total)
			})
		}
	})
}

// forEachSeed runs the seeds in parallel, and prints what they have counted together.
func forEachSeed(t *testing.T, run func(t *testing.T, seed uint64, total *workload.Tally)) {
	t.Parallel()
	total := workload.NewTally(nil)
	t.Cleanup(func() { t.Log(total) })
	for seed := *firstSeed; seed < *firstSeed+*seedCount; seed++ {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			t.Parallel()
			run(t, seed, total)
		})
	}
}

// endure takes a rig through a schedule under load, and checks all that the clients saw.
func endure(r *rig, kinds []kind, count int, total *workload.Tally) {
	t, rounds := r.t, schedule(r.random, kinds, count)
	require.NotEmpty(t, rounds, "-only matches no fault")
	r.heal()
	l := startLoad(r, workload.NewTally(total))
	for _, faults := range rounds {
		round(faults).play(r, l)
	}
	require.NoError(t, testbed.Await(l.Covered))
	l.Stop()

	c := &caller{server: r.members[0].Server}
	defer c.hangUp()
	restartUnderWrongClocks(r, c)
	require.NoError(t, l.Audit(c.send, testbed.Await))

	assert.NoError(t, l.Verify(t.ArtifactDir()))
	if r.clustered() && *onlyFaults == "" { // A few faults need not leave any call in doubt.
		assert.Contains(t, l.Tally.Under(string(workload.Unknown)), workload.Uncertain)
		assert.Contains(t, l.Tally.Under(workload.CommandsHeading), workload.RepeatAfterUnknown)
	}
}

// restartUnderWrongClocks kills everything twice. At a whole start, TIME follows the wall clock at
// once. Steady time does not go back with it, which would prolong every limit. It may step forward,
// so this comes after the short windows' history.
func restartUnderWrongClocks(r *rig, c *caller) {
	restart := func(offset time.Duration) {
		r.killMembers()
		for _, n := range r.members {
			n.set("clock", offset.String())
		}
		r.startMembers()
		assert.WithinDuration(r.t, time.Now().Add(offset), c.serverTime(r.t), time.Minute)
	}
	const wait = 3
	c.insist(r.t, words("RL.CHECK stamp log 1 1d")...)
	restart(-time.Hour)
	left := time.Duration(c.insist(r.t, words("RL.PEEK stamp log 1 1d")...)[wait]) * time.Millisecond
	assert.LessOrEqual(r.t, left, 24*time.Hour)
	assert.Greater(r.t, left, 24*time.Hour-2*testbed.Patience)
	restart(time.Hour)
}
