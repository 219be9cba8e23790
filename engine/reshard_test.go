package engine_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/slots"
)

func reshard(e *engine.Engine, c engine.SlotChange) result {
	return executeAt(e, 0, op{Kind: limiter.Reshard, Change: c.Append(nil)})
}

var applied, repeated, rejected = result{Allowed: true}, result{}, result{Status: limiter.Rejected}

// emptyShard returns an engine that owns nothing.
func emptyShard(t testing.TB, now micros) *engine.Engine {
	e := engine.New()
	e.Advance(now)
	require.Equal(t, applied, reshard(e, engine.SlotChange{Verb: engine.Adopt}))
	return e
}

// move takes slots through all stages, and returns the engines, which it may have reloaded on the way.
func move(t testing.TB, number uint64, r slots.Range, from, to *engine.Engine, midway func(*engine.Engine) *engine.Engine) (_, _ *engine.Engine) {
	require.Equal(t, applied, reshard(from, engine.SlotChange{Verb: engine.Freeze, Move: number, Slots: r, To: 7}))
	from = midway(from)
	for _, piece := range slices.Repeat(from.Export(r, 0), 2) {
		require.Equal(t, applied, reshard(to, engine.SlotChange{Verb: engine.Import, Move: number, Slots: r, Records: piece}))
		to = midway(to)
	}
	require.Equal(t, applied, reshard(to, engine.SlotChange{Verb: engine.Activate, Move: number, Slots: r}))
	require.Equal(t, applied, reshard(from, engine.SlotChange{Verb: engine.ReleaseSlots, Move: number, Slots: r}))
	return from, to
}

func undisturbed(e *engine.Engine) *engine.Engine { return e }

func slotOf(key string) slots.Range {
	slot := slots.Of([]byte(key))
	return slots.Range{From: slot, To: slot + 1}
}

// The shards' clocks are a whole number of every window apart, so their windows are aligned alike.
func TestKeysThatKeepMovingAnswerAsIfTheyHadStayed(t *testing.T) {
	t.Parallel()
	p := smallFigures
	p.tokenRefunds, p.limiters, p.ids = true, 8, 8
	p.minCount, p.maxCount, p.maxCost, p.minWindow, p.maxWindow, p.pace = 10, 60, 8, limiter.Minute, limiter.Minute, 60
	for seed := range rounds(10) {
		g, stayed := newGenerator(p, uint64(seed)), engine.New()
		here, there := engine.New(), emptyShard(t, 0)
		hereAhead, thereAhead := micros(0), pick(g, 0, 400*limiter.Day, -limiter.Hour)
		disturb := func(e *engine.Engine) *engine.Engine {
			switch g.IntN(4) {
			case 0:
				return reload(t, e)
			case 1:
				e.Sweep(limiter.NoGrowth, noRest)
			}
			return e
		}
		for i, now := 1, epoch; i < 600; i, now = i+1, g.later(now, result{}) {
			if ops := g.next(now); ops[0].Kind != limiter.SetWallOffset {
				require.Equal(t, execute(stayed, engine.Mode{At: now}, ops...), execute(here, engine.Mode{At: now + hereAhead}, ops...), "seed %d: %s", seed, describe(ops))
			}
			if i%40 == 20 {
				here.PlanMove(slots.All, 1)
			}
			if i%40 == 0 {
				here.Advance(now + hereAhead)
				there.Advance(now + thereAhead)
				there, here = move(t, uint64(i), slots.All, here, there, disturb)
				hereAhead, thereAhead = thereAhead, hereAhead
				require.Empty(t, allKeys(there, 0))
				require.Equal(t, there.Digest(), reload(t, there).Digest())
				there = disturb(there)
			}
		}
	}
}

