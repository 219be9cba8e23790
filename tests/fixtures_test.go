package tests

import (
	"archive/zip"
	"bytes"
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/tests/testbed"
)

var writeFixtures = flag.Bool("write-fixtures", false, "replace the fixtures of the current format with ones that this version writes")

// The files in each testdata/format-N.
const (
	singleFixture  = "single.zip"
	clusterFixture = "cluster.zip"
	backupFixture  = "backup.lkv"
	// expectedFixture is a transcript of what each of the others holds.
	expectedFixture = "expected.txt"
)

func TestEveryFormatSoFarOpensWhole(t *testing.T) {
	t.Parallel()
	for version := format.V1; version <= format.Latest; version++ {
		dir := fixtureDir(version)
		if _, err := os.Stat(dir); version == format.Latest && errors.Is(err, fs.ErrNotExist) {
			t.Run(filepath.Base(dir), func(t *testing.T) { t.Skip("write its fixtures before this format is released") })
			continue
		}
		check := func(t *testing.T, s *testbed.Server) {
			expected := string(readFile(t, filepath.Join(dir, expectedFixture)))
			start(t, s)
			play(t, connect(t, s), expected)
			// What this version adds to the old files is readable along with them.
			plant(t, s, "new")
			s.Kill()
			start(t, s)
			// Without its prompt, the step is skipped: the new keys have changed the count.
			play(t, connect(t, s), strings.Replace(expected, "> DBSIZE", "DBSIZE", 1))
			verify(t, s, "new")
		}
		for name, describe := range map[string]func(*testing.T) *testbed.Server{
			singleFixture:  func(t *testing.T) *testbed.Server { return newServer(t) },
			clusterFixture: func(t *testing.T) *testbed.Server { return newLoneNode(t, "n1") },
		} {
			t.Run(filepath.Join(filepath.Base(dir), name), func(t *testing.T) {
				s, restored := describe(t), newServer(t)
				archive, err := zip.OpenReader(filepath.Join(dir, name))
				require.NoError(t, err)
				defer archive.Close()
				require.NoError(t, os.CopyFS(s.DataDir(), archive))
				restore(t, s.DataDir(), restored)
				check(t, restored)
				check(t, s)
			})
		}
		t.Run(filepath.Join(filepath.Base(dir), backupFixture), func(t *testing.T) {
			s := newServer(t)
			restore(t, filepath.Join(dir, backupFixture), s)
			check(t, s)
		})
	}
}

func fixtureDir(version format.Version) string {
	return filepath.Join("testdata", fmt.Sprint("format-", version))
}

// Days and weeks are planted only here, where they cannot end during a test.
const (
	plantingCalendars = `
> RL.CHECK @day fixed 10 day TZ America/New_York COST 2
1 10 8 0 #
> RL.CHECK @week fixed 10 week COST 3
1 10 7 0 #
`
	inspectionOfCalendars = `> RL.PEEK @day fixed 10 day TZ America/New_York
1 10 8 0 #
> RL.PEEK @week fixed 10 week
1 10 7 0 #
`
)

// TestWriteFixtures is the generator. Its servers' wall clocks are faked to say 2100. A server's
// steady time never goes back, so until then each one that opens the fixtures finds the time just
// after they were written, and everything in them still live.
func TestWriteFixtures(t *testing.T) {
	if !*writeFixtures {
		t.Skip("runs only with -write-fixtures")
	}
	dir := fixtureDir(format.Latest)
	require.NoError(t, os.MkdirAll(dir, 0o755))
	save := func(name string, data []byte) {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), data, 0o644))
	}

	faulty, err := testbed.Build(t.TempDir(), "faults")
	require.NoError(t, err)
	settings := t.TempDir()
	ahead := time.Until(time.Date(2100, time.June, 16, 12, 0, 0, 0, time.UTC))
	require.NoError(t, os.WriteFile(filepath.Join(settings, "clock"), []byte(ahead.String()), 0o600))

	// The cluster has one member, so that opening it needs none of the ports that it has stored.
	for name, s := range map[string]*testbed.Server{singleFixture: newServer(t), clusterFixture: newSoleMember(t)} {
		s.Binary, s.Env = faulty, []string{"LIMITKV_FAULT_DIR=" + settings}
		start(t, s)
		client := connect(t, s)
		play(t, client, prefixed(planting+plantingCalendars+plantingPolicies, "snapshot"))
		compact(t, s)
		play(t, client, prefixed(planting+plantingCalendars+plantingPolicies, "log"))
		expected := "> DBSIZE\n" + say(client, "DBSIZE")
		for _, prefix := range []string{"snapshot", "log"} {
			expected += prefixed(inspection+inspectionOfCalendars+inspectionOfPolicies, prefix)
		}
		save(expectedFixture, []byte(expected))
		if name == singleFixture {
			save(backupFixture, readFile(t, backUp(t, s)))
		}
		require.NoError(t, s.Stop())

		snapshot := string(readFile(t, snapshots(t, s)[0]))
		require.True(t, strings.Contains(snapshot, "snapshot:week") && !strings.Contains(snapshot, "log:fixed"),
			"the snapshot came at the wrong moment: run this again")
		// With this file, the fixtures would age by the boot clock until the machine reboots.
		require.NoError(t, os.Remove(filepath.Join(s.DataDir(), "boot-anchor")))
		save(name, zipped(t, os.DirFS(s.DataDir())))
	}
}

func zipped(t *testing.T, dir fs.FS) []byte {
	var data bytes.Buffer
	archive := zip.NewWriter(&data)
	require.NoError(t, archive.AddFS(dir))
	require.NoError(t, archive.Close())
	return data.Bytes()
}
