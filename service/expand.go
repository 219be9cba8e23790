package service

import (
	"slices"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
)

// Policies and bans are applied here, before the log, so the engine and the log see only
// concrete rules. Each of the front end's ops becomes a part: no op if its key is banned or
// unlimited, the op itself if it has a rule, and otherwise one for each limit of its policy.
// After the engine has run them, fold.go makes one result of each part.

// expansion is the ops that the engine runs for a batch.
type expansion struct {
	engine.Batch
	// limitOf has, for each op, the index of its limit in its part's policy.
	limitOf []uint8
	// parts has one for each of the front end's ops. It is empty if the batch was not expanded.
	parts []part
	// plans has the plan of each op in the group that is being expanded.
	plans []policy.Plan
	// refused is set if the last real group was banned or rejected, and so never reaches the engine.
	refused bool
	tally   tally

	catalog   *policy.Catalog
	now, wall limiter.Micros
}

type part struct {
	real, shadows span
	// banned is how long the key's ban lasts, or 0.
	banned limiter.Micros
	// stats is nil unless the op goes by a policy.
	stats *policyStats
}

// span is a range of the expansion's ops.
type span struct{ from, to int32 }

func bannable(op *limiter.Op) bool {
	return decides(op) || op.Kind == limiter.Peek || op.Kind == limiter.Adjust
}

func (s *Service) anyBanned(ops []limiter.Op, catalog *policy.Catalog) bool {
	if !catalog.HasBans() {
		return false
	}
	now := s.config.Clock.Now()
	for i := range ops {
		if bannable(&ops[i]) && catalog.Ban(ops[i].Key, now).Left != 0 {
			return true
		}
	}
	return false
}

func (s *Service) expand(b *Batch, catalog *policy.Catalog) {
	x := &b.expansion
	x.Ops, x.limitOf, x.parts = x.Ops[:0], x.limitOf[:0], x.parts[:0]
	x.catalog, x.now, x.refused = catalog, s.config.Clock.Now(), false
	x.wall = x.now + s.WallOffset()
	b.PrepareResults()
	for i := range b.custom {
		b.plain[b.custom[i].Key] = nil // expandPlain knows only a policy's own limits.
	}
	for first := 0; first < len(b.Ops); first = len(x.parts) {
		b.Results[first].Status = limiter.OK
		if stats := b.plainPolicy(first); stats != nil && s.expandPlain(x, &b.Ops[first], stats) {
			continue
		}
		group, start := b.Ops[first:first+limiter.GroupLen(b.Ops[first:])], len(x.Ops)
		if err := s.expandGroup(b, group); err != nil {
			x.Ops, x.limitOf = x.Ops[:start], x.limitOf[:start]
			x.parts = append(x.parts[:first], make([]part, len(group))...)
			b.reject(first, len(group), err)
			x.refused = true
		}
	}
	x.catalog = nil
	clear(x.plans[:cap(x.plans)])
}

// expandGroup adds the parts of one op or group: all real limits, as one group, and then the shadow limits.
func (s *Service) expandGroup(b *Batch, group []limiter.Op) error {
	x := &b.expansion
	parts, unusual, err := s.lookUp(b, group)
	if err != nil {
		return err
	}
	start, banned := len(x.Ops), false
	for i := range group {
		op, p := &group[i], &parts[i]
		p.real.from = int32(len(x.Ops))
		switch {
		case p.banned != 0 && op.Kind != limiter.Adjust:
			banned = true
		case p.stats == nil:
			x.add(op, 0)
		case b.isLabelled(op):
			err = s.addLabelled(x, op, &x.plans[i], b.policyRequest(op).Label)
		default:
			s.addLimits(x, op, &x.plans[i], 0)
		}
		p.real.to = int32(len(x.Ops))
	}
	realOps := x.Ops[start:]
	join(realOps)
	if err == nil && unusual && len(realOps) > 0 {
		err = limiter.ValidateGroup(realOps[:limiter.GroupLen(realOps)])
	}
	followsVerdict := group[0].Rule.Variant&limiter.Shadow != 0 && group[0].Kind == limiter.Check && !group[0].Standalone
	if banned || followsVerdict && x.refused {
		onlyLook(realOps)
	}
	if !followsVerdict {
		x.refused = banned
	}
	if banned || err != nil || b.isLabelled(&group[0]) {
		return err
	}
	for i := range group {
		if p := &parts[i]; p.stats != nil && p.stats.hasShadows {
			p.shadows.from = int32(len(x.Ops))
			s.addLimits(x, &group[i], &x.plans[i], limiter.Shadow)
			p.shadows.to = int32(len(x.Ops))
		}
	}
	for i := start + len(realOps); i < len(x.Ops); i++ {
		x.Ops[i].Standalone = len(realOps) == 0 && x.Ops[i].Kind == limiter.Check
	}
	return nil
}

