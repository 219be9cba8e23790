package cluster

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
)

func TestALoneNodeFoundsAClusterOnlyFromASeedAndRejoinsWhenWiped(t *testing.T) {
	runEmpty(t, func(t *testing.T, c *testCluster) {
		founder := c.add(map[string]string{"n1": "n1:1"})
		founder.start()
		require.Equal(t, limiter.NoLeader, founder.check("k").Status)

		founder.stop()
		founder.disk = newMemoryDisk()
		founder.disk.seed = engine.New()
		c.start()
		for range 2 {
			joiner := c.add(nil)
			joiner.start()
			require.NoError(t, founder.AddMember(joiner.settings.ID, joiner.network.address))
		}
		c.start()
		require.EqualValues(t, testLimit-1, founder.check("k").Remaining)

		founder.stop()
		founder.disk = newMemoryDisk()
		c.start()
		require.EqualValues(t, testLimit-2, founder.check("k").Remaining)
	})
}

func TestPressureIsTheWorstAmongTheMembersThatAreUp(t *testing.T) {
	runCluster(t, func(t *testing.T, c *testCluster) {
		leader, others := c.leader()
		full := others[0]
		full.pressure.Store(uint32(limiter.NoGrowth))
		time.Sleep(2 * pollEvery)
		for _, n := range c.nodes {
			require.Equal(t, limiter.NoGrowth, n.Node.Pressure())
		}
		require.Equal(t, limiter.OutOfMemory, leader.check("k").Status)

		full.stop()
		time.Sleep(3 * pollEvery)
		require.Equal(t, limiter.OK, leader.check("k").Status)
	})
}

func TestAskReturnsTheAnswersOfTheOtherMembersThatGiveOne(t *testing.T) {
	runCluster(t, func(t *testing.T, c *testCluster) {
		for _, n := range c.nodes[:2] {
			n.AnswerWith(func(question []byte) []byte { return append(question, n.settings.ID...) })
		}
		require.Equal(t, [][]byte{[]byte("who? n2")}, c.nodes[0].Ask([]byte("who? ")))
		require.Len(t, c.nodes[2].Ask(nil), 2)
	})
}

func TestPoliciesAreCurrentWhileAFollowerHasWhatTheLeaderHadAMomentAgo(t *testing.T) {
	runCluster(t, func(t *testing.T, c *testCluster) {
		leader, others := c.leader()
		stalled := others[0]
		defer stalled.disk.hold()()
		leader.check("k")
		time.Sleep(2 * staleAfter)
		require.True(t, stalled.PoliciesCurrent(), "it is behind in the log, but not in its policies")

		ban := limiter.Op{Kind: limiter.Configure, Change: (&policy.Change{Verb: policy.Ban, Key: []byte("k")}).Append(nil)}
		require.Equal(t, limiter.OK, leader.execute(ban)[0].Status)
		time.Sleep(staleAfter + pollEvery)
		require.False(t, stalled.PoliciesCurrent())
		require.True(t, leader.PoliciesCurrent() && others[1].PoliciesCurrent())

		leader.stop()
		time.Sleep(staleAfter + pollEvery)
		require.False(t, others[1].PoliciesCurrent(), "it has no leader")
	})
}
