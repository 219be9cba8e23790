package sim

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/limitkv/limitkv/cluster/peer"
)

const (
	// usualDelay is the longest that a healthy network takes to deliver a write.
	usualDelay = time.Millisecond
	// connectTimeout is the same as the real network's.
	connectTimeout = time.Second
)

var errRefused = errors.New("connection refused")

// stream is one direction of all the connections that one machine has dialled to another.
type stream struct {
	caller, callee string
	replies        bool
}

// condition is what is wrong with a stream.
type condition struct {
	// stuck is the share of its connections that deliver nothing and report nothing. As with TCP,
	// what was sent arrives once they are mended, however late.
	stuck float64
	// delay is the longest that a write takes to arrive, beyond usualDelay.
	delay time.Duration
}

var cut = condition{stuck: 1}

// network carries bytes between the machines. Its mutex also guards all endpoints and pipes.
type network struct {
	mu         sync.Mutex
	random     *rand.Rand
	conditions map[stream]condition
	listeners  map[string]*endpoint
	// pipes are those whose reading end is open.
	pipes map[*pipe]bool
}

func newNetwork(random *rand.Rand) *network {
	return &network{random: random, conditions: map[stream]condition{}, listeners: map[string]*endpoint{}, pipes: map[*pipe]bool{}}
}

// change makes a change with the mutex held, and lets every reader look at its pipe again.
func (n *network) change(change func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	change()
	for p := range n.pipes {
		p.schedule()
	}
}

func (n *network) impair(c condition, streams ...stream) {
	n.change(func() {
		for _, s := range streams {
			n.conditions[s] = c
		}
	})
}

func (n *network) mend() { n.change(func() { clear(n.conditions) }) }

// sever breaks the connections that are stuck, so what they held is lost.
func (n *network) sever() {
	n.change(func() {
		for p := range n.pipes {
			if p.stuck() {
				p.conn.close()
				p.conn.other.close()
			}
		}
	})
}

func (n *network) delay(s stream) time.Duration {
	return time.Duration(n.random.Int64N(int64(usualDelay + n.conditions[s].delay)))
}

// endpoint is one process's side of the network. It implements peer.Network.
type endpoint struct {
	network *network
	address string

	dead bool
	// admit and accept are set while it listens.
	admit  func(peer.Route) bool
	accept func(peer.Route, net.Conn)
}

func (e *endpoint) Address() string { return e.address }

// die closes the process's connections, as the kernel does when it is killed.
func (e *endpoint) die() {
	e.network.change(func() {
		e.dead = true
		e.stopListening()
		for p := range e.network.pipes {
			if p.conn.owner == e {
				p.conn.close()
			}
		}
	})
}

func (e *endpoint) stopListening() {
	if e.network.listeners[e.address] == e {
		delete(e.network.listeners, e.address)
	}
}

func (e *endpoint) Listen(ctx context.Context, admit func(peer.Route) bool, handle func(peer.Route, net.Conn)) {
	var running sync.WaitGroup
	e.network.change(func() {
		e.admit = admit
		e.accept = func(route peer.Route, conn net.Conn) { running.Go(func() { handle(route, conn) }) }
		if !e.dead {
			e.network.listeners[e.address] = e
		}
	})
	<-ctx.Done()
	e.network.change(e.stopListening)
	running.Wait()
}

