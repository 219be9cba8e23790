package region

import (
	"context"
	"slices"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/service"
	"github.com/limitkv/limitkv/service/split"
)

// maxWaits is how many fetches a call waits for before it goes home by itself. The first may have
// been sent before the call arrived, and then does not ask for its cost.
const maxWaits = 2

// call is an op or a group, and the shadow limits that depend on its verdict.
type call struct {
	ops     []limiter.Op
	results []limiter.Result
	parts   []part
	// group is how many of the ops make the verdict.
	group int
}

// part is what the node knows about one op.
type part struct {
	name, id digest
	// share is nil if there is nothing to learn from the op's answer.
	share *share
	state partState
}

type partState uint8

const (
	// undecided parts have no result yet.
	undecided partState = iota
	// judged parts have a result from their share, which stands if the call is answered here.
	judged
	// repeatedHere parts have their first reply again.
	repeatedHere
	// repeatedAtHome parts have an ID that home may know.
	repeatedAtHome
)

// visit is a batch of GLOBAL ops on its way through the node.
type visit struct {
	*Node
	// arrived is a time within each call. A block or a denial that was good then, or later, may answer it.
	arrived, now limiter.Micros
	mayWait      bool
	// homeward and waiting are the calls that the last round has left, and fetched what the latter wait for.
	homeward, waiting []call
	fetched           []chan struct{}
}

// executeGlobal decides a batch in rounds. Each answers what it can here, sends some calls home, and
// leaves the rest for the next, when their fetches have ended.
func (n *Node) executeGlobal(b *engine.Batch) {
	b.PrepareResults()
	v := visit{Node: n, arrived: n.clock.Elapsed()}
	v.now = v.arrived
	// A call that waits is overtaken by later ones, which only checks may do.
	v.mayWait = !slices.ContainsFunc(b.Ops, func(op limiter.Op) bool { return op.Kind != limiter.Check && !isShadow(&op) })
	v.round(callsOf(b))
	if len(v.homeward)+len(v.waiting) == 0 {
		return
	}
	ctx, cancel := n.link.patience()
	defer cancel()
	for waits := 1; ; waits++ {
		v.goHome(ctx)
		if len(v.waiting) == 0 {
			return
		}
		for _, fetched := range v.fetched {
			select {
			case <-fetched:
			case <-ctx.Done():
			}
		}
		v.now, v.mayWait = n.clock.Elapsed(), waits < maxWaits
		v.round(v.waiting)
	}
}

func callsOf(b *engine.Batch) (calls []call) {
	parts := make([]part, len(b.Ops))
	for i := range b.Ops {
		op := &b.Ops[i]
		parts[i].name = digestOf(op, nil)
		if op.HasReceipt() {
			parts[i].id = digestOf(op, op.ID)
		}
	}
	for ops, results := b.Ops, b.Results; len(ops) > 0; {
		n := split.CallLen(ops)
		calls = append(calls, call{ops[:n], results[:n], parts[:n], limiter.GroupLen(ops)})
		ops, results, parts = ops[n:], results[n:], parts[n:]
	}
	return calls
}

func isShadow(op *limiter.Op) bool { return op.Rule.Variant&limiter.Shadow != 0 }

// needs returns the cost that must fit for an op to pass.
func needs(op *limiter.Op) uint64 {
	switch {
	case op.Kind != limiter.Check && op.Kind != limiter.Peek:
		return 0
	case op.Charging == limiter.Probe:
		return 1
	case op.Charging == limiter.Partial:
		return min(op.Cost, 1)
	default:
		return op.Cost
	}
}

// charges returns the most that an allowed op uses up.
func charges(op *limiter.Op) uint64 {
	if op.Kind != limiter.Check || op.DryRun || op.Charging == limiter.Probe {
		return 0
	}
	return op.Cost
}

// mayStay reports whether an op can be answered without home. A shadow limit is peeked at when its
// call has been denied, which is not to send a flood of denials home.
func mayStay(op *limiter.Op) bool {
	counts := op.Rule.Algorithm != limiter.Log && op.Rule.Algorithm != limiter.Leaky
	return counts && op.Block == 0 && needs(op) > 0 && (op.Kind == limiter.Check || isShadow(op))
}

