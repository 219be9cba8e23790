package engine

import (
	"bytes"
	"slices"

	"github.com/limitkv/limitkv/engine/limiter"
)

func (w *worker) pressure(op *limiter.Op) limiter.Pressure { return max(w.mode.Pressure, op.Pressure) }

// refusal returns why a decided write may not be made, or OK. It looks only at what is
// live, never at what has or hasn't been swept, so replicas agree.
func (w *worker) refusal(ops []limiter.Op) limiter.Status {
	switch kind := ops[0].Kind; {
	case w.mode.ReadOnly:
		return limiter.ReadOnly
	case w.mode.Replay || kind != limiter.Check && kind != limiter.Acquire && kind != limiter.Adjust:
		return limiter.OK
	}
	for i := range ops {
		v, pressure := &w.views[i], w.pressure(&ops[i])
		// A lock on a live limiter is never refused, or a flood of keys would switch lockouts off.
		opens := !v.wasLive && v.Live()
		if pressure == limiter.NoGrowth && (opens || v.Grew) {
			return limiter.OutOfMemory
		}
		if !opens || plainlyRoomFor(pressure, len(ops), v.table, v.hash) {
			continue
		}
		limiters, keyLive := w.countLive(v, ops[i].Key)
		if !keyLive && pressure != limiter.Roomy {
			return limiter.OutOfMemory
		}
		for j := range i {
			if w.views[j].opensLimiter() && sharesCap(&ops[j].Rule, &v.rule) && bytes.Equal(ops[j].Key, ops[i].Key) {
				limiters++
			}
		}
		if limiters >= limiter.MaxLimitersPerKey && v.opensLimiter() {
			return limiter.TooManyLimiters
		}
		v.crowded = v.opensLimiter() && v.table.countCandidates(v.hash) > limiter.MaxLimitersPerKey
	}
	return limiter.OK
}

// plainlyRoomFor reports whether a key can open so many limiters whichever of its own are live.
func plainlyRoomFor(pressure limiter.Pressure, limiters int, t *table, hash uint64) bool {
	return pressure == limiter.Roomy && t.countCandidates(hash)+limiters <= limiter.MaxLimitersPerKey
}

// countLive counts the live limiters that share a cap with v, and says whether anything at all
// is live under its key.
func (w *worker) countLive(v *view, key []byte) (limiters int, keyLive bool) {
	var h limiter.Header
	for slot := range v.table.limiters(v.hash, key, &h) {
		if w.liveAt(v.table, slot, w.env.Now) {
			keyLive = true
			if sharesCap(&h.Rule, &v.rule) {
				limiters++
			}
		}
	}
	return limiters, keyLive
}

// sharesCap reports whether two limiters of a key count towards the same MaxLimitersPerKey.
func sharesCap(a, b *limiter.Rule) bool {
	return a.Algorithm != limiter.Leases && b.Algorithm != limiter.Leases && a.Variant&limiter.Shadow == b.Variant&limiter.Shadow
}

// includeSiblings adds the other limiters of a crowded view's key to the write, unchanged, so
// that two ops cannot both take its last place. It reports whether there is still room.
func (w *worker) includeSiblings(crowded int, key []byte) bool {
	t, hash, rule := w.views[crowded].table, w.views[crowded].hash, w.views[crowded].rule
	var h limiter.Header
	live := 0
	for slot, handle := range t.limiters(hash, key, &h) {
		at := slices.IndexFunc(w.views, func(v view) bool { return v.handle == handle && v.table == t })
		if at < 0 {
			at = len(w.views)
			w.addView(t, slot, handle, hash, &h)
		}
		if w.views[at].stale {
			return false
		}
		s := w.views[at].State
		s.Advance(&h.Rule, w.env.Now)
		if s.Live() && sharesCap(&h.Rule, &rule) {
			live++
		}
	}
	return live <= limiter.MaxLimitersPerKey
}
