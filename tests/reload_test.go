package tests

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/limitkv/limitkv/tests/testbed"
)

// volume is a directory of files that change together, as Kubernetes mounts a Secret: each file
// is a link through ..data, and that one link is swapped.
type volume struct {
	t   *testing.T
	dir string
}

func newVolume(t *testing.T, files map[string]string) volume {
	v := volume{t, t.TempDir()}
	v.update(files)
	for name := range files {
		require.NoError(t, os.Symlink(filepath.Join("..data", name), v.path(name)))
	}
	return v
}

func (v volume) path(name string) string { return filepath.Join(v.dir, name) }

func (v volume) update(files map[string]string) {
	version, err := os.MkdirTemp(v.dir, "..version")
	require.NoError(v.t, err)
	for name, content := range files {
		require.NoError(v.t, os.WriteFile(filepath.Join(version, name), []byte(content), 0o600))
	}
	require.NoError(v.t, os.Symlink(version, v.path("..next")))
	require.NoError(v.t, os.Rename(v.path("..next"), v.path("..data")))
}

func asNotepadSaves(text string) string {
	return "\ufeff" + strings.ReplaceAll(text+"\n\n", "\n", "\r\n")
}

// awaitNewLog makes a change, and waits until the server logs a text once more.
func awaitNewLog(t *testing.T, s *testbed.Server, text string, change func()) {
	t.Helper()
	earlier := len(s.Log())
	change()
	eventually(t, func() error { return unless(strings.Contains(s.Log()[earlier:], text), "no log of "+text) })
}

func TestSighupReloadsAndNeverKills(t *testing.T) {
	t.Parallel()
	plain, secured := startServer(t), secure(t, newServer(t))
	start(t, secured)
	require.NoError(t, plain.Signal(syscall.SIGHUP))
	awaitNewLog(t, secured, "reloaded the password", func() { require.NoError(t, secured.Signal(syscall.SIGHUP)) })
	for _, s := range []*testbed.Server{plain, secured} {
		expect(t, connect(t, s), "PING", "PONG")
		require.NoError(t, s.Stop())
	}
}

func TestABadPasswordFileKeepsTheOldValue(t *testing.T) {
	t.Parallel()
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(adminPassword + "\r\n")
	require.NoError(t, err)
	v := newVolume(t, map[string]string{"password": asNotepadSaves(password)})
	s := newServer(t, "--password-file", v.path("password"), "--admin-password-file", tempFile(t, wide))
	s.Options.Password = password
	start(t, s)
	for complaint, files := range map[string]map[string]string{
		"is empty": {"password": "\n"}, "no such file": {}, "must differ": {"password": password + "\n" + adminPassword},
	} {
		awaitNewLog(t, s, complaint, func() { v.update(files) })
		expect(t, connectWith(t, s, ""), "PING", "(error) NOAUTH ...")
		expect(t, connect(t, s), "FLUSHALL", "(error) NOPERM ...")
		expect(t, connectWith(t, s, adminPassword), "FLUSHALL", "OK")
	}
	assert.NotRegexp(t, password+"|"+adminPassword, s.Log())
}

func TestAPasswordCanComeFromAPipe(t *testing.T) {
	t.Parallel()
	s := newServer(t)
	s.Wrapper, s.Options.Password = []string{"bash", "-c", `exec "$@" --password-file <(echo ` + password + `)`, "bash"}, password
	start(t, s)
	expect(t, connectWith(t, s, ""), "PING", "(error) NOAUTH ...")
}

func TestRotationUnderLoadFailsNoCall(t *testing.T) {
	t.Parallel()
	const nextPassword, nextSecret = "the-next-password", "the-next-secret-of-the-cluster"
	c, volumes := newCluster(t), map[*testbed.Server]volume{}
	var current atomic.Pointer[string]
	current.Store(new(password))
	var clients []*redis.Client
	for _, s := range c {
		v := newVolume(t, map[string]string{"password": password, "secret": clusterSecret})
		volumes[s], s.Flags = v, append(s.Flags, "--password-file", v.path("password"), "--cluster-secret-file", v.path("secret"))
		s.Options.CredentialsProvider = func() (string, string) { return "", *current.Load() }
		s.Options.ConnMaxLifetime = 20 * time.Millisecond // The load keeps authenticating.
		clients = append(clients, connect(t, s))
	}
	start(t, c...)
	l := startLoad(t, clients...)

	// The new value is first accepted everywhere, then used everywhere, and then the old one goes.
	for step, layout := range []string{"%[1]s\n%[2]s\n", "%[2]s\n%[1]s\n", "%[2]s\n"} {
		for _, s := range c {
			volumes[s].update(map[string]string{
				"password": fmt.Sprintf(layout, password, nextPassword), "secret": fmt.Sprintf(layout, clusterSecret, nextSecret),
			})
			eventually(t, func() error {
				log := s.Log()
				return unless(strings.Count(log, "reloaded the password") > step && strings.Count(log, "reloaded the cluster secret") > step, "loading")
			})
			l.progress(t)
		}
		current.Store(new(nextPassword))
	}
	l.finishExactly(t, c[0])

	// A node that starts afresh knows only the new secret, so the others must really have it.
	require.NoError(t, c[2].Stop())
	start(t, c[2])
	for _, s := range c {
		expect(t, connectWith(t, s, password), "PING", "(error) WRONGPASS ...")
	}
}
