package clients

import (
	"context"
	"fmt"
	"strconv"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/limitkv/limitkv/tests/testbed"
)

// client is a library in one of its modes.
type client struct {
	name string
	// plain clients use only the first address, and never look for another node.
	plain bool
	// rides is set if the loss of the leader must cost this client no error.
	rides   bool
	connect func(t *testing.T, addrs []string, password string) check
}

// check sends RL.CHECK with the arguments.
type check func(args ...string) ([]int64, error)

// runSingleNodeScenarios tests replies and authentication. The clients share each scenario's
// server, and each has its own keys.
func runSingleNodeScenarios(t *testing.T, clients []client) {
	for name, password := range map[string]string{"one node": "", "one node with a password": "open sesame"} {
		t.Run(name, func(t *testing.T) {
			node := oneNode(t, password)
			for _, c := range clients {
				t.Run(c.name, func(t *testing.T) { useUpALimit(t, c.name, c.connect(t, node.Addrs(), password)) })
			}
		})
	}
}

// runFailoverScenarios terminates the leader of a cluster that the clients share.
func runFailoverScenarios(t *testing.T, clients []client) {
	for name, signal := range map[string]syscall.Signal{"leader killed": syscall.SIGKILL, "leader stopped": syscall.SIGTERM} {
		t.Run(name, func(t *testing.T) { loseTheLeader(t, clients, signal) })
	}
}

func useUpALimit(t *testing.T, key string, check check) {
	for _, step := range []struct {
		cost string
		want []int64
	}{{"1", []int64{1, 5, 4}}, {"3", []int64{1, 5, 1}}, {"2", []int64{0, 5, 1}}, {"1", []int64{1, 5, 0}}} {
		reply, err := check(key, "log", "5", "1d", "COST", step.cost)
		require.NoError(t, err)
		require.Len(t, reply, 5)
		assert.Equal(t, step.want, reply[:3])
	}
	_, err := check(key, "no-such-algorithm", "5", "1d")
	require.ErrorContains(t, err, "no-such-algorithm")
	reply, err := check(key, "log", "5", "1d", "COST", "6")
	require.NoError(t, err)
	assert.Equal(t, []int64{0, 5, 0, -1}, reply[:4])
}

func loseTheLeader(t *testing.T, clients []client, signal syscall.Signal) {
	const password = "open sesame"
	leader, followers := threeNodes(t, password)
	callThrough(t, connectCallers(t, clients, leader, followers), followers[0], func() {
		require.NoError(t, leader.Signal(signal))
		if err := leader.Wait(); signal == syscall.SIGTERM {
			require.NoError(t, err)
		}
	})
}

// connectCallers connects each plain client to a follower, and the other clients to all nodes.
func connectCallers(t *testing.T, clients []client, leader *testbed.Server, followers testbed.Cluster) (callers []*caller) {
	for _, c := range clients {
		// The others are given the leader first, so that they lose their sentinel or seed too.
		addrs := append([]string{leader.Addr}, followers.Addrs()...)
		if c.plain {
			addrs = followers.Addrs()
		}
		// A plain client's node stays up, so it must manage without IDs.
		callers = append(callers, &caller{client: c, check: c.connect(t, addrs, leader.Options.Password), withIDs: !c.plain})
	}
	return callers
}

// callThrough keeps callers busy before, during and after an event, and then has a server
// that survived it confirm their charges.
func callThrough(t *testing.T, callers []*caller, survivor *testbed.Server, event func()) {
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	group, ctx := errgroup.WithContext(ctx)
	for _, c := range callers {
		group.Go(func() error { return c.run(ctx) })
	}

	awaitMoreCalls(ctx, t, callers)
	event()
	awaitMoreCalls(ctx, t, callers)
	stop()
	require.NoError(t, group.Wait())

	for _, c := range callers {
		t.Logf("%s: %d calls, the longest %s, %d errors, the last %v",
			c.name, c.done.Load(), time.Duration(c.longest.Load()).Round(time.Millisecond), len(c.errors), c.errors[max(len(c.errors)-1, 0):])
		assert.Equal(t, c.done.Load(), charged(t, survivor, meter(c.name)), c.name)
		if c.plain || c.rides {
			assert.Empty(t, c.errors, c.name)
		}
	}
}

// awaitMoreCalls returns when every caller has got some more calls through, or one has given up.
func awaitMoreCalls(ctx context.Context, t *testing.T, callers []*caller) {
	for _, c := range callers {
		goal := c.done.Load() + 5
		require.NoError(t, testbed.Await(func() error {
			if c.done.Load() < goal && ctx.Err() == nil {
				return fmt.Errorf("%s gets no calls through", c.name)
			}
			return nil
		}))
	}
}

// caller is an application that charges its meter one unit at a time.
type caller struct {
	client
	check   check
	withIDs bool
	// interval is the pause between calls.
	interval time.Duration
	done     atomic.Int64
	// longest is the longest time for one charge, retries included, in nanoseconds.
	longest atomic.Int64
	// errors may be read only after run has returned.
	errors []error
}

// run calls until ctx ends, and fails at the first reply that shows a lost or a double
// charge. It repeats a failed call as it was.
func (c *caller) run(ctx context.Context) error {
	for n := c.done.Load() + 1; ctx.Err() == nil; n++ {
		args := meter(c.name)
		if c.withIDs {
			args = append(args, "ID", strconv.FormatInt(n, 10), "KEEP", "1h")
		}
		var reply []int64
		began := time.Now()
		if err := testbed.Await(func() (err error) {
			if reply, err = c.check(args...); err != nil {
				c.errors = append(c.errors, err)
			}
			return err
		}); err != nil {
			return fmt.Errorf("%s: %w", c.name, err)
		}
		if reply[0] != 1 || reply[2] != meterLimit-n {
			return fmt.Errorf("%s: call %d got %v, after the errors %v", c.name, n, reply, c.errors)
		}
		if n > 1 { // The first call waits for the client to start.
			c.longest.Store(max(c.longest.Load(), int64(time.Since(began))))
		}
		c.done.Store(n)
		time.Sleep(c.interval)
	}
	return nil
}
