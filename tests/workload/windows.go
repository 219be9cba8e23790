package workload

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/limitkv/limitkv/engine/limiter"
)

// ClockSlack is how far the servers' time may stray from the test's between two calls. It
// slews, and a new leader knows it only to within a round trip.
const ClockSlack = 100 * time.Millisecond

// correctionsApart is how long a wall clock must be steady before the servers follow it.
const correctionsApart = 10 * time.Second

type rate struct {
	limit  int64
	window time.Duration
}

// The first rate turns over during a fault, the second stays exhausted through a failover, and
// the third is never reached, so that each of its calls is a write whose count can be checked.
var rates = []rate{{3, 500 * time.Millisecond}, {4, 3 * time.Second}, {200, 4 * time.Second}}

// meter is a limiter with a short window. All its calls cost 1.
type meter struct {
	key       string
	algorithm limiter.Algorithm
	rate
	allowance Allowance
}

func (m meter) String() string {
	return fmt.Sprint(m.key, " ", m.algorithm, " ", m.limit, " ", m.window)
}

// most returns the most that the algorithm can admit in any interval of that length.
func (m meter) most(length time.Duration) int64 {
	windows, refill := int64(length/m.window), m.limit*int64(length)/int64(m.window)
	switch m.algorithm {
	case limiter.Fixed:
		if m.allowance != 0 {
			windows += 1 + int64(length/correctionsApart) // Each correction may cut one window short.
		}
		return m.limit * (windows + 2)
	case limiter.Sliding:
		return m.limit + refill + 1
	case limiter.Log:
		return m.limit * (windows + 1)
	default:
		return m.limit + refill
	}
}

// lingering returns how many of count charges can still be in use, if the first is of that age.
func (m meter) lingering(count int64, age time.Duration) int64 {
	switch {
	case m.algorithm == limiter.Token || m.algorithm == limiter.Leaky:
		return count - m.limit*int64(max(0, age))/int64(m.window)
	case age < m.window, m.algorithm == limiter.Sliding && age < 2*m.window:
		return count
	default:
		return 0
	}
}

// The objections of the checker of short windows.
var (
	ErrOverLimit = errors.New("too much was admitted")
	ErrLockedOut = errors.New("quota is missing")
)

func admitted(r Reply) bool { return r.Outcome == Answered && r.Numbers[0] == 1 }

// verify checks a history from both sides. A call was decided at some moment between its
// sending and its return, and every doubt is settled in the server's favour.
func (m meter) verify(history []Reply) error {
	history = slices.SortedFunc(slices.Values(history), func(a, b Reply) int { return cmp.Compare(a.returned, b.returned) })
	switch m.allowance {
	case TimeStep:
		return nil
	case Moves:
		return m.verifyAdmissions(history)
	default:
		return errors.Join(m.verifyAdmissions(history), m.verifyUsage(history))
	}
}

// verifyAdmissions looks at every interval from the sending of one admitted call to the return of another.
func (m meter) verifyAdmissions(byReturn []Reply) error {
	admissions := slices.DeleteFunc(slices.Clone(byReturn), func(r Reply) bool { return !admitted(r) })
	for _, first := range admissions {
		var count int64
		for _, last := range admissions {
			if last.sent < first.sent {
				continue
			}
			count++
			if most := m.most(last.returned - first.sent + ClockSlack); count > most {
				return fmt.Errorf("%v: %w: %d from %v to %v, and the most is %d", m, ErrOverLimit, count, first.sent, last.returned, most)
			}
		}
	}
	return nil
}

// verifyUsage requires that recent calls explain the quota that each reply shows as used. That
// fails if a call was charged twice or after a refusal, and if the server's time stands still.
func (m meter) verifyUsage(byReturn []Reply) error {
	for _, r := range byReturn {
		if r.Outcome != Answered {
			continue
		}
		var count, explained int64
		for _, charge := range slices.Backward(byReturn) {
			if charge.sent <= r.returned && (admitted(charge) || charge.Outcome == Unknown) {
				count++
				explained = max(explained, m.lingering(count, r.sent-min(charge.returned, r.sent)-ClockSlack))
			}
		}
		used := m.limit
		if admitted(r) {
			used -= r.Numbers[2]
		}
		if used > explained {
			return fmt.Errorf("%v: %w: %d in use at %v, and calls explain %d", m, ErrLockedOut, used, r.sent, explained)
		}
	}
	return nil
}

// Allowance is what a wrong clock or a move may do to the short windows.
type Allowance uint8

const (
	// WallCorrection moves the ends of later fixed windows, which makes one of them short.
	WallCorrection Allowance = iota + 1
	// Moves of a key between shards stop its time while it is on its way, so quota may seem to be
	// missing. They may also shorten a fixed window. Admissions are still judged.
	Moves
	// TimeStep comes of starting a whole cluster under wrong clocks. Such a history is not judged.
	TimeStep
)

// windows is the workload of the checker of short windows.
type windows struct {
	prefix string
	tally  *Tally

	mu         sync.Mutex
	generation int
	histories  map[meter][]Reply
	// allowances has the keys that were in use while a clock was wrong or slots moved.
	allowances map[string]Allowance
}

func (w *windows) key() string { return fmt.Sprint(w.prefix, "meter", w.generation) }

func (w *windows) rotate() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.generation++
}

func (w *windows) allow(a Allowance) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.allowances[w.key()] = max(w.allowances[w.key()], a)
}

// step sends one pipeline, with a check for each algorithm.
func (w *windows) step(c *client) {
	w.mu.Lock()
	key, rate := w.key(), Pick(c.random, rates...)
	w.mu.Unlock()
	var calls []Call
	for _, algorithm := range Algorithms {
		op := limiter.Op{Kind: limiter.Check, Key: []byte(key), Rule: newRule(algorithm, rate.limit, rate.window), Cost: 1}
		calls = append(calls, Call{Verb: Check, Ops: []limiter.Op{op}})
	}
	replies := c.send(calls...)

	w.mu.Lock()
	defer w.mu.Unlock()
	for i, r := range replies {
		w.tally.Reply(r)
		if r.Outcome == Answered {
			w.tally.Add(verdictsHeading, verdictName("short", Algorithms[i], admitted(r)))
		}
		if m := (meter{key: key, algorithm: Algorithms[i], rate: rate}); r.Outcome == Answered || r.Outcome == Unknown {
			w.histories[m] = append(w.histories[m], r)
		}
	}
}

func (w *windows) verify() (err error) {
	for m, history := range w.histories {
		m.allowance = w.allowances[m.key]
		err = errors.Join(err, m.verify(history))
	}
	return err
}
