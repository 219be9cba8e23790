package region_test

import (
	"fmt"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/service/region"
)

// blockEnds is long enough for a block that is being fetched to arrive, expire and be given back.
const blockEnds = time.Second + 2*roundTrip

func TestQuietKeysGoHomeInBatches(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		home, far, between := pair(t)
		op := check(limiter.Fixed, 3, limiter.Hour)
		for i, s := range []*server{far, home, far} {
			assert.EqualValues(t, 2-i, s.one(op).Remaining)
		}
		assert.False(t, far.one(op).Allowed)
		assert.True(t, far.one(regional(op)).Allowed)
		assert.Zero(t, home.used(regional(op)))

		all := far.load(1, 5000, time.Second, func(n int) []limiter.Op {
			return []limiter.Op{with(op, func(op *limiter.Op) { op.Key = fmt.Append(nil, n) })}
		})
		assert.Equal(t, len(all), all.count(func(o outcome) bool { return o.Remaining == 2 && o.ended.Sub(o.began) < roundTrip*9/8 }))
		assert.Less(t, between.requests.Load(), int64(250))

		pipeline := far.do(slices.Repeat([]limiter.Op{check(limiter.Sliding, 700, limiter.Hour)}, 1000)...)
		assert.Equal(t, 700, slices.IndexFunc(pipeline, func(r limiter.Result) bool { return !r.Allowed }), "a pipeline keeps its order")
	})
}

func TestAPipelineOfCallsWithBothKindsSharesItsTrips(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, far, between := pair(t)
		keyed := func(key int) limiter.Op {
			return with(check(limiter.Log, 2, limiter.Hour), func(op *limiter.Op) { op.Key = fmt.Append(nil, key) })
		}
		var ops []limiter.Op
		for key := range 100 {
			ops = append(ops, group(regional(keyed(key)), keyed(key))...)
		}
		// These link the first two calls, and come after them.
		ops = append(append(ops, group(regional(keyed(0)), keyed(1))...), keyed(1), regional(keyed(0)), keyed(100))
		var results []limiter.Result
		assert.Less(t, waited(func() { results = far.do(ops...) }), 10*roundTrip, "the linked calls take seven")
		var verdicts []bool
		for _, result := range results {
			verdicts = append(verdicts, result.Allowed)
		}
		assert.Equal(t, append(slices.Repeat([]bool{true}, 202), false, false, true), verdicts)

		between.refuses.Store(true)
		assert.Less(t, waited(func() { results = far.do(ops...) }), timeout*9/8, "nor does each wait for a home that is down")
		assert.Equal(t, limiter.NoLeader, results[0].Status)
		assert.Equal(t, limiter.OK, results[203].Status)
	})
}

func TestSomeOpsAlwaysGoHome(t *testing.T) {
	op := check(limiter.Fixed, 1e6, limiter.Hour)
	for name, op := range map[string]limiter.Op{
		"log": check(limiter.Log, 1e6, limiter.Hour), "leaky": check(limiter.Leaky, 1e6, limiter.Hour),
		"spent log": check(limiter.Log, 1, limiter.Hour),
		"block":     with(op, func(op *limiter.Op) { op.Block = limiter.Minute }),
		"peek":      with(op, func(op *limiter.Op) { op.Kind = limiter.Peek }),
		"adjust":    with(op, func(op *limiter.Op) { op.Kind = limiter.Adjust }),
	} {
		story(t, name, func(t *testing.T) {
			_, far, _ := pair(t)
			far.warm(limiter.Op{Key: op.Key, Rule: op.Rule, Cost: 1})
			all := far.load(1, 200, time.Second, always(op))
			assert.Zero(t, all.count(instant))
			assert.Zero(t, all.count(failed))
		})
	}
}

func TestTheRestOfABlockGoesBack(t *testing.T) {
	for _, algorithm := range []limiter.Algorithm{limiter.Fixed, limiter.Sliding, limiter.Token} {
		for how, end := range map[string]func(*server){"after a second": func(*server) { time.Sleep(blockEnds) }, "on closing": func(s *server) { s.stop() }} {
			story(t, algorithm.String()+" "+how, func(t *testing.T) {
				home, far, _ := pair(t)
				op := check(algorithm, 10_000, limiter.MaxWindow)
				admitted := far.warm(op)
				require.Greater(t, home.used(op), admitted+10)
				// The plan changes meanwhile.
				home.one(with(op, func(op *limiter.Op) { op.Rule.Limit, op.Rule.Capacity, op.Cost = 20_000, 20_000, 0 }))
				end(far)
				assert.InDelta(t, admitted, home.used(op), 1)
				assert.EqualValues(t, 20_000, home.node.Local().Inspect(op.Key, virtualTime{}.Wall())[0].Limit)
			})
		}
	}
}

