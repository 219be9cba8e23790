package engine_test

import (
	"maps"
	"math/big"
	"slices"
	"sort"

	"github.com/limitkv/limitkv/engine/limiter"
)

// modelLimiter is one limiter or lease pool as the contract describes it. It keeps every
// charge, counts in big numbers, and finds waits by trying later times.
type modelLimiter struct {
	rule        rule
	lockedUntil micros
	receipts    map[string]modelReceipt

	// charges are those of a window algorithm, or a pool's leases.
	charges []modelCharge

	// debts is what a bucket lacked at the time debtsAt, oldest first.
	debts   []modelDebt
	debtsAt micros

	// serial numbers the charges. The bucket has been full since all those before firstUnfilled.
	serial, firstUnfilled int
}

// modelDebt is some tokens, times the window.
type modelDebt struct {
	amount *big.Int
	// peak is the highest limit since it was charged, at which it drains if fast is set.
	peak uint64
	fast bool
}

type modelCharge struct {
	lease string
	cost  uint64
	// ends is the end of the window it was made in, or when it leaves a log or pool.
	ends micros
}

type modelReceipt struct {
	serial  int
	asked   modelAsk
	cost    uint64
	ends    micros
	reply   result
	until   micros
	settled bool
}

// modelAsk is what a repeat must have in common with the first call.
type modelAsk struct {
	kind     limiter.Kind
	charging limiter.Charging
	refund   bool
	cost     uint64
}

func askOf(o *op) modelAsk { return modelAsk{o.Kind, o.Charging, o.Refund, o.Cost} }

func bigOf[N uint64 | micros](n N) *big.Int { return new(big.Int).SetUint64(uint64(n)) }

func product(a uint64, b micros) *big.Int { return new(big.Int).Mul(bigOf(a), bigOf(b)) }

// at returns a copy to work on, without what can no longer matter at the time now.
func (l *modelLimiter) at(now micros) *modelLimiter {
	c := *l
	c.receipts = maps.Clone(l.receipts)
	maps.DeleteFunc(c.receipts, func(_ string, r modelReceipt) bool { return r.until <= now })
	c.charges = slices.DeleteFunc(slices.Clone(l.charges), func(c modelCharge) bool { return c.ends+l.afterlife() <= now })
	c.debts, c.debtsAt = l.debtsLeft(now), now
	if len(c.debts) == 0 {
		c.firstUnfilled = c.serial + 1
	}
	return &c
}

// afterlife is how long a charge still has weight after its own window.
func (l *modelLimiter) afterlife() micros {
	if l.rule.Algorithm == limiter.Sliding {
		return l.rule.Window
	}
	return 0
}

// debtsLeft returns a bucket's debts at the time t. Each fast one takes whole microseconds.
func (l *modelLimiter) debtsLeft(t micros) []modelDebt {
	debts, elapsed := l.debts, t-l.debtsAt
	for len(debts) > 0 && debts[0].fast {
		takes := new(big.Int).Add(debts[0].amount, bigOf(debts[0].peak-1))
		if takes.Div(takes, bigOf(debts[0].peak)).Cmp(bigOf(elapsed)) > 0 {
			return withoutOldest(debts, product(debts[0].peak, elapsed))
		}
		debts, elapsed = debts[1:], elapsed-micros(takes.Int64())
	}
	return withoutOldest(debts, product(l.rule.Limit, elapsed))
}

func withoutOldest(debts []modelDebt, amount *big.Int) []modelDebt {
	for ; len(debts) > 0; debts = debts[1:] {
		if amount.Sub(amount, debts[0].amount).Sign() < 0 {
			return append([]modelDebt{{amount.Neg(amount), debts[0].peak, debts[0].fast}}, debts[1:]...)
		}
	}
	return nil
}

// withDebt returns the debts with one more, which joins the last if they are alike.
func withDebt(debts []modelDebt, d modelDebt) []modelDebt {
	if last := len(debts) - 1; last >= 0 && debts[last].peak == d.peak && debts[last].fast == d.fast {
		d.amount, debts = new(big.Int).Add(d.amount, debts[last].amount), debts[:last]
	}
	if d.amount.Sign() == 0 {
		return debts
	}
	return append(slices.Clone(debts), d)
}

// markExcess makes the debt above the capacity drain fast, once the limits have changed at the time now.
func (l *modelLimiter) markExcess(now micros) {
	excess, old := l.lacks(now), l.debts
	excess.Sub(excess, product(l.rule.Capacity, l.rule.Window))
	l.debts = nil
	for _, d := range old {
		peak, above := max(d.peak, l.rule.Limit), new(big.Int)
		if excess.Sign() > 0 {
			above.Set(slices.MinFunc([]*big.Int{excess, d.amount}, (*big.Int).Cmp))
		}
		excess.Sub(excess, above)
		l.debts = withDebt(l.debts, modelDebt{above, peak, peak > l.rule.Limit})
		l.debts = withDebt(l.debts, modelDebt{new(big.Int).Sub(d.amount, above), peak, false})
	}
}

// lacks returns how many tokens a bucket is short of full at the time t, times its window.
func (l *modelLimiter) lacks(t micros) *big.Int {
	lacks := new(big.Int)
	for _, d := range l.debtsLeft(t) {
		lacks.Add(lacks, d.amount)
	}
	return lacks
}

