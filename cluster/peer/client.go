package peer

import (
	"context"
	"errors"
	"net/rpc"
	"sync/atomic"
)

// ErrNotSent marks a call that the peer certainly never saw.
var ErrNotSent = errors.New("the peer cannot be reached")

// Client makes calls to the node at one address, over one connection. It is safe for concurrent use.
type Client struct {
	Address string

	transport *Transport
	dialling  atomic.Bool
	link      atomic.Pointer[link]
}

type link struct {
	conn  *ownedConn
	calls *rpc.Client
}

// NewClient returns a client that is not connected yet.
func (t *Transport) NewClient(address string) *Client { return &Client{Address: address, transport: t} }

func (c *Client) openLink() *link {
	if l := c.link.Load(); l != nil && l.conn.open.Err() == nil {
		return l
	}
	return nil
}

// Connected reports whether the client has an open connection. A peer's reset closes it at once.
func (c *Client) Connected() bool { return c.openLink() != nil }

// Connect dials, unless the client is connected. It fails at once if another caller is dialling.
func (c *Client) Connect() error {
	if c.Connected() {
		return nil
	}
	if c.dialling.Swap(true) {
		return ErrNotSent
	}
	defer c.dialling.Store(false)
	conn, err := c.transport.dial(c.Address, Route{Protocol: RPC})
	if err != nil {
		return errors.Join(ErrNotSent, err)
	}
	if old := c.link.Swap(&link{conn, rpc.NewClient(conn)}); old != nil {
		old.conn.cancel()
	}
	return nil
}

// HangUp closes the connection, which fails every call that is waiting on it.
func (c *Client) HangUp() {
	if l := c.link.Load(); l != nil {
		l.conn.cancel()
	}
}

// Method is the name of a net/rpc method, with the types that it takes and returns.
type Method[Request, Reply any] string

// Call calls the method on a connected client. It returns when the peer answers, the connection
// closes or ctx ends. It never dials, so no caller waits for a peer that is down.
func (m Method[Request, Reply]) Call(ctx context.Context, c *Client, request Request) (Reply, error) {
	var none, reply Reply
	l := c.openLink()
	if l == nil {
		return none, ErrNotSent
	}
	select {
	case call := <-l.calls.Go(string(m), request, &reply, make(chan *rpc.Call, 1)).Done:
		return reply, call.Error
	case <-ctx.Done():
		return none, ctx.Err()
	}
}
