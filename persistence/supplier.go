package persistence

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"time"
)

const (
	// spareSegments are kept ready beyond the active one. They are also the room in which
	// batches that were already decided finish when the disk turns out to be full.
	spareSegments = 2
	// retryEvery is how soon a full disk is tried again.
	retryEvery = 200 * time.Millisecond
)

// supplier keeps empty segments ready for the log, so that no caller waits for one to be made.
type supplier struct {
	log  *log
	list *segmentList
	// recovered is what must be kept of the last process's log. Trimming the log to that needs a
	// little room, so it is done here, where a full disk is tried again and does not stop the start.
	recovered []listedSegment
	trimmed   bool
	// unlisted have been made, but the log may not use them yet.
	unlisted []*segment
	// number and size are those of the next segment, and last is when one was last asked for.
	number uint64
	size   int
	last   time.Time
}

func (s *supplier) run(ctx context.Context) {
	for {
		var retry <-chan time.Time
		if s.log.full.Load() {
			retry = time.After(retryEvery)
		}
		select {
		case <-ctx.Done():
			return
		case <-retry:
		case <-s.log.wantSegment:
			s.log.evictFullSegments()
			s.resize()
		}
		s.topUp()
	}
}

// resize aims at about one segment a second.
func (s *supplier) resize() {
	if time.Since(s.last) < time.Second {
		s.size = min(2*s.size, maxSegmentBytes)
	} else {
		s.size = max(s.size/2, minSegmentBytes)
	}
	s.last = time.Now()
}

// topUp gives the log all its spare segments, or tells it that the disk is full.
func (s *supplier) topUp() {
	var err error
	if !s.trimmed {
		err = s.list.trimTo(s.recovered)
		s.trimmed = err == nil
	}
	for err == nil && s.log.missingSegments() > 0 {
		// Those that could be made are handed over even if the rest could not.
		err = errors.Join(s.create(s.log.missingSegments()), s.handOver())
	}
	switch wasFull := s.log.setFull(err != nil); {
	case err != nil && !wasFull:
		slog.Error("the disk refuses writes; charges get IOERR until it has room", "error", err)
	case err == nil && wasFull:
		slog.Info("the disk takes writes again")
	}
}

// create makes segments until count are unlisted. If a large one does not fit, it tries the smallest size.
func (s *supplier) create(count int) error {
	for len(s.unlisted) < count {
		switch made, err := createSegment(s.list.dir, s.number, s.size); {
		case err == nil:
			s.unlisted, s.number = append(s.unlisted, made), s.number+1
		case s.size > minSegmentBytes:
			s.size = minSegmentBytes
		default:
			return err
		}
	}
	return nil
}

// handOver lists the new segments and gives them to the log.
func (s *supplier) handOver() error {
	if len(s.unlisted) == 0 {
		return nil
	}
	if err := s.list.add(s.unlisted); err != nil {
		return err
	}
	s.log.adopt(s.unlisted)
	s.unlisted = nil
	return nil
}

// evictFullSegments keeps the segments that wait for their sync from counting as resident memory.
func (l *log) evictFullSegments() {
	l.mu.Lock()
	full := slices.Clone(l.segments[:l.active])
	l.mu.Unlock()
	for _, s := range full {
		s.mapping.Evict()
	}
}

// missingSegments returns how many more the log needs to have an active one and all its spares.
func (l *log) missingSegments() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return 1 + spareSegments - (len(l.segments) - l.active)
}

func (l *log) setFull(full bool) (wasFull bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.progress.Broadcast()
	return l.full.Swap(full)
}

// adopt takes new segments, and stores the frames that were waiting for one.
func (l *log) adopt(made []*segment) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.segments = append(l.segments, made...)
	for len(l.pending) > 0 && l.findRoom(l.pending[0]) {
		l.store(l.pending[0])
		l.pending = l.pending[1:]
	}
	if len(l.pending) == 0 {
		l.pending = nil
		l.written.Store(l.next)
	}
	l.progress.Broadcast()
}

// firstOpenSegment returns a number below which no segment will get another frame. It returns
// zero while there is no active segment.
func (l *log) firstOpenSegment() uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.active == len(l.segments) {
		return 0
	}
	return l.segments[l.active].number
}
