package engine_test

import (
	"errors"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
)

func TestFailedSnapshotLeavesTheNextOneWhole(t *testing.T) {
	e := engine.New()
	for key := range 3000 {
		executeAt(e, epoch, check(userKey(key), slowRule(algorithms[key%5], 4), 1))
	}
	cut, refused, saves := e.TryCut(), errors.New("disk full"), 0
	require.Nil(t, e.TryCut(), "only one snapshot runs at a time")
	require.ErrorIs(t, cut.Scan(func([]byte) error { saves++; return refused }), refused)
	require.Equal(t, 1, saves)
	require.Equal(t, e.Digest(), reload(t, e).Digest())
	require.Len(t, allKeys(reload(t, e), 0), 3000)
}

func TestSnapshotKeepsWhatExpiresOrChangesDuringIt(t *testing.T) {
	for _, algorithm := range algorithms {
		e, r := engine.New(), newRule(algorithm, 10, limiter.Second)
		for key := range 3 {
			executeAt(e, epoch, withID(check(userKey(key), r, 4), "a", limiter.Second))
		}
		want, cut := e.Digest(), e.Cut()
		execute(e, atEpoch, check(userKey(0), r, 1), reset(userKey(1)), check(otherKey, r, 1))
		require.NotEqual(t, want, e.Digest())
		e.Advance(epoch + limiter.Hour)
		e.Sweep(limiter.NoGrowth, func() {})
		sweepShard(e, userKey(2))
		require.Equal(t, want, scan(cut).load(t).Digest(), algorithm)
	}
}

func TestResumedEngineNumbersItsStepsOnAndCanStillBeCut(t *testing.T) {
	c := caller{e: engine.New()}
	o, journal := check(hotKey, slowRule(limiter.Token, 10), 1), engine.Mode{At: epoch, Journal: true}
	c.do(atEpoch, op{Kind: limiter.Flush}, o)
	scan(c.e.Cut())
	c.e.ResumeAt(1000)
	from := scan(c.e.Cut())
	require.EqualValues(t, 1000, from.sequence)
	require.EqualValues(t, 8, c.do(journal, o)[0].Remaining)
	requireReplayable(t, c.e, from, c.steps)
}

// The Flush runs inside the scan, so the test would hang if it waited for the snapshot.
func TestFlushDuringASnapshotNeitherWaitsNorSpoilsIt(t *testing.T) {
	for _, flushAt := range []int{1, 200, 700} {
		e := engine.New()
		fill := func() {
			for key := range 600 {
				executeAt(e, epoch, withID(check(userKey(key), slowRule(algorithms[key%5], 4), 1), "a", limiter.Hour))
			}
		}
		fill()
		execute(e, atEpoch, reset(userKey(0)))
		want, cut := e.Digest(), e.Cut()
		loader, saves := engine.NewLoader(cut.Version, cut.At, 0, 0), 0
		digest, err := cut.ScanDigest(func(records []byte) error {
			saves++
			if saves == flushAt || saves == flushAt+50 {
				execute(e, atEpoch, check(userKey(5), slowRule(algorithms[0], 4), 1), op{Kind: limiter.Flush})
				require.Empty(t, allKeys(e, 0))
				fill()
			}
			return loader.Load(records)
		})
		require.NoError(t, err)
		require.Greater(t, saves, flushAt+50)
		require.Equal(t, want, digest)
		require.Equal(t, want, loader.Engine().Digest())
		require.Equal(t, e.Digest(), reload(t, e).Digest(), "the next snapshot")
	}
}

func TestSnapshotKeepsIDsThatAreForgottenDuringIt(t *testing.T) {
	e, r := engine.New(), slowRule(limiter.Token, 1000)
	for id := range 200 {
		executeAt(e, epoch, withID(check(hotKey, r, 1), strconv.Itoa(id), limiter.Hour))
	}
	want, cut := e.Digest(), e.Cut()
	executeAt(e, epoch, reset(hotKey))
	e.Sweep(limiter.NoGrowth, func() {})
	require.Equal(t, want, cut.Digest())
}
