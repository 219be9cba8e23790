package persistence

import (
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/background"
	"github.com/limitkv/limitkv/internal/format"
)

// Options configures a Store.
type Options struct {
	// SyncAlways makes every reply wait for the disk.
	SyncAlways bool
	// Timeout is how long a reply waits for the disk, or for an earlier batch, before it is Uncertain.
	Timeout time.Duration
	// Fatal is told of an error after which the store cannot go on.
	Fatal func(error)
}

// Store is a single node's engine, with its log and its snapshot.
type Store struct {
	engine   *engine.Engine
	log      *log
	list     *segmentList
	supplier *supplier
	group    *background.Group
	// syncErr is set by the syncer before it ends.
	syncErr error
}

// OpenStore recovers a single node's directory, and upgrades it if it is in an earlier format.
// If the directory is damaged or has lost a file, it changes nothing.
func OpenStore(dir FS, options Options) (*Store, error) {
	r, err := readDirectory(dir)
	if err != nil {
		return nil, err
	}
	if from := r.engine.Version(); from < format.Latest {
		if err := r.upgrade(dir); err != nil {
			return nil, fmt.Errorf("cannot upgrade from format %d: %w", from, err)
		}
		slog.Info("upgraded the data directory; earlier releases can no longer use it", "from", from, "to", format.Latest)
	}
	if err := r.sync(dir); err != nil {
		return nil, err
	}
	s := &Store{
		engine: r.engine, list: &segmentList{dir: dir}, group: background.NewGroup(),
		log: newLog(r.engine.Sequence(), options.SyncAlways, options.Timeout),
	}
	s.log.bytes.Store(r.logBytes)

	s.supplier = &supplier{log: s.log, list: s.list, recovered: r.kept, number: r.nextSegment, size: minSegmentBytes}
	s.supplier.topUp()
	s.group.Go(func() { s.supplier.run(s.group.Context()) })
	s.group.Go(func() {
		// After a failed sync the kernel may have dropped the pages, and a second sync would
		// report success without them.
		s.syncErr = s.log.runSyncs(s.group.Context())
		if s.syncErr != nil {
			s.log.stalled.Store(true)
			options.Fatal(fmt.Errorf("cannot sync the log: %w", s.syncErr))
		}
	})
	plan := Compaction{}
	plan.Done(0, r.snapshotBytes, r.engine.Records())
	s.group.Every(retryEvery, func() {
		if logBytes, records := s.log.bytes.Load(), s.engine.Records(); plan.Due(logBytes, records) {
			size, err := s.compact()
			if err != nil {
				slog.Warn("cannot compact the log", "error", err)
				plan.Failed()
				return
			}
			plan.Done(logBytes, size, records)
		}
	})
	return s, nil
}

// Engine returns the store's engine, which is only to be written through Execute.
func (s *Store) Engine() *engine.Engine { return s.engine }

// Failing reports whether the disk refuses writes.
func (s *Store) Failing() bool { return s.log.failing() }

// Execute decides a batch, and returns when its results are safe to send.
func (s *Store) Execute(b *engine.Batch, mode engine.Mode) {
	mode.Journal, mode.ReadOnly = true, s.log.failing()
	s.engine.Execute(b, mode)
	if !mode.ReadOnly {
		safe := s.log.commit(b.Steps, s.engine.Sequence())
		if !safe {
			limiter.Fail(b.Results, limiter.Uncertain)
		}
		return
	}
	// Peeks and denials go on, unless they may have seen a write that is in memory only. An
	// answer that confirms an earlier write, as a repeated ID does, needs that to be safe.
	upto := s.engine.Sequence()
	written, safe := s.log.written.Load() >= upto, s.log.safe(upto)
	for i := range b.Ops {
		switch op, result := &b.Ops[i], &b.Results[i]; {
		case result.Status != limiter.ReadOnly && !safe && (len(op.ID) > 0 || op.Kind == limiter.Reset):
			*result = limiter.Result{Status: limiter.Uncertain}
		case result.Status == limiter.ReadOnly || !written:
			*result = limiter.Result{Status: limiter.DiskRefused}
		}
	}
}

// compact writes a snapshot, and removes the segments that it makes needless.
func (s *Store) compact() (snapshotBytes int64, err error) {
	firstNeeded := s.log.firstOpenSegment()
	if snapshotBytes, err = saveSnapshot(s.list.dir, s.engine); err != nil {
		return 0, err
	}
	return snapshotBytes, s.list.removeBelow(firstNeeded)
}

// Close syncs the log. No Execute may be running.
func (s *Store) Close() error {
	s.group.Stop()
	if s.syncErr == nil {
		s.syncErr = s.log.sync(true)
	}
	return errors.Join(s.syncErr, unmap(s.log.segments), unmap(s.supplier.unlisted))
}
