package workload

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/limitkv/limitkv/engine/calendar"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
)

// The checker's work grows with a group's calls, and exponentially with those that are open:
// under way, or of unknown outcome. A group that has enough of either is replaced.
const (
	liveGroups = 3
	groupCalls = 200
	openCalls  = 5
	// openRepeats leaves room for repeats beyond that.
	openRepeats = openCalls + 3
)

const usualLimit, raisedLimit = 30, 36

// group is three keys that no other group's calls touch, and their history. They share a hash
// tag, so a multi-check is atomic even if there are several shards.
type group struct {
	name       string
	algorithms [2]limiter.Algorithm
	window     time.Duration

	calls, open, lastID int
	history             []porcupine.Operation
}

// longWindow is about a year, and has no aligned boundary within days of now.
func longWindow() time.Duration {
	today := time.Now().Unix() / (24 * 60 * 60)
	for days := int64(366); ; days-- {
		if (today-2)/days == (today+2)/days {
			return time.Duration(days) * 24 * time.Hour
		}
	}
}

// call returns the command for a request.
func (g *group) call(q request) Call {
	call, keys := Call{Verb: q.verb}, q.keys()
	for i, key := range keys {
		op := limiter.Op{Kind: kinds[q.verb], Key: fmt.Append(nil, "{", g.name, "}:", key), Cost: uint64(q.cost), More: i < len(keys)-1}
		switch q.verb {
		case Reset:
		case Clear:
			op.Rule = newRule(g.algorithms[key], 0, g.window)
		case Acquire:
			op.Rule, op.ID, op.Keep = newRule(limiter.Leases, poolLimit, 0), fmt.Append(nil, "lease", q.id), limiter.Micros(g.window.Microseconds())
		case Release:
			op.Rule, op.ID, op.Cost = newRule(limiter.Leases, 0, 0), fmt.Append(nil, "lease", q.id), 1
		default:
			op.Rule = newRule(g.algorithms[key], q.limit, g.window)
			if q.block {
				op.Block = limiter.Day
			}
			if q.id != 0 {
				op.ID, op.Keep = fmt.Append(nil, "id", q.id), limiter.Day
			}
		}
		if q.verb == Partial {
			op.Charging = limiter.Partial
		}
		if q.byPolicy {
			call.Policy = policyName(op.Rule.Algorithm, q.limit)
		}
		call.Ops = append(call.Ops, op)
	}
	return call
}

// invent makes up a request. Its limit varies, and is reached some time between resets.
func (g *group) invent(random *rand.Rand) request {
	q := request{key: random.IntN(2), limit: Pick[int64](random, usualLimit, usualLimit, usualLimit, raisedLimit), cost: 1 + random.Int64N(3)}
	recentID := 1 + (g.lastID+chargeIDs-random.IntN(4))%chargeIDs
	switch roll := random.IntN(100); {
	case roll < 54:
		q.verb, q.block = Pick(random, Check, Check, MultiCheck), random.IntN(10) == 0
		switch random.IntN(8) {
		case 0, 1, 2:
			g.lastID++
			q = q.withID(1 + g.lastID%chargeIDs)
		case 3:
			q = q.withID(recentID)
		}
	case roll < 70:
		q.verb = Peek
	case roll < 80:
		q.verb, q.id, q.cost = Settle, recentID, random.Int64N(5)
		// A refund of a token bucket's whole charge may fall short by the sliver that has drained
		// since. That would show as a whole token, and the model has no time to account for it.
		if g.algorithms[q.key] == limiter.Token {
			q.cost = max(q.cost, 1)
		}
	case roll < 90:
		q = request{verb: Acquire, key: poolKey, id: random.IntN(leaseIDs), cost: random.Int64N(3)}
	case roll < 96:
		q = request{verb: Release, key: poolKey, id: random.IntN(leaseIDs)}
	default:
		q = request{verb: Reset, key: random.IntN(poolKey + 1)}
	}
	return q
}

// withQuotas turns some requests into those of the commands for policies and quotas.
func (q request) withQuotas(random *rand.Rand) request {
	plain := q.verb == Check && q.id == 0 && !q.block
	switch roll := random.IntN(6); {
	case plain && roll == 0:
		q.verb = Adjust
	case plain && roll == 1:
		q.verb = Partial
	case q.verb == Reset && q.key != poolKey && roll < 3:
		q.verb = Clear
	}
	q.byPolicy = slices.Contains([]Verb{Check, Peek, Adjust, Partial}, q.verb) && !q.block && random.IntN(3) == 0
	return q
}

func policyName(algorithm limiter.Algorithm, limit int64) string {
	return fmt.Sprint(algorithm, "-", limit)
}

// Policies returns those that a load which UsesQuotas needs. Each has one limit, labelled Label.
func Policies() (all []policy.Policy) {
	window := calendar.Window{Length: limiter.Micros(longWindow().Microseconds())}
	for _, algorithm := range Algorithms {
		for _, limit := range []int64{usualLimit, raisedLimit} {
			only := policy.Limit{Label: Label, Algorithm: algorithm, Count: uint64(limit), Window: window}
			all = append(all, policy.Policy{Name: policyName(algorithm, limit), Limits: []policy.Limit{only}})
		}
	}
	return all
}

// Label is that of the limit in each of the Policies.
const Label = "yearly"

// withID gives a check an ID, and the one cost that this ID always has.
func (q request) withID(id int) request {
	q.id, q.cost = id, int64(1+id%3)
	return q
}

// job is a request and the group that it is for.
type job struct {
	*group
	request
	repeat bool
}

// groups is the workload of the linearizability checker.
type groups struct {
	prefix string
	tally  *Tally
	quotas bool

	mu   sync.Mutex
	all  []*group
	live [liveGroups]*group
	// doubts are calls with an ID and an unknown outcome, for any client to repeat.
	doubts []job
}

