package scenarios

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/clock/clocktest"
	"github.com/limitkv/limitkv/persistence"
)

// bootSource is a clock.BootSource. A test simulates a reboot by changing bootID.
type bootSource struct {
	clocktest.Source
	bootID       string
	uptimeOffset limiter.Micros
}

func (s *bootSource) ReadBootClock() (string, limiter.Micros) {
	return s.bootID, s.Elapsed() + s.uptimeOffset
}

func createLongLivedState(t *testing.T, path string, source *bootSource) {
	client, stop := startSingle(t, path, source)
	defer stop()
	expect(t, client, "RL.CHECK quota fixed 1 month", "1 1 0 0 2678400000")
	expect(t, client, "RL.CHECK bucket token 1 1d", "1 1 0 0 86400000")
	expect(t, client, "RL.BAN abuser FOR 30d", "OK")
}

// verifyStateAfterOneHour checks the state of createLongLivedState.
func verifyStateAfterOneHour(t *testing.T, path string, source *bootSource) {
	client, stop := startSingle(t, path, source)
	defer stop()
	expect(t, client, "RL.PEEK quota fixed 1 month", "0 1 0 2674800000 2674800000")
	expect(t, client, "RL.PEEK bucket token 1 1d", "0 1 0 82800000 82800000")
	expect(t, client, "RL.CHECK abuser token 1 1d", "0 0 0 2588400000 0")
}

func listDowntimeBackups(t *testing.T, path string) []string {
	backups, err := filepath.Glob(filepath.Join(path, "before-downtime-*"))
	require.NoError(t, err)
	return backups
}

func TestDowntime_SameBootIgnoresWallClock(t *testing.T) {
	t.Parallel()
	source, path := &bootSource{bootID: "first"}, t.TempDir()
	createLongLivedState(t, path, source)
	source.Pass(limiter.Hour)
	source.StepWall(365 * limiter.Day)
	verifyStateAfterOneHour(t, path, source)
	source.StepWall(-365 * limiter.Day)
	verifyStateAfterOneHour(t, path, source)
	source.StepWall(-365 * limiter.Day)
	verifyStateAfterOneHour(t, path, source)
	require.Empty(t, listDowntimeBackups(t, path))
}

func TestDowntime_ClonedMachineIgnoresBootClock(t *testing.T) {
	t.Parallel()
	source, path := &bootSource{bootID: "shared by the clones"}, t.TempDir()
	createLongLivedState(t, path, source)
	source.Pass(limiter.Hour)
	source.uptimeOffset = 90 * limiter.Day
	verifyStateAfterOneHour(t, path, source)
}

func TestDowntime_RebootSavesRestorableBackup(t *testing.T) {
	t.Parallel()
	source, path := &bootSource{bootID: "first"}, t.TempDir()
	createLongLivedState(t, path, source)
	source.Pass(limiter.Hour)
	source.bootID = "second"
	verifyStateAfterOneHour(t, path, source)
	require.Empty(t, listDowntimeBackups(t, path), "the downtime is under a day")

	source.bootID = "third"
	source.StepWall(365 * limiter.Day)
	client, stop := startSingle(t, path, source)
	expect(t, client, "RL.CHECK bucket token 1 1d", "1 1 0 0 86400000")
	stop()
	backups := listDowntimeBackups(t, path)
	require.Len(t, backups, 1)

	source.StepWall(-365 * limiter.Day)
	file, err := os.Open(backups[0])
	require.NoError(t, err)
	defer file.Close()
	snapshot, err := persistence.ReadSnapshot(file)
	require.NoError(t, err)
	restored, err := persistence.OpenDirectory(t.TempDir())
	require.NoError(t, err)
	// An operator who deletes only the data files leaves the anchor of the wrong clock in the directory.
	const anchorName = "boot-anchor"
	require.NoError(t, os.Rename(filepath.Join(path, anchorName), filepath.Join(restored.Path, anchorName)))
	require.NoError(t, restored.Restore(snapshot.Engine))
	require.NoError(t, restored.Close())
	verifyStateAfterOneHour(t, restored.Path, source)
}

func TestDowntime_BackupCountIsBounded(t *testing.T) {
	t.Parallel()
	source, path := &bootSource{}, t.TempDir()
	for range 6 {
		client, stop := startSingle(t, path, source)
		expect(t, client, "RL.CHECK bucket token 1 1d", "1 1 0 0 86400000")
		stop()
		source.Pass(2 * limiter.Day)
	}
	require.Len(t, listDowntimeBackups(t, path), 3)
}
