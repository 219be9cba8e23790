package split

import (
	"slices"

	"github.com/limitkv/limitkv/engine/limiter"
)

// noRoomWait is the wait of a denial for want of room, which nobody can foresee.
const noRoomWait = limiter.Second

// span decides one group whose ops, or whose shadow limits, may be in several places.
//
// It first asks every place whether its part would pass, and charges them only if all would. Each
// part is judged again when it is charged, so no limit is ever exceeded. If another call takes a
// part's quota between the two steps, the call is denied and the other parts' charges stand.
func span[P comparable](router Router[P], ops []limiter.Op, results []limiter.Result) {
	size := limiter.GroupLen(ops)
	group, verdicts := ops[:size], results[:size]
	_, atomic := onePlace(router, group)
	if atomic || group[0].Kind != limiter.Check || group[0].DryRun {
		all := charge(router, group, verdicts, together, func(int) bool { return true })
		sumUpFailures(group, verdicts, all)
	} else {
		checkInTwoSteps(router, group, verdicts)
	}

	shadows := round[P]{router: router, results: results}
	allowed := verdicts[0].Status == limiter.OK && limiter.GroupAllowed(group, verdicts)
	for i := size; i < len(ops); i++ {
		shadow := shadows.add(router.Place(&ops[i]), &ops[i], i)
		if allowed {
			shadow.Standalone = true
		} else {
			*shadow = limiter.Op{Kind: limiter.Peek, Key: shadow.Key, Rule: shadow.Rule, Cost: shadow.Cost}
		}
	}
	shadows.run()
	for i := size; i < len(ops) && !allowed; i++ {
		results[i].Allowed = results[i].Status == limiter.OK // A shadow limit denies no call that it does not see.
	}
}

func checkInTwoSteps[P comparable](router Router[P], group []limiter.Op, results []limiter.Result) {
	trial := round[P]{router: router, results: results}
	for i := range group {
		part := trial.add(router.Place(&group[i]), &group[i], i)
		part.More, part.DryRun = true, true
	}
	trial.run()
	if failed := slices.IndexFunc(results, func(r limiter.Result) bool { return r.Status != limiter.OK }); failed >= 0 {
		status := results[failed].Status
		if status == limiter.Uncertain {
			status = limiter.NoLeader // A trial charges nothing.
		}
		limiter.Fail(results, status)
		return
	}
	if !limiter.GroupAllowed(group, results) {
		recordDenial(router, group, results)
		return
	}
	// Each alternative is charged alone. In a group with required limits, one that has lost a race
	// would keep those from being charged, while another alternative let the call through.
	tried := charge(router, group, results, together, func(i int) bool { return !group[i].AnyOf })
	if !slices.ContainsFunc(tried, func(i int) bool { return !results[i].Allowed }) {
		tried = append(tried, charge(router, group, results, alone, func(i int) bool { return group[i].AnyOf && results[i].Allowed })...)
	}
	sumUpFailures(group, results, tried)
}

// grouping says whether the ops that go to one place are one group there.
type grouping bool

const (
	together grouping = true
	alone    grouping = false
)

// charge runs the chosen ops of a group, and returns their indexes.
func charge[P comparable](router Router[P], group []limiter.Op, results []limiter.Result, how grouping, chosen func(i int) bool) (tried []int) {
	r := round[P]{router: router, results: results}
	for i := range group {
		if chosen(i) {
			r.add(router.Place(&group[i]), &group[i], i).More = bool(how)
			tried = append(tried, i)
		}
	}
	r.run()
	return tried
}

// sumUpFailures gives a whole group the status of any op that failed, if nothing was charged. If
// something may have been, the group is Uncertain, unless it only met a place without room. That
// outcome is known, and is a denial like that of a lost race.
func sumUpFailures(group []limiter.Op, results []limiter.Result, tried []int) {
	failure, charged, onlyNoRoom := limiter.OK, false, group[0].Kind == limiter.Check
	for _, i := range tried {
		status := results[i].Status
		if status != limiter.OK {
			failure = status
			onlyNoRoom = onlyNoRoom && (status == limiter.OutOfMemory || status == limiter.TooManyLimiters)
		}
		changed := status == limiter.OK && (results[i].Allowed || group[i].Kind != limiter.Check)
		charged = charged || changed || status == limiter.Uncertain
	}
	switch {
	case failure == limiter.OK:
	case !charged || group[0].DryRun:
		limiter.Fail(results, failure)
	case onlyNoRoom:
		for _, i := range tried {
			if results[i].Status != limiter.OK {
				results[i] = limiter.Result{Limit: group[i].Rule.Capacity, Wait: noRoomWait}
			}
		}
	default:
		limiter.Fail(results, limiter.Uncertain)
	}
}

// recordDenial makes the writes that a denied group needs: it starts the lockouts of the limiters
// that denied, unless the call can never pass, and records usage that is only being reported.
func recordDenial[P comparable](router Router[P], group []limiter.Op, results []limiter.Result) {
	possible := !slices.ContainsFunc(results, func(r limiter.Result) bool { return r.Wait == limiter.Never })
	r := round[P]{router: router, results: make([]limiter.Result, len(group))}
	var written []int
	for i := range group {
		if op := &group[i]; op.Charging == limiter.Overdraw || op.Block > 0 && possible && !results[i].Allowed {
			single := r.add(router.Place(op), op, i)
			single.More, single.AnyOf = false, false
			written = append(written, i)
		}
	}
	r.run()
	for _, i := range written {
		// The denial stands even if the limiter has gained room meanwhile.
		if second := r.results[i]; second.Status == limiter.OK && second.Allowed == results[i].Allowed {
			results[i] = second
		}
	}
}
