package engine

import (
	"slices"
	"sync/atomic"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/prefetch"
)

// prefetchOps is how many ops have their memory touched together: enough to overlap
// the cache misses, and few enough that the lines are still there when needed.
const prefetchOps = 64

// prefetch hashes ops, and touches the memory that they will need.
func (w *worker) prefetch(ops []limiter.Op) {
	start := len(w.hashes)
	w.hashes = slices.Grow(w.hashes, len(ops))[:start+len(ops)]
	hashes, receipts := w.hashes[start:], make([]uint64, 0, prefetchOps)
	for i := range ops {
		op := &ops[i]
		hashes[i] = w.e.hash(op.Key)
		if op.HasReceipt() {
			receipts = append(receipts, w.e.receiptHash(hashes[i], op.ID))
		}
	}
	switch {
	case len(ops) == 1:
	case ops[0].Kind == limiter.Configure:
		w.e.policies.Prefetch(ops)
	default:
		w.e.touch(hashes, limiterWords)
	}
	if len(receipts) > 1 {
		w.e.touch(receipts, idWords)
	}
}

// limiterWords and idWords are the sizes of typical records.
const limiterWords, idWords = 4, 8

// touch follows the chain from index to record to overflow for all hashes, one link at a time.
// The loads of a link are independent, so the processor waits for them together; and they
// are made in a loop of their own, as it looks only so many instructions ahead.
func (e *Engine) touch(hashes []uint64, recordWords int) {
	var (
		tables [prefetchOps]*table
		slots  [prefetchOps]int
		index  [prefetchOps]*atomic.Uint32
		words  [prefetchOps]*atomic.Uint64
		pages  [prefetchOps]*page
		lines  [2 * prefetchOps]*byte
	)
	hashes = hashes[:min(len(hashes), prefetchOps)] // This spares the loops their bounds checks.
	for i, hash := range hashes {
		t := e.shards[shardOf(hash)].Load()
		home := t.home(hash)
		tables[i], slots[i], index[i] = t, home, &t.slots[home]
	}
	for _, slot := range index[:len(hashes)] {
		slot.Load()
	}

	for i, hash := range hashes {
		t := tables[i]
		slot, handle := t.candidate(hash, slots[i])
		slots[i], words[i] = slot, t.wordOf(handle)
		lines[2*i], lines[2*i+1] = t.recordLines(handle, recordWords)
	}
	prefetch.Lines(lines[:2*len(hashes)])

	var flags word
	for _, w := range words[:len(hashes)] {
		flags |= word(w.Load())
	}
	if flags&wordOverflowed == 0 {
		return
	}
	for i := range hashes {
		pages[i] = tables[i].pages[slots[i]/pageOverflows].Load()
	}
	overflows := make([]*overflow, 0, prefetchOps)
	for i, page := range pages[:len(hashes)] {
		if page != nil {
			overflows = append(overflows, &page[slots[i]%pageOverflows])
		}
	}
	touchOverflows(overflows, lines[:0])
}

func touchOverflows(overflows []*overflow, lines []*byte) {
	for _, b := range overflows {
		b.load()
	}
	ptrs := make([]statePtr, 0, prefetchOps)
	for _, b := range overflows {
		if r := b.load(); !r.isNil() && !r.pending() {
			ptrs, lines = append(ptrs, r), append(lines, r.firstLine())
		}
	}
	prefetch.Lines(lines)

	lines = lines[:0]
	for _, r := range ptrs {
		lines = append(lines, r.lastLine())
	}
	prefetch.Lines(lines)
}

// recordLines returns the addresses at either end of a record of the given size: the one at
// handle or, if there is none, the next to be added.
func (t *table) recordLines(handle uint32, words int) (first, last *byte) {
	start, final := int(handle>>8), len(t.arena)-1
	if handle == 0 {
		start = min(int(uint32(t.reserved.Load())), final)
	}
	return firstByte(&t.arena[start]), firstByte(&t.arena[min(start+words-1, final)])
}

// touchRecords loads every record and overflowed state, ahead of a pass over them whose atomic
// writes would otherwise wait for the cache misses one by one.
func (t *table) touchRecords() {
	const lineWords = 8
	overflows, lines := make([]*overflow, 0, prefetchOps), make([]*byte, 0, prefetchOps)
	for i, used := 0, min(int(uint32(t.reserved.Load())), len(t.arena)); i < used; i += lineWords {
		lines = append(lines, firstByte(&t.arena[i]))
		if len(lines) == cap(lines) || i+lineWords >= used {
			prefetch.Lines(lines)
			lines = lines[:0]
		}
	}
	for i := range t.pages {
		if page := t.pages[i].Load(); page != nil {
			for j := range page {
				overflows = append(overflows, &page[j])
			}
		}
		if len(overflows) == cap(overflows) || i == len(t.pages)-1 {
			touchOverflows(overflows, lines)
			overflows = overflows[:0]
		}
	}
}
