package memory

import (
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"time"

	"github.com/limitkv/limitkv/internal/background"
)

// heap is one reading of the runtime's figures, in bytes apart from cycles.
type heap struct {
	// live is what the last collection found, and scanned the part of it that has pointers.
	live, scanned, stacks uint64
	// objects is the live and the dead ones, and free the empty pages that are still resident.
	objects, free uint64
	// overhead is all else that the runtime holds: stacks, its own tables, and gaps between objects.
	overhead uint64
	// allocated and cycles are running totals.
	allocated, cycles uint64
}

func readHeap() heap {
	samples := []metrics.Sample{
		{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/heap:bytes"}, {Name: "/memory/classes/heap/stacks:bytes"},
		{Name: "/memory/classes/heap/objects:bytes"}, {Name: "/memory/classes/heap/free:bytes"},
		{Name: "/gc/heap/allocs:bytes"}, {Name: "/gc/cycles/total:gc-cycles"},
		{Name: "/memory/classes/total:bytes"}, {Name: "/memory/classes/heap/released:bytes"},
	}
	metrics.Read(samples)
	at := func(i int) uint64 { return samples[i].Value.Uint64() }
	h := heap{live: at(0), scanned: at(1), stacks: at(2), objects: at(3), free: at(4), allocated: at(5), cycles: at(6)}
	h.overhead = at(7) - at(8) - h.objects - h.free
	return h
}

func (h *heap) used() uint64 { return h.live + h.stacks }

// Data that takes overfullPercent of the limit cannot be kept within it by collecting. It is
// allowed one part in overfullGarbage of garbage, so that the collector rests.
const overfullPercent, overfullGarbage = 95, 8

// gcPercent allows garbage in proportion to what a collection costs, which is following
// pointers. Tables of packed records have none, and so carry little garbage. Near the limit
// it allows less, so that the next measurement comes before the limit does.
func (h *heap) gcPercent(limit uint64) int {
	// Go's heap goal is never below minHeap, and minGarbage keeps a small heap from being
	// collected all the time.
	const minHeap, minGarbage = 4 << 20, 16 << 20
	garbage := max(minGarbage, h.live/16, min(8*h.scanned, h.live))
	garbage = min(garbage, (limit-min(h.used(), limit))/4)
	if h.used() >= limit/100*overfullPercent {
		garbage = h.live / overfullGarbage
	}
	// Steps of five keep the setting, which stops the world for a moment, from changing often.
	return max(5, int(100*garbage/max(h.used(), minHeap))/5*5)
}

// runtimeLimit is the limit to give the runtime. One that what is live cannot meet would make it
// collect without pause, so some room for garbage is always left.
func (h *heap) runtimeLimit(limit uint64) int64 {
	const step = 1 << 20 // This setting also stops the world.
	return int64(max(limit, h.live+h.live/overfullGarbage+h.overhead+step) / step * step)
}

// pacer owns the collector's settings.
type pacer struct {
	percent int
	limit   int64
	// settled is the memory in use after the last forced collection, unless it has shrunk since.
	settled uint64
}

// step keeps the heap within limit, and returns a reading of it. If garbage has outrun the
// collector, it collects with the gate shut.
func (p *pacer) step(limit uint64, callers *background.Gate) heap {
	now := readHeap()
	// Data that cannot fit at all is no reason to collect without end.
	if now.objects+now.stacks > max(limit/100*catchUpPercent, p.settled+p.settled/4) {
		now = collectWithCallersPaused(callers)
		p.settled = now.used()
	}
	p.settled = min(p.settled, now.used())
	if percent := now.gcPercent(limit); percent != p.percent {
		p.percent = percent
		debug.SetGCPercent(percent)
	}
	if limit := now.runtimeLimit(limit); limit != p.limit {
		p.limit = limit
		debug.SetMemoryLimit(limit)
	}
	return now
}

// collectWithCallersPaused runs a collection during which no batch starts, and returns the heap after it.
func collectWithCallersPaused(callers *background.Gate) heap {
	open := callers.Shut()
	defer open()
	runtime.GC()
	return readHeap()
}

// tidier gives memory back to the system. A busy process collects by itself; one that is
// quiet, or short of memory, is made to if there is something to gain.
type tidier struct {
	// next is when to look again, and allocated the running total at the last look.
	next      time.Time
	allocated uint64
	// nextRecheck is when a quiet process that is short of memory may collect on the mere chance of a gain.
	nextRecheck time.Time
}

func (t *tidier) consider(g *Gauge, now *heap) {
	const lookEvery, quietBytes, minGain = time.Second, 4 << 20, 2 << 20
	began := time.Now()
	if began.Before(t.next) {
		return
	}
	quiet, short := now.allocated-t.allocated < quietBytes, g.Level() != Roomy
	t.next, t.allocated = began.Add(lookEvery), now.allocated
	gain := g.freed.Load() || now.objects+now.free > now.live+max(now.live/32, minGain)
	if quiet && gain || short && (gain || !quiet || began.After(t.nextRecheck)) {
		g.freed.Store(false)
		debug.FreeOSMemory()
		// A large heap takes a while, and this is to stay a small share of the time.
		took := time.Since(began)
		t.next, t.nextRecheck = time.Now().Add(max(lookEvery, 8*took)), time.Now().Add(100*took)
	}
}
