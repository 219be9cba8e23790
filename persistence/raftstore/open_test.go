package raftstore

import (
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/node"
	"github.com/limitkv/limitkv/persistence"
)

// claim runs use on the directory at path, as a start of node n1 would find it.
func claim(t *testing.T, path string, use func(*persistence.Directory)) {
	dir, err := persistence.OpenDirectory(path)
	require.NoError(t, err)
	defer func() { require.NoError(t, dir.Close()) }()
	require.NoError(t, dir.Claim(node.Cluster, "n1"))
	use(dir)
}

func withStore(t *testing.T, path string, use func(*Store)) (incarnation string) {
	claim(t, path, func(dir *persistence.Directory) {
		s, err := Open(dir)
		require.NoError(t, err)
		use(s)
		require.NoError(t, s.Close())
		incarnation = dir.Meta.Incarnation
	})
	return incarnation
}

func saveSnapshot(t *testing.T, snapshots raft.SnapshotStore, index uint64, state string) {
	_, transport := raft.NewInmemTransport("")
	sink, err := snapshots.Create(raft.SnapshotVersionMax, index, 1, raft.Configuration{Servers: []raft.Server{{ID: "n1"}}}, 1, transport)
	require.NoError(t, err)
	_, err = io.WriteString(sink, state)
	require.NoError(t, err)
	require.NoError(t, sink.Close())
}

func requireLatest(t *testing.T, snapshots raft.SnapshotStore, index uint64, state string) {
	found, err := snapshots.List()
	require.NoError(t, err)
	require.Len(t, found, 1)
	meta, file, err := snapshots.Open(found[0].ID)
	require.NoError(t, err)
	defer file.Close()
	data, err := io.ReadAll(file)
	require.NoError(t, err)
	require.Equal(t, state, string(data))
	require.Equal(t, index, meta.Index)
	require.EqualValues(t, len(state), meta.Size)
	require.Len(t, meta.Configuration.Servers, 1)
}

func TestALostFileStopsTheStart(t *testing.T) {
	for name, lose := range map[string]func(path string) error{
		"no folder":      func(path string) error { return os.RemoveAll(filepath.Join(path, persistence.RaftName)) },
		"no database":    func(path string) error { return os.Remove(filepath.Join(path, databaseName)) },
		"empty database": func(path string) error { return os.Truncate(filepath.Join(path, databaseName), 0) },
		"short database": func(path string) error {
			return os.Truncate(filepath.Join(path, databaseName), int64(4*os.Getpagesize()))
		},
		"no snapshot": func(path string) error { return os.RemoveAll(filepath.Join(path, snapshotsName)) },
	} {
		t.Run(name, func(t *testing.T) {
			path := t.TempDir()
			withStore(t, path, func(s *Store) { saveSnapshot(t, s.Snapshots(), 9, "state") })
			require.NoError(t, lose(path))
			claim(t, path, func(dir *persistence.Directory) {
				_, err := Open(dir)
				require.ErrorIs(t, err, persistence.ErrCorrupt)
			})
		})
	}
}

func TestAnInterruptedFirstStartIsNotALoss(t *testing.T) {
	vote := func(s *Store) { require.NoError(t, s.SetUint64([]byte("CurrentTerm"), 1)) }
	t.Run("half a database", func(t *testing.T) {
		path := t.TempDir()
		claim(t, path, func(*persistence.Directory) {})
		require.NoError(t, os.Mkdir(filepath.Join(path, persistence.RaftName), 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(path, databaseName+draftSuffix), []byte("half"), 0o600))
		first := withStore(t, path, vote)
		require.Equal(t, first, withStore(t, path, vote))
	})
	t.Run("no buckets", func(t *testing.T) {
		path := t.TempDir()
		withStore(t, path, func(*Store) {})
		require.NoError(t, os.Remove(filepath.Join(path, databaseName)))
		db, err := bbolt.Open(filepath.Join(path, databaseName), 0o600, boltOptions(false))
		require.NoError(t, err)
		require.NoError(t, db.Close())
		withStore(t, path, vote)
	})
}

func TestALostSeedIsNoticed(t *testing.T) {
	path := t.TempDir()
	dir, err := persistence.OpenDirectory(path)
	require.NoError(t, err)
	require.NoError(t, dir.Restore(engine.New()))
	require.NoError(t, dir.Close())
	withStore(t, path, func(*Store) {})
	require.NoError(t, os.Remove(filepath.Join(path, "snapshot")))
	claim(t, path, func(dir *persistence.Directory) {
		_, err := dir.Seed()
		require.ErrorIs(t, err, os.ErrNotExist)
	})
}

func TestTheDirectoryStaysAtFormat1UntilItIsRaised(t *testing.T) {
	path := t.TempDir()
	incarnation := withStore(t, path, func(*Store) {})
	claim(t, path, func(dir *persistence.Directory) {
		require.Equal(t, format.V1, dir.Meta.Format)
		require.NoError(t, dir.RaiseFormat(format.V2))
		require.NoError(t, dir.RaiseFormat(format.V1))
	})
	claim(t, path, func(dir *persistence.Directory) {
		require.Equal(t, format.V2, dir.Meta.Format)
		require.Equal(t, incarnation, dir.Meta.Incarnation)
	})
}

// The release of format 1 uses the library's store, and may get its directory back before the upgrade ends.
func TestSnapshotsAreThoseOfTheLibrary(t *testing.T) {
	path := t.TempDir()
	withStore(t, path, func(s *Store) { saveSnapshot(t, s.Snapshots(), 9, "ours") })
	library, err := raft.NewFileSnapshotStore(filepath.Join(path, persistence.RaftName), 1, io.Discard)
	require.NoError(t, err)
	requireLatest(t, library, 9, "ours")
	saveSnapshot(t, library, 10, "theirs")

	withStore(t, path, func(s *Store) {
		requireLatest(t, s.Snapshots(), 10, "theirs")
		saveSnapshot(t, s.Snapshots(), 100, "newest")
		saveSnapshot(t, s.Snapshots(), 99, "overtaken")
		requireLatest(t, s.Snapshots(), 100, "newest")
	})
	entries, err := os.ReadDir(filepath.Join(path, snapshotsName))
	require.NoError(t, err)
	require.Len(t, entries, 1)
}
