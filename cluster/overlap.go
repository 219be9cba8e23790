package cluster

import (
	"slices"
	"sync/atomic"

	"github.com/hashicorp/raft"
)

// Raft has a leader write an entry before it sends it, so a commit waits for two disks in a
// row. Here they overlap: a leader's append returns at once, and Raft goes on as if it were
// done. Raft may then count an entry as committed that only one follower has on disk. That
// must have no effect until the leader's write ends, so each way it could have one is blocked:
//
//   - The state machine waits for the write before it applies the entry; see await.
//   - Followers are told of no commit beyond the leader's disk; see raftTransport.AppendEntries.
//   - The node votes, or accepts another leader's entries, only in a new term, and storing
//     that waits for the write, as every other use of the store does.
//
// If the leader dies first, the entry is an uncommitted one like any other.

// store is a node's log and votes. Its appends never fail.
type store interface {
	raft.LogStore
	raft.StableStore
}

// overlapStore is a store with at most one append under way in the background.
type overlapStore struct {
	store
	leads func() bool
	// last is the latest append that was left to the background. Only Raft's main goroutine sets it.
	last atomic.Pointer[backgroundAppend]
}

type backgroundAppend struct {
	first uint64
	done  chan struct{}
}

// anyIndex makes await wait for whatever is being written.
const anyIndex = 1<<64 - 1

// await returns when the entries up to index that Raft has appended are on disk.
func (s *overlapStore) await(index uint64) {
	if a := s.last.Load(); a != nil && a.first <= index {
		<-a.done
	}
}

// onDisk lowers index, if need be, to the last entry that is on disk.
func (s *overlapStore) onDisk(index uint64) uint64 {
	a := s.last.Load()
	if a == nil {
		return index
	}
	select {
	case <-a.done:
		return index
	default:
		return min(index, a.first-1)
	}
}

// StoreLogs implements raft.LogStore. Raft acts on the commit of its own entries without
// the state machine, so only commands overlap.
func (s *overlapStore) StoreLogs(entries []*raft.Log) error {
	s.await(anyIndex)
	if !s.leads() || slices.ContainsFunc(entries, func(e *raft.Log) bool { return e.Type != raft.LogCommand }) {
		return s.store.StoreLogs(entries)
	}
	a := &backgroundAppend{entries[0].Index, make(chan struct{})}
	s.last.Store(a)
	go func() {
		if err := s.store.StoreLogs(entries); err != nil {
			panic(err) // Raft has been told that they are stored.
		}
		close(a.done)
	}()
	return nil
}

// StoreLog implements raft.LogStore.
func (s *overlapStore) StoreLog(entry *raft.Log) error { return s.StoreLogs([]*raft.Log{entry}) }

// GetLog implements raft.LogStore. The cache in front of it has the entries being written.
func (s *overlapStore) GetLog(index uint64, entry *raft.Log) error {
	s.await(index)
	return s.store.GetLog(index, entry)
}

// LastIndex implements raft.LogStore.
func (s *overlapStore) LastIndex() (uint64, error) {
	s.await(anyIndex)
	return s.store.LastIndex()
}

// DeleteRange implements raft.LogStore.
func (s *overlapStore) DeleteRange(from, to uint64) error {
	s.await(to)
	return s.store.DeleteRange(from, to)
}

// Set implements raft.StableStore.
func (s *overlapStore) Set(key, value []byte) error {
	s.await(anyIndex)
	return s.store.Set(key, value)
}

// SetUint64 implements raft.StableStore.
func (s *overlapStore) SetUint64(key []byte, value uint64) error {
	s.await(anyIndex)
	return s.store.SetUint64(key, value)
}

// overlapFSM applies no entry before this node has it on disk.
type overlapFSM struct {
	raft.FSM
	store *overlapStore
}

// Apply implements raft.FSM.
func (f overlapFSM) Apply(entry *raft.Log) any {
	f.store.await(entry.Index)
	return f.FSM.Apply(entry)
}
