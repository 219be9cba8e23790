//go:build long

package tests

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

func TestAClusterTakesInAnotherAndGivesItUpUnderLoad(t *testing.T) {
	t.Parallel()
	const keys = 40_000
	first, second := startCluster(t), startCluster(t)
	all := slices.Concat(first, second)
	client := connect(t, first[1])
	plant(t, first[0], "a")
	fill(t, first[0], keys)
	load := startLoad(t, connect(t, first[0]), connect(t, first[2]))
	load.progress(t)

	expect(t, client, "RL.SHARD ADD second "+second[1].PeerAddr, "OK")
	awaitSlots(t, all, 8192, 8192)
	load.progress(t)
	for _, s := range []*testbed.Server{first[2], second[0]} {
		verify(t, s, "a")
		requireFilled(t, s, keys)
		size, err := connect(t, s).DBSize(t.Context()).Result()
		require.NoError(t, err)
		require.InEpsilon(t, keys/2, size, 0.05)
	}
	plant(t, second[2], "b")

	expect(t, connect(t, second[0]), "RL.SHARD REMOVE second", "OK")
	awaitSlots(t, first, 16384)
	expect(t, connect(t, second[0]), "DBSIZE", "0")
	second.Kill()
	load.finishExactly(t, first[0])
	verify(t, first[1], "a", "b")
	requireFilled(t, first[1], keys)
}

func TestADestinationWithoutRoomRefusesTheMoveAndLosesNothing(t *testing.T) {
	t.Parallel()
	const keys = 60_000
	keeper, small := startShard(t), startShard(t, "--max-memory=32MiB")
	command := func(name string) func(int) string {
		return func(i int) string { return name + " " + longKey(i) + " fixed 1 366d" }
	}
	conn := dial(t, keeper.Addr)
	require.Equal(t, keys, allowed(conn.exchange(pipeline(0, keys, command("RL.CHECK")))))
	client := connect(t, keeper)
	expect(t, client, "RL.SHARD ADD small "+small.PeerAddr, "OK")
	awaitLog(t, keeper, "shard small has no room")
	moving, err := strconv.Atoi(regexp.MustCompile(`moving (\d+)`).FindStringSubmatch(say(client, "RL.SHARD STATUS"))[1])
	require.NoError(t, err)
	require.Positive(t, moving)

	expect(t, client, "RL.SHARD REMOVE small", "OK")
	awaitSlots(t, testbed.Cluster{keeper}, 16384)
	require.Equal(t, keys, strings.Count(conn.exchange(pipeline(0, keys, command("RL.PEEK"))), "*5\r\n:0\r\n"))
}
