package engine_test

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/format"
)

// model is a slow, obvious engine that shares no code with the real one.
type model struct {
	version         format.Version
	now, wallOffset micros
	limiters        map[limiterName]*modelLimiter
}

type limiterName struct {
	key       string
	algorithm limiter.Algorithm
	window    micros
	calendar  string
	variant   limiter.Variant
	phase     micros
}

func nameOf(o *op) limiterName {
	name := limiterName{key: string(o.Key), algorithm: o.Rule.Algorithm, window: o.Rule.Window, variant: o.Rule.Variant, phase: o.Rule.Phase}
	if o.Rule.Calendar != nil {
		name.calendar = o.Rule.Calendar.Name
	}
	return name
}

// nameOf knows the one alias that the generator uses.
func (m *model) nameOf(o *op) limiterName {
	name := nameOf(o)
	if m.version >= format.V2 {
		name.calendar = strings.Replace(name.calendar, "Katmandu", "Kathmandu", 1)
	}
	return name
}

func newModel(version format.Version) *model {
	return &model{version: version, limiters: map[limiterName]*modelLimiter{}}
}

// draft is a copy of a limiter that an op is working on.
type draft struct {
	*modelLimiter
	name                   limiterName
	model                  *model
	pressure               limiter.Pressure
	wasLive, changed, grew bool
}

// open returns the op's limiter under the op's figures.
func (m *model) open(o *op, now micros) *draft {
	d := &draft{name: m.nameOf(o), model: m, pressure: o.Pressure}
	if l := m.limiters[d.name]; l != nil && l.live(now) {
		d.modelLimiter, d.wasLive = l.at(now), true
	} else {
		d.modelLimiter = &modelLimiter{rule: o.Rule, receipts: map[string]modelReceipt{}, debtsAt: now}
	}
	d.rule.Calendar = o.Rule.Calendar
	return d
}

func (d *draft) adopt(r rule) {
	if r.Limit != 0 && (r.Limit != d.rule.Limit || r.Capacity != d.rule.Capacity) {
		d.rule, d.changed = r, d.changed || d.wasLive
		if d.model.version >= format.V2 {
			d.markExcess(d.debtsAt)
		}
	}
}

// execute runs one op or group.
func (m *model) execute(mode engine.Mode, ops []op) []result {
	now := max(m.now, mode.At)
	if !mode.ReadOnly {
		m.now = now
		maps.DeleteFunc(m.limiters, func(_ limiterName, l *modelLimiter) bool { return !l.live(now) })
	}
	o := &ops[0]
	switch {
	case o.Kind == limiter.Reset || o.Kind == limiter.Flush || o.Kind == limiter.Clear:
		return []result{m.forget(o, mode, now)}
	case o.Kind == limiter.SetWallOffset && mode.ReadOnly:
		return []result{{Status: limiter.ReadOnly}}
	case o.Kind == limiter.SetWallOffset:
		m.wallOffset = o.Offset
		return []result{{Allowed: true}}
	}
	drafts := make([]*draft, len(ops))
	for i := range ops {
		drafts[i] = m.open(&ops[i], now)
	}
	var results []result
	switch o.Kind {
	case limiter.Peek:
		return []result{drafts[0].peek(o, now)}
	case limiter.Adjust:
		results = adjustAll(drafts, ops, now)
	case limiter.Settle:
		results = []result{drafts[0].settle(o, now)}
	case limiter.Acquire:
		results = []result{drafts[0].acquire(o, now)}
	case limiter.Release:
		drafts[0].changed = drafts[0].dropLease(string(o.ID)) > 0
		results = []result{{Allowed: drafts[0].changed}}
	default:
		results = checkAll(drafts, ops, now)
	}
	if results[0].Status != limiter.OK {
		return results
	}
	drafts = slices.DeleteFunc(drafts, func(d *draft) bool { return !d.changed })
	if status := m.refusal(o.Kind, drafts, mode, now); status != limiter.OK {
		return slices.Repeat([]result{{Status: status}}, len(ops))
	}
	for _, d := range drafts {
		m.limiters[d.name] = d.modelLimiter
	}
	return results
}

