package client_test

import (
	"context"
	"fmt"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/client"
	"github.com/limitkv/limitkv/tests/testbed"
)

// Two proxies of the shared server act as the shards. No read timeout is set, so a batch that
// spanned both shards would never complete.
func TestBatch_UnresponsiveShardDoesNotBlockHealthyShard(t *testing.T) {
	for name, newClient := range map[string]func(healthyAddr, unresponsiveAddr string) redis.UniversalClient{
		"ClusterClient": func(healthyAddr, unresponsiveAddr string) redis.UniversalClient {
			return redis.NewClusterClient(&redis.ClusterOptions{ReadTimeout: -1, ClusterSlots: func(context.Context) ([]redis.ClusterSlot, error) {
				return []redis.ClusterSlot{
					{Start: 0, End: 8191, Nodes: []redis.ClusterNode{{Addr: healthyAddr}}},
					{Start: 8192, End: 16383, Nodes: []redis.ClusterNode{{Addr: unresponsiveAddr}}},
				}, nil
			}})
		},
		"Ring": func(healthyAddr, unresponsiveAddr string) redis.UniversalClient {
			return redis.NewRing(&redis.RingOptions{
				Addrs: map[string]string{"a": healthyAddr, "b": unresponsiveAddr}, ReadTimeout: -1, HeartbeatFrequency: time.Hour,
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			healthy := newProxy(t)
			unresponsive := newProxy(t)
			lk := over(t, newClient(healthy.addr, unresponsive.addr))
			limit := client.Log(1000, time.Hour)
			keyByShard := map[*proxy]string{}
			for len(keyByShard) < 2 {
				key := newKey()
				healthy.inject()
				require.NoError(t, errorOf(lk.Peek(t.Context(), limit.For(key))))
				if len(healthy.seen()) > 0 {
					keyByShard[healthy] = key
				} else {
					keyByShard[unresponsive] = key
				}
			}

			unresponsive.inject()
			unresponsive.always(silence(t))
			ctx, cancel := context.WithTimeout(t.Context(), testbed.Patience)
			var callers sync.WaitGroup
			defer callers.Wait()
			defer cancel()
			sendBatch := lk.HoldBatches(keyByShard[healthy])
			callers.Go(func() { _, _ = lk.Check(ctx, limit.For(keyByShard[unresponsive])) })
			require.Eventually(t, func() bool { return len(unresponsive.seen()) > 0 }, testbed.Patience, time.Millisecond,
				"the call for the unresponsive shard joined the healthy shard's batch")
			callers.Go(func() { sendBatch(1) })
			assert.NoError(t, errorOf(lk.Check(ctx, limit.For(keyByShard[healthy]))))
		})
	}
}

func TestBatch_SlotMapLookupRespectsContext(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	lk := over(t, redis.NewClusterClient(&redis.ClusterOptions{
		Addrs: []string{addr},
		Dialer: func(_ context.Context, _, address string) (net.Conn, error) {
			cancel()
			<-t.Context().Done()
			return nil, fmt.Errorf("dial %s: the test has ended", address)
		},
	}))
	require.ErrorIs(t, errorOf(lk.Check(ctx, client.Log(1, time.Hour).For(newKey()))), context.Canceled)
}
