package limiter

import "unsafe"

// This file has all of the package's unsafe code.

// Compact is the start of an immutable copy of a State, aligned to 8 bytes and longer than that.
// Most states use a small part of a State, and are copied to a form that has only that part, often with
// no pointer for the collector to follow. Every form starts with the limit, whose top bits name the form.
type Compact struct{ limit uint64 }

const (
	formState = iota << 61
	formCounters
	formLowWater
	formTrees
	formShortLog
	formReceipt
	formMarks
	formPool
	formBits = 7 << 61
)

type compactLowWater struct {
	counters
	lows lowWater
}

// markedBucket is a token bucket that remembers IDs and has nothing else to it. Its marks follow.
type markedBucket struct {
	limit, capacity uint64
	bucket          bucket
	ids             idSummary
	count           int
}

const markedBucketBytes, markBytes = int(unsafe.Sizeof(markedBucket{})), int(unsafe.Sizeof(mark{}))

func (b *markedBucket) marks() []mark {
	return unsafe.Slice((*mark)(unsafe.Add(unsafe.Pointer(b), markedBucketBytes)), b.count)
}

// allocate returns zeroed memory that the collector does not scan.
func allocate(bytes int) unsafe.Pointer {
	return unsafe.Pointer(unsafe.SliceData(make([]uint64, (bytes+7)/8)))
}

type compactTrees struct {
	counters
	log  chargeLog
	pool *pool
}

// compactPool is a pool with no lock and no IDs.
type compactPool struct {
	limit, capacity uint64
	pool            *pool
}

// shortLog is a log that has only its open chunk, whose data follows.
type shortLog struct {
	limit, cost    uint64
	from, to       Micros
	entries, bytes uint32
}

const shortLogBytes = int(unsafe.Sizeof(shortLog{}))

func (l *shortLog) data() []byte {
	return unsafe.Slice((*byte)(unsafe.Add(unsafe.Pointer(l), shortLogBytes)), l.bytes)
}

type compactReceipt struct {
	limit uint64
	receipt
}

// absent is never written.
var absent State

// Absent returns the zero State's copy, which is the same pointer every time.
func Absent() *Compact { return (*Compact)(unsafe.Pointer(&absent)) }

// Compact returns a copy of s at a new address.
func (s *State) Compact() *Compact {
	var p unsafe.Pointer
	var form uint64
	onlyCounts := s.log.empty() && s.pool == nil && s.downgrade == nil
	switch open := &s.log.open; {
	case s.receipt != nil:
		p, form = unsafe.Pointer(&compactReceipt{s.limit, *s.receipt}), formReceipt
	case onlyCounts && s.lows.empty():
		p, form = unsafe.Pointer(new(s.counters)), formCounters
	case onlyCounts && s.lockedUntil == 0 && s.lows.onlyMarks():
		p, form = allocate(markedBucketBytes+s.lows.count*markBytes), formMarks
		*(*markedBucket)(p) = markedBucket{s.limit, s.capacity, s.bucket, s.ids, s.lows.count}
		copy((*markedBucket)(p).marks(), s.lows.marks[:])
	case onlyCounts:
		p, form = unsafe.Pointer(&compactLowWater{s.counters, s.lows}), formLowWater
	case len(open.data) > 0 && s.log.sealed == nil && s.lockedUntil == 0 && !s.ids.any() && s.limit == s.capacity:
		p, form = allocate(shortLogBytes+len(open.data)), formShortLog
		*(*shortLog)(p) = shortLog{s.limit, open.amount.cost, open.from, open.to, uint32(open.amount.entries), uint32(len(open.data))}
		copy((*shortLog)(p).data(), open.data)
	case s.pool != nil && s.lockedUntil == 0 && !s.ids.any():
		p, form = unsafe.Pointer(&compactPool{s.limit, s.capacity, s.pool}), formPool
	case s.downgrade == nil:
		p, form = unsafe.Pointer(&compactTrees{s.counters, s.log, s.pool}), formTrees
	default:
		p, form = unsafe.Pointer(new(*s)), formState
	}
	c := (*Compact)(p)
	c.limit |= form
	return c
}

// Expand copies the state back, into one that is zero.
func (c *Compact) Expand(into *State) {
	switch p := unsafe.Pointer(c); c.limit & formBits {
	case formCounters:
		into.counters = *(*counters)(p)
	case formLowWater:
		into.counters, into.lows = (*compactLowWater)(p).counters, (*compactLowWater)(p).lows
	case formMarks:
		b := (*markedBucket)(p)
		into.capacity, into.bucket, into.ids = b.capacity, b.bucket, b.ids
		into.lows.count = copy(into.lows.marks[:], b.marks())
	case formTrees:
		t := (*compactTrees)(p)
		into.counters, into.log, into.pool = t.counters, t.log, t.pool
	case formPool:
		into.capacity, into.pool = (*compactPool)(p).capacity, (*compactPool)(p).pool
	case formShortLog:
		l := (*shortLog)(p)
		into.capacity = l.limit &^ formBits
		into.log.open = chunk{l.from, l.to, amount{l.cost, uint64(l.entries)}, l.data()}
	case formReceipt:
		into.receipt = &(*compactReceipt)(p).receipt
	default:
		*into = *(*State)(p)
	}
	into.limit = c.limit &^ formBits
}

// Size returns the length of the copy in bytes, without anything that it points to.
func (c *Compact) Size() int {
	switch c.limit & formBits {
	case formCounters:
		return int(unsafe.Sizeof(counters{}))
	case formLowWater:
		return int(unsafe.Sizeof(compactLowWater{}))
	case formMarks:
		return markedBucketBytes + (*markedBucket)(unsafe.Pointer(c)).count*markBytes
	case formTrees:
		return int(unsafe.Sizeof(compactTrees{}))
	case formPool:
		return int(unsafe.Sizeof(compactPool{}))
	case formShortLog:
		return shortLogBytes + int((*shortLog)(unsafe.Pointer(c)).bytes)
	case formReceipt:
		return int(unsafe.Sizeof(compactReceipt{}))
	default:
		return int(unsafe.Sizeof(State{}))
	}
}
