package tests

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

// Every call of a load charges both of these, and neither gives anything back during a test.
const (
	loadLog     = "load:log log 1000000 1d"
	loadCounter = "load:counter fixed 1000000 366d"
)

// load is callers that charge without pause. Each stops at its first error.
type load struct {
	acknowledged atomic.Int64
	stop         context.CancelFunc
	running      sync.WaitGroup

	mu     sync.Mutex
	errors []string
}

// startLoad sends no IDs, so only the server keeps a call from being charged twice.
func startLoad(t *testing.T, clients ...*redis.Client) *load {
	const callersPerClient = 4
	ctx, stop := context.WithCancel(t.Context())
	l := &load{stop: stop}
	t.Cleanup(l.running.Wait)
	orders := []string{loadLog + " AND " + loadCounter, loadCounter + " AND " + loadLog}
	for _, client := range clients {
		for i := range callersPerClient {
			l.running.Go(func() {
				for ctx.Err() == nil && l.call(client, "RL.MCHECK "+orders[i%2]) {
					l.acknowledged.Add(1)
				}
			})
		}
	}
	return l
}

func (l *load) call(client *redis.Client, command string) bool {
	reply := say(client, command)
	if strings.HasPrefix(reply, "[1 ") {
		return true
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.errors = append(l.errors, reply)
	return false
}

// progress waits for a hundred more charges, none of which may fail.
func (l *load) progress(t *testing.T) {
	t.Helper()
	goal := l.acknowledged.Load() + 100
	eventually(t, func() error { return unless(l.acknowledged.Load() >= goal || len(l.failures()) > 0, "no progress") })
	require.Empty(t, l.failures())
}

func (l *load) failures() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.errors
}

// finish ends the load, and returns how many charges were acknowledged.
func (l *load) finish() int64 {
	l.stop()
	l.running.Wait()
	return l.acknowledged.Load()
}

// charged returns what loads have been charged, which must be the same on both limiters.
func charged(t *testing.T, s *testbed.Server) int64 {
	t.Helper()
	client := connect(t, s)
	total := used(t, client, loadLog)
	require.Equal(t, total, used(t, client, loadCounter), "half of an RL.MCHECK was kept")
	return total
}

// finishExactly ends a load that must have seen no error, no lost charge and no double one.
func (l *load) finishExactly(t *testing.T, s *testbed.Server) {
	t.Helper()
	l.progress(t)
	acknowledged := l.finish()
	require.Empty(t, l.failures())
	require.Equal(t, acknowledged, charged(t, s))
}

// longKey returns a key of about a kilobyte, which fills memory or a disk with few calls.
func longKey(i int) string { return strconv.Itoa(i) + strings.Repeat("k", 1000) }

// churn writes about so many bytes to the log, in small batches, and leaves only a few live keys.
func churn(t *testing.T, s *testbed.Server, bytes int) {
	t.Helper()
	const keys = 32
	conn := dial(t, s.Addr)
	batch := pipeline(0, keys, func(i int) string { return fmt.Sprint("RL.CHECK ", longKey(i), " fixed 1000000 1d") })
	for written := 0; written < bytes; written += keys * len(longKey(0)) {
		got := conn.exchange(batch)
		require.Equal(t, keys, allowed(got), "%.200q", got)
	}
}
