package tests

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

// patient goes first in every server's flags, so that a busy machine causes no timeouts.
const patient = "--request-timeout=30s"

// impatient overrides it where a test waits for that timeout.
const impatient = "--request-timeout=500ms"

// adopt kills the servers when the test ends, and shows their logs if it failed.
func adopt(t *testing.T, servers ...*testbed.Server) {
	t.Cleanup(func() {
		for _, s := range servers {
			if s.Kill(); t.Failed() {
				log := s.Log()
				t.Logf("the log of %s %s ends:\n%s", s.ID, s.Addr, log[max(0, len(log)-3000):])
			}
		}
	})
}

func newServer(t *testing.T, flags ...string) *testbed.Server {
	s := testbed.NewServer(binary, t.TempDir(), append([]string{patient}, flags...)...)
	adopt(t, s)
	return s
}

func startServer(t *testing.T, flags ...string) *testbed.Server {
	t.Helper()
	s := newServer(t, flags...)
	start(t, s)
	return s
}

// start starts those of the servers that are down, and waits until all are ready.
func start(t *testing.T, servers ...*testbed.Server) {
	t.Helper()
	require.NoError(t, testbed.Cluster(servers).Start())
}

// launch starts a server that may never become ready, and waits until it answers.
func launch(t *testing.T, s *testbed.Server) {
	t.Helper()
	require.NoError(t, s.Start())
	eventually(t, func() error { _, err := s.Info(); return err })
}

// wipe kills a server and removes its data.
func wipe(t *testing.T, s *testbed.Server) {
	t.Helper()
	s.Kill()
	require.NoError(t, os.RemoveAll(s.DataDir()))
}

// refusal starts a server that must exit with a failure, and returns what it said.
func refusal(t *testing.T, s *testbed.Server) string {
	t.Helper()
	earlier := len(s.Log())
	require.NoError(t, s.Start())
	var exit *exec.ExitError
	require.ErrorAs(t, s.Wait(), &exit)
	said := s.Log()[earlier:]
	require.NotContains(t, said, "goroutine ", "a message, not a crash")
	return said
}

// run runs the binary until it exits, and returns its output.
func run(t *testing.T, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(t.Context(), testbed.Patience)
	defer cancel()
	output, err := exec.CommandContext(ctx, binary, args...).CombinedOutput()
	return string(output), err
}

func succeeds(t *testing.T, args ...string) string {
	t.Helper()
	output, err := run(t, args...)
	require.NoError(t, err, output)
	return output
}

func fails(t *testing.T, args ...string) string {
	t.Helper()
	output, err := run(t, args...)
	require.Error(t, err, output)
	return output
}

func eventually(t *testing.T, condition func() error) {
	t.Helper()
	require.NoError(t, testbed.Await(condition))
}

// unless returns the complaint as an error, unless ok.
func unless(ok bool, complaint string) error {
	if ok {
		return nil
	}
	return fmt.Errorf("still: %s", complaint)
}

// awaitBelow waits until a measurement is less than limit.
func awaitBelow(t *testing.T, limit int64, measure func() int64) {
	t.Helper()
	eventually(t, func() error {
		got := measure()
		return unless(got < limit, fmt.Sprint(got, ", not below ", limit))
	})
}

func awaitLog(t *testing.T, s *testbed.Server, text string) {
	t.Helper()
	eventually(t, func() error { return unless(strings.Contains(s.Log(), text), "no log of "+text) })
}

// awaitInfo waits until a field of INFO has one of the values.
func awaitInfo(t *testing.T, s *testbed.Server, field string, values ...string) {
	t.Helper()
	eventually(t, func() error {
		info, _ := s.Info() // No answer is no value.
		return unless(slices.Contains(values, info[field]), field+":"+info[field])
	})
}

func infoField(t *testing.T, s *testbed.Server, field string) string {
	t.Helper()
	var info map[string]string
	eventually(t, func() (err error) { info, err = s.Info(); return err })
	require.Contains(t, info, field)
	return info[field]
}

func infoNumber(t *testing.T, s *testbed.Server, field string) int64 {
	t.Helper()
	n, err := strconv.ParseInt(infoField(t, s, field), 10, 64)
	require.NoError(t, err)
	return n
}