func (m *model) forget(o *op, mode engine.Mode, now micros) result {
	named := func(name limiterName) bool {
		return o.Kind == limiter.Flush || o.Kind == limiter.Reset && name.key == string(o.Key) || name == m.nameOf(o)
	}
	found := o.Kind == limiter.Flush || slices.ContainsFunc(m.liveUnder(string(o.Key), now), named)
	if mode.ReadOnly && found {
		return result{Status: limiter.ReadOnly}
	}
	if !mode.ReadOnly {
		maps.DeleteFunc(m.limiters, func(name limiterName, _ *modelLimiter) bool {
			return named(name)
		})
	}
	return result{Allowed: found}
}

// refusal says why the changed drafts may not be stored.
func (m *model) refusal(kind limiter.Kind, changed []*draft, mode engine.Mode, now micros) limiter.Status {
	if len(changed) > 0 && mode.ReadOnly {
		return limiter.ReadOnly
	}
	if kind == limiter.Settle {
		return limiter.OK
	}
	added := map[limiterName]int{}
	for _, d := range changed {
		siblings := m.liveUnder(d.name.key, now)
		pressure := max(mode.Pressure, d.pressure)
		if pressure >= limiter.NoNewKeys && len(siblings) == 0 ||
			pressure == limiter.NoGrowth && (!d.wasLive || d.grew) {
			return limiter.OutOfMemory
		}
		if !d.wasLive && kind != limiter.Acquire {
			shadow := d.name.variant & limiter.Shadow
			place := limiterName{key: d.name.key, variant: shadow}
			added[place]++
			siblings = slices.DeleteFunc(siblings, func(name limiterName) bool {
				return name.algorithm == limiter.Leases || name.variant&limiter.Shadow != shadow
			})
			if len(siblings)+added[place] > 16 {
				return limiter.TooManyLimiters
			}
		}
	}
	return limiter.OK
}

func (m *model) liveUnder(key string, now micros) (names []limiterName) {
	for name, l := range m.limiters {
		if name.key == key && l.live(now) {
			names = append(names, name)
		}
	}
	slices.SortFunc(names, func(a, b limiterName) int {
		return cmp.Or(cmp.Compare(a.algorithm, b.algorithm), cmp.Compare(a.window, b.window), cmp.Compare(a.calendar, b.calendar),
			cmp.Compare(a.variant, b.variant), cmp.Compare(a.phase, b.phase))
	})
	return names
}

var replyToLimitZero = result{Wait: limiter.Never}

func (d *draft) peek(o *op, now micros) result {
	if o.Rule.Limit == 0 {
		return replyToLimitZero
	}
	cost := o.Cost
	if o.Kind == limiter.Adjust || o.Charging == limiter.Probe || o.Charging == limiter.Partial && cost > 0 {
		cost = 1
	}
	d.adopt(o.Rule)
	if d.passes(cost, now) {
		return d.reply(true, d.turn(now), now)
	}
	return d.reply(false, d.wait(cost, now), now)
}

// repeats returns the first replies of the ops whose ID is known, and whether they all ask for the same again.
func repeats(drafts []*draft, ops []op) (results []result, repeated []bool, same bool) {
	results, repeated = make([]result, len(ops)), make([]bool, len(ops))
	for i, d := range drafts {
		if receipt, ok := d.receipts[string(ops[i].ID)]; ok && ops[i].Rule.Limit != 0 {
			if receipt.asked != askOf(&ops[i]) {
				return slices.Repeat([]result{{Status: limiter.CostDiffers}}, len(ops)), nil, false
			}
			results[i], repeated[i] = receipt.reply, true
		}
	}
	return results, repeated, true
}

// everyAndAny reports whether holds is true of all plain ops, and of one AnyOf op if there are any.
func everyAndAny(ops []op, results []result, holds func(result) bool) bool {
	someHolds := !slices.ContainsFunc(ops, func(o op) bool { return o.AnyOf })
	for i, o := range ops {
		if !o.AnyOf && !holds(results[i]) {
			return false
		}
		someHolds = someHolds || o.AnyOf && holds(results[i])
	}
	return someHolds
}

