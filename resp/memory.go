package resp

import (
	"math/bits"

	"github.com/limitkv/limitkv/internal/admission"
)

// A connection is admitted with enough memory to sit idle and to read a few commands at a time.
// Anything more is borrowed from the pool's budget, and a connection that gets none is slower
// but still served:
//
//   - Running commands grows a goroutine's stack, which then stays large. A connection that has
//     borrowed turnBytes runs them itself. Any other has each turn run by a worker, a goroutine that
//     ends with the turn, and waits if too many workers are running.
//   - A larger input buffer makes larger batches. Without one, the rest of a pipeline waits in the
//     kernel, and TCP slows the client down.
//   - Replies that the client has not taken are queued. Once the budget is used up, the connection
//     stops reading until they have gone. If even the overdraft is, a long queue ends the connection.
const (
	// idleBytes is a waiting goroutine's stack, the smallest buffers, and the socket's and the
	// session's state. TLS adds its own buffers and a deeper stack.
	idleBytes    = 7 << 10
	idleTLSBytes = 40 << 10
	// turnBytes is the stack that running commands takes, and a small batch.
	turnBytes = 32 << 10
	// bytesPerInputByte covers the input buffer, and the ops, results and replies made from it.
	bytesPerInputByte = 10

	// The input buffer starts at the minimum, and doubles whenever a read fills it. Only a
	// single large command takes it past the maximum.
	minBufferBytes = 512
	maxBufferBytes = minBufferBytes << (SizeClasses - 1)
	// smallBytes holds any single check, and the replies to a minimal buffer of them. A
	// connection is never refused this much.
	smallBytes = 4 << 10
)

func (s *Server) idleBytes() int {
	if s.TLS != nil {
		return idleTLSBytes
	}
	return idleBytes
}

// maxWorkers lets workers take a quarter of the budget.
func maxWorkers(budget *admission.Budget) int64 { return max(1, budget.Size()/4/turnBytes) }

// SizeClasses is the number of sizes that the input buffer doubles through.
const SizeClasses = 8

// SizeClass says how long a pipeline the connection has the memory for. Class 0 is a few
// commands, and each class is twice the one before.
func (c *Conn) SizeClass() int {
	if !c.runsOwnTurns {
		return 0
	}
	return bits.Len(uint(min(cap(c.in), maxBufferBytes)/minBufferBytes)) - 1
}

// Reserve borrows bytes for the session, if the budget has them. A negative number gives them back.
func (c *Conn) Reserve(bytes int) bool {
	ok := c.server.Pool.Buffers.Take(bytes, needFor(c.sessionBytes+bytes))
	if ok {
		c.sessionBytes += bytes
	}
	return ok
}

func needFor(bytes int) admission.Need {
	if bytes <= maxBufferBytes {
		return admission.Everyday
	}
	return admission.Required
}

// footprint is what a connection must have borrowed to have an input buffer of this size.
func footprint(size int, runsOwnTurns bool) int {
	extra := size - minBufferBytes
	if !runsOwnTurns {
		return extra
	}
	return turnBytes + extra + (bytesPerInputByte-1)*min(extra, maxBufferBytes)
}

// borrow changes the input buffer's size and who runs the turns, if the budget allows.
func (c *Conn) borrow(size int, runsOwnTurns bool, need admission.Need) bool {
	if !c.server.Pool.Buffers.Take(footprint(size, runsOwnTurns)-c.borrowed, need) {
		return false
	}
	c.resize(size, runsOwnTurns)
	return true
}

// insist is borrow for a change that takes little memory, or frees some.
func (c *Conn) insist(size int, runsOwnTurns bool) {
	c.server.Pool.Buffers.Add(footprint(size, runsOwnTurns) - c.borrowed)
	c.resize(size, runsOwnTurns)
}

func (c *Conn) resize(size int, runsOwnTurns bool) {
	c.borrowed, c.runsOwnTurns = footprint(size, runsOwnTurns), runsOwnTurns
	if size != cap(c.in) {
		c.in = append(make([]byte, 0, size), c.in...)
		c.parser.args, c.repeats = nil, Repeats{} // They point into the old buffer.
	}
}

// fitInput sizes the input buffer after a turn. filled says that the turn's read had filled it.
func (c *Conn) fitInput(filled bool) {
	doubled := 2 * cap(c.in)
	switch {
	case len(c.in) == cap(c.in):
		c.growForCommand(doubled)
	case filled && c.runsOwnTurns && doubled <= maxBufferBytes:
		c.borrow(doubled, true, admission.Efficient)
	case !c.runsOwnTurns && len(c.in) == 0:
		c.insist(minBufferBytes, false)
	}
}

// growForCommand makes room for a command that is larger than the buffer, or fails the connection.
func (c *Conn) growForCommand(size int) {
	if c.runsOwnTurns {
		if ok := c.borrow(size, true, admission.Efficient); ok {
			return
		}
	}
	if size <= smallBytes {
		c.insist(size, false)
	} else if ok := c.borrow(size, false, needFor(size)); !ok {
		c.fail(errNoRoom)
	}
}

// shrink gives back all that the unfinished input does not need.
func (c *Conn) shrink() {
	c.insist(min(cap(c.in), max(minBufferBytes, 2*len(c.in))), false)
	c.Out.buf = nil
}

// trimOutput drops a reply buffer that is larger than the connection's memory covers.
func (c *Conn) trimOutput() {
	covered := minBufferBytes
	if c.runsOwnTurns {
		covered = smallBytes + 4*min(cap(c.in), maxBufferBytes)
	}
	if cap(c.Out.buf) > covered {
		c.Out.buf = nil
	}
}

// runTurn runs the commands in the input, on this goroutine if it may and otherwise on a worker.
func (c *Conn) runTurn(more bool) {
	if !c.runsOwnTurns && len(c.in) > 0 {
		c.borrow(cap(c.in), true, admission.Convenient)
	}
	if c.runsOwnTurns || len(c.in) == 0 {
		c.runCommands(more)
	} else {
		c.runOnWorker(more)
	}
}

func (c *Conn) runOnWorker(more bool) {
	c.server.workers <- struct{}{}
	c.server.Pool.Buffers.Add(turnBytes)
	c.onWorker = true
	done := make(chan struct{})
	go func() {
		defer close(done)
		c.runCommands(more)
	}()
	<-done
	c.onWorker = false
	c.server.Pool.Buffers.Add(-turnBytes)
	<-c.server.workers
}

// awaitClient applies back-pressure after a write that the socket did not take whole.
// overdrawn says that the budget had nothing left before that write.
func (c *Conn) awaitClient(overdrawn bool) {
	// A worker sends only in the middle of a large reply, and its stack lasts as long as the wait.
	if overdrawn && (c.onWorker || c.spool.backlog() > smallBytes/2+c.borrowed) {
		c.spool.abort()
		c.quit = true
	}
	c.trimOutput()
	if c.onWorker {
		// A client that does not read must not keep a worker from the others.
		<-c.server.workers
		defer func() { c.server.workers <- struct{}{} }()
	}
	c.spool.waitForRoom()
}
