package engine

import (
	"bytes"
	"iter"
	"slices"
	"sync/atomic"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/wire"
)

// pageOverflows is how many overflows are allocated together. Few enough that one log among
// many buckets costs little, and enough that the directory is a fraction of the index.
const pageOverflows = 16

type page [pageOverflows]overflow

// table is one shard's records: an open-addressed index into an arena. Neither holds
// pointers, so the collector does not scan them. Records are only ever added; growing,
// shrinking and expiry all build a new table. At 128 bytes a table is aligned, and what a
// lookup reads of it is one cache line.
type table struct {
	// slots is the index. A slot is 0 or a record's handle: its offset<<8 with 8 bits of its
	// hash. It is set once, after the record's header is written.
	slots []atomic.Uint32
	// arena holds records, each a word and then its header. Offset 0 is unused.
	arena []atomic.Uint64
	// frozen is set before a rebuild reads the slots. A record that is found while it is
	// clear will be seen by the rebuild; one found later must not be written.
	frozen atomic.Bool
	// flushParity tells a table from before the last Flush, whose records are gone.
	flushParity bool
	// base is the time that packed states count from.
	base limiter.Micros
	// pages holds an overflow for each slot, allocated when first needed.
	pages []atomic.Pointer[page]
	// reserved is records<<32 | words handed out. It may overshoot a full table.
	reserved atomic.Uint64
	born     limiter.Micros
	// sweeping and sweepingTight tell those who help a rebuild what its plan is.
	sweeping, sweepingTight atomic.Bool
	large                   largeList
}

// MaxMemory is the most memory an engine can be given: a slot addresses 128 MiB of
// arena, and this leaves each shard a margin below that.
const MaxMemory = shardCount * 96 << 20

// newTable has room for at least the given records and words. The index is at most
// three-quarters full, which keeps probes within a cache line or two.
func newTable(records, words int, base, now limiter.Micros, flushParity bool) *table {
	// Growing a nil slice rounds up to the allocator's size class, which is paid for anyway.
	slots := slices.Grow([]atomic.Uint32(nil), records*4/3+2)
	arena := slices.Grow([]atomic.Uint64(nil), words+1)
	t := &table{
		slots: slots[:cap(slots)], arena: arena[:cap(arena)],
		pages: make([]atomic.Pointer[page], cap(slots)/pageOverflows+1),
		base:  base, born: now, flushParity: flushParity,
	}
	t.reserved.Store(1)
	return t
}

func (t *table) maxRecords() int { return len(t.slots) * 3 / 4 }

func (t *table) records() int { return min(int(t.reserved.Load()>>32), t.maxRecords()) }

// A hash gives its top bits to the shard, its low half to the slot, and 8 more to the tag.
func (t *table) home(hash uint64) int { return int(uint64(uint32(hash)) * uint64(len(t.slots)) >> 32) }

func tagOf(hash uint64) uint8 { return uint8(hash >> 32) }

func (t *table) next(slot int) int {
	if slot++; slot == len(t.slots) {
		return 0
	}
	return slot
}

func (t *table) wordOf(handle uint32) *atomic.Uint64 { return &t.arena[handle>>8] }

// headerOf returns the arena from a record's header on.
func (t *table) headerOf(handle uint32) []byte { return bytesFrom(t.arena, int(handle>>8)+1) }

// describe decodes a record's header.
func (t *table) describe(handle uint32, h *limiter.Header) {
	data := t.headerOf(handle)
	r := wire.NewReader(data)
	h.Read(&r, data)
}

// occupied yields the slots that hold a record.
func (t *table) occupied() iter.Seq[int] {
	return func(yield func(int) bool) {
		for slot := range t.slots {
			if t.slots[slot].Load() != 0 && !yield(slot) {
				return
			}
		}
	}
}

// find returns the slot and the handle of the record whose header starts with key and tail,
// or the first empty slot and 0.
func (t *table) find(hash uint64, key, tail []byte) (slot int, handle uint32) {
	for slot = t.home(hash); ; slot++ {
		slot, handle = t.candidate(hash, slot)
		if handle == 0 || limiter.StartsWith(t.headerOf(handle), key, tail) {
			return slot, handle
		}
	}
}

func (t *table) findName(hash uint64, name []byte) (slot int, handle uint32) {
	key, tail := limiter.SplitKey(name)
	return t.find(hash, key, tail)
}

// candidate returns the first slot from this one on whose record may have the hash, and its
// handle, or a handle of 0. It wraps around at the end of the index.
func (t *table) candidate(hash uint64, from int) (slot int, handle uint32) {
	slots, tag := t.slots, tagOf(hash)
	for slot = from; ; slot = 0 {
		for ; uint(slot) < uint(len(slots)); slot++ {
			handle = slots[slot].Load()
			if handle == 0 || uint8(handle) == tag {
				return slot, handle
			}
		}
	}
}

func (t *table) countCandidates(hash uint64) (n int) {
	for slot, handle := t.candidate(hash, t.home(hash)); handle != 0; slot, handle = t.candidate(hash, slot+1) {
		n++
	}
	return n
}

func wordsFor(headerBytes int) int { return 1 + (headerBytes+7)/8 }

// allocate writes a record that no slot refers to yet, and returns its handle, or 0 if
// the table is full.
func (t *table) allocate(hash uint64, header []byte) uint32 {
	return t.fill(t.reserved.Add(reservationFor(header)), hash, header)
}

func reservationFor(header []byte) uint64 { return 1<<32 | uint64(wordsFor(len(header))) }

// fill is the rest of allocate, given what t.reserved was just raised to.
func (t *table) fill(reserved, hash uint64, header []byte) uint32 {
	end := int(uint32(reserved))
	if end > len(t.arena) || int(reserved>>32) > t.maxRecords() {
		return 0
	}
	handle := uint32(end-wordsFor(len(header)))<<8 | uint32(tagOf(hash))
	copy(t.headerOf(handle), header)
	return handle
}

// add adds a record to a table that nobody else uses, and reports whether there was room.
func (t *table) add(hash uint64, header []byte, w word, ptr statePtr) (slot int, ok bool) {
	*unshared64(&t.reserved) += reservationFor(header)
	handle := t.fill(t.reserved.Load(), hash, header)
	if handle == 0 {
		return 0, false
	}
	slot = t.home(hash)
	for t.slots[slot].Load() != 0 {
		slot = t.next(slot)
	}
	*unshared32(&t.slots[slot]), *unshared64(t.wordOf(handle)) = handle, uint64(w)
	if !ptr.isNil() {
		t.overflowOf(slot).swap(statePtr{}, ptr.withParity(ptr.parity()))
	}
	return slot, true
}

// overflowOf returns a slot's overflow.
func (t *table) overflowOf(slot int) *overflow {
	directory := &t.pages[slot/pageOverflows]
	for {
		// The explicit test spares a nil check, which would load the page's first line.
		if p := directory.Load(); p != nil {
			return &p[slot%pageOverflows]
		}
		directory.CompareAndSwap(nil, new(page))
	}
}

// limiters yields the slots and handles of a key's limiters, with each one's header in h.
func (t *table) limiters(hash uint64, key []byte, h *limiter.Header) iter.Seq2[int, uint32] {
	return func(yield func(int, uint32) bool) {
		for slot, handle := t.candidate(hash, t.home(hash)); handle != 0; slot, handle = t.candidate(hash, slot+1) {
			t.describe(handle, h)
			if bytes.Equal(h.Key, key) && !yield(slot, handle) {
				return
			}
		}
	}
}
