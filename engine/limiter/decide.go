package limiter

import "github.com/limitkv/limitkv/internal/format"

// Env is all that a decision depends on besides its ops and their states.
type Env struct {
	// Now is steady time, which never steps.
	Now Micros
	// WallOffset is wall time less Now. Only the ends of fixed windows use it.
	WallOffset Micros
	// Version says by which format's rules to decide.
	Version format.Version
}

// Draft is a private copy of a State, for Decide to change.
type Draft struct {
	State
	// Grew is set if the op adds a log entry, an ID or a lease.
	Grew bool
	// Charged is set if a check added to the limiter's usage.
	Charged bool
	// repeated is set if the limiter already knew the op's ID.
	repeated bool
	// room holds the receipt of an ID that the op makes. So the State must not be kept, other
	// than by Compact, once the draft is used again.
	room receipt
}

// Clear makes the draft that of an absent limiter.
func (d *Draft) Clear() { d.State, d.Grew, d.Charged, d.repeated = State{}, false, false, false }

// Decide answers one op or group that names limiters, and reports whether the drafts should
// be stored. They have been advanced to env.Now. There is a limiter for each op and then, if
// HasReceipt, an ID's state for each. For Reset they are all the limiters of the key.
func Decide(ops []Op, drafts []*Draft, env *Env, results []Result) (changed bool) {
	for i := range ops {
		switch r := &ops[i].Rule; {
		case r.Calendar == nil || ops[i].Kind == Clear:
		case !r.Covers(env):
			Fail(results, CalendarOutOfBounds)
			return false
		case ops[i].repeats(ops[:i], env.Version):
			// The group was valid under V1, where two names of a zone are two limiters.
			Fail(results, TooManyLimiters)
			return false
		}
	}
	switch op := &ops[0]; op.Kind {
	case Check:
		return check(ops, drafts, env, results)
	case Adjust:
		return adjust(ops, drafts, env, results)
	case Peek:
		drafts[0].setLimits(&op.Rule, env)
		drafts[0].peek(&op.Rule, op.mustFit(), env.Now, &results[0])
		return false
	case Settle:
		results[0] = settle(op, &drafts[0].State, &drafts[1].State, env)
	case Acquire:
		return acquire(op, drafts[0], env, &results[0])
	case Release:
		rest, held := drafts[0].pool.without(op.ID, env.Now)
		drafts[0].pool, results[0] = rest, Result{Allowed: held > 0}
	default: // Reset and Clear
		results[0] = Result{Allowed: reset(drafts)}
	}
	return results[0].Allowed
}

// setLimits applies the call's limits from this moment, and reports whether that changes a live limiter.
func (s *State) setLimits(r *Rule, env *Env) bool {
	if r.Limit == 0 || s.limit == r.Limit && s.capacity == r.Capacity {
		return false
	}
	if r.Algorithm.IsBucket() && env.Version >= format.V2 {
		s.changeBucket(r, env.Now)
	}
	s.limit, s.capacity = r.Limit, r.Capacity
	return s.Live()
}

// resetReply is ResetAfter for a call that may have a limit of 0, which has no reset time.
func (s *State) resetReply(r *Rule, now Micros) Micros {
	if r.Limit == 0 {
		return 0
	}
	return s.ResetAfter(r, now)
}

// remember sets the state of the ID of an op that was just charged cost.
func (s *State) remember(id *Draft, op *Op, cost uint64, place Micros, env *Env, reply *Result) {
	charge := &id.room
	*charge = receipt{
		expires: env.Now + op.Keep, generation: s.ids.generation, cost: cost, place: place,
		origin: originOf(op), settled: op.Kind == Adjust,
	}
	charge.setReply(reply)
	if env.Version >= format.V2 {
		s.ids.count()
	}
	s.ids.until = max(s.ids.until, charge.expires)
	if env.Version >= format.V2 && op.Rule.Algorithm == Token && cost > 0 {
		charge.timed, charge.place, charge.refunded = true, env.Now, s.lows.refunded
		s.lows.add(env.Now, s.bucket.debt)
		if op.Charging == Overdraw && s.downgrade != nil {
			s.noteChange(env.Now)
		}
	}
	id.receipt, id.limit, id.capacity = charge, op.Cost-cost, 0
}

func settle(op *Op, s, id *State, env *Env) Result {
	if !s.Owns(id) {
		return Result{Status: UnknownID}
	}
	charge := *id.receipt
	if charge.settled {
		return Result{}
	}
	s.setLimits(&op.Rule, env)
	if op.Cost < charge.cost {
		s.refund(&op.Rule, charge.cost-op.Cost, &charge, env.Now)
	} else {
		s.overdraw(&op.Rule, op.Cost-charge.cost, env)
	}
	charge.settled = true
	id.receipt = &charge
	return Result{Allowed: true}
}

func acquire(op *Op, d *Draft, env *Env, result *Result) (changed bool) {
	r, id, now := &op.Rule, op.ID, env.Now
	changed = d.setLimits(r, env)

	// A renewal is judged as if its old lease had ended. One that asks for no more than
	// it holds passes even in a pool whose limit was lowered: the work is already running.
	rest, held := d.pool.without(id, now)
	others := State{pool: rest}
	others.Judge(r, op.Cost, now, result)
	if op.Cost <= held && result.Wait != Never {
		result.Allowed, result.Wait = true, 0
	}
	if result.Allowed && op.Cost > 0 {
		d.pool, d.Grew, changed = rest.with(id, op.Cost, now+op.Keep, now), held == 0, true
	}
	result.Remaining = result.Limit - min(d.pool.used(now).cost, result.Limit)
	result.Reset = d.resetReply(r, now)
	return changed
}

func reset(drafts []*Draft) (existed bool) {
	for _, d := range drafts {
		existed = existed || d.Live()
		d.State = State{counters: counters{ids: d.ids.forget()}}
	}
	return existed
}
