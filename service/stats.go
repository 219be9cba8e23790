package service

import (
	"sync/atomic"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
)

// Stats counts what a service has answered.
type Stats struct {
	allowed, denied [limiter.Algorithms]atomic.Uint64
	banned          atomic.Uint64
	failures        [limiter.Statuses]atomic.Uint64
}

// Decisions returns how many charges an algorithm has allowed and denied. In a denied group,
// a limiter that would have passed counts as neither, and a shadow limit never counts.
func (s *Stats) Decisions(a limiter.Algorithm) (allowed, denied uint64) {
	return s.allowed[a].Load(), s.denied[a].Load()
}

// Banned returns how many checks and acquisitions a ban has denied.
func (s *Stats) Banned() uint64 { return s.banned.Load() }

// Failures returns how many ops or groups ended in the given status.
func (s *Stats) Failures(status limiter.Status) uint64 { return s.failures[status].Load() }

// decides reports whether an op admits or denies a caller.
func decides(op *limiter.Op) bool { return op.Kind == limiter.Check || op.Kind == limiter.Acquire }

// countAllowedChecks counts the plain allowed checks that a batch starts with, which are all of most
// batches. It returns how many there are.
func countAllowedChecks(b *engine.Batch, allowed *[limiter.Algorithms]uint32) int {
	results := b.Results[:len(b.Ops)]
	for i := range results {
		op, result := &b.Ops[i], &results[i]
		if op.Kind != limiter.Check || op.More || op.Rule.Variant != 0 || result.Status != limiter.OK || !result.Allowed {
			return i
		}
		allowed[op.Rule.Algorithm]++
	}
	return len(results)
}

// count adds up a batch's outcomes first, so that shared memory is written once for each batch.
func (s *Stats) count(b *engine.Batch) {
	var allowed, denied [limiter.Algorithms]uint32
	var end int
	for start := countAllowedChecks(b, &allowed); start < len(b.Ops); start = end {
		end = start + limiter.GroupLen(b.Ops[start:])
		switch op, status := &b.Ops[start], b.Results[start].Status; {
		case op.Rule.Variant&limiter.Shadow != 0:
		case status != limiter.OK:
			s.failures[status].Add(1)
		case !decides(op):
		case end == start+1 && b.Results[start].Allowed:
			allowed[op.Rule.Algorithm]++
		default:
			passed := limiter.GroupAllowed(b.Ops[start:end], b.Results[start:end])
			for i := start; i < end; i++ {
				if !b.Results[i].Allowed {
					denied[b.Ops[i].Rule.Algorithm]++
				} else if passed {
					allowed[b.Ops[i].Rule.Algorithm]++
				}
			}
		}
	}
	for a := range limiter.Algorithms {
		if allowed[a] > 0 {
			s.allowed[a].Add(uint64(allowed[a]))
		}
		if denied[a] > 0 {
			s.denied[a].Add(uint64(denied[a]))
		}
	}
}
