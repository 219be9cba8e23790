package admission

import (
	"io"
	"math"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func newPool(t *testing.T, clients int, descriptors uint64) *Pool {
	p, err := NewPool(Limits{Clients: clients, Memory: 8000, Descriptors: descriptors})
	require.NoError(t, err)
	return p
}

func TestDescriptorsBoundClients(t *testing.T) {
	for descriptors, want := range map[uint64]int64{256: 128, 1024: 704, 65536: 10_000, math.MaxUint64: 10_000} {
		require.Equal(t, want, newPool(t, 10_000, descriptors).MaxClients())
	}
	_, err := NewPool(Limits{Clients: 1, Descriptors: 64})
	require.ErrorContains(t, err, "ulimit")
}

func TestTheNewestConnectionsMakeRoomForKeys(t *testing.T) {
	p := newPool(t, 100, 1024)
	p.SetRoom(1000)
	var tickets []*Ticket
	var evicted []int
	for i := range 10 {
		tickets = append(tickets, p.Admit(100, func() { evicted = append(evicted, i) }))
	}
	require.Nil(t, p.Admit(100, nil))
	p.SetRoom(950)
	require.Empty(t, evicted)
	p.SetRoom(800)
	require.Equal(t, []int{9, 8, 7}, evicted)
	require.Equal(t, []int64{10, 10, 1, 3, 1000}, []int64{p.Clients(), p.Received(), p.Rejected(), p.Evicted(), p.Bytes()})
	for _, ticket := range tickets {
		ticket.Release()
	}
	require.Zero(t, p.Clients())
	require.Zero(t, p.Bytes())
}

func TestLesserNeedsLeaveRoomForGreaterOnes(t *testing.T) {
	b, taken := &newPool(t, 1, 1024).Buffers, 0
	for _, need := range []Need{Convenient, Efficient, Required, Everyday} {
		require.True(t, b.Has(need))
		for b.Take(10, need) {
			taken += 10
		}
		require.EqualValues(t, 10*need, taken)
		require.False(t, b.Has(need))
	}
	require.True(t, b.Take(-10, Convenient), "giving back always works")
}

// echo serves a listener until the test ends, and returns a function that connects to it.
func echo(t *testing.T, wrap func(net.Listener) net.Listener) (dial func() net.Conn) {
	inner, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = inner.Close() })
	go func() {
		for listener := wrap(inner); ; {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				_, _ = io.Copy(conn, conn)
			}()
		}
	}()
	return func() net.Conn {
		conn, err := net.Dial("tcp", inner.Addr().String())
		require.NoError(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		require.NoError(t, conn.SetDeadline(time.Now().Add(time.Minute)))
		return conn
	}
}

func answers(conn net.Conn) bool {
	_, _ = conn.Write([]byte("x")) // If it fails, so does the read.
	_, err := conn.Read(make([]byte, 1))
	return err == nil
}

func TestListenersShareThePoolAndProbesStayOutOfIt(t *testing.T) {
	p := newPool(t, 2, 256)
	forClients := func(l net.Listener) net.Listener { return p.Listen(l, 100) }
	dialOne, dialOther, dialProbes := echo(t, forClients), echo(t, forClients), echo(t, p.ListenForProbes)
	older := dialOne()
	require.True(t, answers(older))
	newer := dialOther()
	require.True(t, answers(newer))
	require.False(t, answers(dialOne()))

	var probes []net.Conn
	for range p.maxProbes + 1 {
		probes = append(probes, dialProbes())
		require.True(t, answers(probes[len(probes)-1]))
	}
	require.False(t, answers(probes[0]))
	require.True(t, answers(probes[1]))

	p.SetRoom(150)
	require.False(t, answers(newer))
	require.True(t, answers(older))
	require.Eventually(t, func() bool { return p.Clients() == 1 }, time.Minute, time.Millisecond)
}

func TestPool_ReportsPeakAndRetainedBytes(t *testing.T) {
	p := newPool(t, 100, 1024)
	first := p.Admit(100, nil)
	second := p.Admit(100, nil)
	require.True(t, p.Buffers.Take(50, Required))
	require.False(t, p.Buffers.Take(5000, Required))
	require.Zero(t, p.RetainedBytes())
	p.Buffers.Add(-50)
	second.Release()
	require.EqualValues(t, 250, p.TakePeak())
	require.EqualValues(t, 100, p.TakePeak())
	retainedByOne := p.RetainedBytes()
	require.Positive(t, retainedByOne)
	first.Release()
	require.Equal(t, 2*retainedByOne, p.RetainedBytes())
}
