package limiter

import (
	"iter"
)

// Usage describes one live limiter or lease pool.
type Usage struct {
	Algorithm Algorithm
	Window    Micros
	Calendar  string
	Variant   Variant
	Phase     Micros

	Limit, Capacity, Used uint64
	// Reset is the time until the whole capacity is available, and Locked until a lock ends.
	Reset, Locked Micros
	// Expires is the time until nothing is left, remembered IDs included.
	Expires Micros
	// IDs is an upper bound on how many IDs the limiter remembers. It is exact until the first
	// of them expires, and leaves out any from V1. IDsExpire is the time until the last one does.
	IDs       uint64
	IDsExpire Micros

	pool *pool
	now  Micros
}

// Usage describes the limiter with header h, which has been advanced to now.
func (s *State) Usage(h *Header, now Micros) Usage {
	reset, idsExpire := s.ResetAfter(&h.Rule, now), max(0, s.ids.until-now)
	return Usage{
		Algorithm: h.Rule.Algorithm, Window: h.Rule.Window, Calendar: string(h.Calendar),
		Variant: h.Rule.Variant, Phase: h.Rule.Phase,
		Limit: s.limit, Capacity: s.capacity, Used: s.used(&h.Rule, now).cost,
		Reset: reset, Locked: max(0, s.lockedUntil-now), Expires: max(reset, idsExpire),
		IDs: uint64(s.ids.older) + uint64(s.ids.newer), IDsExpire: idsExpire,
		pool: s.pool, now: now,
	}
}

// Lease is one holder of a pool.
type Lease struct {
	ID   string
	Cost uint64
	// Ends is the time until the lease ends.
	Ends Micros
}

// LeaseCount returns how many leases AllLeases yields, without visiting them.
func (u *Usage) LeaseCount() int { return int(u.pool.used(u.now).entries) }

// AllLeases yields a pool's leases as they were when it was described, soonest to end first. It
// copies nothing, but the Usage keeps that version of the pool in memory.
func (u *Usage) AllLeases() iter.Seq[Lease] {
	return func(yield func(Lease) bool) {
		for lease := range u.pool.leases(u.now) {
			if !yield(Lease{lease.id, lease.amount.cost, lease.to - u.now}) {
				return
			}
		}
	}
}
