//go:build long

package faults

import (
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/internal/slots"
	"github.com/limitkv/limitkv/tests/testbed"
	"github.com/limitkv/limitkv/tests/workload"
)

// ballastKeys make the addition or removal of a shard take several moves.
const ballastKeys = 30_000

// moveFault strikes one of two shards while slots move between them.
type moveFault struct {
	name   string
	strike func(*testing.T, testbed.Cluster)
}

var moveFaults = []moveFault{
	{"kill all", func(_ *testing.T, c testbed.Cluster) { c.Kill() }},
	{"kill leader", func(t *testing.T, c testbed.Cluster) { leaderOf(t, c).Kill() }},
	{"pause leader", func(t *testing.T, c testbed.Cluster) {
		leader := leaderOf(t, c)
		require.NoError(t, leader.Signal(syscall.SIGSTOP))
		time.Sleep(shortestFault)
		require.NoError(t, leader.Signal(syscall.SIGCONT))
	}},
}

func leaderOf(t *testing.T, c testbed.Cluster) *testbed.Server {
	leader, _, err := c.Leader()
	require.NoError(t, err)
	return leader
}

// TestMovesUnderFaults adds and removes a shard under load, and strikes the source or the destination
// once the slots have begun to move. The moves must finish by themselves.
func TestMovesUnderFaults(t *testing.T) {
	t.Parallel()
	random, home := rand.New(rand.NewPCG(*firstSeed, 0)), t.ArtifactDir()
	var shards [2]testbed.Cluster
	for i := range shards {
		shards[i] = testbed.NewCluster(releaseBinary, filepath.Join(home, strconv.Itoa(i)), "--request-timeout", "2s")
		t.Cleanup(shards[i].Kill)
		require.NoError(t, shards[i].Start())
	}
	all := slices.Concat(shards[:]...)
	operator := &caller{server: all[0]}
	defer operator.hangUp()
	require.Equal(t, ballastKeys, allowedBallast(t, operator, "RL.CHECK", "ID ballast"))

	l := workload.NewLoad(random, workload.NewTally(nil))
	addClients := func(c testbed.Cluster) {
		for _, s := range c {
			l.AddClients(s.Addr, 40*time.Millisecond, connector(t, s))
		}
	}
	addClients(shards[0])
	defer l.Stop()
	for round := range max(*faultCount/10, len(moveFaults)*len(shards)) {
		l.RotateWindows()
		l.Allow(workload.Moves)
		from, to := int64(slots.Count), int64(slots.Count/2)
		if round%2 == 0 {
			operator.insist(t, "RL.SHARD", "ADD", "second", shards[1][0].PeerAddr)
		} else {
			from, to = to, from
			operator.insist(t, "RL.SHARD", "REMOVE", "second")
		}
		awaitKeeperSlots(t, operator, func(count int64) bool { return count != from })
		fault, victim := moveFaults[round/2%len(moveFaults)], random.IntN(len(shards))
		t.Logf("%s of shard %d, when the keeper has %d slots", fault.name, victim, keeperSlots(t, operator))
		fault.strike(t, shards[victim])
		l.Tally.Add(workload.FaultsHeading, fault.name)
		l.Tally.Add(workload.RoundsHeading, "one fault")
		time.Sleep(shortestFault / 2)

		require.NoError(t, all.Launch())
		require.NoError(t, shards[0].Start())
		awaitKeeperSlots(t, operator, func(count int64) bool { return count == to })
		if round%2 == 0 {
			require.NoError(t, shards[1].Start()) // A removed shard forwards checks, but is not ready.
		}
		if round == 0 {
			addClients(shards[1]) // Until it was added, it had keys of its own.
		}
		healed := time.Now()
		for _, s := range all {
			require.NoError(t, testbed.Await(func() error {
				if !l.ChargedSince(healed, s.Addr) {
					return fmt.Errorf("%s does not serve again", s.Addr)
				}
				return nil
			}))
		}
	}
	l.Stop()
	require.NoError(t, l.Audit(operator.send, testbed.Await))
	require.NoError(t, l.Verify(t.ArtifactDir()))
	require.Zero(t, allowedBallast(t, operator, "RL.PEEK", ""), "keys were lost")
	t.Log(l.Tally)
}

// keeperSlots reads the first number of RL.SHARD STATUS.
func keeperSlots(t *testing.T, c *caller) int64 {
	client := (&testbed.Server{Addr: c.server.Addr, Options: redis.Options{Protocol: 2}}).Client() // RESP2 keeps a map's order.
	defer client.Close()
	status, err := client.Do(t.Context(), "RL.SHARD", "STATUS").Result()
	require.NoError(t, err)
	return flatten(status)[0]
}

func awaitKeeperSlots(t *testing.T, c *caller, wanted func(count int64) bool) {
	require.NoError(t, testbed.Await(func() error {
		if count := keeperSlots(t, c); !wanted(count) {
			return fmt.Errorf("the keeper still has %d slots", count)
		}
		return nil
	}))
}

// allowedBallast sends a command for each ballast key, and returns how many were allowed.
func allowedBallast(t *testing.T, c *caller, verb, options string) (allowed int) {
	const perPipeline = 2000
	for first := 0; first < ballastKeys; first += perPipeline {
		var commands []command
		for i := range perPipeline {
			commands = append(commands, words("%s ballast%d token 1 300d %s", verb, first+i, options))
		}
		var count int
		require.NoError(t, testbed.Await(func() error {
			count = 0
			for _, r := range c.pipeline(commands) {
				if r.err != nil {
					return r.err
				}
				count += int(r.Numbers[0])
			}
			return nil
		}))
		allowed += count
	}
	return allowed
}
