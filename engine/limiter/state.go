package limiter

// State is everything that is known of one limiter, or of one remembered ID. Copying a State is
// cheap and safe, because all that it points to is immutable. The zero State is an absent
// limiter, and time turns every state back into it, so when a store drops an expired state never
// changes a result.
//
// Each algorithm answers the same five questions, which the methods here hand on: Advance, used,
// until, charge and refund. The last four expect a state that has been advanced to now.
type State struct {
	counters
	lows      lowWater   // Token, while it remembers IDs
	downgrade *downgrade // Token and Leaky, after their limit was lowered
	log       chargeLog  // Log
	pool      *pool      // Leases
	// receipt is all that the state of a remembered ID holds.
	receipt *receipt
}

// counters is the part of a State that most limiters need. It has no pointers.
type counters struct {
	// limit and capacity are those of the last call. Compact needs limit to come first. An ID
	// has no limits, and keeps in limit how much of the cost that it asked for was not charged.
	limit, capacity uint64

	window window // Fixed and Sliding
	bucket bucket // Token and Leaky

	lockedUntil Micros
	ids         idSummary
}

// Limits returns the limit and the capacity of the last call.
func (s *State) Limits() (limit, capacity uint64) { return s.limit, s.capacity }

// Advance lets time pass until now. Advancing in several steps gives the same state as in one.
func (s *State) Advance(r *Rule, now Micros) {
	switch r.Algorithm {
	case Fixed, Sliding:
		s.window.advance(r, now)
	case Token, Leaky:
		if s.downgrade == nil {
			s.bucket.advance(s.limit, now)
		} else {
			s.advanceDowngraded(now)
		}
		s.lows.lowerTo(s.bucket.debt)
	case Log:
		s.log.advance(now)
	case Leases:
		s.pool = s.pool.advance(now)
	}
	if s.lockedUntil <= now {
		s.lockedUntil = 0
	}
	if s.ids.any() {
		s.ids.advance(now)
		if s.ids.until == 0 {
			s.lows = lowWater{}
		}
	}
	if s.receipt != nil && s.receipt.expires <= now {
		s.receipt = nil
	}
}

// used returns the whole units in use, and the entries that hold them.
func (s *State) used(r *Rule, now Micros) amount {
	switch r.Algorithm {
	case Fixed, Sliding:
		return amount{cost: s.window.used(r, now)}
	case Token, Leaky:
		return amount{cost: s.bucket.used(r)}
	case Log:
		return s.log.used(now)
	default:
		return s.pool.used(now)
	}
}

// until returns how long it takes for no more than room to be in use.
func (s *State) until(r *Rule, room amount, now Micros) Micros {
	switch r.Algorithm {
	case Fixed, Sliding:
		return s.window.until(r, room.cost, now)
	case Token, Leaky:
		return s.bucket.until(r, s.limit, room.cost, s.downgrade)
	case Log:
		return s.log.until(room, now)
	default:
		return s.pool.until(room, now)
	}
}

// charge adds cost, whether or not it fits, and returns where the charge went.
func (s *State) charge(r *Rule, cost uint64, env *Env) (place Micros) {
	switch {
	case cost == 0:
		return 0
	case r.Algorithm == Log:
		s.log.add(env.Now+r.Window, cost)
		return env.Now + r.Window
	case r.Algorithm.IsBucket():
		if s.bucket.debt.isZero() && s.ids.until != 0 {
			s.ids.refills++
		}
		s.bucket.charge(r, cost, env.Now)
		return Micros(s.ids.refills)
	default:
		s.window.charge(r, cost, env)
		return s.window.ends
	}
}

// refund takes back part of a remembered charge, as far as that still counts.
func (s *State) refund(r *Rule, cost uint64, charge *receipt, now Micros) {
	switch r.Algorithm {
	case Fixed, Sliding:
		s.window.refund(r, cost, charge.place)
	case Token:
		s.refundTokens(r, cost, charge, now)
	case Log:
		s.log.refund(charge.place, cost)
	case Leaky, Leases:
		// A turn that was handed out is not taken back, and leases have no receipts.
	}
}

// ResetAfter returns how long it takes for the whole capacity to be available.
func (s *State) ResetAfter(r *Rule, now Micros) Micros {
	return max(s.until(r, amount{}, now), s.lockedUntil-now)
}

// Simple reports whether a window or a bucket is all there is to the state.
func (s *State) Simple() bool {
	return s.lockedUntil == 0 && !s.ids.any() && s.log.empty() && s.pool == nil && s.receipt == nil && s.downgrade == nil
}

// Live reports whether users can tell the limiter from an absent one.
func (s *State) Live() bool {
	return s.inUse() || s.lockedUntil|s.ids.until != 0
}

func (s *State) inUse() bool {
	return s.window.current|s.window.previous != 0 || !s.bucket.debt.isZero() || !s.log.empty() || s.pool != nil
}

// Idle reports whether the state can be dropped.
func (s *State) Idle() bool { return !s.Live() && s.ids.forgottenUntil == 0 && s.receipt == nil }

// AdvanceShrinks is Advance, and reports whether Prune and Compact would now free memory.
func (s *State) AdvanceShrinks(r *Rule, now Micros) bool {
	sealed, pool := s.log.sealed, s.pool
	s.Advance(r, now)
	return s.log.sealed != sealed || s.pool != pool || s.pool.mostlyEnded(now)
}

// Prune drops the leases that have ended, if they are most of a pool. It changes no answer.
func (s *State) Prune(now Micros) { s.pool = s.pool.pruned(now) }

// HasTrees reports whether TreeBytes is more than 0.
func (s *State) HasTrees() bool { return s.log.sealed != nil || s.pool != nil }

// TreeBytes estimates the memory of the state's leases or sealed log entries, which is all that
// can make a state large. It counts ended leases, and takes constant time.
func (s *State) TreeBytes() int { return s.log.sealedBytes() + s.pool.bytes() }

// MostlyExpired reports whether at least half of TreeBytes holds what has expired at now.
func (s *State) MostlyExpired(now Micros) bool {
	sealed := s.log.sealed
	return s.pool.mostlyEnded(now) || sealed != nil && 2*sealed.amountAfter(now).entries < sealed.sum().entries
}

// Merge adds the usage, the lock and the IDs of another fixed window to s, which keeps its own
// limits if it is live. Both stand at the same time. The other's receipts then need Adopt.
func (s *State) Merge(other *State) {
	if !other.Live() {
		return
	}
	if !s.Live() {
		s.limit, s.capacity = other.limit, other.capacity
	}
	if other.window.current != 0 {
		if s.window.current == 0 || s.window.ends < other.window.ends {
			s.window.ends = other.window.ends
		}
		s.window.current = min(s.window.current+other.window.current, maxUsage)
	}
	s.lockedUntil = max(s.lockedUntil, other.lockedUntil)
	s.ids.until = max(s.ids.until, other.ids.until)
}

// amount is some quota, and the number of log entries or leases that hold it.
type amount struct{ cost, entries uint64 }

func (a amount) plus(b amount) amount  { return amount{a.cost + b.cost, a.entries + b.entries} }
func (a amount) minus(b amount) amount { return amount{a.cost - b.cost, a.entries - b.entries} }
func (a amount) fits(room amount) bool { return a.cost <= room.cost && a.entries <= room.entries }
