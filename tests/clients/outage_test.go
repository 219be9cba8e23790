//go:build clients

package clients

import (
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

const (
	// maxRecoveryTime is the time from a leader's freeze to a client's next successful call. With the
	// margin, it still fails a client that needs two call timeouts.
	maxRecoveryTime = 7 * time.Second
	// maxFailureTime is the longest documented time for a call to fail: that of redis-py in cluster mode.
	maxFailureTime = 6 * time.Second
	// schedulingMargin is added to both for a busy machine.
	schedulingMargin = 3 * time.Second
)

func loadSnippetClients(t *testing.T) []client {
	return slices.Concat(goSnippetClients, loadScriptedClients(t))
}

// runForEachCaller runs test concurrently for all callers, and waits for it to return.
func runForEachCaller(callers []*caller, test func(c *caller)) {
	var group sync.WaitGroup
	for _, c := range callers {
		group.Go(func() { test(c) })
	}
	group.Wait()
}

// The phases share one cluster and one process per snippet. The server has its default
// --request-timeout, which the snippets' timeouts are chosen for.
func TestSnippets_Outages(t *testing.T) {
	nodes := start(t, testbed.NewCluster(binary, t.TempDir()), "open sesame")
	leader, followers, err := nodes.Leader()
	require.NoError(t, err)
	callers := connectCallers(t, loadSnippetClients(t), leader, followers)
	// go-redis keeps the sentinel that replies first. This client covers the case that it is the leader.
	callers = append(callers, &caller{
		client: client{name: "go-redis-sentinel-at-leader"},
		check:  goRedis(newFailoverClient)(t, []string{leader.Addr}, leader.Options.Password),
	})
	for _, c := range callers {
		// A call may fail here, so every retry needs an ID.
		c.withIDs = true
		c.plain = false
		c.rides = false
		c.interval = 20 * time.Millisecond
	}
	assertCallsFail := func(t *testing.T, callCount int) {
		runForEachCaller(callers, func(c *caller) {
			for range callCount {
				startTime := time.Now()
				_, err := c.check(meter("outage:" + c.name)...)
				elapsed := time.Since(startTime)
				t.Logf("%s: failed after %s: %.100v", c.name, elapsed.Round(time.Millisecond), err)
				assert.Less(t, elapsed, maxFailureTime+schedulingMargin, c.name)
				assert.Error(t, err, c.name)
			}
		})
	}

	t.Run("leader frozen", func(t *testing.T) {
		callThrough(t, callers, followers[0], func() {
			for _, c := range callers {
				c.longest.Store(0) // Exclude the time to start the client.
			}
			require.NoError(t, leader.Signal(syscall.SIGSTOP))
		})
		for _, c := range callers {
			assert.Less(t, time.Duration(c.longest.Load()), maxRecoveryTime+schedulingMargin, c.name)
		}
	})
	t.Run("all nodes frozen", func(t *testing.T) {
		for _, s := range followers {
			require.NoError(t, s.Signal(syscall.SIGSTOP))
		}
		assertCallsFail(t, 2) // The second call starts while the client is reconnecting.
	})
	t.Run("all nodes killed", func(t *testing.T) {
		nodes.Kill()
		assertCallsFail(t, 1)
	})
	t.Run("all nodes restarted", func(t *testing.T) {
		require.NoError(t, nodes.Start())
		callThrough(t, callers, followers[0], func() {})
	})
}
