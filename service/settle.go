package service

import (
	"slices"

	"github.com/limitkv/limitkv/engine/calendar"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
)

// Settle corrects the charge with this ID to cost, on each of the key's limiters that remembers it,
// whichever policy the key has now. It reports false if they were all settled already. revision is a Batch's.
func (s *Service) Settle(key, id []byte, cost, revision uint64) (settled bool, err error) {
	model := limiter.Op{Kind: limiter.Settle, Key: key, ID: id, Cost: cost, Rule: limiter.Rule{Window: limiter.MinWindow}}
	if err := validate([]limiter.Op{model}); err != nil {
		return false, err
	}
	e, status := s.engineWithPolicies(revision)
	if status != limiter.OK {
		return false, StatusError(status)
	}
	// In a region, a global limit's IDs are at home, and only the policy shows that there is one.
	var plan policy.Plan
	if e.Policies().Plan(key, s.config.Clock.Now(), &plan) && slices.ContainsFunc(plan.Policy.Limits, forbidsSettling) {
		return false, ErrSettleGlobal
	}
	usages, err := s.Usages(key)
	if err != nil {
		return false, err
	}
	b := s.Batch()
	defer s.Release(b)
	for _, usage := range usages {
		if usage.IDsExpire > 0 && !leftAlone(usage.Variant) {
			model.Rule = s.ruleOf(&usage)
			*b.Add(limiter.Settle) = model
		}
	}
	if err := b.Accept(); err != nil {
		return false, err
	}
	known := false
	if len(b.Ops) > 0 {
		s.Execute(b)
	}
	for i := range b.Ops {
		if b.Results[i].Status == limiter.UnknownID {
			b.Results[i].Status = limiter.OK
		} else {
			known, settled = true, settled || b.Results[i].Allowed
		}
	}
	if !known {
		return false, StatusError(limiter.UnknownID)
	}
	return settled, b.Err(0, len(b.Ops))
}

// leftAlone reports whether settling passes over a limit. No global limit can be settled, but
// one that only watches must not make the call fail.
func leftAlone(v limiter.Variant) bool {
	const globalShadow = limiter.Global | limiter.Shadow
	return v&limiter.OwnCost != 0 || v&globalShadow == globalShadow
}

func forbidsSettling(l policy.Limit) bool {
	return l.Variant&limiter.Global != 0 && !leftAlone(l.Variant)
}

// ruleOf returns the rule that names a limiter and leaves its figures as they are.
func (s *Service) ruleOf(u *Usage) limiter.Rule {
	r := limiter.Rule{Algorithm: u.Algorithm, Variant: u.Variant, Window: u.Window, Phase: u.Phase, Limit: u.Limit, Capacity: u.Capacity}
	if window, ok := calendar.Named(u.Calendar); ok {
		s.SetWindow(&r, &window)
	}
	return r
}