func TestABlockEndsWithItsWindow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		home, far, _ := pair(t)
		op := check(limiter.Fixed, 10_000, 2*limiter.Second)
		nextWindow := time.After(2 * time.Second)
		far.load(1, 200, 1850*time.Millisecond, always(op))
		require.Zero(t, waited(func() { far.one(op) }))
		<-nextWindow
		home.one(with(op, func(op *limiter.Op) { op.Cost = 10_000 }))
		assert.False(t, far.one(op).Allowed)
	})
}

func TestADenialIsRepeatedOnlyWhileAndWhereItHolds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		home, far, _ := pair(t)
		costing := func(op limiter.Op, cost uint64) limiter.Op { op.Cost = cost; return op }
		op := check(limiter.Fixed, 10, limiter.Hour)
		home.one(costing(op, 8))
		first := far.one(costing(op, 5))
		require.False(t, first.Allowed)
		time.Sleep(100 * time.Millisecond)
		assert.Zero(t, waited(func() {
			assert.Equal(t, first.Wait-100*limiter.Millisecond, far.one(costing(op, 6)).Wait)
			assert.Equal(t, limiter.Never, far.one(costing(op, 11)).Wait)
		}))
		assert.True(t, far.one(op).Allowed, "a lower cost")
		home.one(with(op, func(op *limiter.Op) { op.Kind = limiter.Clear }))
		time.Sleep(time.Second - 100*time.Millisecond - 2*roundTrip)
		assert.True(t, far.one(costing(op, 6)).Allowed, "a second later")
		require.False(t, far.one(costing(op, 6)).Allowed)
		assert.True(t, far.one(costing(check(limiter.Fixed, 20, limiter.Hour), 6)).Allowed, "other figures")

		bucket := check(limiter.Token, 1, 500*limiter.Millisecond)
		far.one(bucket)
		time.Sleep(time.Duration(far.one(bucket).Wait) * time.Microsecond)
		assert.True(t, far.one(bucket).Allowed, "after its wait")
	})
}

func TestClearingAndRefundingHoldAtOnceOnTheirNode(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		home, far, _ := pair(t)
		op := check(limiter.Fixed, 10, limiter.Hour)
		for _, frees := range []limiter.Op{{Kind: limiter.Clear}, {Kind: limiter.Adjust, Refund: true, Cost: 1}} {
			frees.Key, frees.Rule = op.Key, op.Rule
			far.warm(op)
			results := far.do(op, frees, op)
			assert.Equal(t, []bool{false, true}, []bool{results[0].Allowed, results[2].Allowed})
		}

		op = check(limiter.Fixed, 10_000, limiter.Day)
		far.warm(op)
		far.one(with(op, func(op *limiter.Op) { op.Kind = limiter.Clear }))
		far.one(op)
		time.Sleep(blockEnds)
		assert.Equal(t, 1, home.used(op), "a block from before is not used")
	})
}

func TestARepeatedIDIsChargedOnce(t *testing.T) {
	// The small node has room for 256 IDs.
	for name, maxBytes := range map[string]uint64{"with room": 64 << 20, "without": 128 << 10} {
		story(t, name, func(t *testing.T) {
			home := newHome(t)
			far, op := newServer(t, maxBytes, &ocean{home: home}), check(limiter.Fixed, 100_000, limiter.Hour)
			numbered := func(n int) []limiter.Op { return []limiter.Op{withID(op, fmt.Sprint(n))} }
			first := far.load(1, 500, 2*time.Second, numbered)
			require.Greater(t, first.count(instant), 100, "some were paid from blocks")
			require.Less(t, first.count(instant), len(first), "and some at home")
			others := far.warm(op)
			again := far.load(1, 500, 2*time.Second, numbered)
			assert.Equal(t, len(first), again.count(allowed))
			time.Sleep(blockEnds)
			assert.Equal(t, len(first)+others, home.used(op))
			if ids := metric(t, far, "limitkv_global_ids"); maxBytes < 1<<20 {
				assert.LessOrEqual(t, ids, 256)
			}
			time.Sleep(time.Minute)
			assert.Zero(t, metric(t, far, "limitkv_global_ids"))
		})
	}
}

