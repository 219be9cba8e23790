package engine_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/wire"
)

// samples returns a short run of valid ops for each profile, with the engine that ran them and its results.
func samples(visit func(ops []op, results []result, e *engine.Engine)) {
	for seed, p := range profiles() {
		p.tokenRefunds = true
		p.keys = min(p.keys, 2) // The third key is long, which only slows the fuzzer down.
		g, e := newGenerator(p, uint64(seed)), engine.New()
		var ops []op
		for len(ops) < 40 {
			ops = append(ops, g.next(epoch)...)
		}
		visit(ops, execute(e, atEpoch, ops...), e)
	}
}

func encodeOps(ops []op) []byte { return new(limiter.Encoder).Append(nil, ops) }

// decodeOps returns the groups that come before any fault.
func decodeOps(data []byte) (ops []op, err error) {
	var d limiter.Decoder
	r := wire.NewReader(data)
	for r.Len() > 0 {
		ops = d.Group(&r, ops)
	}
	return ops, r.Err()
}

func TestOpsAndResultsSurviveEncoding(t *testing.T) {
	samples(func(ops []op, results []result, _ *engine.Engine) {
		decoded, err := decodeOps(encodeOps(ops))
		require.NoError(t, err)
		for i := range decoded {
			if len(decoded[i].Key) == 0 {
				decoded[i].Key = nil
			}
		}
		require.Equal(t, ops, decoded)

		read := make([]result, len(results))
		data := limiter.AppendResults(nil, results)
		require.NoError(t, limiter.ReadResults(data, read))
		require.Equal(t, results, read)
		require.Error(t, limiter.ReadResults(data[:len(data)-1], read))
		require.Error(t, limiter.ReadResults(data, read[1:]))
	})
}

func TestDecoderRefusesWhatTheEngineCannotRun(t *testing.T) {
	r := newRule(limiter.Token, 10, limiter.Second)
	one := check(hotKey, r, 1)
	var tooMany []op
	for key := range limiter.MaxGroup + 1 {
		tooMany = append(tooMany, check(userKey(key), r, 1))
	}
	for name, ops := range map[string][]op{
		"unknown kind":          {{Kind: limiter.Reshard + 1}},
		"unknown algorithm":     {check(hotKey, newRule(limiter.Leases+1, 1, limiter.Second), 1)},
		"empty key":             {check("", r, 1)},
		"long key":              {check(string(make([]byte, limiter.MaxKeyBytes+1)), r, 1)},
		"long ID":               {withID(one, string(make([]byte, limiter.MaxIDBytes+1)), limiter.Second)},
		"short window":          {check(hotKey, newRule(limiter.Fixed, 1, limiter.MinWindow-1), 1)},
		"long window":           {check(hotKey, newRule(limiter.Fixed, 1, limiter.MaxWindow+1), 1)},
		"large limit":           {check(hotKey, newRule(limiter.Fixed, limiter.MaxCount+1, limiter.Second), 1)},
		"large cost":            {check(hotKey, r, limiter.MaxCount+1)},
		"no capacity":           {check(hotKey, rule{Algorithm: limiter.Token, Window: limiter.Second, Limit: 1}, 1)},
		"calendar bucket":       {check(hotKey, rule{Algorithm: limiter.Token, Limit: 1, Capacity: 1, Calendar: &limiter.Calendar{Name: "day"}}, 1)},
		"check of a pool":       {check(hotKey, newRule(limiter.Leases, 1, 0), 1)},
		"settle without ID":     {settle(hotKey, r, "", 1)},
		"lease without an end":  {acquire(hotKey, 1, "a", 0)},
		"unfinished group":      group(one, check(otherKey, r, 1))[:1],
		"one limiter twice":     group(one, one),
		"group with a peek":     group(one, peek(otherKey, r)),
		"group with two IDs":    group(withID(one, "a", 1), withID(check(otherKey, r, 1), "b", 1)),
		"group that is too big": group(tooMany...),
	} {
		decoded, err := decodeOps(encodeOps(ops))
		require.ErrorIs(t, err, wire.ErrMalformed, name)
		require.Empty(t, decoded, name)
	}
}

