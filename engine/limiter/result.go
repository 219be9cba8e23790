package limiter

// Status says whether an op was decided. Apart from Uncertain, any status other than
// OK means that nothing changed. The values are part of the stored formats.
type Status uint8

// The statuses. DiskRefused, NoLeader, Uncertain and the two about upstreams are set by executors, never by the engine.
const (
	OK Status = iota
	TooManyLimiters
	CostDiffers
	UnknownID
	OutOfMemory
	CalendarOutOfBounds
	// ReadOnly is given to an op that needed to write when its Mode forbade that.
	ReadOnly
	DiskRefused
	NoLeader
	Uncertain
	// UpgradeNeeded is given to an op whose MinVersion is above the active one.
	UpgradeNeeded
	// Rejected is given to a Configure or Reshard whose change cannot be applied.
	Rejected
	// Moved is given to a group with a key whose hash slot is not served here. Limit is the shard
	// that the slot is going to, or 0 if that is not known.
	Moved
	// UpstreamLoop is given to a Global op that came back to a server that it had passed through
	// on its way home.
	UpstreamLoop
	// UpstreamRefused is given to a Global op when home refuses the region's password.
	UpstreamRefused

	// Statuses is how many there are.
	Statuses = int(UpstreamRefused) + 1
)

// Result is the answer to one op. Settle, Release, Reset and Clear only set Allowed, to
// say whether they found anything to do.
type Result struct {
	Status    Status
	Allowed   bool
	Limit     uint64
	Remaining uint64
	Wait      Micros
	Reset     Micros
	// Granted is what a Partial check was charged.
	Granted uint64
}

// Fail gives all results the same status.
func Fail(results []Result, status Status) {
	for i := range results {
		results[i] = Result{Status: status}
	}
}

// Overall folds the results of a group into one, which is allowed if all are and has the longest
// wait. A denial has the other figures of the limiter with that wait. Otherwise, and among equal
// waits, they are those of the first limiter with least remaining.
func Overall(results []Result) Result {
	overall := results[0]
	for i := 1; i < len(results); i++ {
		overall.fold(&results[i])
	}
	return overall
}

// Verdict is Overall for a group that may have AnyOf ops. Of those it counts the ones that were
// allowed or, if there are none, the one with the shortest wait.
func Verdict(ops []Op, results []Result) Result {
	if len(ops) == 1 {
		return results[0]
	}
	best := -1
	for i := range ops {
		if ops[i].AnyOf && (best < 0 || results[best].tighterThan(&results[i])) {
			best = i
		}
	}
	var verdict Result
	first := true
	for i := range ops {
		switch {
		case ops[i].AnyOf && !results[i].Allowed && i != best:
		case first:
			verdict, first = results[i], false
		default:
			verdict.fold(&results[i])
		}
	}
	return verdict
}

// GroupAllowed reports whether the Verdict allows the group.
func GroupAllowed(ops []Op, results []Result) bool {
	for i := range ops {
		if !results[i].Allowed {
			return ops[i].AnyOf && Verdict(ops, results).Allowed
		}
	}
	return true
}

func (r *Result) fold(next *Result) {
	status, wait := r.Status, longer(r.Wait, next.Wait)
	if next.tighterThan(r) {
		*r = *next
	}
	r.Status, r.Wait = status, wait
}

func (r *Result) tighterThan(other *Result) bool {
	switch {
	case r.Allowed != other.Allowed:
		return other.Allowed
	case !r.Allowed && r.Wait != other.Wait:
		return longer(r.Wait, other.Wait) == r.Wait
	default:
		return r.Remaining < other.Remaining
	}
}

func longer(a, b Micros) Micros {
	if a == Never || b == Never {
		return Never
	}
	return max(a, b)
}
