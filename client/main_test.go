package client_test

import (
	"context"
	"fmt"
	"net"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/client"
	"github.com/limitkv/limitkv/tests/testbed"
)

var (
	binary string
	// addr is the server that tests and examples share.
	addr string
)

func TestMain(m *testing.M) {
	testbed.Main(&binary, func() int {
		server := testbed.NewServer(binary, filepath.Dir(binary))
		defer server.Kill()
		if err := (testbed.Cluster{server}).Start(); err != nil {
			panic(err)
		}
		addr = server.Addr
		return m.Run()
	})
}

// startServer starts a server for one test.
func startServer(t *testing.T, flags ...string) *testbed.Server {
	server := testbed.NewServer(binary, t.TempDir(), flags...)
	t.Cleanup(server.Kill)
	require.NoError(t, testbed.Cluster{server}.Start())
	return server
}

func over(t testing.TB, rdb redis.UniversalClient) *client.Client {
	t.Cleanup(func() { _ = rdb.Close() })
	return client.New(rdb)
}

// direct is a client of the shared server.
func direct(t testing.TB) *client.Client { return over(t, redis.NewClient(&redis.Options{Addr: addr})) }

var keysMade atomic.Int64

// newKey returns a key that no other test, or run of this one, has used.
func newKey() string { return fmt.Sprint("key:", keysMade.Add(1)) }

type dialer func(ctx context.Context, network, addr string) (net.Conn, error)

// eachKind runs a test with each kind of go-redis client of the shared server, through a proxy.
func eachKind(t *testing.T, test func(t *testing.T, lk *client.Client, p *proxy)) {
	for name, open := range map[string]func(dialer) redis.UniversalClient{
		"Client": func(d dialer) redis.UniversalClient { return redis.NewClient(&redis.Options{Addr: addr, Dialer: d}) },
		"RESP2": func(d dialer) redis.UniversalClient {
			return redis.NewClient(&redis.Options{Addr: addr, Dialer: d, Protocol: 2, ContextTimeoutEnabled: true})
		},
		"FailoverClient": func(d dialer) redis.UniversalClient {
			return redis.NewFailoverClient(&redis.FailoverOptions{MasterName: "limitkv", SentinelAddrs: []string{addr}, Dialer: d})
		},
		"ClusterClient": func(d dialer) redis.UniversalClient {
			return redis.NewClusterClient(&redis.ClusterOptions{Addrs: []string{addr}, Dialer: d})
		},
		"Ring": func(d dialer) redis.UniversalClient {
			return redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"only": addr}, Dialer: d})
		},
	} {
		t.Run(name, func(t *testing.T) {
			p := newProxy(t)
			test(t, over(t, open(p.dial)), p)
		})
	}
}

// used is the units charged to the only limiter of a key on the shared server.
func used(t *testing.T, key string) int64 {
	state, err := direct(t).Inspect(t.Context(), key)
	require.NoError(t, err)
	if len(state.Limiters) == 0 {
		return 0
	}
	require.Len(t, state.Limiters, 1)
	return state.Limiters[0].Used
}
