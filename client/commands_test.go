package client_test

import (
	"context"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/client"
	"github.com/limitkv/limitkv/tests/testbed"
)

// slack is the most, in nanoseconds, that a server's figure can have run down during a test.
const slack = float64(testbed.Patience)

func TestCheckPeekAndReset(t *testing.T) {
	eachKind(t, func(t *testing.T, lk *client.Client, _ *proxy) {
		ctx, key, other := t.Context(), "{a}"+newKey(), "{a}"+newKey()
		charge := client.Token(10, 10*time.Hour).WithBurst(3).For(key)

		result, err := lk.Check(ctx, charge.WithCost(2))
		require.NoError(t, err)
		require.Equal(t, client.Result{Allowed: true, Limit: 3, Remaining: 1, Reset: 2 * time.Hour}, result)

		result, err = lk.Peek(ctx, charge)
		require.NoError(t, err)
		require.True(t, result.Allowed)
		require.EqualValues(t, 1, result.Remaining)

		result, err = lk.Check(ctx, charge.WithCost(2))
		require.NoError(t, err)
		require.False(t, result.Allowed)
		require.InDelta(t, time.Hour, result.Wait, slack)

		result, err = lk.Check(ctx, charge.WithCost(4))
		require.NoError(t, err)
		require.Equal(t, client.Never, result.Wait)

		result, err = lk.Check(ctx, charge.WithCost(0))
		require.NoError(t, err)
		require.EqualValues(t, 1, result.Remaining)

		existed, err := lk.Reset(ctx, other, key)
		require.NoError(t, err)
		require.EqualValues(t, 1, existed)
		require.Zero(t, used(t, key))
	})
}

func TestLimitsOnTheWire(t *testing.T) {
	p := newProxy(t)
	lk := p.client(t, redis.Options{})
	for want, limit := range map[string]client.Limit{
		"fixed 5 1000000000ms":          client.Fixed(5, 1_000_000*time.Second),
		"sliding 5 1500us":              client.Sliding(5, 1500*time.Microsecond),
		"log 5 60000ms BLOCK 3600000ms": client.Log(5, time.Minute).WithBlock(time.Hour),
		"token 5 1000ms":                client.Token(5, time.Second),
		"leaky 5 1000ms BURST 9":        client.Leaky(5, time.Second).WithBurst(9),
		"fixed 5 week":                  client.Calendar(5, client.Week, ""),
		"fixed 5 month TZ Asia/Tokyo":   client.Calendar(5, client.Month, "Asia/Tokyo"),
	} {
		p.inject()
		for _, ask := range []func(context.Context, client.Charge) (client.Result, error){lk.Check, lk.Peek} {
			result, err := ask(t.Context(), limit.For(newKey()))
			require.NoError(t, err, want)
			require.True(t, result.Allowed, want)
		}
		sent := p.seen()[0]
		require.Equal(t, want, strings.Join(sent[2:len(sent)-4], " "))
	}
}

func TestCheckAllChargesAllOrNone(t *testing.T) {
	eachKind(t, func(t *testing.T, lk *client.Client, _ *proxy) {
		wide, narrow := "{a}"+newKey(), "{a}"+newKey()
		charges := []client.Charge{client.Log(10, time.Hour).For(wide).WithCost(3), client.Log(1, 2*time.Hour).For(narrow)}

		results, err := lk.CheckAll(t.Context(), charges...)
		require.NoError(t, err)
		tightest := client.Result{Allowed: true, Limit: 1, Reset: 2 * time.Hour}
		require.Equal(t, client.MultiResult{
			Result: tightest, Each: []client.Result{{Allowed: true, Limit: 10, Remaining: 7, Reset: time.Hour}, tightest},
		}, results)

		results, err = lk.CheckAll(t.Context(), charges...)
		require.NoError(t, err)
		require.Equal(t, []bool{false, true, false}, []bool{results.Allowed, results.Each[0].Allowed, results.Each[1].Allowed})
		require.EqualValues(t, 3, used(t, wide))
	})
}

func TestCheckOnceChargesAnIDOnce(t *testing.T) {
	lk, key := direct(t), newKey()
	charge := client.Log(10, time.Hour).For(key)
	for _, id := range []string{"an order with a long name", "an order with a long name", "another"} {
		results, err := lk.CheckOnce(t.Context(), id, time.Hour, charge)
		require.NoError(t, err)
		require.Equal(t, []client.Result{results.Result}, results.Each)
	}
	require.EqualValues(t, 2, used(t, key))

	for _, want := range []bool{true, false} {
		first, err := lk.Settle(t.Context(), "another", charge.WithCost(4))
		require.NoError(t, err)
		require.Equal(t, want, first)
	}
	require.EqualValues(t, 5, used(t, key))
}