func TestStagesOfAMoveAreFenced(t *testing.T) {
	from, to, r := engine.New(), emptyShard(t, epoch), slotOf(hotKey)
	hot, other := check(hotKey, slowRule(limiter.Token, 5), 1), check(otherKey, slowRule(limiter.Token, 5), 1)
	execute(from, atEpoch, hot, other)
	stage := func(verb engine.SlotVerb) engine.SlotChange {
		return engine.SlotChange{Verb: verb, Move: 3, Slots: r, To: 7}
	}
	require.Equal(t, rejected, reshard(from, stage(engine.ReleaseSlots)), "it is not frozen")
	require.Equal(t, rejected, reshard(to, stage(engine.Freeze)), "it is not owned")
	require.Equal(t, applied, reshard(from, stage(engine.Freeze)))
	require.Equal(t, repeated, reshard(from, stage(engine.Freeze)))
	require.Equal(t, []slots.Range{slots.All}, from.Ownership().Ranges())
	moved := result{Status: limiter.Moved, Limit: 7}
	require.Equal(t, []result{moved, moved}, execute(from, engine.Mode{ReadOnly: true}, group(other, hot)...))
	require.Equal(t, moved, executeAt(reload(t, from), 0, reset(hotKey)))

	importing := stage(engine.Import)
	importing.Records = from.Export(slots.All, 0)[0]
	require.Equal(t, rejected, reshard(to, importing), "it has a key of another slot")
	importing.Records = from.Export(r, 0)[0]
	require.Equal(t, applied, reshard(to, importing))
	require.Equal(t, result{Status: limiter.Moved}, executeAt(to, 0, hot))
	require.Equal(t, applied, reshard(to, stage(engine.Activate)))
	require.EqualValues(t, 3, executeAt(to, 0, hot).Remaining)
	require.Equal(t, repeated, reshard(to, importing))
	require.EqualValues(t, 2, executeAt(to, 0, hot).Remaining)

	before, cut := from.Digest(), from.Cut()
	require.Equal(t, applied, reshard(from, stage(engine.ReleaseSlots)))
	from.Sweep(limiter.NoGrowth, noRest)
	require.Equal(t, before, cut.Digest())
	from.Sweep(limiter.Roomy, noRest)
	require.Equal(t, 1, from.Records())
	executeAt(from, 0, op{Kind: limiter.Flush})
	require.Equal(t, []slots.Range{{To: r.From}, {From: r.To, To: slots.Count}}, from.Ownership().Ranges())
}

func TestAFewKeysThatHaveLeftAreSweptWhenTheMovesPauseOrMemoryIsShort(t *testing.T) {
	from, to := engine.New(), emptyShard(t, epoch)
	for i := range 50_000 {
		execute(from, atEpoch, check(fmt.Sprint(i), slowRule(limiter.Token, 5), 1))
	}
	strays := func() int { return from.Records() - len(allKeys(from, epoch)) }
	move(t, 1, slots.Range{To: 50}, from, to, undisturbed)
	left := strays()
	from.Sweep(limiter.Roomy, noRest)
	require.Greater(t, strays(), left/2)
	from.Sweep(limiter.Roomy, noRest)
	require.Zero(t, strays())

	move(t, 2, slots.Range{From: 50, To: 100}, from, to, undisturbed)
	from.Sweep(limiter.NoNewKeys, noRest)
	require.Zero(t, strays())
}

func TestAnEngineThatHasMissedMovesIsRealigned(t *testing.T) {
	e, hotSlot, otherSlot := engine.New(), slotOf(hotKey), slotOf(otherKey)
	hot, other := check(hotKey, slowRule(limiter.Token, 5), 1), check(otherKey, slowRule(limiter.Token, 5), 1)
	execute(e, atEpoch, hot, other)
	require.Equal(t, applied, reshard(e, engine.Realigning(4, []slots.Range{hotSlot})))
	e = reload(t, e)
	require.EqualValues(t, 3, executeAt(e, 0, hot).Remaining)
	require.Equal(t, result{Status: limiter.Moved}, executeAt(e, 0, other))
	require.Equal(t, repeated, reshard(e, engine.SlotChange{Verb: engine.Freeze, Move: 4, Slots: hotSlot}))

	require.Equal(t, applied, reshard(e, engine.Realigning(5, []slots.Range{hotSlot, otherSlot})))
	require.EqualValues(t, 4, executeAt(e, 0, other).Remaining, "a slot that is gained starts empty")
	require.Equal(t, applied, reshard(e, engine.SlotChange{Verb: engine.Freeze, Move: 6, Slots: hotSlot}))
	require.Equal(t, repeated, reshard(e, engine.Realigning(5, []slots.Range{slots.All})))
	require.Equal(t, limiter.Moved, executeAt(e, 0, hot).Status)
}

