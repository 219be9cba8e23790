//go:build long

package faults

import (
	"io"
	"net"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

// stream is one direction of all the connections that one node has dialled to another.
// Nodes are named by their source addresses.
type stream struct {
	caller, callee string
	replies        bool
}

// network carries the traffic between nodes, through a proxy in front of each. A stream that
// is cut delivers nothing and reports nothing. As with TCP, what was sent arrives once it is
// mended, however late, and even if the sender has given up.
type network struct {
	workers sync.WaitGroup

	mu        sync.Mutex
	mended    sync.Cond
	cuts      map[stream]bool
	conns     map[net.Conn]stream
	listeners []net.Listener
	// held counts the reads that a cut has held back.
	held int
}

// newNetwork returns a network that ends with the test, and after the nodes that use it.
func newNetwork(t *testing.T) *network {
	n := &network{cuts: map[stream]bool{}, conns: map[net.Conn]stream{}}
	n.mended.L = &n.mu
	t.Cleanup(func() {
		for _, listener := range n.listeners {
			_ = listener.Close()
		}
		n.mend()
		n.workers.Wait()
	})
	return n
}

// proxy returns an address that leads to the callee, which listens on target.
func (n *network) proxy(t *testing.T, callee, target string) string {
	listener, err := net.Listen("tcp", testbed.FreeAddr())
	require.NoError(t, err)
	n.listeners = append(n.listeners, listener)
	n.workers.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			caller, _, _ := net.SplitHostPort(conn.RemoteAddr().String())
			n.workers.Go(func() { n.connect(conn, caller, callee, target) })
		}
	})
	return listener.Addr().String()
}

func (n *network) connect(in net.Conn, caller, callee, target string) {
	defer in.Close()
	out, err := net.Dial("tcp", target)
	if err != nil {
		return
	}
	n.workers.Go(func() { n.relay(in, out, stream{caller, callee, true}) })
	n.relay(out, in, stream{caller, callee, false})
}

// relay copies a stream until it ends, and then closes its destination.
func (n *network) relay(to net.Conn, from io.Reader, s stream) {
	n.mu.Lock()
	n.conns[to] = s
	n.mu.Unlock()
	buffer := make([]byte, 32<<10)
	for err := error(nil); err == nil; {
		var size int
		size, err = from.Read(buffer)
		n.pass(s)
		if err == nil {
			_, err = to.Write(buffer[:size])
		}
	}
	_ = to.Close()
	n.mu.Lock()
	delete(n.conns, to)
	n.mu.Unlock()
}

// pass waits while a stream is cut.
func (n *network) pass(s stream) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.cuts[s] {
		n.held++
	}
	for n.cuts[s] {
		n.mended.Wait()
	}
}

func (n *network) cut(streams ...stream) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, s := range streams {
		n.cuts[s] = true
	}
}

// sever closes the connections of the streams that are cut, so what they held is lost.
func (n *network) sever() {
	n.mu.Lock()
	defer n.mu.Unlock()
	for conn, s := range n.conns {
		if n.cuts[s] {
			_ = conn.Close()
		}
	}
}

func (n *network) mend() {
	n.mu.Lock()
	defer n.mu.Unlock()
	clear(n.cuts)
	n.held = 0
	n.mended.Broadcast()
}

// bites reports whether the present cuts have held anything back.
func (n *network) bites() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.held > 0
}
