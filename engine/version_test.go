package engine_test

import (
	"compress/gzip"
	"io"
	"math"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/wire"
)

// The traces are random calls as commit 59da70e encoded and answered them. Each has a time, a
// pressure, ops, results, and 0 or the digest afterwards, which covers the bytes of every record.
// Traces with resets have no digests, since that commit also summed up forgotten IDs.
func TestV1EngineRepeatsWhatTheFirstReleaseDid(t *testing.T) {
	file, err := os.Open("testdata/v1-traces.gz")
	require.NoError(t, err)
	defer file.Close()
	unzipped, err := gzip.NewReader(file)
	require.NoError(t, err)
	data, err := io.ReadAll(unzipped)
	require.NoError(t, err)

	var calls, digests int
	for traces := wire.NewReader(data); traces.Len() > 0; {
		e := engine.NewAt(format.V1)
		for r := wire.NewReader(traces.Bytes(len(data))); r.Len() > 0; calls++ {
			mode := engine.Mode{At: limiter.ReadTime(&r), Pressure: limiter.Pressure(r.Byte())}
			encoded, results, digest := r.Bytes(len(data)), r.Bytes(len(data)), r.Uint(math.MaxUint64)
			ops := (&limiter.Decoder{Version: format.V1}).Group(new(wire.NewReader(encoded)), nil)
			require.Equal(t, encoded, encodeOps(ops))
			require.Equal(t, results, limiter.AppendResults(nil, execute(e, mode, ops...)), describe(ops))
			if digest != 0 {
				require.Equal(t, digest, e.Digest())
				digests++
			}
		}
	}
	require.Greater(t, calls, 2000)
	require.Greater(t, digests, 50)
}

func TestV1RefusesWhatItLacks(t *testing.T) {
	r := newRule(limiter.Fixed, 5, limiter.Minute)
	for name, change := range map[string]func(*op){
		"pressure": func(o *op) { o.Pressure = limiter.NoNewKeys },
		"variant":  func(o *op) { o.Rule.Variant = limiter.Global },
		"phase":    func(o *op) { o.Rule.Phase = limiter.Second },
		"partial":  func(o *op) { o.Charging = limiter.Partial },
		"any of":   func(o *op) { o.AnyOf = true },
		"adjust":   func(o *op) { o.Kind = limiter.Adjust },
		"offset":   func(o *op) { *o = op{Kind: limiter.SetWallOffset, Offset: -limiter.Hour} },
	} {
		e, o := engine.NewAt(format.V1), check(hotKey, r, 1)
		executeAt(e, epoch, o)
		change(&o)
		require.Equal(t, result{Status: limiter.UpgradeNeeded}, executeAt(e, epoch, o), name)
		encoded := wire.NewReader(encodeOps([]op{o}))
		require.Empty(t, (&limiter.Decoder{Version: format.V1}).Group(&encoded, nil), name)
		e.Upgrade(format.V2)
		require.True(t, executeAt(e, epoch, o).Allowed, name)
	}

	e := engine.New()
	executeAt(e, epoch, withID(check(hotKey, r, 1), "a", limiter.Minute))
	records := slices.Concat(scan(e.Cut()).buffers...)
	require.ErrorIs(t, engine.NewLoader(format.V1, epoch, 0, 2).Load(records), wire.ErrMalformed)
}

func daily(zone string) rule {
	bounds := [4]micros{epoch - limiter.Day, epoch, epoch + limiter.Day, epoch + 2*limiter.Day}
	return rule{Limit: 20, Capacity: 20, Calendar: limiter.NewCalendar("day "+zone, bounds)}
}

func TestUpgradeMergesTheNamesOfOneZone(t *testing.T) {
	e, kyiv, kiev, uzhgorod := engine.NewAt(format.V1), daily("Europe/Kyiv"), daily("Europe/Kiev"), daily("Europe/Uzhgorod")
	remembered := withID(check(hotKey, kiev, 3), "kept", limiter.Hour)
	locking := check(otherKey, kiev, 20)
	locking.Block = limiter.Hour
	execute(e, atEpoch, withID(check(hotKey, kiev, 1), "forgotten", limiter.Hour), reset(hotKey))
	first := executeAt(e, epoch, remembered)
	execute(e, atEpoch, check(hotKey, kyiv, 2), check(hotKey, uzhgorod, 4), check(hotKey, daily("Europe/Oslo"), 1), check(otherKey, kiev, 1), locking)
	require.Len(t, e.Inspect([]byte(hotKey), epoch), 4)

	replica, before, cut := reload(t, e), e.Digest(), e.Cut()
	e.Upgrade(format.V2)
	replica.Upgrade(format.V2)
	saved := scan(cut)
	require.Equal(t, format.V1, saved.version)
	require.Equal(t, before, saved.load(t).Digest(), "a snapshot in progress stays as it was")
	require.Equal(t, e.Digest(), replica.Digest())

	require.Len(t, e.Inspect([]byte(hotKey), epoch), 2)
	for _, r := range []rule{kyiv, kiev, uzhgorod} {
		require.EqualValues(t, 11, executeAt(e, epoch, peek(hotKey, r)).Remaining)
	}
	require.EqualValues(t, 20, executeAt(e, epoch, peek(hotKey, daily("Europe/Berlin"))).Remaining)
	require.Equal(t, limiter.Hour, executeAt(e, epoch, peek(otherKey, kyiv)).Wait)
	require.Equal(t, first, executeAt(e, epoch, remembered))
	require.Equal(t, limiter.UnknownID, executeAt(e, epoch, settle(hotKey, kyiv, "forgotten", 0)).Status)
	require.True(t, executeAt(e, epoch, settle(hotKey, kyiv, "kept", 1)).Allowed)
	require.EqualValues(t, 13, executeAt(e, epoch, peek(hotKey, kyiv)).Remaining)

	both := group(check(hotKey, kyiv, 1), check(hotKey, kiev, 1))
	require.ErrorIs(t, limiter.ValidateGroup(both), limiter.ErrSameLimiter)
	require.Equal(t, limiter.TooManyLimiters, execute(e, atEpoch, both...)[0].Status)
}

func TestWallOffsetMovesOnlyTheFixedWindowsThatStartAfterIt(t *testing.T) {
	e, now := engine.New(), epoch+limiter.Hour
	day, sliding := check(hotKey, newRule(limiter.Fixed, 1, limiter.Day), 1), check(hotKey, newRule(limiter.Sliding, 1, limiter.Day), 1)
	require.Equal(t, 23*limiter.Hour, executeAt(e, now, day).Reset)
	executeAt(e, now, op{Kind: limiter.SetWallOffset, Offset: 7 * limiter.Hour})
	e = reload(t, e)
	require.Equal(t, 23*limiter.Hour, executeAt(e, now, day).Wait, "a running window keeps its end")
	require.Equal(t, 16*limiter.Hour, executeAt(e, now, check(hotKey, daily("Africa/Accra"), 1)).Reset)
	require.Equal(t, 23*limiter.Hour+1, executeAt(e, now, sliding).Reset)
	require.Equal(t, 17*limiter.Hour, executeAt(e, epoch+limiter.Day, day).Reset)
}
