//go:build long

package tests

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

func TestFloodsStayNearMaxMemory(t *testing.T) {
	for name, command := range map[string]func(int) string{
		"keys":   func(i int) string { return "RL.CHECK " + floodKey(i) + " token 5 1d" },
		"IDs":    func(i int) string { return "RL.CHECK " + loadCounter + " KEEP 1d ID " + floodKey(i) },
		"leases": func(i int) string { return "RL.ACQUIRE pool 1000000000 1d " + floodKey(i) },
		"logs": func(i int) string {
			// An entry takes only a few bytes, so large keys go first and save millions of calls.
			if i >= 1000 && i < 30_000 {
				return "RL.CHECK " + longKey(i) + " token 5 1d"
			}
			return "RL.CHECK " + strconv.Itoa(i%1000) + " log 1000000000000000 1d COST 50000000000"
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := startServer(t, maxMemoryFlag)
			plant(t, s, "live")
			admitted := flood(t, s, settled, command)
			peak := resident(t, s, residentPeak)
			t.Logf("%d calls fitted; resident memory peaked at %d MiB, and %d MiB of it is now the process's own",
				admitted, peak/mib, resident(t, s, residentOwn)/mib)
			assert.Less(t, peak, int64(nearMaxMemory))
			assert.Greater(t, peak, int64(maxMemory/2))

			verify(t, s, "live")
			play(t, connect(t, s), `
> RL.CHECK live:fixed fixed 10 366d
1 10 6 0 #
> RL.CHECK live:sliding sliding 10 366d COST 7 BLOCK 1h
0 10 0 # #
> FLUSHALL
OK
`)
			eventually(t, func() error { return replies(connect(t, s), command(0), "1 ...") })
		})
	}
}

func TestOnlyTheRuleThatFillsMemoryIsRefused(t *testing.T) {
	inBothModes(t, func(t *testing.T, c testbed.Cluster) {
		start(t, c...)
		client := connect(t, c[0])
		flood(t, c[0], settled, func(i int) string { return "RL.CHECK " + longKey(i) + " fixed 5 30d" })
		awaitLog(t, c[0], `rule="fixed 5 30d"`)
		for i := range 200 {
			// Each bucket is full again before the next call, and so counts as a new key.
			expect(t, client, "RL.CHECK regular token 1000000 1s", "1 ...")
			expect(t, client, fmt.Sprint("RL.CHECK newcomer:", i, " token 100 1m"), "1 100 99 0 600")
		}
		// Memory hovers at the threshold, and below it the rule gets a few more keys.
		flood(t, c[0], 0, func(i int) string { return "RL.CHECK more" + longKey(i) + " fixed 5 30d" })
		play(t, client, `
> RL.CHECK `+longKey(0)+` fixed 5 30d
1 5 3 0 #
> RL.CHECK regular fixed 5 30d
1 5 4 0 #
> RL.BAN abuser
OK`)
	}, maxMemoryFlag)
}

func TestOneKeysIDsBlockNobodyElseAndAResetFreesThem(t *testing.T) {
	s := startServer(t, maxMemoryFlag)
	client := connect(t, s)
	withID := func(i int) string {
		return fmt.Sprint("RL.CHECK hoarder fixed 100000000 366d KEEP 1d ID ", floodKey(i))
	}
	admitted := flood(t, s, settled, withID)
	awaitLog(t, s, "this key is filling memory")
	expect(t, client, "RL.INSPECT hoarder", fmt.Sprint("[type limiter ... ids ", admitted, " ids_ms # limit ...]"))
	expect(t, client, "RL.CHECK other fixed 100000000 366d ID a", "1 ...")
	expect(t, client, "RL.ACQUIRE pool 5 1h worker", "1 ...")
	expect(t, client, "RL.RESET hoarder", "1")
	awaitBelow(t, maxMemory/8, func() int64 { return infoNumber(t, s, "used_memory") })
	eventually(t, func() error { return replies(client, withID(0), "1 ...") })
}

