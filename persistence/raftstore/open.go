package raftstore

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"runtime/debug"
	"time"

	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
	"go.etcd.io/bbolt"

	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/persistence"
)

const (
	databaseName  = persistence.RaftName + "/raft.db"
	logName       = persistence.RaftName + "/log"
	snapshotsName = persistence.RaftName + "/snapshots"
	draftSuffix   = ".tmp"

	// snapshotIndexKey holds the latest snapshot's index, among the votes. Without it, a node
	// that has lost a snapshot with no entries after it would look like one that never had any.
	snapshotIndexKey = "LimitkvSnapshotIndex"
)

// lost is the error for a node that no longer has something that it may have acknowledged.
func lost(what string) error {
	return fmt.Errorf("%w: %s; if the other nodes are well, empty the directory to have this one catch up", persistence.ErrCorrupt, what)
}

// Open opens the stores in a directory that a cluster node has claimed, and makes them if the
// node is new. If a file has been lost it changes nothing.
func Open(dir *persistence.Directory) (*Store, error) {
	var latestIndex uint64
	var hasSegments, drained bool
	err := Read(dir, func(s *Store, latest *raft.SnapshotMeta) error {
		if latest != nil {
			latestIndex = latest.Index
		}
		db := s.Database.(*database)
		inBolt, err := db.BoltStore.LastIndex()
		hasSegments = db.segments.Load() != nil
		drained = hasSegments && inBolt == 0
		return err
	})
	if err != nil {
		return nil, err
	}
	files := &snapshotFiles{path: filepath.Join(dir.Path, snapshotsName)}
	if err := files.prepare(); err != nil {
		return nil, err
	}
	if !dir.HasIncarnation() {
		if err := createDatabase(filepath.Join(dir.Path, databaseName)); err != nil {
			return nil, err
		}
	}
	if drained {
		if err := shrinkDatabase(filepath.Join(dir.Path, databaseName)); err != nil {
			slog.Warn("cannot shrink "+databaseName, "error", err)
		}
	}
	bolt, err := openDatabase(filepath.Join(dir.Path, databaseName), false)
	if err != nil {
		return nil, err
	}
	db := &database{BoltStore: bolt}
	s := New(db, files)
	useSegments := func() error {
		// This takes many syncs, so appends to bbolt go on meanwhile.
		segments, err := db.openSegments(filepath.Join(dir.Path, logName))
		if err != nil {
			return err
		}
		return s.write(func() error {
			db.segments.Store(segments)
			return nil
		})
	}
	s.raise = func(v format.Version) error {
		if err := dir.RaiseFormat(v); err != nil || v == format.V1 || db.segments.Load() != nil {
			return err
		}
		return useSegments()
	}
	files.saved = func(index uint64) error { return s.SetUint64([]byte(snapshotIndexKey), index) }
	err = errors.Join(db.SetUint64([]byte(snapshotIndexKey), latestIndex),
		persistence.SyncPath(filepath.Join(dir.Path, persistence.RaftName)), dir.FS().Sync())
	if err == nil {
		err = dir.SaveIncarnation()
	}
	if err == nil && hasSegments {
		err = useSegments()
	}
	if err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// Read passes read a store that cannot be written, and the latest snapshot if there is one. It
// does nothing if the node has never stored anything, and fails if it has lost something. It
// works on a read-only mount.
func Read(dir *persistence.Directory, read func(s *Store, latest *raft.SnapshotMeta) error) (err error) {
	// bbolt meets a damaged page with a panic, or by reading outside its mapping.
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("%s: %w: %v", databaseName, persistence.ErrCorrupt, cause)
		}
	}()
	files := &snapshotFiles{path: filepath.Join(dir.Path, snapshotsName)}
	found, err := files.List()
	if err != nil {
		return err
	}
	var latest *raft.SnapshotMeta
	if len(found) > 0 {
		latest = found[0]
	}

	path := filepath.Join(dir.Path, databaseName)
	usable, err := hasBuckets(path)
	switch {
	case errors.Is(err, fs.ErrNotExist) && (dir.HasIncarnation() || latest != nil):
		return lost(databaseName + " is gone")
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return fmt.Errorf("%s: %w", databaseName, err)
	case latest != nil && !usable:
		return lost(databaseName + " is empty")
	case latest != nil && !dir.HasIncarnation():
		return lost("limitkv.json has no incarnation")
	case !usable:
		return nil
	}

	db, err := openDatabase(path, true)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, db.Close()) }()
	expected, err := storedNumber(db, snapshotIndexKey)
	if err != nil {
		return err
	}
	if expected > 0 && (latest == nil || latest.Index < expected) {
		return lost(fmt.Sprintf("the snapshot at index %d is gone", expected))
	}
	segments, err := readLog(filepath.Join(dir.Path, logName), db)
	if err != nil {
		return err
	}
	whole := &database{BoltStore: db}
	whole.segments.Store(segments)
	return read(New(whole, files), latest)
}

// hasBuckets reports whether the database was ever ready for use. Making the file and making its
// buckets are two steps, and a sound file without buckets can only come from a crash between them.
// An empty file counts as missing.
func hasBuckets(path string) (found bool, err error) {
	info, err := os.Stat(path)
	if err != nil {
		return false, err
	}
	if info.Size() == 0 {
		return false, fs.ErrNotExist
	}
	db, err := bbolt.Open(path, 0o600, boltOptions(true))
	if err != nil {
		return false, err
	}
	defer func() { err = errors.Join(err, db.Close()) }()
	err = db.View(func(tx *bbolt.Tx) error {
		if tx.Size() > info.Size() {
			return lost("it is cut short")
		}
		name, _ := tx.Cursor().First()
		found = name != nil
		return nil
	})
	return found, err
}

// createDatabase makes an empty database under another name, so that no crash leaves half of one.
func createDatabase(path string) error {
	draft := path + draftSuffix
	if err := os.RemoveAll(draft); err != nil {
		return err
	}
	db, err := openDatabase(draft, false)
	if err != nil {
		return err
	}
	if err := db.Close(); err != nil {
		return err
	}
	return os.Rename(draft, path)
}

// shrinkDatabase gives back the room that the log once took, since a bbolt file only grows. A crash
// leaves the old file or the new one.
func shrinkDatabase(path string) error {
	const worthShrinking = 1 << 20
	info, err := os.Stat(path)
	if err != nil || info.Size() < worthShrinking {
		return err
	}
	draft := path + draftSuffix
	if err := os.RemoveAll(draft); err != nil {
		return err
	}
	from, err := bbolt.Open(path, 0o600, boltOptions(true))
	if err != nil {
		return err
	}
	to, err := bbolt.Open(draft, 0o600, boltOptions(false))
	if err == nil {
		err = errors.Join(bbolt.Compact(to, from, 0), to.Close())
	}
	if err = errors.Join(err, from.Close()); err != nil {
		return errors.Join(err, os.RemoveAll(draft))
	}
	return os.Rename(draft, path)
}

func openDatabase(path string, readOnly bool) (*raftboltdb.BoltStore, error) {
	db, err := raftboltdb.New(raftboltdb.Options{Path: path, BoltOptions: boltOptions(readOnly)})
	if err != nil {
		return nil, fmt.Errorf("%s: %w", databaseName, err)
	}
	return db, nil
}

func boltOptions(readOnly bool) *bbolt.Options {
	return &bbolt.Options{ReadOnly: readOnly, Timeout: time.Second, NoFreelistSync: true, FreelistType: bbolt.FreelistMapType}
}
