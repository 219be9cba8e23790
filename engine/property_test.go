package engine_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
)

var everything = append(slices.Clone(algorithms), limiter.Leases)

var smallFigures = profile{
	name: "small figures", seeds: 30, ops: 600, algorithms: everything, keys: 2, limiters: 4, ids: 4,
	minCount: 1, maxCount: 12, minWindow: limiter.Millisecond, maxWindow: 4 * limiter.Millisecond, pace: 10,
}

func profiles() []profile {
	whole := smallFigures
	whole.name, whole.seeds, whole.ops, whole.keys = "whole range", 60, 250, 3
	whole.maxCount, whole.maxWindow = limiter.MaxCount, limiter.MaxWindow

	everyday := smallFigures
	everyday.name, everyday.seeds = "everyday figures", 15
	everyday.maxCount, everyday.minWindow, everyday.maxWindow = 10_000, limiter.Second, limiter.Hour

	calendars := everyday
	calendars.name, calendars.seeds, calendars.calendars = "calendars", 6, true
	calendars.algorithms = []limiter.Algorithm{limiter.Fixed, limiter.Fixed, limiter.Token}
	calendars.minWindow, calendars.maxWindow = limiter.Hour, 40*limiter.Day

	pressure := smallFigures
	pressure.name, pressure.seeds, pressure.pressure, pressure.pace = "memory pressure", 15, true, 30

	crowded := everyday
	crowded.name, crowded.seeds, crowded.ops, crowded.keys, crowded.limiters = "crowded key", 4, 400, 1, 40
	crowded.minCount, crowded.maxCost, crowded.pace = 100, 20, 200

	logs := profile{
		name: "long logs", seeds: 2, ops: 3000, algorithms: []limiter.Algorithm{limiter.Log}, keys: 1, limiters: 1, ids: 300,
		minCount: 1500, maxCount: 6000, maxCost: 20, minWindow: limiter.Second, maxWindow: limiter.Minute, pace: 700, calm: true,
	}
	pools := logs
	pools.name, pools.algorithms, pools.ops = "large pools", []limiter.Algorithm{limiter.Leases}, 1500
	pools.minCount, pools.maxCount, pools.minWindow = 200, 1500, 20*limiter.Second

	return []profile{smallFigures, whole, everyday, calendars, pressure, crowded, logs, pools}
}

// trial runs the same random calls on the model and on two engines, one of which is
// also swept, grown and reloaded at random moments.
type trial struct {
	*testing.T
	*generator
	model            *model
	quiet, disturbed *engine.Engine
	// batch is reused, as a connection's is, so whatever one op leaves in it meets the next.
	batch   engine.Batch
	history []func() string
	// seen counts the outcomes, to show that the traffic reaches them.
	seen map[outcome]int
}

type outcome struct {
	kind    limiter.Kind
	status  limiter.Status
	allowed bool
}

func TestEngineAgreesWithModel(t *testing.T) {
	t.Parallel()
	seen := map[outcome]int{}
	unfinished := 0
	for _, p := range profiles() {
		for seed := range rounds(p.seeds) {
			unfinished++
			p.v1 = seed%3 == 1
			t.Run(fmt.Sprint(p.name, "/", seed), func(t *testing.T) {
				newTrial(t, p, seed, seen).run()
				unfinished--
			})
		}
	}
	if unfinished > 0 || testing.Short() {
		return // Some trials failed or were left out.
	}
	for _, o := range []outcome{
		{limiter.Check, limiter.OK, true}, {limiter.Check, limiter.OK, false}, {limiter.Check, limiter.CostDiffers, false},
		{limiter.Check, limiter.TooManyLimiters, false}, {limiter.Check, limiter.OutOfMemory, false}, {limiter.Check, limiter.ReadOnly, false},
		{limiter.Peek, limiter.OK, true}, {limiter.Peek, limiter.OK, false},
		{limiter.Settle, limiter.OK, true}, {limiter.Settle, limiter.OK, false}, {limiter.Settle, limiter.UnknownID, false},
		{limiter.Acquire, limiter.OK, true}, {limiter.Acquire, limiter.OK, false}, {limiter.Acquire, limiter.OutOfMemory, false},
		{limiter.Release, limiter.OK, true}, {limiter.Release, limiter.OK, false},
		{limiter.Reset, limiter.OK, true}, {limiter.Reset, limiter.OK, false}, {limiter.Flush, limiter.OK, true},
		{limiter.Adjust, limiter.OK, true}, {limiter.Adjust, limiter.OK, false}, {limiter.Adjust, limiter.OutOfMemory, false},
		{limiter.Clear, limiter.OK, true}, {limiter.Clear, limiter.OK, false}, {limiter.SetWallOffset, limiter.OK, true},
	} {
		require.GreaterOrEqual(t, seen[o], 20, "the traffic hardly reaches %+v", o)
	}
}