func TestNotesAndAdoption(t *testing.T) {
	e := engine.New()
	executeAt(e, epoch, check(hotKey, slowRule(limiter.Token, 5), 1))
	require.Equal(t, rejected, reshard(e, engine.SlotChange{Verb: engine.Adopt}), "it has a live key")
	require.Nil(t, e.Ownership())
	require.Equal(t, applied, reshard(e, engine.SlotChange{Verb: engine.SetNote, Note: []byte("a"), NoteVersion: 1}))
	require.Equal(t, rejected, reshard(e, engine.SlotChange{Verb: engine.SetNote, Note: []byte("b"), NoteVersion: 2}))
	require.Equal(t, applied, reshard(e, engine.SlotChange{Verb: engine.SetNote, Move: 1, Note: []byte("c"), NoteVersion: 2}))
	require.Equal(t, rejected, reshard(e, engine.SlotChange{Verb: engine.Adopt, Slots: slots.All}), "it has a note")
	require.Equal(t, e.Ownership(), reload(t, e).Ownership())
	require.Equal(t, "c", string(e.Ownership().Note))
	require.True(t, e.Ownership().Owns(0))
}

func TestPlannedExportHasLateKeysAndBoundedPieces(t *testing.T) {
	c := caller{e: engine.New()}
	fill := func(from, to int) {
		for key := from; key < to; key++ {
			c.do(atEpoch, check(userKey(key), slowRule(limiter.Fixed, 5), 1))
		}
	}
	fill(0, 20_000)
	first, bytes := c.e.PlanMove(slots.All, 15_000)
	require.InEpsilon(t, slots.Count*3/4, first.Len(), 0.05)
	require.InEpsilon(t, 15_000*38, bytes, 0.05)
	fill(20_000, 21_000)
	pieces := c.e.Export(first, 0)
	require.InEpsilon(t, 256<<10, len(pieces[0]), 0.01)
	from, to := move(t, 1, first, c.e, emptyShard(t, epoch), undisturbed)
	require.Len(t, slices.Concat(allKeys(from, 0), allKeys(to, 0)), 21_000)

	from.Restrict(slots.All)
	require.NoError(t, from.Merge(to, slots.All))
	require.Nil(t, from.Ownership())
	require.Len(t, allKeys(from, 0), 21_000)
	from.Restrict(first)
	require.Equal(t, allKeys(to, 0), allKeys(reload(t, from), 0))
}

func TestMovedWindowKeepsItsWallTimeIfTheClocksAgree(t *testing.T) {
	for ahead, want := range map[micros]micros{300 * limiter.Millisecond: limiter.Hour - 300*limiter.Millisecond, limiter.Minute: limiter.Hour} {
		from, to, o := engine.New(), emptyShard(t, epoch-limiter.Day+ahead), check(hotKey, newRule(limiter.Fixed, 1, limiter.Hour), 1)
		executeAt(to, 0, op{Kind: limiter.SetWallOffset, Offset: limiter.Day})
		executeAt(from, epoch, o)
		move(t, 1, slotOf(hotKey), from, to, undisturbed)
		require.Equal(t, want, executeAt(to, 0, o).Wait)
	}
}

func FuzzReshard(f *testing.F) {
	samples(func(_ []op, _ []result, e *engine.Engine) {
		f.Add((&engine.SlotChange{Verb: engine.Import, Move: 1, Slots: slots.All, Records: slices.Concat(e.Export(slots.All, 0)...)}).Append(nil))
	})
	f.Fuzz(func(t *testing.T, change []byte) {
		e := emptyShard(t, epoch+limiter.Minute)
		requireSound(t, e, execute(e, atEpoch, op{Kind: limiter.Reshard, Change: change}))
	})
}