// lookUp starts a part for each op of a group, with its ban and its plan. It reports whether the
// group's rules need validating: a policy's own were validated together when it was set.
func (s *Service) lookUp(b *Batch, group []limiter.Op) (parts []part, unusual bool, err error) {
	x := &b.expansion
	for len(x.plans) < len(group) {
		x.plans = append(x.plans, policy.Plan{})
	}
	for i := range group {
		op, plan := &group[i], &x.plans[i]
		x.parts = append(x.parts, part{})
		p := &x.parts[len(x.parts)-1]
		if x.catalog.HasBans() && bannable(op) {
			p.banned = x.catalog.Ban(op.Key, x.now).Left
		}
		request := b.policyRequest(op)
		if request == nil || p.banned != 0 && op.Kind != limiter.Adjust {
			continue
		}
		if request.Plan != nil {
			*plan = *request.Plan
		} else if err := findPlan(x.catalog, op.Key, request.Default, x.now, plan); err != nil {
			return nil, false, err
		}
		p.stats = s.policyStats.of(plan.Policy)
		unusual = unusual || len(group) > 1 || plan.Customized()
	}
	return x.parts[len(x.parts)-len(group):], unusual, nil
}

func findPlan(catalog *policy.Catalog, key, fallback []byte, now limiter.Micros, plan *policy.Plan) error {
	if catalog.Plan(key, now, plan) {
		return nil
	}
	if fallback == nil {
		return ErrNoPolicy
	}
	*plan = policy.Plan{Policy: catalog.Policy(fallback)}
	if plan.Policy == nil {
		return policy.UnknownError(fallback)
	}
	return nil
}

func (x *expansion) add(op *limiter.Op, limit int) *limiter.Op {
	// Appending the op would copy it twice.
	x.Ops, x.limitOf = slices.Grow(x.Ops, 1)[:len(x.Ops)+1], append(x.limitOf, uint8(limit))
	added := &x.Ops[len(x.Ops)-1]
	*added = *op
	added.More = false
	return added
}

// addLimits adds an op for each of a plan's real limits, or for each of its shadow limits.
func (s *Service) addLimits(x *expansion, op *limiter.Op, plan *policy.Plan, shadow limiter.Variant) {
	limits := plan.Policy.Limits
	// An adjustment leaves alone a limit that has its own cost, and only peeks at it afterwards.
	peeked := func(i int) bool { return op.Kind == limiter.Adjust && limits[i].Variant&limiter.OwnCost != 0 }
	for i := range limits {
		if limits[i].Variant&limiter.Shadow == shadow && !peeked(i) {
			s.addPlanned(x, op, plan, i)
		}
	}
	for i := 0; i < len(limits) && op.Kind == limiter.Adjust; i++ {
		if limits[i].Variant&limiter.Shadow == shadow && peeked(i) {
			s.addPlanned(x, &limiter.Op{Kind: limiter.Peek, Key: op.Key}, plan, i)
		}
	}
}

func (s *Service) addLabelled(x *expansion, op *limiter.Op, plan *policy.Plan, label []byte) error {
	for i := range plan.Policy.Limits {
		if plan.Policy.Limits[i].Label == string(label) {
			s.addPlanned(x, op, plan, i)
			x.Ops[len(x.Ops)-1].Cost = op.Cost // An adjustment by label also applies to a limit with its own cost.
			return nil
		}
	}
	return ErrNoSuchLabel
}

// addPlanned adds an op for a plan's i-th limit.
func (s *Service) addPlanned(x *expansion, op *limiter.Op, plan *policy.Plan, i int) {
	l := &plan.Policy.Limits[i]
	if plan.Customized() {
		l = new(policy.Limit)
		plan.SetLimit(l, i)
	}
	s.applyLimit(x.add(op, i), l, x.wall)
}

// applyLimit makes an op that goes by a policy into one on a limit of that policy.
func (s *Service) applyLimit(op *limiter.Op, l *policy.Limit, wall limiter.Micros) {
	s.setRule(&op.Rule, l, wall)
	if l.Variant&limiter.OwnCost != 0 {
		op.Cost = l.Cost
	}
	if op.Kind == limiter.Check && l.Variant&limiter.Shadow == 0 {
		op.Block = l.Block
	}
}

func (s *Service) setRule(r *limiter.Rule, l *policy.Limit, wall limiter.Micros) {
	l.SetRule(r)
	if !l.Window.Plain() {
		s.calendars.SetWindow(r, &l.Window, wall)
	}
}

// join makes one group of the leading checks or adjustments.
func join(ops []limiter.Op) {
	for i := 1; i < len(ops) && ops[i].Kind != limiter.Peek; i++ {
		ops[i-1].More = true
	}
}

// onlyLook turns the rest of a group that a ban has denied into peeks, which say whether each would
// have passed. A report of usage that has already happened is still recorded.
func onlyLook(ops []limiter.Op) {
	for i := range ops {
		op := &ops[i]
		switch op.Charging {
		case limiter.Overdraw:
			op.More, op.AnyOf = false, false
		case limiter.Probe:
			*op = limiter.Op{Kind: limiter.Peek, Key: op.Key, Rule: op.Rule, Cost: 1}
		default:
			*op = limiter.Op{Kind: limiter.Peek, Key: op.Key, Rule: op.Rule, Cost: op.Cost}
		}
	}
}
