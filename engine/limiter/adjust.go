package limiter

// adjust charges or refunds every limiter of a group, with no verdict.
func adjust(ops []Op, drafts []*Draft, env *Env, results []Result) (changed bool) {
	ids := drafts[len(ops):]
	for i := range ops {
		op, r, d, result := &ops[i], &ops[i].Rule, drafts[i], &results[i]
		if r.Limit == 0 {
			d.peek(r, 1, env.Now, result)
			continue
		}
		if len(ids) > 0 && d.Owns(&ids[i].State) {
			if !ids[i].remembers(op) {
				Fail(results, CostDiffers)
				return false
			}
			*result = ids[i].receipt.reply()
			continue
		}
		changed = d.setLimits(r, env) || changed
		switch {
		case op.Cost == 0:
		case op.Refund:
			changed = changed || d.inUse()
			d.giveBack(r, op.Cost, env.Now)
		case d.used(r, env.Now).entries >= maxDebtEntries:
			Fail(results, OutOfMemory)
			return false
		default:
			d.overdraw(r, op.Cost, env)
			d.Grew, changed = r.Algorithm == Log, true
		}
		d.peek(r, 1, env.Now, result)
		if len(ids) > 0 {
			d.remember(ids[i], op, 0, 0, env, result)
			d.Grew, changed = true, true
		}
	}
	return changed
}

// overdraw charges cost even into debt, which saturates at maxUsage.
func (s *State) overdraw(r *Rule, cost uint64, env *Env) {
	s.charge(r, min(cost, maxUsage-min(s.used(r, env.Now).cost, maxUsage)), env)
}

// giveBack takes up to cost from the usage, newest first. A bucket's debt has no order, except
// after a downgrade; there the debt that drains fastest goes first, as for any refund.
func (s *State) giveBack(r *Rule, cost uint64, now Micros) {
	switch w := &s.window; r.Algorithm {
	case Fixed, Sliding:
		current := min(cost, w.current)
		w.current, w.previous = w.current-current, w.previous-min(cost-current, w.previous)
	case Log:
		s.log.dropNewest(cost)
	default:
		s.noteChange(now)
		s.lows.addUneven(r.debtOf(cost).min(s.bucket.debt))
		s.repay(r.debtOf(cost), now)
	}
	// What is left may no longer count.
	s.Advance(r, now)
}
