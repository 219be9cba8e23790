package resp

import (
	"context"
	"errors"
	"io"
	"net"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/internal/admission"
)

// patience bounds a hang, and measures nothing.
const patience = time.Minute

// rig is a server whose commands all reply OK, and where STALL first waits to be resumed.
// DRAIN first drains the server, and LARGE first replies with 32 MiB.
type rig struct {
	Server
	t        *testing.T
	addr     *net.TCPAddr
	stop     context.CancelFunc
	commands atomic.Int32
	stalled  chan *Conn
	resume   func()
	resumed  chan struct{}
}

type rigSession struct {
	rig  *rig
	conn *Conn
}

func (s rigSession) Command(args [][]byte) {
	if s.rig.commands.Add(1); string(args[0]) == "STALL" {
		s.rig.stalled <- s.conn
		<-s.rig.resumed
		return
	}
	switch string(args[0]) {
	case "DRAIN":
		s.conn.WhileIdle(func() { s.rig.Drain(2 * patience)() })
	case "LARGE":
		for range 1 << 10 {
			s.conn.Out.Bulk(make([]byte, 32<<10))
			s.conn.SendIfLarge()
		}
	}
	s.conn.Out.OK()
}

func (rigSession) Repeat(*Repeats) {}
func (rigSession) Flush(bool)      {}
func (rigSession) Trusted() bool   { return true }
func (rigSession) Close()          {}

func startRig(t *testing.T) *rig { return startRigWith(t, 1<<30) }

func startRigWith(t *testing.T, memory uint64) *rig {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	r := &rig{t: t, addr: listener.Addr().(*net.TCPAddr), stalled: make(chan *Conn), resumed: make(chan struct{})}
	r.Pool, err = admission.NewPool(admission.Limits{Clients: 100, Memory: memory, Descriptors: 1024})
	require.NoError(t, err)
	r.resume = sync.OnceFunc(func() { close(r.resumed) })
	r.NewSession = func(c *Conn) Session { return rigSession{r, c} }
	ctx, stop := context.WithCancel(t.Context())
	var serving sync.WaitGroup
	serving.Go(func() { r.Serve(ctx, listener, time.Millisecond) })
	t.Cleanup(func() { r.resume(); serving.Wait() })
	r.stop = stop
	return r
}

// dial returns a connection that has been served once, and that Close will reset.
func (r *rig) dial() *net.TCPConn {
	conn, err := net.DialTCP("tcp", nil, r.addr)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { _ = conn.Close() })
	require.NoError(r.t, errors.Join(conn.SetLinger(0), conn.SetDeadline(time.Now().Add(patience))))
	r.exchange(conn, "PING\r\n")
	return conn
}

// exchange sends inline commands, and expects OK for each.
func (r *rig) exchange(conn net.Conn, commands string) {
	r.send(conn, commands)
	want := strings.Repeat("+OK\r\n", strings.Count(commands, "\n"))
	got := make([]byte, len(want))
	_, err := io.ReadFull(conn, got)
	require.NoError(r.t, err)
	require.Equal(r.t, want, string(got))
}

func (r *rig) send(conn net.Conn, text string) {
	_, err := io.WriteString(conn, text)
	require.NoError(r.t, err)
}

func (r *rig) eventually(condition func() bool) {
	r.t.Helper()
	require.Eventually(r.t, condition, patience, time.Millisecond)
}

func TestAClientThatHasFinishedSendingIsAnsweredAndLetGo(t *testing.T) {
	t.Parallel()
	r := startRig(t)
	conn := r.dial()
	r.send(conn, "STALL\r\n")
	<-r.stalled
	r.send(conn, "PING\r\n")
	require.NoError(t, conn.CloseWrite())
	r.resume()
	got, err := io.ReadAll(conn)
	require.NoError(t, err)
	require.Equal(t, "+OK\r\n", string(got))
}

func TestAResetRightBehindHalfACommandIsNoticed(t *testing.T) {
	if testing.Short() {
		t.Skip("the server takes five seconds to look")
	}
	t.Parallel()
	r := startRig(t)
	conn := r.dial()
	r.send(conn, "STALL\r\n")
	<-r.stalled
	r.send(conn, "*1\r\n$4\r\nPI")
	require.NoError(t, conn.Close())
	r.resume()
	r.eventually(func() bool { return r.Pool.Clients() == 0 })
}

func TestHeldCommandsAreDroppedIfTheirClientResets(t *testing.T) {
	t.Parallel()
	r := startRig(t)
	conn := r.dial()
	release := r.Drain(patience)
	r.send(conn, "FIRST\r\n")
	time.Sleep(lingerFor) // It is the harder case if the server has read this alone.
	r.send(conn, "SECOND\r\n")
	require.NoError(t, conn.Close())
	release()
	r.eventually(func() bool { return r.Pool.Clients() == 0 })
	require.EqualValues(t, 1, r.commands.Load(), "only the PING")
}

func TestOneStuckConnectionDoesNotKeepOthersOpenAtShutdown(t *testing.T) {
	t.Parallel()
	r := startRig(t)
	var stuck []*Conn
	for range 3 {
		r.send(r.dial(), "STALL\r\n")
		stuck = append(stuck, <-r.stalled)
	}
	r.stop()
	for _, c := range stuck {
		r.eventually(func() bool { return errors.Is(c.spool.SetWriteDeadline(time.Time{}), net.ErrClosed) })
	}
}

func TestAHeldPipelineIsDroppedIfItsClientCloses(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux shows the end of a stream behind unread input")
	}
	t.Parallel()
	r := startRig(t)
	conn := r.dial()
	resume := r.Drain(patience)
	r.send(conn, strings.Repeat("PING\r\n", minBufferBytes))
	require.NoError(t, conn.CloseWrite())
	resume()
	r.eventually(func() bool { return r.Pool.Clients() == 0 })
	require.EqualValues(t, 1, r.commands.Load())
}

func TestACommandCanDrainItsOwnServerWhichThenGoesOn(t *testing.T) {
	t.Parallel()
	r := startRig(t)
	conn, other := r.dial(), r.dial()
	r.exchange(conn, "DRAIN\r\nDRAIN\r\n")
	r.exchange(other, "PING\r\n")
	require.False(t, r.hold.gate.IsShut(), "the PING did not wait")
}

func TestConnectionsAreServedWithNothingToBorrow(t *testing.T) {
	t.Parallel()
	r := startRigWith(t, 0)
	conn := r.dial()
	r.exchange(conn, strings.Repeat("PING\r\n", 1000)+"ECHO "+strings.Repeat("k", 2000)+"\r\n")
	require.NoError(t, conn.Close())
	r.eventually(func() bool { return r.Pool.Bytes() == 0 })
}

func TestUnreadRepliesAreBoundedAndHoldNobodyUp(t *testing.T) {
	t.Parallel()
	const clients = 20
	r := startRigWith(t, 1<<20) // This allows one worker.
	var conns []*net.TCPConn
	for range clients {
		conns = append(conns, r.dial())
	}
	for _, conn := range conns[1:] {
		r.send(conn, "LARGE\r\n")
	}
	r.eventually(func() bool { return r.Pool.Clients() < clients/2 })
	r.exchange(conns[0], "PING\r\n")
	for _, conn := range conns {
		require.NoError(t, conn.Close())
	}
	r.eventually(func() bool { return r.Pool.Bytes() == 0 })
}
