// These tests measure the whole process: none is parallel, and the race detector would add its own memory.
//go:build !race

package engine_test

import (
	"runtime"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
)

func TestCheckOnExistingKeyAllocatesNothing(t *testing.T) {
	constantSize := []limiter.Algorithm{limiter.Fixed, limiter.Sliding, limiter.Token, limiter.Leaky}
	for _, algorithm := range constantSize {
		roomy, scarce := newRule(algorithm, 100_000, limiter.Second), newRule(algorithm, 1, limiter.Day)
		for name, unit := range map[string][]op{
			"allowed":      {check(hotKey, roomy, 1)},
			"denied":       {check(hotKey, scarce, 1)},
			"peek":         {check(hotKey, roomy, 1), peek(hotKey, roomy)},
			"group":        group(check(hotKey, roomy, 1), check(hotKey, newRule(limiter.Token, 100_000, limiter.Hour), 1)),
			"two limiters": {check(hotKey, roomy, 1), check(hotKey, newRule(limiter.Token, 100_000, limiter.Hour), 1)},
		} {
			t.Run(algorithm.String()+"/"+name, func(t *testing.T) {
				e, b := engine.New(), &newDriver(unit).batch
				mode := engine.Mode{At: epoch, Journal: true}
				// With one run, the count is not an average that rounds down to zero.
				require.Zero(t, testing.AllocsPerRun(1, func() {
					for range 50 {
						mode.At += 70 * limiter.Millisecond
						e.Execute(b, mode)
					}
				}))
				require.Equal(t, name != "denied", b.Results[len(b.Results)-1].Allowed)
			})
		}
	}
}

func TestASnapshotAllocatesNothingForEachLimiter(t *testing.T) {
	const keys = 10_000
	e := engine.New()
	for key := range keys {
		executeAt(e, epoch, check(userKey(key), slowRule(algorithms[key%len(algorithms)], 4), 1))
	}
	require.Less(t, testing.AllocsPerRun(1, func() {
		require.NoError(t, e.Cut().Scan(func([]byte) error { return nil }))
	}), float64(keys/100))
}

func TestRecordOfA17ByteKeyTakes32Bytes(t *testing.T) {
	for _, algorithm := range algorithms {
		e := engine.New()
		for next := neighbours(e, hotKey); e.TableOf(hotKey).Full(); {
			executeAt(e, epoch, check(next(), newRule(algorithm, 100, limiter.Minute), 1))
		}
		table := e.TableOf(hotKey)
		before := table.ArenaBytes()
		executeAt(e, epoch, check(hotKey, newRule(algorithm, 100_000, limiter.Hour), 1))
		require.Len(t, hotKey, 17)
		require.Same(t, table, e.TableOf(hotKey))
		require.Equal(t, 32, table.ArenaBytes()-before, algorithm)
	}
}

func liveHeap() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestExpiredStateGivesItsMemoryBack(t *testing.T) {
	skipIfShort(t)
	const count = 20_000
	log, bucket := newRule(limiter.Log, limiter.MaxCount, limiter.Hour), newRule(limiter.Token, limiter.MaxCount, limiter.Hour)
	lockout := check(hotKey, log, limiter.MaxCount)
	lockout.Block = limiter.Week
	logEntry := func(int) op { return check(hotKey, log, 1<<32) }
	lease := func(i int) op { return acquire(hotKey, count+1, strconv.Itoa(i), limiter.Hour) }
	for _, c := range []struct {
		name string
		op   func(i int) op
		// outliving, if set, keeps the record itself alive.
		outliving []op
	}{
		{name: "keys", op: func(i int) op { return check(userKey(i), newRule(limiter.Token, 1, limiter.Hour), 1) }},
		{name: "ids", op: func(i int) op { return withID(check(hotKey, bucket, 1), strconv.Itoa(i), limiter.Hour) }},
		{name: "log", op: logEntry},
		{name: "log of a locked limiter", op: logEntry, outliving: []op{lockout}},
		{name: "leases", op: lease},
		{name: "leases beside a longer one", op: lease, outliving: []op{acquire(hotKey, count+1, "long", limiter.Week)}},
	} {
		t.Run(c.name, func(t *testing.T) {
			// The caller stays, as an idle connection would.
			idle := caller{e: engine.New()}
			e := idle.e
			// A table that has been swept is a little larger than a new one.
			for i := range 10_000 {
				idle.do(engine.Mode{At: epoch - limiter.Day}, check(userKey(i), bucket, 1))
			}
			sweepAll(t, e, epoch)
			empty := liveHeap()
			for i := range count {
				if r := idle.do(engine.Mode{At: epoch + micros(i)*limiter.Millisecond}, c.op(i))[0]; !r.Allowed {
					t.Fatalf("call %d: %+v", i, r)
				}
			}
			if c.outliving != nil {
				idle.do(atEpoch, c.outliving...)
			}
			taken := liveHeap() - empty
			require.Greater(t, taken, int64(150_000))

			sweepAll(t, e, epoch+limiter.Day)
			require.Len(t, c.outliving, e.Records())
			require.Less(t, liveHeap()-empty, taken/10)
			runtime.KeepAlive(&idle)
		})
	}
}

