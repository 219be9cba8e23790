package cluster

import (
	"errors"
	"io"
	"sync/atomic"

	"github.com/hashicorp/raft"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/internal/fault"
	"github.com/limitkv/limitkv/persistence"
)

var errSnapshotAbandoned = errors.New("the snapshot was given up for a newer one")

// snapshot implements raft.FSMSnapshot. Its cut must be scanned exactly once, even if it is not saved.
type snapshot struct {
	header []byte
	// saved is told the size of a snapshot that was written whole.
	saved func(bytes int64)
	// cut is taken by whoever scans it, who then closes scanned.
	cut       atomic.Pointer[engine.Cut]
	scanned   chan struct{}
	abandoned atomic.Bool
}

func newSnapshot(cut *engine.Cut, header snapshotHeader, saved func(bytes int64)) *snapshot {
	s := &snapshot{header: header.encode(), saved: saved, scanned: make(chan struct{})}
	s.cut.Store(cut)
	return s
}

// Persist implements raft.FSMSnapshot.
func (s *snapshot) Persist(sink raft.SnapshotSink) error {
	if err := fault.Disk(); err != nil {
		return err
	}
	cut := s.cut.Swap(nil)
	if cut == nil {
		return errSnapshotAbandoned
	}
	defer close(s.scanned)
	size, err := persistence.WriteSnapshot(abandonable{sink, &s.abandoned}, cut, s.header)
	if err == nil {
		s.saved(size)
	}
	return err
}

// Release implements raft.FSMSnapshot. It gives up what has not been written, and returns when the
// engine is free of the cut.
func (s *snapshot) Release() {
	s.abandoned.Store(true)
	if cut := s.cut.Swap(nil); cut != nil {
		_ = cut.Scan(func([]byte) error { return nil }) // Only saving can fail.
		close(s.scanned)
	}
	<-s.scanned
}

// abandonable is a writer that fails once a flag is set.
type abandonable struct {
	io.Writer
	abandoned *atomic.Bool
}

func (w abandonable) Write(p []byte) (int, error) {
	if w.abandoned.Load() {
		return 0, errSnapshotAbandoned
	}
	return w.Writer.Write(p)
}
