package cluster

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine/limiter"
)

// requireTimes checks that each running node's steady time is true, and its wall time so far ahead.
func requireTimes(t *testing.T, c *testCluster, wall limiter.Micros) {
	t.Helper()
	for _, n := range c.nodes {
		if n.Node != nil {
			ahead := n.config.Clock.Now() - n.Elapsed()
			require.InDelta(t, 0, int64(ahead), float64(limiter.Millisecond), n.settings.ID)
			require.InDelta(t, int64(wall), int64(ahead+n.Local().WallOffset()), float64(limiter.Millisecond), n.settings.ID)
		}
	}
}

func TestOneWrongClockInfectsNobody(t *testing.T) {
	for _, skew := range []limiter.Micros{365*limiter.Day + 7*limiter.Hour, -8 * limiter.Hour} {
		runEmpty(t, func(t *testing.T, c *testCluster) {
			c.addFounders()
			founder := c.nodes[0]
			founder.skew.Store(int64(skew))
			c.start()
			leader, _ := c.leader()
			require.Same(t, founder, leader)
			requireTimes(t, c, 0)

			c.nodes[1].stop()
			time.Sleep(15 * time.Second)
			requireTimes(t, c, 0)
		})
	}
}

func TestOfTwoClocksAtStartUpTheEarlierCounts(t *testing.T) {
	runCluster(t, func(t *testing.T, c *testCluster) {
		leader, others := c.leader()
		others[0].stop()
		leader.check("k") // With the longer log, it must win the next election.
		c.stop()
		leader.skew.Store(int64(limiter.Day))
		leader.start()
		others[0].start()
		c.await("both are ready", func() bool { return others[0].Status().Ready })
		requireTimes(t, c, 0)
	})
}

func TestWallTimeFollowsTheMajorityAndSteadyTimeDoesNot(t *testing.T) {
	runCluster(t, func(t *testing.T, c *testCluster) {
		_, others := c.leader()
		for _, skew := range []limiter.Micros{7 * limiter.Hour, -limiter.Hour} {
			for _, n := range others {
				n.skew.Store(int64(skew))
			}
			time.Sleep(15 * time.Second)
			requireTimes(t, c, skew)
		}
	})
}
