package limiter

import (
	"iter"
	"slices"
)

const (
	// prunePerLease is how many ended leases each new one clears away. More than one
	// empties any backlog, and few enough that no call pays for a mass expiry.
	prunePerLease = 2
	// maxRecent keeps the recent leases quick to copy and to search one by one.
	maxRecent = 8
)

// pool is a key's concurrency leases. It is immutable, and nil when none is held.
// Ended leases may linger; every query skips them.
//
// New leases join a short list, which moves to the trees when it is full. So a lease that is soon
// released costs the same in a pool of any size, and the others share the work of being moved.
type pool struct {
	// recent[:count] are in order of end and then of id.
	recent [maxRecent]*item
	count  int
	older  *leaseSet
}

func (p *pool) recents() []*item { return p.recent[:p.count] }

func endsBefore(a, b *item) bool { return a.to < b.to || a.to == b.to && a.id < b.id }

func (p *pool) advance(now Micros) *pool {
	if p != nil && (p.count > 0 && p.recent[p.count-1].to > now || p.older != nil && p.older.latest > now) {
		return p
	}
	return nil
}

func (p *pool) used(now Micros) amount {
	if p == nil {
		return amount{}
	}
	sum := p.older.used(now)
	for _, lease := range p.recents() {
		if lease.to > now {
			sum = sum.plus(lease.amount)
		}
	}
	return sum
}

// until gives the recent leases a place in the room one by one, from the last to end back. Each
// need then not be waited for, but leaves less room to the older ones. The shortest wait counts.
func (p *pool) until(room amount, now Micros) Micros {
	if p == nil {
		return 0
	}
	shortest := MaxTime
	for _, lease := range slices.Backward(p.recents()) {
		wait := max(p.older.until(room, now), lease.to-now)
		shortest = min(shortest, wait)
		if wait > lease.to-now || !lease.amount.fits(room) {
			return shortest
		}
		room = room.minus(lease.amount)
	}
	return min(shortest, p.older.until(room, now))
}

// without returns the pool less the lease id, and what that lease held at now.
func (p *pool) without(id []byte, now Micros) (rest *pool, held uint64) {
	if p == nil {
		return nil, 0
	}
	next := *p
	var lease *item
	if at := slices.IndexFunc(p.recents(), func(l *item) bool { return l.id == string(id) }); at >= 0 {
		lease, next.count = p.recent[at], len(slices.Delete(next.recents(), at, at+1))
	} else {
		lease = p.older.find(id)
		if lease == nil {
			return p, 0
		}
		next.older = p.older.without(lease)
	}
	if lease.to > now {
		held = lease.amount.cost
	}
	if next.advance(now) == nil {
		return nil, held
	}
	return new(next), held
}

// with returns the pool plus a lease whose id it does not have.
func (p *pool) with(id []byte, cost uint64, ends, now Micros) *pool {
	next := &pool{}
	if p != nil {
		next.keepRecents(p, now)
		next.older = p.older
	}
	for i := 0; i < prunePerLease && next.older != nil && next.older.soonest <= now; i++ {
		next.older = next.older.without(next.older.byEnd.firstAfter(0))
	}
	if next.count == maxRecent {
		*next = pool{older: next.older.with(next.recents())}
	}
	lease, at := &item{chunk{to: ends, amount: amount{cost, 1}}, string(id)}, next.count
	for ; at > 0 && endsBefore(lease, next.recent[at-1]); at-- {
		next.recent[at] = next.recent[at-1]
	}
	next.recent[at] = lease
	next.count++
	return next
}

// keepRecents gives a new pool those recent leases of another that have not ended.
func (p *pool) keepRecents(from *pool, now Micros) {
	for _, lease := range from.recents() {
		if lease.to > now {
			p.recent[p.count] = lease
			p.count++
		}
	}
}

// entries counts the leases, ended or not.
func (p *pool) entries() uint64 { return uint64(p.count) + p.older.used(0).entries }

func (p *pool) mostlyEnded(now Micros) bool { return p != nil && 2*p.used(now).entries < p.entries() }

// pruned returns the pool without its ended leases, if they are most of it.
func (p *pool) pruned(now Micros) *pool {
	if !p.mostlyEnded(now) {
		return p
	}
	next := &pool{older: p.older.endingAfter(now)}
	next.keepRecents(p, now)
	return next.advance(now)
}

// bytes estimates the pool's memory, taking one ID as typical.
func (p *pool) bytes() int {
	switch {
	case p == nil:
		return 0
	case p.older == nil:
		return p.count * (itemBytes + len(p.recent[0].id))
	default:
		return int(p.entries()) * (2*nodeBytes + itemBytes + len(p.older.byEnd.item.id))
	}
}

// leases yields what is held at now, soonest to end first.
func (p *pool) leases(now Micros) iter.Seq[*item] {
	return func(yield func(*item) bool) {
		if p == nil {
			return
		}
		var live pool
		live.keepRecents(p, now)
		all := treeOf(live.recents())
		if p.older != nil {
			all = union(all, p.older.byEnd.dropThrough(now))
		}
		all.walk(yield)
	}
}
