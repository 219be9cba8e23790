package engine_test

import (
	"fmt"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
)

func noRest() {}

func TestResetFreesAKeysIDsAndNoSnapshotShowsWhen(t *testing.T) {
	const ids = 5000
	c, r := caller{e: engine.New()}, slowRule(limiter.Fixed, 2*ids)
	for id := range ids {
		c.do(atEpoch, withID(check(hotKey, r, 1), strconv.Itoa(id), limiter.Day))
	}
	usage := c.e.Inspect([]byte(hotKey), epoch)[0]
	require.EqualValues(t, ids, usage.IDs)
	require.Equal(t, limiter.Day, usage.IDsExpire)

	kept := withID(check(hotKey, r, 1), "kept", limiter.Day)
	first := c.do(atEpoch, reset(hotKey), kept)[1]
	digest := c.e.Digest()
	require.Equal(t, 2, reload(t, c.e).Records())
	require.True(t, c.e.Sweepable(epoch, limiter.Roomy))
	for range 3 {
		c.e.Sweep(limiter.Roomy, noRest)
	}
	require.Less(t, c.e.Records(), 10)
	require.Equal(t, digest, c.e.Digest())
	require.Equal(t, digest, c.e.Cut().Digest())
	require.Equal(t, first, c.do(atEpoch, kept)[0])
}

func TestCountOfIDsStaysWithinTwiceTheTruth(t *testing.T) {
	c, r := caller{e: engine.New()}, slowRule(limiter.Fixed, 10_000)
	for id := range micros(1000) {
		now := epoch + id*limiter.Second
		c.do(engine.Mode{At: now}, withID(check(hotKey, r, 1), fmt.Sprint(id), 100*limiter.Second))
		counted, truth := c.e.Inspect([]byte(hotKey), now)[0].IDs, uint64(min(id+1, 100))
		require.True(t, truth <= counted && counted <= 2*truth, "%d for %d", counted, truth)
	}
}

func TestOnlyTheCeilingWaivesTheGracePeriod(t *testing.T) {
	for pressure, known := range map[limiter.Pressure]bool{limiter.Roomy: true, limiter.NoNewKeys: true, limiter.NoGrowth: false} {
		e := engine.New()
		executeAt(e, epoch, check(hotKey, newRule(limiter.Token, 100, limiter.Minute), 1))
		require.False(t, e.Knows([]byte(otherKey)))
		e.Advance(epoch + 9*limiter.Second)
		e.Sweep(pressure, noRest)
		require.Equal(t, known, e.Knows([]byte(hotKey)))
		e.Advance(epoch + 12*limiter.Second)
		e.Sweep(pressure, noRest)
		require.False(t, e.Knows([]byte(hotKey)))
	}
}

// crowdedPool returns an engine with a pool among many other records of its shard. A minute after
// the epoch, all but a tenth of the leases have ended.
func crowdedPool(leases int) *engine.Engine {
	c := caller{e: engine.New()}
	for id := range leases {
		ttl := limiter.Second
		if id%10 == 0 {
			ttl = limiter.Day
		}
		c.do(atEpoch, acquire(hotKey, limiter.MaxCount, strconv.Itoa(id), ttl))
	}
	for n, next := 0, neighbours(c.e, hotKey); n < 500; n++ {
		c.do(atEpoch, check(next(), slowRule(limiter.Token, 1), 1))
	}
	return c.e
}

func poolBytes(e *engine.Engine) (bytes int) {
	for _, s := range e.Sample(0, 0) {
		if s.Key == hotKey && s.Algorithm == limiter.Leases {
			bytes += s.Bytes
		}
	}
	return bytes
}

func TestLargePoolIsTrimmedWhileItsShardIsBusy(t *testing.T) {
	e := crowdedPool(2000)
	before, table := poolBytes(e), e.TableOf(hotKey)
	require.Greater(t, before, 2000*150)
	e.Advance(epoch + limiter.Minute)
	require.True(t, e.Sweepable(e.Now(), limiter.Roomy))
	digest := e.Digest()
	e.Sweep(limiter.Roomy, noRest)
	require.InEpsilon(t, before/10, poolBytes(e), 0.1)
	require.Same(t, table, e.TableOf(hotKey), "no caller had a rebuild to help with")
	require.Equal(t, digest, e.Digest())
	require.False(t, e.Sweepable(e.Now(), limiter.Roomy))
}

func TestCallerWhoHelpsASweepDoesAllOfIt(t *testing.T) {
	e := crowdedPool(2000)
	before, table := poolBytes(e), e.TableOf(hotKey)
	e.Advance(epoch + limiter.Minute)
	step := stepwise(func(b *engine.Batch) { e.SweepShard(b, hotKey) })
	for range 20 {
		require.True(t, step())
	}
	executeAt(e, 0, peek(neighbours(e, hotKey)(), slowRule(limiter.Token, 1)))
	require.NotSame(t, table, e.TableOf(hotKey))
	for parked := true; parked; {
		parked = step()
	}
	require.InEpsilon(t, before/10, poolBytes(e), 0.1)
}

func TestSampleEstimatesWhatFillsMemory(t *testing.T) {
	const keys, ids, entries = 20_000, 5000, 20_000
	c := caller{e: engine.New()}
	for i := range keys {
		c.do(atEpoch, check(userKey(i), newRule(limiter.Fixed, 5, limiter.Day), 1))
	}
	for i := range ids {
		c.do(atEpoch, withID(check("ids", slowRule(limiter.Token, ids), 1), strconv.Itoa(i), limiter.Day))
	}
	for i := range micros(entries) {
		c.do(engine.Mode{At: epoch + 100*i}, check("log", slowRule(limiter.Log, entries), 1))
	}
	for _, e := range []*engine.Engine{c.e, reload(t, c.e)} {
		records, bytes := map[uint64]float64{}, map[limiter.Algorithm]float64{}
		for _, s := range e.Sample(0, 4000) {
			records[s.Limit] += s.Weight
			bytes[s.Algorithm] += s.Weight * float64(s.Bytes)
		}
		require.InEpsilon(t, keys, records[5], 0.2)
		require.InEpsilon(t, ids, records[ids], 0.3)
		require.InEpsilon(t, 1, records[entries], 0.01)
		require.InEpsilon(t, 38*keys, bytes[limiter.Fixed], 0.2)
		require.InEpsilon(t, 3.6*entries, bytes[limiter.Log], 0.2)
	}
}