func (e *endpoint) Dial(ctx context.Context, address string, route peer.Route) (net.Conn, error) {
	n, requests, replies := e.network, stream{e.address, address, false}, stream{e.address, address, true}
	n.mu.Lock()
	luck, roundTrip := n.random.Float64(), n.delay(requests)+n.delay(replies)
	if luck < max(n.conditions[requests].stuck, n.conditions[replies].stuck) {
		roundTrip = connectTimeout
	}
	n.mu.Unlock()
	select {
	case <-time.After(min(roundTrip, connectTimeout)):
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if roundTrip >= connectTimeout {
		return nil, os.ErrDeadlineExceeded
	}

	n.mu.Lock()
	defer n.mu.Unlock()
	listener := n.listeners[address]
	if e.dead || listener == nil || !listener.admit(route) {
		return nil, errRefused
	}
	near, far := e.newConn(replies, luck), listener.newConn(requests, luck)
	near.other, far.other = far, near
	listener.accept(route, far)
	return near, nil
}

// pipe is the bytes on their way to one end of a connection.
type pipe struct {
	conn   *conn
	stream stream
	// luck decides whether this connection is among the stuck ones.
	luck    float64
	packets []packet
	// wake fires when a Read can return. Whoever changes the pipe calls schedule.
	wake     *time.Timer
	deadline time.Time
}

// packet is one write, or the end of the stream if data is nil.
type packet struct {
	data    []byte
	arrives time.Time
}

func (p *pipe) stuck() bool { return p.luck < p.conn.owner.network.conditions[p.stream].stuck }

// next returns the packet that is to be delivered next, if any can be.
func (p *pipe) next() *packet {
	if len(p.packets) == 0 || p.stuck() {
		return nil
	}
	return &p.packets[0]
}

func (p *pipe) schedule() {
	at := p.deadline
	if next := p.next(); next != nil && (at.IsZero() || next.arrives.Before(at)) {
		at = next.arrives
	}
	switch {
	case p.conn.closed:
		p.wake.Reset(0)
	case at.IsZero():
		p.wake.Stop()
	default:
		p.wake.Reset(time.Until(at))
	}
}

func (p *pipe) send(data []byte) {
	if !p.conn.closed {
		p.packets = append(p.packets, packet{data, time.Now().Add(p.conn.owner.network.delay(p.stream))})
		p.schedule()
	}
}

// conn is one end of a connection. It has one reader at a time, and its writes never block.
type conn struct {
	owner  *endpoint
	other  *conn
	in     pipe
	closed bool
}

func (e *endpoint) newConn(in stream, luck float64) *conn {
	c := &conn{owner: e}
	c.in = pipe{conn: c, stream: in, luck: luck, wake: time.NewTimer(0)}
	e.network.pipes[&c.in] = true
	return c
}

func (c *conn) lock() *sync.Mutex {
	c.owner.network.mu.Lock()
	return &c.owner.network.mu
}

func (c *conn) Read(into []byte) (int, error) {
	for {
		if n, err := c.tryRead(into); n > 0 || err != nil {
			return n, err
		}
		<-c.in.wake.C
	}
}

func (c *conn) tryRead(into []byte) (int, error) {
	defer c.lock().Unlock()
	p, now := &c.in, time.Now()
	switch next := p.next(); {
	case c.closed:
		return 0, net.ErrClosed
	case !p.deadline.IsZero() && !now.Before(p.deadline):
		return 0, os.ErrDeadlineExceeded
	case next == nil || next.arrives.After(now):
		p.schedule()
		return 0, nil
	case next.data == nil:
		return 0, io.EOF
	default:
		n := copy(into, next.data)
		next.data = next.data[n:]
		if len(next.data) == 0 {
			p.packets = slices.Delete(p.packets, 0, 1)
		}
		return n, nil
	}
}

func (c *conn) Write(data []byte) (int, error) {
	defer c.lock().Unlock()
	if c.closed {
		return 0, net.ErrClosed
	}
	if len(data) > 0 {
		c.other.in.send(slices.Clone(data))
	}
	return len(data), nil
}

func (c *conn) Close() error {
	defer c.lock().Unlock()
	c.close()
	return nil
}

func (c *conn) close() {
	if !c.closed {
		c.closed = true
		c.in.schedule()
		delete(c.owner.network.pipes, &c.in)
		c.other.in.send(nil)
	}
}

func (c *conn) SetReadDeadline(t time.Time) error {
	defer c.lock().Unlock()
	c.in.deadline = t
	c.in.schedule()
	return nil
}

func (c *conn) SetDeadline(t time.Time) error  { return c.SetReadDeadline(t) }
func (*conn) SetWriteDeadline(time.Time) error { return nil }
func (c *conn) LocalAddr() net.Addr            { return &net.UnixAddr{Name: c.owner.address} }
func (c *conn) RemoteAddr() net.Addr           { return &net.UnixAddr{Name: c.other.owner.address} }
