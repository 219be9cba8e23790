// Package raftstore keeps what Raft must remember in a cluster node's data directory: the log in
// append-only segments, the votes in a bbolt database, and the latest snapshot in files beside them.
package raftstore

import (
	"io"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/limitkv/limitkv/internal/fault"
	"github.com/limitkv/limitkv/internal/format"
)

const (
	// stalledAfter leaves time for an election within the default request timeout.
	stalledAfter = time.Second
	// retryEvery is how soon a write to a full disk is tried again.
	retryEvery = 200 * time.Millisecond
)

// Database holds the log and the votes. Each write is durable when it returns, and a crash
// leaves all of a write or none of it. Of a range that stops short of the last entry, DeleteRange
// may delete only the start.
type Database interface {
	raft.LogStore
	raft.StableStore
	io.Closer
}

// Store is a cluster node's log, votes and snapshots.
//
// Writes to the log and the votes never fail: on a full disk they are retried until there is
// room. Raft would panic on some of those errors and spin on others, and this way a full disk
// looks the same as one that has stalled.
type Store struct {
	Database
	snapshots raft.SnapshotStore
	// raise is set by Open.
	raise func(format.Version) error

	// writing is a semaphore that admits one write at a time, as the database would anyway.
	writing chan struct{}
	// since is when the write under way began, or nil.
	since atomic.Pointer[time.Time]
}

// New returns a store on any database. Open makes the one that a server uses.
func New(db Database, snapshots raft.SnapshotStore) *Store {
	return &Store{Database: db, snapshots: snapshots, writing: make(chan struct{}, 1)}
}

// Snapshots returns the store of snapshots, which keeps only the latest.
func (s *Store) Snapshots() raft.SnapshotStore { return s.snapshots }

// RaiseFormat raises the format of the directory that Open was given. From format 2 on, an append
// takes one sync. Only one call may run at a time.
func (s *Store) RaiseFormat(v format.Version) error { return s.raise(v) }

// Stalled reports whether a write has been waiting for too long.
func (s *Store) Stalled() bool {
	since := s.since.Load()
	return since != nil && time.Since(*since) > stalledAfter
}

func (s *Store) write(try func() error) error {
	s.writing <- struct{}{}
	defer func() { <-s.writing }()
	s.since.Store(new(time.Now()))
	defer s.since.Store(nil)
	for warned := false; ; warned = true {
		err := fault.Disk()
		if err == nil {
			err = try()
		}
		if err == nil {
			return nil
		}
		if !warned {
			slog.Error("the disk refuses writes; this node stands aside until it has room", "error", err)
		}
		time.Sleep(retryEvery)
	}
}

// StoreLog implements raft.LogStore.
func (s *Store) StoreLog(entry *raft.Log) error { return s.StoreLogs([]*raft.Log{entry}) }

// StoreLogs implements raft.LogStore.
func (s *Store) StoreLogs(entries []*raft.Log) error {
	return s.write(func() error { return s.Database.StoreLogs(entries) })
}

// DeleteRange implements raft.LogStore. It trims the start of the log in steps, and
// removes a conflicting end at once, so that a crash never leaves a hole.
func (s *Store) DeleteRange(from, to uint64) error {
	last, err := s.LastIndex()
	if err != nil {
		return err
	}
	if to >= last {
		return s.write(func() error { return s.Database.DeleteRange(from, to) })
	}
	for {
		first, err := s.FirstIndex()
		if err != nil || first == 0 || first > to {
			return err
		}
		if err := s.write(func() error { return s.Database.DeleteRange(first, to) }); err != nil {
			return err
		}
	}
}

// Set implements raft.StableStore.
func (s *Store) Set(key, value []byte) error {
	return s.write(func() error { return s.Database.Set(key, value) })
}

// SetUint64 implements raft.StableStore.
func (s *Store) SetUint64(key []byte, value uint64) error {
	return s.write(func() error { return s.Database.SetUint64(key, value) })
}
