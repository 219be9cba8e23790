package cluster

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/format"
)

// runMixed runs a test on three nodes, of which the last supports only V1.
func runMixed(t *testing.T, test func(t *testing.T, c *testCluster, old *testNode)) {
	runEmpty(t, func(t *testing.T, c *testCluster) {
		c.addFounders()
		c.nodes[2].settings.supports = format.V1
		c.start()
		test(t, c, c.nodes[2])
	})
}

func (n *testNode) restartAsLatest() {
	n.stop()
	n.settings.supports = format.Latest
	n.start()
}

func requireVersion(t *testing.T, c *testCluster, want format.Version) {
	t.Helper()
	time.Sleep(3 * time.Second)
	for _, n := range c.nodes {
		if n.Node != nil {
			require.Equal(t, want, n.Status().Version, n.settings.ID)
			require.Equal(t, want, orV1(format.Version(n.disk.format.Load())), n.settings.ID)
		}
	}
}

func TestTheVersionRisesOnlyWhenEveryMemberIsUpAndSupportsIt(t *testing.T) {
	runMixed(t, func(t *testing.T, c *testCluster, old *testNode) {
		requireVersion(t, c, format.V1)
		require.Equal(t, format.V1, c.nodes[0].Status().Members[2].Supports)
		require.Equal(t, format.Latest, c.nodes[0].Status().Members[1].Supports)

		// This member is added, but never gets as far as a vote.
		joiner := c.add(nil)
		joiner.settings.supports = format.V1
		joiner.start()
		release := joiner.disk.hold()
		defer release()
		require.NoError(t, old.AddMember("n4", "n4:1"))
		old.restartAsLatest()
		requireVersion(t, c, format.V1)
		require.False(t, old.Status().Members[3].Voter)
		release()
		joiner.stop()
		requireVersion(t, c, format.V1)
		joiner.restartAsLatest()
		requireVersion(t, c, format.Latest)
	})
}

func TestAnOldNodeCanNeitherJoinNorCallAnUpgradedCluster(t *testing.T) {
	runCluster(t, func(t *testing.T, c *testCluster) {
		joiner, wiped := c.add(nil), c.nodes[2]
		joiner.settings.supports = format.V1
		joiner.start()
		require.ErrorContains(t, c.nodes[0].AddMember("n4", "n4:1"), "supports format version 1")

		wiped.stop()
		wiped.disk, wiped.settings.supports = newMemoryDisk(), format.V1
		wiped.start()
		require.Equal(t, limiter.NoLeader, wiped.check("k").Status)
		require.Empty(t, wiped.Status().Members)
	})
}

func TestOnlyTheGroupThatNeedsTheUpgradeIsRefused(t *testing.T) {
	runMixed(t, func(t *testing.T, c *testCluster, old *testNode) {
		first := checkOp("k")
		first.More = true
		pipeline := []limiter.Op{checkOp("k"), first, needsV2("other"), checkOp("k")}
		results := c.nodes[1].execute(pipeline...)
		require.EqualValues(t, testLimit-1, results[0].Remaining)
		require.Equal(t, limiter.UpgradeNeeded, results[1].Status)
		require.Equal(t, limiter.UpgradeNeeded, results[2].Status)
		require.EqualValues(t, testLimit-2, results[3].Remaining)

		// A node that is still at V1 only because it is behind does not refuse.
		behind := c.nodes[1]
		defer behind.disk.hold()()
		old.restartAsLatest()
		c.await("the version rises", func() bool { return old.Status().Version == format.Latest })
		require.Equal(t, format.V1, behind.Status().Version)
		require.EqualValues(t, testLimit-3, behind.execute(needsV2("k"))[0].Remaining)
	})
}

func TestACallThatCannotBeDecodedIsKeptFromTheLog(t *testing.T) {
	runMixed(t, func(t *testing.T, c *testCluster, _ *testNode) {
		leader, _ := c.leader()
		sound := encodeOps(checkOp("k"))
		calls := [][]byte{append(encodeOps(checkOp("k")), 0xff), encodeOps(checkOp("k"), needsV2("k")), sound}
		for number, resent := range []bool{false, true} {
			answer := leader.decider.decide(&Batch{Lane: 1, Number: uint64(number), Resent: resent, Calls: calls})
			require.Equal(t, Decided, answer.Outcome)
			require.Empty(t, answer.Results[0])
			require.Empty(t, answer.Results[1])
			require.NotEmpty(t, answer.Results[2])
		}
		require.EqualValues(t, testLimit-3, leader.check("k").Remaining)
	})
}
