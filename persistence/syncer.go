package persistence

import (
	"context"
	"errors"
	"slices"
	"time"
)

// syncEvery leaves a sync over half of maxUnsynced to finish in.
const syncEvery = 400 * time.Millisecond

// runSyncs returns when ctx ends or a sync fails. Callers that wait together share one sync.
func (l *log) runSyncs(ctx context.Context) error {
	ticker := time.NewTicker(syncEvery)
	defer ticker.Stop()
	for {
		var periodic bool
		select {
		case <-ctx.Done():
			return nil
		case <-l.wantSync:
		case <-ticker.C:
			periodic = true
		}
		if err := l.sync(periodic); err != nil {
			return err
		}
	}
}

// sync makes all that is written durable, and unmaps the segments that are full. Moving the
// active segment's mark dirties another page, so that is done only if moveMark is set.
func (l *log) sync(moveMark bool) error {
	l.mu.Lock()
	began, upto, full := time.Since(l.opened), l.written.Load(), l.active
	segments := slices.Clone(l.segments[:min(full+1, len(l.segments))])
	used := make([]int, len(segments))
	for i, s := range segments {
		used[i] = s.used
	}
	l.mu.Unlock()

	for i, s := range segments {
		if err := s.syncTo(used[i]); err != nil {
			return err
		}
	}

	l.mu.Lock()
	for i, s := range segments {
		if moveMark || i < full {
			s.mark()
		}
	}
	l.segments, l.active = l.segments[full:], l.active-full
	l.synced.Store(upto)
	l.syncedAt.Store(int64(began))
	if upto >= l.overdue {
		l.stalled.Store(false)
	}
	l.progress.Broadcast()
	l.mu.Unlock()
	return unmap(segments[:full])
}

func unmap(segments []*segment) (err error) {
	for _, s := range segments {
		err = errors.Join(err, s.mapping.Close())
	}
	return err
}
