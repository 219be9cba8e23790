package cluster

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
)

// passDigestPeriod has all replicas take a digest and compare it.
func passDigestPeriod(n *testNode) {
	time.Sleep(time.Duration(minDigestPeriod) * time.Microsecond)
	n.check("traffic")
	time.Sleep(time.Second)
}

func TestAReplicaThatDiffersFromTheMajorityStopsVotingUntilItIsEmptied(t *testing.T) {
	for _, role := range []string{"leader", "follower"} {
		runCluster(t, func(t *testing.T, c *testCluster) {
			wrong, sound := c.leader()
			if role == "follower" {
				wrong, sound[0] = sound[0], wrong
			}
			wrong.check("first")
			time.Sleep(time.Second)
			wrong.Local().Execute(&engine.Batch{Ops: []limiter.Op{checkOp("k")}}, engine.Mode{At: wrong.Local().Now()})
			passDigestPeriod(sound[0])
			requireOut := func() {
				status := wrong.Status()
				require.True(t, status.Self.Diverged, role)
				require.False(t, status.Ready, role)
				_, read := wrong.Read()
				require.Equal(t, limiter.NoLeader, read, role)
			}
			requireOut()
			require.EqualValues(t, testLimit-1, wrong.check("k").Remaining, "it forwards calls to a sound leader")
			require.False(t, sound[0].Status().Self.Diverged || sound[1].Status().Self.Diverged)

			wrong.stop()
			wrong.start()
			time.Sleep(time.Second)
			requireOut()
			sound[1].stop()
			require.NotEqual(t, limiter.OK, sound[0].check("other").Status, "it does not count towards a majority")

			wrong.stop()
			wrong.disk = newMemoryDisk()
			c.start()
			require.EqualValues(t, testLimit-2, wrong.check("k").Remaining)
		})
	}
}

func TestWhatHasExpiredMakesNoDifferenceBetweenReplicas(t *testing.T) {
	runCluster(t, func(t *testing.T, c *testCluster) {
		leader, others := c.leader()
		for i := range 100 {
			op := checkOp(fmt.Sprint(i))
			op.Rule.Window = limiter.Second
			leader.execute(op)
		}
		passDigestPeriod(leader)
		require.Positive(t, others[0].Local().Sweep(limiter.NoGrowth, func() {}))
		passDigestPeriod(leader)
		require.GreaterOrEqual(t, len(leader.machine.digests.latest()), 2)
		for _, n := range others {
			require.Equal(t, leader.machine.digests.latest(), n.machine.digests.latest())
		}
	})
}

func TestDigestsTakeAPercentOfTheTimeAndShareTheirBoundaries(t *testing.T) {
	for work := time.Microsecond; work < time.Hour; work = 3*work/2 + 1 {
		period := digestPeriod(work)
		require.GreaterOrEqual(t, time.Duration(period)*time.Microsecond, 99*work)
		require.Zero(t, digestPeriod(2*work)%period)
	}
}

func TestDigest_ComparedWithoutWrites(t *testing.T) {
	runCluster(t, func(t *testing.T, c *testCluster) {
		leader, _ := c.leader()
		leader.check("first")
		leader.Local().Execute(&engine.Batch{Ops: []limiter.Op{checkOp("k")}}, engine.Mode{At: leader.Local().Now()})
		time.Sleep(time.Duration(idleDigestInterval)*time.Microsecond + 3*time.Second)
		require.True(t, leader.Status().Self.Diverged)
	})
}
