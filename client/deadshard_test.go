//go:build long

package client_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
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

func TestClusterClient_DeadShardFailsNoCallForHealthyShard(t *testing.T) {
	// A call for the dead shard blocks for requestTimeout. The deadline is shorter than that, and long
	// enough for a busy machine.
	const requestTimeout, deadline = 4 * time.Second, 2 * time.Second
	const healthyKey, deadKey = "{b}", "{a}"
	first := testbed.NewCluster(binary, t.TempDir(), "--request-timeout", requestTimeout.String())
	second := testbed.NewCluster(binary, t.TempDir())
	nodes := slices.Concat(first, second)
	t.Cleanup(nodes.Kill)
	require.NoError(t, nodes.Start())
	admin := first[0].Client()
	defer admin.Close()
	require.NoError(t, admin.Do(t.Context(), "RL.SHARD", "ADD", "second", second[0].PeerAddr).Err())
	require.NoError(t, testbed.Await(func() error {
		reply, err := admin.Do(t.Context(), "RL.SHARD", "STATUS").Result()
		if status := fmt.Sprint(reply); strings.Count(status, "slots:8192") != 2 || strings.Count(status, "moving:0") != 2 {
			return errors.Join(fmt.Errorf("RL.SHARD STATUS: %s", status), err)
		}
		return nil
	}))

	rdb := redis.NewClusterClient(&redis.ClusterOptions{Addrs: first.Addrs()})
	lk := over(t, rdb)
	// The node that the client reads the slot map from may not have the last migration yet.
	require.NoError(t, testbed.Await(func() error {
		primary, err := rdb.MasterForKey(t.Context(), deadKey)
		if err == nil && !slices.Contains(second.Addrs(), primary.Options().Addr) {
			rdb.ReloadState(t.Context())
			return fmt.Errorf("%s is routed to %s, expected one of %v", deadKey, primary.Options().Addr, second.Addrs())
		}
		return err
	}))
	limit := client.Fixed(1_000_000, time.Hour)
	require.NoError(t, errorOf(lk.Check(t.Context(), limit.For(healthyKey))))
	second.Kill()
	endTime := time.Now().Add(2 * requestTimeout)
	var succeeded, failed atomic.Int64
	var callers sync.WaitGroup
	for _, key := range slices.Repeat([]string{healthyKey, deadKey}, 32) {
		callers.Go(func() {
			for time.Now().Before(endTime) {
				ctx, cancel := context.WithTimeout(t.Context(), deadline)
				_, err := lk.Check(ctx, limit.For(key))
				cancel()
				switch {
				case key == deadKey:
					if !errors.Is(err, client.ErrUnavailable) {
						t.Errorf("call for the dead shard returned %v, expected ErrUnavailable", err)
					}
				case err == nil:
					succeeded.Add(1)
				default:
					if failed.Add(1) == 1 {
						t.Logf("first failure, %s before the end: %v", time.Until(endTime), err)
					}
				}
				time.Sleep(10 * time.Millisecond)
			}
		})
	}
	callers.Wait()
	assert.Positive(t, succeeded.Load())
	assert.Zero(t, failed.Load(), "failed calls for the healthy shard, with %d successful calls", succeeded.Load())
}
