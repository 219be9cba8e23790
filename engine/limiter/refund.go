package limiter

// A refund must leave a token bucket no fuller than if the smaller cost had been charged in the
// first place. That bucket would have had less debt all along, but never less than none: while it
// was full it would have wasted its refill. So a refund can be at most the lowest debt that the
// real bucket has had since the charge.
//
// Knowing that for every charge would take memory for each. Two lower bounds of it take constant
// space, and a refund uses the better one: the bucket's low-water marks, which serve charges of
// any age, and the receipt's own figures, which serve recent charges however many there are.

// maxMarks trades the size of a bucket that remembers IDs for the precision of late refunds.
const maxMarks = 4

// lowWater is what a token bucket knows of its past while it remembers IDs. V1 has none.
type lowWater struct {
	// marks[:count] are in order of time.
	marks [maxMarks]mark
	count int
	// refunded is a running total of the tokens refunded, rounded up. It may wrap.
	refunded uint64
	// Since changedAt the debt has only drained at the current limit or been settled. Before that,
	// the limit was at most fastest, and uneven is all that left the debt in other ways: by
	// draining fast after a downgrade, or by Adjust.
	changedAt Micros
	fastest   uint64
	uneven    uint128
}

// mark says that the debt has not been below low since the charges made at the time since.
type mark struct {
	since Micros
	low   uint128
}

func (l *lowWater) empty() bool { return l.count == 0 }

func (l *lowWater) onlyMarks() bool {
	return l.refunded|l.fastest == 0 && l.changedAt == 0 && l.uneven.isZero()
}

func (l *lowWater) lowerTo(debt uint128) {
	for i := range l.count {
		if m := &l.marks[i]; debt.less(m.low) {
			m.low = debt
		}
	}
}

// add notes the debt just after a charge. Dropping a mark is always safe, as its charges then go
// by the one before, so when there are too many it drops the one that improves least on that.
func (l *lowWater) add(now Micros, debt uint128) {
	if l.count > 0 && l.marks[l.count-1].since == now {
		l.marks[l.count-1].low = debt
		return
	}
	kept, floor := 0, uint128{}
	for _, m := range l.marks[:l.count] {
		if floor.less(m.low) {
			l.marks[kept], floor = m, m.low
			kept++
		}
	}
	l.count = kept
	if kept == maxMarks {
		above := l.marks[maxMarks-1].low.log()
		least, leastGain := maxMarks, debt.log()-above
		for i := maxMarks - 1; i > 0; i-- {
			below := l.marks[i-1].low.log()
			if above-below < leastGain {
				least, leastGain = i, above-below
			}
			above = below
		}
		if least == maxMarks {
			return
		}
		l.count = least + copy(l.marks[least:], l.marks[least+1:])
	}
	l.marks[l.count] = mark{now, debt}
	l.count++
}

// lowSince returns a debt that the marks show the bucket has not been below since a time.
func (l *lowWater) lowSince(at Micros) (low uint128) {
	for _, m := range l.marks[:l.count] {
		if m.since <= at {
			low = low.max(m.low)
		}
	}
	return low
}

// lowByReceipt returns a debt that the receipt shows the bucket has not been below since its
// charge: the debt just after it, less all that may have been refunded or has drained since.
func (s *State) lowByReceipt(r *Rule, charge *receipt, wanted uint128, now Micros) uint128 {
	// The reply rounded the debt up, by less than a token. No other refund touches the charge itself.
	tokens, unsure := charge.limit-charge.remaining, s.lows.refunded-charge.refunded+1
	if charge.denied {
		tokens = 0
	}
	tokens = max(charge.cost, tokens-min(unsure, tokens))
	elapsed := uint64(max(0, now-charge.place))
	if charge.place > s.lows.changedAt {
		return r.debtOf(tokens).minus(mul(elapsed, s.limit))
	}
	// What left unevenly may be the very part of the charge that is wanted back.
	return r.debtOf(tokens).minus(mul(elapsed, max(s.limit, s.lows.fastest))).min(wanted).minus(s.lows.uneven)
}

// refundTokens gives back up to cost tokens of a charge.
func (s *State) refundTokens(r *Rule, cost uint64, charge *receipt, now Micros) {
	back := r.debtOf(cost).min(s.bucket.debt)
	var chargedAt Micros
	var low uint128
	switch {
	case charge.timed:
		chargedAt = charge.place
		low = s.lows.lowSince(chargedAt).max(s.lowByReceipt(r, charge, back, now))
		back = back.min(low)
	case charge.place != Micros(s.ids.refills):
		// A charge made under V1 is refunded in full, unless the bucket has been full since.
		return
	}
	if back.isZero() {
		return
	}
	s.repay(back, now)
	if s.lows.count > 0 {
		s.lows.rewrite(chargedAt, low, back)
		s.lows.refunded += back.divCeil(uint64(r.Window))
	}
}

func (s *State) repay(debt uint128, now Micros) {
	s.bucket.debt = s.bucket.debt.minus(debt)
	s.downgrade = s.downgrade.without(debt, s.limit, now)
}

// noteChange tells lowByReceipt that the charges made so far have not simply drained at one limit.
func (s *State) noteChange(now Micros) {
	if s.lows.count > 0 {
		s.lows.changedAt, s.lows.fastest = now, max(s.lows.fastest, s.limit)
	}
}

func (l *lowWater) addUneven(debt uint128) {
	if l.count > 0 {
		l.uneven = l.uneven.plus(debt).min(uint128{hi: maxUsage})
	}
}

// rewrite makes the marks true of a past in which the charge at chargedAt was smaller by back.
// The debt has not been below low since that charge.
func (l *lowWater) rewrite(chargedAt Micros, low, back uint128) {
	for i := range l.count {
		if m := &l.marks[i]; m.since < chargedAt {
			m.low = m.low.min(low.minus(back))
		} else {
			m.low = m.low.max(low).minus(back)
		}
	}
}
