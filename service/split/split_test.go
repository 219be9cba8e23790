package split

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/clock/clocktest"
)

// places has an engine for each first letter of a key, from a to c.
type places struct {
	engines [3]*engine.Engine
	// beforeCharge runs when a batch that is no trial arrives. Any status but OK is the batch's
	// result, and an Uncertain one is executed all the same.
	beforeCharge func(place byte) limiter.Status
	trialStatus  [3]limiter.Status
	// moving makes every call of several ops one that may part.
	moving bool
}

func newPlaces() *places {
	return &places{engines: [3]*engine.Engine{engine.New(), engine.New(), engine.New()}}
}

func (*places) Place(op *limiter.Op) byte { return op.Key[0] - 'a' }

func (p *places) MayPart([]limiter.Op) bool { return p.moving }

func (p *places) Run(place byte, b *engine.Batch) {
	status := limiter.OK
	if b.Ops[0].DryRun {
		status = p.trialStatus[place]
	} else if p.beforeCharge != nil {
		status = p.beforeCharge(place)
	}
	b.PrepareResults()
	if status == limiter.OK || status == limiter.Uncertain {
		p.engines[place].Execute(b, engine.Mode{At: clocktest.NewYear})
	}
	if status != limiter.OK {
		limiter.Fail(b.Results, status)
	}
}

func (p *places) execute(ops []limiter.Op) []limiter.Result {
	b := engine.Batch{Ops: ops}
	Execute(p, &b)
	return b.Results
}

func (p *places) used(keys ...string) (used []uint64) {
	for _, key := range keys {
		var sum uint64
		for _, usage := range p.engines[key[0]-'a'].Inspect([]byte(key), clocktest.NewYear) {
			sum += usage.Used
		}
		used = append(used, sum)
	}
	return used
}

func group(limit uint64, id string, keys ...string) (ops []limiter.Op) {
	for i, key := range keys {
		op := limiter.Op{Key: []byte(key), Rule: limiter.Rule{Window: limiter.Day, Limit: limit, Capacity: limit}, Cost: 1, More: i < len(keys)-1}
		if id != "" {
			op.ID, op.Keep = []byte(id), limiter.Hour
		}
		ops = append(ops, op)
	}
	return ops
}

func TestWithoutRacesSeveralPlacesAnswerAsOneEngineDoes(t *testing.T) {
	keys := []string{"a1", "a2", "b1", "b2", "c1"}
	for seed := range uint64(30) {
		random, p, one := rand.New(rand.NewPCG(seed, 0)), newPlaces(), engine.New()
		p.moving = seed%2 == 1
		for range 20 {
			var ops []limiter.Op
			for range 1 + random.IntN(4) {
				var chosen []string
				for _, i := range random.Perm(len(keys))[:1+random.IntN(3)] {
					chosen = append(chosen, keys[i])
				}
				call := group(6, []string{"", "", "x", "y"}[random.IntN(4)], chosen...)
				switch random.IntN(8) {
				case 0:
					call = []limiter.Op{{Kind: limiter.Reset, Key: call[0].Key}}
				case 1:
					call[0].Block = limiter.Hour
				case 2, 3:
					shadow := group(1, "", keys[random.IntN(len(keys))])[0]
					shadow.Rule.Variant = limiter.Shadow
					call = append(call, shadow)
				}
				ops = append(ops, call...)
			}
			want := engine.Batch{Ops: ops}
			one.Execute(&want, engine.Mode{At: clocktest.NewYear})
			require.Equal(t, want.Results, p.execute(ops), "seed %d: %+v", seed, ops)
		}
	}
}

func TestARaceBetweenTheStepsWastesQuotaAndGrantsNone(t *testing.T) {
	p := newPlaces()
	p.beforeCharge = func(place byte) limiter.Status {
		if place == 1 {
			p.engines[1].Execute(&engine.Batch{Ops: group(1, "", "b")}, engine.Mode{At: clocktest.NewYear})
		}
		return limiter.OK
	}
	require.False(t, limiter.Overall(p.execute(group(1, "", "a", "b"))).Allowed)
	require.Equal(t, []uint64{1, 1}, p.used("a", "b"))
}

func TestAFailureSaysTrulyWhetherAnythingMayBeCharged(t *testing.T) {
	const ok, refused, unsure = limiter.OK, limiter.NoLeader, limiter.Uncertain
	for name, c := range map[string]struct {
		trials, charges [3]limiter.Status
		want            limiter.Status
		used            []uint64
	}{
		"a trial is refused":       {trials: [3]limiter.Status{ok, refused}, want: refused, used: []uint64{0, 0}},
		"a trial is not answered":  {trials: [3]limiter.Status{unsure, ok}, want: refused, used: []uint64{0, 0}},
		"both charges are refused": {charges: [3]limiter.Status{refused, refused}, want: refused, used: []uint64{0, 0}},
		"one charge is refused":    {charges: [3]limiter.Status{ok, refused}, want: unsure, used: []uint64{1, 0}},
		"one charge is unsure":     {charges: [3]limiter.Status{unsure, refused}, want: unsure, used: []uint64{1, 0}},
	} {
		p := newPlaces()
		p.trialStatus, p.beforeCharge = c.trials, func(place byte) limiter.Status { return c.charges[place] }
		require.Equal(t, []limiter.Result{{Status: c.want}, {Status: c.want}}, p.execute(group(1, "id", "a", "b")), name)
		require.Equal(t, c.used, p.used("a", "b"), name)

		// A repeat with the ID completes the call, and charges nothing twice.
		p.trialStatus, p.beforeCharge = [3]limiter.Status{}, nil
		require.True(t, limiter.Overall(p.execute(group(1, "id", "a", "b"))).Allowed, name)
		require.Equal(t, []uint64{1, 1}, p.used("a", "b"), name)
	}
}

func TestAnAlternativeLostInARaceDoesNotLetARequiredLimitGoUncharged(t *testing.T) {
	p, ops := newPlaces(), group(1, "", "a-required", "a-x", "b-y")
	ops[1].AnyOf, ops[2].AnyOf = true, true
	p.beforeCharge = func(place byte) limiter.Status {
		if place == 0 {
			p.engines[0].Execute(&engine.Batch{Ops: group(1, "", "a-x")}, engine.Mode{At: clocktest.NewYear})
		}
		return limiter.OK
	}
	require.True(t, limiter.GroupAllowed(ops, p.execute(ops)))
	require.Equal(t, []uint64{1, 1, 1}, p.used("a-required", "a-x", "b-y"))
}

// A gateway may let an uncertain call through, so a flood of keys must not make calls uncertain.
func TestAPlaceWithoutRoomDeniesACallThatAnotherHasCharged(t *testing.T) {
	for _, full := range []limiter.Status{limiter.OutOfMemory, limiter.TooManyLimiters} {
		p := newPlaces()
		p.beforeCharge = func(byte) limiter.Status { return full }
		require.Equal(t, []limiter.Result{{Status: full}, {Status: full}}, p.execute(group(1, "", "a", "b")))

		p.beforeCharge = func(place byte) limiter.Status { return []limiter.Status{limiter.OK, full}[place] }
		overall := limiter.Overall(p.execute(group(1, "", "a", "b")))
		require.Equal(t, limiter.Result{Limit: 1, Wait: noRoomWait}, overall)
	}
}
