package service

import (
	"hash/maphash"
	"math/rand/v2"
	"sync"
	"sync/atomic"

	"github.com/limitkv/limitkv/engine/limiter"
)

const (
	// A sketch has room for sketchSets × sketchWays keys, and those over shortKeyBytes share
	// longKeySets of the sets. That bounds it at about a megabyte.
	sketchSets    = 1024
	sketchWays    = 4
	shortKeyBytes = 128
	longKeySets   = 64
	// Counts are kept for sketchSpans spans of time, the last of them partial: 60 to 75 seconds.
	sketchSpan  = 15 * limiter.Second
	sketchSpans = 5
	// After a sketch's exact events in a span only one in so many is counted, that many times over, so
	// that a flood is not slowed by being watched. That stride grows with the events, up to maxStride.
	maxStride = 64
	// Denials are rare, and each may matter. Usage is counted for nearly every call.
	exactDenials = 100_000
	exactUsages  = 2000
	// maxSpanCount is where a key's count saturates, so that sums over spans and nodes cannot overflow.
	maxSpanCount = 1 << 55
)

// sketch finds the keys with the largest counts. A key that finds its set full wears down the
// smallest count there, and takes its place when that reaches zero. So heavy hitters stay and,
// sampling apart, a count is never too high.
type sketch struct {
	seed  maphash.Seed
	exact int64
	// span is the current one, and seen how many events it has had.
	span, seen atomic.Int64

	mu   sync.Mutex
	sets [sketchSets][sketchWays]sketchEntry
}

type sketchEntry struct {
	key    []byte
	counts [sketchSpans]int64
}

func newSketch(exact int64) *sketch { return &sketch{seed: maphash.MakeSeed(), exact: exact} }

func (e *sketchEntry) total() (sum int64) {
	for _, n := range e.counts {
		sum += n
	}
	return sum
}

// sample notes that so many events have happened, and says which to add: the one at index first
// and every stride-th after it, each with stride times its weight.
func (t *sketch) sample(events int) (first, stride int) {
	seen := t.seen.Add(int64(events))
	if seen <= t.exact {
		return 0, 1
	}
	stride = int(min(maxStride, 2*seen/t.exact))
	return rand.IntN(stride), stride
}

// record counts a single event.
func (t *sketch) record(key []byte, now limiter.Micros) {
	if first, stride := t.sample(1); first == 0 {
		t.add(key, int64(stride), now)
	}
}

func (t *sketch) add(key []byte, weight int64, now limiter.Micros) {
	t.advance(now)
	index := maphash.Bytes(t.seed, key) % sketchSets
	if len(key) > shortKeyBytes {
		index %= longKeySets
	}
	set := &t.sets[index]
	t.mu.Lock()
	defer t.mu.Unlock()
	span, smallest := t.span.Load()%sketchSpans, &set[0]
	for i := range set {
		if string(set[i].key) == string(key) {
			set[i].counts[span] = min(set[i].counts[span]+weight, maxSpanCount)
			return
		}
		if set[i].total() < smallest.total() {
			smallest = &set[i]
		}
	}
	for i := range smallest.counts {
		worn := min(weight, smallest.counts[i])
		smallest.counts[i], weight = smallest.counts[i]-worn, weight-worn
	}
	if weight > 0 {
		smallest.key, smallest.counts[span] = append(smallest.key[:0], key...), min(weight, maxSpanCount)
	}
}

// advance forgets the spans that have fallen out of the last minute.
func (t *sketch) advance(now limiter.Micros) {
	span := int64(now / sketchSpan)
	if span <= t.span.Load() {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for next := max(t.span.Load(), span-sketchSpans) + 1; next <= span; next++ {
		for set := range t.sets {
			for way := range sketchWays {
				t.sets[set][way].counts[next%sketchSpans] = 0
			}
		}
		t.span.Store(next)
		t.seen.Store(0)
	}
}

// counts returns every key that has a count.
func (t *sketch) counts(now limiter.Micros) map[string]int64 {
	t.advance(now)
	t.mu.Lock()
	defer t.mu.Unlock()
	found := map[string]int64{}
	for set := range t.sets {
		for _, e := range &t.sets[set] {
			if count := e.total(); count > 0 {
				found[string(e.key)] = count
			}
		}
	}
	return found
}
