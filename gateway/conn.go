package gateway

import (
	"errors"
	"net"
	"sync"

	"github.com/limitkv/limitkv/internal/admission"
)

const (
	// freeBytes of unfinished requests are covered by what a connection is admitted with.
	freeBytes = 8 << 10
	// maxUnfinishedBytes is several of the largest requests. A busy connection also gets there
	// if one of its requests is never finished.
	maxUnfinishedBytes = 16 << 20
	// copies is how many times over a request is in memory: as read, joined up, and parsed.
	copies = 3
)

var errNoMemory = errors.New("no memory for this connection's unfinished requests")

// Listen returns a listener of *Conn, which count as clients that take bytesEach while idle.
func (p *Port) Listen(inner net.Listener, bytesEach int) net.Listener {
	return listener{p.Pool.Listen(inner, bytesEach+copies*freeBytes), &p.Pool.Buffers}
}

type listener struct {
	net.Listener
	budget *admission.Budget
}

// Accept fails only when the listener is closed. fasthttp would stop serving at any other error,
// such as the machine being out of descriptors for a moment.
func (l listener) Accept() (net.Conn, error) {
	for {
		socket, err := l.Listener.Accept()
		switch {
		case err == nil:
			return &Conn{Conn: socket, budget: l.budget}, nil
		case errors.Is(err, net.ErrClosed):
			return nil, err
		}
		admission.PauseAfterFailedAccept(err)
	}
}

// Conn is a connection whose large requests count toward --max-memory. fasthttp and grpc-go buffer
// a request where no handler can see it, so Conn charges for all that is read while any request
// is unfinished. When the budget refuses, reading fails and the server closes the connection.
type Conn struct {
	net.Conn
	budget *admission.Budget

	mu sync.Mutex
	// read is the bytes that have come since unfinished was last 0, and borrowed is their charge.
	unfinished, read, borrowed int
}

// Expect says that a request is on its way. Received must follow.
func (c *Conn) Expect() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.unfinished++
}

// Received says that a request has all arrived, or never will.
func (c *Conn) Received() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.unfinished--
	if c.unfinished > 0 {
		return
	}
	if c.borrowed > 0 {
		c.budget.Add(-c.borrowed)
	}
	c.read, c.borrowed = 0, 0
}

func (c *Conn) Read(into []byte) (int, error) {
	n, err := c.Conn.Read(into)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.unfinished == 0 {
		return n, err
	}
	c.read += n
	if more := copies*(c.read-freeBytes) - c.borrowed; more > 0 {
		granted := c.read <= maxUnfinishedBytes && c.budget.Take(more, admission.Required)
		if !granted {
			return 0, errNoMemory
		}
		c.borrowed += more
	}
	return n, err
}
