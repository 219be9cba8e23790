package resp

import (
	"crypto/tls"
	"net"
	"sync/atomic"
	"time"

	"github.com/limitkv/limitkv/internal/admission"
)

const (
	// authTimeout is how long a client has to authenticate, TLS handshake included.
	authTimeout = 10 * time.Second
	// lingerFor is how long a closing connection waits for input that is on its way.
	lingerFor = 50 * time.Millisecond
)

// Session is the command layer's side of a connection. It is called by one goroutine at a time.
type Session interface {
	// Command takes one command. It may hold back the reply, and keep the arguments'
	// bytes (but not the slice of them), until Flush.
	Command(args [][]byte)
	// Repeat may take repeats of the last command, as if each had been given to Command.
	// Those that it leaves will be.
	Repeat(repeats *Repeats)
	// Flush writes all replies that were held back. more is true if the input seems to go on.
	Flush(more bool)
	// Trusted reports whether the client has authenticated, or need not.
	Trusted() bool
	// Close releases what the session holds.
	Close()
}

// Conn is one client's connection.
type Conn struct {
	// Out collects replies until the input at hand is used up.
	Out Writer

	server  *Server
	spool   *spool
	stream  net.Conn // the spool, or TLS over it
	session Session
	opened  time.Time

	in      []byte
	parser  parser
	repeats Repeats
	quit    bool

	// borrowed is what the connection has taken from the pool's budget for itself, and
	// sessionBytes what it has taken for the session.
	borrowed, sessionBytes int
	// runsOwnTurns is set if borrowed covers running commands. onWorker is set while a worker runs them.
	runsOwnTurns, onWorker bool
	// evicted is set when the pool wants the connection's memory back.
	evicted atomic.Bool
	// busy is set from the first input until all of it has been answered. A drain waits for that.
	busy atomic.Bool
	// deadlineStale asks for the read deadline to be worked out again before the next read.
	deadlineStale bool
	// active is set if there has been input since the deadline last passed.
	active bool
}

// LocalAddr is the address that the client connected to.
func (c *Conn) LocalAddr() string { return c.spool.LocalAddr().String() }

// RemoteAddr is the client's address.
func (c *Conn) RemoteAddr() string { return c.spool.RemoteAddr().String() }

// Quit closes the connection once the replies so far have been sent.
func (c *Conn) Quit() { c.quit = true }

// Wake makes the connection's goroutine call Flush soon. Any goroutine may call it.
func (c *Conn) Wake() {
	_ = c.spool.SetReadDeadline(time.Unix(1, 0)) // Fails only if closed.
}

// evict closes the connection at the end of its pipeline. Any goroutine may call it.
func (c *Conn) evict() {
	c.evicted.Store(true)
	c.linger()
}

func (c *Conn) closing() bool { return c.server.stopping.Load() || c.evicted.Load() }

// SendIfLarge sends the replies so far if they fill a buffer, so that a long run of them
// meets back-pressure.
func (c *Conn) SendIfLarge() {
	if len(c.Out.buf) >= maxBufferBytes {
		c.send()
	}
}

func (c *Conn) send() {
	if len(c.Out.buf) == 0 {
		return
	}
	overdrawn := !c.server.Pool.Buffers.Has(admission.Everyday)
	if _, err := c.stream.Write(c.Out.buf); err != nil {
		c.quit = true
	}
	c.Out.buf = c.Out.buf[:0]
	if c.spool.sending.Load() {
		c.awaitClient(overdrawn)
	}
}

// fail sends an error and closes the connection.
func (c *Conn) fail(err error) {
	c.Out.Error("ERR " + err.Error())
	c.send()
	c.quit = true
}

// linger makes the read that is waiting, or the next one, end soon.
func (c *Conn) linger() { _ = c.spool.SetReadDeadline(time.Now().Add(lingerFor)) }

// handshake sets up TLS, if the server has it.
func (c *Conn) handshake() error {
	if c.server.TLS == nil {
		return nil
	}
	secured := tls.Server(c.spool, c.server.TLS)
	c.stream = secured
	_ = c.spool.SetReadDeadline(c.opened.Add(authTimeout)) // If it fails, so does the handshake.
	return secured.Handshake()
}

// close ends the connection without losing replies. Closing a socket with unread input
// resets it, which makes the client drop what it has not read, so input is drained first.
func (c *Conn) close() {
	c.spool.wait()
	if secured, ok := c.stream.(*tls.Conn); ok {
		_ = secured.CloseWrite() // The client may be gone; here and below nothing can be done about that.
	}
	c.spool.wait()
	_ = c.spool.CloseWrite()
	c.linger()
	// The buffer is small because thousands of connections may be closing at once.
	for discarded := make([]byte, minBufferBytes); ; {
		if _, err := c.spool.TCPConn.Read(discarded); err != nil {
			break
		}
	}
	_ = c.spool.Close()
}
