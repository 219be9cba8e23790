package tests

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

func TestClusterFormsInAnyOrder(t *testing.T) {
	t.Parallel()
	for _, order := range [][]int{{0, 1, 2}, {2, 1, 0}, {1, 0, 2}} {
		t.Run(fmt.Sprint(order), func(t *testing.T) {
			c := newCluster(t)
			launch(t, c[order[0]])
			launch(t, c[order[1]])
			// A call that comes before there is a cluster is held.
			early := dial(t, c[order[0]].Addr)
			early.send("RL.CHECK k log 5 1h\r\n")
			start(t, c...)
			assert.Equal(t, 1, allowed(early.exchange("")))
			for _, s := range c {
				awaitMembers(t, s, c...)
				assert.EqualValues(t, 1, used(t, connect(t, s), "k log 5 1h"))
			}
		})
	}
}

func TestPeersMayBeHostNames(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	byName := func(text string) string { return strings.ReplaceAll(text, "127.0.0.1", "localhost") }
	for _, s := range c {
		s.Addr, s.PeerAddr = byName(s.Addr), byName(s.PeerAddr)
		for i := range s.Flags {
			s.Flags[i] = byName(s.Flags[i])
		}
	}
	start(t, c...)
	awaitMembers(t, c[2], c...)
	plant(t, c[2], "a")
	expect(t, connect(t, c[1]), "SENTINEL get-master-addr-by-name limitkv", "localhost #")
}

func TestEveryNodeTakesEveryCommand(t *testing.T) {
	t.Parallel()
	c := startCluster(t)
	for i, s := range c {
		plant(t, s, s.ID)
		verify(t, c[(i+1)%len(c)], s.ID)
		next := connect(t, c[(i+2)%len(c)])
		expect(t, next, "SCAN 0 COUNT 1000 MATCH *:pool", "0 ["+s.ID+":pool]")
		expect(t, next, "FLUSHALL", "OK")
		expect(t, connect(t, s), "DBSIZE", "0")
	}
}

func TestRoleAndInfoSayWhoLeads(t *testing.T) {
	t.Parallel()
	c := startCluster(t)
	for _, s := range c {
		awaitMembers(t, s, c...)
	}
	require.NoError(t, inOneTerm(t, c, func(leader *testbed.Server, followers testbed.Cluster) error {
		spaced := func(s *testbed.Server) string { return strings.Replace(s.Addr, ":", " ", 1) }
		err := replies(connect(t, leader), "ROLE", fmt.Sprintf("master # [[%s #] [%s #]]", spaced(followers[0]), spaced(followers[1])))
		for _, s := range followers {
			client := connect(t, s)
			err = errors.Join(err,
				replies(client, "ROLE", "slave "+spaced(leader)+" connect... #"),
				replies(client, "INFO replication", "...role:slave...node_id:"+s.ID+"\r\nleader_id:"+leader.ID+"\r\n..."),
				replies(client, "RL.CLUSTER STATUS", "mode cluster id "+s.ID+" leader "+leader.ID+" ..."),
				replies(client, "SENTINEL get-master-addr-by-name limitkv", spaced(leader)),
				replies(client, "CLUSTER SLOTS", "[0 16383 ["+spaced(leader)+" ..."))
		}
		return err
	}))
}

func TestPeeksAndDenialsWriteNothing(t *testing.T) {
	t.Parallel()
	inBothModes(t, func(t *testing.T, c testbed.Cluster) {
		start(t, c...)
		expect(t, connect(t, c[0]), "RL.CHECK spent log 1 1d", "1 1 0 0 #")
		// The state is read back after a restart, so that no earlier write is still settling.
		c.Kill()
		start(t, c...)
		reads := strings.Repeat("RL.CHECK spent log 1 1d\r\nRL.PEEK other token 5 1d COST 9\r\n"+
			"RL.MCHECK other token 5 1d AND spent log 1 1d\r\nRL.PEEK fresh token 5 1d\r\n", 50)
		changes := func(commands string) error {
			return inOneTerm(t, c, func(*testbed.Server, testbed.Cluster) error {
				for _, s := range c {
					expect(t, connect(t, s), "EXISTS spent", "1") // It has caught up.
				}
				before := fingerprints(t, c...)
				for _, s := range c {
					require.NotContains(t, "\n"+dial(t, s.Addr).exchange(commands), "\n-")
				}
				return unless(maps.Equal(before, fingerprints(t, c...)), "writing")
			})
		}
		require.NoError(t, changes(reads))
		require.Error(t, changes("RL.CHECK "+loadLog+"\r\n"), "a charge does show")
	})
}

const (
	clusterSecret = "the-secret-of-this-cluster"
	otherSecret   = "the-secret-of-some-other-one"
)

func TestWrongClusterSecretIsRefused(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	c[0].Env = []string{"LIMITKV_CLUSTER_SECRET=" + clusterSecret}
	c[1].Flags = append(c[1].Flags, "--cluster-secret-file", tempFile(t, clusterSecret+"\n"))
	c[2].Env = c[0].Env
	start(t, c...)

	outsider := c[2]
	outsider.Kill()
	outsider.Env, outsider.Flags = []string{"LIMITKV_CLUSTER_SECRET=" + otherSecret}, append(outsider.Flags, impatient)
	launch(t, outsider)
	awaitLog(t, outsider, "another cluster secret")
	expect(t, connect(t, c[0]), "RL.CHECK private-key log 5 1h", "1 5 4 0 #")
	expect(t, connect(t, outsider), "RL.CHECK private-key log 5 1h", "(error) NOLEADER ...")
	assert.EqualValues(t, 1, used(t, connect(t, c[1]), "private-key log 5 1h"))
	for _, file := range dataFiles(t, outsider, raftLogFile) {
		assert.NotContains(t, string(readFile(t, file)), "private-key")
	}

	joiner := newJoiner(t, "n4")
	launch(t, joiner)
	expect(t, connect(t, c[0]), "RL.CLUSTER ADD n4 "+joiner.PeerAddr, "(error) ERR ...another cluster secret...")
}

func TestPeerTrafficIsNotPlainText(t *testing.T) {
	t.Parallel()
	c := newCluster(t, "--cluster-secret-file", tempFile(t, clusterSecret))
	var mu sync.Mutex
	var overheard []byte
	var peers []string
	for _, s := range c {
		peers = append(peers, s.ID+"="+startProxy(t, s.PeerAddr, func(_ bool, data []byte) bool {
			mu.Lock()
			defer mu.Unlock()
			overheard = append(overheard, data...)
			return true
		}))
	}
	for _, s := range c {
		s.Flags = slices.Concat(s.Flags, []string{"--peers", strings.Join(peers, ","), "--raft-addr", s.PeerAddr})
	}
	start(t, c...)
	for _, s := range c {
		churn(t, s, mib/4) // Forwarded or not, and then replicated.
	}

	mu.Lock()
	defer mu.Unlock()
	assert.Greater(t, len(overheard), mib)
	for _, text := range []string{longKey(0)[1:20], clusterSecret} {
		assert.False(t, bytes.Contains(overheard, []byte(text)), text)
	}
}
