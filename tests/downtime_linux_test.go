//go:build long

package tests

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

func TestDowntime_WallClockOneYearAhead(t *testing.T) {
	t.Parallel()
	faultyBinary, err := testbed.Build(t.TempDir(), "faults")
	require.NoError(t, err)
	for name, createServer := range map[string]func(*testing.T) *testbed.Server{
		"single node": func(t *testing.T) *testbed.Server { return startServer(t) },
		"cluster":     func(t *testing.T) *testbed.Server { return startShard(t) },
		"shard":       func(t *testing.T) *testbed.Server { return startShards(t, 1)[0] },
	} {
		t.Run(name, func(t *testing.T) {
			s := createServer(t)
			expect(t, connect(t, s), "RL.BAN bar FOR 30d", "OK")
			anchorPath := filepath.Join(s.DataDir(), "boot-anchor")
			eventually(t, func() error {
				_, err := os.Stat(anchorPath)
				return err
			})
			require.NoError(t, s.Stop())
			settings := t.TempDir()
			require.NoError(t, os.WriteFile(filepath.Join(settings, "clock"), []byte("8760h"), 0o600))
			s.Binary = faultyBinary
			s.Env = []string{"LIMITKV_FAULT_DIR=" + settings}
			start(t, s)
			require.Contains(t, say(connect(t, s), "RL.ASSIGNMENTS 0"), "bar")
			require.NoError(t, s.Stop())

			// Without the anchor, the start is equivalent to one after a reboot. The wall offset has
			// absorbed the first year, so the clock moves ahead by another.
			require.NoError(t, os.WriteFile(filepath.Join(settings, "clock"), []byte("17520h"), 0o600))
			require.NoError(t, os.Remove(anchorPath))
			start(t, s)
			require.NotContains(t, say(connect(t, s), "RL.ASSIGNMENTS 0"), "bar")
			backups := dataFiles(t, s, "before-downtime-*")
			require.Len(t, backups, 1)
			require.Contains(t, s.Log(), "limitkv restore "+backups[0])
			restored := newServer(t)
			restore(t, backups[0], restored)
			start(t, restored)
			require.Contains(t, say(connect(t, restored), "RL.ASSIGNMENTS 0"), "bar")
		})
	}
}