func newTrial(t *testing.T, p profile, seed int, seen map[outcome]int) *trial {
	return &trial{
		T: t, generator: newGenerator(p, uint64(seed)), model: newModel(p.version()),
		quiet: engine.NewAt(p.version()), disturbed: engine.NewAt(p.version()), seen: seen,
	}
}

// The model cannot say how much of a late refund a token bucket grants, but it must not depend on
// how the bucket has been stored.
func TestTokenRefundsDoNotDependOnSweepsOrSnapshots(t *testing.T) {
	t.Parallel()
	p := smallFigures
	p.algorithms, p.tokenRefunds, p.limiters, p.ids = []limiter.Algorithm{limiter.Token}, true, 2, 12
	p.minCount, p.maxCount, p.maxCost, p.pace = 20, 100, 8, 60
	for seed := range rounds(6) {
		g, quiet, disturbed := newGenerator(p, uint64(seed)), engine.New(), engine.New()
		for i, now := 0, epoch; i < 1000; i, now = i+1, g.later(now, result{}) {
			mode, ops := engine.Mode{At: now}, g.next(now)
			require.Equal(t, execute(quiet, mode, ops...), execute(disturbed, mode, ops...))
			sweepShard(disturbed, g.target().key)
			if i%25 == 0 {
				disturbed = reload(t, disturbed)
				require.Equal(t, quiet.Digest(), disturbed.Digest())
			}
		}
	}
}

func (tr *trial) run() {
	defer func() {
		if tr.Failed() {
			var calls []string
			for _, call := range tr.history[max(0, len(tr.history)-12):] {
				calls = append(calls, call())
			}
			tr.Log("last calls:\n" + strings.Join(calls, "\n"))
		}
	}()
	now, last := epoch+micros(tr.Int64N(int64(limiter.MaxWindow))), result{}
	for range tr.ops {
		now = tr.later(now, last)
		mode := tr.mode(now)
		ops := tr.next(max(mode.At, tr.model.now) + tr.model.wallOffset)
		results := tr.execute(mode, ops)
		last = limiter.Verdict(ops, results)
		tr.checkPromises(max(mode.At, tr.model.now), mode, ops, results)
		tr.disturb()
	}
	tr.compareState()
}

func (tr *trial) mode(now micros) engine.Mode {
	mode := engine.Mode{At: now, Journal: tr.oneIn(2)}
	switch tr.IntN(25) {
	case 0:
		mode.ReadOnly, mode.At = true, tr.later(now, result{})
	case 1:
		mode.At -= limiter.Hour // A caller whose clock is behind.
	}
	if tr.pressure {
		mode.Pressure = pick(tr.generator, limiter.Roomy, limiter.NoNewKeys, limiter.NoGrowth)
	}
	return mode
}

func (tr *trial) execute(mode engine.Mode, ops []op) []result {
	want := tr.model.execute(mode, ops)
	tr.seen[outcome{ops[0].Kind, want[0].Status, want[0].Allowed}]++
	tr.history = append(tr.history, func() string { return fmt.Sprintf("%+v %s => %+v", mode, describe(ops), want) })
	require.NoError(tr, limiter.ValidateGroup(ops))
	tr.batch.Ops = ops
	for _, e := range []*engine.Engine{tr.quiet, tr.disturbed} {
		if e.Execute(&tr.batch, mode); !slices.Equal(want, tr.batch.Results) {
			tr.Fatalf("got %+v, want %+v (disturbed: %t)", tr.batch.Results, want, e == tr.disturbed)
		}
	}
	return want
}

