package shard

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/cluster"
	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/node"
	"github.com/limitkv/limitkv/internal/slots"
)

func (s *migrationShard) GetClusterID() string { return s.clusterID }

func TestComputeFence(t *testing.T) {
	firstHalf := []slots.Range{slots.Part(0, 2)}
	for _, test := range []struct {
		name      string
		editNote  func(*note)
		owned     []slots.Range
		clusterID string
		expected  node.FenceState
	}{
		{"current", func(*note) {}, firstHalf, "c1", node.FenceNone},
		{"extra slots", func(*note) {}, []slots.Range{slots.All}, "c1", node.FenceStale},
		{"missing slots", func(*note) {}, []slots.Range{slots.Part(0, 4)}, "c1", node.FenceStale},
		{"migrating slots", func(n *note) { n.Map.Move = &move{slots.Part(1, 4), keeperID, 2} },
			[]slots.Range{slots.Part(0, 4)}, "c1", node.FenceNone},
		{"same slots after missed migrations", func(n *note) { n.Map.Shards[0].LastMove = 4 }, firstHalf, "c1", node.FenceStale},
		{"superseded", func(n *note) { n.Superseded = true }, firstHalf, "c1", node.FenceStale},
		{"recovered", func(*note) {}, firstHalf, "other", node.FenceRecovered},
		{"replaced", func(n *note) { n.Unlisted = true }, firstHalf, "other", node.FenceUnlisted},
		{"removed", func(n *note) { n.Self = 9 }, nil, "other", node.FenceRemoved},
		{"predates its removal", func(n *note) { n.Self = 9 }, firstHalf, "other", node.FenceStale},
		{"joining", func(n *note) { *n = note{Self: 9, Map: n.Map, Joining: true} }, nil, "other", node.FenceNone},
	} {
		t.Run(test.name, func(t *testing.T) {
			member := &loneMember{engine: engine.New()}
			require.NoError(t, reshard(member, engine.Realigning(3, test.owned)))
			n := halves()
			test.editNote(n)
			require.Equal(t, test.expected, computeFence(n, member.engine.Ownership(), test.clusterID).State)
		})
	}
}

func TestFencing_LateAnnouncementFencesMain(t *testing.T) {
	withKeeper(t, halves().encode(), awaitingShard{}, func(t *testing.T, r *Router) {
		require.Equal(t, limiter.OK, check(r, "bar"))
		later := halves()
		later.Map.Version++
		r.handle(encode(&question{Kind: askAnnounce, Note: later}))
		time.Sleep(2 * idlePause)

		require.Equal(t, limiter.NoLeader, check(r, "bar"))
		require.ErrorContains(t, r.CheckFence(), "RL.SHARD ADD main")
		require.True(t, noteOf(r.Local().Ownership()).Superseded, "the fence is not in the log")
	})
}

func TestFencing_ProvisionalAnnouncement(t *testing.T) {
	for listedCluster, expected := range map[string]node.FenceState{"c1": node.FenceStale, "other": node.FenceNone} {
		withMigrationCluster(t, format.V3, format.V3, func(c *migrationCluster) {
			announced := halves()
			announced.Map.Shards[0].Cluster = listedCluster
			c.source.router.handle(encode(&question{Kind: askAnnounce, Note: announced, Provisional: true}))
			time.Sleep(2 * idlePause)
			require.Equal(t, expected, c.source.router.fencing.GetFence().State, "listed cluster %s", listedCluster)
		})
	}
}

func TestFencing_RemovedShardDoesNotFenceNewCluster(t *testing.T) {
	for ownID, expectsAnnouncement := range map[shardID]bool{2: true, 9: false} {
		stored := halves()
		stored.Self = ownID
		stored.Map.Shards[0].Cluster = "lost"
		stored.Map.Shards[0].Peers = []string{"main:7001"}
		withKeeper(t, stored.encode(), awaitingShard{}, func(t *testing.T, r *Router) {
			announcement := r.fencing.BuildAnnouncement(cluster.PolledNode{Address: "main:7001", ExpectedCluster: "lost", Cluster: "new"})
			require.Equal(t, expectsAnnouncement, announcement != nil, "shard %d", ownID)
		})
	}
}

// closeCountingShard counts the calls of Close.
type closeCountingShard struct {
	awaitingShard
	closeCount *atomic.Int64
}

