package resp

import (
	"io"
	"net"
	"syscall"
)

// errDrained is the error of a read that would have to wait. It is a temporary net.Error,
// so TLS passes it on and keeps its state.
const errDrained = syscall.EAGAIN

// intake is a TCP connection that asks the kernel, with each read, whether input is left. An
// ordinary connection learns that from one more read, which without pipelining is a third of its
// system calls.
type intake struct {
	*net.TCPConn
	raw syscall.RawConn
	// polling is set while a poll is calling ready, and only then is fd valid.
	polling bool
	fd      uintptr
	// drained is set if the kernel said that the last read left nothing behind. Linux counts
	// a clean end of the stream as something, but not a reset.
	drained bool
	// skipReads makes reads find nothing, without asking the kernel, until ready is next called.
	skipReads bool
}

// poller returns a function that calls ready at once and whenever more may have arrived,
// until ready is done or the read deadline passes. Within ready, Read never waits, and ready
// may only return false after errDrained. Close waits for ready to return.
//
// Go's network poller clears its note of new input whenever a RawConn.Read begins. Skipping the
// read that finds nothing relies on that note, so all reads are made within one RawConn.Read.
func (in *intake) poller(ready func() (done bool)) (poll func() error) {
	attempt := func(fd uintptr) (done bool) {
		in.polling, in.fd, in.drained, in.skipReads = true, fd, false, false
		done = ready()
		in.polling = false
		return done
	}
	return func() error { return in.raw.Read(attempt) }
}

func (in *intake) Read(p []byte) (n int, err error) {
	switch {
	case !in.polling:
		return in.TCPConn.Read(p)
	case in.skipReads:
		return 0, errDrained
	}
	n, in.drained, err = receive(in.fd, p)
	if n == 0 && err == nil {
		err = io.EOF
	}
	return n, err
}