// sweepAll sweeps at the time at until there is surely nothing left to find: each sweep only samples a table.
func sweepAll(t *testing.T, e *engine.Engine, at micros) {
	require.True(t, e.Sweepable(at, limiter.Roomy))
	e.Advance(at)
	for range 5 {
		e.Sweep(limiter.Roomy, func() {})
	}
	require.False(t, e.Sweepable(at, limiter.Roomy))
}

func TestVaryingWindowsLeaveABoundedTrail(t *testing.T) {
	e := engine.New()
	for i := range micros(2000) {
		require.True(t, executeAt(e, epoch+i*limiter.Millisecond, check(hotKey, newRule(limiter.Token, 1, limiter.Millisecond+i), 1)).Allowed)
	}
	require.Less(t, e.Records(), 300)
}

func TestShiftedFixedWindowsStillPack(t *testing.T) {
	month := limiter.NewCalendar("month UTC", [4]micros{epoch - 31*limiter.Day, epoch, epoch + 31*limiter.Day, epoch + 59*limiter.Day})
	for name, r := range map[string]rule{
		"minute":     newRule(limiter.Fixed, 1e9, limiter.Minute),
		"month":      {Limit: 1e9, Capacity: 1e9, Calendar: month},
		"from first": {Limit: 1e6, Capacity: 1e6, Window: limiter.Day, Variant: limiter.FromFirst},
	} {
		e, b := engine.New(), &newDriver([]op{check(hotKey, r, 1)}).batch
		executeAt(e, epoch, op{Kind: limiter.SetWallOffset, Offset: 1234 * limiter.Millisecond})
		require.Zero(t, testing.AllocsPerRun(1, func() { e.Execute(b, engine.Mode{At: epoch + 777}) }), name)
		require.Equal(t, r.Limit-2*benchBatch, b.Results[benchBatch-1].Remaining, name)
	}
}

func allocatedBy(work func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	work()
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}

func TestLargePoolIsListedAndSavedInLittleMemory(t *testing.T) {
	const leases = 20_000
	c := caller{e: engine.New()}
	for id := range leases {
		c.do(atEpoch, acquire(hotKey, leases, strconv.Itoa(id), limiter.Hour))
	}
	var listed, saved int
	require.Less(t, allocatedBy(func() {
		for range c.e.Inspect([]byte(hotKey), epoch)[0].AllLeases() {
			listed++
		}
	}), uint64(10_000))
	require.Equal(t, leases, listed)
	allocated := allocatedBy(func() {
		require.NoError(t, c.e.Cut().Scan(func(records []byte) error { saved += len(records); return nil }))
	})
	require.Less(t, allocated, uint64(saved*5/4))
}

func TestRememberedIDTakesLittleMemory(t *testing.T) {
	skipIfShort(t)
	const ids = 300_000
	e, d := engine.New(), newDriver([]op{withID(check("", slowRule(limiter.Token, 1e6), 1), "", limiter.Minute)})
	empty := liveHeap()
	for i := range micros(ids / benchBatch) {
		d.fill(false, func() uint32 { return uint32(i % 100) })
		e.Execute(&d.batch, engine.Mode{At: epoch + i*limiter.Millisecond})
	}
	each := (liveHeap() - empty) / ids
	t.Logf("%d bytes for each ID", each)
	require.Less(t, each, int64(90))
	require.Greater(t, e.Records(), ids-benchBatch)
}

func TestLeaseInALargePoolAllocatesLittle(t *testing.T) {
	// A pool's trees take a random shape, so one pool says too little.
	const pools = 8
	var inOrder, atOnce float64
	for range pools {
		old, fresh := leaseAllocations(t)
		inOrder, atOnce = inOrder+old/pools, atOnce+fresh/pools
	}
	require.Less(t, inOrder, 8.0, "released in the order acquired")
	require.Less(t, atOnce, 1.5, "released at once")
}

// leaseAllocations returns how many times more a lease allocates in a large pool than in an empty one.
func leaseAllocations(t *testing.T) (releasedInOrder, releasedAtOnce float64) {
	const held, pairs = 20_000, 1000
	c, next := caller{e: engine.New()}, 0
	lease := func() op {
		next++
		return acquire(hotKey, 1e6, strconv.Itoa(next), limiter.Hour+micros(next))
	}
	// allocations counts those of an acquire, and a release of the lease from so many acquires before.
	allocations := func(age int) float64 {
		var b engine.Batch
		for range pairs {
			b.Ops = append(b.Ops, lease(), release(hotKey, strconv.Itoa(next-age)))
		}
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		c.e.Execute(&b, atEpoch)
		runtime.ReadMemStats(&after)
		require.True(t, b.Results[len(b.Ops)-1].Allowed)
		return float64(after.Mallocs-before.Mallocs) / pairs
	}
	empty := allocations(0)
	for range held {
		c.do(atEpoch, lease())
	}
	return allocations(held) / empty, allocations(0) / empty
}
