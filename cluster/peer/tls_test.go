package peer

import (
	"context"
	"io"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/internal/secret"
)

var calls = Route{Protocol: RPC}

// listen returns a network on loopback that echoes, and admits only calls and one incarnation.
func listen(t *testing.T, secrets *secret.Set) *TLS {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	network := NewTLS(listener, secrets)
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() {
		network.Listen(t.Context(), func(r Route) bool { return r == calls || r == Route{Raft, "here"} }, func(_ Route, conn net.Conn) {
			context.AfterFunc(t.Context(), func() { _ = conn.Close() })
			_, _ = io.Copy(conn, conn)
			_ = conn.Close()
		})
	})
	return network
}

func echo(conn net.Conn) error {
	if _, err := conn.Write([]byte{1}); err != nil {
		return err
	}
	_, err := conn.Read(make([]byte, 1))
	return err
}

// reach returns a connection that has been seen to work.
func reach(t *testing.T, from, to *TLS, route Route) (net.Conn, error) {
	conn, err := from.Dial(t.Context(), to.Address(), route)
	if err != nil {
		return nil, err
	}
	t.Cleanup(func() { _ = conn.Close() })
	return conn, echo(conn)
}

func TestTheSecretRotatesWithoutAMomentInWhichPeersCannotConnect(t *testing.T) {
	sets := []*secret.Set{secret.NewSet("old"), secret.NewSet("old")}
	a, b := listen(t, sets[0]), listen(t, sets[1])
	early, err := reach(t, a, b, calls)
	require.NoError(t, err)
	for _, values := range [][]string{{"old", "new"}, {"new", "old"}, {"new"}} {
		require.NoError(t, echo(early))
		for _, set := range sets {
			set.Replace(values)
			_, err = reach(t, a, b, calls)
			require.NoError(t, err, values)
			_, err = reach(t, b, a, calls)
			require.NoError(t, err, values)
		}
	}
	require.Error(t, echo(early), "a connection ends with the secret that it proved")

	sets[0].Replace([]string{"old", "new"})
	_, err = reach(t, a, b, calls)
	require.Error(t, err, "the server checks the client")
	_, err = reach(t, b, a, calls)
	require.ErrorIs(t, err, errWrongSecret, "the client checks the server")
}

func TestTrafficForAnotherIncarnationIsRefused(t *testing.T) {
	network := listen(t, nil)
	_, err := reach(t, network, network, Route{Raft, "here"})
	require.NoError(t, err)
	_, err = network.Dial(t.Context(), network.Address(), Route{Raft, "gone"})
	require.Error(t, err)
}

func TestALookupMayTakeLongerThanConnecting(t *testing.T) {
	network := listen(t, nil)
	_, port, err := net.SplitHostPort(network.Address())
	require.NoError(t, err)
	network.lookup = func(ctx context.Context, _ string) ([]string, error) {
		const resolverTimeout = 5 * time.Second // The usual wait for one dead name server.
		deadline, _ := ctx.Deadline()
		require.Greater(t, time.Until(deadline), 2*resolverTimeout)
		return []string{"127.0.0.1"}, nil
	}
	conn, err := network.Dial(t.Context(), net.JoinHostPort("peer.invalid", port), calls)
	require.NoError(t, err)
	require.NoError(t, conn.Close())
}

func TestIdleStrangersMakeRoomForAPeer(t *testing.T) {
	network := listen(t, nil)
	var idle []net.Conn
	for range maxHandshakes {
		conn, err := net.Dial("tcp", network.Address())
		require.NoError(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		idle = append(idle, conn)
	}
	require.NoError(t, idle[0].SetReadDeadline(time.Now().Add(handshakeTimeout-time.Second)))
	_, err := reach(t, network, network, calls)
	require.NoError(t, err)
	_, err = idle[0].Read(make([]byte, 1))
	require.ErrorIs(t, err, io.EOF)
}
