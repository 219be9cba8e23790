package envoy

import (
	"bytes"
	"slices"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/gateway/envoy/rules"
)

// Descriptors whose rule has quota_mode form groups, as in envoyproxy/ratelimit: one group for each
// pair of backend_name and model_name_override values, and one for each distinct descriptor that has
// neither. A group is exhausted if any member is over its limit. The request is denied if all groups are
// exhausted, or if a descriptor without quota_mode is over its limit.
//
// The engine evaluates a conjunction of ops with at most one disjunction of single ops (AnyOf).
// That covers requests whose groups have one limiter each. For other requests:
//
//  1. The first batch requires every op. If the engine allows it, all groups are charged.
//  2. Otherwise no single hit was charged, and the results identify the exhausted groups. If they do
//     not deny the request, the next batch omits them, and omits the ops that are charged unconditionally.
//  3. Each further batch omits at least one more op, so the number of batches is bounded by maxCharges.

// The entry keys that identify a quota group.
const (
	backendEntryKey = "backend_name"
	modelEntryKey   = "model_name_override"
)

type quotaGroup struct {
	// The group is identified by backend and model or, if both are empty, by entries.
	// All three point into the request.
	backend, model []byte
	entries        []rules.Entry
	exhausted      bool
}

func newQuotaGroup(entries []rules.Entry) (g quotaGroup) {
	for _, e := range entries {
		switch string(e.Key) {
		case backendEntryKey:
			g.backend = e.Value
		case modelEntryKey:
			g.model = e.Value
		}
	}
	if len(g.backend) == 0 && len(g.model) == 0 {
		g.entries = entries
	}
	return g
}

func (g quotaGroup) equal(other quotaGroup) bool {
	return bytes.Equal(g.backend, other.backend) && bytes.Equal(g.model, other.model) &&
		slices.EqualFunc(g.entries, other.entries, func(a, b rules.Entry) bool {
			return bytes.Equal(a.Key, b.Key) && bytes.Equal(a.Value, b.Value)
		})
}

// buildQuotaGroups assigns each quota_mode descriptor to its group, and marks the groups' ops as
// AnyOf if each group consists of one check with its own rule.
func (p *plan) buildQuotaGroups(r *request) {
	useAnyOf := true
	for i := range p.matches {
		m := &p.matches[i]
		if !m.quotaMode || m.chargeIndex == noIndex {
			continue
		}
		group := newQuotaGroup(r.entriesOf(&r.descriptors[i]))
		m.groupIndex = slices.IndexFunc(p.quotaGroups, group.equal)
		c := &p.charges[m.chargeIndex]
		useAnyOf = useAnyOf && m.groupIndex < 0 && c.canDeny() && !c.hasPolicy()
		if m.groupIndex < 0 {
			m.groupIndex = len(p.quotaGroups)
			p.quotaGroups = append(p.quotaGroups, group)
		}
	}
	if !useAnyOf || len(p.quotaGroups) < 2 {
		return
	}
	for i := range p.matches {
		if m := &p.matches[i]; m.groupIndex != noIndex {
			p.charges[m.chargeIndex].op.AnyOf = true
		}
	}
}

// evaluate marks the exhausted quota groups from the charges' results, and returns the request's decision.
// A ban or a failed op denies the request even through a quota_mode descriptor.
func (p *plan) evaluate() (allowed bool) {
	allowed = true
	for i := range p.matches {
		m := &p.matches[i]
		if m.chargeIndex == noIndex {
			continue
		}
		switch c := &p.charges[m.chargeIndex]; {
		case !c.canDeny() || c.result.Allowed:
		case m.groupIndex == noIndex:
			allowed = false
		default:
			p.quotaGroups[m.groupIndex].exhausted = true
			allowed = allowed && c.result.Status == limiter.OK && !c.banned
		}
	}
	return allowed && (len(p.quotaGroups) == 0 || slices.ContainsFunc(p.quotaGroups, func(g quotaGroup) bool { return !g.exhausted }))
}

func (p *plan) isInExhaustedGroup(m *match) bool {
	return m.groupIndex != noIndex && p.quotaGroups[m.groupIndex].exhausted
}

// scheduleRetry marks as pending the checks that a denied batch left uncharged, except those of
// exhausted groups. It reports whether there are any.
func (p *plan) scheduleRetry() (hasPending bool) {
	for i := range p.matches {
		m := &p.matches[i]
		if m.chargeIndex == noIndex || p.isInExhaustedGroup(m) {
			continue
		}
		if c := &p.charges[m.chargeIndex]; c.op.Kind == limiter.Check && c.op.Charging == limiter.Exact {
			c.pending = true
			c.op.AnyOf = false
			hasPending = true
		}
	}
	return hasPending
}