func checkAll(drafts []*draft, ops []op, now micros) []result {
	results, repeated, same := repeats(drafts, ops)
	if !same {
		return results
	}
	for i, d := range drafts {
		if !repeated[i] {
			results[i] = d.peek(&ops[i], now)
		}
	}
	allowed := everyAndAny(ops, results, func(r result) bool { return r.Allowed })
	possible := everyAndAny(ops, results, func(r result) bool { return r.Wait != limiter.Never })
	for i, d := range drafts {
		o, fits := &ops[i], results[i].Allowed
		if repeated[i] || o.Rule.Limit == 0 {
			continue
		}
		if o.DryRun {
			d.changed = false
			if fits {
				results[i].Wait = 0
			}
			continue
		}
		var cost uint64
		switch {
		case o.Charging == limiter.Overdraw:
			cost = min(o.Cost, 2*o.Rule.Capacity-min(2*o.Rule.Capacity, d.used(now).Uint64()))
		case allowed && o.Charging == limiter.Partial:
			cost = min(o.Cost, d.remaining(now))
		case allowed && fits && o.Charging == limiter.Exact:
			cost = o.Cost
		}
		if !allowed && !fits && possible && o.Block > 0 && d.lockedUntil <= now && o.Rule.Variant&limiter.Shadow == 0 {
			d.lockedUntil, d.changed = now+o.Block, true
		}
		receipt := d.charge(cost, now, d.model.wallOffset)
		switch {
		case !fits:
			results[i] = d.peek(o, now)
		case allowed:
			results[i] = d.reply(true, results[i].Wait, now)
		default:
			results[i] = d.reply(true, 0, now)
		}
		if o.Charging == limiter.Partial {
			results[i].Granted = cost
		}
		d.changed, d.grew = d.changed || cost > 0, cost > 0 && o.Rule.Algorithm == limiter.Log
		if allowed || cost > 0 {
			d.remember(o, receipt, results[i], now)
		}
	}
	return results
}

func (d *draft) remember(o *op, receipt modelReceipt, reply result, now micros) {
	if len(o.ID) > 0 {
		receipt.asked, receipt.reply, receipt.until = askOf(o), reply, now+o.Keep
		d.receipts[string(o.ID)], d.changed, d.grew = receipt, true, true
	}
}

func adjustAll(drafts []*draft, ops []op, now micros) []result {
	results, repeated, same := repeats(drafts, ops)
	for i, d := range drafts {
		switch o := &ops[i]; {
		case !same || repeated[i]:
		case o.Rule.Limit == 0:
			results[i] = replyToLimitZero
		default:
			d.adopt(o.Rule)
			if o.Refund {
				d.changed = d.changed || o.Cost > 0 && d.used(now).Sign() > 0
				d.debts = withoutOldest(d.debts, product(o.Cost, o.Rule.Window))
				d.takeBack(o.Cost, func(modelCharge) bool { return true })
			} else if o.Cost > 0 {
				d.charge(o.Cost, now, d.model.wallOffset)
				d.changed, d.grew = true, o.Rule.Algorithm == limiter.Log
			}
			results[i] = d.peek(o, now)
			d.remember(o, modelReceipt{settled: true}, results[i], now)
		}
	}
	return results
}

func (d *draft) settle(o *op, now micros) result {
	receipt, ok := d.receipts[string(o.ID)]
	if !ok {
		return result{Status: limiter.UnknownID}
	}
	if receipt.settled {
		return result{}
	}
	if d.adopt(o.Rule); o.Cost > receipt.cost {
		d.charge(o.Cost-receipt.cost, now, d.model.wallOffset)
	} else {
		d.refund(receipt, receipt.cost-o.Cost)
	}
	receipt.settled, d.changed = true, true
	d.receipts[string(o.ID)] = receipt
	return result{Allowed: true}
}

func (d *draft) acquire(o *op, now micros) result {
	if o.Rule.Limit == 0 {
		return replyToLimitZero
	}
	if d.adopt(o.Rule); o.Cost == 0 {
		return d.reply(true, 0, now)
	}
	others := *d.modelLimiter
	if held := others.dropLease(string(o.ID)); o.Cost > min(held, o.Rule.Capacity) && !others.passes(o.Cost, now) {
		return d.reply(false, others.wait(o.Cost, now), now)
	}
	d.grew = d.dropLease(string(o.ID)) == 0
	d.charges, d.changed = append(d.charges, modelCharge{lease: string(o.ID), cost: o.Cost, ends: now + o.Keep}), true
	return d.reply(true, 0, now)
}
