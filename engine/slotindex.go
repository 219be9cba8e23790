package engine

import (
	"iter"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/fault"
	"github.com/limitkv/limitkv/internal/slots"
)

const (
	// indexRecords is about how many records one scan indexes, at 8 bytes each.
	indexRecords = 1 << 18
	// maxIndexRecords bounds an index whose slots are larger than average, or gain records later.
	maxIndexRecords = 2 * indexRecords
	// maxIndexedSlotRecords is the size above which a slot is found by a scan instead.
	maxIndexedSlotRecords = indexRecords / 4
	// Sweep drops an index that is older than maxIndexAge, or was not used for indexIdleTimeout.
	maxIndexAge      = 10 * limiter.Minute
	indexIdleTimeout = 30 * limiter.Second
)

// slotIndex lists the records of the hash slots that migrate next. The table hashes with a random
// seed, so without the index each small migration would scan every record. It is not replicated.
type slotIndex struct {
	slots   slots.Range
	created limiter.Micros
	lastUse latest
	// complete is set once the scan has ended. Inserts are listed from before it began.
	complete atomic.Bool

	// mu guards entries, which has an element for each slot, and hashCount, the sum of their lengths.
	mu        sync.Mutex
	entries   []slotIndexEntry
	hashCount int
}

type slotIndexEntry struct {
	// hashes may repeat a record, or list one that no longer exists. It is nil if overflowed is set.
	hashes     []uint64
	overflowed bool
	// recordCount and bytes are estimates, and are also kept for an overflowed entry.
	recordCount, bytes int
}

func (x *slotIndex) covers(r slots.Range) bool {
	return x != nil && x.complete.Load() && x.slots.From <= r.From && r.To <= x.slots.To
}

// addRecord lists a record, and reports whether the index is below maxIndexRecords.
func (x *slotIndex) addRecord(slot slots.Slot, hash uint64, bytes int) (hasCapacity bool) {
	x.mu.Lock()
	defer x.mu.Unlock()
	entry := &x.entries[slot-x.slots.From]
	entry.recordCount++
	entry.bytes += bytes
	hasCapacity = x.hashCount < maxIndexRecords
	if entry.overflowed || !hasCapacity || len(entry.hashes) == maxIndexedSlotRecords {
		x.hashCount -= len(entry.hashes)
		entry.hashes = nil
		entry.overflowed = true
		return hasCapacity
	}
	entry.hashes = append(entry.hashes, hash)
	x.hashCount++
	return true
}

// listHashes returns the distinct hashes of the records in r, unless the index lacks any. x may be nil.
func (x *slotIndex) listHashes(r slots.Range) (hashes []uint64, indexed bool) {
	if !x.covers(r) {
		return nil, false
	}
	x.mu.Lock()
	for _, entry := range x.entries[r.From-x.slots.From : r.To-x.slots.From] {
		if entry.overflowed {
			x.mu.Unlock()
			return nil, false
		}
		hashes = append(hashes, entry.hashes...)
	}
	x.mu.Unlock()
	slices.Sort(hashes)
	return slices.Compact(hashes), true
}

// indexInsert adds a new record to the slot index, if there is one.
func (e *Engine) indexInsert(name []byte, hash uint64) {
	index := e.slotIndex.Load()
	if index == nil || fault.Broken(MoveDropsLateKeys) {
		return
	}
	key, _ := limiter.SplitKey(name)
	if slot := slots.Of(key); index.slots.Has(slot) {
		hasCapacity := index.addRecord(slot, hash, slotBytes+8*wordsFor(len(name)))
		if !hasCapacity {
			e.slotIndex.CompareAndSwap(index, nil)
		}
	}
}

// PlanMove returns the longest prefix of r that has at most maxRecords records, but at least one
// slot, and an estimate of its memory. Some calls scan the whole engine to build an index, which
// the following calls and the exports of their results use.
func (e *Engine) PlanMove(r slots.Range, maxRecords int) (prefix slots.Range, bytes int) {
	if r.Len() == 0 {
		return r, 0
	}
	prefix = slots.Range{From: r.From, To: r.From + 1}
	index := e.slotIndex.Load()
	if !index.covers(prefix) {
		index = e.buildSlotIndex(r)
	}
	index.lastUse.raise(e.Now())
	index.mu.Lock()
	defer index.mu.Unlock()
	entries := index.entries[r.From-index.slots.From : min(r.To, index.slots.To)-index.slots.From]
	recordCount := entries[0].recordCount
	bytes = entries[0].bytes
	for _, entry := range entries[1:] {
		recordCount += entry.recordCount
		if recordCount > maxRecords {
			break
		}
		bytes += entry.bytes
		prefix.To++
	}
	return prefix, bytes
}

func (e *Engine) buildSlotIndex(r slots.Range) *slotIndex {
	ownedCount := slots.Total(e.Ownership().Ranges())
	r.To = r.From + slots.Slot(min(r.Len(), 1+indexRecords*ownedCount/(1+e.Records())))
	index := &slotIndex{slots: r, created: e.Now(), entries: make([]slotIndexEntry, r.Len())}
	index.lastUse.raise(index.created)
	e.slotIndex.Store(index)
	// Wait for inserts that did not see the index.
	e.waitForWorkers()

	var w worker
	var h limiter.Header
	var s limiter.State
	for shard := range e.shards {
		w.begin(e, Mode{})
		t := w.current(shard)
		for slot := range t.occupied() {
			t.describe(t.slots[slot].Load(), &h)
			if keySlot := slots.Of(h.Key); r.Has(keySlot) {
				record := w.inspect(t, slot)
				record.decode(&h, &s)
				index.addRecord(keySlot, e.recordHash(&h), record.bytes(&h, &s))
			}
		}
		w.end()
	}
	index.complete.Store(true)
	return index
}

// EndMoves frees the index that PlanMove has built.
func (e *Engine) EndMoves() { e.slotIndex.Store(nil) }

// expireSlotIndex frees an index that nobody ended, such as that of a former leader.
func (e *Engine) expireSlotIndex() {
	index := e.slotIndex.Load()
	if index != nil && (e.Now()-index.created > maxIndexAge || e.Now()-index.lastUse.get() > indexIdleTimeout) {
		e.slotIndex.CompareAndSwap(index, nil)
	}
}

// findByHash yields the table and the position of each record that has the hash, with its header in h.
func (w *worker) findByHash(hash uint64, h *limiter.Header) iter.Seq2[*table, int] {
	return func(yield func(*table, int) bool) {
		t := w.current(shardOf(hash))
		for slot, handle := t.candidate(hash, t.home(hash)); handle != 0; slot, handle = t.candidate(hash, slot+1) {
			t.describe(handle, h)
			if w.e.recordHash(h) == hash && !yield(t, slot) {
				return
			}
		}
	}
}
