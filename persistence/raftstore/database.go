package raftstore

import (
	"errors"
	"sync/atomic"

	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
)

// trimEntries is how many old entries one bbolt transaction deletes, since appends wait for it.
const trimEntries = 512

// database is the Database in a data directory. The votes are in bbolt. So is the log at format 1,
// where an older release must be able to read it, at two syncs for each append.
//
// From format 2, new entries go to a segmentLog. Nothing is copied: the entries in bbolt are the
// start of the log until Raft trims them, so the change is one atomic step, made while running.
type database struct {
	*raftboltdb.BoltStore
	// segments is nil until the change.
	segments atomic.Pointer[segmentLog]
}

// openSegments returns the segments ready for writing, and makes the first if there is none. The
// change is made by storing them in d.segments, which must not overlap a write.
func (d *database) openSegments(path string) (*segmentLog, error) {
	segments, err := readLog(path, d.BoltStore)
	if err == nil && segments == nil {
		if err = createLog(path, d.BoltStore); err == nil {
			segments, err = readLog(path, d.BoltStore)
		}
	}
	if err != nil {
		return nil, err
	}
	return segments, segments.startWriting()
}

// inSegments returns the first and the last index in the segments, or zeros.
func (d *database) inSegments() (first, last uint64) {
	if segments := d.segments.Load(); segments != nil {
		return segments.bounds()
	}
	return 0, 0
}

// FirstIndex implements raft.LogStore.
func (d *database) FirstIndex() (uint64, error) {
	first, err := d.BoltStore.FirstIndex()
	if err == nil && first == 0 {
		first, _ = d.inSegments()
	}
	return first, err
}

// LastIndex implements raft.LogStore.
func (d *database) LastIndex() (uint64, error) {
	if _, last := d.inSegments(); last != 0 {
		return last, nil
	}
	return d.BoltStore.LastIndex()
}

// GetLog implements raft.LogStore.
func (d *database) GetLog(index uint64, entry *raft.Log) error {
	if first, _ := d.inSegments(); first != 0 && index >= first {
		return d.segments.Load().get(index, entry)
	}
	return d.BoltStore.GetLog(index, entry)
}

// StoreLog implements raft.LogStore.
func (d *database) StoreLog(entry *raft.Log) error { return d.StoreLogs([]*raft.Log{entry}) }

// StoreLogs implements raft.LogStore.
func (d *database) StoreLogs(entries []*raft.Log) error {
	if segments := d.segments.Load(); segments != nil {
		return segments.append(entries)
	}
	return d.BoltStore.StoreLogs(entries)
}

// DeleteRange implements Database. It works inwards from the end of the log that the range is at,
// so that a crash between its steps leaves no hole.
func (d *database) DeleteRange(from, to uint64) error {
	oldFirst, firstErr := d.BoltStore.FirstIndex()
	oldLast, lastErr := d.BoltStore.LastIndex()
	if err := errors.Join(firstErr, lastErr); err != nil {
		return err
	}
	first, last := d.inSegments()
	inBolt := oldFirst != 0 && from <= oldLast && to >= oldFirst
	if inBolt && from <= oldFirst && to < max(last, oldLast) {
		return d.BoltStore.DeleteRange(oldFirst, min(to, oldFirst+trimEntries-1))
	}
	if first != 0 && from <= last && to >= first {
		if err := d.segments.Load().delete(from, to); err != nil {
			return err
		}
	}
	if inBolt {
		return d.BoltStore.DeleteRange(from, to)
	}
	return nil
}

// Close implements io.Closer.
func (d *database) Close() (err error) {
	if segments := d.segments.Load(); segments != nil {
		err = segments.close()
	}
	return errors.Join(err, d.BoltStore.Close())
}
