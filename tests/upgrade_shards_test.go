//go:build long

package tests

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/tests/testbed"
)

// upgradeShard restarts the nodes of shard on the current binary, one at a time, and waits for its format
// version to rise. Each upgraded node leads once, and changes the policy catalog under a prefix that is returned.
func upgradeShard(t *testing.T, shard testbed.Cluster, name string, l *load) (prefixes []string) {
	t.Helper()
	for _, s := range shard {
		require.NoError(t, s.Stop())
		l.progress(t)
		s.Binary = binary
		start(t, s)
		promote(t, s)
		l.progress(t)
		prefixes = append(prefixes, name+s.ID)
		plantWithPolicies(t, s, name+s.ID)
	}
	for _, s := range shard {
		eventually(t, func() error { return storedFormat(t, s, format.Latest) })
	}
	return prefixes
}

func TestUpgrade_ShardsUnderLoad(t *testing.T) {
	t.Parallel()
	const keyCount = 10_000
	for firstIndex, firstName := range []string{"main", "second"} {
		t.Run(fmt.Sprint(firstName, " first"), func(t *testing.T) {
			t.Parallel()
			shards := []testbed.Cluster{newCluster(t), newCluster(t)}
			all := slices.Concat(shards...)
			runOld(t, all...)
			start(t, all...)
			expect(t, connect(t, all[0]), "RL.SHARD ADD second "+shards[1][0].PeerAddr, "OK")
			awaitSlots(t, all, 8192, 8192)
			plantWithPolicies(t, all[0], "old")
			fill(t, all[0], keyCount)
			first, last := shards[firstIndex], shards[1-firstIndex]

			l := startLoad(t, connect(t, last[0]), connect(t, last[1]))
			prefixes := append(upgradeShard(t, first, "first", l), "old")

			// While the shards have different format versions, slots migrate between the versions in both directions.
			third := startShard(t)
			expect(t, connect(t, first[0]), "RL.SHARD ADD third "+third.PeerAddr, "OK")
			awaitSlots(t, all, 5461, 5461, 5462)
			verifyWithPolicies(t, third, prefixes...)
			expect(t, connect(t, last[0]), "RL.SHARD REMOVE third", "OK")
			awaitSlots(t, all, 8192, 8192)
			third.Kill()
			acknowledged := l.finish()
			require.Empty(t, l.failures())

			l = startLoad(t, connect(t, first[0]), connect(t, first[1]))
			prefixes = append(prefixes, upgradeShard(t, last, "last", l)...)
			acknowledged += l.finish()
			require.Empty(t, l.failures())

			all.Kill()
			start(t, all...)
			for _, shard := range shards {
				verifyWithPolicies(t, shard[0], prefixes...)
				requireFilled(t, shard[0], keyCount)
				require.Equal(t, acknowledged, charged(t, shard[0]))
			}
		})
	}
}