// step makes one call.
func (gs *groups) step(c *client) {
	j := gs.next(c.random)
	r := c.send(j.call(j.request))[0]
	gs.record(c.number, j, r)
	// A charge with no ID cannot be the repeat of an old one, so it shows that writes work.
	if j.verb == Check && j.id == 0 && len(r.Numbers) > 0 && r.Numbers[0] == 1 {
		c.charged.Store(int64(r.sent))
	}
}

func (gs *groups) next(random *rand.Rand) (j job) {
	gs.mu.Lock()
	defer gs.mu.Unlock()
	gs.doubts = slices.DeleteFunc(gs.doubts, func(j job) bool { return j.open >= openRepeats })
	if slot := &gs.live[random.IntN(liveGroups)]; len(gs.doubts) > 0 && random.IntN(4) == 0 {
		j, gs.doubts = gs.doubts[0], gs.doubts[1:]
	} else {
		if g := *slot; g == nil || g.calls >= groupCalls || g.open >= openCalls {
			n := len(gs.all)
			*slot = &group{
				name: fmt.Sprint(gs.prefix, "group", n), window: longWindow(),
				algorithms: [2]limiter.Algorithm{Algorithms[n%len(Algorithms)], Pick(random, Algorithms...)},
			}
			gs.all = append(gs.all, *slot)
		}
		j = job{group: *slot, request: (*slot).invent(random)}
		if gs.quotas {
			j.request = j.withQuotas(random)
		}
	}
	j.open++
	return j
}

func (gs *groups) record(client int, j job, r Reply) {
	gs.tally.Reply(r)
	gs.mu.Lock()
	defer gs.mu.Unlock()
	doubtful := r.Outcome == Unknown && j.verb != Peek
	if !doubtful {
		j.open--
	}
	if doubtful || r.Outcome == Answered {
		j.calls++
		j.history = append(j.history, operation(client, j.request, r))
	}
	switch {
	case r.Outcome == Answered:
		gs.count(j, r)
	case j.repeat || doubtful && j.id != 0 && j.key != poolKey:
		j.repeat = true
		gs.doubts = append(gs.doubts, j)
	}
}

func (gs *groups) count(j job, r Reply) {
	gs.tally.Add(CommandsHeading, string(j.verb))
	if j.byPolicy {
		gs.tally.Add(CommandsHeading, byPolicy)
	}
	if j.repeat {
		gs.tally.Add(CommandsHeading, RepeatAfterUnknown)
	}
	if j.verb == Check && len(r.Numbers) > 0 {
		gs.tally.Add(verdictsHeading, verdictName("long", j.algorithms[j.key], r.Numbers[0] == 1))
	}
}

// audit reads back every group that ever was, and repeats its last ID, so that a charge
// which was lost long after it was made is missed too.
func (gs *groups) audit(c *client, insist func(func() error) error) error {
	for _, g := range gs.all {
		const roomy = 100
		requests := []request{
			{verb: Peek, key: 0, limit: roomy, cost: 1},
			{verb: Peek, key: 1, limit: roomy, cost: 1},
			{verb: Acquire, key: poolKey},
			request{verb: MultiCheck, limit: roomy}.withID(1 + g.lastID%chargeIDs),
		}
		if err := insist(func() (failure error) {
			var calls []Call
			for _, q := range requests {
				calls = append(calls, g.call(q))
			}
			for i, r := range c.send(calls...) {
				gs.record(c.number, job{group: g, request: requests[i]}, r)
				if r.Outcome != Answered {
					failure = fmt.Errorf("cannot read %s back: %s", g.name, r.Cause)
				}
			}
			return failure
		}); err != nil {
			return err
		}
	}
	return nil
}

// ErrNotLinearizable is the objection of the linearizability checker.
var ErrNotLinearizable = errors.New("not linearizable")

// whereItFails describes the last calls that the checker could put in order, and the first that it could not.
func (g *group) whereItFails(m porcupine.Model, info porcupine.LinearizationInfo) string {
	const shown = 8
	var ordered []int
	for _, attempt := range info.PartialLinearizations()[0] {
		if len(attempt) > len(ordered) {
			ordered = attempt
		}
	}
	var text strings.Builder
	describe := func(label string, op *porcupine.Operation) {
		fmt.Fprintf(&text, "\n%s %v %s", label, time.Duration(op.Call), m.DescribeOperation(op.Input, op.Output))
	}
	for _, i := range ordered[max(0, len(ordered)-shown):] {
		describe("explained:  ", &g.history[i])
	}
	for i, left := 0, shown; i < len(g.history) && left > 0; i++ {
		if !slices.Contains(ordered, i) {
			describe("unexplained:", &g.history[i])
			left--
		}
	}
	return text.String()
}

// verify checks each group's history, and draws the first that fails in dir.
func (gs *groups) verify(dir string) error {
	for _, g := range gs.all {
		m := model(g.algorithms)
		switch porcupine.CheckOperationsTimeout(m, g.history, checkerTimeout) {
		case porcupine.Ok:
		case porcupine.Unknown:
			return fmt.Errorf("%s: the checker timed out on %d calls, %d of them open", g.name, len(g.history), g.open)
		case porcupine.Illegal:
			_, info := porcupine.CheckOperationsVerbose(m, g.history, checkerTimeout)
			path := filepath.Join(dir, g.name+".html")
			return errors.Join(
				fmt.Errorf("%s %v, begun at %v, is %w; -artifacts keeps %s%s",
					g.name, g.algorithms, time.Duration(g.history[0].Call), ErrNotLinearizable, path, g.whereItFails(m, info)),
				porcupine.VisualizePath(m, info, path),
			)
		}
	}
	return nil
}
