package cluster

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// committedChargeCount exceeds the one append that a blocked voter may have received.
const committedChargeCount = maxAppendEntries + 4

// rollBackVoter commits charges on the leader and one voter only, stops the leader, and restarts that voter with its log
// from before the charges. The two running nodes are then a majority that lacks them.
func rollBackVoter(c *testCluster) (leader *testNode, others []*testNode) {
	leader, others = c.leader()
	restored, lagging := others[0], others[1]
	copiedLastIndex, err := restored.disk.LastIndex()
	require.NoError(c.t, err)
	releaseDisk := lagging.disk.hold()
	for range committedChargeCount {
		require.True(c.t, leader.check("k").Allowed)
	}
	// With a snapshot, the leader reports the charges as applied immediately after a restart.
	c.await("the leader has taken a snapshot", func() bool { return leader.server.raft.Load().Snapshot().Error() == nil })
	time.Sleep(3 * pollEvery)
	leader.stop()
	restored.stop()
	releaseDisk()

	lastIndex, err := restored.disk.LastIndex()
	require.NoError(c.t, err)
	require.NoError(c.t, restored.disk.DeleteRange(copiedLastIndex+1, lastIndex))
	restored.start()
	time.Sleep(10 * time.Second)
	for _, n := range others {
		require.False(c.t, n.server.Elected(), "%s lacks committed entries", n.settings.ID)
		require.False(c.t, n.Status().Ready)
	}
	return leader, others
}

func TestCommitWatermark_ElectionWaitsForCompleteLog(t *testing.T) {
	runCluster(t, func(t *testing.T, c *testCluster) {
		_, others := rollBackVoter(c)
		c.start()
		require.EqualValues(t, testLimit-committedChargeCount-1, others[0].check("k").Remaining)
	})
}

func TestCommitWatermark_RestartAcceptsLoss(t *testing.T) {
	runCluster(t, func(t *testing.T, c *testCluster) {
		_, others := rollBackVoter(c)
		c.stop()
		for _, n := range others {
			n.start()
		}
		newLeader, _ := c.leader()
		require.True(t, newLeader.check("k").Allowed)
	})
}

// The returning node has applied more entries than the new history has, which must not prevent later elections.
func TestCommitWatermark_AbandonedHistoryDoesNotBlockElections(t *testing.T) {
	runCluster(t, func(t *testing.T, c *testCluster) {
		abandoned, others := rollBackVoter(c)
		c.stop()
		for _, n := range others {
			n.start()
		}
		newLeader, _ := c.leader()
		require.True(t, newLeader.check("k").Allowed)
		abandoned.start()
		time.Sleep(time.Second)

		newLeader.stop()
		newLeader.start()
		newLeader, _ = c.leader()
		require.True(t, newLeader.check("k").Allowed)
		require.True(t, abandoned.Status().Self.Diverged)
	})
}

func TestCommitWatermark_ComparesTermBeforeIndex(t *testing.T) {
	var watermark commitWatermark
	watermark.committed.raise(position{term: 3, index: 10})
	watermark.committed.raise(position{term: 2, index: 20})
	require.NoError(t, watermark.checkCandidateLog(position{term: 3, index: 10}))
	require.NoError(t, watermark.checkCandidateLog(position{term: 4, index: 9}))
	require.Error(t, watermark.checkCandidateLog(position{term: 3, index: 9}))
	require.Error(t, watermark.checkCandidateLog(position{term: 2, index: 14}))
}
