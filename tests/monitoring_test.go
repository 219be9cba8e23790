package tests

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestMetricsOfASingleNode(t *testing.T) {
	t.Parallel()
	s := newServer(t, "--max-memory=256MiB")
	web := s.EnableHTTP()
	start(t, s)
	conn := dial(t, s.Addr)
	for i, algorithm := range []string{"fixed", "sliding", "log", "token", "leaky"} {
		limiter := fmt.Sprint("k ", algorithm, " ", i+1, " 366d\r\n")
		conn.exchange(strings.Repeat("RL.CHECK "+limiter, 10) + "RL.PEEK " + limiter)
		assert.EqualValues(t, i+1, metric(t, web, `decisions_total{algorithm="`+algorithm+`",outcome="allowed"}`))
		assert.EqualValues(t, 9-i, metric(t, web, `decisions_total{algorithm="`+algorithm+`",outcome="denied"}`))
	}
	assert.EqualValues(t, 5, metric(t, web, "keys"))
	assert.EqualValues(t, 256*mib, metric(t, web, "memory_max_bytes"))
	assert.GreaterOrEqual(t, metric(t, web, "batch_duration_seconds_count"), int64(5))
	assert.Positive(t, metric(t, web, "memory_used_bytes"))
	assert.Positive(t, metric(t, web, "disk_used_bytes"))
	awaitMetric(t, web, "connections", 1)
	awaitStatus(t, web, "/healthz", http.StatusOK)
	awaitStatus(t, web, "/readyz", http.StatusOK)
	awaitStatus(t, web, "/debug/pprof/", http.StatusNotFound)
	expect(t, connect(t, s), "INFO stats", "...decisions_allowed:15\r\ndecisions_denied:35\r\n...")
}

func TestReadinessFollowsTheQuorum(t *testing.T) {
	t.Parallel()
	c := newCluster(t, impatient)
	s, web := c[0], c[0].EnableHTTP()
	notReady := func() {
		t.Helper()
		awaitStatus(t, web, "/readyz", http.StatusServiceUnavailable)
		awaitStatus(t, web, "/healthz", http.StatusOK)
		awaitMetric(t, web, "raft_has_leader", 0)
		assert.Contains(t, fails(t, "healthcheck", "--addr", s.Addr), "is not ready")
	}
	launch(t, s)
	notReady()
	expect(t, connect(t, s), "RL.CHECK k log 5 1h", "(error) NOLEADER ...")
	assert.EqualValues(t, 1, metric(t, web, `errors_total{kind="noleader"}`))

	start(t, c...)
	awaitStatus(t, web, "/readyz", http.StatusOK)
	eventually(t, func() error { _, err := run(t, "healthcheck", "--addr", s.Addr); return err })
	promote(t, s)
	for series, want := range map[string]int64{"raft_leader": 1, "raft_voters": 3, "raft_voters_reachable": 3, "raft_lag_entries": 0} {
		awaitMetric(t, web, series, want)
	}
	assert.Positive(t, metric(t, web, "raft_term"))

	c[1:].Kill()
	notReady()
	awaitMetric(t, web, "raft_voters_reachable", 1)
}

func TestHealthcheck(t *testing.T) {
	t.Parallel()
	s := secure(t, newServer(t))
	start(t, s)
	stranger := []string{"healthcheck", "--addr", s.Addr}
	known := append([]string{"healthcheck", "--password-file", tempFile(t, password)}, stranger[1:]...)
	assert.Equal(t, "ready\n", succeeds(t, known...))
	assert.Contains(t, fails(t, stranger...), "NOAUTH")
	s.Kill()
	assert.Contains(t, fails(t, known...), "no answer from "+s.Addr)
}

func TestLogsAreJSONAndIncludeRafts(t *testing.T) {
	t.Parallel()
	c := startCluster(t, "--log-format=json", "--log-level=debug")
	leader, others := leaderOf(t, c)
	leader.Kill()
	plant(t, others[0], "a")
	require.NoError(t, others[0].Stop())

	var components []string
	for line := range strings.Lines(leader.Log() + others[0].Log()) {
		var entry struct{ Time, Level, Msg, Component string }
		require.NoError(t, json.Unmarshal([]byte(line), &entry), line)
		assert.NotContains(t, []string{entry.Time, entry.Level, entry.Msg}, "", line)
		components = append(components, entry.Component)
	}
	assert.Subset(t, components, []string{"", "raft"})
}

func TestTrafficIsNotLogged(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	awaitLog(t, s, "msg=serving")
	before := s.Log()
	plant(t, s, "a")
	verify(t, s, "a")
	compact(t, s)
	dial(t, s.Addr).lastWords("INCR k\r\n*x\r\n")
	// The one administrative command of plant is RL.RESET.
	assert.Regexp(t, `^[^\n]* msg=audit [^\n]* action=reset [^\n]*\n$`, strings.TrimPrefix(s.Log(), before))
}
