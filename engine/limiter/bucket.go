package limiter

// bucket is the state of a token or leaky bucket: its debt, which is what a full one has more.
// A token is Window units of debt and every microsecond repays limit units, so any rate is exact.
type bucket struct {
	at   Micros
	debt uint128
}

func (r *Rule) debtOf(tokens uint64) uint128 { return mul(tokens, uint64(r.Window)) }

func (b *bucket) advance(limit uint64, now Micros) {
	if now > b.at {
		b.at, b.debt = now, b.debt.minus(mul(uint64(now-b.at), limit))
	}
}

func (b *bucket) used(r *Rule) uint64 {
	if b.debt.isZero() {
		return 0
	}
	return b.debt.divCeil(uint64(r.Window))
}

func (b *bucket) charge(r *Rule, cost uint64, now Micros) {
	b.at, b.debt = now, b.debt.plus(r.debtOf(cost))
}

func (b *bucket) until(r *Rule, limit, room uint64, d *downgrade) Micros {
	owed := b.debt.minus(r.debtOf(room))
	switch {
	case owed.isZero():
		return 0
	case d != nil:
		return min(d.whenRepaid(d.repaid(limit, b.at).plus(owed), limit)-b.at, MaxWait)
	default:
		return Micros(min(owed.divCeil(limit), uint64(MaxWait)))
	}
}
