// Package split executes a batch whose ops are decided in different places: on several shards,
// or some in this region and some at home. Ops on one key keep their order, and those for one
// place share a round trip. A group that spans places cannot be atomic, and is decided in two steps (span.go).
package split

import (
	"sync"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
)

// Router knows where ops are decided. P is whatever it names a place by.
type Router[P comparable] interface {
	Place(op *limiter.Op) P
	// MayPart reports whether a call's ops, which have one place now, can have several by the time
	// they run. Such a call may then wait for one key while later calls pass it on its others.
	MayPart(call []limiter.Op) bool
	// Run executes ops that all belong to one place, and fills b.Results. Runs for different
	// places are concurrent.
	Run(place P, b *engine.Batch)
}

// Execute runs b.Ops, of which there is at least one, and fills b.Results.
func Execute[P comparable](router Router[P], b *engine.Batch) {
	spanning := spanningCalls(router, b.Ops)
	if len(spanning) > 1 {
		inParallel(router, b, spanning)
	} else if place, ok := onePlace(router, b.Ops); ok && len(spanning) == 0 {
		router.Run(place, b)
	} else {
		inOrder(router, b)
	}
}

// inOrder decides the calls that may span places one after another, and those between them in rounds.
func inOrder[P comparable](router Router[P], b *engine.Batch) {
	b.PrepareResults()
	r := round[P]{router: router, results: b.Results}
	var end int
	for start := 0; start < len(b.Ops); start = end {
		end = start + CallLen(b.Ops[start:])
		if !maySpan(router, b.Ops[start:end]) {
			place := router.Place(&b.Ops[start])
			for i := start; i < end; i++ {
				r.add(place, &b.Ops[i], i)
			}
			continue
		}
		r.run()
		span(router, b.Ops[start:end], b.Results[start:end])
	}
	r.run()
}

// CallLen returns how many ops the group at the start of ops has, with the shadow limits that
// depend on its verdict.
func CallLen(ops []limiter.Op) int {
	n := limiter.GroupLen(ops)
	for n < len(ops) && ops[n].Kind == limiter.Check && ops[n].Rule.Variant&limiter.Shadow != 0 && !ops[n].Standalone {
		n++
	}
	return n
}

func maySpan[P comparable](router Router[P], call []limiter.Op) bool {
	if len(call) == 1 {
		return false
	}
	_, ok := onePlace(router, call)
	return !ok || router.MayPart(call)
}

func onePlace[P comparable](router Router[P], ops []limiter.Op) (place P, ok bool) {
	place = router.Place(&ops[0])
	for i := 1; i < len(ops); i++ {
		if router.Place(&ops[i]) != place {
			return place, false
		}
	}
	return place, true
}

// round is ops on their way to their places, all at once.
type round[P comparable] struct {
	router  Router[P]
	results []limiter.Result
	shares  []share[P]
}

// share is the ops of a round that go to one place.
type share[P comparable] struct {
	place P
	*buffers
}

type buffers struct {
	engine.Batch
	// origins has, for each op, the index that its result goes to.
	origins []int
}

var spareBuffers = sync.Pool{New: func() any { return new(buffers) }}

// add copies an op into the round, and returns the copy.
func (r *round[P]) add(place P, op *limiter.Op, origin int) *limiter.Op {
	at := 0
	for at < len(r.shares) && r.shares[at].place != place {
		at++
	}
	if at == len(r.shares) {
		r.shares = append(r.shares, share[P]{place, spareBuffers.Get().(*buffers)})
	}
	s := &r.shares[at]
	s.Ops, s.origins = append(s.Ops, *op), append(s.origins, origin)
	return &s.Ops[len(s.Ops)-1]
}

// run executes the ops that were added, stores their results, and empties the round.
func (r *round[P]) run() {
	var running sync.WaitGroup
	for i, s := range r.shares {
		// The part of a group that is added last ends it.
		s.Ops[len(s.Ops)-1].More = false
		if i == len(r.shares)-1 {
			r.router.Run(s.place, &s.Batch)
		} else {
			running.Go(func() { r.router.Run(s.place, &s.Batch) })
		}
	}
	running.Wait()
	for _, s := range r.shares {
		for i, origin := range s.origins {
			r.results[origin] = s.Results[i]
		}
		s.Ops, s.origins = s.Ops[:0], s.origins[:0]
		spareBuffers.Put(s.buffers)
	}
	r.shares = r.shares[:0]
}
