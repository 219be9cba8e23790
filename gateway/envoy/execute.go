package envoy

import (
	"errors"
	"slices"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
	"github.com/limitkv/limitkv/gateway/envoy/rules"
	"github.com/limitkv/limitkv/service"
)

// executePending executes the pending charges as one batch, and stores their outcomes. If nodeStatus
// is not limiter.OK, the ops fail with it instead. groupAllowed is the engine's decision on the checks.
func (s *Service) executePending(p *plan, nodeStatus limiter.Status) (groupAllowed bool, err error) {
	b := s.limits.Batch()
	defer s.limits.Release(b)
	first, end := p.addOps(b)
	if err := b.Accept(); err != nil {
		return false, err
	}
	switch {
	case len(b.Ops) == 0:
		return true, nil
	case nodeStatus != limiter.OK:
		s.limits.Fail(b, nodeStatus)
	default:
		s.limits.Execute(b)
	}
	// The shadow limits start at end. They never change a reply, not even by failing.
	if err := b.Err(0, end); err != nil && !isDenial(err) {
		return false, err
	}
	groupAllowed = limiter.GroupAllowed(b.Ops[first:end], b.Results[first:end])
	for i := first; i < end; i++ {
		groupAllowed = groupAllowed && !b.Banned(i)
	}
	for i := range p.charges {
		if c := &p.charges[i]; c.pending {
			c.storeOutcome(b, groupAllowed)
		}
	}
	return groupAllowed, nil
}

// isDenial reports whether a failure is one that callers can cause by inventing keys, windows or descriptors.
func isDenial(err error) bool {
	return errors.Is(err, service.StatusError(limiter.OutOfMemory)) || errors.Is(err, service.StatusError(limiter.TooManyLimiters)) ||
		errors.Is(err, limiter.ErrGroupSize)
}

// addOps adds the pending refunds, then the checks as one group, and then the shadow limits, which the
// engine charges only if that group was allowed. The checks are b.Ops[first:end]. Peeks form no group.
func (p *plan) addOps(b *service.Batch) (first, end int) {
	for i := range p.charges {
		if c := &p.charges[i]; c.pending && c.op.Refund {
			c.addOp(b)
		}
	}
	first = len(b.Ops)
	hasGroup := false
	for i := range p.charges {
		if c := &p.charges[i]; c.pending && c.canDeny() {
			c.addOp(b).More = c.op.Kind == limiter.Check
			hasGroup = hasGroup || !c.hasPolicy() || slices.ContainsFunc(c.policyPlan.Policy.Limits, isEnforced)
		}
	}
	end = len(b.Ops)
	if end > first {
		b.Ops[end-1].More = false
	}
	// The shadow limits that depend on the decision must come right after their group.
	for _, standalone := range [...]bool{false, true} {
		for i := range p.charges {
			c := &p.charges[i]
			if c.pending && c.isShadow() && !c.op.Refund && standalone == (!hasGroup || c.op.Charging == limiter.Overdraw) {
				c.addOp(b).Standalone = standalone
			}
		}
	}
	return first, end
}

func isEnforced(l policy.Limit) bool { return l.Variant&limiter.Shadow == 0 }

func (c *charge) addOp(b *service.Batch) *limiter.Op {
	c.batchIndex = len(b.Ops)
	op := b.Add(c.op.Kind)
	*op = c.op
	if c.hasPolicy() {
		b.UsePolicy(op, service.PolicyRequest{Plan: &c.policyPlan})
	}
	return op
}

// storeOutcome copies the op's outcome from the executed batch b.
func (c *charge) storeOutcome(b *service.Batch, groupAllowed bool) {
	c.pending = false
	c.result = b.Results[c.batchIndex]
	c.banned = b.Banned(c.batchIndex)
	c.groupAllowed = groupAllowed
	if !c.hasPolicy() || c.result.Status != limiter.OK {
		return
	}
	for d := range b.Details(c.batchIndex) {
		isOverall := d.Result.Allowed == c.result.Allowed && d.Result.Limit == c.result.Limit && d.Result.Remaining == c.result.Remaining
		if isOverall && !d.Shadow() {
			c.policyLimit = rules.DescribeLimit(d.Label, d.Rule, d.WindowLength())
			return
		}
	}
}
