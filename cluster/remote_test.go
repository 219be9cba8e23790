package cluster

import (
	"bytes"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/node"
)

// startAlone founds a cluster of one on the same network.
func (c *testCluster) startAlone(id, address string) *testNode {
	n := c.add(map[string]string{id: address})
	c.nodes = c.nodes[:len(c.nodes)-1]
	n.settings.ID, n.network.address, n.disk.seed = id, address, engine.New()
	n.start()
	c.t.Cleanup(n.stop)
	c.await("it leads", n.Leads)
	return n
}

func checkOn(r *Remote) limiter.Result {
	b := engine.Batch{Ops: []limiter.Op{checkOp("k")}}
	r.Execute(&b)
	return b.Results[0]
}

func TestARemoteFollowsTheLeaderAndTheMembersFromOneAddress(t *testing.T) {
	runCluster(t, func(t *testing.T, c *testCluster) {
		for _, n := range c.nodes {
			n.AnswerWith(func(question []byte) []byte {
				time.Sleep(time.Duration(len(question)) * time.Microsecond)
				return append(question, n.settings.ID...)
			})
		}
		old, others := c.leader()
		remote := c.startAlone("home", "home:1").Remote([]string{old.network.address})
		require.EqualValues(t, testLimit-1, checkOn(remote).Remaining)
		others[0].pressure.Store(uint32(limiter.NoNewKeys))
		time.Sleep(staleAfter)
		require.Len(t, remote.Ask(nil), 3)
		require.Equal(t, limiter.NoNewKeys, remote.Pressure())
		status, own := remote.Status(), old.Status()
		require.True(t, status.Ready)
		require.Equal(t, own.Members, status.Members)
		require.Equal(t, own.ClusterID, status.ClusterID)

		old.stop()
		require.EqualValues(t, testLimit-2, checkOn(remote).Remaining)
		leader, _ := c.leader()
		question := bytes.Repeat([]byte{1}, 3<<20) // Its answer takes three seconds.
		for _, call := range []func([]byte) ([]byte, error){remote.Call, others[0].Call, others[1].Call} {
			answer, err := call(bytes.Clone(question))
			require.NoError(t, err)
			require.Equal(t, leader.settings.ID, string(answer[len(question):]))
		}

		remote.Close()
		require.NotEqual(t, limiter.OK, checkOn(remote).Status)
	})
}

func TestARemoteNeverTakesAnotherClusterForItsOwn(t *testing.T) {
	runEmpty(t, func(t *testing.T, c *testCluster) {
		first := c.startAlone("first", "there:1")
		remote := c.startAlone("home", "home:1").Remote([]string{"there:1"})
		require.Equal(t, limiter.OK, checkOn(remote).Status)

		first.stop()
		second := c.startAlone("first", "there:1")
		second.AnswerWith(func(question []byte) []byte { return question })
		require.Equal(t, limiter.NoLeader, checkOn(remote).Status)
		_, err := remote.Call(nil)
		require.ErrorIs(t, err, node.ErrNoLeader)
		require.Equal(t, Refused, second.decider.decide(&Batch{Cluster: remote.clusterID(), Supports: second.config.supports}).Outcome)
		require.Zero(t, second.Status().Records)
	})
}
