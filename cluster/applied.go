package cluster

import (
	"fmt"
	"io"
	"log/slog"
	"sync"

	"github.com/hashicorp/raft"
)

// highestPosition is the highest log position that has been passed to raise. It is safe for concurrent use.
type highestPosition struct {
	mu      sync.Mutex
	highest position
}

func (h *highestPosition) load() position {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.highest
}

func (h *highestPosition) raise(p position) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.highest.isBefore(p) {
		h.highest = p
	}
}

// isBefore orders positions as Raft orders the logs of candidates: by term, and then by index.
func (p position) isBefore(other position) bool {
	return p.term < other.term || p.term == other.term && p.index < other.index
}

// positionTrackingFSM records the position of the last entry or snapshot that the state machine has applied.
type positionTrackingFSM struct {
	raft.FSM
	snapshots raft.SnapshotStore
	applied   *highestPosition
}

// Apply implements raft.FSM.
func (f positionTrackingFSM) Apply(entry *raft.Log) any {
	results := f.FSM.Apply(entry)
	f.applied.raise(position{term: entry.Term, index: entry.Index})
	return results
}

// Restore implements raft.FSM.
func (f positionTrackingFSM) Restore(snapshot io.ReadCloser) error {
	snapshots, err := f.snapshots.List()
	if err != nil {
		return fmt.Errorf("list the snapshots: %w", err)
	}
	if err := f.FSM.Restore(snapshot); err != nil {
		return err
	}
	if len(snapshots) > 0 {
		f.applied.raise(position{term: snapshots[0].Term, index: snapshots[0].Index})
	}
	return nil
}

// checkLeaderEntry marks this replica as diverged, and returns an error, if entry proves that the log of the leader of
// leaderTerm lacks an entry that this replica has applied. That happens only after the other voters have lost committed
// entries. The replica must then not acknowledge the leader's entries at or below its applied index, which it would skip.
func (s *raftServer) checkLeaderEntry(leaderTerm uint64, entry position) error {
	// Terms never decrease along a log. The current term is read last, so it is at least the term that committed applied.
	applied := s.applied.load()
	if entry.index > applied.index || entry.term <= applied.term || leaderTerm < s.term() {
		return nil
	}
	if !s.diverged.Swap(true) {
		slog.Error("this replica has applied log entries that the leader lacks, so it no longer votes or serves reads; other data "+
			"directories were probably restored from older copies: stop this node, empty its data directory and start it again",
			"applied_index", applied.index, "applied_term", applied.term, "leader_entry_index", entry.index, "leader_entry_term", entry.term)
	}
	return fmt.Errorf("entry %d of term %d conflicts with applied entry %d of term %d", entry.index, entry.term, applied.index, applied.term)
}

// checkLeaderEntries calls checkLeaderEntry for the previous entry of request, and for each of its entries.
func (s *raftServer) checkLeaderEntries(request *raft.AppendEntriesRequest) error {
	if err := s.checkLeaderEntry(request.Term, position{term: request.PrevLogTerm, index: request.PrevLogEntry}); err != nil {
		return err
	}
	for _, entry := range request.Entries {
		if err := s.checkLeaderEntry(request.Term, position{term: entry.Term, index: entry.Index}); err != nil {
			return err
		}
	}
	return nil
}
