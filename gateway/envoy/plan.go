package envoy

import (
	"cmp"
	"slices"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
	"github.com/limitkv/limitkv/gateway/envoy/rules"
	"github.com/limitkv/limitkv/service"
)

// maxCharges bounds the different limiters of a call: a full group, and as many refunds and
// shadow limits again.
const maxCharges = 2 * limiter.MaxGroup

// keyNamespace starts the key or prefix of each assignment that replaces a file's rule.
var keyNamespace = []byte(rules.KeyPrefix)

// plan is what a request asks of the service.
type plan struct {
	// matches has one for each descriptor.
	matches []match
	charges []charge
	// quotaGroups has the groups of the quota_mode descriptors; see quota.go.
	quotaGroups []quotaGroup
	// keys holds the keys of the charges.
	keys []byte
	// replaced has the names of the rules that the request's rules switch off.
	replaced map[string]bool
}

// noIndex is the value of an index that refers to nothing.
const noIndex = -1

// match is one descriptor's part in the plan.
type match struct {
	// rule is nil if the descriptor has no limit.
	rule *rules.Rule
	// limit is the rule's, or the descriptor's override. After execution it is the assigned policy's, if there is one.
	limit rules.Limit
	// quotaMode is that of the file's rule, even if the descriptor has an override.
	quotaMode bool
	// chargeIndex indexes the plan's charges. It is noIndex if the descriptor has neither a limit nor a ban.
	chargeIndex int
	// groupIndex indexes the plan's quotaGroups, or is noIndex.
	groupIndex int
	// hits is the descriptor's own, and hitsSoFar adds those of earlier ones with the same charge.
	hits, hitsSoFar uint64
}

// charge is one op. Descriptors that name the same limiter share it, since a group may not name one twice.
type charge struct {
	op limiter.Op
	// policyPlan replaces the op's rule if hasPolicy. The op executes under it even if its assignment has ended by then.
	policyPlan policy.Plan

	// pending is set if the op belongs in the next batch, and batchIndex is its index there.
	pending    bool
	batchIndex int

	// The remaining fields are the outcome of the last batch that had the op.
	result limiter.Result
	banned bool
	// groupAllowed is set if the engine allowed the batch's group of checks.
	groupAllowed bool
	// policyLimit is the limit of policyPlan that result describes. It is zero if there is none.
	policyLimit rules.Limit
}

func (c *charge) hasPolicy() bool { return c.policyPlan.Policy != nil }

func (c *charge) isShadow() bool { return c.op.Rule.Variant&limiter.Shadow != 0 }

// canDeny reports whether the op's result affects the request's decision.
func (c *charge) canDeny() bool { return !c.op.Refund && !c.isShadow() }

// matchRules finds each descriptor's rule, and reports whether any of them has a limit.
func (p *plan) matchRules(r *request, domain *rules.Domain) (hasLimits bool) {
	p.matches = p.matches[:0]
	clear(p.replaced)
	for i := range r.descriptors {
		p.addMatch(r, &r.descriptors[i], domain)
	}
	for i := range p.matches {
		switch m := &p.matches[i]; {
		case m.rule == nil || m.rule.Unlimited:
		case p.replaced[m.rule.Name]:
			m.rule = nil
		default:
			hasLimits = true
		}
	}
	return hasLimits
}

func (p *plan) addMatch(r *request, d *descriptor, domain *rules.Domain) {
	m := match{
		rule: domain.Match(r.entriesOf(d)), chargeIndex: noIndex, groupIndex: noIndex,
		hits: min(r.hitsOf(d), limiter.MaxCount),
	}
	m.quotaMode = m.rule != nil && m.rule.Quota
	if limit, overridden := rules.NewLimit(d.override.requests, d.override.unit, d.override.multiplier); overridden {
		m.rule = domain.Override
		m.limit = limit
	} else if m.rule != nil {
		m.limit = m.rule.Limit
		p.replace(m.rule.Replaces)
	}
	p.matches = append(p.matches, m)
}

