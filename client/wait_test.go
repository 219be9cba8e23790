package client_test

import (
	"context"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/client"
	"github.com/limitkv/limitkv/tests/testbed"
)

func TestWaitReturnsNoSoonerThanTheLimitAllows(t *testing.T) {
	const calls, gap = 4, 50 * time.Millisecond
	// The server's clock may slew a little against this one.
	const soonest = (calls - 1) * gap * 9 / 10
	for _, limit := range []client.Limit{client.Token(1, gap), client.Log(1, gap), client.Leaky(1, gap).WithBurst(calls)} {
		p := newProxy(t)
		lk, charge, start := p.client(t, redis.Options{}), limit.For(newKey()), time.Now()
		for range calls {
			require.NoError(t, lk.Wait(t.Context(), charge))
		}
		require.GreaterOrEqual(t, time.Since(start), soonest, limit.Algorithm)
		require.LessOrEqual(t, len(p.seen()), 3*calls, "it sleeps instead of polling")
		if limit.Algorithm == client.LeakyBucket {
			require.Len(t, p.seen(), calls, "a turn is taken once")
		}
	}
}

func TestWaitGivesUp(t *testing.T) {
	lk := direct(t)
	requireKinds(t, lk.Wait(t.Context(), client.Token(1, time.Hour).For(newKey()).WithCost(2)), client.ErrNever)
	requireKinds(t, lk.Wait(t.Context(), client.Token(0, time.Hour).For(newKey())), client.ErrNever)

	for _, limit := range []client.Limit{client.Token(1, time.Hour), client.Leaky(1, time.Hour).WithBurst(5)} {
		charge := limit.For(newKey())
		require.NoError(t, lk.Wait(t.Context(), charge))

		ctx, cancel := context.WithTimeout(t.Context(), testbed.Patience)
		err := lk.Wait(ctx, charge)
		require.NoError(t, ctx.Err(), "it does not wait for a deadline that it cannot meet")
		cancel()
		require.ErrorIs(t, err, context.DeadlineExceeded)
		requireKinds(t, err)

		ctx, cancel = context.WithCancel(t.Context())
		time.AfterFunc(20*time.Millisecond, cancel)
		require.ErrorIs(t, lk.Wait(ctx, charge), context.Canceled)
	}
}
