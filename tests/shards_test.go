package tests

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

// newShard describes a cluster of one, which is the cheapest shard.
func newShard(t *testing.T, flags ...string) *testbed.Server {
	address := testbed.FreeAddr()
	s := newServer(t, append([]string{"--node-id=n1", "--peers=n1=" + address}, flags...)...)
	s.ID, s.PeerAddr = "n1", address
	return s
}

func startShard(t *testing.T, flags ...string) *testbed.Server {
	t.Helper()
	s := newShard(t, flags...)
	succeeds(t, "init", "--data-dir", s.DataDir())
	start(t, s)
	return s
}

// awaitSlots waits until each of some nodes says that the shards have so many slots, and none is moving.
func awaitSlots(t *testing.T, nodes testbed.Cluster, counts ...int) {
	t.Helper()
	var rows []string
	for _, count := range counts {
		rows = append(rows, fmt.Sprintf("[name ... slots %d moving 0 keys # leader n#]", count))
	}
	for _, s := range nodes {
		client := connect(t, s)
		eventually(t, func() error {
			status := say(client, "RL.SHARD STATUS")
			return unless(matches(status, strings.Join(rows, " ")) && strings.Count(status, "[") == len(counts), status)
		})
	}
}

// startShards returns the keeper and so many other shards, each of one node, with their slots in place.
func startShards(t *testing.T, others int, flags ...string) (all testbed.Cluster) {
	t.Helper()
	all = testbed.Cluster{startShard(t, flags...)}
	for i := range others {
		all = append(all, startShard(t, flags...))
		expect(t, connect(t, all[i]), fmt.Sprint("RL.SHARD ADD s", i+2, " ", all[i+1].PeerAddr), "OK")
	}
	awaitSlots(t, all, [][]int{{8192, 8192}, {5461, 5461, 5462}}[others-1]...)
	return all
}

func fill(t *testing.T, s *testbed.Server, keys int) {
	t.Helper()
	got := dial(t, s.Addr).exchange(pipeline(0, keys, func(i int) string { return fmt.Sprint("RL.CHECK fill:", i, " fixed 1 366d") }))
	require.Equal(t, keys, allowed(got), "%.200q", got)
}

// peekFilled returns the replies to a peek at each of the keys from fill.
func peekFilled(t *testing.T, s *testbed.Server, keys int) string {
	t.Helper()
	return dial(t, s.Addr).exchange(pipeline(0, keys, func(i int) string { return fmt.Sprint("RL.PEEK fill:", i, " fixed 1 366d") }))
}

func requireFilled(t *testing.T, s *testbed.Server, keys int) {
	t.Helper()
	got := peekFilled(t, s, keys)
	require.Equal(t, keys, strings.Count(got, "*5\r\n:0\r\n"), "%.200q", got)
}

func TestClusterClientsGoStraightToEachKeysShard(t *testing.T) {
	t.Parallel()
	all := startShards(t, 2)
	rdb := redis.NewClusterClient(&redis.ClusterOptions{Addrs: all.Addrs()[2:]})
	defer rdb.Close()
	for i := range 90 {
		reply, err := rdb.Do(t.Context(), "RL.CHECK", fmt.Sprint("k", i), "log", 5, "1h").Int64Slice()
		require.NoError(t, err)
		require.EqualValues(t, 1, reply[0])
	}
	for _, s := range all {
		client := connect(t, s)
		require.Equal(t, say(client, "DBSIZE"), infoField(t, s, "decisions_allowed"), "a node has answered for keys that are not its own")
		require.NotEqual(t, "0", say(client, "DBSIZE"))
		expect(t, client, "CLUSTER KEYSLOT x{foo}", "12182")
		expect(t, client, "CLUSTER INFO", "cluster_state:ok...cluster_known_nodes:3\r\ncluster_size:3...")
		expect(t, client, "EXISTS k1 k2 k3 k4 k5 none", "5")
	}
	expect(t, connect(t, all[1]), "RL.TOP 1 USED", "[k0 1]")
	expect(t, connect(t, all[1]), "FLUSHALL", "OK")
	for _, s := range all {
		expect(t, connect(t, s), "DBSIZE", "0")
	}
}

// With two shards, the first owns the key "bar" and the second "foo".
func TestALayeredCheckAcrossShardsChargesAllOrNone(t *testing.T) {
	t.Parallel()
	play(t, connect(t, startShards(t, 1)[0]), `
> RL.MCHECK foo log 5 1d AND bar log 2 1d COST 2 ID a
[1 2 0 0 #] [1 5 4 0 #] [1 2 0 0 #]
> RL.MCHECK foo log 5 1d AND bar log 2 1d COST 2 ID a
[1 2 0 0 #] [1 5 4 0 #] [1 2 0 0 #]
> RL.MCHECK foo log 5 1d AND bar log 2 1d BLOCK 2d
[0 2 0 172800000 172800000] [1 5 4 0 #] [0 2 0 172800000 172800000]
> RL.SETTLE foo ID a COST 3
1
> RL.INSPECT foo
[type limiter algorithm log ... used 3 remaining 2 reset_ms #]
> DEL foo bar
2`)
}

