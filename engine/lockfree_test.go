package engine_test

import (
	"fmt"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
)

const (
	// hotKey has 17 bytes, so that it does not fit a table that is Full.
	hotKey   = "user:000000000000"
	otherKey = "other"
)

// parking is an operation to park at each of its steps in turn.
type parking struct {
	name string
	// before runs first, one op at a time.
	before []op
	// ops is what the parked goroutine does; without any, it sweeps the hot key's shard.
	ops []op
	// full leaves the shard no room for the record that ops need.
	full bool
	// rivals run while it is parked, and once more afterwards to show what state is left.
	rivals [][]op
}

func limiterParkings(algorithm limiter.Algorithm) []parking {
	r := newRule(algorithm, 8, limiter.Minute)
	one, two, far := check(hotKey, r, 1), check(hotKey, r, 2), check(otherKey, r, 1)
	identified, sibling := withID(two, "a", limiter.Minute), check(hotKey, newRule(algorithm, 8, limiter.Hour), 1)
	lowered, locking := check(hotKey, newRule(algorithm, 6, limiter.Minute), 1), check(hotKey, r, 8)
	locking.Block = limiter.Hour
	refund := settle(hotKey, r, "a", 0)
	plain := [][]op{{one}, {peek(hotKey, r)}, {sibling}}
	var fifteen []op
	for i := range micros(limiter.MaxLimitersPerKey - 1) {
		fifteen = append(fifteen, check(hotKey, newRule(algorithm, 8, limiter.Hour+1+i), 1))
	}
	resetting := [][]op{{reset(hotKey)}, {one}}
	grouped := [][]op{{peek(otherKey, r)}, group(far, one), {one}}
	bothIdentified := group(identified, withID(far, "a", limiter.Minute))

	return []parking{
		{name: "new key", ops: []op{two}, rivals: plain},
		{name: "existing key", before: []op{one}, ops: []op{two}, rivals: plain},
		{name: "last unit", before: []op{check(hotKey, r, 7)}, ops: []op{one}, rivals: plain},
		{name: "new limit", before: []op{one}, ops: []op{lowered}, rivals: plain},
		{name: "lock", before: []op{one}, ops: []op{locking}, rivals: plain},
		{name: "id", before: []op{one}, ops: []op{identified}, rivals: [][]op{{one}, {identified}, {refund}}},
		{name: "settle", before: []op{identified}, ops: []op{refund}, rivals: [][]op{{one}, {refund}}},
		{name: "group of new keys", ops: group(two, far), rivals: grouped},
		{name: "group", before: []op{one, far}, ops: group(two, far), rivals: grouped},
		{name: "group with an id", before: []op{one, far}, ops: bothIdentified, rivals: [][]op{{far}, bothIdentified, {refund}}},
		{name: "group that only reads", before: []op{one, far}, ops: group(check(hotKey, r, 0), check(otherKey, r, 0)), rivals: grouped},
		{name: "reset", before: []op{identified, sibling}, ops: []op{reset(hotKey)}, rivals: [][]op{{one}, {sibling}, {identified}}},
		{name: "reset meets a new limiter", before: []op{one}, ops: []op{reset(hotKey)}, rivals: [][]op{{sibling}, {peek(hotKey, r)}}},
		{name: "clear", before: []op{one}, ops: []op{{Kind: limiter.Clear, Key: one.Key, Rule: r}}, rivals: plain},
		{name: "charge meets an adjustment", before: []op{two}, ops: []op{one}, rivals: [][]op{{one}, {adjustBy(hotKey, r, -1)}}},
		{name: "last limiter of a key", before: fifteen, ops: []op{one}, rivals: [][]op{{sibling}}},
		{name: "growing", before: []op{one}, full: true, ops: []op{sibling}, rivals: plain},
		{name: "growing meets a reset", before: []op{one}, full: true, ops: []op{sibling}, rivals: resetting},
		{name: "sweeping", before: []op{one, sibling}, rivals: plain},
		{name: "sweeping meets a reset", before: []op{one, sibling}, rivals: resetting},
	}
}

