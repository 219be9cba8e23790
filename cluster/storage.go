package cluster

import (
	"fmt"

	"github.com/hashicorp/raft"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/node"
	"github.com/limitkv/limitkv/persistence"
	"github.com/limitkv/limitkv/persistence/raftstore"
)

// Storage is all that a node keeps on disk. It is safe for concurrent use.
//
// A write to the log or the stable store is durable when it returns, and never fails: on a full
// disk it blocks until there is room. Writing a snapshot may fail.
type Storage interface {
	raft.LogStore
	raft.StableStore
	SnapshotStore() raft.SnapshotStore
	// Stalled reports whether a write to the log or the stable store has been blocked for a second.
	Stalled() bool

	// Incarnation is drawn at random when the storage is first used, from lower-case letters and digits.
	Incarnation() string
	// Seed returns the state to found a cluster with, from limitkv init or a restore, or nil.
	Seed() (*engine.Engine, error)
	// DropSeed removes the seed, if there is one.
	DropSeed() error

	// RaiseFormat records that the storage holds data of this version, so that older releases leave it alone.
	// It is called again after each start.
	RaiseFormat(format.Version) error

	// Size measures the bytes in use.
	Size() int64
	Close() error
}

// OpenStorage claims a data directory for the node with this ID, checks its files and opens them.
func OpenStorage(dir *persistence.Directory, id string) (Storage, error) {
	if err := dir.Claim(node.Cluster, id); err != nil {
		return nil, err
	}
	if err := checkStored(dir); err != nil {
		return nil, fmt.Errorf("data directory %s: %w", dir.Path, err)
	}
	store, err := raftstore.Open(dir)
	if err != nil {
		return nil, err
	}
	return diskStorage{store, dir, dir.Meta.Incarnation}, nil
}

// diskStorage is the Storage in a data directory.
type diskStorage struct {
	*raftstore.Store
	dir         *persistence.Directory
	incarnation string
}

func (s diskStorage) SnapshotStore() raft.SnapshotStore { return s.Snapshots() }
func (s diskStorage) Incarnation() string               { return s.incarnation }
func (s diskStorage) Seed() (*engine.Engine, error)     { return s.dir.Seed() }
func (s diskStorage) DropSeed() error                   { return s.dir.DropSeed() }

func (s diskStorage) Size() int64 {
	s.dir.Measure()
	return s.dir.Bytes()
}
