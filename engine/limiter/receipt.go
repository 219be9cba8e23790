package limiter

// receipt is a remembered charge. Each is a State of its own, so a limiter with many IDs is no
// slower than one with none. It is immutable.
type receipt struct {
	expires    Micros
	generation uint32
	settled    bool
	// timed marks a token bucket's charge from V2 on, whose place is the time it was made.
	timed  bool
	origin origin
	denied bool
	// cost is what was charged.
	cost uint64
	// place is where the charge went, as State.charge returned it.
	place Micros
	// refunded is the bucket's lowWater.refunded when a timed charge was made.
	refunded uint64

	// The rest is the first reply.
	limit, remaining uint64
	wait, reset      Micros
}

func (r *receipt) reply() Result {
	reply := Result{Allowed: !r.denied, Limit: r.limit, Remaining: r.remaining, Wait: r.wait, Reset: r.reset}
	if r.origin == origin(Partial) {
		reply.Granted = r.cost
	}
	return reply
}

func (r *receipt) setReply(reply *Result) {
	r.denied = !reply.Allowed
	r.limit, r.remaining, r.wait, r.reset = reply.Limit, reply.Remaining, reply.Wait, reply.Reset
}

// origin is the sort of op that a receipt is for: a check's Charging, or one of these.
type origin uint8

const (
	adjustedUp origin = iota + 16
	adjustedDown
)

func originOf(op *Op) origin {
	if op.Kind == Adjust {
		return adjustedUp + origin(bit(op.Refund))
	}
	return origin(op.Charging)
}

// remembers reports whether op asks for the same as the op that left the ID's state s.
func (s *State) remembers(op *Op) bool {
	return s.receipt.origin == originOf(op) && s.receipt.cost+s.limit == op.Cost
}

// idSummary is what a limiter knows of its receipts. A reset cannot reach them, so it starts a
// new generation instead, and the limiter stays until the old generation's receipts have expired.
type idSummary struct {
	// until is when this generation's last receipt expires, and forgottenUntil that of any earlier one.
	until, forgottenUntil Micros
	generation            uint32
	// refills counts the times that a bucket was found full. Under V1 that ends the right to a refund.
	refills uint32

	// From V2 on, receipts are counted in two runs. The older run is dropped when its last
	// receipt expires, at olderUntil, and the newer one then takes its place. Steady traffic is
	// thus counted at most twice too high.
	older, newer uint32
	olderUntil   Micros
}

func (ids *idSummary) any() bool { return ids.until|ids.forgottenUntil != 0 }

func (ids *idSummary) advance(now Micros) {
	if ids.olderUntil <= now {
		ids.older, ids.olderUntil = 0, 0
	}
	if ids.until <= now {
		*ids = idSummary{forgottenUntil: ids.forgottenUntil, generation: ids.generation}
	}
	if ids.forgottenUntil <= now {
		ids.forgottenUntil = 0
	}
	if !ids.any() {
		ids.generation = 0
	}
}

// count notes a new receipt. It is called before until takes that receipt into account.
func (ids *idSummary) count() {
	if ids.older == 0 && ids.newer != 0 {
		ids.older, ids.olderUntil, ids.newer = ids.newer, ids.until, 0
	}
	ids.newer++
}

// owns reports whether r is a receipt that the limiter has not forgotten.
func (ids *idSummary) owns(r *receipt) bool { return r != nil && r.generation == ids.generation }

// forget returns the summary of a limiter that was just reset.
func (ids *idSummary) forget() idSummary {
	if ids.until == 0 {
		return *ids
	}
	return idSummary{forgottenUntil: max(ids.until, ids.forgottenUntil), generation: ids.generation + 1}
}

// ForgottenUntil returns when the last of the IDs that a reset made the limiter forget would
// have expired, or 0 if there are none.
func (s *State) ForgottenUntil() Micros { return s.ids.forgottenUntil }

// Generation tells the IDs of a limiter from those that it had before a reset. A receipt whose
// generation is not its limiter's is forgotten, and affects no answer.
func (s *State) Generation() uint32 {
	if s.receipt != nil {
		return s.receipt.generation
	}
	return s.ids.generation
}

// Owns reports whether the limiter s remembers the ID whose state is given.
func (s *State) Owns(id *State) bool { return s.ids.owns(id.receipt) }

// Adopt returns the state of an ID of a limiter that was merged into s, as one of s's own.
func (s *State) Adopt(id *State) State {
	adopted := *id.receipt
	adopted.generation = s.ids.generation
	return State{counters: id.counters, receipt: &adopted}
}
