//go:build long

package clients

import (
	"errors"
	"fmt"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

func TestGoClients_Failover(t *testing.T) { runFailoverScenarios(t, goClients) }

func TestPipelinesChargeInOrder(t *testing.T) {
	leader, followers := threeNodes(t, "")
	for name, open := range map[string]func([]string, string) redis.UniversalClient{
		"plain": newClient, "failover": newFailoverClient, "cluster": newClusterClient,
	} {
		rdb := open(append(followers.Addrs(), leader.Addr), "")
		defer rdb.Close()
		for key, pipe := range map[string]redis.Pipeliner{name: rdb.Pipeline(), name + " in MULTI": rdb.TxPipeline()} {
			var calls []*redis.Cmd
			for range 50 {
				calls = append(calls, pipe.Do(t.Context(), command("RL.CHECK", meter(key))...))
			}
			_, err := pipe.Exec(t.Context())
			require.NoError(t, err, key)
			for i, call := range calls {
				reply, err := call.Int64Slice()
				require.NoError(t, err, key)
				require.EqualValues(t, meterLimit-1-i, reply[2], key)
			}
		}
	}
}

func TestFailoverClientFollowsATransfer(t *testing.T) {
	leader, followers := threeNodes(t, "")
	rdb := newFailoverClient([]string{followers[0].Addr}, "")
	defer rdb.Close()
	require.NoError(t, rdb.Do(t.Context(), "RL.CLUSTER", "TRANSFER", followers[1].ID).Err())
	require.NoError(t, testbed.Await(func() error {
		info := rdb.InfoMap(t.Context())
		if info.Item("Replication", "node_id") != followers[1].ID {
			return errors.Join(errors.New("the client is not at the new leader"), info.Err())
		}
		return nil
	}))
	assert.True(t, leader.Running())
}

// At news of a leader, FailoverClient cuts its connections and resends the calls on them.
func TestStoppingTheLeaderChargesCallsWithoutIDsOnce(t *testing.T) {
	leader, followers := threeNodes(t, "")
	addrs := append(followers.Addrs(), leader.Addr)
	var callers []*caller
	for name, open := range map[string]func([]string, string) redis.UniversalClient{
		"failover": newFailoverClient, "cluster": newClusterClient,
	} {
		check := goRedis(open)(t, addrs, "")
		for i := range 4 {
			callers = append(callers, &caller{client: client{name: fmt.Sprint(name, i), rides: true}, check: check})
		}
	}
	callThrough(t, callers, followers[0], func() { require.NoError(t, leader.Stop()) })
}

func TestATransferChargesCallsWithoutIDsOnce(t *testing.T) {
	leader, followers := threeNodes(t, "")
	nodes := append(testbed.Cluster{leader}, followers...)
	check := goRedis(newFailoverClient)(t, nodes.Addrs(), "")
	var callers []*caller
	for i := range 8 {
		callers = append(callers, &caller{client: client{name: fmt.Sprint("failover", i), rides: true}, check: check})
	}
	failover := newFailoverClient(nodes.Addrs(), "")
	defer failover.Close()
	callThrough(t, callers, followers[0], func() {
		for _, via := range []string{"the leader", "a follower", "a FailoverClient"} {
			leader, followers, err := nodes.Leader()
			require.NoError(t, err)
			sender := failover
			if s, ok := map[string]*testbed.Server{"the leader": leader, "a follower": followers[0]}[via]; ok {
				sender = s.Client()
				defer sender.Close()
			}
			require.NoError(t, sender.Do(t.Context(), "RL.CLUSTER", "TRANSFER", followers[1].ID).Err(), via)
			// The old leader answers this once it has stopped holding calls.
			info, err := leader.Info()
			require.NoError(t, err)
			require.Equal(t, followers[1].ID, info["leader_id"], via)
		}
	})
}
