package engine

import (
	"cmp"
	"iter"
	"slices"

	"github.com/limitkv/limitkv/engine/limiter"
)

// Inspect describes everything that is live under key at the time at.
func (e *Engine) Inspect(key []byte, at limiter.Micros) (usages []limiter.Usage) {
	var w worker
	w.begin(e, Mode{At: at})
	defer w.end()
	w.readKey(key, e.hash(key))
	for !w.steady(true) {
		w.readKey(key, e.hash(key))
	}
	for i := range w.views {
		if v := &w.views[i]; v.wasLive {
			var h limiter.Header
			v.table.describe(v.handle, &h)
			usages = append(usages, v.Usage(&h, w.env.Now))
		}
	}
	slices.SortFunc(usages, func(a, b limiter.Usage) int {
		return cmp.Or(cmp.Compare(a.Algorithm, b.Algorithm), cmp.Compare(a.Window, b.Window), cmp.Compare(a.Calendar, b.Calendar),
			cmp.Compare(a.Variant, b.Variant), cmp.Compare(a.Phase, b.Phase))
	})
	return usages
}

func (w *worker) liveAt(t *table, slot int, now limiter.Micros) bool {
	var h limiter.Header
	var s limiter.State
	record := w.inspect(t, slot)
	record.decode(&h, &s)
	s.Advance(&h.Rule, now)
	return s.Live()
}

// Keys visits each key of one shard that is live at the time at. Cursors start at 0, and
// the next one is 0 after the last shard. The key is valid only during the visit.
func (e *Engine) Keys(cursor int, at limiter.Micros, visit func(key []byte)) (next int) {
	if cursor >= shardCount {
		return 0
	}
	var w worker
	w.begin(e, Mode{At: at})
	defer w.end()
	t := w.current(cursor)
	now := w.now()
	var h, sibling limiter.Header
	for slot := range t.occupied() {
		t.describe(t.slots[slot].Load(), &h)
		if e.Ownership().phaseOf(h.Key) < owned {
			continue
		}
		// A key is reported at the first of its records, if any of them is live.
		first := -1
		for other := range t.limiters(e.hash(h.Key), h.Key, &sibling) {
			if first < 0 {
				first = other
			}
			if first != slot {
				break
			}
			if w.liveAt(t, other, now) {
				visit(h.Key)
				break
			}
		}
	}
	return (cursor + 1) % shardCount
}

// Records returns how many limiters, pools and remembered IDs take up memory, expired
// ones that await the sweep included. It is quick at any size.
func (e *Engine) Records() int {
	limiters, ids := e.countRecords()
	return limiters + ids
}

func (e *Engine) countRecords() (limiters, ids int) {
	for i := range shardCount {
		limiters += e.shards[i].Load().records()
		ids += e.shards[shardCount+i].Load().records()
	}
	return limiters, ids
}

// Digest sums up everything that is live at the engine's time. Engines that have executed the same
// writes have the same digest. It is exact only while no write runs; Cut.Digest always is.
func (e *Engine) Digest() (sum uint64) {
	var w worker
	w.begin(e, Mode{})
	defer w.end()
	var h limiter.Header
	var s limiter.State
	var buf []byte
	now, own, version := e.Now(), e.Ownership(), e.Version()
	eachSetting(own, e.policies.Snapshot(), now, func(record []byte) { sum += checksum(record, version) })
	for t, slot := range w.everyRecord(&h) {
		record := w.inspect(t, slot)
		record.decode(&h, &s)
		s.Advance(&h.Rule, now)
		if !s.Idle() && own.phaseOf(h.Key) != foreign && !w.forgotten(&h, &s, now) {
			buf = s.AppendRecord(buf[:0], h.Name, now)
			sum += checksum(buf, version)
		}
	}
	return sum
}

// everyRecord yields the table and the slot of each record, with its header in h.
func (w *worker) everyRecord(h *limiter.Header) iter.Seq2[*table, int] {
	return func(yield func(*table, int) bool) {
		for shard := range w.e.shards {
			t := w.current(shard)
			for slot := range t.occupied() {
				t.describe(t.slots[slot].Load(), h)
				if !yield(t, slot) {
					return
				}
			}
		}
	}
}