func TestReserveAndSettle(t *testing.T) {
	eachKind(t, func(t *testing.T, lk *client.Client, p *proxy) {
		for _, actual := range []int64{0, 1, 70} {
			key := newKey()
			p.inject()
			r, err := lk.Reserve(t.Context(), client.Log(100, time.Hour).WithBlock(time.Hour).For(key).WithCost(50), 10*time.Minute)
			require.NoError(t, err)
			require.EqualValues(t, 50, r.Remaining)
			require.Equal(t, 10*time.Minute, keepOf(t, p.seen()[0]))

			require.NoError(t, r.Settle(t.Context(), actual))
			require.NoError(t, r.Settle(t.Context(), 99))
			require.Equal(t, actual, used(t, key))
		}
		denied, err := lk.Reserve(t.Context(), client.Log(1, time.Hour).For(newKey()).WithCost(2), time.Minute)
		require.NoError(t, err)
		requireKinds(t, denied.Settle(t.Context(), 1), client.ErrUnknownID, client.ErrInvalid)
	})
}

func TestLeasesAndInspect(t *testing.T) {
	eachKind(t, func(t *testing.T, lk *client.Client, _ *proxy) {
		ctx, key := t.Context(), newKey()
		first, second := client.NewLease(key, 3, time.Hour), client.NewLease(key, 3, time.Hour)
		first.Cost = 3
		acquire := func(lease client.Lease) bool {
			result, err := lk.Acquire(ctx, lease)
			require.NoError(t, err)
			return result.Allowed
		}
		require.Equal(t, []bool{true, true, false}, []bool{acquire(first), acquire(first), acquire(second)})

		login := client.Token(1, 10*time.Hour).WithBurst(2).WithBlock(5 * time.Hour).For(key).WithCost(2)
		for range 2 {
			_, err := lk.Check(ctx, login)
			require.NoError(t, err)
		}
		state, err := lk.Inspect(ctx, key)
		require.NoError(t, err)
		require.Len(t, state.Limiters, 1)
		require.Len(t, state.Leases, 1)
		require.Positive(t, state.Limiters[0].IDsExpire)
		for _, d := range []*time.Duration{&state.Limiters[0].Reset, &state.Limiters[0].Locked, &state.Limiters[0].IDsExpire, &state.Pool.Reset, &state.Leases[0].TTL} {
			*d = d.Round(time.Hour)
		}
		require.Equal(t, client.KeyState{
			Limiters: []client.LimiterState{{
				Usage:     client.Usage{Limit: 1, Used: 2, Reset: 20 * time.Hour},
				Algorithm: client.TokenBucket, Window: "10h", Capacity: 2, Locked: 5 * time.Hour, IDs: 1,
			}},
			Pool:   client.Usage{Limit: 3, Used: 3, Reset: time.Hour},
			Leases: []client.LeaseState{{ID: first.ID, Cost: 3, TTL: time.Hour}},
		}, state)

		for _, want := range []bool{true, false} {
			held, err := lk.Release(ctx, first)
			require.NoError(t, err)
			require.Equal(t, want, held)
		}
		require.True(t, acquire(second))
	})
}

func TestThrottle(t *testing.T) {
	eachKind(t, func(t *testing.T, lk *client.Client, _ *proxy) {
		key := newKey()
		throttle := func(quantity int64) client.Result {
			result, err := lk.Throttle(t.Context(), key, 4, 1, time.Hour, quantity)
			require.NoError(t, err)
			return result
		}
		require.Equal(t, client.Result{Allowed: true, Limit: 5, Remaining: 1, Reset: 4 * time.Hour}, throttle(4))
		denied := throttle(2)
		require.False(t, denied.Allowed)
		require.InDelta(t, time.Hour, denied.Wait, slack)
		require.Equal(t, client.Never, throttle(6).Wait)
	})
}

func TestTopAndStatusInBothProtocols(t *testing.T) {
	server := startServer(t)
	deny(t, over(t, server.Client()), map[string]int{"loud": 3, "quiet": 1, "louder": 5})
	for _, protocol := range []int{2, 3} {
		lk := over(t, redis.NewClient(&redis.Options{Addr: server.Addr, Protocol: protocol}))
		top, err := lk.Top(t.Context(), 2)
		require.NoError(t, err)
		require.Equal(t, []client.DeniedKey{{Key: "louder", Count: 5}, {Key: "loud", Count: 3}}, top)

		status, err := lk.ClusterStatus(t.Context())
		require.NoError(t, err)
		require.True(t, status.Ready)
		require.Len(t, status.Members, 1)
		require.Equal(t, server.Addr, status.Members[0].ClientAddress)
	}
}

// deny has each key denied so many times.
func deny(t *testing.T, lk *client.Client, times map[string]int) {
	for key, n := range times {
		for range 1 + n {
			_, err := lk.Check(t.Context(), client.Log(1, time.Hour).For(key))
			require.NoError(t, err)
		}
	}
}

func TestImportingLinksNoPartOfTheServer(t *testing.T) {
	output, err := exec.Command("go", "list", "-deps", ".").Output()
	require.NoError(t, err)
	packages := strings.Fields(string(output))
	require.Contains(t, packages, "github.com/redis/go-redis/v9")
	for _, name := range packages[:len(packages)-1] { // The last is this package.
		if !strings.HasSuffix(name, "/internal/httplimit") { // It needs only the standard library.
			require.NotRegexp(t, "raft|bolt|limitkv", name)
		}
	}
}
