package region_test

import (
	"fmt"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/limitkv/limitkv/engine/limiter"
)

// These tests hold the figures of docs/regions.md, which -v prints.

// story runs one case on virtual time.
func story(t *testing.T, name string, test func(*testing.T)) {
	t.Run(name, func(t *testing.T) {
		t.Parallel()
		synctest.Test(t, test)
	})
}

// seeds returns fewer under -short.
func seeds() []uint64 {
	if testing.Short() {
		return []uint64{1}
	}
	return []uint64{1, 2, 3}
}

func TestABusyKeyRarelyWaitsForHome(t *testing.T) {
	quota, bucket := check(limiter.Fixed, 1e6, limiter.Hour), check(limiter.Token, 2000, limiter.Second)
	shadow := with(check(limiter.Fixed, 1000, limiter.Hour), func(op *limiter.Op) { op.Rule.Variant |= limiter.Shadow })
	for name, call := range map[string]func(int) []limiter.Op{
		"fixed":             always(quota),
		"sliding":           always(check(limiter.Sliding, 1e6, limiter.Minute)),
		"token":             always(bucket),
		"two and a shadow":  always(append(group(quota, bucket), shadow)...),
		"beside a regional": always(group(regional(bucket), quota)...),
		"IDs and costs": func(n int) []limiter.Op {
			return []limiter.Op{with(withID(quota, fmt.Sprint(n)), func(op *limiter.Op) { op.Cost = uint64(1 + n*7%20) })}
		},
	} {
		for _, seed := range seeds() {
			story(t, name, func(t *testing.T) {
				const lasts = time.Minute
				_, far, between := pair(t)
				all := far.load(seed, 200, lasts, call)
				t.Logf("%.2f%% did not wait; %.1f requests a second", 100*all.share(instant), float64(between.requests.Load())/lasts.Seconds())
				assert.GreaterOrEqual(t, all.share(instant), 0.99)
				assert.Equal(t, len(all), all.count(allowed))
			})
		}
	}
}

func TestALoneCallerComesToBeAnsweredAtOnce(t *testing.T) {
	quota := check(limiter.Fixed, 1e6, limiter.Hour)
	for name, ops := range map[string][]limiter.Op{"global": {quota}, "both kinds": group(regional(quota), quota)} {
		story(t, name, func(t *testing.T) {
			_, far, _ := pair(t)
			const calls = 5000
			waits := 0
			for range calls {
				if waited(func() { far.do(ops...) }) > 0 {
					waits++
				}
				time.Sleep(time.Millisecond)
			}
			t.Logf("%d of %d calls waited", waits, calls)
			assert.Less(t, waits, calls/100)
		})
	}
}

// These are the busy keys that blocks serve least well.
func TestTheHardestBusyKeys(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes six minutes of virtual time")
	}
	for name, c := range map[string]struct {
		op               limiter.Op
		perSecond, least float64
	}{
		"barely busy":            {check(limiter.Fixed, 1e6, limiter.Hour), 30, 0.99},
		"a window of a second":   {check(limiter.Fixed, 1000, limiter.Second), 200, 0.88},
		"a window of a minute":   {check(limiter.Fixed, 1e5, limiter.Minute), 200, 0.99},
		"a bucket near its rate": {check(limiter.Token, 220, limiter.Second), 200, 0.99},
	} {
		story(t, name, func(t *testing.T) {
			_, far, _ := pair(t)
			all := far.load(1, c.perSecond, 90*time.Second, always(c.op))
			t.Logf("%.2f%% did not wait", 100*all.share(instant))
			assert.GreaterOrEqual(t, all.share(instant), c.least)
			assert.Equal(t, len(all), all.count(allowed))
		})
	}
}

func TestThreeRegionsShareAQuota(t *testing.T) {
	const quota = 10_000
	op := check(limiter.Fixed, quota, limiter.Hour)
	for _, seed := range seeds() {
		story(t, fmt.Sprint("seed", seed), func(t *testing.T) {
			home := newHome(t)
			var regions [3]outcomes
			var running sync.WaitGroup
			for i, perSecond := range []float64{1000, 100, 10} {
				far := newRegion(t, &ocean{home: home})
				running.Go(func() { regions[i] = far.load(seed*3+uint64(i), perSecond, 12*time.Second, always(op)) })
			}
			running.Wait()
			all := slices.Concat(regions[:]...)
			assert.Zero(t, all.count(failed))
			assert.LessOrEqual(t, all.count(allowed), quota)
			assert.GreaterOrEqual(t, all.count(allowed), quota*99/100)

			firstDenial := regions[2][slices.IndexFunc(regions[2], func(o outcome) bool { return !o.Allowed })].ended
			before := all.count(func(o outcome) bool { return o.Allowed && !o.ended.After(firstDenial) })
			t.Logf("%d admitted, %d of them before the quiet region's first denial", all.count(allowed), before)
			assert.GreaterOrEqual(t, before, quota*99/100)
		})
	}
}

func TestAFloodOfDenialsCostsHomeLittle(t *testing.T) {
	for name, c := range map[string]struct {
		op limiter.Op
		// refill is what home grants in a second, and requests the most that it may get in one.
		refill, requests float64
	}{
		"a spent quota":    {check(limiter.Fixed, 100, limiter.Hour), 0, 2},
		"a limit of 0":     {check(limiter.Fixed, 0, limiter.Hour), 0, 2},
		"too high a cost":  {with(check(limiter.Token, 10, limiter.Minute), func(op *limiter.Op) { op.Cost = 11 }), 0, 2},
		"a token a second": {check(limiter.Token, 60, limiter.Minute), 1, 4},
		// Home's waits are shorter than the trip, so no denial can be repeated. The calls share one request at a time.
		"100 tokens a second": {check(limiter.Token, 100, limiter.Second), 100, float64(time.Second)/float64(roundTrip) + 1},
	} {
		story(t, name, func(t *testing.T) {
			const lasts = 10 * time.Second
			_, far, between := pair(t)
			var requests, ops int64
			var start time.Time
			time.AfterFunc(2*time.Second, func() { requests, ops, start = between.requests.Load(), between.ops.Load(), time.Now() })
			all := far.load(1, 1000, 2*time.Second+lasts, always(c.op))
			synctest.Wait()
			requests, ops = between.requests.Load()-requests, between.ops.Load()-ops
			admitted := all.count(func(o outcome) bool { return o.Allowed && o.ended.After(start) })
			t.Logf("each second: %.1f requests, %.1f ops, %.1f admitted", float64(requests)/lasts.Seconds(), float64(ops)/lasts.Seconds(), float64(admitted)/lasts.Seconds())
			assert.Zero(t, all.count(failed))
			assert.LessOrEqual(t, float64(requests), c.requests*lasts.Seconds())
			assert.LessOrEqual(t, ops, 2*requests)
			assert.InDelta(t, c.refill*lasts.Seconds(), admitted, 1+c.refill/5)
		})
	}
}
