package raftstore

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"hash"
	"hash/crc64"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/limitkv/limitkv/persistence"
)

// The files of one snapshot's folder.
const (
	metaName  = "meta.json"
	stateName = "state.bin"
)

// snapshotFiles is a raft.SnapshotStore with the same files as raft.FileSnapshotStore. That one
// keeps the draft of a snapshot that finds the disk full, and with it all the free room
// (hashicorp/raft#714), and it cannot be opened on a read-only mount.
type snapshotFiles struct {
	path string
	// saved is told of each snapshot once it is durable.
	saved func(index uint64) error
	// mu is held while finished snapshots are listed, added or removed. Raft may be taking
	// one snapshot while it installs another.
	mu sync.Mutex
}

// snapshotMeta is the content of meta.json.
type snapshotMeta struct {
	raft.SnapshotMeta
	// CRC is the checksum of state.bin.
	CRC []byte
}

func newChecksum() hash.Hash64 { return crc64.New(crc64.MakeTable(crc64.ECMA)) }

// prepare makes the folder, and removes the drafts that a crash has left in it.
func (f *snapshotFiles) prepare() error {
	if err := os.MkdirAll(f.path, 0o700); err != nil {
		return err
	}
	entries, err := os.ReadDir(f.path)
	for _, entry := range entries {
		if strings.HasSuffix(entry.Name(), draftSuffix) {
			err = errors.Join(err, os.RemoveAll(filepath.Join(f.path, entry.Name())))
		}
	}
	return err
}

// List implements raft.SnapshotStore. It returns the latest snapshot alone.
func (f *snapshotFiles) List() ([]*raft.SnapshotMeta, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	ids, err := f.finished()
	if err != nil || len(ids) == 0 {
		return nil, err
	}
	meta, err := f.readMeta(ids[len(ids)-1])
	if err != nil {
		return nil, err
	}
	return []*raft.SnapshotMeta{&meta.SnapshotMeta}, nil
}

// finished returns the IDs of all snapshots, oldest first. It goes by their names, since a crash
// may have left part of an old one that was being removed.
func (f *snapshotFiles) finished() (ids []string, err error) {
	entries, err := os.ReadDir(f.path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	indexes := map[string]uint64{}
	for _, entry := range entries {
		var term, index, created uint64
		_, _ = fmt.Sscanf(entry.Name(), idLayout, &term, &index, &created) // Any other name fails the next check.
		if entry.Name() == fmt.Sprintf(idLayout, term, index, created) {
			ids, indexes[entry.Name()] = append(ids, entry.Name()), index
		}
	}
	slices.SortStableFunc(ids, func(a, b string) int { return cmp.Compare(indexes[a], indexes[b]) })
	return ids, err
}

// idLayout names a snapshot after its term, its index and the millisecond in which it was begun.
const idLayout = "%d-%d-%d"

func (f *snapshotFiles) readMeta(id string) (*snapshotMeta, error) {
	var meta snapshotMeta
	data, err := os.ReadFile(filepath.Join(f.path, id, metaName))
	if err == nil {
		err = json.Unmarshal(data, &meta)
	}
	if err != nil {
		return nil, fmt.Errorf("snapshot %s is %w: its %s cannot be read: %w", id, persistence.ErrCorrupt, metaName, err)
	}
	return &meta, nil
}

// Open implements raft.SnapshotStore. It verifies the checksum first.
func (f *snapshotFiles) Open(id string) (*raft.SnapshotMeta, io.ReadCloser, error) {
	meta, err := f.readMeta(id)
	if err != nil {
		return nil, nil, err
	}
	file, err := os.Open(filepath.Join(f.path, id, stateName))
	if err != nil {
		return nil, nil, err
	}
	checksum := newChecksum()
	_, err = io.Copy(checksum, file)
	if err == nil && !bytes.Equal(checksum.Sum(nil), meta.CRC) {
		err = fmt.Errorf("%s has a wrong checksum", stateName)
	}
	if err == nil {
		_, err = file.Seek(0, io.SeekStart)
	}
	if err != nil {
		return nil, nil, errors.Join(err, file.Close())
	}
	return &meta.SnapshotMeta, file, nil
}

// Create implements raft.SnapshotStore.
func (f *snapshotFiles) Create(
	version raft.SnapshotVersion, index, term uint64, members raft.Configuration, membersIndex uint64, _ raft.Transport,
) (raft.SnapshotSink, error) {
	id := fmt.Sprintf(idLayout, term, index, time.Now().UnixMilli())
	d := &draft{files: f, path: filepath.Join(f.path, id+draftSuffix), checksum: newChecksum()}
	d.meta.SnapshotMeta = raft.SnapshotMeta{
		Version: version, ID: id, Index: index, Term: term, Configuration: members, ConfigurationIndex: membersIndex,
	}
	err := os.Mkdir(d.path, 0o700)
	if err != nil {
		return nil, err
	}
	if d.state, err = os.Create(filepath.Join(d.path, stateName)); err != nil {
		return nil, errors.Join(err, os.RemoveAll(d.path))
	}
	return d, nil
}

// publish makes a complete draft a snapshot, and removes all but the latest.
func (f *snapshotFiles) publish(d *draft) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := os.Rename(d.path, filepath.Join(f.path, d.ID())); err != nil {
		return err
	}
	if err := persistence.SyncPath(f.path); err != nil {
		return err
	}
	ids, err := f.finished()
	for ; len(ids) > 1; ids = ids[1:] {
		err = errors.Join(err, os.RemoveAll(filepath.Join(f.path, ids[0])))
	}
	return err
}

// draft is a snapshot being written. However it ends, its file is closed and its folder is
// either a finished snapshot or gone.
type draft struct {
	files    *snapshotFiles
	path     string
	meta     snapshotMeta
	checksum hash.Hash64
	// state is nil once the draft has ended.
	state *os.File
	// writeErr is the first error from Write.
	writeErr error
}

func (d *draft) ID() string { return d.meta.ID }

func (d *draft) Write(p []byte) (int, error) {
	n, err := io.MultiWriter(d.state, d.checksum).Write(p)
	d.meta.Size, d.writeErr = d.meta.Size+int64(n), cmp.Or(d.writeErr, err)
	return n, err
}

func (d *draft) Cancel() error {
	if d.state == nil {
		return nil
	}
	err := errors.Join(d.state.Close(), os.RemoveAll(d.path))
	d.state = nil
	return err
}

func (d *draft) Close() error {
	if d.state == nil {
		return nil
	}
	err := d.complete()
	if err == nil {
		err = d.files.publish(d)
	}
	// After publish there is no draft left, and this only closes the file.
	if err = errors.Join(err, d.Cancel()); err != nil {
		return err
	}
	return d.files.saved(d.meta.Index)
}

// complete adds meta.json, and makes the draft durable.
func (d *draft) complete() error {
	if d.writeErr != nil {
		return d.writeErr
	}
	d.meta.CRC = d.checksum.Sum(nil)
	data, err := json.Marshal(d.meta)
	if err != nil {
		return err
	}
	path := filepath.Join(d.path, metaName)
	if err := os.WriteFile(path, data, 0o600); err != nil {
		return err
	}
	return errors.Join(d.state.Sync(), persistence.SyncPath(path), persistence.SyncPath(d.path))
}
