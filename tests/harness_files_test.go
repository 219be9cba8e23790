package tests

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

const mib = 1 << 20

// walk visits everything under dir, and dir itself. A running server may remove files meanwhile.
func walk(t *testing.T, dir string, visit func(path string, info fs.FileInfo) error) {
	t.Helper()
	require.DirExists(t, dir)
	require.NoError(t, filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err == nil {
			err = visit(path, info)
		}
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		return err
	}))
}

// fingerprints maps each file of the servers to a digest of its content.
func fingerprints(t *testing.T, servers ...*testbed.Server) map[string]string {
	t.Helper()
	found := map[string]string{}
	for _, s := range servers {
		walk(t, s.DataDir(), func(path string, info fs.FileInfo) error {
			if info.IsDir() {
				return nil
			}
			data, err := os.ReadFile(path)
			found[path] = fmt.Sprintf("%x", sha256.Sum256(data))
			return err
		})
	}
	return found
}

func diskBytes(t *testing.T, s *testbed.Server) (total int64) {
	t.Helper()
	walk(t, s.DataDir(), func(_ string, info fs.FileInfo) error {
		total += info.Size()
		return nil
	})
	return total
}

// The files of a data directory, as patterns.
const (
	metaFile         = "limitkv.json"
	snapshotFile     = "snapshot"
	logFiles         = "log-*"
	raftVotesFile    = "raft/raft.db"
	raftLogFile      = "raft/log/*"
	raftSnapshotFile = "raft/snapshots/*[0-9]/state.bin"
)

func dataFiles(t *testing.T, s *testbed.Server, pattern string) []string {
	t.Helper()
	paths, err := filepath.Glob(filepath.Join(s.DataDir(), pattern))
	require.NoError(t, err)
	return paths
}

func snapshots(t *testing.T, s *testbed.Server) []string {
	return append(dataFiles(t, s, snapshotFile), dataFiles(t, s, raftSnapshotFile)...)
}

// compact churns until a server has written a new snapshot.
func compact(t *testing.T, s *testbed.Server) {
	t.Helper()
	newest := func() (written int64) {
		for _, path := range snapshots(t, s) {
			if info, err := os.Stat(path); err == nil {
				written = max(written, info.ModTime().UnixNano())
			}
		}
		return written
	}
	before := newest()
	eventually(t, func() error {
		churn(t, s, mib)
		return unless(newest() > before, "no new snapshot")
	})
}

func readFile(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	return data
}

// tempFile writes a new file, and returns its path.
func tempFile(t *testing.T, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}
