// Package clock keeps the server's two times apart.
//
// Steady time is what limits are decided by. It follows elapsed time and never steps, so a
// step in the wall clock neither refills a bucket nor prolongs a lock. Wall time is steady
// time plus the wall offset, and says only where calendar windows end. The offset is stored
// with the data; this package says when it should change (steer.go).
package clock

import (
	"sync/atomic"

	"github.com/limitkv/limitkv/internal/micros"
)

// slewDivisor caps the slewing of steady time at 0.05% of elapsed time, the same as ntpd's.
const slewDivisor = 2000

// Source reads the machine's two clocks.
type Source interface {
	Wall() micros.Micros
	// Elapsed counts from any fixed moment, and includes time spent suspended.
	Elapsed() micros.Micros
}

// Clock is steady time. It is safe for concurrent use, and never blocks.
type Clock struct {
	source Source
	anchor atomic.Pointer[anchor]
	// pending is the gap that Steer is waiting to see again, or nil.
	pending atomic.Pointer[observedGap]
	// bootAnchor is the argument of SetBootAnchor, or nil.
	bootAnchor atomic.Pointer[BootAnchor]
	// initialized is set once Resume or Follow has replaced the initial reading of the wall clock.
	initialized atomic.Bool
}

// anchor is the clock's reading at one moment, and the gap that it is to slew across from there.
type anchor struct{ elapsed, time, slew micros.Micros }

func (a *anchor) at(elapsed micros.Micros) micros.Micros {
	passed := elapsed - a.elapsed
	return a.time + passed + max(-passed/slewDivisor, min(a.slew, passed/slewDivisor))
}

// New returns a clock that starts at the wall clock's time.
func New(source Source) *Clock {
	c := &Clock{source: source}
	c.anchor.Store(&anchor{elapsed: source.Elapsed(), time: source.Wall()})
	return c
}

// Now returns steady time.
func (c *Clock) Now() micros.Micros { return c.anchor.Load().at(c.source.Elapsed()) }

// Wall reads this machine's wall clock, which may be wrong.
func (c *Clock) Wall() micros.Micros { return c.source.Wall() }

// Elapsed marks a moment, for Follow.
func (c *Clock) Elapsed() micros.Micros { return c.source.Elapsed() }

// Follow steps the clock, if it must, to agree with another that read t at some moment
// after this one's Elapsed returned asked.
func (c *Clock) Follow(t, asked micros.Micros) {
	c.update(func(a *anchor) {
		a.time, a.slew = max(t, min(a.time, t+a.elapsed-asked)), 0
	})
	c.initialized.Store(true)
}

// AtLeast steps the clock forward to t if it is behind.
func (c *Clock) AtLeast(t micros.Micros) {
	c.update(func(a *anchor) { a.time = max(a.time, t) })
}

// update moves the anchor to the present, and lets change adjust it.
func (c *Clock) update(change func(*anchor)) {
	for {
		old := c.anchor.Load()
		elapsed := c.source.Elapsed()
		next := &anchor{elapsed: elapsed, time: old.at(elapsed)}
		change(next)
		if c.anchor.CompareAndSwap(old, next) {
			return
		}
	}
}
