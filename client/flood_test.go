//go:build long

package client_test

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/client"
)

// distantConn waits before the first read after each write, as if the server were far away.
type distantConn struct {
	net.Conn
	wait  func()
	wrote bool
}

func (c *distantConn) Write(p []byte) (int, error) {
	c.wrote = true
	return c.Conn.Write(p)
}

func (c *distantConn) Read(p []byte) (int, error) {
	if c.wrote {
		c.wrote = false
		c.wait()
	}
	return c.Conn.Read(p)
}

func TestAFloodOfRequestsDoesNotFailOpen(t *testing.T) {
	// One connection makes at most 10 round trips before the timeout, of at most 256 checks each.
	const requests, timeout, latency = 3000, 2 * time.Second, 200 * time.Millisecond
	for _, obeysDeadlines := range []bool{false, true} {
		t.Run(fmt.Sprint("ContextTimeoutEnabled=", obeysDeadlines), func(t *testing.T) {
			t.Parallel()
			var wait atomic.Pointer[func()]
			wait.Store(new(func() {}))
			lk := over(t, redis.NewClient(&redis.Options{
				Addr: addr, PoolSize: 1, PipelinePoolSize: -1, ContextTimeoutEnabled: obeysDeadlines,
				Dialer: func(_ context.Context, network, addr string) (net.Conn, error) {
					conn, err := net.Dial(network, addr)
					return &distantConn{Conn: conn, wait: func() { (*wait.Load())() }}, err
				},
			}))
			options := failingOpen(client.Log(1, time.Hour))
			options.Timeout = timeout
			s, key := newSite(t, lk, options), newKey()
			require.Equal(t, http.StatusOK, s.get(key).Code)
			wait.Store(new(func() { time.Sleep(latency) }))
			var shed atomic.Int64
			var callers sync.WaitGroup
			for range requests {
				callers.Go(func() {
					if s.get(key).Code == http.StatusServiceUnavailable {
						shed.Add(1)
					}
				})
			}
			callers.Wait()
			require.EqualValues(t, 1, s.served.Load())
			require.Positive(t, shed.Load())

			// The same queue before a server that has gone silent is an outage.
			wait.Store(new(silence(t).hold))
			for range 5 {
				callers.Go(func() { s.get(key) })
			}
			callers.Wait()
			require.EqualValues(t, 1+5, s.served.Load())
		})
	}
}
