package engine

import (
	"math/rand/v2"
	"unsafe"

	"github.com/limitkv/limitkv/engine/limiter"
)

// Knows reports whether the table has a limiter or a pool of the key, live or expired and not yet
// swept. Except at NoGrowth, records are kept for ten seconds after they expire. Replicas differ in
// what they have swept, so the answer may decide what goes into the log but not how it is applied.
func (e *Engine) Knows(key []byte) bool {
	hash := e.hash(key)
	t := e.shards[shardOf(hash)].Load()
	var h limiter.Header
	for range t.limiters(hash, key, &h) {
		return true
	}
	return false
}

// Sampled describes one record: a limiter, a pool, or one stored ID of a limiter.
type Sampled struct {
	// Key is not a copy, since samples are taken when memory is short. Clone it to keep it.
	Key       string
	Algorithm limiter.Algorithm
	Window    limiter.Micros
	Calendar  string
	Variant   limiter.Variant
	Phase     limiter.Micros
	Limit     uint64
	// IsID is set for the record of a stored ID.
	IsID bool
	// Bytes estimates the record's memory, with its log entries or leases.
	Bytes int
	// ElementBytes is the part of Bytes that an existing key can add to: all of an ID record, the
	// entries of a log, or the leases of a pool.
	ElementBytes int
	// ElementCount is how many elements of that type the key's limiter or pool has.
	ElementCount int
	// Weight is how many records this one represents. The sum of Bytes times Weight over any
	// part of a sample estimates the memory of all such records.
	Weight float64
}

// Sample describes up to n random records, and besides them the large logs and pools. It leaves out
// what has expired at the time at or is forgotten. Its cost does not depend on the engine's size.
func (e *Engine) Sample(at limiter.Micros, n int) (sample []Sampled) {
	var w worker
	w.begin(e, Mode{At: at})
	defer w.end()
	sample = make([]Sampled, 0, n)
	for shard := range e.shards {
		t := w.current(shard)
		for slot := range t.large.slots() {
			sample = w.appendSampled(sample, t, slot, 1)
		}
	}
	// Limiters and IDs each get their share of the sample.
	limiters, ids := e.countRecords()
	for i := range n {
		shard, share := rand.IntN(shardCount), float64(limiters)
		if (float64(i)+rand.Float64())*float64(limiters+ids) < float64(ids)*float64(n) {
			shard, share = shardCount+shard, float64(ids)
		}
		t, draws := w.current(shard), float64(n)*max(share, 1)/float64(max(limiters+ids, 1))
		// Tables are seldom under a quarter full, so this many tries rarely find only empty slots.
		for range 32 {
			slot := rand.IntN(len(t.slots))
			if t.slots[slot].Load() == 0 {
				continue
			}
			if !t.large.has(slot) {
				sample = w.appendSampled(sample, t, slot, float64(t.records()*shardCount)/draws)
			}
			break
		}
	}
	return sample
}

// slotBytes is what a record takes of the index, and overflowBytes of the pages, at their usual fill.
const slotBytes, overflowBytes = 6, 16

// bytes estimates the memory of a record with the given header and state.
func (s *stored) bytes(h *limiter.Header, state *limiter.State) int {
	bytes := slotBytes + 8*wordsFor(s.size(h)) + state.TreeBytes()
	if !s.ptr.isNil() {
		bytes += overflowBytes + s.ptr.state().Size()
	}
	return bytes
}

func (w *worker) appendSampled(sample []Sampled, t *table, slot int, weight float64) []Sampled {
	var h limiter.Header
	var s limiter.State
	record, now := w.inspect(t, slot), w.now()
	record.decode(&h, &s)
	s.Advance(&h.Rule, now)
	if s.Idle() || w.e.Ownership().phaseOf(h.Key) == foreign || w.forgotten(&h, &s, now) {
		return sample
	}
	bytes := record.bytes(&h, &s)
	elementBytes, elementCount := s.ElementSize(&h.Rule, now)
	if h.ID != nil {
		s = w.ownerOf(&h, now)
		elementBytes = bytes
		elementCount = int(s.Usage(&h, now).IDs)
	}
	limit, _ := s.Limits()
	return append(sample, Sampled{
		Key:       unsafe.String(unsafe.SliceData(h.Key), len(h.Key)), // A header never changes.
		Algorithm: h.Rule.Algorithm, Window: h.Rule.Window, Calendar: string(h.Calendar),
		Variant: h.Rule.Variant, Phase: h.Rule.Phase, Limit: limit, IsID: h.ID != nil, Bytes: bytes, Weight: weight,
		ElementBytes: min(elementBytes, bytes), ElementCount: elementCount,
	})
}
