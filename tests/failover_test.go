package tests

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

func TestLeadersDeathIsOnlyAPauseOnTheSurvivors(t *testing.T) {
	t.Parallel()
	c := startCluster(t)
	plant(t, c[0], "a")
	var total int64
	for range 3 {
		leader, survivors := leaderOf(t, c)
		l := startLoad(t, connect(t, survivors[0]), connect(t, survivors[1]))
		l.progress(t)
		leader.Kill()
		l.progress(t)
		total += l.finish()
		require.Empty(t, l.failures())
		require.Equal(t, total, charged(t, survivors[0]))
		verify(t, survivors[1], "a")
		start(t, c...)
	}
}

// This test and the next are not parallel. The client must act on +switch-master within the 300 ms for which the
// server holds its calls, and it cannot while other tests' load generators occupy this process's threads.
func TestRollingRestartShowsNoErrors(t *testing.T) {
	c := startCluster(t)
	client := closing(t, redis.NewFailoverClient(&redis.FailoverOptions{
		MasterName: "limitkv", SentinelAddrs: c.Addrs(), ReadTimeout: testbed.Patience,
	}))
	l := startLoad(t, client)
	for _, s := range c {
		l.progress(t)
		require.NoError(t, s.Stop())
		l.progress(t)
		start(t, c...)
	}
	l.finishExactly(t, c[0])
}

func TestTransfersChargeAFailoverClientOnce(t *testing.T) {
	c := startCluster(t)
	l := startLoad(t, closing(t, redis.NewFailoverClient(&redis.FailoverOptions{
		MasterName: "limitkv", SentinelAddrs: c.Addrs(), ReadTimeout: testbed.Patience,
	})))
	for round := range 4 {
		l.progress(t)
		leader, followers := leaderOf(t, c)
		asked := connect(t, []*testbed.Server{leader, followers[0]}[round%2])
		eventually(t, func() error { return replies(asked, "RL.CLUSTER TRANSFER", "OK") })
	}
	l.finishExactly(t, c[0])
}

func TestSigtermHandsLeadershipOver(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	// A leader waits only briefly for its successor, so on a busy machine this may take a few tries.
	eventually(t, func() error {
		start(t, c...)
		leader, others := leaderOf(t, c)
		require.NoError(t, leader.Stop())
		log := leader.Log()
		stopping := log[strings.LastIndex(log, "msg=stopping"):]
		heardOf := func(s *testbed.Server) bool { return strings.Contains(stopping, "leader="+s.ID) }
		return unless(slices.ContainsFunc(others, heardOf), "no successor before the exit: "+stopping)
	})
}

func TestNoQuorumIsNoleaderAndChargesNothing(t *testing.T) {
	t.Parallel()
	c := startCluster(t)
	expect(t, connect(t, c[0]), "RL.CHECK k log 5 1h", "1 5 4 0 #")
	c.Kill()
	c[0].Flags = append(c[0].Flags, impatient)
	launch(t, c[0])
	client := connect(t, c[0])
	for _, command := range []string{"RL.CHECK k log 5 1h", "RL.PEEK k log 5 1h", "RL.RESET k", "RL.INSPECT k", "RL.CLUSTER REMOVE n2"} {
		expect(t, client, command, "(error) NOLEADER ...")
	}
	expect(t, client, "PING", "PONG")
	// Were each of its batches to wait for the timeout, this would outlast the test's patience.
	const calls = 200_000
	assert.Equal(t, calls, strings.Count(dial(t, c[0].Addr).exchange(strings.Repeat("RL.CHECK k log 5 1h\r\n", calls)), "-NOLEADER"))

	start(t, c...)
	assert.EqualValues(t, 1, used(t, connect(t, c[1]), "k log 5 1h"))
}

func TestUncertainCallIsRepeatedWithItsID(t *testing.T) {
	t.Parallel()
	c := startCluster(t, "--request-timeout=1s")
	// A call is uncertain only if it reaches the leader before that notices the silence, so this may take a few tries.
	var call, limiter string
	var client *redis.Client
	var try int
	eventually(t, func() error {
		start(t, c...)
		leader, followers := leaderOf(t, c)
		try++
		client, limiter = connect(t, leader), fmt.Sprint("k", try, " log 5 1h")
		call = "RL.CHECK " + limiter + " ID mine KEEP 1h"
		expect(t, client, "PING", "PONG")
		followers.Kill()
		reply := say(client, call)
		require.Regexp(t, `^\(error\) (UNCERTAIN|NOLEADER) `, reply)
		return unless(strings.Contains(reply, "UNCERTAIN"), reply)
	})
	start(t, c...)
	eventually(t, func() error { return replies(client, call, "1 5 4 0 #") })
	eventually(t, func() error { return replies(client, "RL.PEEK "+limiter, "1 5 4 0 #") })
}

func TestDeposedLeaderNeverAdmits(t *testing.T) {
	t.Parallel()
	c := startCluster(t)
	leader, others := leaderOf(t, c)
	peek, check := dial(t, leader.Addr), dial(t, leader.Addr)
	peek.exchange("")
	check.exchange("")
	require.NoError(t, leader.Signal(syscall.SIGSTOP))
	expect(t, connect(t, others[0]), "RL.CHECK last log 1 1h", "1 1 0 0 #")

	// These are waiting when it wakes up, still believing that it leads and that the unit is there.
	peek.send("RL.PEEK last log 1 1h\r\n")
	check.send("RL.CHECK last log 1 1h\r\n")
	require.NoError(t, leader.Signal(syscall.SIGCONT))
	assert.Regexp(t, `^\*5\r\n:0\r\n`, peek.exchange(""))
	assert.Regexp(t, `^\*5\r\n:0\r\n`, check.exchange(""))
}
