package clock

import "github.com/limitkv/limitkv/internal/micros"

const (
	// Tolerance is the largest gap to the wall clock that is slewed away, which takes 200 s.
	// A larger gap changes the wall offset. It is well above the error of reading a peer's clock.
	Tolerance = 100 * micros.Millisecond
	// settleTime is how long a gap must stay the same before the wall clock is believed.
	settleTime = 10 * micros.Second
	// maxBootClockLead is how much more downtime the boot clock may report than the wall clock. Clones of one
	// virtual machine snapshot share a boot ID but not their uptime, so an anchor may be from another machine.
	maxBootClockLead = micros.Day
)

// observedGap is how far the wall clock was ahead of the server's wall time, and since when.
type observedGap struct{ gap, since micros.Micros }

// Resume sets steady time when a server, or a whole cluster, starts. stored and offset are
// the steady time and wall offset of its data, and wall is the wall clock's reading. The downtime
// counts: it comes from the boot clock if SetBootAnchor had an anchor of this boot, and otherwise
// from wall. The next Steer corrects any remaining gap at once, since no call has been decided yet.
func (c *Clock) Resume(stored, offset, wall micros.Micros) {
	now, _ := c.selectResumeTime(stored, offset, wall)
	c.update(func(a *anchor) { a.time = now })
	c.pending.Store(&observedGap{wall - offset - now, c.Elapsed() - settleTime})
	c.initialized.Store(true)
}

// GetUnverifiedDowntime returns the downtime that Resume would take from the wall clock, with the same
// arguments. It is 0 if Resume would use the boot clock.
func (c *Clock) GetUnverifiedDowntime(stored, offset, wall micros.Micros) micros.Micros {
	now, fromBootClock := c.selectResumeTime(stored, offset, wall)
	if fromBootClock {
		return 0
	}
	return now - stored
}

// selectResumeTime returns the steady time after a restart, which is at least stored.
func (c *Clock) selectResumeTime(stored, offset, wall micros.Micros) (now micros.Micros, fromBootClock bool) {
	wallEstimate := max(stored, convertWallTime(stored, offset, wall))
	bootEstimate, sameBoot := c.extrapolateBootAnchor()
	if !sameBoot || bootEstimate-wallEstimate > maxBootClockLead {
		return wallEstimate, false
	}
	return max(stored, bootEstimate), true
}

// convertWallTime returns the steady time that the wall clock implies after a restart.
func convertWallTime(stored, offset, wall micros.Micros) micros.Micros {
	if offset < 0 && wall >= stored {
		// The wall clock had been set back, and may have been corrected since. Counting that as
		// downtime would refill every bucket, so use the earlier time.
		return wall
	}
	return wall - offset
}

// Steer is called about once a second, by a single node or a leader, with the wall clock to
// go by and the current wall offset. It slews steady time across a small gap between the two.
// Once a large gap has settled, it returns the offset that closes it, which the caller stores.
func (c *Clock) Steer(wall, offset micros.Micros) (corrected micros.Micros, due bool) {
	gap := wall - offset - c.Now()
	if abs(gap) <= Tolerance {
		c.pending.Store(nil)
		c.update(func(a *anchor) { a.slew = gap })
		return offset, false
	}
	pending := c.pending.Load()
	if pending == nil || abs(gap-pending.gap) > Tolerance {
		c.pending.Store(&observedGap{gap, c.Elapsed()})
		return offset, false
	}
	if c.Elapsed()-pending.since < settleTime {
		return offset, false
	}
	return offset + gap - gap%micros.Millisecond, true
}

func abs(d micros.Micros) micros.Micros { return max(d, -d) }
