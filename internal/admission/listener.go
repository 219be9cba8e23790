package admission

import (
	"container/list"
	"log/slog"
	"net"
	"sync"
	"time"
)

// Listen makes the connections of a server such as net/http's count as clients of so many bytes
// each. Those that are turned away or evicted are closed without a word.
func (p *Pool) Listen(inner net.Listener, bytesEach int) net.Listener {
	return &clientListener{Listener: inner, pool: p, bytesEach: bytesEach}
}

type clientListener struct {
	net.Listener
	pool      *Pool
	bytesEach int
}

func (l *clientListener) Accept() (net.Conn, error) {
	for {
		socket, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		// Closing fails only if the socket is closed already. Its server then sees a failed
		// read, and closes the connection that holds the ticket.
		hangUp := func() { _ = socket.Close() }
		if ticket := l.pool.Admit(l.bytesEach, hangUp); ticket != nil {
			return &conn{Conn: socket, closed: sync.OnceFunc(ticket.Release)}, nil
		}
		hangUp()
	}
}

// PauseAfterFailedAccept logs why a listener gave no connection. Its pause keeps one that goes on
// failing from using up a core and filling the log.
func PauseAfterFailedAccept(err error) {
	slog.Warn("cannot accept a connection", "error", err)
	time.Sleep(100 * time.Millisecond)
}

// ListenForProbes is for the monitoring port, which must answer even when the clients' ports are
// full. It has a few descriptors of its own. When they are all in use it closes its oldest
// connection, so that idle ones cannot make a healthy server fail its probes.
func (p *Pool) ListenForProbes(inner net.Listener) net.Listener {
	return &probeListener{Listener: inner, most: int(p.maxProbes)}
}

type probeListener struct {
	net.Listener
	most int

	mu sync.Mutex
	// open has a net.Conn for each connection, oldest first.
	open list.List
}

func (l *probeListener) Accept() (net.Conn, error) {
	socket, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.open.Len() >= l.most {
		_ = l.open.Remove(l.open.Front()).(net.Conn).Close() // It fails only if closed already.
	}
	place := l.open.PushBack(socket)
	return &conn{Conn: socket, closed: func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.open.Remove(place) // This does nothing the second time.
	}}, nil
}

// conn is a connection that reports each Close.
type conn struct {
	net.Conn
	closed func()
}

func (c *conn) Close() error {
	defer c.closed()
	return c.Conn.Close()
}
