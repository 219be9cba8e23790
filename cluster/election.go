package cluster

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/limitkv/limitkv/internal/fault"
)

const (
	// writesPerElection covers the three writes in which a candidate stores its term and vote, the
	// three that a voter makes afterwards, and a margin.
	writesPerElection = 8
	// maxElectionTimeout is enough for syncs of a second, beyond which a disk counts as stalled.
	maxElectionTimeout = 16 * time.Second
)

// electionTimeout returns how long a candidate waits for votes, if a write takes so long. How soon
// followers miss their leader does not depend on it.
func electionTimeout(writeTime time.Duration) time.Duration {
	if fault.Broken(fault.FixedElectionTimeout) {
		return heartbeatTimeout
	}
	return min(max(heartbeatTimeout, writesPerElection*writeTime), maxElectionTimeout)
}

// quorumWriteTime returns the slowest write that this node's election would wait for: its own, or
// the slowest among the quickest of the others that make a majority with it.
func quorumWriteTime(own time.Duration, others []time.Duration, voters int) time.Duration {
	needed := slices.Sorted(slices.Values(others))[:min(len(others), voters/2)]
	return slices.Max(append(needed, own))
}

// timedStore is a store that measures how long its writes take.
type timedStore struct {
	store
	count atomic.Uint64

	mu sync.Mutex
	// recent has the last three durations. Their median ignores a single stall, and follows a
	// lasting change within the writes of one vote.
	recent []time.Duration
}

// writeTime returns how long a write takes at present.
func (s *timedStore) writeTime() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.recent) == 0 {
		return 0
	}
	return lowerMedian(s.recent)
}

func (s *timedStore) record(began time.Time) {
	s.count.Add(1)
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.recent) == 3 {
		s.recent = slices.Delete(s.recent, 0, 1)
	}
	s.recent = append(s.recent, time.Since(began))
}

// StoreLogs implements raft.LogStore.
func (s *timedStore) StoreLogs(entries []*raft.Log) error {
	defer s.record(time.Now())
	return s.store.StoreLogs(entries)
}

// Set implements raft.StableStore.
func (s *timedStore) Set(key, value []byte) error {
	defer s.record(time.Now())
	return s.store.Set(key, value)
}

// SetUint64 implements raft.StableStore.
func (s *timedStore) SetUint64(key []byte, value uint64) error {
	defer s.record(time.Now())
	return s.store.SetUint64(key, value)
}

// lowerMedian returns the middle value, or the lower of the two in the middle.
func lowerMedian[T ~int64](values []T) T {
	return slices.Sorted(slices.Values(values))[(len(values)-1)/2]
}
