package client_test

import (
	"context"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/client"
	"github.com/limitkv/limitkv/tests/testbed"
)

func keepOf(t *testing.T, command []string) time.Duration {
	keep, err := time.ParseDuration(command[slices.Index(command, "KEEP")+1])
	require.NoError(t, err)
	return keep
}

func TestRetriesChargeOnce(t *testing.T) {
	limit := client.Log(10, time.Hour)
	eachKind(t, func(t *testing.T, lk *client.Client, p *proxy) {
		for _, faults := range [][]fault{{dropped, dropped}, {uncertain, uncertain}, {uncertain, noLeader, dropped}} {
			alone, first, second := newKey(), "{a}"+newKey(), "{a}"+newKey()
			for _, charges := range [][]client.Charge{{limit.For(alone)}, {limit.For(first), limit.For(second)}} {
				p.inject(faults...)
				results, err := lk.CheckAll(t.Context(), charges...)
				require.NoError(t, err)
				require.EqualValues(t, 9, results.Remaining)
				require.Equal(t, slices.Repeat(p.seen()[:1], len(faults)+1), p.seen())
			}
			require.Equal(t, []int64{1, 1, 1}, []int64{used(t, alone), used(t, first), used(t, second)})
		}
	})
}

func TestSettleAndAcquireSurviveLostReplies(t *testing.T) {
	p := newProxy(t)
	lk, key := p.client(t, redis.Options{}), newKey()
	r, err := lk.Reserve(t.Context(), client.Log(100, time.Hour).For(key), time.Hour)
	require.NoError(t, err)
	p.inject(dropped, uncertain)
	require.NoError(t, r.Settle(t.Context(), 30))
	require.EqualValues(t, 30, used(t, key))

	p.inject(dropped, uncertain)
	result, err := lk.Acquire(t.Context(), client.NewLease(newKey(), 1, time.Hour))
	require.NoError(t, err)
	require.True(t, result.Allowed)
}

func TestThrottleIsNeverResent(t *testing.T) {
	eachKind(t, func(t *testing.T, lk *client.Client, p *proxy) {
		for _, f := range []fault{dropped, uncertain} {
			key := newKey()
			p.inject(f)
			requireKinds(t, errorOf(lk.Throttle(t.Context(), key, 9, 1, time.Hour, 1)), client.ErrUncertain, client.ErrUnavailable)
			require.EqualValues(t, 1, used(t, key))
		}
	})
}

func TestResetKeepsChargesMadeAfterIt(t *testing.T) {
	limit := client.Log(10, time.Hour)
	eachKind(t, func(t *testing.T, lk *client.Client, p *proxy) {
		for _, f := range []fault{dropped, uncertain} {
			key, other := newKey(), direct(t)
			require.NoError(t, errorOf(other.Check(t.Context(), limit.For(key).WithCost(5))))
			f.hold = func() { assert.NoError(t, errorOf(other.Check(t.Context(), limit.For(key)))) }
			p.inject(f)
			// The keys are in different slots, which must not make a ClusterClient split the command.
			keys := []string{key, newKey()}
			if strings.HasSuffix(t.Name(), "Ring") {
				keys = keys[:1]
			}
			requireKinds(t, errorOf(lk.Reset(t.Context(), keys...)), client.ErrUncertain, client.ErrUnavailable)
			require.Equal(t, [][]string{append([]string{"del"}, keys...)}, p.seen())
			require.EqualValues(t, 1, used(t, key))
		}
	})
}

func TestDoubtOutlivesALaterRefusal(t *testing.T) {
	p := newProxy(t)
	lk := p.client(t, redis.Options{})
	p.always(noLeader)
	for _, first := range []fault{dropped, uncertain} {
		key := newKey()
		p.inject(first)
		_, err := lk.Check(t.Context(), client.Log(10, time.Hour).For(key))
		requireKinds(t, err, client.ErrUncertain, client.ErrNoLeader, client.ErrUnavailable)
		require.EqualValues(t, 1, used(t, key))
	}
}

func TestSettleAndReleaseKnowWhetherACopyWasSent(t *testing.T) {
	ctx, p := t.Context(), newProxy(t)
	key, lease := newKey(), client.NewLease(newKey(), 1, time.Hour)
	charge := client.Log(100, time.Hour).For(key)
	require.NoError(t, errorOf(direct(t).CheckOnce(ctx, "id", time.Hour, charge)))
	require.NoError(t, errorOf(direct(t).Acquire(ctx, lease)))

	lk, nobody := p.client(t, redis.Options{}), over(t, redis.NewClient(&redis.Options{Addr: testbed.FreeAddr(), DialerRetries: 1}))
	p.always(noLeader)
	for name, send := range map[string]func(*client.Client) error{
		"Settle":  func(lk *client.Client) error { return errorOf(lk.Settle(ctx, "id", charge.WithCost(30))) },
		"Release": func(lk *client.Client) error { return errorOf(lk.Release(ctx, lease)) },
	} {
		t.Run(name, func(t *testing.T) {
			p.inject(dropped)
			requireKinds(t, send(lk), client.ErrUncertain, client.ErrNoLeader, client.ErrUnavailable)
			requireKinds(t, send(nobody), client.ErrUnavailable)
		})
	}
	require.EqualValues(t, 30, used(t, key))
	held, err := direct(t).Release(ctx, lease)
	require.NoError(t, err)
	require.False(t, held)
}

