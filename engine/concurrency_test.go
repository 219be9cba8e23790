package engine_test

import (
	"fmt"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
)

const goroutines = 8

// caller is one goroutine's connection to an engine.
type caller struct {
	e     *engine.Engine
	index int
	batch engine.Batch
	steps []engine.Step
}

// do returns results that are valid until the next call.
func (c *caller) do(mode engine.Mode, ops ...op) []result {
	c.batch.Ops = ops
	c.e.Execute(&c.batch, mode)
	c.steps = append(c.steps, c.batch.Steps...)
	return c.batch.Results
}

// crowd runs work on many goroutines at once and returns the steps they journalled. Half
// of them yield in mid-operation, so that they overlap however few cores there are.
func crowd(e *engine.Engine, work func(*caller)) (steps []engine.Step) {
	var wg sync.WaitGroup
	callers := make([]caller, goroutines)
	for i := range callers {
		c := &callers[i]
		c.e, c.index = e, i
		if pauses := 0; i%2 == 0 {
			c.batch.SetPause(func() {
				if pauses++; pauses%(5+i) == 0 {
					runtime.Gosched()
				}
			})
		}
		wg.Go(func() { work(c) })
	}
	wg.Wait()
	for i := range callers {
		steps = append(steps, callers[i].steps...)
	}
	return steps
}

// meanwhile repeats work in the background, at least once, until stop is called.
func meanwhile(work func()) (stop func()) {
	var wg sync.WaitGroup
	var stopped atomic.Bool
	wg.Go(func() {
		for more := true; more; more = !stopped.Load() {
			work()
			runtime.Gosched()
		}
	})
	return func() {
		stopped.Store(true)
		wg.Wait()
	}
}

// churn keeps moving the time on by a millisecond, for at most ten minutes in all, and keeps
// the shards of the keys growing and being swept.
func churn(e *engine.Engine, keys ...string) (stop func()) {
	var sources []func() string
	for _, key := range keys {
		sources = append(sources, neighbours(e, key))
	}
	round := 0
	return meanwhile(func() {
		round++
		for i, next := range sources {
			at := min(e.Now()+limiter.Millisecond, epoch+10*limiter.Minute)
			if executeAt(e, at, check(next(), newRule(limiter.Token, 1, 5*limiter.Millisecond), 1)); round%16 == 0 {
				sweepShard(e, keys[i])
			}
		}
	})
}

// slowRule gives nothing back in the ten minutes after the epoch, for limits up to 50,000.
func slowRule(algorithm limiter.Algorithm, limit uint64) rule {
	return newRule(algorithm, limit, limiter.MaxWindow)
}

var atEpoch = engine.Mode{At: epoch}

func upTo(n uint64) (numbers []uint64) {
	for i := range n {
		numbers = append(numbers, i)
	}
	return numbers
}

func TestManyGoroutinesGetExactlyTheLimit(t *testing.T) {
	const limit = 2000
	for _, algorithm := range everything {
		for _, churning := range []bool{false, true} {
			t.Run(fmt.Sprint(algorithm, "/churn=", churning), func(t *testing.T) {
				e := engine.New()
				if e.Advance(epoch); churning {
					defer churn(e, hotKey)()
				}
				var seen [goroutines][]uint64
				crowd(e, func(c *caller) {
					for i := range limit / 4 {
						o := check(hotKey, slowRule(algorithm, limit), 1)
						if algorithm == limiter.Leases {
							o = acquire(hotKey, limit, fmt.Sprint(c.index, ":", i), limiter.Day)
						}
						if r := c.do(atEpoch, o)[0]; r.Allowed {
							seen[c.index] = append(seen[c.index], r.Remaining)
						} else if !assert.Equal(t, [2]uint64{limit, 0}, [2]uint64{r.Limit, r.Remaining}, "a denial") {
							return
						}
					}
				})
				require.Equal(t, upTo(limit), slices.Sorted(slices.Values(slices.Concat(seen[:]...))))
			})
		}
	}
}

// Each round is a window long and ends with nothing left, so what it admits does not depend on who runs when.
func TestManyGoroutinesGetExactlyTheLimitInEveryWindow(t *testing.T) {
	const limit, windows = 20, 40
	for _, algorithm := range algorithms {
		t.Run(algorithm.String(), func(t *testing.T) {
			e, o := engine.New(), check(hotKey, newRule(algorithm, limit, limiter.Hour), 1)
			e.Advance(epoch)
			defer meanwhile(func() { sweepShard(e, hotKey) })()
			for round := range micros(windows) {
				var allowed atomic.Int64
				crowd(e, func(c *caller) {
					for c.do(engine.Mode{At: epoch + round*limiter.Hour}, o)[0].Allowed {
						allowed.Add(1)
					}
				})
				want := int64(limit)
				if algorithm == limiter.Sliding && round%2 == 1 {
					want = 0 // At its start, a window bears the whole weight of the one before.
				}
				require.Equal(t, want, allowed.Load(), "round %d", round)
			}
		})
	}
}

