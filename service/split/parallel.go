package split

import (
	"sync"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
)

// spanningCalls returns where each call starts whose ops may be in several places.
func spanningCalls[P comparable](router Router[P], ops []limiter.Op) (starts []int) {
	var end int
	for start := 0; start < len(ops); start = end {
		end = start + CallLen(ops[start:])
		if maySpan(router, ops[start:end]) {
			starts = append(starts, start)
		}
	}
	return starts
}

// inParallel is for a batch with several spanning calls, which would take two round trips each.
// Only calls that are linked by their keys keep their order, and the others run at the same time.
func inParallel[P comparable](router Router[P], b *engine.Batch, spanning []int) {
	// Each set with a spanning call is a batch of its own, and all other sets share one.
	sets, rest := linkedOps(b), new(buffers)
	batches := map[int]*buffers{}
	for _, start := range spanning {
		batches[sets.find(start)] = new(buffers)
	}
	for i := range b.Ops {
		batch := batches[sets.find(i)]
		if batch == nil {
			batch = rest
		}
		batch.Ops, batch.origins = append(batch.Ops, b.Ops[i]), append(batch.origins, i)
	}
	b.PrepareResults()
	run := func(batch *buffers) {
		inOrder(router, &batch.Batch)
		for i, origin := range batch.origins {
			b.Results[origin] = batch.Results[i]
		}
	}
	var running sync.WaitGroup
	for _, batch := range batches {
		running.Go(func() { run(batch) })
	}
	if len(rest.Ops) > 0 {
		run(rest)
	}
	running.Wait()
}

// disjointSets has, for each op, another of its set, or the op itself if that stands for the set.
type disjointSets []int

// linkedOps puts ops in one set if they share a call or a key.
func linkedOps(b *engine.Batch) disjointSets {
	sets, lastWith := make(disjointSets, len(b.Ops)), map[string]int{}
	for start := 0; start < len(b.Ops); {
		end := start + CallLen(b.Ops[start:])
		for i := start; i < end; i++ {
			sets[i] = start
			if earlier, ok := lastWith[string(b.Ops[i].Key)]; ok {
				sets[sets.find(earlier)] = start
			}
			lastWith[string(b.Ops[i].Key)] = i
		}
		start = end
	}
	return sets
}

func (s disjointSets) find(i int) int {
	for s[i] != i {
		s[i] = s[s[i]]
		i = s[i]
	}
	return i
}
