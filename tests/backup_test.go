package tests

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

// backUp saves a running server's state, and returns the file's path.
func backUp(t *testing.T, s *testbed.Server, flags ...string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "backup")
	succeeds(t, append([]string{"backup", path, "--addr", s.Addr}, flags...)...)
	return path
}

func restore(t *testing.T, from string, servers ...*testbed.Server) {
	t.Helper()
	for _, s := range servers {
		succeeds(t, "restore", from, "--data-dir", s.DataDir())
	}
}

func TestRestoreInEveryDirection(t *testing.T) {
	t.Parallel()
	inBothModes(t, func(t *testing.T, source testbed.Cluster) {
		start(t, source...)
		leader, _ := leaderOf(t, source)
		last := source[len(source)-1]
		plant(t, leader, "snapshot")
		compact(t, last)
		plant(t, leader, "log")
		file := backUp(t, last)
		source.Kill()

		for name, from := range map[string]string{"file": file, "directory": last.DataDir()} {
			t.Run(name+" to one node", func(t *testing.T) {
				s := newServer(t)
				restore(t, from, s)
				start(t, s)
				verify(t, s, "snapshot", "log")
			})
			t.Run(name+" to three", func(t *testing.T) {
				c := newCluster(t)
				// The other founders may be empty, or have the same data.
				if restore(t, from, c[1]); from == file {
					restore(t, from, c[0], c[2])
				}
				start(t, c...)
				c[1].Kill()
				verify(t, c[0], "snapshot", "log")
			})
		}
	})
}

func TestLostQuorumIsRecoveredFromTheLastNode(t *testing.T) {
	t.Parallel()
	c := startCluster(t)
	plant(t, c[0], "a")
	last := c[2]
	verify(t, last, "a")
	c.Kill()

	// Two empty nodes are a majority of the addresses, and must not serve as if nothing had been charged.
	wipe(t, c[0])
	wipe(t, c[1])
	for _, s := range c {
		s.Flags = append(s.Flags, impatient)
		launch(t, s)
	}
	for _, s := range c {
		expect(t, connect(t, s), "RL.PEEK a:fixed fixed 10 366d", "(error) NOLEADER ...")
	}

	c.Kill()
	wipe(t, c[0])
	wipe(t, c[1])
	restore(t, last.DataDir(), c[0])
	wipe(t, last)
	for _, s := range c {
		s.Flags = append(s.Flags, patient)
	}
	start(t, c...)
	for _, s := range c {
		verify(t, s, "a")
	}
}

func TestBackupUnderLoadIsOneMoment(t *testing.T) {
	t.Parallel()
	inBothModes(t, func(t *testing.T, c testbed.Cluster) {
		const keys = 2000 // A backup of several pieces.
		start(t, c...)
		dial(t, c[0].Addr).exchange(pipeline(0, keys, func(i int) string { return "RL.CHECK " + longKey(i) + " token 1 1d" }))
		l := startLoad(t, connect(t, c[0]))
		l.progress(t)
		before := l.acknowledged.Load()
		file := backUp(t, c[len(c)-1])
		l.finishExactly(t, c[0])

		restored := newServer(t)
		restore(t, file, restored)
		start(t, restored)
		assert.GreaterOrEqual(t, charged(t, restored), before)
		expect(t, connect(t, restored), "DBSIZE", "2002")
	})
}

func TestBackupAndRestoreDestroyNothing(t *testing.T) {
	t.Parallel()
	s, fresh := startServer(t), newServer(t)
	plant(t, s, "a")
	file := backUp(t, s)
	saved := readFile(t, file)

	assert.Contains(t, fails(t, "restore", s.DataDir(), "--data-dir", fresh.DataDir()), "in use")
	assert.Contains(t, fails(t, "restore", tempFile(t, string(halving(saved))), "--data-dir", fresh.DataDir()), "cut short")
	assert.Contains(t, fails(t, "restore", tempFile(t, "not a backup at all"), "--data-dir", fresh.DataDir()), "not a limitkv file")
	assert.Contains(t, fails(t, "restore", t.TempDir(), "--data-dir", fresh.DataDir()), "not a limitkv data directory")
	assert.NoDirExists(t, fresh.DataDir())

	require.NoError(t, s.Stop())
	before := fingerprints(t, s)
	assert.Contains(t, fails(t, "restore", file, "--data-dir", s.DataDir()), "already has data")
	restore(t, s.DataDir(), fresh)
	assert.Equal(t, before, fingerprints(t, s))

	assert.Contains(t, fails(t, "backup", file, "--addr", s.Addr), "no backup from "+s.Addr)
	assert.Equal(t, saved, readFile(t, file))
}

func TestRestoredNodeDoesNotJoinARunningCluster(t *testing.T) {
	t.Parallel()
	c := startCluster(t)
	file := backUp(t, c[0])
	plant(t, c[0], "later")
	wipe(t, c[2])
	restore(t, file, c[2])
	assert.Contains(t, refusal(t, c[2]), "its cluster is already running")
	verify(t, c[0], "later")
}

func TestInitMakesAnEmptyDirectoryOnlyOnce(t *testing.T) {
	t.Parallel()
	s := newServer(t)
	succeeds(t, "init", "--data-dir", s.DataDir())
	start(t, s)
	expect(t, connect(t, s), "DBSIZE", "0")
	plant(t, s, "a")
	require.NoError(t, s.Stop())

	before := fingerprints(t, s)
	assert.Contains(t, fails(t, "init", "--data-dir", s.DataDir()), "already has data")
	assert.Equal(t, before, fingerprints(t, s))
}
