package engine

import (
	"math/rand/v2"

	"github.com/limitkv/limitkv/engine/limiter"
)

const (
	// sweepSample is how many slots tell whether a shard is worth rebuilding, so that a
	// pass over an engine with nothing to expire costs the same at any size.
	sweepSample = 16
	// tidyAfter is how old a table must be before a little waste is reason to rebuild it.
	tidyAfter = 30 * limiter.Second
)

// Sweep gives back the memory of what has expired or been forgotten, a shard at a time, and calls
// rest after each. It returns in how many it found work. Under any pressure it takes whatever
// it finds, and at NoGrowth it also waives the grace period.
func (e *Engine) Sweep(pressure limiter.Pressure, rest func()) (swept int) {
	var w worker
	releases := e.releases.Load()
	// While slots keep leaving, every table has a few new strays, and each pass would rebuild them all.
	settled := e.releasesSeen.Swap(releases) == releases || pressure != limiter.Roomy
	seekStrays, straysLeft := settled && e.mayHaveStrays() && e.cut.Load() == nil, false
	for shard := range e.shards {
		w.begin(e, Mode{})
		trimmed := w.trimLarge(w.current(shard), e.horizon(e.Now(), pressure == limiter.NoGrowth))
		t := w.current(shard)
		rebuild := w.worthSweeping(t, e.Now(), pressure) || seekStrays && w.hasStrays(t)
		if rebuild {
			w.rebuild(shard, t, rebuildPlan{sweep: true, tight: pressure == limiter.NoGrowth})
			straysLeft = straysLeft || seekStrays && w.hasStrays(w.current(shard))
		}
		if trimmed || rebuild {
			swept++
		}
		w.end()
		rest()
	}
	if seekStrays && !straysLeft {
		e.releasesSwept.Store(releases)
	}
	e.expireSlotIndex()
	e.policies.Sweep(e.horizon(e.Now(), true))
	return swept
}

// Sweepable reports whether Sweep would find work once the engine's time is now.
func (e *Engine) Sweepable(now limiter.Micros, pressure limiter.Pressure) bool {
	var w worker
	w.begin(e, Mode{})
	defer w.end()
	var h limiter.Header
	var s limiter.State
	for shard := range e.shards {
		t := w.current(shard)
		for slot := range t.large.slots() {
			record := w.inspect(t, slot)
			record.decode(&h, &s)
			if s.MostlyExpired(e.horizon(now, pressure == limiter.NoGrowth)) {
				return true
			}
		}
		if w.worthSweeping(t, now, pressure) {
			return true
		}
	}
	return false
}

// trimLarge replaces each large state that is mostly expired by an equal one without the waste,
// and reports whether there was any. That can take long, so it freezes nothing, and other ops on the
// shard neither notice nor have to help.
func (w *worker) trimLarge(t *table, horizon limiter.Micros) (trimmed bool) {
	var h limiter.Header
	var s limiter.State
	for slot := range t.large.slots() {
		old := w.inspect(t, slot)
		old.decode(&h, &s)
		if !s.MostlyExpired(horizon) {
			continue
		}
		s.Advance(&h.Rule, horizon)
		s.Prune(horizon)
		// If the record is written or frozen meanwhile, the swap fails and the next sweep tries again.
		w.pause()
		if !old.ptr.frozen() {
			t.overflowOf(slot).swap(old.ptr, newPtr(&s, old.parity()))
		}
		trimmed = true
	}
	return trimmed
}

func (w *worker) worthSweeping(t *table, now limiter.Micros, pressure limiter.Pressure) bool {
	if t.records() == 0 {
		return false
	}
	horizon := max(t.base, w.e.horizon(now, pressure == limiter.NoGrowth))
	var h limiter.Header
	var s limiter.State
	var sampled, dead, shrinkable int
	slot := rand.IntN(len(t.slots))
	for range min(sweepSample, len(t.slots)) {
		slot = t.next(slot)
		if t.slots[slot].Load() == 0 {
			continue
		}
		sampled++
		record := w.inspect(t, slot)
		record.decode(&h, &s)
		if h.ID != nil {
			s.Advance(&h.Rule, w.e.horizon(now, true))
		}
		shrinks := s.AdvanceShrinks(&h.Rule, horizon)
		if s.Idle() || w.canDrop(&h, &s) {
			dead++
		} else if !record.ptr.isNil() {
			if _, packs := s.Pack(&h.Rule, horizon); packs || shrinks {
				shrinkable++
			}
		}
	}
	if now-t.born >= tidyAfter {
		return dead+shrinkable > 0
	}
	return dead > 0 && (pressure != limiter.Roomy || 4*dead >= sampled)
}

// canDrop reports whether a record is a stray or a forgotten ID that no snapshot can need. One that
// is in progress may have been cut before the release or the reset.
func (w *worker) canDrop(h *limiter.Header, s *limiter.State) bool {
	return w.e.cut.Load() == nil && (w.e.Ownership().phaseOf(h.Key) == foreign || w.forgotten(h, s, w.e.Now()))
}

// mayDrop is false if canDrop is false of every record that lives past the horizon.
func (w *worker) mayDrop(horizon limiter.Micros) bool {
	return w.e.mayHaveStrays() || w.e.forgottenUntil.get() > horizon
}

// hasStrays looks at every record, as a few released slots would not show in a sample.
func (w *worker) hasStrays(t *table) bool {
	var h limiter.Header
	for slot := range t.occupied() {
		t.describe(t.slots[slot].Load(), &h)
		if w.e.Ownership().phaseOf(h.Key) == foreign {
			return true
		}
	}
	return false
}

// forgotten reports whether a record is an ID whose limiter has been reset since. The limiter is
// read after the ID was, so it cannot be from before the ID was remembered.
func (w *worker) forgotten(h *limiter.Header, id *limiter.State, now limiter.Micros) bool {
	if h.ID == nil || w.e.forgottenUntil.get() <= now || w.e.Ownership().isStaged(h.Key) {
		return false
	}
	owner := w.ownerOf(h, now)
	return owner.ForgottenUntil() != 0 && !owner.Owns(id)
}

// ownerOf returns the state at now of the limiter that the ID with header h belongs to.
func (w *worker) ownerOf(h *limiter.Header, now limiter.Micros) limiter.State {
	w.header = h.AppendLimiterName(w.header[:0])
	return w.readLimiter(w.e.hash(h.Key), w.header, now)
}

// readLimiter returns the state at now of the limiter with the given hash and name.
func (w *worker) readLimiter(hash uint64, name []byte, now limiter.Micros) (state limiter.State) {
	t := w.current(shardOf(hash))
	if slot, handle := t.findName(hash, name); handle != 0 {
		var h limiter.Header
		record := w.inspect(t, slot)
		record.decode(&h, &state)
		state.Advance(&h.Rule, now)
	}
	return state
}