func TestARepeatGetsItsFirstReply(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		home, far, _ := pair(t)
		op, other := check(limiter.Fixed, 1000, limiter.Hour), check(limiter.Log, 5, limiter.Hour)
		atHome := far.one(withID(op, "at home"))
		far.warm(op)
		var here limiter.Result
		require.Zero(t, waited(func() { here = far.one(withID(op, "here")) }))
		far.load(1, 1000, 2*time.Second, always(op))
		require.False(t, far.one(op).Allowed)

		assert.Equal(t, atHome, far.one(withID(op, "at home")))
		assert.Equal(t, here, far.one(withID(op, "here")))
		assert.Equal(t, limiter.CostDiffers, far.one(with(withID(op, "here"), func(op *limiter.Op) { op.Cost = 2 })).Status)
		assert.Equal(t, here, far.do(group(withID(other, "here"), withID(op, "here"))...)[1])
		assert.Equal(t, 1, home.used(other), "the rest of a group is decided")
	})
}

func TestEveryWayOfCharging(t *testing.T) {
	roomy, spent := check(limiter.Fixed, 100_000, limiter.Hour), check(limiter.Fixed, 10, limiter.Day)
	charging := func(op limiter.Op, c limiter.Charging) limiter.Op { op.Charging = c; return op }
	anyOf := func(op limiter.Op) limiter.Op { op.AnyOf = true; return op }
	shadow := with(roomy, func(op *limiter.Op) { op.Rule.Variant |= limiter.Shadow })
	for name, c := range map[string]struct {
		ops []limiter.Op
		// counted is charged for each call if charged is set, and otherwise never.
		counted                 limiter.Op
		allowed, charged, local bool
	}{
		"a denied group":           {group(roomy, spent), roomy, false, false, true},
		"denied in the region":     {group(roomy, regional(spent)), roomy, false, false, true},
		"denied at home":           {group(regional(roomy), spent), regional(roomy), false, false, true},
		"one of two":               {group(anyOf(spent), anyOf(roomy)), roomy, true, true, true},
		"partial":                  {group(charging(roomy, limiter.Partial)), roomy, true, true, true},
		"a probe":                  {group(charging(roomy, limiter.Probe)), roomy, true, false, true},
		"a report":                 {group(charging(roomy, limiter.Overdraw)), roomy, true, true, true},
		"a report in a denial":     {group(charging(roomy, limiter.Overdraw), spent), roomy, false, true, false},
		"a shadow":                 {[]limiter.Op{regional(roomy), shadow}, shadow, true, true, true},
		"a shadow, denied at home": {[]limiter.Op{spent, shadow}, shadow, false, false, true},
		"a shadow, denied here":    {[]limiter.Op{regional(spent), shadow}, shadow, false, false, false},
	} {
		story(t, name, func(t *testing.T) {
			_, far, _ := pair(t)
			far.do(slices.Repeat([]limiter.Op{spent, regional(spent)}, 10)...)
			all := far.load(1, 200, 3*time.Second, always(c.ops...))
			time.Sleep(blockEnds)
			times := func(yes bool) int { return map[bool]int{true: len(all)}[yes] }
			assert.Zero(t, all.count(failed))
			assert.Equal(t, times(c.allowed), all.count(allowed))
			assert.Equal(t, times(c.charged), far.used(c.counted))
			if c.local {
				assert.Greater(t, all.share(instant), 0.9)
			}
		})
	}
}

