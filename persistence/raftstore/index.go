package raftstore

import (
	"cmp"
	"math"
	"slices"

	"github.com/limitkv/limitkv/internal/wire"
)

// location is where an entry's bytes are.
type location struct {
	index                 uint64
	segment, offset, size uint32
}

// entryIndex has the locations of the log's entries in order. It may have gaps, as an installed
// snapshot leaves them.
type entryIndex []location

// search returns the position of the first entry at or after index, and whether it is at it.
func (x entryIndex) search(index uint64) (int, bool) {
	return slices.BinarySearchFunc(x, index, func(l location, index uint64) int { return cmp.Compare(l.index, index) })
}

// apply makes the change that a frame holds. Writing and replaying both go through it.
func (x *entryIndex) apply(payload []byte, segment uint32, offset int) error {
	r := wire.NewReader(payload)
	switch r.Byte() {
	case appendKind:
		for r.Len() > 0 {
			start := r.Offset()
			entry := readEntry(&r)
			if n := len(*x); n > 0 && (*x)[n-1].index >= entry.Index {
				x.delete(entry.Index, math.MaxInt64)
			}
			*x = append(*x, location{entry.Index, segment, uint32(offset + start), uint32(r.Offset() - start)})
		}
	case deleteKind:
		x.delete(r.Uint(math.MaxInt64), r.Uint(math.MaxInt64))
	default:
		r.Fail()
	}
	return r.Err()
}

// delete copies what remains, so that the memory of a long log comes back.
func (x *entryIndex) delete(from, to uint64) {
	start, _ := x.search(from)
	end, _ := x.search(to + 1)
	*x = slices.Concat((*x)[:start], (*x)[max(start, end):])
}
