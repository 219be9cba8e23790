package tests

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

func TestAShardThatLostItsQuorumIsReplacedFromASurvivor(t *testing.T) {
	t.Parallel()
	all := startShards(t, 1)
	plant(t, all[0], "a")
	// The recovered shard's terms will be below this one's.
	for range 3 {
		all[1].Kill()
		start(t, all[1])
	}
	for i, name := range []string{"main", "s2"} {
		all[i].Kill()
		recovered := newShard(t)
		restore(t, all[i].DataDir(), recovered)
		start(t, recovered)
		all[i] = recovered
		expect(t, connect(t, all[0]), "RL.SHARD ADD "+name+" "+recovered.PeerAddr, "OK")
		awaitSlots(t, all, 8192, 8192)
		verify(t, all[1-i], "a")
		expect(t, connect(t, all[0]), "RL.BAN "+name, "OK")
		client := connect(t, all[1])
		eventually(t, func() error { return replies(client, "RL.PEEK "+name+" log 1 1d", "0 0 0 -1 0") })
	}
}

// survivorOf returns a cluster, not yet started, that will have missed all that a shard does from now on.
func survivorOf(t *testing.T, s *testbed.Server) *testbed.Server {
	t.Helper()
	survivor := newShard(t)
	s.Kill()
	restore(t, s.DataDir(), survivor)
	start(t, s)
	return survivor
}

// requireServed requires that each of the keys from fill is answered, and that so many are still charged.
func requireServed(t *testing.T, s *testbed.Server, keys, charged int) {
	t.Helper()
	eventually(t, func() error {
		got := peekFilled(t, s, keys)
		denied := strings.Count(got, "*5\r\n:0\r\n")
		return unless(denied == charged && allowed(got) == keys-charged, fmt.Sprintf("%d are charged, not %d: %.200q", denied, charged, got))
	})
}

func keysOf(t *testing.T, s *testbed.Server) int {
	t.Helper()
	size, err := connect(t, s).DBSize(t.Context()).Result()
	require.NoError(t, err)
	return int(size)
}

func TestASurvivorThatMissedMovesCostsNoOtherShardACharge(t *testing.T) {
	t.Parallel()
	const keys = 3000
	for lost, name := range []string{"main", "s2"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			all := startShards(t, 2)
			survivor, fourth := survivorOf(t, all[lost]), startShard(t)
			// The lost shard both gains and loses slots.
			client := connect(t, all[0])
			expect(t, client, "RL.SHARD REMOVE s3", "OK")
			awaitSlots(t, all[:2], 8192, 8192)
			all[2] = fourth
			expect(t, client, "RL.POLICY SET p a log 1 1d", "OK")
			expect(t, client, "RL.SHARD ADD s4 "+fourth.PeerAddr, "OK")
			awaitSlots(t, all, 5461, 5461, 5462)
			fill(t, fourth, keys)
			kept := keys - keysOf(t, all[lost])

			all[lost].Kill()
			all[lost] = survivor
			start(t, survivor)
			require.Zero(t, allowed(peekFilled(t, survivor, keys)), "the survivor serves slots before it has been added")

			client = connect(t, all[0])
			expect(t, client, "RL.SHARD ADD "+name+" "+survivor.PeerAddr, "OK")
			awaitSlots(t, all, 5461, 5461, 5462)
			for _, s := range all {
				requireServed(t, s, keys, kept)
			}
			expect(t, client, "RL.SHARD REMOVE s2", "OK")
			awaitSlots(t, all[:1], 8192, 8192)
			requireServed(t, all[0], keys, kept)
		})
	}
}

