// Package micros is the unit of all times and durations that limitkv computes with.
package micros

// Micros is a duration, or a time since the Unix epoch, in microseconds.
type Micros int64

// Units of time.
const (
	Millisecond Micros = 1000
	Second             = 1000 * Millisecond
	Minute             = 60 * Second
	Hour               = 60 * Minute
	Day                = 24 * Hour
	Week               = 7 * Day
)

// Never is the wait of a call that no amount of waiting would let pass.
const Never Micros = -1

// Ceil returns d in whole units, rounded up. Never stays -1.
func (d Micros) Ceil(unit Micros) int64 {
	if d == Never {
		return -1
	}
	return int64((d + unit - 1) / unit)
}
