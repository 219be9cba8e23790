//go:build long

package client_test

import (
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/limitkv/limitkv/client"
	"github.com/limitkv/limitkv/tests/testbed"
)

func TestChargesAreExactThroughALeadersDeath(t *testing.T) {
	cluster := testbed.NewCluster(binary, t.TempDir())
	t.Cleanup(cluster.Kill)
	require.NoError(t, cluster.Start())
	leader, survivors, err := cluster.Leader()
	require.NoError(t, err)

	clients := []*client.Client{
		over(t, redis.NewFailoverClient(&redis.FailoverOptions{MasterName: "limitkv", SentinelAddrs: cluster.Addrs()})),
		over(t, redis.NewClusterClient(&redis.ClusterOptions{Addrs: cluster.Addrs()})),
		over(t, redis.NewClient(&redis.Options{Addr: survivors[0].Addr})),
	}
	// Any node takes any keys, so keys in different slots can share a call.
	limit, keys := client.Log(1_000_000, time.Hour), []string{"a", "b"}
	answered := make([]atomic.Int64, len(clients))
	var doubtful atomic.Int64
	var stop atomic.Bool
	var callers errgroup.Group
	defer stop.Store(true)
	for i := range 4 * len(clients) {
		callers.Go(func() error {
			for n := i % len(clients); !stop.Load(); {
				switch _, err := clients[n].CheckAll(t.Context(), limit.For(keys[0]), limit.For(keys[1])); {
				case err == nil:
					answered[n].Add(1)
				case errors.Is(err, client.ErrUncertain):
					doubtful.Add(1)
				case !errors.Is(err, client.ErrUnavailable):
					return err
				}
			}
			return nil
		})
	}
	awaitProgress := func() {
		for i := range answered {
			before := answered[i].Load()
			require.Eventually(t, func() bool { return answered[i].Load() > before+20 }, testbed.Patience, 5*time.Millisecond, "client %d", i)
		}
	}
	awaitProgress()
	leader.Kill()
	awaitProgress()
	stop.Store(true)
	require.NoError(t, callers.Wait())

	total := answered[0].Load() + answered[1].Load() + answered[2].Load()
	t.Logf("%d calls were answered and %d uncertain", total, doubtful.Load())
	for _, key := range keys {
		state, err := clients[1].Inspect(t.Context(), key)
		require.NoError(t, err)
		require.GreaterOrEqual(t, state.Limiters[0].Used, total)
		require.LessOrEqual(t, state.Limiters[0].Used, total+doubtful.Load())
	}
	existed, err := clients[1].Reset(t.Context(), keys...)
	require.NoError(t, err)
	require.EqualValues(t, 2, existed)

	status, err := clients[2].ClusterStatus(t.Context())
	require.NoError(t, err)
	require.Equal(t, survivors[0].ID, status.ID)
	require.Contains(t, []string{survivors[0].ID, survivors[1].ID}, status.Leader)
	require.Greater(t, status.Term, int64(1))
	require.Positive(t, status.Applied)
	require.Len(t, status.Members, len(cluster))
	for i, member := range status.Members {
		require.True(t, member.Voter)
		require.Equal(t, []string{cluster[i].ID, cluster[i].PeerAddr}, []string{member.ID, member.PeerAddress})
	}
}