// used returns the whole units that are unavailable at the time t.
func (l *modelLimiter) used(t micros) *big.Int {
	if l.rule.Algorithm.IsBucket() {
		lacks := l.lacks(t)
		return lacks.Div(lacks.Add(lacks, bigOf(l.rule.Window-1)), bigOf(l.rule.Window))
	}
	var current, previous, cost big.Int
	for _, c := range l.charges {
		if t < c.ends {
			current.Add(&current, cost.SetUint64(c.cost))
		} else if t < c.ends+l.afterlife() {
			previous.Add(&previous, cost.SetUint64(c.cost))
		}
	}
	if previous.Sign() > 0 {
		previous.Div(previous.Mul(&previous, bigOf(l.rule.Window-t%l.rule.Window)), bigOf(l.rule.Window))
	}
	return current.Add(&current, &previous)
}

func (l *modelLimiter) remaining(t micros) uint64 {
	left := bigOf(l.rule.Capacity)
	if left.Sub(left, l.used(t)).Sign() < 0 || t < l.lockedUntil {
		return 0
	}
	return left.Uint64()
}

func (l *modelLimiter) passes(cost uint64, t micros) bool {
	return t >= l.lockedUntil && cost <= l.remaining(t)
}

func (l *modelLimiter) rested(t micros) bool { return t >= l.lockedUntil && l.used(t).Sign() == 0 }

func (l *modelLimiter) live(t micros) bool { return !l.rested(t) || l.remembersUntil() > t }

func (l *modelLimiter) remembersUntil() (until micros) {
	for _, r := range l.receipts {
		until = max(until, r.until)
	}
	return until
}

// waitUntil returns how long after now the condition, which stays true once it is, first holds.
func waitUntil(now micros, holds func(t micros) bool) micros {
	bound := micros(0)
	for bound < limiter.MaxWait && !holds(now+bound) {
		bound = min(bound*64+63, limiter.MaxWait)
	}
	return micros(sort.Search(int(bound), func(wait int) bool { return holds(now + micros(wait)) }))
}

// reply describes the limiter as it stands.
func (l *modelLimiter) reply(allowed bool, wait, now micros) result {
	return result{Allowed: allowed, Limit: l.rule.Capacity, Remaining: l.remaining(now), Wait: wait, Reset: waitUntil(now, l.rested)}
}

// wait returns how long a call of this cost has to wait to pass.
func (l *modelLimiter) wait(cost uint64, now micros) micros {
	if cost > l.rule.Capacity {
		return limiter.Never
	}
	return waitUntil(now, func(t micros) bool { return l.passes(cost, t) })
}

// turn returns how long an allowed call is held back by those before it.
func (l *modelLimiter) turn(now micros) micros {
	if l.rule.Algorithm != limiter.Leaky {
		return 0
	}
	return waitUntil(now, l.rested)
}

// charge takes cost now, whether or not it fits, and returns the start of its receipt.
func (l *modelLimiter) charge(cost uint64, now, wallOffset micros) modelReceipt {
	l.serial++
	receipt := modelReceipt{serial: l.serial, cost: cost}
	switch r := l.rule; {
	case cost == 0:
	case r.Algorithm.IsBucket():
		l.debts = withDebt(l.debts, modelDebt{amount: product(cost, r.Window), peak: r.Limit})
	default:
		receipt.ends = l.endOfCharge(now, wallOffset)
		l.charges = append(l.charges, modelCharge{cost: cost, ends: receipt.ends})
	}
	return receipt
}

func (l *modelLimiter) endOfCharge(now, wallOffset micros) micros {
	switch r, wall := l.rule, now+wallOffset; {
	case r.Algorithm == limiter.Log:
		return now + r.Window
	case r.Algorithm == limiter.Sliding:
		return (now/r.Window + 1) * r.Window
	case len(l.charges) > 0:
		return l.charges[0].ends
	case r.Calendar != nil:
		return r.Calendar.Bounds[slices.IndexFunc(r.Calendar.Bounds[:], func(bound micros) bool { return bound > wall })] - wallOffset
	case r.Variant&limiter.FromFirst != 0:
		return now/limiter.Millisecond*limiter.Millisecond + r.Window
	default:
		return ((wall-r.Phase)/r.Window+1)*r.Window + r.Phase - wallOffset
	}
}

// refund gives part of a charge back to where it came from, if that is still there. For a token
// bucket this is V1's rule; package limiter tests the later one against its own promise.
func (l *modelLimiter) refund(charge modelReceipt, amount uint64) {
	if l.rule.Algorithm == limiter.Token && charge.serial >= l.firstUnfilled {
		l.debts = withoutOldest(l.debts, product(amount, l.rule.Window))
	}
	l.takeBack(amount, func(c modelCharge) bool { return c.ends == charge.ends })
}

// takeBack takes amount from the charges that match, newest first.
func (l *modelLimiter) takeBack(amount uint64, matches func(modelCharge) bool) {
	for i, c := range slices.Backward(l.charges) {
		if matches(c) {
			l.charges[i].cost, amount = c.cost-min(amount, c.cost), amount-min(amount, c.cost)
		}
	}
	l.charges = slices.DeleteFunc(l.charges, func(c modelCharge) bool { return c.cost == 0 })
}

// dropLease ends a lease and returns its cost, which is 0 if there was none.
func (l *modelLimiter) dropLease(id string) (cost uint64) {
	if i := slices.IndexFunc(l.charges, func(c modelCharge) bool { return c.lease == id }); i >= 0 {
		cost = l.charges[i].cost
		l.charges = slices.Delete(slices.Clone(l.charges), i, i+1)
	}
	return cost
}
