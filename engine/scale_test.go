// These tests use one goroutine and a lot of data, so the race detector would only slow them down.
//go:build !race

package engine_test

import (
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
)

func TestFullLogDeniesUntilItsOldestEntryLeaves(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	const perMicro = 50
	c, o := caller{e: engine.New()}, check(hotKey, newRule(limiter.Log, limiter.MaxCount, limiter.Hour), 3)
	c.do(atEpoch, o)
	ops := make([]op, perMicro)
	for i := range ops {
		ops[i] = o
	}
	now := epoch
	for left := limiter.MaxEntries - 1; left > 0; left -= perMicro {
		now++
		c.do(engine.Mode{At: now}, ops[:min(left, perMicro)]...)
	}
	denial := result{Limit: limiter.MaxCount, Remaining: limiter.MaxCount - 3*limiter.MaxEntries, Wait: epoch + limiter.Hour - now, Reset: limiter.Hour}
	for _, e := range []*engine.Engine{reload(t, c.e), c.e} {
		require.Equal(t, denial, executeAt(e, now, o))
		require.True(t, executeAt(e, now, check(hotKey, o.Rule, 0)).Allowed, "a cost of 0 needs no entry")
		require.False(t, executeAt(e, epoch+limiter.Hour-1, o).Allowed)
		require.True(t, executeAt(e, epoch+limiter.Hour, o).Allowed)
		require.False(t, executeAt(e, epoch+limiter.Hour, o).Allowed)
	}
}

func TestLimiterRemembers100000IDs(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	const ids = 100_000
	c, r := caller{e: engine.New()}, newRule(limiter.Fixed, ids, limiter.Day)
	call := func(id int) op { return withID(check(hotKey, r, 1), strconv.Itoa(id), limiter.Hour) }
	first := func(id int) result {
		return result{Allowed: true, Limit: ids, Remaining: uint64(ids - 1 - id), Reset: limiter.Day - micros(id)}
	}
	for id := range ids {
		if got := c.do(engine.Mode{At: epoch + micros(id)}, call(id))[0]; got != first(id) {
			t.Fatalf("ID %d: %+v", id, got)
		}
	}
	e, halfForgotten := reload(t, c.e), epoch+limiter.Hour+ids/2
	for id := 0; id < ids; id += 101 {
		require.Equal(t, first(id), executeAt(c.e, epoch, call(id)))
		require.Equal(t, id > ids/2, executeAt(e, halfForgotten, call(id)) == first(id), "ID %d", id)
	}
	require.True(t, executeAt(e, 0, settle(hotKey, r, strconv.Itoa(ids-1), 0)).Allowed)
	require.EqualValues(t, 1, executeAt(e, 0, peek(hotKey, r)).Remaining)

	require.True(t, executeAt(e, 0, reset(hotKey)).Allowed)
	require.Equal(t, limiter.UnknownID, executeAt(e, 0, settle(hotKey, r, strconv.Itoa(ids-2), 0)).Status)
	require.EqualValues(t, ids-1, executeAt(e, 0, call(ids-2)).Remaining)
}

func TestPoolHolds100000Leases(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	const leases = 100_000
	c := caller{e: engine.New()}
	lease := func(id int) op { return acquire(hotKey, leases, strconv.Itoa(id), limiter.Hour) }
	for id := range leases {
		if got := c.do(engine.Mode{At: epoch + micros(id)}, lease(id))[0]; !got.Allowed || got.Remaining != uint64(leases-1-id) {
			t.Fatalf("lease %d: %+v", id, got)
		}
	}
	e, now := c.e, epoch+limiter.Minute
	require.Len(t, slices.Collect(e.Inspect([]byte(hotKey), now)[0].AllLeases()), leases)
	wait := limiter.Hour - limiter.Minute
	require.Equal(t, result{Limit: leases, Wait: wait, Reset: wait + leases - 1}, executeAt(e, now, lease(leases)))
	require.Equal(t, result{Allowed: true, Limit: leases, Reset: limiter.Hour}, executeAt(e, now, lease(0)), "a renewal")
	require.Equal(t, wait+1, executeAt(e, now, lease(leases)).Wait)
	require.True(t, executeAt(e, now, release(hotKey, "77777")).Allowed)
	require.True(t, executeAt(e, now, lease(leases)).Allowed)
	// Leases 1 to 50,000 have ended.
	require.EqualValues(t, leases/2-1, executeAt(e, epoch+limiter.Hour+leases/2, lease(leases+1)).Remaining)
}

func TestDebtSaturatesInsteadOfWrapping(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	const settles = 20_000 // Their sum is past 2^64.
	for _, algorithm := range algorithms {
		c, r := caller{e: engine.New()}, newRule(algorithm, 1, limiter.MaxWindow)
		for id := range settles {
			name := strconv.Itoa(id)
			results := c.do(atEpoch, withID(check(hotKey, r, 0), name, limiter.Second), settle(hotKey, r, name, limiter.MaxCount))
			if !results[1].Allowed || results[0].Remaining != 0 && id > 0 {
				t.Fatalf("%s, settle %d: %+v", algorithm, id, results)
			}
		}
		c.e.Advance(epoch + limiter.Second)
		e := reload(t, c.e)
		require.Greater(t, e.Inspect([]byte(hotKey), 0)[0].Used, uint64(1000*limiter.MaxCount), algorithm)
		got := executeAt(e, 0, check(hotKey, r, 1))
		require.False(t, got.Allowed, algorithm)
		if algorithm.IsBucket() {
			require.Equal(t, result{Limit: 1, Wait: limiter.MaxWait, Reset: limiter.MaxWait}, got)
		}
	}
}