func TestUnreadInspectionsOfAHugePoolStayWithinMemory(t *testing.T) {
	s := startServer(t, "--max-memory=256MiB")
	conn := dial(t, s.Addr)
	const leases = 200_000
	for first := 0; first < leases; first += 1000 {
		conn.exchange(pipeline(first, 1000, func(i int) string { return fmt.Sprint("RL.ACQUIRE pool 1000000 1d lease-", i) }))
	}
	for range 40 {
		dial(t, s.Addr).send(strings.Repeat("RL.INSPECT pool\r\n", 20))
	}
	expect(t, connect(t, s), "RL.INSPECT pool", "[type pool ... used 200000 ...] [type lease id lease-0 ...] [type more leases 190000]")
	assert.Less(t, resident(t, s, residentPeak), int64(256*mib*6/5))
}

func TestTheSmallestMemberSetsTheLimitEvenWhileItInstallsASnapshot(t *testing.T) {
	c := newCluster(t, "--max-memory=512MiB")
	small := c[2]
	small.Flags = append(small.Flags, maxMemoryFlag)
	start(t, c...)
	promote(t, c[0])
	flood(t, c[0], settled, func(i int) string { return "RL.CHECK " + longKey(i) + " fixed 1000000 1d" })
	assert.Less(t, resident(t, small, residentPeak), int64(nearMaxMemory))

	// It comes back with its old state loaded, and too far behind for the leader's log.
	require.NoError(t, small.Stop())
	compact(t, c[0])
	start(t, small)
	expect(t, connect(t, small), "DBSIZE", say(connect(t, c[0]), "DBSIZE"))
	assert.Less(t, resident(t, small, residentPeak), int64(nearMaxMemory))
}

func TestLiveKeysHaveHeadroomAndMemoryComesBackByItself(t *testing.T) {
	t.Parallel()
	inBothModes(t, func(t *testing.T, c testbed.Cluster) {
		start(t, c...)
		client := connect(t, c[0])
		expect(t, client, "RL.CHECK live log 10 1d", "1 10 9 0 #")
		flood(t, c[0], 0, func(i int) string { return "RL.CHECK " + longKey(i) + " token 1 15s" })
		play(t, client, `
> RL.CHECK live log 10 1d ID a
1 10 8 0 #
> RL.ACQUIRE live 3 1h worker
1 3 2 0 #
`)
		for _, s := range c {
			awaitBelow(t, leastMemory/4, func() int64 { return infoNumber(t, s, "used_memory") })
		}
		expect(t, client, "RL.CHECK new token 5 1d", "1 5 4 0 #")
		expect(t, client, "RL.PEEK live log 10 1d", "1 10 8 0 #")
	}, leastMemoryFlag)
}

func TestReplicasAgreeOnWhatFitted(t *testing.T) {
	t.Parallel()
	c := newCluster(t, leastMemoryFlag)
	// By their own measure, the nodes run short at different moments.
	c[2].Flags = append(c[2].Flags, "--max-memory=40MiB")
	start(t, c...)
	admitted := flood(t, c[1], 0, func(i int) string { return "RL.CHECK " + longKey(i) + " token 1 1d" })
	for _, s := range c {
		expect(t, connect(t, s), "DBSIZE", fmt.Sprint(admitted))
		awaitBelow(t, leastMemory*3/2, func() int64 { return resident(t, s, residentOwn) })
	}
}

func TestIdleKeysGiveTheirMemoryBack(t *testing.T) {
	t.Parallel()
	const batchSize = 1000
	s := startServer(t, "--in-memory")
	empty, conn := resident(t, s, residentNow), dial(t, s.Addr)
	// The loop ends by size and not by count, because on a busy machine the first keys expire meanwhile.
	for first := 0; resident(t, s, residentNow) < empty+60*mib; first += batchSize {
		require.Less(t, first, 1000*batchSize, "resident memory did not grow")
		conn.exchange(pipeline(first, batchSize, func(i int) string { return "RL.CHECK " + longKey(i) + " token 1 10s" }))
	}
	awaitBelow(t, empty+16*mib, func() int64 { return resident(t, s, residentNow) })
}