func (p *plan) replace(names []string) {
	for _, name := range names {
		if p.replaced == nil {
			p.replaced = map[string]bool{}
		}
		p.replaced[name] = true
	}
}

// buildCharges turns the matches into charges and quota groups, and reports whether they fit in one batch.
func (p *plan) buildCharges(r *request, domain *rules.Domain, assignments service.Assignments) (fits bool) {
	p.charges = p.charges[:0]
	p.quotaGroups = p.quotaGroups[:0]
	p.keys = p.keys[:0]
	for i := range p.matches {
		if m := &p.matches[i]; m.rule != nil || assignments.HasBans() {
			p.addCharge(m, r, &r.descriptors[i], domain, assignments)
		}
		if len(p.charges) > maxCharges {
			return false
		}
	}
	p.buildQuotaGroups(r)
	checkCount := 0
	for i := range p.charges {
		if p.charges[i].canDeny() {
			checkCount++
		}
	}
	return checkCount <= limiter.MaxGroup
}

func (p *plan) addCharge(m *match, r *request, d *descriptor, domain *rules.Domain, assignments service.Assignments) {
	start := len(p.keys)
	p.keys = domain.AppendKey(p.keys, cmp.Or(m.rule, domain.Override), r.entriesOf(d))
	added := charge{op: newOp(r.mode, m.hits, d.negative), pending: true}
	added.op.Key = p.keys[start:]
	if m.rule != nil {
		added.policyPlan = assignments.FindPlan(added.op.Key, keyNamespace)
	}
	hasLimit := m.rule != nil && !m.rule.Unlimited
	switch {
	case added.hasPolicy():
	case (!hasLimit || m.rule.Shadow) && !d.negative && assignments.IsBanned(added.op.Key):
		// The descriptor has no op that could deny, so it gets one that only the ban denies.
		added.policyPlan = assignments.GetAllowPlan()
		m.quotaMode = false
	case hasLimit:
		added.op.Rule = m.limit.Engine
	default:
		p.keys = p.keys[:start]
		return
	}
	if r.mode == modeCheck {
		m.hits = 0 // The metrics count charged hits.
	}

	m.chargeIndex = slices.IndexFunc(p.charges, func(c charge) bool {
		return c.op.Refund == added.op.Refund && c.op.SameLimiter(&added.op)
	})
	if m.chargeIndex < 0 {
		m.chargeIndex = len(p.charges)
		p.charges = append(p.charges, added)
	} else {
		mergeOp(&p.charges[m.chargeIndex].op, &added.op)
		p.keys = p.keys[:start]
	}
	m.hitsSoFar = p.charges[m.chargeIndex].op.Cost
}

// newOp returns the op for a descriptor's hits, without its key and rule.
func newOp(mode quotaMode, hits uint64, negative bool) limiter.Op {
	switch {
	case mode == modeCheck && negative:
		return limiter.Op{Kind: limiter.Peek}
	case mode == modeCheck:
		return limiter.Op{Kind: limiter.Peek, Cost: max(hits, 1)}
	case negative:
		return limiter.Op{Kind: limiter.Adjust, Cost: hits, Refund: true}
	case hits == 0:
		return limiter.Op{Kind: limiter.Check, Charging: limiter.Probe}
	case hits > 1 || mode == modeConsume:
		return limiter.Op{Kind: limiter.Check, Cost: hits, Charging: limiter.Overdraw}
	default:
		return limiter.Op{Kind: limiter.Check, Cost: hits}
	}
}

// mergeOp adds a repeat to an op on the same limiter. Where they differ, the stricter prevails.
func mergeOp(op, repeat *limiter.Op) {
	op.Cost = min(op.Cost+repeat.Cost, limiter.MaxCount)
	if op.Charging == limiter.Probe || repeat.Charging == limiter.Overdraw {
		op.Charging = repeat.Charging
	}
	if repeat.Rule.Limit < op.Rule.Limit {
		op.Rule = repeat.Rule
	}
}
