// Package workload is the clients of the fault tests, and the checkers that judge what they saw.
// tests/faults runs it against real processes, and tests/sim against simulated clusters.
//
// The clients record two histories. One is on limiters so slow that time plays no part, and must
// be linearizable (groups.go, model.go). The other is on short windows, and must keep to each
// algorithm's rate (windows.go).
//
// To add a command, give it a Verb, have group.invent choose it and group.call build its ops, and
// say in state.apply what it does. Each Caller then needs to know how to send it.
package workload

import (
	"math"
	"math/rand/v2"
	"time"

	"github.com/limitkv/limitkv/engine/limiter"
)

// Verb is a command's name.
type Verb string

// The commands that the clients send.
const (
	Check      Verb = "RL.CHECK"
	MultiCheck Verb = "RL.MCHECK"
	Peek       Verb = "RL.PEEK"
	Settle     Verb = "RL.SETTLE"
	Reset      Verb = "RL.RESET"
	Acquire    Verb = "RL.ACQUIRE"
	Release    Verb = "RL.RELEASE"

	// Only a load that UsesQuotas sends these.
	Adjust  Verb = "RL.ADJUST"
	Clear   Verb = "RL.CLEAR"
	Partial Verb = "RL.CHECK PARTIAL"
)

// kinds has the kind of op that each command makes.
var kinds = map[Verb]limiter.Kind{
	Check: limiter.Check, MultiCheck: limiter.Check, Peek: limiter.Peek, Settle: limiter.Settle,
	Reset: limiter.Reset, Acquire: limiter.Acquire, Release: limiter.Release,
	Adjust: limiter.Adjust, Clear: limiter.Clear, Partial: limiter.Check,
}

// Algorithms are those that RL.CHECK takes.
var Algorithms = []limiter.Algorithm{limiter.Fixed, limiter.Sliding, limiter.Log, limiter.Token, limiter.Leaky}

// Call is one command. Only a multi-check has more than one op.
type Call struct {
	Verb Verb
	Ops  []limiter.Op
	// Policy, if set, is the default policy that the ops go by, in place of their equal rules.
	Policy string
}

// Caller sends calls to one node as a pipeline, and returns a reply for each. It never resends.
type Caller func(calls []Call) []Reply

// Outcome is what a client knows of a call. The values are headings of the tally.
type Outcome string

// The outcomes.
const (
	Answered Outcome = "answered"
	// Refused calls must have changed nothing, so the histories leave them out. If one has
	// made a charge, the checkers find a charge that nothing explains.
	Refused Outcome = "refused"
	// Unknown calls may take effect at any later time, or never.
	Unknown Outcome = "unknown"
	// Surprising is an error that no fault excuses.
	Surprising Outcome = "surprising"
)

// The causes that both kinds of Caller give for a call that was not answered.
const (
	NodeDown         = "node down"
	BrokenConnection = "broken connection"
	NoLeader         = "NOLEADER"
	DiskRefused      = "IOERR"
	Uncertain        = "UNCERTAIN"
)

// Reply is a call as its client saw it.
type Reply struct {
	Outcome Outcome
	// Cause says why a call was not answered.
	Cause string
	// Numbers are the reply's integers, with nested arrays flattened. An RL.SETTLE of an
	// unknown ID is answered with none.
	Numbers []int64

	// sent and returned count from the start of the load.
	sent, returned time.Duration
}

// never is when a call with an unknown outcome returns.
const never = time.Duration(math.MaxInt64)

// Pick returns one of the choices.
func Pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

func newRule(algorithm limiter.Algorithm, limit int64, window time.Duration) limiter.Rule {
	return limiter.Rule{Algorithm: algorithm, Limit: uint64(limit), Capacity: uint64(limit), Window: limiter.Micros(window.Microseconds())}
}
