package peer

import (
	"context"
	"errors"
	"net"
	"net/rpc"
	"strings"
	"time"

	"github.com/hashicorp/raft"
)

const (
	// Raft backs off for up to 10 s from a peer that fails it often. So a leader's dial keeps
	// trying for dialPatience: it fails rarely, and reaches a peer as soon as that is back. A
	// candidate's dial tries once, because each election starts more of them.
	dialPatience = time.Minute
	redialEvery  = 100 * time.Millisecond
	// requestSilence is how long a sender may pause in the middle of a request. Raft's main loop
	// reads a snapshot straight from the connection, and does nothing else until it ends.
	requestSilence = 10 * time.Second
)

var errMuted = errors.New("this node is standing aside")

// RaftState is what a Transport needs to know of the local Raft server.
type RaftState interface {
	// Accepting reports whether the server takes connections.
	Accepting() bool
	// Elected reports whether Raft takes the server for the leader.
	Elected() bool
	// Unfit reports whether the server must send no requests. A leader whose disk hangs would
	// otherwise go on sending heartbeats, and nobody would take over.
	Unfit() bool
}

// Transport is a node's end of the peer network. It implements raft.StreamLayer, where an address
// is "host:port/incarnation".
type Transport struct {
	ctx         context.Context
	network     Network
	incarnation string
	state       RaftState
	forRaft     chan net.Conn
}

// NewTransport returns a transport whose connections all close when ctx ends.
func NewTransport(ctx context.Context, network Network, incarnation string, state RaftState) *Transport {
	return &Transport{ctx: ctx, network: network, incarnation: incarnation, state: state, forRaft: make(chan net.Conn)}
}

// Serve accepts peers until the transport's context ends and their calls have returned.
func (t *Transport) Serve(calls *rpc.Server) {
	admit := func(route Route) bool {
		return route.Protocol == RPC || route == Route{Raft, t.incarnation} && t.state.Accepting()
	}
	t.network.Listen(t.ctx, admit, func(route Route, accepted net.Conn) {
		conn := t.own(accepted)
		if route.Protocol == RPC {
			calls.ServeConn(conn)
			return
		}
		select {
		case t.forRaft <- &incomingConn{Conn: conn}:
		case <-t.ctx.Done():
		}
	})
}

func (t *Transport) dial(address string, route Route) (*ownedConn, error) {
	conn, err := t.network.Dial(t.ctx, address, route)
	if err != nil {
		return nil, err
	}
	return t.own(conn), nil
}

// Dial implements raft.StreamLayer.
func (t *Transport) Dial(target raft.ServerAddress, _ time.Duration) (net.Conn, error) {
	address, incarnation, _ := strings.Cut(string(target), "/")
	for began := time.Now(); ; {
		err := errMuted
		if !t.state.Unfit() {
			var conn *ownedConn
			if conn, err = t.dial(address, Route{Raft, incarnation}); err == nil {
				return outgoingConn{conn, t.state}, nil
			}
		}
		if !t.state.Elected() || time.Since(began) > dialPatience || !sleep(t.ctx, redialEvery) {
			return nil, err
		}
	}
}

// Accept implements raft.StreamLayer.
func (t *Transport) Accept() (net.Conn, error) {
	select {
	case conn := <-t.forRaft:
		return conn, nil
	case <-t.ctx.Done():
		return nil, net.ErrClosed
	}
}

// Close implements raft.StreamLayer. The transport ends with its context instead.
func (*Transport) Close() error { return nil }

// Addr implements raft.StreamLayer. Raft never dials it, but tells candidates apart by it.
func (t *Transport) Addr() net.Addr {
	return &net.UnixAddr{Name: t.network.Address() + "/" + t.incarnation}
}

// ownedConn is a connection that closes when a read fails or the transport ends.
type ownedConn struct {
	net.Conn
	// open ends when the connection closes.
	open   context.Context
	cancel context.CancelFunc
}

func (t *Transport) own(conn net.Conn) *ownedConn {
	c := &ownedConn{Conn: conn}
	c.open, c.cancel = context.WithCancel(t.ctx)
	context.AfterFunc(c.open, func() { _ = conn.Close() })
	return c
}

func (c *ownedConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if err != nil {
		c.cancel()
	}
	return n, err
}

func (c *ownedConn) Close() error {
	c.cancel()
	return nil
}

// outgoingConn carries Raft's requests, unless this node is unfit to send any.
type outgoingConn struct {
	net.Conn
	state RaftState
}

func (c outgoingConn) Write(p []byte) (int, error) {
	if c.state.Unfit() {
		return 0, errMuted
	}
	return c.Conn.Write(p)
}

// incomingConn carries a peer's Raft requests, which alternate with the responses. It may be idle
// for any time between requests, but only for requestSilence within one.
type incomingConn struct {
	net.Conn
	inRequest, hasDeadline bool
}

func (c *incomingConn) Read(p []byte) (int, error) {
	if c.inRequest || c.hasDeadline {
		var deadline time.Time
		if c.inRequest {
			deadline = time.Now().Add(requestSilence)
		}
		if err := c.SetReadDeadline(deadline); err != nil {
			return 0, err
		}
	}
	c.hasDeadline, c.inRequest = c.inRequest, true
	return c.Conn.Read(p)
}

func (c *incomingConn) Write(p []byte) (int, error) {
	c.inRequest = false
	return c.Conn.Write(p)
}

// sleep waits for d, and reports whether ctx is still running.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
