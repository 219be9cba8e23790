package resp

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/limitkv/limitkv/internal/background"
)

// When go-redis's FailoverClient hears of a new leader, it closes its connections to the old
// one, busy ones too, and sends their calls again. A call that had run would be charged twice.
// So before leadership moves, the calls under way are answered and new ones are held. They stay
// held until the news has spread, and those whose clients have hung up by then never run.
const (
	// pipelineTime is how long a drain lets a connection go on with a pipeline that it has begun.
	pipelineTime = 250 * time.Millisecond
	// newsTime is how long clients get to hear of the new leader.
	newsTime = 300 * time.Millisecond
	// hangUpTime is how long they get to act on news that was itself held.
	hangUpTime = 50 * time.Millisecond
)

// hold is a gate that stays shut for as long as any drain needs it.
type hold struct {
	gate background.Gate
	// began is when the gate was last shut.
	began atomic.Pointer[time.Time]

	mu     sync.Mutex
	drains int
	open   func()
}

func (h *hold) begin() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.drains == 0 {
		h.began.Store(new(time.Now()))
		h.open = h.gate.Shut()
	}
	h.drains++
}

func (h *hold) end() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.drains--
	if h.drains == 0 {
		h.open()
	}
}

// Drain holds new commands back, and waits up to patience for those under way. Call resume
// when leadership has moved, or has failed to. It returns at once, and commands run again a
// moment later. Drains may overlap.
func (s *Server) Drain(patience time.Duration) (resume func()) {
	s.hold.begin()
	for began := time.Now(); s.anyBusy() && time.Since(began) < patience; {
		time.Sleep(time.Millisecond)
	}
	return func() { time.AfterFunc(newsTime, s.hold.end) }
}

// AwaitResume waits until the commands that were held have been run or dropped.
func (s *Server) AwaitResume() {
	s.hold.gate.Pass()
	time.Sleep(2 * hangUpTime)
}

func (s *Server) anyBusy() (busy bool) {
	s.each(func(c *Conn) { busy = busy || c.busy.Load() })
	return busy
}

// WhileIdle sends the replies so far and calls work, during which a drain does not wait for this
// connection. A command that may itself cause a drain must run this way.
func (c *Conn) WhileIdle(work func()) {
	c.send()
	c.busy.Store(false)
	defer c.busy.Store(true)
	work()
}

// passHold marks the connection as busy, after waiting out any drain. It reports whether the
// client is still there. The mark comes before the look at the gate, and Drain shuts the gate
// before it looks at the marks, so one of them always sees the other.
func (c *Conn) passHold() bool {
	h := &c.server.hold
	for {
		inPipeline := c.busy.Swap(true)
		if !h.gate.IsShut() || len(c.in) == 0 || inPipeline && time.Since(*h.began.Load()) < pipelineTime {
			return true
		}
		c.busy.Store(false)
		h.gate.Pass()
		// This may be a subscriber whose PING was held, and so has not been told the news.
		c.session.Flush(true)
		c.send()
		time.Sleep(hangUpTime)
		if c.clientHasLeft() {
			return false
		}
	}
}

// clientHasLeft looks for the end of the stream behind the input that has been read.
func (c *Conn) clientHasLeft() bool {
	c.spool.skipReads = false
	var err error
	for err == nil && len(c.in) < cap(c.in) {
		err = c.read()
	}
	if err == nil {
		return peerHasClosed(c.spool.fd)
	}
	return !errors.Is(err, errDrained)
}