func TestWithHomeOutOfReach(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		home, far, between := pair(t)
		op := check(limiter.Fixed, 10_000, limiter.Hour)
		before := far.warm(op)
		between.refuses.Store(true)
		cut := time.Now()
		all := far.load(1, 200, 10*time.Second, always(op))
		assert.Positive(t, all.count(allowed), "the block is spent")
		assert.LessOrEqual(t, before+all.count(allowed), home.used(op))
		assert.Zero(t, all.count(func(o outcome) bool { return o.Allowed && o.ended.Sub(cut) > time.Second }))
		assert.Equal(t, len(all), all.count(allowed)+all.count(func(o outcome) bool { return o.Status == limiter.NoLeader }))
		assert.Zero(t, all.count(func(o outcome) bool { return o.ended.Sub(o.began) > timeout*9/8 }))
		assert.Greater(t, all.share(instant), 0.7, "once home is known to be down, calls fail at once")
		assert.Equal(t, 1, metric(t, far, "limitkv_home_unreachable"))
		assert.Zero(t, waited(func() { assert.True(t, far.one(regional(op)).Allowed) }))
		assert.Equal(t, limiter.NoLeader, far.do(group(regional(op), op)...)[0].Status)
		assert.Equal(t, 1, far.used(regional(op)))

		between.refuses.Store(false)
		between.losesReplies.Store(true)
		assert.Equal(t, limiter.Uncertain, far.one(op).Status)
		assert.Equal(t, limiter.NoLeader, far.one(with(op, func(op *limiter.Op) { op.Kind = limiter.Peek })).Status)
		between.losesReplies.Store(false)
		assert.True(t, far.one(op).Allowed)
		assert.Zero(t, metric(t, far, "limitkv_home_unreachable"))
	})
}

func TestCallsThatCannotBeResentAlsoFindHomeOutOfReach(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, far, between := pair(t)
		between.losesReplies.Store(true)
		brief := with(withID(check(limiter.Log, 5, limiter.Hour), "a"), func(op *limiter.Op) { op.Keep = limiter.Second })
		assert.Equal(t, limiter.Uncertain, far.one(brief).Status)
		assert.Equal(t, 1, metric(t, far, "limitkv_home_unreachable"))
	})
}

func TestFailingOverChargesOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		home := newHome(t)
		addresses := [2]*ocean{{home: home}, {home: home}}
		far, op := newRegion(t, addresses[0], addresses[1]), check(limiter.Fixed, 100, limiter.Hour)
		// silence makes the address that is in use lose its replies.
		silence := func() {
			addresses[0].losesReplies.Store(false)
			addresses[1].losesReplies.Store(false)
			before := addresses[0].requests.Load()
			far.used(op)
			addresses[1-addresses[0].requests.Load()+before].losesReplies.Store(true)
		}
		for _, step := range []struct {
			op   limiter.Op
			used int
		}{{op, 1}, {op, 2}, {with(op, func(op *limiter.Op) { op.Kind, op.Refund = limiter.Adjust, true }), 1}} {
			silence()
			require.Greater(t, waited(func() { assert.Equal(t, limiter.OK, far.one(step.op).Status) }), timeout/2)
			assert.Equal(t, step.used, home.used(op))
		}

		silence()
		var later sync.WaitGroup
		later.Go(func() { time.Sleep(roundTrip); home.one(op) })
		assert.Equal(t, limiter.Uncertain, far.one(with(op, func(op *limiter.Op) { op.Kind = limiter.Clear })).Status)
		later.Wait()
		assert.Equal(t, 1, home.used(op), "a clear is never sent twice")
	})
}

func TestChainsOfUpstreams(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		home, middle, toHome := pair(t)
		far, op := newRegion(t, &ocean{home: middle}), check(limiter.Fixed, 10_000, limiter.Hour)
		admitted := far.warm(op)
		time.Sleep(2 * blockEnds)
		assert.Equal(t, admitted, home.used(op))

		for _, toHome.home = range []*server{far, middle} {
			assert.Equal(t, limiter.UpstreamLoop, far.one(op).Status)
			assert.True(t, far.one(regional(op)).Allowed)
		}
	})
}

func TestBlocksAreBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		far, op := newServer(t, 400<<10, &ocean{home: newHome(t)}), check(limiter.Fixed, 1e6, limiter.Hour)
		var most int
		all := far.load(1, 3000, 2*time.Second, func(n int) []limiter.Op {
			if n%100 == 0 {
				most = max(most, metric(t, far, "limitkv_global_blocks"))
			}
			return []limiter.Op{with(op, func(op *limiter.Op) { op.Key = fmt.Append(nil, n%50) })}
		})
		assert.Equal(t, 10, most)
		assert.Equal(t, len(all), all.count(allowed), "the other keys go home")
	})
}

func metric(t *testing.T, s *server, name string) int {
	registry := prometheus.NewRegistry()
	registry.MustRegister(s.node.(*region.Node).Collector())
	families, err := registry.Gather()
	require.NoError(t, err)
	for _, family := range families {
		if family.GetName() == name {
			return int(family.GetMetric()[0].GetGauge().GetValue())
		}
	}
	require.FailNow(t, "no such metric", name)
	return 0
}
