package client_test

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/client"
)

func TestRingOverTwoServers(t *testing.T) {
	left, right := startServer(t), startServer(t)
	lk := over(t, redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"left": left.Addr, "right": right.Addr}}))
	ctx, limit := t.Context(), client.Log(10, time.Hour)

	t.Run("every command of a key finds its server", func(t *testing.T) {
		const users = 20
		for i := range users {
			user, part := fmt.Sprint("user", i), fmt.Sprintf("search:{user%d}", i)
			_, err := lk.CheckAll(ctx, limit.For(part), limit.For(user))
			require.NoError(t, err)
			r, err := lk.Reserve(ctx, limit.For(user), time.Minute)
			require.NoError(t, err)
			require.NoError(t, r.Settle(ctx, 2))
			result, err := lk.Peek(ctx, limit.For(user))
			require.NoError(t, err)
			require.EqualValues(t, 7, result.Remaining)

			lease := client.NewLease(user, 1, time.Hour)
			require.NoError(t, errorOf(lk.Acquire(ctx, lease)))
			require.NoError(t, errorOf(lk.Throttle(ctx, user, 1, 1, time.Hour, 1)))
			state, err := lk.Inspect(ctx, user)
			require.NoError(t, err)
			require.Len(t, state.Limiters, 2)
			held, err := lk.Release(ctx, lease)
			require.NoError(t, err)
			require.True(t, held)
			existed, err := lk.Reset(ctx, part, part+"-absent")
			require.NoError(t, err)
			require.EqualValues(t, 1, existed)
		}
		var sizes []int64
		for _, rdb := range []*redis.Client{left.Client(), right.Client()} {
			sizes = append(sizes, rdb.DBSize(ctx).Val())
			require.NoError(t, rdb.Close())
		}
		require.NotContains(t, sizes, int64(0))
		require.EqualValues(t, users, sizes[0]+sizes[1])
	})

	t.Run("keys of one call share a tag", func(t *testing.T) {
		for _, keys := range [][2]string{{"a", "b"}, {"{a}x", "{b}x"}, {"{}a", "{}b"}, {"{a", "{ab"}, {"{}{t}a", "{}{t}b"}, {"{a}{t}", "{t}"}} {
			a, b := limit.For(keys[0]), limit.For(keys[1])
			for _, err := range []error{errorOf(lk.CheckAll(ctx, a, b)), errorOf(lk.Reset(ctx, keys[:]...)), lk.Wait(ctx, a, b)} {
				requireKinds(t, err, client.ErrCrossShard, client.ErrInvalid)
			}
		}
		require.NoError(t, errorOf(lk.CheckAll(ctx, limit.For("one key"), client.Token(5, time.Second).For("one key"))))

		s := newSite(t, lk, client.MiddlewareOptions{
			Limits: []client.Limit{limit}, WhenUnavailable: client.FailOpen,
			Charges: func(*http.Request, string) []client.Charge { return []client.Charge{limit.For("global")} },
		})
		require.Equal(t, http.StatusInternalServerError, s.get("key").Code)
	})

	t.Run("top covers both", func(t *testing.T) {
		deny(t, over(t, left.Client()), map[string]int{"second": 4, "third": 2})
		deny(t, over(t, right.Client()), map[string]int{"first": 5, "fourth": 1})
		top, err := lk.Top(ctx, 3)
		require.NoError(t, err)
		require.Equal(t, []client.DeniedKey{{Key: "first", Count: 5}, {Key: "second", Count: 4}, {Key: "third", Count: 2}}, top)
		requireKinds(t, errorOf(lk.ClusterStatus(ctx)), client.ErrInvalid)
	})
}