func TestSeveralLostShardsAreRecoveredTogether(t *testing.T) {
	t.Parallel()
	all := startShards(t, 1)
	plant(t, all[0], "a")
	recovered := testbed.Cluster{survivorOf(t, all[0]), survivorOf(t, all[1])}
	all.Kill()
	start(t, recovered...)
	play(t, connect(t, recovered[0]), `
> RL.SHARD ADD main `+recovered[0].PeerAddr+`
(error) ERR shard s2 does not answer...
> RL.SHARD ADD s3 `+startShard(t).PeerAddr+`
(error) ERR ... first add it as main
> RL.SHARD ADD s2 `+recovered[1].PeerAddr+`
OK
> RL.SHARD ADD main `+recovered[0].PeerAddr+`
OK
> RL.SHARD ADD main `+recovered[0].PeerAddr+`
OK`)
	awaitSlots(t, recovered, 8192, 8192)
	verify(t, recovered[1], "a")
}

func TestARecoveredKeeperIsToldOfAShardThatItsSurvivorNeverKnew(t *testing.T) {
	t.Parallel()
	const keys = 1000
	all := startShards(t, 1)
	recovered, successor, client := survivorOf(t, all[0]), startShard(t), connect(t, all[0])
	expect(t, client, "RL.SHARD REMOVE s2", "OK")
	awaitSlots(t, all[:1], 16384)
	expect(t, client, "RL.SHARD ADD s2 "+successor.PeerAddr, "OK")
	awaitSlots(t, testbed.Cluster{all[0], successor}, 8192, 8192)
	fill(t, successor, keys)
	all.Kill()

	start(t, recovered)
	client = connect(t, recovered)
	expect(t, client, "RL.SHARD ADD s2 "+successor.PeerAddr, "OK")
	expect(t, client, "RL.SHARD ADD main "+recovered.PeerAddr, "OK")
	awaitSlots(t, testbed.Cluster{recovered, successor}, 8192, 8192)
	requireServed(t, recovered, keys, keysOf(t, successor))
}

func TestAShardThatIsLostWhileItIsBeingRemovedCanBeRecovered(t *testing.T) {
	t.Parallel()
	all := startShards(t, 1)
	plant(t, all[0], "a")
	recovered, client := survivorOf(t, all[1]), connect(t, all[0])
	all[1].Kill()
	expect(t, client, "RL.SHARD REMOVE s2", "OK")
	start(t, recovered)
	expect(t, client, "RL.SHARD ADD s2 "+recovered.PeerAddr, "OK")
	awaitSlots(t, all[:1], 16384)
	verify(t, all[0], "a")
}

// With two shards, the first owns the key "bar" and the second "foo".
func TestANodeGoesOnWithoutItsQuorumUnlessItHasRestartedSince(t *testing.T) {
	t.Parallel()
	keeper, second := startShard(t), startCluster(t)
	expect(t, connect(t, keeper), "RL.SHARD ADD second "+second[0].PeerAddr, "OK")
	awaitSlots(t, slices.Concat(testbed.Cluster{keeper}, second), 8192, 8192)
	compact(t, second[0])
	expect(t, connect(t, keeper), "RL.BAN {bar}abuser", "OK")
	last := connect(t, second[0])
	eventually(t, func() error { return replies(last, "RL.PEEK {bar}abuser log 1 1d", "0 0 0 -1 0") })

	second[1:].Kill()
	eventually(t, func() error { return replies(last, "RL.SHARD STATUS", "[name main ...] [name second ... leader ]") })
	play(t, last, `
> RL.CHECK bar log 2 1d
1 2 1 0 #
> RL.INSPECT bar
[type limiter algorithm log ...]`)

	// Its snapshot has the slot map and lacks the ban.
	second[0].Kill()
	second[0].Flags = append(second[0].Flags, "--request-timeout=500ms")
	require.NoError(t, second[0].Start())
	last = connect(t, second[0])
	eventually(t, func() error { return replies(last, "PING", "PONG") })
	play(t, last, `
> RL.CHECK {bar}abuser log 1 1d
(error) NOLEADER ...
> CLUSTER SLOTS
(error) NOLEADER ...
> RL.SHARD STATUS
(error) NOLEADER ...`)
}
