package engine_test

import (
	"fmt"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/format"
)

type (
	micros = limiter.Micros
	op     = limiter.Op
	result = limiter.Result
	rule   = limiter.Rule
)

// epoch is 2027-01-01T00:00:00Z.
const epoch = 1_798_761_600 * limiter.Second

var algorithms = []limiter.Algorithm{limiter.Fixed, limiter.Sliding, limiter.Log, limiter.Token, limiter.Leaky}

func newRule(algorithm limiter.Algorithm, limit uint64, window micros) rule {
	return rule{Algorithm: algorithm, Window: window, Limit: limit, Capacity: limit}
}

// rounds returns how many of n rounds to run.
func rounds(n int) int {
	if testing.Short() {
		return (n + 4) / 5
	}
	return n
}

// userKey returns a 17-byte key.
func userKey(n int) string { return fmt.Sprintf("user:%012d", n) }

func check(key string, r rule, cost uint64) op {
	return op{Kind: limiter.Check, Key: []byte(key), Rule: r, Cost: cost}
}

func peek(key string, r rule) op {
	return op{Kind: limiter.Peek, Key: []byte(key), Rule: r, Cost: 1}
}

func withID(o op, id string, keep micros) op {
	o.ID, o.Keep = []byte(id), keep
	return o
}

func settle(key string, r rule, id string, cost uint64) op {
	return op{Kind: limiter.Settle, Key: []byte(key), Rule: r, ID: []byte(id), Cost: cost}
}

func acquire(key string, limit uint64, id string, ttl micros) op {
	return withID(op{Kind: limiter.Acquire, Key: []byte(key), Rule: newRule(limiter.Leases, limit, 0), Cost: 1}, id, ttl)
}

func release(key, id string) op {
	return op{Kind: limiter.Release, Key: []byte(key), Rule: rule{Algorithm: limiter.Leases}, ID: []byte(id)}
}

func adjustBy(key string, r rule, n int64) op {
	return op{Kind: limiter.Adjust, Key: []byte(key), Rule: r, Cost: uint64(max(n, -n)), Refund: n < 0}
}

func reset(key string) op { return op{Kind: limiter.Reset, Key: []byte(key)} }

// group joins checks into one that is charged all or not at all.
func group(ops ...op) []op {
	for i := range ops {
		ops[i].More = i < len(ops)-1
	}
	return ops
}

func execute(e *engine.Engine, mode engine.Mode, ops ...op) []result {
	b := engine.Batch{Ops: ops}
	e.Execute(&b, mode)
	return b.Results
}

func executeAt(e *engine.Engine, at micros, o op) result {
	return execute(e, engine.Mode{At: at}, o)[0]
}

// snapshot is what a cut saved.
type snapshot struct {
	sequence   uint64
	at, latest micros
	records    int
	version    format.Version
	wallOffset micros
	buffers    [][]byte
}

func scan(cut *engine.Cut) snapshot {
	s := snapshot{sequence: cut.Sequence, at: cut.At, records: cut.Records(), version: cut.Version, wallOffset: cut.WallOffset}
	_ = cut.Scan(func(records []byte) error { // Scan has no errors but this function's.
		s.buffers = append(s.buffers, slices.Clone(records))
		return nil
	})
	s.latest = cut.Latest()
	return s
}

func (s snapshot) load(t testing.TB) *engine.Engine {
	t.Helper()
	loader := engine.NewLoader(s.version, s.at, s.wallOffset, s.records)
	for _, records := range s.buffers {
		require.NoError(t, loader.Load(records))
	}
	return loader.Engine()
}

// reload returns a new engine made from a snapshot of one that nobody is using.
func reload(t testing.TB, e *engine.Engine) *engine.Engine {
	t.Helper()
	return scan(e.Cut()).load(t)
}

// sweepShard rebuilds the table of a key without anything that has expired.
func sweepShard(e *engine.Engine, key string) { e.SweepShard(new(engine.Batch), key) }

// neighbours returns a source of new keys that share a shard with key.
func neighbours(e *engine.Engine, key string) func() string {
	shard, name := e.ShardOf(key), []byte("neighbour:")
	var n int64
	return func() string {
		for {
			n++
			if candidate := strconv.AppendInt(name, n, 36); e.ShardOf(string(candidate)) == shard {
				return string(candidate)
			}
		}
	}
}

func allKeys(e *engine.Engine, at micros) (keys []string) {
	for cursor := 0; ; {
		cursor = e.Keys(cursor, at, func(key []byte) { keys = append(keys, string(key)) })
		if cursor == 0 {
			slices.Sort(keys)
			return keys
		}
	}
}

// describe prints ops for a failure message.
func describe(ops []op) (text string) {
	for _, o := range ops {
		kind := []string{"check", "peek", "settle", "acquire", "release", "reset", "flush", "offset", "configure", "clear", "adjust"}[o.Kind]
		text += fmt.Sprintf("[%s %.20q %+v cost=%d id=%.10q keep=%d block=%d charging=%d anyOf=%t refund=%t]", kind, o.Key, o.Rule, o.Cost, o.ID, o.Keep, o.Block, o.Charging, o.AnyOf, o.Refund)
	}
	return text
}

func skipIfShort(t *testing.T) {
	if testing.Short() {
		t.Skip("needs a lot of data")
	}
}