// round answers the calls that it can, and sorts the others into homeward and waiting.
func (v *visit) round(calls []call) {
	v.homeward, v.waiting, v.fetched = nil, nil, nil
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, c := range calls {
		answered := v.lookUp(c) || v.answerHere(c)
		switch {
		case answered:
		case v.shouldWait(c):
			v.waiting = append(v.waiting, c)
			for i := range c.parts {
				if p := &c.parts[i]; p.state == undecided {
					p.share.wanted = min(p.share.wanted+c.ops[i].Cost, limiter.MaxCount)
				}
			}
		default:
			v.sendOff(c)
		}
	}
	// Fetches are sized only now, so that they leave room for this batch's own calls.
	for _, c := range calls {
		for i := range c.parts {
			if op := &c.ops[i]; mayStay(op) && op.Kind == limiter.Check {
				v.fetchIfDue(c.parts[i].share, op, v.now)
			}
		}
	}
	for _, c := range v.waiting {
		for _, p := range c.parts {
			if p.state == undecided && p.share.fetched != nil {
				v.fetched = append(v.fetched, p.share.fetched)
			}
		}
	}
}

// lookUp finds each op's share and ID. It reports whether that has shown the call to be an error.
func (v *visit) lookUp(c call) (failed bool) {
	for i := range c.ops {
		op, p := &c.ops[i], &c.parts[i]
		v.forgetIfFreed(op, p)
		if mayStay(op) {
			p.share = v.shares.use(p.name, &op.Rule, v.now)
			p.share.count(v.now, 1, 0)
		} else {
			p.share = v.shares.find(p.name, &op.Rule)
		}
		p.state = undecided
		if !op.HasReceipt() {
			continue
		}
		switch first, known := v.ids.find(p.id, v.now); {
		case !known:
		case !first.local:
			p.state = repeatedAtHome
		case op.Kind == limiter.Check && op.Charging == first.charging && op.Cost == first.cost:
			p.state, c.results[i] = repeatedHere, first.reply
		default:
			failed = true
		}
	}
	if failed {
		limiter.Fail(c.results, limiter.CostDiffers)
	}
	return failed
}

// forgetIfFreed drops what an op makes untrue: a denial, and after a Clear also the blocks, which
// home has forgotten charging.
func (n *Node) forgetIfFreed(op *limiter.Op, p *part) {
	if !op.Refund && op.Kind != limiter.Clear {
		return
	}
	if s := n.shares.find(p.name, &op.Rule); op.Refund && s != nil {
		s.denial = denial{}
	} else {
		n.shares.forget(p.name)
	}
}

// answerHere answers a call from blocks, denials and receipts, if those are enough.
func (v *visit) answerHere(c call) (answered bool) {
	for i := range c.ops {
		if p := &c.parts[i]; p.state == repeatedAtHome || p.state != repeatedHere && !mayStay(&c.ops[i]) {
			return false
		}
	}
	// An op that overdraws is charged even in a denied call, which only home can do.
	complete, overdraws, newIDs := true, false, 0
	for i := range c.ops {
		op, p := &c.ops[i], &c.parts[i]
		if p.state == repeatedHere {
			continue
		}
		p.state = v.judge(op, p.share, &c.results[i])
		complete = complete && p.state == judged
		overdraws = overdraws || op.Charging == limiter.Overdraw && !op.DryRun
		if op.HasReceipt() {
			newIDs++
		}
	}
	if !limiter.GroupAllowed(c.ops[:c.group], c.results[:c.group]) {
		if overdraws {
			return false
		}
		// The undecided parts were taken to pass, so nothing that home says of them could allow the call.
		v.counts.denied.Add(1)
		return true
	}
	if !complete || !v.ids.hasRoom(newIDs) {
		return false
	}
	v.counts.allowed.Add(1)
	for i := range c.ops {
		if c.parts[i].state == judged {
			v.charge(&c.ops[i], &c.parts[i], &c.results[i])
		}
	}
	return true
}

// judge says whether an op would pass. If it cannot tell, the result is that of one that does.
func (v *visit) judge(op *limiter.Op, s *share, result *limiter.Result) partState {
	held, denied := s.held(v.arrived), s.denial.covers(needs(op), v.arrived)
	*result = s.passing(v.now)
	switch {
	case held >= max(op.Cost, 1) || held >= needs(op) && (denied || op.Charging == limiter.Probe):
		// A partial check takes less than it asks for only if home has no more either.
		return judged
	case denied && op.Charging != limiter.Overdraw:
		*result = s.denial.at(v.now)
		if needs(op) > op.Rule.Capacity {
			result.Wait = limiter.Never
		}
		return judged
	case op.Kind == limiter.Peek && s.last.received != 0 && v.now < s.last.asked+maxAge && result.Remaining >= op.Cost:
		// A shadow limit's peek needs no quota, only a recent answer.
		return judged
	case s.last.received == 0:
		result.Limit, result.Remaining = op.Rule.Capacity, op.Rule.Capacity
	}
	return undecided
}