func TestAnUncertainReservationCanBeRefunded(t *testing.T) {
	p := newProxy(t)
	key := newKey()
	p.inject(slices.Repeat([]fault{uncertain}, 4)...)
	r, err := p.client(t, redis.Options{}).Reserve(t.Context(), client.Log(10, time.Hour).For(key), time.Hour)
	requireKinds(t, err, client.ErrUncertain, client.ErrUnavailable)
	require.EqualValues(t, 1, used(t, key))
	require.NoError(t, r.Settle(t.Context(), 0))
	require.Zero(t, used(t, key))
}

func TestNoCopyIsSentOnceItsIDMayBeForgotten(t *testing.T) {
	eachKind(t, func(t *testing.T, lk *client.Client, p *proxy) {
		key := newKey()
		p.inject(dropped)
		_, err := lk.CheckOnce(t.Context(), "id", time.Millisecond, client.Log(10, time.Hour).For(key))
		requireKinds(t, err, client.ErrUncertain, client.ErrUnavailable)
		require.Len(t, p.seen(), 1)
		require.EqualValues(t, 1, used(t, key))
	})
}

func TestKeepFollowsTheOptionsAndTheDeadline(t *testing.T) {
	p := newProxy(t)
	keep := func(ctx context.Context, rdb redis.UniversalClient) time.Duration {
		p.inject()
		_, err := over(t, rdb).Check(ctx, client.Log(1, time.Hour).For(newKey()))
		require.NoError(t, err)
		return keepOf(t, p.seen()[0])
	}
	type wrapper struct{ redis.UniversalClient }
	one, shards := []string{p.addr}, map[string]string{"only": p.addr}
	for i, c := range []struct {
		rdb redis.UniversalClient
		// A dial, then a read and a backoff for each attempt, then the last copy's transit.
		seconds int
	}{
		{redis.NewClient(&redis.Options{Addr: p.addr}), 5 + 4*(5+1) + 5},
		{wrapper{redis.NewClient(&redis.Options{Addr: p.addr})}, 5 + 4*(5+1) + 5},
		{redis.NewClient(&redis.Options{Addr: p.addr, MaxRetries: -1, ReadTimeout: -1}), 5 + (5 + 1) + 5},
		{redis.NewClient(&redis.Options{Addr: p.addr, DialTimeout: 9 * time.Second, ReadTimeout: 2 * time.Second, MaxRetryBackoff: -1}), 9 + 4*2 + 3},
		{redis.NewClient(&redis.Options{Addr: p.addr, MaxRetries: 1 << 30, ReadTimeout: 1000 * time.Hour}), 24 * 60 * 60},
		{redis.NewFailoverClient(&redis.FailoverOptions{MasterName: "limitkv", SentinelAddrs: one, Dialer: p.dial, MaxRetries: 9}), 5 + 10*(5+1) + 5},
		{redis.NewClusterClient(&redis.ClusterOptions{Addrs: one, Dialer: p.dial}), 5 + 4*(5+1) + 5},
		{redis.NewClusterClient(&redis.ClusterOptions{Addrs: one, Dialer: p.dial, MaxRedirects: 2, MaxRetries: 1}), 5 + 3*2*(5+1) + 5},
		{redis.NewRing(&redis.RingOptions{Addrs: shards}), 5 + 4*(5+1) + 5},
		{redis.NewRing(&redis.RingOptions{Addrs: shards, MaxRetries: 1, ReadTimeout: 10 * time.Second}), 5 + 2*(10+1) + 10},
	} {
		require.Equal(t, time.Duration(c.seconds)*time.Second, keep(t.Context(), c.rdb), "case %d", i)
	}

	ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
	defer cancel()
	require.InDelta(t, time.Hour+5*time.Second, keep(ctx, redis.NewClient(&redis.Options{Addr: p.addr, MaxRetries: 10_000})), slack)
}

func TestCallsEndWithTheirContext(t *testing.T) {
	charge := client.Log(10, time.Hour).For(newKey())
	// With no read timeout, only the context can end a call.
	for _, options := range []redis.Options{
		{ReadTimeout: -1}, {ReadTimeout: -1, ContextTimeoutEnabled: true}, {ReadTimeout: -2, ContextTimeoutEnabled: true},
	} {
		p := newProxy(t)
		lk := p.client(t, options)
		p.always(silence(t))
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		_, err := lk.Check(ctx, charge)
		cancel()
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.ErrorIs(t, err, client.ErrUnavailable)

		ctx, cancel = context.WithCancel(t.Context())
		p.always(fault{hold: func() { cancel(); silence(t).hold() }})
		_, err = lk.Check(ctx, charge)
		require.ErrorIs(t, err, context.Canceled)
		requireKinds(t, err, client.ErrUncertain)

		requireKinds(t, errorOf(lk.Check(ctx, charge))) // It was cancelled before it began.
	}
}
