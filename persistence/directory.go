// Package persistence keeps state on disk: the data directory, the snapshot format that both
// modes and backups share, and the single node's log. The stores that Raft needs are in
// the raftstore package below it.
package persistence

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/gofrs/flock"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/node"
)

// The files of a data directory.
const (
	metaName = "limitkv.json"
	// firstMetaName is the meta file's name until the first snapshot has been written.
	firstMetaName = metaName + ".new"
	snapshotName  = "snapshot"
	segmentPrefix = "log-"
	// RaftName is the folder of a cluster node's Raft stores.
	RaftName = "raft"
)

// ErrCorrupt marks stored data that fails its checks.
var ErrCorrupt = errors.New("corrupt")

// Directory is a data directory that this process has locked.
type Directory struct {
	Path string
	// Meta says whose directory this is. It is set by OpenDirectory, Claim and Restore.
	Meta Meta

	lock  *flock.Flock
	bytes atomic.Int64

	// mu guards stored, which is what a cluster node's meta file holds now.
	mu     sync.Mutex
	stored Meta
}

// OpenDirectory makes the directory if need be, and locks it. It changes no file.
func OpenDirectory(path string) (*Directory, error) {
	if err := os.MkdirAll(path, 0o700); err != nil {
		return nil, err
	}
	d := &Directory{Path: path, lock: flock.New(path, flock.SetFlag(os.O_RDONLY))}
	locked, err := d.lock.TryLock()
	if err != nil {
		return nil, err
	}
	if !locked {
		return nil, fmt.Errorf("data directory %s is in use by another limitkv: stop that one, or choose another --data-dir", path)
	}
	d.stored, err = readMeta(d.FS())
	if errors.Is(err, fs.ErrNotExist) {
		err = checkUnused(d.FS())
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("data directory %s: %w", path, err), d.Close())
	}
	d.Meta = d.stored
	return d, nil
}

// checkUnused makes sure that a directory without its meta file has no data either, apart from
// the snapshot of an interrupted createDirectory.
func checkUnused(dir FS) error {
	names, err := dir.List()
	interrupted := slices.Contains(names, firstMetaName)
	for _, name := range names {
		if name == RaftName || strings.HasPrefix(name, segmentPrefix) || name == snapshotName && !interrupted {
			return fmt.Errorf("%s: %w: it is missing, but %s is there", metaName, ErrCorrupt, name)
		}
	}
	return err
}

// createDirectory gives an unused directory its meta file and a snapshot of e. The meta file is
// written first but gets its name last, which tells an interrupted attempt from a directory that
// has lost that file.
func createDirectory(dir FS, mode node.Mode, e *engine.Engine) (Meta, error) {
	meta := Meta{Format: e.Version(), Mode: mode}
	if err := writeFile(dir, firstMetaName, meta.writeTo); err != nil {
		return Meta{}, err
	}
	if err := dir.Sync(); err != nil {
		return Meta{}, err
	}
	if _, err := saveSnapshot(dir, e); err != nil {
		return Meta{}, err
	}
	if err := dir.Rename(firstMetaName, metaName); err != nil {
		return Meta{}, err
	}
	return meta, dir.Sync()
}

// Claim checks that the directory belongs to this mode and node, and makes it so if it is unused
// or restored. A new cluster node's directory is at format 1 until RaiseFormat is called.
func (d *Directory) Claim(mode node.Mode, nodeID string) (err error) {
	switch m := d.Meta; {
	case m.Mode == mode && m.NodeID == nodeID:
	case m.Mode == mode:
		return fmt.Errorf("data directory %s belongs to node %q, not %q", d.Path, m.NodeID, nodeID)
	case m.Mode == node.Cluster:
		return fmt.Errorf("data directory %s belongs to cluster node %q: start with its --node-id, or convert it with limitkv restore", d.Path, m.NodeID)
	case m.Mode == node.Persistent:
		return fmt.Errorf("data directory %s belongs to a single node: start without --node-id, or convert it with limitkv restore", d.Path)
	case m.Mode == Restored:
		if _, err := readSnapshotFile(d.FS()); err != nil {
			return err
		}
		err = d.update(func(m *Meta) { m.Mode, m.NodeID, m.Seeded = mode, nodeID, mode == node.Cluster })
	case mode == node.Persistent:
		// A single node always has a snapshot, so that a missing one is noticed.
		d.stored, err = createDirectory(d.FS(), mode, engine.New())
	default:
		err = d.update(func(m *Meta) { *m = Meta{Format: format.V1, Mode: mode, NodeID: nodeID} })
	}
	d.Meta = d.stored
	if mode == node.Cluster && !d.HasIncarnation() {
		d.Meta.Incarnation = strings.ToLower(rand.Text()[:16])
	}
	return err
}