// charge completes one op of an allowed call.
func (v *visit) charge(op *limiter.Op, p *part, result *limiter.Result) {
	if result.Allowed {
		cost := min(charges(op), p.share.held(v.arrived))
		p.share.take(cost, v.arrived)
		p.share.count(v.now, 0, cost)
		*result = p.share.passing(v.now)
		if op.Charging == limiter.Partial {
			result.Granted = cost
		}
	}
	if op.HasReceipt() && !op.DryRun {
		v.ids.remember(p.id, receipt{expires: v.now + op.Keep, local: true, charging: op.Charging, cost: op.Cost, reply: *result})
	}
}

// shouldWait reports whether a fetch of contended limiters is all that a call lacks.
func (v *visit) shouldWait(c call) (wait bool) {
	for i := range c.ops {
		switch op, p := &c.ops[i], &c.parts[i]; {
		case p.state == repeatedHere:
		case p.state == repeatedAtHome || !mayStay(op) || op.Kind != limiter.Check || op.Charging == limiter.Overdraw:
			return false
		case p.state == judged:
		case !p.share.contended(v.now) || !p.share.suitsBlocks(&op.Rule, v.link.roundTrip()):
			return false
		case needs(op) > op.Rule.Capacity || p.share.fetched == nil && v.blocks >= v.maxBlocks:
			return false
		default:
			wait = true
		}
	}
	return wait && v.mayWait
}

// sendOff books a call that goes home.
func (v *visit) sendOff(c call) {
	v.homeward = append(v.homeward, c)
	v.counts.sentHome.Add(1)
	for i := range c.ops {
		op, p := &c.ops[i], &c.parts[i]
		if p.state == repeatedHere {
			continue
		}
		if op.HasReceipt() && !op.DryRun {
			// Home's KEEP starts when the call gets there.
			v.ids.remember(p.id, receipt{expires: v.now + op.Keep + limiter.Micros(v.link.timeout.Microseconds())})
		}
		if s := p.share; s != nil && mayStay(op) {
			s.count(v.now, 0, charges(op))
			s.last.Remaining -= min(charges(op), s.last.Remaining)
		}
	}
}

// goHome has home decide the homeward calls, in order.
func (v *visit) goHome(ctx context.Context) {
	for calls := v.homeward; len(calls) > 0; {
		var ops []limiter.Op
		count := 0
		for ; count < len(calls) && len(ops)+len(calls[count].ops) <= service.MaxRegionOps; count++ {
			start := len(ops)
			ops = calls[count].appendOps(ops)
			v.link.giveID(ops[start:])
		}
		asked := v.clock.Elapsed()
		results := v.link.send(ctx, ops)
		v.comeBack(calls[:count], results, asked, v.clock.Elapsed())
		calls = calls[count:]
	}
}

// appendOps appends the ops that home is to decide: all but those that a block has paid for before.
func (c call) appendOps(ops []limiter.Op) []limiter.Op {
	start, grouped := len(ops), 0
	for i, op := range c.ops {
		if c.parts[i].state == repeatedHere {
			continue
		}
		op.Pressure = limiter.Roomy // That was about this region's memory.
		if i < c.group {
			grouped++
		} else if grouped == 0 {
			op.Standalone = true
		}
		ops = append(ops, op)
	}
	if grouped > 0 {
		ops[start+grouped-1].More = false
	}
	return ops
}

// comeBack gives the calls their results from home, and lets their shares learn from them.
func (v *visit) comeBack(calls []call, results []limiter.Result, asked, received limiter.Micros) {
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, c := range calls {
		for i := range c.ops {
			op, p := &c.ops[i], &c.parts[i]
			if p.state == repeatedHere {
				continue
			}
			c.results[i], results = results[0], results[1:]
			// Another call may have brought a denial back since this one left.
			v.forgetIfFreed(op, p)
			if p.share != nil && p.state != repeatedAtHome {
				p.share.hear(answer{c.results[i], asked, received}, needs(op))
			}
		}
		group := c.results[:c.group]
		if failed := slices.IndexFunc(group, func(r limiter.Result) bool { return r.Status != limiter.OK }); failed >= 0 {
			limiter.Fail(group, group[failed].Status)
		}
	}
}
