package engine

import (
	"iter"
	"math/bits"
	"sync/atomic"
)

// Sweeping and sampling look at a few random records of a table, and would miss one log or pool
// that takes more memory than all the others. So each table lists its largest records.

// largeBytes is where a state takes about as much as a small table does.
const largeBytes = 16 << 10

// largeList holds slot<<8 | the number of bits in the record's size, or 0. It is a hint: an update
// that loses a race is made up for by the record's next write, or by the next rebuild.
type largeList [4]atomic.Uint32

// noteSize lists a record if it is among the largest.
func (t *table) noteSize(slot, bytes int) {
	if bytes >= largeBytes {
		t.large.note(uint32(slot)<<8 | uint32(bits.Len(uint(bytes))))
	}
}

func (l *largeList) note(item uint32) {
	smallest := &l[0]
	for i := range l {
		switch old := l[i].Load(); {
		case old == item:
			return
		case old != 0 && old>>8 == item>>8:
			l[i].Store(item)
			return
		case uint8(old) < uint8(smallest.Load()):
			smallest = &l[i]
		}
	}
	if uint8(smallest.Load()) < uint8(item) {
		smallest.Store(item)
	}
}

// slots yields the listed slots.
func (l *largeList) slots() iter.Seq[int] {
	return func(yield func(int) bool) {
		for i := range l {
			if item := l[i].Load(); item != 0 && !yield(int(item>>8)) {
				return
			}
		}
	}
}

func (l *largeList) has(slot int) bool {
	for listed := range l.slots() {
		if listed == slot {
			return true
		}
	}
	return false
}
