//go:build long

package tests

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/limitkv/limitkv/tests/testbed"
)

func TestIdleConnectionsCostLittle(t *testing.T) {
	t.Parallel()
	const connections, mostBytesEach = 10_000, 16 << 10
	needDescriptors(t, connections)
	s := startServer(t, "--max-clients=10010")
	empty := resident(t, s, residentNow)
	for range connections {
		require.Equal(t, 1, allowed(dial(t, s.Addr).exchange("RL.CHECK "+loadCounter+"\r\n")))
	}
	assert.Greater(t, infoNumber(t, s, "connected_clients"), int64(connections))
	each := (resident(t, s, residentNow) - empty) / connections
	t.Logf("%d bytes of resident memory for each of %d connections", each, connections)
	assert.Less(t, each, int64(mostBytesEach))
}

func TestClientThatNeverReadsIsSlowedAndThenDropped(t *testing.T) {
	t.Parallel()
	s := startServer(t, maxMemoryFlag)
	deaf, client := dial(t, s.Addr), connect(t, s)
	batch := strings.Repeat("ECHO "+longKey(0)+"\r\n", 1000)
	// A write timeout may mean only that the machine is busy, so writing goes on until the server
	// disconnects. Another client is served after each timeout.
	sentBytes := 0
	timeoutCount := 0
	for {
		require.Less(t, sentBytes, 4*maxMemory, "the server never stopped reading")
		require.Less(t, timeoutCount, 100, "the server never disconnected")
		require.NoError(t, deaf.SetWriteDeadline(time.Now().Add(3*time.Second)))
		count, err := io.WriteString(deaf, batch[sentBytes%len(batch):])
		sentBytes += count
		if errors.Is(err, os.ErrDeadlineExceeded) {
			timeoutCount++
			play(t, client, prefixed(planting, fmt.Sprint("meanwhile", timeoutCount)))
		} else if err != nil {
			break
		}
	}
	assert.Positive(t, timeoutCount)
	assert.Less(t, resident(t, s, residentPeak), int64(maxMemory))

	require.NoError(t, client.Close())
	awaitInfo(t, s, "connected_clients", "1") // The one that asks.
}

func TestIdleClientsLeaveDescriptorsForTheDiskAndThePeers(t *testing.T) {
	t.Parallel()
	inBothModes(t, func(t *testing.T, c testbed.Cluster) {
		webs, early := map[*testbed.Server]testbed.Web{}, map[*testbed.Server]socket{}
		for _, s := range c {
			s.Wrapper, webs[s] = []string{"sh", "-c", `ulimit -n 256 && exec "$@"`, "sh"}, s.EnableHTTP()
		}
		start(t, c...)
		leader, followers := leaderOf(t, c)
		for _, s := range c {
			early[s] = dial(t, s.Addr)
			for range 300 {
				dial(t, s.Addr)
				dial(t, string(webs[s]))
			}
			awaitMetric(t, webs[s], "connections", 128)
			awaitStatus(t, webs[s], "/healthz", http.StatusOK)
			eventually(t, func() error {
				said, _ := io.ReadAll(dial(t, s.Addr)) // While many are being refused, some are told nothing.
				return unless(string(said) == "-ERR max number of clients reached\r\n", "no refusal")
			})
		}

		// An election needs new connections between the peers, and a snapshot needs new files.
		s := leader
		if len(followers) > 0 {
			leader.Kill()
			s = followers[0]
		}
		batch := pipeline(0, 500, func(i int) string { return "RL.CHECK " + longKey(i) + " fixed 1000000 1d" })
		before := dataFiles(t, s, logFiles)
		eventually(t, func() error {
			got := early[s].exchange(batch)
			require.Equal(t, 500, allowed(got), "%.200q", got)
			return unless(len(snapshots(t, s)) > 0 && (len(followers) > 0 || !slices.Equal(before, dataFiles(t, s, logFiles))), "no snapshot")
		})
		for _, s := range c {
			assert.NotContains(t, s.Log(), "too many open files")
		}
	})
}

// The tests of crowds give the server this much, and allow it a fifth more.
const (
	crowdMemoryFlag = "--max-memory=128MiB"
	crowdResident   = 128 * mib * 6 / 5
)

// dialMany opens connections, which have each been answered once.
func dialMany(t *testing.T, s *testbed.Server, n int) (conns []socket) {
	needDescriptors(t, n)
	for range n {
		conns = append(conns, dial(t, s.Addr))
		require.Empty(t, conns[len(conns)-1].exchange(""))
	}
	return conns
}

