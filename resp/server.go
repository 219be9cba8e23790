// Package resp serves the Redis protocol: connections, framing, limits and replies. It
// knows no commands. Each connection has one goroutine, which works in turns: it reads what has
// arrived, hands the complete commands to its Session, and sends all the replies in one write.
//
// loop.go has that cycle, memory.go what a connection may hold while it runs, and drain.go
// how commands are held back while leadership moves.
package resp

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/limitkv/limitkv/internal/admission"
)

var errTooManyClients = errors.New("max number of clients reached")

// Server accepts connections. Set its fields, then call Serve.
type Server struct {
	NewSession func(*Conn) Session
	// TLS is nil for plain connections.
	TLS *tls.Config
	// Pool admits the connections and lends them memory.
	Pool *admission.Pool

	// workers has an element for each turn that is running on a goroutine of its own.
	workers  chan struct{}
	hold     hold
	stopping atomic.Bool
	running  sync.WaitGroup
	mu       sync.Mutex
	conns    map[*Conn]struct{}
}

// Serve accepts connections until ctx ends. It then closes the listener and lets each
// connection finish the pipeline it is in, for up to patience.
func (s *Server) Serve(ctx context.Context, listener *net.TCPListener, patience time.Duration) {
	s.workers = make(chan struct{}, maxWorkers(&s.Pool.Buffers))
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	for {
		socket, err := listener.AcceptTCP()
		if errors.Is(err, net.ErrClosed) {
			break
		}
		if err == nil {
			err = s.start(socket)
		}
		if err != nil {
			admission.PauseAfterFailedAccept(err)
		}
	}

	s.stopping.Store(true)
	s.each((*Conn).linger)
	force := time.AfterFunc(patience, func() {
		// Each Close waits for its connection's turn to end, and must not hold up the others.
		s.each(func(c *Conn) { s.running.Go(func() { _ = c.spool.Close() }) })
	})
	defer force.Stop()
	s.running.Wait()
}

func (s *Server) each(do func(*Conn)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for c := range s.conns {
		do(c)
	}
}

// start serves a new connection, or refuses it.
func (s *Server) start(socket *net.TCPConn) error {
	spool, err := newSpool(socket, &s.Pool.Buffers)
	if err != nil {
		return errors.Join(err, socket.Close())
	}
	c := &Conn{server: s, spool: spool, stream: spool, opened: time.Now()}
	if ticket := s.Pool.Admit(s.idleBytes(), c.evict); ticket != nil {
		s.run(c, func() { s.serve(c, ticket) })
		return nil
	}
	// Telling a client why can take a TLS handshake, so only a few are told at once.
	done, ok := s.Pool.Linger()
	if !ok {
		return socket.Close()
	}
	s.run(c, func() {
		defer done()
		if err := c.handshake(); err == nil {
			c.fail(errTooManyClients)
		}
		c.close()
	})
	return nil
}

// run starts a connection's goroutine, and lists the connection for as long as that runs.
func (s *Server) run(c *Conn, work func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.conns == nil {
		s.conns = map[*Conn]struct{}{}
	}
	s.conns[c] = struct{}{}
	s.running.Go(func() {
		work()
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.conns, c)
	})
}

func (s *Server) serve(c *Conn, ticket *admission.Ticket) {
	if err := c.handshake(); err == nil {
		c.session = s.NewSession(c)
		c.serve()
		c.session.Close()
	}
	c.spool.wait()
	// A client that reconnects as soon as it sees the end should find its old place free.
	if done, ok := s.Pool.Linger(); ok {
		ticket.Release()
		defer done()
	} else {
		defer ticket.Release()
	}
	c.close()
}
