package cluster

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"
)

func TestAnEntryIsSentWhileTheLeaderWritesItAndAppliedOnlyAfterwards(t *testing.T) {
	runCluster(t, func(t *testing.T, c *testCluster) {
		leader, _ := c.leader()
		r := leader.server.raft.Load()
		before, release := r.LastIndex(), leader.disk.hold()
		defer release()
		go leader.check("k")
		time.Sleep(time.Second / 2)
		require.Equal(t, before+1, r.CommitIndex(), "Raft takes it for committed")
		for _, n := range c.nodes {
			stored, err := n.disk.LastIndex()
			require.NoError(t, err)
			require.Equal(t, n != leader, stored > before)
			require.LessOrEqual(t, n.machine.applied.Load(), before)
		}

		release()
		time.Sleep(time.Second)
		for _, n := range c.nodes {
			require.Equal(t, before+1, n.machine.applied.Load())
		}
	})
}

func TestEveryOtherUseOfTheStoreWaitsForTheLeadersWrite(t *testing.T) {
	command := &raft.Log{Index: 1, Type: raft.LogCommand}
	for name, use := range map[string]func(*overlapStore) error{
		"term":   func(s *overlapStore) error { return s.SetUint64([]byte("term"), 2) },
		"vote":   func(s *overlapStore) error { return s.Set([]byte("vote"), nil) },
		"read":   func(s *overlapStore) error { return s.GetLog(1, new(raft.Log)) },
		"delete": func(s *overlapStore) error { return s.DeleteRange(1, 1) },
		"append": func(s *overlapStore) error { return s.StoreLog(&raft.Log{Index: 2, Type: raft.LogCommand}) },
		"last":   func(s *overlapStore) error { _, err := s.LastIndex(); return err },
	} {
		synctest.Test(t, func(t *testing.T) {
			disk := newMemoryDisk()
			s, release := &overlapStore{store: disk, leads: func() bool { return true }}, disk.hold()
			require.NoError(t, s.StoreLog(command))
			requireWaits(t, name, release, func() error { return use(s) })
		})
	}
}

func TestOnlyALeadersCommandsAreWrittenInTheBackground(t *testing.T) {
	for leads, kind := range map[bool]raft.LogType{false: raft.LogCommand, true: raft.LogConfiguration} {
		synctest.Test(t, func(t *testing.T) {
			disk := newMemoryDisk()
			s := &overlapStore{store: disk, leads: func() bool { return leads }}
			requireWaits(t, kind.String(), disk.hold(), func() error { return s.StoreLog(&raft.Log{Index: 1, Type: kind}) })
		})
	}
}

// requireWaits checks that work ends well, and not before release.
func requireWaits(t *testing.T, name string, release func(), work func() error) {
	defer release()
	done := make(chan error, 1)
	go func() { done <- work() }()
	synctest.Wait()
	require.Empty(t, done, name)
	release()
	require.NoError(t, <-done, name)
}
