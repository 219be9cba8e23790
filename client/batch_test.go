package client_test

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/client"
	"github.com/limitkv/limitkv/tests/testbed"
)

// tripCounter is a go-redis hook that counts the round trips of checks.
type tripCounter struct {
	alone, shared atomic.Int64
	// refusal, if set, fails each pipeline of checks without touching its commands.
	refusal error
}

func (*tripCounter) DialHook(next redis.DialHook) redis.DialHook { return next }

func (c *tripCounter) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		if cmd.Name() == "rl.check" {
			c.alone.Add(1)
		}
		return next(ctx, cmd)
	}
}

func (c *tripCounter) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		if cmds[0].Name() == "rl.check" {
			c.shared.Add(1)
			if c.refusal != nil {
				return c.refusal
			}
		}
		return next(ctx, cmds)
	}
}

func counted(t *testing.T, options redis.Options, trips *tripCounter) *client.Client {
	options.Addr = addr
	rdb := redis.NewClient(&options)
	rdb.AddHook(trips)
	return over(t, rdb)
}

// together makes calls in one batch, and returns their errors.
func together(lk *client.Client, n int, call func(i int) error) []error {
	sendAt, errs := lk.HoldBatches("any"), make([]error, n)
	var callers sync.WaitGroup
	for i := range n {
		callers.Go(func() { errs[i] = call(i) })
	}
	sendAt(n)
	callers.Wait()
	return errs
}

func TestConcurrentCallersShareRoundTripsAndALoneOneDoesNot(t *testing.T) {
	const callers, calls = 300, 20
	var trips tripCounter
	lk, limit := counted(t, redis.Options{}, &trips), client.Log(1000, time.Hour)
	check := func(key string) {
		for i := range calls {
			result, err := lk.Check(t.Context(), limit.For(key))
			if assert.NoError(t, err) {
				assert.EqualValues(t, 999-i, result.Remaining, "each caller gets its own reply")
			}
		}
	}
	check(newKey())
	require.Equal(t, []int64{calls, 0}, []int64{trips.alone.Load(), trips.shared.Load()})

	var running sync.WaitGroup
	for range callers {
		running.Go(func() { check(newKey()) })
	}
	running.Wait()
	require.Less(t, trips.alone.Load()+trips.shared.Load(), int64(callers*calls/4))
}

func TestAFailedBatchChargesEachCallOnce(t *testing.T) {
	const calls = 20
	limit := client.Log(100, time.Hour)
	eachKind(t, func(t *testing.T, lk *client.Client, p *proxy) {
		for _, f := range []fault{dropped, uncertain} {
			key := newKey()
			p.inject(fault{}, fault{}, f, f)
			require.NoError(t, errors.Join(together(lk, calls, func(int) error { return errorOf(lk.Check(t.Context(), limit.For(key))) })...))
			require.EqualValues(t, calls, used(t, key))
			require.Greater(t, len(p.seen()), calls)
		}
	})
}

func TestOneCallsErrorIsNoOthers(t *testing.T) {
	eachKind(t, func(t *testing.T, lk *client.Client, p *proxy) {
		key, zones := newKey(), []string{"Nowhere", "", "", ""}
		errs := together(lk, len(zones), func(i int) error {
			return errorOf(lk.Check(t.Context(), client.Calendar(9, client.Year, zones[i]).For(key)))
		})
		requireKinds(t, errs[0], client.ErrInvalid)
		require.NoError(t, errors.Join(errs[1:]...))

		p.inject(noLeader)
		errs = slices.DeleteFunc(together(lk, 3, func(int) error {
			return errorOf(lk.Check(t.Context(), client.Calendar(9, client.Year, "").For(key)))
		}), func(err error) bool { return err == nil })
		require.Len(t, errs, 1)
		requireKinds(t, errs[0], client.ErrNoLeader, client.ErrUnavailable)
		require.EqualValues(t, 3+2, used(t, key))
	})
}

func TestABatchObeysTheClientsOptionsAndHooks(t *testing.T) {
	p, key, limit := newProxy(t), newKey(), client.Log(100, time.Hour)
	lk := p.client(t, redis.Options{MaxRetries: -1})
	p.inject(dropped)
	for _, err := range together(lk, 3, func(int) error { return errorOf(lk.Check(t.Context(), limit.For(key))) }) {
		requireKinds(t, err, client.ErrUncertain, client.ErrUnavailable)
	}
	require.Len(t, p.seen(), 1, "nothing is resent")

	trips := tripCounter{refusal: errors.New("the circuit is open")}
	lk = counted(t, redis.Options{MaxRetries: -1}, &trips)
	for _, err := range together(lk, 3, func(int) error { return errorOf(lk.Check(t.Context(), limit.For(key))) }) {
		require.ErrorIs(t, err, trips.refusal)
		requireKinds(t, err, client.ErrUnavailable)
	}
}

func TestCallersLeaveABatchWithTheirOwnContexts(t *testing.T) {
	limit := client.Log(100, time.Hour)
	eachKind(t, func(t *testing.T, lk *client.Client, p *proxy) {
		// One that leaves before the batch is sent is not sent, and knows it.
		key := newKey()
		sendAt := lk.HoldBatches(key)
		brief, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
		defer cancel()
		err := errorOf(lk.Check(brief, limit.For(key)))
		require.ErrorIs(t, err, context.DeadlineExceeded)
		requireKinds(t, err, client.ErrUnavailable)
		go sendAt(1)
		require.NoError(t, errorOf(lk.Check(t.Context(), limit.For(key))))
		require.Len(t, p.seen(), 1)

		// One that leaves afterwards is in doubt, is not resent, and takes nobody with it.
		leaving, leave := context.WithCancel(t.Context())
		left := make(chan struct{})
		p.inject(fault{hold: func() { leave(); <-left }, drop: true})
		errs := together(lk, 2, func(i int) error {
			if i == 0 {
				defer close(left)
				return errorOf(lk.Check(leaving, limit.For("leaver:"+key)))
			}
			return errorOf(lk.Check(t.Context(), limit.For(key)))
		})
		require.ErrorIs(t, errs[0], context.Canceled)
		requireKinds(t, errs[0], client.ErrUncertain)
		require.NoError(t, errs[1])
		require.Len(t, p.seen(), 2)
		require.EqualValues(t, 2, used(t, key))
	})
}

func TestStuckRoundTripsHoldNobodyUp(t *testing.T) {
	const stuck = 4
	p := newProxy(t)
	lk, charge := p.client(t, redis.Options{ReadTimeout: -1}), client.Log(100, time.Hour).For(newKey())
	p.inject(slices.Repeat([]fault{silence(t)}, stuck)...)
	for i := range stuck {
		go func() { _, _ = lk.Check(t.Context(), charge) }()
		require.Eventually(t, func() bool { return len(p.seen()) > i }, testbed.Patience, time.Millisecond)
	}
	require.NoError(t, errorOf(lk.Check(t.Context(), charge)))
}