func TestEveryShardHasThePoliciesAndGoesOnWithoutTheKeeper(t *testing.T) {
	t.Parallel()
	keeper, other := startShard(t), startShard(t)
	expect(t, connect(t, keeper), "RL.POLICY SET p daily log 2 1d", "OK")
	assigned := dial(t, keeper.Addr).exchange(pipeline(0, 5000, func(i int) string { return fmt.Sprint("RL.ASSIGN {foo}", i, " p") }))
	require.Equal(t, 5000, strings.Count(assigned, "+OK"))
	expect(t, connect(t, keeper), "RL.SHARD ADD other "+other.PeerAddr, "OK")
	awaitSlots(t, testbed.Cluster{keeper, other}, 8192, 8192)

	other.Options.PoolSize = 1
	client := connect(t, other)
	play(t, client, `
> RL.CHECK {foo}4999
1 2 1 0 #
> RL.POLICY SET p daily log 3 1d
OK
> RL.CHECK {foo}4999
1 3 1 0 #
> RL.BAN {foo}1 FOR 1d
OK
> RL.CHECK {foo}1
0 0 0 # 0
> RL.POLICY DEL p
(error) ERR policy 'p' is still assigned...`)

	keeper.Kill()
	other.Kill()
	other.Flags = append(other.Flags, "--request-timeout=2s")
	start(t, other)
	play(t, connect(t, other), `
> RL.CHECK {foo}4999
1 3 0 0 #
> RL.CHECK {foo}1
0 0 0 # 0
> RL.CHECK bar log 1 1d
(error) NOLEADER ...
> RL.BAN x
(error) NOLEADER ...
> RL.SHARD STATUS
[name main slots 8192 moving 0 keys -1 leader ] [name other slots 8192 moving 0 keys 1 leader n1]`)
	mixed := dial(t, other.Addr).exchange("RL.CHECK bar log 1 1d\r\nPING\r\nRL.CHECK foo log 1 1d\r\n")
	require.Regexp(t, `^-NOLEADER .*\r\n\+PONG\r\n\*5\r\n:1\r\n`, mixed)
}

func TestABackupOfAllShardsRestoresIntoAnyNumber(t *testing.T) {
	t.Parallel()
	const keys = 3000
	all := startShards(t, 2)
	plant(t, all[1], "a")
	fill(t, all[2], keys)
	expect(t, connect(t, all[2]), "RL.BAN abuser", "OK")
	file := backUp(t, all[2])
	check := func(s *testbed.Server) {
		verify(t, s, "a")
		requireFilled(t, s, keys)
		expect(t, connect(t, s), "RL.CHECK abuser", "0 0 0 -1 0")
	}

	single := newServer(t)
	restore(t, file, single)
	start(t, single)
	check(single)

	halves := testbed.Cluster{newShard(t), newShard(t)}
	for i, s := range halves {
		succeeds(t, "restore", file, "--data-dir", s.DataDir(), "--shard", fmt.Sprint(i+1, "/2"))
	}
	start(t, halves...)
	expect(t, connect(t, halves[0]), "RL.CHECK foo log 1 1d", "(error) NOLEADER ...")
	expect(t, connect(t, halves[0]), "RL.SHARD ADD second "+halves[1].PeerAddr, "OK")
	awaitSlots(t, halves, 8192, 8192)
	check(halves[1])

	whole := readFile(t, file)
	starts := regexp.MustCompile("LKVS").FindAllIndex(whole, -1)
	require.Len(t, starts, 3)
	cut := filepath.Join(t.TempDir(), "cut")
	require.NoError(t, os.WriteFile(cut, whole[:starts[2][0]], 0o600))
	require.Contains(t, fails(t, "restore", cut, "--data-dir", newServer(t).DataDir()), "cut short")
}

func TestUnsoundChangesOfShardsAreRefused(t *testing.T) {
	t.Parallel()
	all, used, fresh := startShards(t, 1), startShard(t), startShard(t)
	expect(t, connect(t, used), "RL.CHECK k log 1 1d", "1 ...")
	play(t, connect(t, all[1]), `
> RL.SHARD ADD used `+used.PeerAddr+`
(error) ERR the cluster is not empty...
> RL.SHARD ADD s2 `+fresh.PeerAddr+`
(error) ERR another shard is called s2
> RL.SHARD ADD again `+all[1].PeerAddr+`
(error) ERR that cluster is already the shard s2
> RL.SHARD ADD self `+all[0].PeerAddr+`
(error) ERR the address is of this very cluster
> RL.SHARD ADD a/b `+fresh.PeerAddr+`
(error) ERR shard name "a/b" must be...
> RL.SHARD ADD x nowhere
(error) ERR address "nowhere" must be host:port
> RL.SHARD REMOVE main
(error) ERR ... keeps the slot map, and cannot be removed
> RL.SHARD REMOVE s9
(error) ERR no shard is called "s9"`)
	expect(t, connect(t, used), "RL.SHARD ADD theirs "+all[1].PeerAddr, "(error) ERR the cluster belongs to another set of shards")
	expect(t, connect(t, used), "RL.CHECK k log 1 1d", "0 ...")
	expect(t, connect(t, startServer(t)), "RL.SHARD ADD x "+fresh.PeerAddr, "(error) ERR this is a single node...")
	awaitSlots(t, all, 8192, 8192)
}
