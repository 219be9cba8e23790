package limiter

// check decides a group of checks. It first asks each limiter, and then acts on the verdict.
func check(ops []Op, drafts []*Draft, env *Env, results []Result) (changed bool) {
	ids := drafts[len(ops):]
	for i := range ops {
		op, d, result := &ops[i], drafts[i], &results[i]
		d.repeated = len(ids) > 0 && op.Rule.Limit > 0 && d.Owns(&ids[i].State)
		switch {
		case !d.repeated:
			changed = d.setLimits(&op.Rule, env) || changed
			d.Judge(&op.Rule, op.mustFit(), env.Now, result)
		case ids[i].remembers(op):
			*result = ids[i].receipt.reply()
		default:
			Fail(results, CostDiffers)
			return false
		}
	}
	passes, dryRun := GroupAllowed(ops, results), ops[0].DryRun
	allowed := passes && !dryRun
	locks := !passes && !dryRun && Verdict(ops, results).Wait != Never
	for i := range ops {
		op, d, result := &ops[i], drafts[i], &results[i]
		if d.repeated || op.Rule.Limit == 0 {
			continue
		}
		if locks && op.Block > 0 && op.Rule.Variant&Shadow == 0 && !result.Allowed && d.lockedUntil == 0 {
			d.lockedUntil, changed = env.Now+op.Block, true
			result.Remaining, result.Wait = 0, longer(result.Wait, op.Block)
		}
		if !allowed && result.Allowed {
			result.Wait = 0 // A leaky bucket hands out no turn to a denied call.
		}
		cost := d.grant(op, result, allowed, env.Now)
		place := d.Take(&op.Rule, cost, env, result)
		if op.Charging == Partial {
			result.Granted = cost
		}
		if cost > 0 && !result.Allowed {
			d.Judge(&op.Rule, op.Cost, env.Now, result) // What was overdrawn makes the wait longer.
			result.Reset = d.ResetAfter(&op.Rule, env.Now)
		}
		remember := len(ids) > 0 && (allowed || cost > 0)
		if remember {
			d.remember(ids[i], op, cost, place, env, result)
		}
		d.Charged, d.Grew = cost > 0, remember || cost > 0 && op.Rule.Algorithm == Log
		changed = changed || remember || cost > 0
	}
	return changed && !dryRun
}

// mustFit returns the cost by which a check is judged.
func (op *Op) mustFit() uint64 {
	switch op.Charging {
	case Partial:
		return min(op.Cost, 1)
	case Probe:
		return 1
	default:
		return op.Cost
	}
}

// grant returns how much to charge for a check, given its own result and its group's verdict.
func (s *State) grant(op *Op, result *Result, groupAllowed bool, now Micros) uint64 {
	switch {
	case op.DryRun:
		return 0
	case op.Charging == Overdraw:
		used, ceiling := s.used(&op.Rule, now), 2*op.Rule.Capacity
		if used.entries >= maxDebtEntries {
			return 0
		}
		return min(op.Cost, ceiling-min(used.cost, ceiling))
	case !groupAllowed || !result.Allowed || op.Charging == Probe:
		return 0
	case op.Charging == Partial:
		return min(op.Cost, result.Remaining)
	default:
		return op.Cost
	}
}

// Judge says whether cost would pass, and what remains before it does. The state already has the
// rule's limits. Judge leaves result.Reset to its caller.
func (s *State) Judge(r *Rule, cost uint64, now Micros, result *Result) {
	if r.Limit == 0 {
		*result = Result{Wait: Never}
		return
	}
	used := s.used(r, now)
	*result = Result{Limit: r.Capacity, Remaining: r.Capacity - min(used.cost, r.Capacity)}
	room := amount{r.Capacity - cost, MaxEntries - 1}
	switch {
	case cost > r.Capacity:
		result.Wait = Never
	case cost > 0 && !used.fits(room):
		result.Wait = s.until(r, room, now)
	default:
		result.Allowed = true
	}
	if s.lockedUntil != 0 {
		result.Allowed, result.Remaining, result.Wait = false, 0, longer(result.Wait, s.lockedUntil-now)
	} else if result.Allowed && r.Algorithm == Leaky {
		result.Wait = s.until(r, amount{}, now)
	}
}

// Take charges cost, which may be 0, completes the result from Judge, and returns where the charge went.
func (s *State) Take(r *Rule, cost uint64, env *Env, result *Result) (place Micros) {
	place = s.charge(r, cost, env)
	result.Remaining -= min(cost, result.Remaining)
	result.Reset = s.ResetAfter(r, env.Now)
	return place
}

// peek answers as a check of cost would, but with nothing charged.
func (s *State) peek(r *Rule, cost uint64, now Micros, result *Result) {
	s.Judge(r, cost, now, result)
	result.Reset = s.resetReply(r, now)
}