// update changes the meta file durably. It writes nothing if nothing changes.
func (d *Directory) update(change func(*Meta)) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	meta := d.stored
	change(&meta)
	if slices.Equal(meta.encode(), d.stored.encode()) {
		return nil
	}
	if err := writeMeta(d.FS(), meta); err != nil {
		return err
	}
	d.stored = meta
	return nil
}

func (d *Directory) storedMeta() Meta {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.stored
}

// HasIncarnation reports whether SaveIncarnation has ever been called for this directory.
// From then on the Raft stores must exist.
func (d *Directory) HasIncarnation() bool { return d.storedMeta().Incarnation != "" }

// SaveIncarnation stores the incarnation that Claim drew. It is called once the Raft stores
// are durable, and before any peer hears of the node.
func (d *Directory) SaveIncarnation() error {
	return d.update(func(m *Meta) { m.Incarnation = d.Meta.Incarnation })
}

// RaiseFormat makes releases that do not support v refuse a cluster node's directory. The node
// calls it when its cluster's active version rises. It is safe for concurrent use.
func (d *Directory) RaiseFormat(v format.Version) error {
	return d.update(func(m *Meta) { m.Format = max(m.Format, v) })
}

// Restore gives an unused directory the state of e, at e's version.
func (d *Directory) Restore(e *engine.Engine) (err error) {
	if d.Meta.Mode != "" {
		return fmt.Errorf("data directory %s already has data: choose a new one", d.Path)
	}
	// An anchor that remains from deleted data would move the time of e to the time of that data.
	if err := d.FS().Remove(bootAnchorName); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	e.ResumeAt(0)
	d.stored, err = createDirectory(d.FS(), Restored, e)
	d.Meta = d.stored
	return err
}

// Seed returns what Restore put in the directory of a cluster node, or nil.
func (d *Directory) Seed() (*engine.Engine, error) {
	names, err := d.FS().List()
	if err != nil {
		return nil, err
	}
	// The snapshot of an interrupted restore was never reported as restored, and is no seed.
	if !d.storedMeta().Seeded && (!slices.Contains(names, snapshotName) || slices.Contains(names, firstMetaName)) {
		return nil, nil
	}
	snapshot, err := readSnapshotFile(d.FS())
	return snapshot.Engine, err
}

// DropSeed removes the seed, if there is one, once the cluster has it.
func (d *Directory) DropSeed() error {
	if err := d.update(func(m *Meta) { m.Seeded = false }); err != nil {
		return err
	}
	return os.RemoveAll(filepath.Join(d.Path, snapshotName))
}

// FS returns the directory's files.
func (d *Directory) FS() FS { return osFS(d.Path) }

// Measure updates Bytes.
func (d *Directory) Measure() {
	var total int64
	// Files come and go meanwhile, and one that has gone takes no room.
	_ = filepath.WalkDir(d.Path, func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			if info, err := entry.Info(); err == nil {
				total += info.Size()
			}
		}
		return nil
	})
	d.bytes.Store(total)
}

// Bytes returns the size of the directory's files when they were last measured.
func (d *Directory) Bytes() int64 { return d.bytes.Load() }

// Close releases the lock.
func (d *Directory) Close() error { return d.lock.Close() }
