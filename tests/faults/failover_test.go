//go:build long

package faults

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/limitkv/limitkv/tests/testbed"
)

// TestFailover kills the leader under a client on each survivor. They must see no error, and
// every charge must count once. It prints the longer of their pauses, over all kills.
func TestFailover(t *testing.T) {
	t.Parallel()
	require.Positive(t, *killCount)
	// The request timeout plays no part in an election. A long one keeps this a test of
	// correctness on a busy machine, and lets a slow failover show in the figures.
	cluster := testbed.NewCluster(releaseBinary, t.ArtifactDir(), "--request-timeout", "30s")
	t.Cleanup(cluster.Kill)
	random := rand.New(rand.NewPCG(*firstSeed, 0))
	var pauses []time.Duration
	for kill := range *killCount {
		require.NoError(t, cluster.Start())
		leader, survivors, err := cluster.Leader()
		require.NoError(t, err)

		dead, announce := context.WithCancel(t.Context())
		var clients errgroup.Group
		longest := make([]time.Duration, len(survivors))
		for i, survivor := range survivors {
			clients.Go(func() (err error) {
				longest[i], err = chargeThrough(dead, survivor, fmt.Sprint(kill, ":", i))
				return err
			})
		}
		time.Sleep(leadIn + time.Duration(random.Int64N(int64(leadIn))))
		leader.Kill()
		announce()
		require.NoError(t, clients.Wait())
		pauses = append(pauses, slices.Max(longest).Round(time.Millisecond))
	}
	slices.Sort(pauses)
	t.Logf("pause over %d kills: best %v, median %v, worst %v", len(pauses), pauses[0], pauses[len(pauses)/2], slices.Max(pauses))
}

// chargeThrough charges a key again and again, until a call that was sent after the leader's
// death is answered. It returns the longest time that a call took.
func chargeThrough(dead context.Context, server *testbed.Server, key string) (longest time.Duration, _ error) {
	const limit = 1_000_000
	client := server.Client()
	defer client.Close()
	for charges, last := int64(1), false; !last; charges++ {
		last = dead.Err() != nil
		sent := time.Now()
		reply, err := client.Do(context.Background(), "RL.CHECK", key, "log", limit, "1d").Int64Slice()
		if err != nil {
			return 0, err
		}
		if counted := limit - reply[2]; counted != charges {
			return 0, fmt.Errorf("%s counts %d of %d charges", server.ID, counted, charges)
		}
		longest = max(longest, time.Since(sent))
	}
	return longest, nil
}
