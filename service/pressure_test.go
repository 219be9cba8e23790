package service

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
)

// newRecords returns count records like model, with distinct keys and 100 bytes each.
func newRecords(count int, model engine.Sampled) (sample []engine.Sampled) {
	model.Window = limiter.Minute
	model.Bytes = 100
	model.Weight = 1
	for i := range count {
		model.Key = fmt.Sprint(model.Algorithm, model.Limit, ":", i)
		sample = append(sample, model)
	}
	return sample
}

func newKeys(count int, algorithm limiter.Algorithm, limit uint64) []engine.Sampled {
	return newRecords(count, engine.Sampled{Algorithm: algorithm, Limit: limit})
}

func newIDs(count int, algorithm limiter.Algorithm, limit uint64, idsPerKey int) []engine.Sampled {
	return newRecords(count, engine.Sampled{Algorithm: algorithm, Limit: limit, IsID: true, ElementBytes: 100, ElementCount: idsPerKey})
}

// newKeysWithDistinctLimits returns count fixed-window keys whose limits start at firstLimit.
func newKeysWithDistinctLimits(count int, firstLimit uint64) (sample []engine.Sampled) {
	for i := range uint64(count) {
		sample = append(sample, newKeys(1, limiter.Fixed, firstLimit+i)...)
	}
	return sample
}

func describeConsumers(set consumerSet) (names []string) {
	for c := range set {
		if c.key != "" {
			names = append(names, "key "+c.key)
		} else {
			names = append(names, fmt.Sprint(c.resource, " of ", c.rule))
		}
	}
	return names
}

func TestAttribution_SelectsConsumers(t *testing.T) {
	type sample = []engine.Sampled
	users := newKeys(300, limiter.Token, 100)
	for name, test := range map[string]struct {
		// Both samples also have users. A nil baseline equals current.
		baseline, current       sample
		catalogBytes, usedBytes float64
		expected                []string
	}{
		"keys":                         {current: newKeys(700, limiter.Fixed, 5), expected: []string{"keys of fixed 5 1m"}},
		"keys of another limit":        {current: newKeys(700, limiter.Token, 5), expected: []string{"keys of token 5 1m"}},
		"keys of many limits":          {current: newKeysWithDistinctLimits(700, 1), expected: []string{"keys of fixed * 1m"}},
		"IDs of existing keys":         {current: newIDs(700, limiter.Token, 100, 50), expected: []string{"ids of token 100 1m"}},
		"new keys with one ID each":    {current: newIDs(700, limiter.Token, 100, 1), expected: []string{"keys of token 100 1m"}},
		"one key":                      {current: sample{{Key: "k", Bytes: 100, Weight: 700}}, expected: []string{"key k"}},
		"the catalog is larger":        {catalogBytes: 40_000},
		"the records are a small part": {usedBytes: 1e7},
		"log entries": {
			current:  newRecords(700, engine.Sampled{Algorithm: limiter.Log, Limit: 5, ElementBytes: 80, ElementCount: 20}),
			expected: []string{"log_entries of log 5 1m"},
		},
		"leases": {
			current:  newRecords(700, engine.Sampled{Algorithm: limiter.Leases, Limit: 5, ElementBytes: 80, ElementCount: 5}),
			expected: []string{"leases of " + limiter.Leases.String() + " 5 1m"},
		},
		"a small rule grows": {
			baseline: newKeys(10, limiter.Fixed, 5), current: newKeys(50, limiter.Fixed, 5),
			expected: []string{"keys of token 100 1m", "keys of fixed 5 1m"},
		},
		"IDs grow beside the catalog": {
			baseline: sample{}, current: newIDs(70, limiter.Token, 100, 1), catalogBytes: 50_000,
			expected: []string{"ids of token 100 1m"},
		},
		"many limits grow": {
			baseline: sample{}, current: newKeysWithDistinctLimits(50, 1),
			expected: []string{"keys of token 100 1m", "keys of fixed * 1m"},
		},
		"other limits are sampled": {
			baseline: newKeysWithDistinctLimits(100, 1), current: newKeysWithDistinctLimits(100, 1000),
			expected: []string{"keys of token 100 1m"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			usage := measureUsage(slices.Concat(users, test.current), test.catalogBytes, test.usedBytes)
			baseline := usage
			if test.baseline != nil {
				baseline = measureUsage(slices.Concat(users, test.baseline), test.catalogBytes, test.usedBytes)
			}
			require.ElementsMatch(t, test.expected, describeConsumers(selectRestricted(usage, baseline)))
		})
	}
}

