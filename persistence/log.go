package persistence

import (
	"bytes"
	"sync"
	"sync/atomic"
	"time"

	"github.com/limitkv/limitkv/engine"
)

// maxUnsynced is the most that a power cut may forget under --fsync everysec. If the disk
// falls further behind, replies wait for it.
const maxUnsynced = time.Second

// log writes the engine's steps in the order of their sequence numbers, without gaps, so that
// whatever a crash leaves is a state that the engine really was in.
//
// Batches that were decided in parallel have interleaved numbers. Each hands in its steps, and
// whoever closes a gap also writes the steps that were waiting behind it. A batch then waits
// until every step that it may have seen is safe, but no longer than the timeout.
//
// Writing is a copy into a mapped segment. All system calls are made by two goroutines: one
// keeps segments ready (supplier.go), and one syncs them (syncer.go).
type log struct {
	syncAlways bool
	timeout    time.Duration
	opened     time.Time

	// Steps numbered below written survive a crash of the process, and those below synced a power cut.
	written, synced atomic.Uint64
	// syncedAt is when the last finished sync began, counted from opened.
	syncedAt atomic.Int64
	// full is set while no segment can be made. stalled is set from when a batch has timed out
	// until the steps below overdue, which it waited for, are synced.
	full, stalled atomic.Bool
	// bytes counts everything ever written.
	bytes atomic.Int64

	wantSegment, wantSync chan struct{}

	// mu guards the rest. progress is signalled whenever a waiting batch may be able to go on.
	mu       sync.Mutex
	progress sync.Cond
	overdue  uint64
	// next is the first sequence number that is not yet in a frame.
	next uint64
	// early has the steps that were handed in before their turn, by their first number. Their
	// ops are borrowed from a batch that is waiting in commit.
	early map[uint64][]engine.Step
	// abandoned has the early steps of batches that have stopped waiting, each as a frame of its own.
	abandoned map[uint64][]byte
	frame     frameBuilder
	// pending are the frames for which no segment was ready.
	pending [][]byte
	// segments are the mapped ones: the full ones that are still to be synced and closed, then
	// the one at index active, then the spares.
	segments []*segment
	active   int
}

func newLog(next uint64, syncAlways bool, timeout time.Duration) *log {
	l := &log{
		syncAlways: syncAlways, timeout: timeout, opened: time.Now(), next: next,
		early: map[uint64][]engine.Step{}, abandoned: map[uint64][]byte{},
		wantSegment: make(chan struct{}, 1), wantSync: make(chan struct{}, 1),
	}
	l.progress.L = &l.mu
	l.written.Store(next)
	l.synced.Store(next)
	return l
}

// failing reports whether new writes should be refused before they are decided.
func (l *log) failing() bool { return l.full.Load() || l.stalled.Load() }

// safe reports whether replies that depend on the steps below upto may be sent.
func (l *log) safe(upto uint64) bool {
	return l.synced.Load() >= upto ||
		!l.syncAlways && l.written.Load() >= upto && time.Since(l.opened)-time.Duration(l.syncedAt.Load()) < maxUnsynced
}

// commit hands in a batch's steps, and waits until all steps below upto are safe. It reports
// false if the disk is full, or if the disk or an earlier batch takes too long. The steps are
// then written later. Either way the caller may reuse its ops.
func (l *log) commit(steps []engine.Step, upto uint64) bool {
	if len(steps) == 0 && l.safe(upto) {
		return true
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(steps) > 0 {
		l.add(steps)
	}
	if l.safe(upto) {
		return true
	}
	safe := l.await(upto)
	if !safe {
		l.abandon(steps)
	}
	return safe
}

// add writes the steps whose turn has come, from this batch and from those that came early.
func (l *log) add(steps []engine.Step) {
	for len(steps) > 0 {
		for ; len(steps) > 0 && steps[0].Sequence == l.next; steps = steps[1:] {
			l.frame.add(&steps[0])
			l.next++
			if len(l.frame.payload) >= fullFrameBytes {
				l.endFrame()
			}
		}
		if len(steps) > 0 {
			l.early[steps[0].Sequence] = steps
		}
		for l.abandoned[l.next] != nil {
			l.endFrame()
			l.frame.payload = append(l.frame.payload, l.abandoned[l.next]...)
			delete(l.abandoned, l.next)
			l.next++
			l.endFrame()
		}
		steps = l.early[l.next]
		delete(l.early, l.next)
	}
	l.endFrame()
	l.progress.Broadcast()
}

// abandon encodes those of a batch's steps that still wait for their turn, so that the log no
// longer borrows its ops.
func (l *log) abandon(steps []engine.Step) {
	for i := range steps {
		if sequence := steps[i].Sequence; sequence >= l.next {
			var frame frameBuilder
			frame.add(&steps[i])
			l.abandoned[sequence] = frame.payload
			delete(l.early, sequence)
		}
	}
}

// endFrame writes the frame being built, if there is one, or keeps it until there is a segment.
func (l *log) endFrame() {
	if len(l.frame.payload) == 0 {
		return
	}
	if len(l.pending) == 0 && l.findRoom(l.frame.payload) {
		l.store(l.frame.payload)
		l.written.Store(l.next)
	} else {
		l.pending = append(l.pending, bytes.Clone(l.frame.payload))
	}
	l.frame.payload = l.frame.payload[:0]
}

// findRoom moves on to the next segment if the active one has no room for a frame, and reports
// whether the frame can now be stored.
func (l *log) findRoom(payload []byte) bool {
	for l.active < len(l.segments) && !l.segments[l.active].fits(payload) {
		l.active++
		signal(l.wantSegment)
	}
	return l.active < len(l.segments)
}

func (l *log) store(payload []byte) {
	l.segments[l.active].add(payload)
	l.bytes.Add(int64(frameHeadBytes + len(payload)))
}

// await waits until the steps below upto are safe, and reports false if it gave up.
func (l *log) await(upto uint64) bool {
	var late bool
	timer := time.AfterFunc(l.timeout, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		late = true
		l.progress.Broadcast()
	})
	defer timer.Stop()
	for !l.safe(upto) {
		switch {
		case late:
			l.overdue = max(l.overdue, upto)
			l.stalled.Store(true)
			return false
		case l.written.Load() >= upto:
			signal(l.wantSync)
		case l.next >= upto && l.full.Load():
			return false
		}
		l.progress.Wait()
	}
	return true
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
