package service

import (
	"slices"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
)

// The commonest call by a policy is plain: a lone check of a key with a lasting assignment
// to a policy with no shadow limit. Plain checks are looked up together. If each has
// just one limit, they are given their rules in place, and the batch needs no expansion.

// findPlain fills b.plain. It reports whether every op that goes by a policy is a plain check of one limit.
// A limit with its own cost does not count, because it would replace the call's cost, which Top sums.
func (s *Service) findPlain(b *Batch, catalog *policy.Catalog) (oneLimitEach bool) {
	b.plain = slices.Grow(b.plain[:0], len(b.Ops))[:len(b.Ops)]
	var (
		keys     [policy.BatchKeys][]byte
		policies [policy.BatchKeys]*policy.Policy
		last     *policyStats
		inGroup  bool
	)
	b.custom, oneLimitEach = b.custom[:0], true
	now := s.config.Clock.Now()
	for first := 0; first < len(b.Ops); first += policy.BatchKeys {
		ops := b.Ops[first:min(first+policy.BatchKeys, len(b.Ops))]
		for i := range ops {
			keys[i] = ops[i].Key
		}
		earlier := len(b.custom)
		b.custom = catalog.PlainPolicies(keys[:len(ops)], now, policies[:], b.custom)
		for i := earlier; i < len(b.custom); i++ {
			b.custom[i].Key += first
		}
		for i := range ops {
			var stats *policyStats
			if op, p := &ops[i], policies[i]; op.Rule.Algorithm == byPolicy {
				if p != nil && (last == nil || last.policy != p) {
					last = s.policyStats.of(p)
				}
				if p != nil && !last.hasShadows && op.Kind == limiter.Check && !op.More && !inGroup && b.requests[op.Rule.Limit].Plan == nil {
					stats = last
				}
				oneLimitEach = oneLimitEach && stats != nil && len(p.Limits) == 1 && p.Limits[0].Variant&limiter.OwnCost == 0
			}
			b.plain[first+i], inGroup = stats, ops[i].More
		}
	}
	return oneLimitEach
}

// plainPolicy returns nil unless the op at index i is a plain check.
func (b *Batch) plainPolicy(i int) *policyStats {
	if len(b.plain) == 0 {
		return nil
	}
	return b.plain[i]
}

// setPlainRules gives each plain check the rule of its policy's one limit.
func (s *Service) setPlainRules(b *Batch) {
	wall, custom := s.Time(), b.custom
	for i, stats := range b.plain {
		var l *policy.Limit
		if len(custom) > 0 && custom[0].Key == i {
			l, custom = &custom[0].Limit, custom[1:]
		}
		if stats == nil {
			continue
		}
		if l == nil {
			l = &stats.policy.Limits[0]
		}
		s.applyLimit(&b.Ops[i], l, wall)
	}
}

// countPlain counts the outcomes of checks that were decided in place under their policies.
func (b *Batch) countPlain() {
	var t tally
	for i, stats := range b.plain {
		if result := &b.Results[i]; stats != nil && result.Status == limiter.OK {
			t.count(stats.limits[0], result, result.Allowed)
		}
	}
	t.flush()
}

// expandPlain is a shorter way than expandGroup for a plain check. If the key is banned it adds
// nothing, and returns false.
func (s *Service) expandPlain(x *expansion, op *limiter.Op, stats *policyStats) bool {
	if x.catalog.HasBans() && x.catalog.Ban(op.Key, x.now).Left != 0 {
		return false
	}
	start, limits := len(x.Ops), stats.policy.Limits
	for i := range limits {
		added := x.add(op, i)
		s.applyLimit(added, &limits[i], x.wall)
		added.More = i < len(limits)-1
	}
	x.parts = append(x.parts, part{real: span{int32(start), int32(len(x.Ops))}, stats: stats})
	x.refused = false
	return true
}
