package limiter

// Shift is what to add to a state's times when it moves to a store with another clock.
type Shift struct {
	// Steady is for buckets, logs, locks, leases and IDs. The others are for the ends of windows.
	Steady, Fixed, Sliding Micros
}

// ShiftBetween returns the shift that leaves everything the time that it had left. But if the
// clocks that windows are aligned to agree within a second, windows keep their ends instead.
func ShiftBetween(from, to *Env) Shift {
	steady := to.Now - from.Now
	// Whole milliseconds let a fixed window be packed. Rounding up never shortens it.
	shift := Shift{Steady: steady, Fixed: steady + (Millisecond-steady%Millisecond)%Millisecond, Sliding: steady}
	if within(steady+to.WallOffset-from.WallOffset+Second, 2*Second) {
		shift.Fixed = from.WallOffset - to.WallOffset
	}
	if within(steady+Second, 2*Second) {
		shift.Sliding = 0
	}
	return shift
}

// add shifts a time, unless it is 0 and so stands for none.
func add(t *Micros, by Micros) {
	if *t != 0 {
		*t = min(max(*t+by, 1), MaxTime)
	}
}

// Shift moves all times of a state that shares nothing with another, as one from ReadRecord.
func (s *State) Shift(r *Rule, by Shift) {
	window := by.Fixed
	if r.Algorithm == Sliding {
		window = by.Sliding
	}
	add(&s.window.ends, window)
	for _, t := range []*Micros{&s.bucket.at, &s.lockedUntil, &s.ids.until, &s.ids.forgottenUntil, &s.ids.olderUntil, &s.lows.changedAt} {
		add(t, by.Steady)
	}
	for i := range s.lows.count {
		add(&s.lows.marks[i].since, by.Steady)
	}
	if s.downgrade != nil {
		add(&s.downgrade.since, by.Steady)
	}
	if charge := s.receipt; charge != nil {
		add(&charge.expires, by.Steady)
		if !r.Algorithm.IsBucket() && r.Algorithm != Log {
			add(&charge.place, window)
		} else if charge.timed || r.Algorithm == Log {
			add(&charge.place, by.Steady)
		}
	}

	log, leases := s.log, s.pool
	s.log, s.pool = chargeLog{}, nil
	for c := range log.chunks() {
		for expires, entry := range c.all() {
			add(&expires, by.Steady)
			s.log.addEntry(expires, entry)
		}
	}
	for lease := range leases.leases(0) {
		ends := lease.to
		add(&ends, by.Steady)
		s.pool = s.pool.with([]byte(lease.id), lease.amount.cost, ends, 0)
	}
}