func leaseParkings() []parking {
	a, b, c := acquire(hotKey, 2, "a", limiter.Minute), acquire(hotKey, 2, "b", limiter.Minute), acquire(hotKey, 2, "c", limiter.Minute)
	rivals := [][]op{{c}, {release(hotKey, "a")}}
	return []parking{
		{name: "new key", ops: []op{a}, rivals: rivals},
		{name: "last unit", before: []op{a}, ops: []op{b}, rivals: rivals},
		{name: "release", before: []op{a, b}, ops: []op{release(hotKey, "a")}, rivals: rivals},
		{name: "sweeping", before: []op{a}, rivals: rivals},
	}
}

// upheaval is what else happens while a goroutine is parked. It may return something to
// wait for once that has been released.
type upheaval struct {
	name  string
	start func(h *history) (wait func())
}

var upheavals = []upheaval{
	{"rivals only", func(*history) func() { return nil }},
	{"shard grows", func(h *history) func() {
		growHotShard(h)
		return nil
	}},
	{"shard is swept", func(h *history) func() {
		sweepHotShard(h)
		return nil
	}},
	{"shard of the ID is swept", func(h *history) func() {
		h.e.SweepShardOfID(&engine.Batch{}, hotKey, "a")
		return nil
	}},
	{"key expires and is swept", func(h *history) func() {
		h.advance(limiter.Day)
		sweepHotShard(h)
		return nil
	}},
}

func growHotShard(h *history) {
	for table, next := h.e.TableOf(hotKey), neighbours(h.e, hotKey); h.e.TableOf(hotKey) == table; {
		h.do(check(next(), newRule(limiter.Token, 1, limiter.Day+micros(h.clock)), 1)) // A window that is new, for a new record.
	}
}

func sweepHotShard(h *history) {
	table := h.e.TableOf(hotKey)
	sweepShard(h.e, hotKey)
	require.NotSame(h, table, h.e.TableOf(hotKey))
}

// flushing starts a Flush, which cannot return while a goroutine is parked, and goes on once it has taken effect.
func flushing(h *history) (wait func()) {
	b, done := engine.Batch{Ops: []op{{Kind: limiter.Flush}}}, make(chan struct{})
	end, sequences := h.begin(0, b.Ops), h.e.Sequence()
	go func() {
		defer close(done)
		h.e.Execute(&b, engine.Mode{Journal: true})
	}()
	for h.e.Sequence() == sequences {
		runtime.Gosched()
	}
	return func() {
		<-done
		end(&b)
	}
}

// stage returns an engine in which the hot key's shard has an expired record, a live one and the parking's own.
func (p *parking) stage(t *testing.T) *history {
	h := newHistory(t)
	next := neighbours(h.e, hotKey)
	h.do(check(next(), newRule(limiter.Token, 1, limiter.Second), 1))
	h.do(check(next(), newRule(limiter.Token, 1, limiter.Hour), 1))
	h.advance(limiter.Minute + 20*limiter.Second)
	for _, o := range p.before {
		h.do(o)
	}
	if p.ops != nil && !p.full {
		h.e.SweepShardOfID(&engine.Batch{}, hotKey, "a") // A table that was rebuilt has room for an ID.
		growHotShard(h)                                  // With room to spare, no rebuild comes to the rescue of a stale write.
	}
	for p.full && !h.e.TableOf(hotKey).Full() {
		h.do(check(next(), newRule(limiter.Token, 1, limiter.Hour), 1))
	}
	return h
}

// parkAt reports whether the operation has that many steps.
func (p *parking) parkAt(t *testing.T, steps int, u upheaval) (parked bool) {
	h := p.stage(t)
	table := h.e.TableOf(hotKey)
	step := stepwise(func(b *engine.Batch) {
		if p.ops == nil {
			h.e.SweepShard(b, hotKey)
		} else {
			h.execute(b, p.ops)
		}
	})
	for range steps {
		if !step() {
			if p.full || p.ops == nil {
				require.NotSame(t, table, h.e.TableOf(hotKey), "the operation was meant to rebuild its shard")
			}
			return false
		}
	}
	wait := u.start(h)
	for _, ops := range p.rivals {
		h.do(ops...)
	}
	for n := 0; step(); n++ {
		require.Less(t, n, maxSteps, "the released goroutine does not finish")
	}
	if wait != nil {
		wait()
	}
	for _, ops := range p.rivals {
		h.do(ops...)
	}
	h.requireLinearizable(fmt.Sprint("parked at step ", steps))
	return true
}

