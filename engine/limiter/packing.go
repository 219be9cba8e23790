package limiter

import "math/bits"

// PackedBits is the width of a packed state. A store has the rest of a 64-bit word for itself.
//
// Most limiters are a plain window or bucket, and fit. Times are counted from a base, which is
// not after any time that the state will be asked about. An absent limiter packs to 0.
//
//	bucket   the debt as it would have been at base
//	sliding  end, previous, current
//	fixed    end, current, and a bit that is set if the end is counted in milliseconds
//
// A state has only one packed form for a given base, and no two states share one.
const PackedBits = 61

// slidingCountBits and fixedCountBits leave a window's end 13 bits or more.
const slidingCountBits, fixedCountBits = 24, 40

// fixedLayout returns the width of a fixed window's count and the unit of its end. Counting in
// whole windows lets a state pack for years after its base, but only if the window is aligned
// to steady time. Any other end is counted in milliseconds.
func fixedLayout(r *Rule, limit uint64) (countBits int, unit Micros) {
	unit = r.Window
	if unit == 0 {
		unit = Minute
	}
	return min(bits.Len64(limit), fixedCountBits), unit
}

// countBitsBesideMillis leaves an end in milliseconds room for two windows, for an hour, or for
// the longest calendar window.
func countBitsBesideMillis(r *Rule) int {
	span := max(2*r.Window, Hour)
	if r.Window == 0 {
		span = MaxWindow
	}
	return PackedBits - 1 - bits.Len64(uint64(span/Millisecond))
}

// Pack returns s in PackedBits bits, if it fits. The limits are not included.
func (s *State) Pack(r *Rule, base Micros) (packed uint64, ok bool) {
	w := &s.window
	switch {
	case !s.Simple():
		return 0, false
	case !s.Live():
		return 0, true
	case r.Algorithm.IsBucket():
		debt := s.bucket.debt.plus(mul(uint64(s.bucket.at-base), s.limit))
		return debt.lo, debt.hi == 0 && debt.lo>>PackedBits == 0
	case r.Algorithm == Sliding:
		countBits := min(bits.Len64(s.limit), slidingCountBits)
		packed, ok = packEnd(w.ends, base, r.Window, 2*countBits)
		return packed | w.previous<<countBits | w.current, ok && (w.current|w.previous)>>countBits == 0
	}
	countBits, unit := fixedLayout(r, s.limit)
	packed, ok = packEnd(w.ends, base, unit, countBits+1)
	if !ok && w.ends%unit != 0 {
		countBits = min(countBits, countBitsBesideMillis(r))
		packed, ok = packEnd(w.ends, base, Millisecond, countBits+1)
		packed |= 1
	}
	return packed | w.current<<1, ok && w.current>>countBits == 0
}

// packEnd returns the end of a window in units after base, shifted left.
func packEnd(ends, base, unit Micros, shift int) (packed uint64, ok bool) {
	units := uint64(ends/unit - base/unit)
	return units << shift, ends%unit == 0 && units>>(PackedBits-shift) == 0
}

// Unpack is the inverse of Pack, with the limits of r, and then advances the state to now, which
// may be 0. The state s must be Simple, as a zero one is.
func (s *State) Unpack(r *Rule, packed uint64, base, now Micros) {
	s.limit, s.capacity, s.window, s.bucket = r.Limit, r.Capacity, window{}, bucket{}
	switch {
	case r.Algorithm.IsBucket():
		s.bucket = bucket{at: base, debt: uint128{lo: packed}}
		s.bucket.advance(s.limit, now)
		return
	case packed == 0:
		return
	case r.Algorithm == Sliding:
		countBits := min(bits.Len64(s.limit), slidingCountBits)
		s.window.current, s.window.previous = packed&(1<<countBits-1), packed>>countBits&(1<<countBits-1)
		s.window.ends = (base/r.Window + Micros(packed>>(2*countBits))) * r.Window
	default:
		countBits, unit := fixedLayout(r, s.limit)
		if packed&1 == 1 {
			countBits, unit = min(countBits, countBitsBesideMillis(r)), Millisecond
		}
		s.window.current = packed >> 1 & (1<<countBits - 1)
		s.window.ends = (base/unit + Micros(packed>>(countBits+1))) * unit
	}
	s.window.advance(r, now)
}
