package watch

import (
	"os"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestEachChangeIsReportedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		t.Chdir(t.TempDir())
		write := func(path, content string) {
			require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
			require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
		}
		write("..1/secret", "one")
		write("..2/secret", "two")
		require.NoError(t, os.Symlink("..1", "..data"))
		require.NoError(t, os.Symlink("..data/secret", "secret"))

		var reloads atomic.Int32
		hangUps := make(chan os.Signal)
		go New("secret", "rules").run(t.Context(), hangUps, func() { reloads.Add(1) })
		time.Sleep(Interval / 2)
		after := func(change string, want int) {
			time.Sleep(10 * Interval)
			require.EqualValues(t, want, reloads.Swap(0), change)
		}

		after("nothing", 0)
		require.NoError(t, os.Symlink("..2", "..next"))
		require.NoError(t, os.Rename("..next", "..data"))
		after("a link was swapped", 1)
		write("secret", "two")
		after("the same content", 0)
		write("secret", "th")
		time.Sleep(Interval)
		write("secret", "three")
		after("a slow write", 1)
		require.NoError(t, os.Remove("secret"))
		after("a file was removed", 1)
		write("rules/a.yaml", "a")
		after("a directory appeared", 1)
		write("rules/.a.yaml.swp", "a")
		after("a hidden file", 0)
		write("rules/a.yaml", "b")
		after("a file in the directory changed", 1)
		hangUps <- syscall.SIGHUP
		after("SIGHUP", 1)
	})
}
