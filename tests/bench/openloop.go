//go:build linux

package main

import (
	"errors"
	"fmt"
	"net"
	"runtime/debug"
	"time"

	"golang.org/x/sys/unix"

	"github.com/limitkv/limitkv/tests/testbed"
)

// pacer sends calls at fixed intervals, to each connection in turn, without waiting for
// replies. It spins on its own core and polls the sockets itself, because Go's timers and network
// poller are coarser than what it measures.
type pacer struct {
	lines []*line
	polls []unix.PollFd
	// aside is for a command that is not measured.
	aside net.Conn
}

// line is one connection of a pacer.
type line struct {
	net.Conn
	stream *stream
	out    []byte
	in     inbox
	tally  tally
}

func newPacer(to endpoint, t *traffic, connections int) (*pacer, error) {
	aside, err := to.dial()
	if err != nil {
		return nil, err
	}
	p := &pacer{aside: aside}
	for range connections {
		if err := p.addLine(to, t.stream()); err != nil {
			p.close()
			return nil, err
		}
	}
	return p, nil
}

func (p *pacer) addLine(to endpoint, s *stream) error {
	conn, err := to.dial()
	if err != nil {
		return err
	}
	p.lines = append(p.lines, &line{Conn: conn, stream: s, in: newInbox()})
	socket, err := conn.(*net.TCPConn).SyscallConn()
	if err != nil {
		return err
	}
	return socket.Control(func(fd uintptr) { p.polls = append(p.polls, unix.PollFd{Fd: int32(fd), Events: unix.POLLIN}) })
}

func (p *pacer) close() {
	p.aside.Close()
	for _, l := range p.lines {
		l.Close()
	}
}

// checkAside reads the start of the aside's reply.
func (p *pacer) checkAside() error {
	reply := make([]byte, 256)
	n, err := p.aside.Read(reply)
	if err == nil && reply[0] == '-' {
		err = fmt.Errorf("the server replied %q", reply[:n])
	}
	return err
}

// run returns each call's latency in seconds, counted from when it was due to be sent.
// It first sends the aside command. A pacer runs once.
func (p *pacer) run(perSecond float64, length time.Duration, aside string) ([]float64, error) {
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	calls := max(1, int(perSecond*length.Seconds()))
	latencies := make([]float64, 0, calls)
	due := func(call int) float64 { return float64(call) / perSecond }
	// This bounds a hang: closed sockets poll as ready, and then fail.
	defer time.AfterFunc(length+testbed.Patience, p.close).Stop()
	if _, err := p.aside.Write([]byte(aside + "\r\n")); err != nil {
		return nil, err
	}
	began := time.Now()
	for sent := 0; len(latencies) < calls; {
		if sent < calls && due(sent) <= time.Since(began).Seconds() {
			l := p.lines[sent%len(p.lines)]
			l.out = l.stream.appendCall(l.out[:0])
			if _, err := l.Write(l.out); err != nil {
				return nil, err
			}
			sent++
		}
		if _, err := unix.Poll(p.polls, 0); errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil {
			return nil, err
		}
		for i, l := range p.lines {
			if p.polls[i].Revents == 0 {
				continue
			}
			answered := l.tally.calls
			if err := l.receive(); err != nil {
				return nil, err
			}
			for now := time.Since(began).Seconds(); answered < l.tally.calls; answered++ {
				latencies = append(latencies, now-due(answered*len(p.lines)+i))
			}
		}
	}
	var total tally
	for _, l := range p.lines {
		total.add(l.tally)
	}
	return latencies, errors.Join(total.verify(), p.checkAside())
}

func (l *line) receive() error {
	n, err := l.Read(l.in.room())
	if err != nil {
		return err
	}
	return l.in.take(n, l.stream, &l.tally)
}
