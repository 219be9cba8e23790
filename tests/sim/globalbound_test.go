package sim

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/service"
	"github.com/limitkv/limitkv/tests/workload"
)

// The ways in which regions can admit too much.
var (
	errNotCharged     = errors.New("more was admitted than home has charged")
	errWindowExceeded = errors.New("fixed windows admitted more than their quota")
	errSpanExceeded   = errors.New("a span admitted more than its limit allows in a second more")
	errBlockTooOld    = errors.New("a call was admitted over a second after home was last asked")
)

// What became of calls on GLOBAL limits, as the tally has it.
const (
	globalHeading  = "calls on GLOBAL limits"
	admittedAtOnce = "admitted from a block"
	admittedByHome = "admitted after a wait"
	deniedAtOnce   = "denied at once"
	deniedByHome   = "denied after a wait"
	notDecided     = "failed"
)

type globalLimit struct {
	key  string
	rule limiter.Rule
}

func globalRule(algorithm limiter.Algorithm, limit uint64, window limiter.Micros) limiter.Rule {
	return limiter.Rule{Algorithm: algorithm, Variant: limiter.Global, Limit: limit, Capacity: limit, Window: window}
}

// globalLimits are near the mean demand, apart from the first. That is never reached and outlasts a
// world, so home still knows all that it has charged for it.
var globalLimits = []globalLimit{
	{"endless", globalRule(limiter.Fixed, 1e9, limiter.Day)},
	{"fixed", globalRule(limiter.Fixed, 200, limiter.Second)},
	{"sliding", globalRule(limiter.Sliding, 300, 2*limiter.Second)},
	{"token", limiter.Rule{Algorithm: limiter.Token, Variant: limiter.Global, Limit: 100, Capacity: 200, Window: limiter.Second}},
}

// admission is an allowed call, which took effect at some time from began to ended.
type admission struct {
	began, ended time.Time
	cost         uint64
}

// globalHistory is what the clients of all regions saw.
type globalHistory struct {
	tally *workload.Tally

	mu       sync.Mutex
	admitted map[string][]admission
	// served has, for each region, when the latest call that was admitted began.
	served map[string]time.Time
	// charged is home's usage of the endless limit when all is over.
	charged   uint64
	objection error
}

// record takes a call that has just ended. vouched is when its node sent the latest request that home has answered.
func (h *globalHistory) record(region string, op *limiter.Op, result *limiter.Result, began, vouched time.Time) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.admitted == nil {
		h.admitted, h.served = map[string][]admission{}, map[string]time.Time{}
	}
	ended, outcome := time.Now(), notDecided
	switch waited := ended.After(began); {
	case result.Status == limiter.NoLeader || result.Status == limiter.Uncertain || result.Status == limiter.DiskRefused:
	case result.Status != limiter.OK:
		h.objection = fmt.Errorf("%s: %w", region, service.StatusError(result.Status))
	case !result.Allowed && waited:
		outcome = deniedByHome
	case !result.Allowed:
		outcome = deniedAtOnce
	case waited:
		outcome = admittedByHome
	default:
		outcome = admittedAtOnce
	}
	h.tally.Add(globalHeading, outcome)
	if !result.Allowed {
		return
	}
	h.admitted[string(op.Key)] = append(h.admitted[string(op.Key)], admission{began, ended, op.Cost})
	if began.After(h.served[region]) {
		h.served[region] = began
	}
	if age := began.Sub(vouched); age > time.Second {
		h.objection = fmt.Errorf("%w: %s at %s, after %v", errBlockTooOld, region, timestamp(began), age)
	}
}

func (h *globalHistory) servedSince(region string, since time.Time) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.served[region].After(since)
}

func (h *globalHistory) readCharges(home service.Node) error {
	b := engine.Batch{Ops: []limiter.Op{{Kind: limiter.Peek, Key: []byte(globalLimits[0].key), Rule: globalLimits[0].rule}}}
	home.Execute(&b)
	if status := b.Results[0].Status; status != limiter.OK {
		return service.StatusError(status)
	}
	h.charged = b.Results[0].Limit - b.Results[0].Remaining
	return nil
}

func (h *globalHistory) verify() error {
	var total uint64
	for _, a := range h.admitted[globalLimits[0].key] {
		total += a.cost
	}
	objections := []error{h.objection}
	if total > h.charged {
		objections = append(objections, fmt.Errorf("%w: %d against %d", errNotCharged, total, h.charged))
	}
	for _, l := range globalLimits[1:] {
		objections = append(objections, l.verifySpans(h.admitted[l.key]))
	}
	return errors.Join(objections...)
}

// verifySpans holds every span from one call's beginning to another's end to the bound. The
// admissions are in the order in which they ended.
func (l globalLimit) verifySpans(admitted []admission) error {
	for _, first := range admitted {
		from := first.began
		start, _ := slices.BinarySearchFunc(admitted, from, func(a admission, t time.Time) int { return a.ended.Compare(t) })
		var sum uint64
		for _, a := range admitted[start:] {
			if a.began.Before(from) {
				continue
			}
			sum += a.cost
			if most, objection := l.bound(from.UnixMicro(), a.ended.UnixMicro()); sum > most {
				return fmt.Errorf("%w: %s admitted %d from %s to %s, not at most %d", objection, l.key, sum, timestamp(from), timestamp(a.ended), most)
			}
		}
	}
	return nil
}

// bound returns the most that may be admitted between two times. Home's clock may be a little off.
func (l globalLimit) bound(from, to int64) (most uint64, objection error) {
	from, to = from-workload.ClockSlack.Microseconds(), to+workload.ClockSlack.Microseconds()
	window, objection := int64(l.rule.Window), errWindowExceeded
	if l.rule.Algorithm != limiter.Fixed {
		from, objection = from-time.Second.Microseconds(), errSpanExceeded
	}
	if l.rule.Algorithm == limiter.Token {
		return l.rule.Capacity + l.rule.Limit*uint64(to-from)/uint64(window), objection
	}
	// A sliding counter, like a fixed window, counts at most its limit in each aligned window.
	return l.rule.Limit * uint64(to/window-from/window+1), objection
}
