package persistence

import (
	"errors"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/node"
)

// segmentList is the list of log segments in a single node's meta file. A segment is listed after
// its name and size are durable and before it gets a frame, and is taken off the list before it
// is removed. So whatever a crash interrupts, a listed segment that is missing or too short has
// been lost, and one that is not listed holds nothing that is needed.
type segmentList struct {
	dir FS

	mu     sync.Mutex
	listed []listedSegment
}

// add lists new segments.
func (l *segmentList) add(made []*segment) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := l.dir.Sync(); err != nil {
		return err
	}
	listed := slices.Clone(l.listed)
	for _, s := range made {
		listed = append(listed, listedSegment{Number: s.number, Bytes: len(s.data)})
	}
	return l.save(listed)
}

// removeBelow removes the segments with lower numbers.
func (l *segmentList) removeBelow(first uint64) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	needless := func(number uint64) bool { return number < first }
	kept := slices.DeleteFunc(slices.Clone(l.listed), func(s listedSegment) bool { return needless(s.Number) })
	if len(kept) == len(l.listed) {
		return nil
	}
	if err := l.save(kept); err != nil {
		return err
	}
	return removeSegments(l.dir, needless)
}

// trimTo keeps only the given segments, and cuts each to its given size.
func (l *segmentList) trimTo(kept []listedSegment) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := l.save(kept); err != nil {
		return err
	}
	for _, s := range kept {
		if err := errors.Join(l.dir.Truncate(segmentName(s.Number), s.Bytes), l.dir.SyncFile(segmentName(s.Number))); err != nil {
			return err
		}
	}
	return removeSegments(l.dir, func(number uint64) bool {
		return !slices.ContainsFunc(kept, func(s listedSegment) bool { return s.Number == number })
	})
}

func (l *segmentList) save(listed []listedSegment) error {
	err := writeMeta(l.dir, Meta{Format: format.Latest, Mode: node.Persistent, Segments: listed})
	if err == nil {
		l.listed = listed
	}
	return err
}

// segmentNumbers returns the numbers of all segments in the directory, listed or not, in order.
func segmentNumbers(dir FS) (numbers []uint64, err error) {
	names, err := dir.List()
	for _, name := range names {
		if number, err := strconv.ParseUint(strings.TrimPrefix(name, segmentPrefix), 16, 64); err == nil && name == segmentName(number) {
			numbers = append(numbers, number)
		}
	}
	return numbers, err
}

func removeSegments(dir FS, needless func(number uint64) bool) error {
	numbers, err := segmentNumbers(dir)
	for _, number := range numbers {
		if needless(number) {
			err = errors.Join(err, dir.Remove(segmentName(number)))
		}
	}
	return err
}