// checkPromises holds the engine, without the model, to the times in the reply to a check.
func (tr *trial) checkPromises(now micros, mode engine.Mode, ops []op, results []result) {
	if ops[0].Kind != limiter.Check || ops[0].ID != nil || ops[0].DryRun || mode.ReadOnly || results[0].Status != limiter.OK {
		return
	}
	for i, r := range results {
		peekAfter := func(millis int64) result {
			at := now + micros(millis)*limiter.Millisecond
			o := tr.again(ops[i:i+1], at+tr.model.wallOffset)[0]
			o.Kind, o.More = limiter.Peek, false
			return execute(tr.disturbed, engine.Mode{At: at, ReadOnly: true}, o)[0]
		}
		if wait := r.Wait.Ceil(limiter.Millisecond); !r.Allowed && r.Wait != limiter.Never && r.Wait < limiter.MaxWait {
			if peekAfter(wait-1).Allowed || !peekAfter(wait).Allowed {
				tr.Fatalf("op %d does not first pass after wait_ms %d", i, wait)
			}
		}
		if full := r.Reset.Ceil(limiter.Millisecond); r.Reset < limiter.MaxWait {
			if full > 0 && peekAfter(full-1).Remaining == r.Limit || peekAfter(full).Remaining != r.Limit {
				tr.Fatalf("op %d is not first back at its limit after reset_ms %d", i, full)
			}
		}
	}
}

func (tr *trial) disturb() {
	e, key := tr.disturbed, tr.target().key
	switch roll := tr.IntN(600); {
	case roll < 60:
		sweepShard(e, key)
	case roll < 90:
		tr.compareUsage(key)
	case roll < 94:
		tr.grow(key)
	case roll < 96:
		e.Sweep(pick(tr.generator, limiter.Roomy, limiter.NoNewKeys), func() {})
		tr.compareState()
	case roll < 98:
		tr.disturbed = reload(tr, e)
		tr.compareState()
	case roll < 99:
		require.Equal(tr, tr.quiet.Digest(), e.Cut().Digest())
	}
}

// grow adds keys to a shard until it is rebuilt, and then resets them.
func (tr *trial) grow(key string) {
	e := tr.disturbed
	var resets []op
	for table, next := e.TableOf(key), neighbours(e, key); e.TableOf(key) == table; {
		resets = append(resets, reset(next()))
		executeAt(e, 0, check(string(resets[len(resets)-1].Key), newRule(limiter.Token, 1, limiter.Hour), 1))
	}
	execute(e, engine.Mode{}, resets...)
}

func (tr *trial) compareState() {
	require.Equal(tr, tr.model.now, tr.disturbed.Now())
	require.Equal(tr, tr.quiet.Digest(), tr.disturbed.Digest(), "digest")
	var keys []string
	for name, l := range tr.model.limiters {
		if l.live(tr.model.now) {
			keys = append(keys, name.key)
		}
	}
	slices.Sort(keys)
	require.Equal(tr, slices.Compact(keys), allKeys(tr.disturbed, 0))
}

func (tr *trial) compareUsage(key string) {
	at := tr.later(tr.model.now, result{})
	names, usages := tr.model.liveUnder(key, at), tr.disturbed.Inspect([]byte(key), at)
	require.Len(tr, usages, len(names))
	for i, name := range names {
		l, got := tr.model.limiters[name].at(at), usages[i]
		full := waitUntil(at, l.rested)
		if !tr.v1 {
			require.GreaterOrEqual(tr, int(got.IDs), len(l.receipts))
			require.Equal(tr, got.IDs == 0, len(l.receipts) == 0)
			got.IDs = 0
		}
		require.EqualExportedValues(tr, limiter.Usage{
			Algorithm: name.algorithm, Window: name.window, Calendar: name.calendar, Variant: name.variant, Phase: name.phase,
			Limit: l.rule.Limit, Capacity: l.rule.Capacity, Used: l.used(at).Uint64(),
			Reset: full, Locked: max(0, l.lockedUntil-at), Expires: max(full, l.remembersUntil()-at),
			IDsExpire: max(0, l.remembersUntil()-at),
		}, got)
		var leases []limiter.Lease
		for _, c := range l.charges {
			if c.lease != "" {
				leases = append(leases, limiter.Lease{ID: c.lease, Cost: c.cost, Ends: c.ends - at})
			}
		}
		require.Len(tr, leases, got.LeaseCount())
		require.ElementsMatch(tr, leases, slices.Collect(got.AllLeases()))
	}
}
