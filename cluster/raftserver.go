package cluster

import (
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/limitkv/limitkv/internal/background"
)

const (
	// heartbeatTimeout is how long a follower bears its leader's silence. It makes a failover take
	// well under a second, and a needless election costs clients a pause and no error. It is also
	// the leader's lease, the shortest election timeout, and the wait for room in Raft's queue.
	// Raft sends a heartbeat every 10 to 20% of it, which orphanedAfter relies on.
	heartbeatTimeout = 200 * time.Millisecond
	// commitNotice is how soon an idle follower hears that an entry has been committed.
	commitNotice = 50 * time.Millisecond
)

// raftServer is this node's instance of hashicorp/raft. It is not started until the node has a
// cluster, and until then its methods describe a server with no term and no members.
type raftServer struct {
	id      raft.ServerID
	storage Storage
	writes  timedStore
	log     overlapStore
	// transport is set before raft is.
	transport *raftTransport
	raft      atomic.Pointer[raft.Raft]

	// applied is the position of the last entry or snapshot that the state machine has applied.
	applied   highestPosition
	watermark commitWatermark

	reconfiguring sync.Mutex
	// hung is set while Raft's main loop does not respond.
	hung atomic.Bool
	// diverged is set for good once this replica is known to be wrong. It then takes no part in Raft.
	diverged atomic.Bool
}

func newRaftServer(id raft.ServerID, storage Storage) *raftServer {
	s := &raftServer{id: id, storage: storage}
	s.writes.store = storage
	s.log.store, s.log.leads = &s.writes, s.Elected
	return s
}

// start starts Raft. Stop the group before calling stop.
func (s *raftServer) start(group *background.Group, machine *stateMachine, stream raft.StreamLayer) error {
	config := raft.DefaultConfig()
	config.LocalID, config.Logger = s.id, newRaftLogger()
	config.HeartbeatTimeout, config.ElectionTimeout, config.LeaderLeaseTimeout = heartbeatTimeout, heartbeatTimeout, heartbeatTimeout
	config.CommitTimeout, config.BatchApplyCh, config.ShutdownOnRemove = commitNotice, true, false
	config.MaxAppendEntries = maxAppendEntries
	config.SnapshotThreshold = math.MaxUint64 // Raft counts entries, and the compactor goes by bytes.

	pacer := new(replayPacer)
	logs := &logCache{LogStore: pacedLog{&s.log, pacer}}
	group.Every(time.Second, logs.shrinkIfIdle)
	s.transport = newRaftTransport(group, s, stream, config.Logger)
	snapshots := s.storage.SnapshotStore()
	tracked := positionTrackingFSM{FSM: overlapFSM{pacingFSM{machine, pacer}, &s.log}, snapshots: snapshots, applied: &s.applied}
	fsm := logPruningFSM{FSM: tracked, logs: logs, snapshots: snapshots, fatal: machine.stop}
	r, err := raft.NewRaft(config, fsm, logs, &voteStore{StableStore: &s.log}, snapshots, s.transport)
	if err != nil {
		_ = s.transport.Close() // It cannot fail.
		return err
	}
	s.raft.Store(r)
	return nil
}

// stop shuts Raft down and waits for its last write. Nobody may be waiting on one of Raft's
// futures, because a shutdown leaves some of them unanswered for ever.
func (s *raftServer) stop() (err error) {
	if r := s.raft.Load(); r != nil {
		err = r.Shutdown().Error()
	}
	s.log.await(anyIndex)
	return err
}

// Accepting implements peer.RaftState.
func (s *raftServer) Accepting() bool { return s.raft.Load() != nil && !s.diverged.Load() }

// Elected implements peer.RaftState.
func (s *raftServer) Elected() bool {
	r := s.raft.Load()
	return r != nil && r.State() == raft.Leader
}

// Unfit implements peer.RaftState.
func (s *raftServer) Unfit() bool { return s.storage.Stalled() || s.hung.Load() || s.diverged.Load() }

func (s *raftServer) term() uint64 {
	if r := s.raft.Load(); r != nil {
		return r.CurrentTerm()
	}
	return 0
}

// getAppliedIndex returns the index of the last entry or snapshot that Raft has passed to the state machine.
func (s *raftServer) getAppliedIndex() uint64 {
	if r := s.raft.Load(); r != nil {
		return r.AppliedIndex()
	}
	return 0
}

// getLeaderID returns the leader that Raft knows, or "".
func (s *raftServer) getLeaderID() (id raft.ServerID) {
	if r := s.raft.Load(); r != nil {
		_, id = r.LeaderWithID()
	}
	return id
}

// members returns the latest configuration, which the caller must not change.
func (s *raftServer) members() []raft.Server {
	if r := s.raft.Load(); r != nil {
		return r.GetConfiguration().Configuration().Servers
	}
	return nil
}

func (s *raftServer) voters() []raft.Server {
	return slices.DeleteFunc(slices.Clone(s.members()), func(m raft.Server) bool { return m.Suffrage != raft.Voter })
}

// reconfigure changes some of Raft's settings.
func (s *raftServer) reconfigure(change func(*raft.ReloadableConfig)) error {
	s.reconfiguring.Lock()
	defer s.reconfiguring.Unlock()
	r := s.raft.Load()
	settings := r.ReloadableConfig()
	change(&settings)
	return r.ReloadConfig(settings)
}

// isMajority reports whether count is more than half of all.
func isMajority(count, all int) bool { return 2*count > all }
