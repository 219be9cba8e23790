package tests

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/limitkv/limitkv/internal/node"
	"github.com/limitkv/limitkv/persistence"
	"github.com/limitkv/limitkv/persistence/raftstore"
	"github.com/limitkv/limitkv/tests/testbed"
)

// fillDisk makes the kernel refuse the server's writes to files, until makeRoom is called.
func fillDisk(t *testing.T, s *testbed.Server) (makeRoom func()) {
	t.Helper()
	var usual unix.Rlimit
	require.NoError(t, unix.Prlimit(s.PID(), unix.RLIMIT_FSIZE, nil, &usual))
	require.NoError(t, unix.Prlimit(s.PID(), unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: 4096, Max: usual.Max}, nil))
	return func() { require.NoError(t, unix.Prlimit(s.PID(), unix.RLIMIT_FSIZE, &usual, nil)) }
}

// chargeUntilRefused uses up the log that was made ready before the disk filled. It returns the limiter that it charged, and how much.
func chargeUntilRefused(t *testing.T, s *testbed.Server) (limiter string, acknowledged, uncertain int64) {
	t.Helper()
	limiter, client := longKey(0)+" log 1000000 1d", connect(t, s)
	for range 10_000 {
		switch reply := say(client, "RL.CHECK "+limiter+" ID "+longKey(int(acknowledged + uncertain))[:128]); {
		case strings.HasPrefix(reply, "1 "):
			acknowledged++
		case strings.HasPrefix(reply, "(error) UNCERTAIN"):
			uncertain++
		default:
			require.Regexp(t, `^\(error\) IOERR `, reply)
			return limiter, acknowledged, uncertain
		}
	}
	require.FailNow(t, "the disk never filled")
	return "", 0, 0
}

func TestFullDiskGivesIoerrUntilThereIsRoom(t *testing.T) {
	t.Parallel()
	for _, fsync := range []string{"everysec", "always"} {
		t.Run(fsync, func(t *testing.T) {
			s := newServer(t, "--fsync", fsync)
			web := s.EnableHTTP()
			start(t, s)
			plant(t, s, "before")
			makeRoom := fillDisk(t, s)
			limiter, acknowledged, uncertain := chargeUntilRefused(t, s)
			client := connect(t, s)
			play(t, client, `
> RL.CHECK refused log 5 1h
(error) IOERR ...
> RL.RESET before:lock
(error) IOERR ...
> RL.CHECK before:lock log 2 30d
0 2 0 # #
> RL.PEEK refused log 5 1h
1 5 5 0 0
`)
			awaitStatus(t, web, "/readyz", http.StatusServiceUnavailable)
			assert.EqualValues(t, 1, metric(t, web, "disk_failing"))

			makeRoom()
			awaitStatus(t, web, "/readyz", http.StatusOK)
			plant(t, s, "after")
			s.Kill()
			start(t, s)
			verify(t, s, "before", "after")
			client = connect(t, s)
			expect(t, client, "EXISTS refused", "0")
			assert.GreaterOrEqual(t, used(t, client, limiter), acknowledged)
			assert.LessOrEqual(t, used(t, client, limiter), acknowledged+uncertain)
		})
	}
}

func TestLeaderWithAFullDiskStandsAside(t *testing.T) {
	t.Parallel()
	c := startCluster(t)
	leader, others := leaderOf(t, c)
	l := startLoad(t, connect(t, leader), connect(t, others[0]))
	l.progress(t)
	makeRoom := fillDisk(t, leader)
	awaitInfo(t, leader, "disk_failing", "1")
	l.progress(t)

	makeRoom()
	start(t, c...)
	others[1].Kill()
	l.finishExactly(t, leader)
}

func freeBytes(t *testing.T, path string) int64 {
	var stat unix.Statfs_t
	require.NoError(t, unix.Statfs(path, &stat))
	return int64(stat.Bavail) * stat.Bsize
}

// fillTo uses up a file system's room with one file, until only so much is free.
func fillTo(t *testing.T, path string, free int64) (makeRoom func()) {
	filler := filepath.Join(path, "filler")
	require.NoError(t, os.WriteFile(filler, make([]byte, freeBytes(t, path)-free), 0o600))
	return func() { require.NoError(t, os.Remove(filler)) }
}

func TestAFailedRaftSnapshotGivesItsRoomBack(t *testing.T) {
	t.Parallel()
	path := mounted(t, "-t", "tmpfs", "-o", "size=1m", "tmpfs")
	dir, err := persistence.OpenDirectory(filepath.Join(path, "data"))
	require.NoError(t, err)
	defer dir.Close()
	require.NoError(t, dir.Claim(node.Cluster, "n1"))
	store, err := raftstore.Open(dir)
	require.NoError(t, err)
	defer store.Close()

	const free = 256 << 10
	fillTo(t, path, free)
	// The room runs out during the state, or exactly after it. Raft ends a snapshot in either way.
	for _, size := range []int{2 * free, free} {
		for _, end := range []func(raft.SnapshotSink) error{raft.SnapshotSink.Cancel, raft.SnapshotSink.Close} {
			sink, err := store.Snapshots().Create(raft.SnapshotVersionMax, 5, 1, raft.Configuration{}, 1, nil)
			require.NoError(t, err)
			_, _ = sink.Write(make([]byte, size))
			require.Zero(t, freeBytes(t, path))
			_ = end(sink)
			require.EqualValues(t, free, freeBytes(t, path))
			left, err := filepath.Glob(filepath.Join(dir.Path, "raft", "snapshots", "*"))
			require.NoError(t, err)
			require.Empty(t, left)
		}
	}
}

func TestASingleNodeOutlivesAReallyFullDisk(t *testing.T) {
	t.Parallel()
	path := mounted(t, "-t", "tmpfs", "-o", "size=4m", "tmpfs")
	s := startServer(t, "--data-dir", filepath.Join(path, "data"))
	plant(t, s, "before")
	makeRoom := fillTo(t, path, 0)
	limiter, acknowledged, uncertain := chargeUntilRefused(t, s)

	s.Kill()
	launch(t, s)
	assert.GreaterOrEqual(t, used(t, connect(t, s), limiter), acknowledged)
	assert.LessOrEqual(t, used(t, connect(t, s), limiter), acknowledged+uncertain)
	makeRoom()
	start(t, s)
	plant(t, s, "after")
	s.Kill()
	start(t, s)
	verify(t, s, "before", "after")
}

func TestRestoreReadsAReadOnlyMount(t *testing.T) {
	t.Parallel()
	inBothModes(t, func(t *testing.T, c testbed.Cluster) {
		start(t, c...)
		leader, _ := leaderOf(t, c)
		plant(t, leader, "a")
		c.Kill()
		readOnly := mounted(t, "--bind", "-o", "ro", leader.DataDir())
		require.ErrorIs(t, os.WriteFile(filepath.Join(readOnly, "probe"), nil, 0o600), unix.EROFS)

		s := newServer(t)
		restore(t, readOnly, s)
		start(t, s)
		verify(t, s, "a")
	})
}
