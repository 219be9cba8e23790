package admission

import "sync/atomic"

// Budget is memory that connections borrow and give back. Nobody waits for it: a connection
// that is refused does without, or fails.
type Budget struct {
	size int64
	used atomic.Int64
	// peak is the maximum of used since the last Pool.TakePeak.
	peak atomic.Int64
}

// Need is how badly memory is wanted. Its value is the percentage of the budget beyond which
// it is refused, so that lesser needs cannot crowd out greater ones.
type Need int64

// The needs, from least to greatest.
const (
	// Convenient saves a little time on each call.
	Convenient Need = 25
	// Efficient saves a lot of time, as a large buffer does for a pipeline.
	Efficient Need = 60
	// Required is for a large request that fails without it.
	Required Need = 100
	// Everyday is for a request of ordinary size, which large ones must not make fail.
	Everyday Need = 125
)

// Size returns the bytes at which the budget is used up. Everyday needs may overdraw it.
func (b *Budget) Size() int64 { return b.size }

// Take borrows bytes if the budget has them for this need. A negative number gives them back.
func (b *Budget) Take(bytes int, need Need) bool {
	used := b.used.Add(int64(bytes))
	if used > b.ceiling(need) && bytes > 0 {
		b.used.Add(int64(-bytes))
		return false
	}
	b.raisePeak(used)
	return true
}

// Add accounts for bytes that cannot be refused, or if negative gives them back.
func (b *Budget) Add(bytes int) { b.raisePeak(b.used.Add(int64(bytes))) }

func (b *Budget) raisePeak(used int64) {
	for peak := b.peak.Load(); used > peak; peak = b.peak.Load() {
		b.peak.CompareAndSwap(peak, used)
	}
}

// Has reports whether anything is left for this need.
func (b *Budget) Has(need Need) bool { return b.used.Load() < b.ceiling(need) }

func (b *Budget) ceiling(need Need) int64 { return b.size / 100 * int64(need) }