// newCheck returns a Check of cost 1. id may be empty.
func newCheck(key string, algorithm limiter.Algorithm, limit uint64, id string) limiter.Op {
	op := limiter.Op{Kind: limiter.Check, Key: []byte(key), Cost: 1}
	op.Rule = limiter.Rule{Algorithm: algorithm, Window: limiter.Hour, Limit: limit, Capacity: limit}
	if id != "" {
		op.ID = []byte(id)
		op.Keep = limiter.Hour
	}
	return op
}

// TestAttribution_RefusesOnlyTheConsumer fills a real engine, and takes ops through sampling, marking and execution.
func TestAttribution_RefusesOnlyTheConsumer(t *testing.T) {
	const limit = 1_000_000
	newLease := func(key string, limit uint64, id string) limiter.Op {
		op := newCheck(key, limiter.Leases, limit, id)
		op.Kind = limiter.Acquire
		op.Rule.Window = 0
		return op
	}
	existingKey := func(i int) string { return fmt.Sprint("key:", i%100) }
	for name, test := range map[string]struct {
		newFillOp       func(i int) limiter.Op
		refused, served []limiter.Op
	}{
		"IDs": {
			newFillOp: func(i int) limiter.Op { return newCheck(existingKey(i), limiter.Fixed, limit, fmt.Sprint(i)) },
			refused:   []limiter.Op{newCheck("key:1", limiter.Fixed, limit, "new")},
			served: []limiter.Op{
				newCheck("key:1", limiter.Fixed, limit, ""), newCheck("key:1", limiter.Fixed, limit, "1"), newCheck("new", limiter.Fixed, limit, ""),
			},
		},
		"new keys with IDs": {
			newFillOp: func(i int) limiter.Op { return newCheck(fmt.Sprint("key:", i), limiter.Fixed, limit, "first") },
			refused:   []limiter.Op{newCheck("new", limiter.Fixed, limit, "")},
			served:    []limiter.Op{newCheck("key:1", limiter.Fixed, limit, "second")},
		},
		"log entries": {
			newFillOp: func(i int) limiter.Op { return newCheck(existingKey(i), limiter.Log, limit, "") },
			refused:   []limiter.Op{newCheck("key:1", limiter.Log, limit, "")},
			served:    []limiter.Op{newCheck("new", limiter.Log, 5, "")},
		},
		"leases": {
			newFillOp: func(i int) limiter.Op { return newLease(existingKey(i), limit, fmt.Sprint(i)) },
			refused:   []limiter.Op{newLease("key:1", limit, "new")},
			served:    []limiter.Op{newLease("key:1", limit, "1"), newLease("new", 5, "new")},
		},
	} {
		t.Run(name, func(t *testing.T) {
			e := engine.New()
			now := limiter.Day
			var batch engine.Batch
			execute := func(op limiter.Op) limiter.Status {
				require.NoError(t, op.Validate())
				now += limiter.Millisecond
				batch.Ops = append(batch.Ops[:0], op)
				e.Execute(&batch, engine.Mode{At: now})
				return batch.Results[0].Status
			}
			for i := range 20_000 {
				require.Equal(t, limiter.OK, execute(test.newFillOp(i)))
			}
			usage := measureUsage(e.Sample(now, sampleRecordCount), 0, 0)
			restricted := selectRestricted(usage, usage)
			require.Len(t, restricted, 1, describeConsumers(restricted))

			unrelated := []limiter.Op{newCheck("other:1", limiter.Token, limit, "id"), newCheck("other:2", limiter.Fixed, 5, "id")}
			served := slices.Concat(test.served, unrelated)
			for expected, ops := range map[limiter.Status][]limiter.Op{limiter.OutOfMemory: test.refused, limiter.OK: served} {
				for _, op := range ops {
					op.Pressure = restricted.pressureFor(&op, e)
					require.Equal(t, expected, execute(op), "key %s, ID %s, restricted %s", op.Key, op.ID, describeConsumers(restricted))
				}
			}
		})
	}
}