func TestOthersFinishWhileOneGoroutineIsParked(t *testing.T) {
	parked := everything
	if testing.Short() {
		parked = []limiter.Algorithm{limiter.Fixed, limiter.Leases}
	}
	for _, algorithm := range parked {
		parkings, upheavals := leaseParkings(), upheavals
		if algorithm != limiter.Leases {
			parkings = limiterParkings(algorithm)
		}
		if algorithm == limiter.Token { // Flush takes far longer than the rest, and is blind to algorithms.
			upheavals = slices.Concat(upheavals, []upheaval{{"flush", flushing}})
		}
		for _, p := range parkings {
			for _, u := range upheavals {
				t.Run(fmt.Sprint(algorithm, "/", p.name, "/", u.name), func(t *testing.T) {
					t.Parallel()
					steps := 1
					for p.parkAt(t, steps, u) {
						steps++
					}
					require.Greater(t, steps, 3, "the pause hook is hardly called")
				})
			}
		}
	}
}

// A helper that has seen a transaction's mark is parked, while the owner ends that transaction
// and begins another on the same records.
func TestLateHelperMeetsAReusedTransaction(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	r := newRule(limiter.Token, 8, limiter.Minute)
	both := group(check(hotKey, r, 1), check(otherKey, r, 1))
	start := func(h *history, steps int, ops []op) (step func() bool, parked bool) {
		step, parked = stepwise(func(b *engine.Batch) { h.execute(b, ops) }), true
		for i := 0; i < steps && parked; i++ {
			parked = step()
		}
		return step, parked
	}
	finish := func(step func() bool) {
		for n := 0; step(); n++ {
			require.Less(t, n, maxSteps)
		}
	}
	mostTxns := 0
	for ownerSteps, ownerParked := 1, true; ownerParked; ownerSteps++ {
		for choice := range 12 * 4 {
			helperSteps, nextSteps := choice/4, ownerSteps-choice%4
			h := newHistory(t)
			h.do(both...)
			var owner func() bool
			owner, ownerParked = start(h, ownerSteps, both)
			helper, _ := start(h, helperSteps, []op{check(hotKey, r, 1)})
			finish(owner)
			next, _ := start(h, nextSteps, both)
			finish(helper)
			finish(next)
			h.do(both...)
			h.requireLinearizable(fmt.Sprint("parked at steps ", ownerSteps, ", ", helperSteps, " and ", nextSteps))
			mostTxns = max(mostTxns, h.e.Txns())
		}
	}
	require.Equal(t, 2, mostTxns, "a transaction is reused unless its helper is still at work")
}

// TestRandomInterleavings parks several goroutines at once, and lets a seeded scheduler
// choose which of them takes the next steps.
func TestRandomInterleavings(t *testing.T) {
	t.Parallel()
	traffic := smallFigures
	traffic.limiters, traffic.ids, traffic.maxCost, traffic.minCount = 3, 2, 2, 4
	for seed := range uint64(rounds(600)) {
		h, g := newHistory(t), newGenerator(traffic, seed)
		next := func() []op {
			for {
				if ops := g.next(h.e.Now()); ops[0].Kind != limiter.Flush && ops[0].Kind != limiter.SetWallOffset { // These take locks.
					return ops
				}
			}
		}
		var cut *engine.Cut
		for round := range 4 {
			h.advance(g.later(h.e.Now(), result{}) - h.e.Now())
			if round == 1 {
				cut = h.e.Cut()
			}
			interleave(h, g, [][]op{next(), next(), next(), pick(g, next(), []op{reset(g.target().key)})})
			h.do(next()...)
		}
		h.requireLinearizable(fmt.Sprint("seed ", seed))
		requireReplayable(t, h.e, scan(cut), h.steps)
	}
}

// interleave runs the calls and a sweep, a few steps of one at a time.
func interleave(h *history, g *generator, calls [][]op) {
	running := []func() bool{stepwise(func(b *engine.Batch) { h.e.SweepShard(b, g.target().key) })}
	for _, ops := range calls {
		running = append(running, stepwise(func(b *engine.Batch) { h.execute(b, ops) }))
	}
	for turns := 0; len(running) > 0; turns++ {
		if turns > maxSteps {
			h.Fatal("the goroutines keep each other from finishing")
		}
		i := g.IntN(len(running))
		for range g.between(1, 16) {
			if !running[i]() {
				running = slices.Delete(running, i, i+1)
				break
			}
		}
	}
}