func needDescriptors(t *testing.T, n int) {
	var files unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &files))
	if files.Cur < uint64(n)+2000 {
		t.Skipf("a process may open only %d files here", files.Cur)
	}
}

// allAtOnce sends each connection's commands before it reads any reply. All must be allowed.
func allAtOnce(t *testing.T, conns []socket, commands func(conn int) string) {
	t.Helper()
	for i, conn := range conns {
		conn.send(commands(i))
	}
	for i, conn := range conns {
		got := conn.exchange("")
		require.Equal(t, strings.Count(commands(i), "\n"), allowed(got), "%.200q", got)
	}
}

func assertCrowdFitted(t *testing.T, s *testbed.Server) {
	t.Helper()
	peak := resident(t, s, residentPeak)
	t.Logf("resident memory peaked at %d MiB", peak/mib)
	assert.Less(t, peak, int64(crowdResident))
}

// The following tests are not parallel, because each needs thousands of descriptors.
func TestManyPipelinesStayWithinMemory(t *testing.T) {
	commands := pipeline(0, 1000, func(i int) string { return fmt.Sprint("RL.CHECK key:", i, " fixed 1000000 1d") })
	clusters := map[string]testbed.Cluster{"single node": {newServer(t, crowdMemoryFlag)}, "cluster": newCluster(t, crowdMemoryFlag)}
	for name, c := range clusters {
		t.Run(name, func(t *testing.T) {
			start(t, c...)
			defer c.Kill()
			allAtOnce(t, dialMany(t, c[0], 2000), func(int) string { return commands })
			for _, s := range c {
				assertCrowdFitted(t, s)
			}
		})
	}
}

func TestManyConnectionsAreServedAndGiveWayToKeys(t *testing.T) {
	s := startServer(t, crowdMemoryFlag)
	conns := dialMany(t, s, 9000)
	for round := range 3 {
		allAtOnce(t, conns, func(i int) string { return fmt.Sprint("RL.CHECK key:", round, ":", i, " token 5 1d\r\n") })
	}
	assertCrowdFitted(t, s)

	// Without any connections, refusals would begin at 65 MiB of data.
	const keys = 50_000
	for first := 0; first < keys; first += 500 {
		got := conns[0].exchange(pipeline(first, 500, func(i int) string { return "RL.CHECK " + longKey(i) + " token 5 1d" }))
		require.Equal(t, 500, allowed(got), "after %d keys: %.200q", first, got)
	}
	awaitLog(t, s, "closing connections to make room for keys")
	assert.Regexp(t, "evicted_clients:[1-9]", conns[0].exchange("INFO stats\r\n"))
	assertCrowdFitted(t, s)

	// What the runtime retains of closed connections is not data either.
	for _, conn := range conns[1:] {
		require.NoError(t, conn.Close())
	}
	awaitInfo(t, s, "connected_clients", "2")
	for first := 0; first < 2000; first += 10 {
		conns[0].exchange(strings.Repeat("INFO\r\n", 50)) // The garbage causes further collections.
		got := conns[0].exchange(pipeline(first, 10, func(i int) string { return fmt.Sprint("RL.CHECK late:", i, " token 5 1d") }))
		require.Equal(t, 10, allowed(got), "after %d keys: %.200q", first, got)
	}
}

func TestUnreadLargeRepliesStayWithinMemory(t *testing.T) {
	s := startServer(t, crowdMemoryFlag)
	probe := dial(t, s.Addr)
	for _, conn := range dialMany(t, s, 500) {
		// A small window keeps the replies in the server, instead of in this end's buffer.
		require.NoError(t, conn.Conn.(*net.TCPConn).SetReadBuffer(4<<10))
		conn.send(strings.Repeat("COMMAND DOCS\r\n", 1000))
	}
	// The server first fills 500 kernel send buffers, which can take minutes on a busy machine. A
	// request waits behind that work, so this uses the socket's timeout and not that of Server.Info.
	deadline := time.Now().Add(5 * time.Minute)
	for readClientCount(t, probe) >= 400 {
		require.True(t, time.Now().Before(deadline), "the clients that do not read were not disconnected")
		time.Sleep(100 * time.Millisecond)
	}
	got := probe.exchange("RL.CHECK new token 5 1d\r\n")
	require.Equal(t, 1, allowed(got), "%q", got)
	assertCrowdFitted(t, s)
}

func readClientCount(t *testing.T, conn socket) (count int) {
	t.Helper()
	_, value, _ := strings.Cut(conn.exchange("INFO clients\r\n"), "connected_clients:")
	_, err := fmt.Sscan(value, &count)
	require.NoError(t, err)
	return count
}
