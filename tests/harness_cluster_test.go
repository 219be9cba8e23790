package tests

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

func newCluster(t *testing.T, flags ...string) testbed.Cluster {
	c := testbed.NewCluster(binary, t.TempDir(), append([]string{patient}, flags...)...)
	adopt(t, c...)
	return c
}

func startCluster(t *testing.T, flags ...string) testbed.Cluster {
	t.Helper()
	c := newCluster(t, flags...)
	start(t, c...)
	return c
}

// newLoneNode describes a node whose --peers lists only itself. Its directory is empty.
func newLoneNode(t *testing.T, id string) *testbed.Server {
	address := testbed.FreeAddr()
	s := newServer(t, "--node-id", id, "--peers", id+"="+address)
	s.ID, s.PeerAddr = id, address
	return s
}

// newSoleMember describes a cluster of one node, the cheapest way to a directory of that mode.
func newSoleMember(t *testing.T) *testbed.Server { return initialised(t, newLoneNode(t, "n1")) }

func initialised(t *testing.T, s *testbed.Server) *testbed.Server {
	succeeds(t, "init", "--data-dir", s.DataDir())
	return s
}

// newJoiner describes a node that waits to be added.
func newJoiner(t *testing.T, id string) *testbed.Server {
	address := testbed.FreeAddr()
	s := newServer(t, "--node-id", id, "--join", "--raft-addr", address)
	s.ID, s.PeerAddr = id, address
	return s
}

// inBothModes runs a test on a single node and on a cluster, neither of them started.
func inBothModes(t *testing.T, test func(*testing.T, testbed.Cluster), flags ...string) {
	t.Run("single node", func(t *testing.T) {
		t.Parallel()
		test(t, testbed.Cluster{newServer(t, flags...)})
	})
	t.Run("cluster", func(t *testing.T) {
		t.Parallel()
		test(t, newCluster(t, flags...))
	})
}

func leaderOf(t *testing.T, c testbed.Cluster) (leader *testbed.Server, followers testbed.Cluster) {
	t.Helper()
	leader, followers, err := c.Leader()
	require.NoError(t, err)
	return leader, followers
}

// promote makes a node the leader, so that its own copy of the state answers what follows.
func promote(t *testing.T, s *testbed.Server) {
	t.Helper()
	client := connect(t, s)
	eventually(t, func() error { return replies(client, "RL.CLUSTER TRANSFER "+s.ID, "OK") })
	awaitInfo(t, s, "leader_id", s.ID)
}

// awaitMembers waits until a node's RL.CLUSTER STATUS lists just these, each with a vote and reachable.
func awaitMembers(t *testing.T, s *testbed.Server, members ...*testbed.Server) {
	t.Helper()
	var want []string
	for _, m := range members {
		want = append(want, fmt.Sprintf("[id %s peer_address %s client_address %s voter 1 reachable 1", m.ID, m.PeerAddr, m.Addr))
	}
	client := connect(t, s)
	eventually(t, func() error {
		status := say(client, "RL.CLUSTER STATUS")
		missing := slices.ContainsFunc(want, func(member string) bool { return !strings.Contains(status, member) })
		return unless(!missing && strings.Count(status, "[id ") == len(want), status)
	})
}

// inOneTerm repeats an observation until no election overlaps it, which a busy machine can
// cause at any time, and returns what it found.
func inOneTerm(t *testing.T, c testbed.Cluster, observe func(leader *testbed.Server, followers testbed.Cluster) error) (found error) {
	t.Helper()
	terms := func() (all []string) {
		for _, s := range c {
			all = append(all, infoField(t, s, "raft_term")+" "+infoField(t, s, "leader_id"))
		}
		return slices.Compact(all)
	}
	eventually(t, func() error {
		before := terms()
		found = observe(leaderOf(t, c))
		return unless(len(before) == 1 && !strings.HasSuffix(before[0], " ") && slices.Equal(before, terms()), "electing")
	})
	return found
}