func TestRestartWithTooLittleMemorySaysSoAndRests(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	conn := dial(t, s.Addr)
	for first := 0; first < 60_000; first += 1000 {
		conn.exchange(pipeline(first, 1000, func(i int) string { return "RL.CHECK " + longKey(i) + " fixed 1000000 366d" }))
	}
	require.NoError(t, s.Stop())
	s.Flags = append(s.Flags, leastMemoryFlag)
	web := s.EnableHTTP()
	start(t, s)
	awaitLog(t, s, "the data does not fit in --max-memory")
	client := connect(t, s)
	expect(t, client, "RL.CHECK new token 5 1d", "(error) OOM ...")

	// A limit that the runtime cannot meet would start a collection at every few allocations.
	collections := func() float64 {
		_, page := get(t, web, "/metrics")
		count, err := testbed.Metric(page, "go_gc_duration_seconds_count")
		require.NoError(t, err)
		return count
	}
	before, began := collections(), time.Now()
	for range 2000 {
		expect(t, client, "RL.PEEK "+longKey(0)+" fixed 1000000 366d", "1 1000000 999999 0 #")
		require.NoError(t, client.Info(t.Context()).Err())
	}
	t.Logf("%v collections in %v", collections()-before, time.Since(began))
	assert.Less(t, collections()-before, 20+2*time.Since(began).Seconds())
}

func TestMemory_IDFloodOnACluster(t *testing.T) {
	testIDFlood(t, startCluster(t, maxMemoryFlag)[0], 128)
}

func TestMemory_IDFloodWithShortIDs(t *testing.T) {
	testIDFlood(t, startServer(t, "--max-memory=128MiB"), 22)
}

func TestMemory_ImportOfShortKeys(t *testing.T) {
	s := startServer(t, maxMemoryFlag)
	testAssignmentImport(t, s, 12)
	assert.Less(t, resident(t, s, residentPeak), int64(nearMaxMemory))
}

func TestMemory_ImportIsLimitedByTheSmallestMember(t *testing.T) {
	c := newCluster(t, "--max-memory=512MiB")
	small := c[2]
	small.Flags = append(small.Flags, maxMemoryFlag)
	start(t, c...)
	promote(t, c[0])
	testAssignmentImport(t, c[0], 200)
	assert.Less(t, resident(t, small, residentPeak), int64(nearMaxMemory))
}

func TestMemory_ImportIsLimitedByTheSmallestShard(t *testing.T) {
	large := startShard(t, "--max-memory=512MiB")
	small := startShard(t, maxMemoryFlag)
	expect(t, connect(t, large), "RL.SHARD ADD small "+small.PeerAddr, "OK")
	awaitSlots(t, testbed.Cluster{large, small}, 8192, 8192)
	testAssignmentImport(t, large, 200)
	assert.Less(t, resident(t, small, residentPeak), int64(nearMaxMemory))
}

// IDs that expire make the usage oscillate around the refusal threshold, so attribution starts anew several times.
func TestMemory_ExpiringIDFloodFromManyConnections(t *testing.T) {
	const connectionCount, batchSize, floodDuration = 8, 500, 25 * time.Second
	s := startServer(t, maxMemoryFlag)
	unrelated := dial(t, s.Addr)
	var conns []socket
	for range connectionCount {
		conns = append(conns, dial(t, s.Addr))
	}
	refusedCount := 0
	round := 0
	for end := time.Now().Add(floodDuration); time.Now().Before(end); round++ {
		for i, conn := range conns {
			conn.send(pipeline((round*connectionCount+i)*batchSize, batchSize, func(i int) string {
				return fmt.Sprintf("RL.CHECK busy:%d token 1000000 1h KEEP 8s ID %0128d", i%20_000, i)
			}))
		}
		requireNewKeysAllowed(t, unrelated, round, 1)
		for _, conn := range conns {
			refusedCount += strings.Count(conn.exchange(""), "-OOM ")
		}
	}
	t.Logf("%d of %d requests with an ID were refused", refusedCount, round*connectionCount*batchSize)
	assert.Less(t, resident(t, s, residentPeak), int64(nearMaxMemory))
}
