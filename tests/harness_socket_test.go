package tests

import (
	"bytes"
	"context"
	"io"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

// socket is a connection with no client library in between.
type socket struct {
	net.Conn
	t *testing.T
}

func dial(t *testing.T, addr string) socket {
	t.Helper()
	conn, err := net.Dial("tcp", addr)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return socket{conn, t}
}

func (s socket) send(text string) {
	s.t.Helper()
	require.NoError(s.t, s.SetDeadline(time.Now().Add(testbed.Patience)))
	_, err := io.WriteString(s, text)
	require.NoError(s.t, err)
}

// exchange sends all of text before it reads anything, and returns all the replies.
func (s socket) exchange(text string) string {
	s.t.Helper()
	const mark = "$8\r\nthe-mark\r\n"
	s.send(text + "ECHO the-mark\r\n")
	var got bytes.Buffer
	for !bytes.HasSuffix(got.Bytes(), []byte(mark)) {
		got.Grow(bytes.MinRead)
		room := got.AvailableBuffer()
		n, err := s.Read(room[:cap(room)])
		got.Write(room[:n])
		require.NoError(s.t, err, "after %.200q", got.Bytes())
	}
	return strings.TrimSuffix(got.String(), mark)
}

// lastWords sends text, and returns all that the server says before it hangs up.
func (s socket) lastWords(text string) string {
	s.t.Helper()
	s.send(text)
	got, err := io.ReadAll(s)
	require.NoError(s.t, err, "after %.200q", got)
	return string(got)
}

// pipeline joins the n inline commands from number first on.
func pipeline(first, n int, command func(i int) string) string {
	var text strings.Builder
	for i := range n {
		text.WriteString(command(first + i))
		text.WriteString("\r\n")
	}
	return text.String()
}

// allowed counts the verdicts among raw replies that say yes.
func allowed(raw string) int { return strings.Count(raw, "*5\r\n:1\r\n") }

// startProxy forwards a new loopback address to target, and returns that address. pass sees
// each piece of traffic, from any goroutine; if it says no, the connection is cut instead.
func startProxy(t *testing.T, target string, pass func(fromTarget bool, data []byte) bool) string {
	listener, err := net.Listen("tcp", testbed.FreeAddr())
	require.NoError(t, err)
	var running sync.WaitGroup
	t.Cleanup(func() { _ = listener.Close(); running.Wait() })
	relay := func(to, from net.Conn, fromTarget bool) {
		defer to.Close()
		defer from.Close()
		buf := make([]byte, 32<<10)
		for {
			n, err := from.Read(buf)
			if err != nil || !pass(fromTarget, buf[:n]) {
				return
			}
			if _, err := to.Write(buf[:n]); err != nil {
				return
			}
		}
	}
	running.Go(func() {
		for {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			far, err := net.Dial("tcp", target)
			if err != nil {
				_ = near.Close()
				continue
			}
			running.Go(func() { relay(far, near, false) })
			running.Go(func() { relay(near, far, true) })
			context.AfterFunc(t.Context(), func() { _ = near.Close() })
		}
	})
	return listener.Addr().String()
}
