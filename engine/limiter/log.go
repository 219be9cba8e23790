package limiter

import "iter"

// chargeLog is the state of a sliding log: every charge, by the time it stops
// counting. New entries go to an open chunk, and full chunks to a tree that sums
// them, so a check reads two chunks and one path however long the log is.
type chargeLog struct {
	sealed *tree
	open   chunk
}

func (l *chargeLog) empty() bool { return l.sealed == nil && len(l.open.data) == 0 }

func (l *chargeLog) advance(now Micros) {
	l.sealed, l.open = l.sealed.dropThrough(now), l.open.after(now)
}

func (l *chargeLog) used(now Micros) amount {
	if l.sealed == nil {
		return l.open.amount
	}
	// Only the oldest chunk can have partly expired.
	oldest := l.sealed.firstAfter(now)
	return l.open.amount.plus(l.sealed.sum()).minus(oldest.amount).plus(oldest.after(now).amount)
}

func (l *chargeLog) add(expires Micros, cost uint64) { l.addEntry(expires, amount{cost, 1}) }

func (l *chargeLog) addEntry(expires Micros, added amount) {
	if len(l.open.data) >= chunkBytes && expires > l.open.to {
		l.sealed, l.open = l.sealed.insert(&item{chunk: l.open}), chunk{}
	}
	l.open = l.open.with(max(expires, l.open.to), added)
}

func (l *chargeLog) refund(expires Micros, cost uint64) {
	holder := l.sealed.firstAfter(expires - 1)
	if holder == nil {
		l.open = l.open.without(expires, cost)
		return
	}
	l.sealed = l.sealed.remove(holder.to, "")
	if rest := holder.without(expires, cost); len(rest.data) > 0 {
		l.sealed = l.sealed.insert(&item{chunk: rest})
	}
}

// dropNewest takes up to cost from the newest entries.
func (l *chargeLog) dropNewest(cost uint64) {
	for cost >= l.open.amount.cost && l.sealed != nil {
		newest := l.sealed.last()
		cost, l.open, l.sealed = cost-l.open.amount.cost, newest.chunk, l.sealed.remove(newest.to, "")
	}
	l.open = l.open.oldest(l.open.amount.cost - min(cost, l.open.amount.cost))
}

func (l *chargeLog) until(room amount, now Micros) Micros {
	if !l.open.amount.fits(room) {
		return l.open.fitsAt(room) - now
	}
	return l.sealed.until(room.minus(l.open.amount), now)
}

// chunks yields the chunks, oldest first.
func (l *chargeLog) chunks() iter.Seq[chunk] {
	return func(yield func(chunk) bool) {
		if l.sealed.walk(func(it *item) bool { return yield(it.chunk) }) {
			yield(l.open)
		}
	}
}

// sealedBytes estimates the memory of the tree, taking the chunk at its root as typical.
func (l *chargeLog) sealedBytes() int {
	if l.sealed == nil {
		return 0
	}
	chunks := l.sealed.sum().entries / max(l.sealed.item.amount.entries, 1)
	return int(chunks) * (nodeBytes + itemBytes + len(l.sealed.item.data))
}
