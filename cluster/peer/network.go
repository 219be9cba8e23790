// Package peer connects the nodes of a cluster. One port carries two protocols: Raft's own,
// and calls between nodes by net/rpc. A Network makes the connections, a Transport hands each
// to its protocol, and a Client makes calls to one node. What the calls mean is up to package
// cluster.
package peer

import (
	"context"
	"net"
)

// Protocol is what a connection carries. The values are the names used in the TLS handshake.
type Protocol string

// The protocols.
const (
	Raft Protocol = "limitkv-raft/1"
	RPC  Protocol = "limitkv-rpc/1"
)

// Route is what the dialling side asks for.
type Route struct {
	Protocol Protocol
	// Incarnation names the Raft server that is wanted. It is empty for RPC.
	Incarnation string
}

// Network makes authenticated connections between nodes. TLS is the real one.
//
// Its connections must support deadlines, and Close must not block. In a network that runs under
// testing/synctest, Write must not block either, because net/rpc holds a mutex around it.
type Network interface {
	// Listen accepts connections until ctx ends. If admit refuses a route, the other side's Dial
	// fails. Otherwise handle gets the connection, on a goroutine of its own. Listen returns
	// when every call of handle has returned.
	Listen(ctx context.Context, admit func(Route) bool, handle func(Route, net.Conn))
	// Dial connects to the node at a host:port. It gives up within seconds, or when ctx ends.
	Dial(ctx context.Context, address string, route Route) (net.Conn, error)
	// Address is where this node listens.
	Address() string
}