func TestOverlappingGroupsNeverShowHalfACharge(t *testing.T) {
	const limit = 1000
	e := engine.New()
	e.Advance(epoch)
	var forward []op
	for i, algorithm := range algorithms {
		forward = append(forward, check(userKey(i), slowRule(algorithm, limit), 1))
	}
	// The last limiter runs out first, so the rest would pass, and must not be charged.
	forward = append(forward, check(userKey(0), slowRule(limiter.Token, limit), 2))
	backward, observe := slices.Clone(forward), slices.Clone(forward)
	slices.Reverse(backward)
	for i := range observe {
		observe[i].Cost = 0
	}
	forward, backward, observe = group(forward...), group(backward...), group(observe...)

	charges := func(ops []op, results []result) (n uint64) {
		n = limit - results[1].Remaining // In either order, this one costs 1.
		for i, r := range results {
			cost := uint64(1)
			if ops[i].SameLimiter(&forward[len(forward)-1]) {
				cost = 2
			}
			if r.Remaining != limit-n*cost {
				t.Errorf("half a charge: %+v", results)
			}
		}
		return n
	}
	stop := churn(e, userKey(0), userKey(2))
	var seen [goroutines][]uint64
	crowd(e, func(c *caller) {
		ops := [][]op{forward, backward}[c.index/2%2]
		for range limit / goroutines {
			results := c.do(atEpoch, ops...)
			if n := charges(ops, results); limiter.Overall(results).Allowed {
				seen[c.index] = append(seen[c.index], n-1)
			}
			charges(observe, c.do(atEpoch, observe...))
		}
	})
	stop()
	require.Equal(t, upTo(limit/2), slices.Sorted(slices.Values(slices.Concat(seen[:]...))))
	require.EqualValues(t, limit/2, charges(observe, execute(e, atEpoch, observe...)))
}

func TestConcurrentCallsWithOneIDChargeAndSettleOnce(t *testing.T) {
	const limit, ids = 1000, 150
	for _, algorithm := range algorithms {
		t.Run(algorithm.String(), func(t *testing.T) {
			e, r := engine.New(), slowRule(algorithm, limit)
			e.Advance(epoch)
			defer churn(e, hotKey)()
			var replies [goroutines][ids]result
			var settled atomic.Int64
			crowd(e, func(c *caller) {
				for id := range ids {
					replies[c.index][id] = c.do(atEpoch, withID(check(hotKey, r, 2), strconv.Itoa(id), limiter.Day))[0]
					if c.do(atEpoch, settle(hotKey, r, strconv.Itoa(id), 3))[0].Allowed {
						settled.Add(1)
					}
				}
			})
			for i := range replies {
				require.Equal(t, replies[0], replies[i])
			}
			require.EqualValues(t, ids, settled.Load())
			require.EqualValues(t, limit-3*ids, executeAt(e, epoch, peek(hotKey, r)).Remaining)
		})
	}
}

func TestConcurrentCallersCannotPassTheLimiterCap(t *testing.T) {
	e := engine.New()
	for key := range 100 {
		var opened atomic.Int64
		crowd(e, func(c *caller) {
			for i := range 4 {
				r := newRule(algorithms[i], 1, limiter.Hour+micros(c.index))
				if c.do(atEpoch, check(userKey(key), r, 1))[0].Status != limiter.TooManyLimiters {
					opened.Add(1)
				}
			}
		})
		require.EqualValues(t, limiter.MaxLimitersPerKey, opened.Load())
		require.Len(t, e.Inspect([]byte(userKey(key)), epoch), limiter.MaxLimitersPerKey)
	}
}

func TestLiveKeyIsAlwaysListedAndInspected(t *testing.T) {
	e := engine.New()
	executeAt(e, epoch, check(hotKey, newRule(limiter.Token, 1, limiter.Millisecond), 1))
	executeAt(e, epoch, check(hotKey, slowRule(limiter.Fixed, 1), 1))
	defer churn(e, hotKey)()
	crowd(e, func(c *caller) {
		for range 200 {
			c.do(atEpoch, check(hotKey, newRule(limiter.Token, 1, limiter.Millisecond), 1))
			listed := 0
			e.Keys(e.ShardOf(hotKey), epoch, func(key []byte) {
				if string(key) == hotKey {
					listed++
				}
			})
			if !assert.Equal(t, 1, listed) || !assert.NotEmpty(t, e.Inspect([]byte(hotKey), epoch)) {
				return
			}
		}
	})
}

func TestJournalReplaysToTheSameState(t *testing.T) {
	traffic := smallFigures
	traffic.keys, traffic.limiters, traffic.ids, traffic.tokenRefunds = 4, 12, 8, true
	traffic.maxCount, traffic.maxCost, traffic.maxWindow = 1000, 3, limiter.Second
	for seed := range uint64(rounds(8)) {
		t.Run(strconv.FormatUint(seed, 10), func(t *testing.T) {
			e := engine.New()
			e.Advance(epoch)
			snapshots := []snapshot{scan(e.Cut())}
			sweeper := newGenerator(traffic, seed)
			stopSweeps := meanwhile(func() { sweepShard(e, sweeper.target().key) })
			// Each flush hides all that went before, so only some seeds have any.
			flushes := seed%2 == 1
			steps := crowd(e, func(c *caller) {
				g := newGenerator(traffic, seed) // The same limiters for all, but not the same calls.
				g.reseed(seed, c.index)
				for i := range 200 {
					if c.index == 0 && i%40 == 20 {
						snapshots = append(snapshots, scan(e.Cut()))
					}
					// A long-lived charge in each batch leaves a trace of every moment in the final state.
					ops := []op{check(userKey(g.IntN(500)), slowRule(pick(g, algorithms...), 100), 1)}
					for range 1 + g.IntN(4) {
						if next := g.next(0); next[0].Kind != limiter.Flush || flushes && i < 150 && g.oneIn(3) {
							ops = append(ops, next...)
						}
					}
					c.do(engine.Mode{At: e.Now() + micros(g.IntN(200)), Journal: true}, ops...)
				}
			})
			stopSweeps()
			for _, from := range snapshots {
				requireReplayable(t, e, from, steps)
			}
		})
	}
}
