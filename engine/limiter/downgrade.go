package limiter

import "slices"

// maxTiers bounds how many successive lowerings of a limit one debt remembers. Beyond that the
// oldest debt joins the next tier, and so drains more slowly than it might.
const maxTiers = 8

// downgrade lets a bucket whose limit was lowered recover in reasonable time. The debt that was
// above the new capacity at the change drains first, at the highest limit that has been in force
// since it was charged. All other debt drains after it, at the current limit. A bucket thus never
// drains faster than under the highest limit it was given.
//
// A downgrade is immutable, and describes the moment since. V1 has none.
type downgrade struct {
	since Micros
	// excess is how much of the debt, oldest first, drains at the limits of its tiers.
	excess uint128
	// tiers is the debt that has seen a higher limit than the current one, oldest and so fastest
	// first. What lies beyond excess matters only if the capacity is lowered again.
	tiers []tier
}

type tier struct {
	debt  uint128
	limit uint64
}

// timeToRepay saturates far beyond MaxWait, and low enough for sums over all tiers.
func timeToRepay(debt uint128, limit uint64) Micros {
	return Micros(min(debt.divCeil(limit), uint64(MaxTime/2)))
}

// repaid returns how much drains between since and now, if there is that much debt.
func (d *downgrade) repaid(limit uint64, now Micros) (sum uint128) {
	elapsed := now - d.since
	for _, t := range d.tiers {
		fast := t.debt.min(d.excess.minus(sum))
		takes := timeToRepay(fast, t.limit)
		if elapsed < takes {
			limit = t.limit
			break
		}
		sum, elapsed = sum.plus(fast), elapsed-takes
	}
	return sum.plus(mul(uint64(elapsed), limit))
}

// whenRepaid is the inverse of repaid: the first time at which that much has drained.
func (d *downgrade) whenRepaid(debt uint128, limit uint64) Micros {
	at, excess := d.since, d.excess
	for _, t := range d.tiers {
		fast := t.debt.min(excess).min(debt)
		at, excess, debt = at+timeToRepay(fast, t.limit), excess.minus(fast), debt.minus(fast)
	}
	return at + timeToRepay(debt, limit)
}

func (d *downgrade) total() (sum uint128) {
	for _, t := range d.tiers {
		sum = sum.plus(t.debt)
	}
	return sum
}

// without returns the downgrade as of now, less some of its oldest debt, or nil if no tier is left.
func (d *downgrade) without(debt uint128, limit uint64, now Micros) *downgrade {
	if d == nil {
		return nil
	}
	gone := d.repaid(limit, now).plus(debt)
	rest := &downgrade{since: now, excess: d.excess.minus(gone)}
	for _, t := range d.tiers {
		if gone.less(t.debt) {
			rest.tiers = append(rest.tiers, tier{t.debt.minus(gone), t.limit})
		}
		gone = gone.minus(t.debt)
	}
	if len(rest.tiers) == 0 {
		return nil
	}
	return rest
}

// advanceDowngraded is bucket.advance for a bucket that has a downgrade.
func (s *State) advanceDowngraded(now Micros) {
	b, d := &s.bucket, s.downgrade
	if now <= b.at {
		return
	}
	before, after := d.repaid(s.limit, b.at), d.repaid(s.limit, now)
	b.at, b.debt = now, b.debt.minus(after.minus(before))
	if fast := d.excess.min(d.total()); before.less(fast) {
		s.lows.addUneven(after.min(fast).minus(before))
		// Had a charge been smaller, less debt would have drained this fast. Only what still
		// drains at the first tier's limit is sure to be the same debt either way.
		s.lows.lowerTo(d.tiers[0].debt.min(d.excess).minus(after))
	}
	if !after.less(d.total()) {
		s.downgrade = nil
	}
}

// changeBucket prepares a bucket, which still has its old limits, for those of r.
func (s *State) changeBucket(r *Rule, now Micros) {
	s.noteChange(now)
	if s.bucket.debt.isZero() || s.downgrade == nil && s.limit <= r.Limit {
		return
	}
	var tiers []tier
	recent := s.bucket.debt
	if earlier := s.downgrade.without(uint128{}, s.limit, now); earlier != nil {
		tiers, recent = earlier.tiers, recent.minus(earlier.total())
	}
	tiers = slices.DeleteFunc(append(tiers, tier{recent, s.limit}), func(t tier) bool {
		return t.limit <= r.Limit || t.debt.isZero()
	})
	if len(tiers) > maxTiers {
		tiers[1].debt = tiers[1].debt.plus(tiers[0].debt)
		tiers = tiers[1:]
	}
	s.downgrade = nil
	if len(tiers) > 0 {
		s.downgrade = &downgrade{since: now, excess: s.bucket.debt.minus(r.debtOf(r.Capacity)), tiers: tiers}
	}
}
