// Package gatewaytest gives the gateways' tests a service in memory, on a clock that the test moves.
package gatewaytest

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
	"github.com/limitkv/limitkv/gateway"
	"github.com/limitkv/limitkv/internal/admission"
	"github.com/limitkv/limitkv/internal/clock"
	"github.com/limitkv/limitkv/internal/clock/clocktest"
	"github.com/limitkv/limitkv/internal/memory"
	"github.com/limitkv/limitkv/internal/secret"
	"github.com/limitkv/limitkv/service"
	"github.com/limitkv/limitkv/service/standalone"
)

// Server is all that a gateway needs. It stops with its test.
type Server struct {
	Limits *service.Service
	Port   *gateway.Port
	Clock  clocktest.Source

	t    testing.TB
	node failingNode
}

type failingNode struct {
	*standalone.Node
	failure atomic.Uint32
}

func (n *failingNode) Execute(b *engine.Batch) {
	if status := limiter.Status(n.failure.Load()); status != limiter.OK {
		b.PrepareResults()
		limiter.Fail(b.Results, status)
		return
	}
	n.Node.Execute(b)
}

// New returns a server with no password, four places for clients, and 8 MiB for their buffers.
func New(t testing.TB) *Server {
	s := &Server{t: t}
	now, gauge := clock.New(&s.Clock), &memory.Gauge{}
	var err error
	s.node.Node, err = standalone.Open(standalone.Config{Clock: now, Memory: gauge})
	require.NoError(t, err)
	s.Limits = service.New(service.Config{Node: &s.node, Clock: now, Memory: gauge})
	pool, err := admission.NewPool(admission.Limits{Clients: 4, Memory: 64 << 20, Descriptors: 1024})
	require.NoError(t, err)
	s.Port = &gateway.Port{Pool: pool, Password: new(secret.Set), Grace: time.Second}
	t.Cleanup(func() {
		s.Limits.Close()
		assert.NoError(t, s.node.Close())
	})
	return s
}

// Fail gives all ops from now on this status, until it is called with limiter.OK.
func (s *Server) Fail(status limiter.Status) { s.node.failure.Store(uint32(status)) }

// Change changes the policies, assignments or bans.
func (s *Server) Change(change policy.Change) {
	b := s.Limits.Batch()
	defer s.Limits.Release(b)
	require.NoError(s.t, s.Limits.AddChange(b, &change))
	require.NoError(s.t, b.Accept())
	s.Limits.Execute(b)
	require.NoError(s.t, b.Err(0, 1))
}

// Serve runs a front end on a loopback port, and returns its address.
func (s *Server) Serve(serve func(context.Context, net.Listener) error) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(s.t, err)
	ctx, stopped := s.t.Context(), make(chan error)
	go func() { stopped <- serve(ctx, listener) }()
	s.t.Cleanup(func() { assert.NoError(s.t, <-stopped) })
	return listener.Addr().String()
}
