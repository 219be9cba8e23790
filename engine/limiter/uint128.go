package limiter

import (
	"math"
	"math/bits"
)

// uint128 holds the product of a count and a duration, so that nothing is rounded
// before the reply is.
type uint128 struct{ hi, lo uint64 }

func mul(a, b uint64) uint128 {
	hi, lo := bits.Mul64(a, b)
	return uint128{hi, lo}
}

func (a uint128) isZero() bool { return a.hi|a.lo == 0 }

func (a uint128) less(b uint128) bool { return a.hi < b.hi || a.hi == b.hi && a.lo < b.lo }

func (a uint128) plus(b uint128) uint128 {
	lo, carry := bits.Add64(a.lo, b.lo, 0)
	return uint128{a.hi + b.hi + carry, lo}
}

// minus stops at zero.
func (a uint128) minus(b uint128) uint128 {
	lo, borrow := bits.Sub64(a.lo, b.lo, 0)
	hi, borrow := bits.Sub64(a.hi, b.hi, borrow)
	if borrow != 0 {
		return uint128{}
	}
	return uint128{hi, lo}
}

// divFloor stops at the largest uint64.
func (a uint128) divFloor(d uint64) uint64 {
	if a.hi >= d {
		return math.MaxUint64
	}
	quotient, _ := bits.Div64(a.hi, a.lo, d)
	return quotient
}

func (a uint128) divCeil(d uint64) uint64 { return a.plus(uint128{lo: d - 1}).divFloor(d) }

func (a uint128) min(b uint128) uint128 {
	if b.less(a) {
		return b
	}
	return a
}

func (a uint128) max(b uint128) uint128 {
	if a.less(b) {
		return b
	}
	return a
}

// log is roughly 16 times the binary logarithm: the number's length, then its next four bits.
func (a uint128) log() int {
	if a.hi == 0 {
		zeros := bits.LeadingZeros64(a.lo)
		return (64-zeros)<<4 | int(a.lo<<zeros>>59&15)
	}
	zeros := bits.LeadingZeros64(a.hi)
	return (128-zeros)<<4 | int((a.hi<<zeros|a.lo>>(64-zeros))>>59&15)
}