func (s closeCountingShard) Close() { s.closeCount.Add(1) }

func TestRouter_ClosesConnectionToReplacedCluster(t *testing.T) {
	other := closeCountingShard{closeCount: new(atomic.Int64)}
	withKeeper(t, halves().encode(), other, func(t *testing.T, r *Router) {
		later := &note{Self: keeperID, Map: *r.current().Map.next()}
		r.learn(later)
		synctest.Wait()
		require.Zero(t, other.closeCount.Load())

		later = &note{Self: keeperID, Map: *later.Map.next()}
		later.Map.Shards[1].Cluster = "replacement"
		r.learn(later)
		synctest.Wait()
		require.EqualValues(t, 1, other.closeCount.Load())
	})
}

func TestNote_IsInLastRemovalStep(t *testing.T) {
	n := halves()
	n.Self = 2
	n.Map.Shards[1].Leaving = true
	n.Map.Move = &move{slots.Part(3, 4), 2, keeperID}
	require.False(t, n.isInLastRemovalStep())
	n.Map.Move.Slots = slots.Part(1, 2)
	require.True(t, n.isInLastRemovalStep())
}

func TestBackup_FailsOnStaleMainThatIsNotYetFenced(t *testing.T) {
	withMigrationCluster(t, format.V3, format.V3, func(c *migrationCluster) {
		c.addDestination()
		c.requireMigrated()
		later := c.source.router.current().Map.next()
		later.Moves++
		later.Move = &move{slots.Part(1, 4), keeperID, 2}
		later.finishMove()
		require.NoError(t, c.destination.router.storeMap(later))
		require.NoError(t, reshard(c.destination, engine.Realigning(later.Moves, later.Shards[1].Slots)))

		_, err := c.source.router.Backup()
		require.ErrorContains(t, err, "shard second has the slots")
	})
}

func TestFormatVersion_RecoveryRefusesOlderMain(t *testing.T) {
	withMigrationCluster(t, format.V2, format.V2, func(c *migrationCluster) {
		c.addDestination()
		c.requireMigrated()
		r := c.source.router
		later := r.current().Map.next()
		later.FormatVersion = format.V3
		require.NoError(t, r.storeMap(later))
		own, err := r.describe(nil, false)
		require.NoError(t, err)
		require.ErrorContains(t, r.coordinator.addToRecoveredKeeper(node.KeeperName, &own, &own), "uses format version 2")
	})
}

func TestFormatVersion_AddRefusesOlderShard(t *testing.T) {
	withMigrationCluster(t, format.V3, format.V2, func(c *migrationCluster) {
		require.ErrorContains(t, c.source.router.coordinator.add("second", "second:7001"), "uses format version 2")
	})
}

func TestFormatVersion_RisesWithLastShard(t *testing.T) {
	withMigrationCluster(t, format.V2, format.V2, func(c *migrationCluster) {
		c.addDestination()
		c.source.upgradeFormat()
		time.Sleep(time.Second)
		require.Equal(t, format.V2, c.source.router.MinFormatVersion())
		c.destination.upgradeFormat()
		c.waitUntil("both shards report format 3", func() bool {
			return c.source.router.MinFormatVersion() == format.V3 && c.destination.router.MinFormatVersion() == format.V3
		})
	})
}

func (m *loneMember) upgradeFormat() {
	m.writing.Lock()
	defer m.writing.Unlock()
	m.engine.Upgrade(format.V3)
}

func TestExpansion_SecondShardWaitsForUnsplitBatches(t *testing.T) {
	withMigrationCluster(t, format.V3, format.V3, func(c *migrationCluster) {
		r := c.source.router
		r.unsplitBatchCount.Add(1)
		var shardCountDuringBatch atomic.Int64
		var wasSplitting atomic.Bool
		time.AfterFunc(testTimeout/2, func() {
			shardCountDuringBatch.Store(int64(len(r.List())))
			wasSplitting.Store(!r.current().isSingleShard())
			r.unsplitBatchCount.Add(-1)
		})
		c.addDestination()
		require.EqualValues(t, 1, shardCountDuringBatch.Load())
		require.True(t, wasSplitting.Load())
		require.False(t, r.current().Map.Expanding)
	})
}
