package engine_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
)

func TestShadowCheckIsChargedOnlyAfterAnAllowedGroup(t *testing.T) {
	e, trial := engine.New(), newRule(limiter.Fixed, 2, limiter.Hour)
	trial.Variant = limiter.Shadow
	call := func(mode engine.Mode, cost uint64) result {
		shadow := check(hotKey, trial, 1)
		shadow.Block = limiter.Day
		return execute(e, mode, check(hotKey, newRule(limiter.Fixed, 5, limiter.Hour), cost), shadow)[1]
	}
	require.Equal(t, limiter.ReadOnly, call(engine.Mode{At: epoch, ReadOnly: true}, 1).Status)
	require.Equal(t, result{Allowed: true, Limit: 2, Remaining: 1, Reset: limiter.Hour}, call(atEpoch, 1))
	require.Equal(t, result{Allowed: true, Limit: 2, Remaining: 1, Reset: limiter.Hour}, call(atEpoch, 5), "the real limit denies")
	require.True(t, call(atEpoch, 1).Allowed)
	require.Equal(t, result{Limit: 2, Wait: limiter.Hour, Reset: limiter.Hour}, call(atEpoch, 1), "it never locks")
	require.True(t, call(atEpoch, 5).Allowed)
}

func TestShadowLimitersHaveTheirOwnCap(t *testing.T) {
	e := engine.New()
	for _, variant := range []limiter.Variant{limiter.Shadow, 0} {
		for i := range micros(limiter.MaxLimitersPerKey + 1) {
			o := check(hotKey, newRule(limiter.Token, 1, limiter.Hour+i), 1)
			o.Rule.Variant, o.Standalone = variant, true
			require.Equal(t, i == limiter.MaxLimitersPerKey, executeAt(e, epoch, o).Status == limiter.TooManyLimiters)
		}
	}
}

func TestPoliciesAreJournalledAndSavedAndOutliveAFlush(t *testing.T) {
	ban := func(key string) op {
		return op{Kind: limiter.Configure, Change: (&policy.Change{Verb: policy.Ban, Key: []byte(key)}).Append(nil)}
	}
	c, journal := caller{e: engine.New()}, engine.Mode{At: epoch, Journal: true}
	require.Equal(t, limiter.ReadOnly, c.do(engine.Mode{ReadOnly: true}, ban(hotKey))[0].Status)
	require.Equal(t, limiter.Rejected, c.do(journal, op{Kind: limiter.Configure, Change: []byte{0xff}})[0].Status)
	require.Zero(t, c.e.Digest())
	c.do(journal, ban(hotKey), check(hotKey, slowRule(limiter.Token, 1), 1))
	atCut, cut := c.e.Digest(), c.e.Cut()
	c.do(journal, ban(otherKey), op{Kind: limiter.Flush})
	saved := scan(cut)
	require.Equal(t, atCut, saved.load(t).Digest())
	requireReplayable(t, c.e, saved, c.steps)
	_, banned := reload(t, c.e).Policies().Counts()
	require.Equal(t, 2, banned)
	require.Equal(t, c.e.Digest(), c.e.Cut().Digest())
}
