//go:build clients

package clients

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

// With two shards, these hash tags are on the first and on the second.
const firstShardTag, secondShardTag = "{b}", "{a}"

// maxRefreshInterval is the longest slot refresh interval in the snippets.
const maxRefreshInterval = 5 * time.Second

// countCommands returns how many commands the nodes have received from clients.
func countCommands(t *testing.T, nodes testbed.Cluster) (total int) {
	for _, s := range nodes {
		require.NoError(t, testbed.Await(func() error {
			info, err := s.Info()
			count, parseErr := strconv.Atoi(info["total_commands_processed"])
			total += count
			return errors.Join(err, parseErr)
		}))
	}
	return total
}

// waitForDirectRouting waits up to a minute until c sends its calls for hashTag to shard. No call may fail.
func waitForDirectRouting(t *testing.T, c *caller, hashTag string, shard testbed.Cluster) {
	// This is far more than the idle clients' refreshes add to the count meanwhile.
	const callCount = 200
	require.NoError(t, testbed.Await(func() error {
		before := countCommands(t, shard)
		for range callCount {
			_, err := c.check(hashTag+"routing", "fixed", "0", "1h")
			require.NoError(t, err, c.name)
		}
		if received := countCommands(t, shard) - before; received < callCount {
			return fmt.Errorf("%s: the shard of %s received %d commands during %d calls", c.name, hashTag, received, callCount)
		}
		return nil
	}))
}

func TestSnippets_AddAndRemoveShard(t *testing.T) {
	first := testbed.NewCluster(binary, t.TempDir())
	second := testbed.NewCluster(binary, t.TempDir())
	start(t, slices.Concat(first, second), "open sesame")
	leader, followers, err := first.Leader()
	require.NoError(t, err)
	clients := slices.DeleteFunc(loadSnippetClients(t), func(c client) bool { return strings.HasSuffix(c.name, "-sentinel") })
	callers := connectCallers(t, clients, leader, followers)
	for _, c := range callers {
		// No call may fail, with MOVED or otherwise, or be charged twice.
		c.name = secondShardTag + c.name
		c.rides = true
		c.withIDs = false
		c.interval = 5 * time.Millisecond
	}
	clusterCallers := slices.DeleteFunc(slices.Clone(callers), func(c *caller) bool { return c.plain })
	require.Len(t, clusterCallers, 5)

	changeShards := func(t *testing.T, expectedShardCount int, args ...string) {
		callThrough(t, callers, leader, func() {
			require.Equal(t, "OK\n", tool(t, leader, "", "redis-cli", append([]string{"RL.SHARD"}, args...)...))
			require.NoError(t, testbed.Await(func() error {
				status := tool(t, leader, "", "redis-cli", "RL.SHARD", "STATUS")
				balanced := fmt.Sprintf("slots\n%d\nmoving\n0\n", 16384/expectedShardCount)
				if strings.Count(status, "name\n") != expectedShardCount || strings.Count(status, balanced) != expectedShardCount {
					return fmt.Errorf("RL.SHARD STATUS: %q", status)
				}
				return nil
			}))
			// The clients have no injectable clock, and must refresh while calls are in flight.
			time.Sleep(maxRefreshInterval)
		})
	}

	t.Run("add", func(t *testing.T) {
		changeShards(t, 2, "ADD", "second", second[0].PeerAddr)
		for _, c := range clusterCallers {
			waitForDirectRouting(t, c, secondShardTag, second)
			waitForDirectRouting(t, c, firstShardTag, first)
		}
	})
	t.Run("remove", func(t *testing.T) {
		changeShards(t, 1, "REMOVE", "second")
		for _, c := range clusterCallers {
			waitForDirectRouting(t, c, secondShardTag, first)
		}
		for _, s := range second {
			id := strings.TrimSpace(tool(t, s, "", "redis-cli", "CLUSTER", "MYID"))
			members := tool(t, s, "", "redis-cli", "CLUSTER", "NODES")
			assert.Contains(t, members, id+" "+s.Addr+"@0 myself,")
			assert.Equal(t, 1, strings.Count(members, id), members)
		}
		callThrough(t, callers, leader, second.Kill)
	})
}