func TestLoaderRefusesTruncatedAndRepeatedRecords(t *testing.T) {
	for _, algorithm := range algorithms {
		e := engine.New()
		executeAt(e, epoch, check(hotKey, slowRule(algorithm, 10), 1))
		record := slices.Concat(scan(e.Cut()).buffers...)
		require.NoError(t, engine.NewLoader(format.Latest, epoch, 0, 1).Load(record))
		require.ErrorIs(t, engine.NewLoader(format.Latest, epoch, 0, 2).Load(slices.Concat(record, record)), wire.ErrMalformed)
		for size := 1; size < len(record); size++ {
			require.ErrorIs(t, engine.NewLoader(format.Latest, epoch, 0, 1).Load(record[:size]), wire.ErrMalformed, "%s, %d bytes", algorithm, size)
		}
	}
}

// requireSound fails unless the results can be sent and the engine can be saved and loaded.
func requireSound(t *testing.T, e *engine.Engine, results []result) {
	require.NoError(t, limiter.ReadResults(limiter.AppendResults(nil, results), slices.Clone(results)), "%+v", results)
	require.Equal(t, e.Digest(), reload(t, e).Digest())
}

func FuzzOps(f *testing.F) {
	samples(func(ops []op, _ []result, _ *engine.Engine) { f.Add(encodeOps(ops), uint16(300)) })
	f.Fuzz(func(t *testing.T, data []byte, tick uint16) {
		ops, _ := decodeOps(data)
		encoded := encodeOps(ops)
		again, err := decodeOps(encoded)
		require.NoError(t, err)
		require.Len(t, again, len(ops))
		require.Equal(t, encoded, encodeOps(again))

		e := engine.New()
		e.Advance(epoch)
		var results []result
		for ; len(ops) > 0; ops = ops[limiter.GroupLen(ops):] {
			results = append(results, execute(e, engine.Mode{At: e.Now() + micros(tick)}, ops[:limiter.GroupLen(ops)]...)...)
		}
		requireSound(t, e, results)
	})
}

func FuzzResults(f *testing.F) {
	samples(func(_ []op, results []result, _ *engine.Engine) {
		f.Add(limiter.AppendResults(nil, results[:3]), uint8(3))
	})
	f.Fuzz(func(t *testing.T, data []byte, count uint8) {
		results, again := make([]result, count), make([]result, count)
		if limiter.ReadResults(data, results) != nil {
			return
		}
		require.NoError(t, limiter.ReadResults(limiter.AppendResults(nil, results), again))
		require.Equal(t, results, again)
	})
}

func FuzzLoader(f *testing.F) {
	samples(func(_ []op, _ []result, e *engine.Engine) {
		f.Add(slices.Concat(scan(e.Cut()).buffers...), uint32(700))
	})
	f.Fuzz(func(t *testing.T, data []byte, elapsed uint32) {
		loader := engine.NewLoader(format.Latest, epoch, 0, len(data)/8)
		if loader.Load(data) != nil {
			return
		}
		e := loader.Engine()
		requireSound(t, e, nil)
		var results []result
		for _, key := range allKeys(e, epoch) {
			for _, u := range e.Inspect([]byte(key), epoch) {
				results = append(results, execute(e, engine.Mode{At: epoch + micros(elapsed)}, exercise(key, &u)...)...)
			}
			sweepShard(e, key)
		}
		requireSound(t, e, results)
	})
}

// exercise returns valid ops that read and change what u describes.
func exercise(key string, u *limiter.Usage) []op {
	r := rule{Algorithm: u.Algorithm, Window: u.Window, Variant: u.Variant, Phase: u.Phase, Limit: max(u.Limit, 1), Capacity: max(u.Capacity, 1)}
	if u.Algorithm == limiter.Leases {
		ops := []op{acquire(key, r.Limit, "1", limiter.Second)}
		for _, lease := range slices.Collect(u.AllLeases()) {
			ops = append(ops, release(key, lease.ID))
		}
		return ops
	}
	if u.Calendar != "" {
		r.Calendar = &limiter.Calendar{Name: u.Calendar, Bounds: [4]micros{epoch - limiter.Day, epoch, epoch + limiter.Day, epoch + 2*limiter.Day}}
	}
	return []op{peek(key, r), withID(check(key, r, 1), "1", limiter.Second), settle(key, r, "1", 0), settle(key, r, "2", 9), check(key, r, r.Capacity), adjustBy(key, r, -2)}
}
