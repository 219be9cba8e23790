// Package scenarios runs whole servers inside the test process, on a clock that the test
// moves: the same stories on every kind of node, the transcripts of docs/recipes.md, and
// replicas compared with each other.
package scenarios

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/cluster"
	"github.com/limitkv/limitkv/cluster/peer"
	"github.com/limitkv/limitkv/commands"
	"github.com/limitkv/limitkv/internal/admission"
	"github.com/limitkv/limitkv/internal/background"
	"github.com/limitkv/limitkv/internal/clock"
	"github.com/limitkv/limitkv/internal/memory"
	"github.com/limitkv/limitkv/persistence"
	"github.com/limitkv/limitkv/resp"
	"github.com/limitkv/limitkv/service"
	"github.com/limitkv/limitkv/service/enginememory"
	"github.com/limitkv/limitkv/service/standalone"
	"github.com/limitkv/limitkv/tests/testbed"
)

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	os.Exit(m.Run())
}

// serve puts a node behind a port, and returns a client and a function that stops both.
func serve(t *testing.T, node service.Node, c *clock.Clock) (*redis.Client, func()) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	limits := service.New(service.Config{Node: node, Clock: c, Memory: &memory.Gauge{}})
	pool, err := admission.NewPool(admission.Limits{Clients: 100, Memory: 1 << 30, Descriptors: 1024})
	require.NoError(t, err)
	front := &resp.Server{Pool: pool}
	front.NewSession = commands.NewServer(commands.Config{Service: limits, Connections: pool}).NewSession
	group := background.NewGroup()
	group.Go(func() { front.Serve(group.Context(), listener, time.Second) })
	client := redis.NewClient(&redis.Options{Addr: listener.Addr().String(), Protocol: 2, MaxRetries: -1, ReadTimeout: testbed.Patience})
	return client, func() {
		require.NoError(t, client.Close())
		group.Stop()
		limits.Close()
	}
}

// startSingle starts a single node, in memory if path is empty.
func startSingle(t *testing.T, path string, source clock.Source) (*redis.Client, func()) {
	config := standalone.Config{
		Clock: clock.New(source), Memory: &memory.Gauge{},
		Options: persistence.Options{Timeout: testbed.Patience, Fatal: func(err error) { t.Error(err) }},
	}
	var err error
	if path != "" {
		config.Directory, err = persistence.OpenDirectory(path)
		require.NoError(t, err)
	}
	node, err := standalone.Open(config)
	require.NoError(t, err)
	client, stop := serve(t, node, config.Clock)
	return client, func() {
		stop()
		require.NoError(t, node.Close())
		if path != "" {
			require.NoError(t, config.Directory.Close())
		}
	}
}

// member is a cluster node that can be stopped and started again.
type member struct {
	config cluster.Config
	path   string
	dir    *persistence.Directory
	source clock.Source
	node   *cluster.Node
}

func startCluster(t *testing.T, source clock.Source) (members []*member) {
	peers := map[string]string{}
	for i := range 3 {
		id := fmt.Sprintf("n%d", i+1)
		peers[id] = testbed.FreeAddr()
		members = append(members, &member{path: t.TempDir(), source: source, config: cluster.Config{
			ID: id, Peers: peers, ClientAddress: "unused:1", Memory: enginememory.Of(&memory.Gauge{}),
			SnapshotBytes: 1 << 20, RequestTimeout: testbed.Patience, Fatal: func(err error) { t.Error(err) },
		}})
	}
	for _, m := range members {
		m.start(t)
		t.Cleanup(func() { m.stop(t) })
	}
	awaitReady(t, members)
	return members
}

func (m *member) start(t *testing.T) {
	var err error
	m.dir, err = persistence.OpenDirectory(m.path)
	require.NoError(t, err)
	m.config.Storage, err = cluster.OpenStorage(m.dir, m.config.ID)
	require.NoError(t, err)
	listener, err := net.Listen("tcp", m.config.Peers[m.config.ID])
	require.NoError(t, err)
	m.config.Network = peer.NewTLS(listener, nil)
	m.config.Clock = clock.New(m.source)
	m.node, err = cluster.Open(m.config)
	require.NoError(t, err)
}

func (m *member) stop(t *testing.T) {
	require.NoError(t, errors.Join(m.node.Close(), m.dir.Close()))
}

func awaitReady(t *testing.T, members []*member) {
	for _, m := range members {
		require.NoError(t, testbed.Await(func() error {
			if status := m.node.Status(); !status.Ready || len(status.Members) != len(members) {
				return fmt.Errorf("not ready: %+v", status)
			}
			return nil
		}))
	}
}
