package workload

import (
	"cmp"
	"fmt"
	"hash/maphash"
	"slices"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/limitkv/limitkv/engine/limiter"
)

// The model is of one group of keys: two limiters and a pool of leases. Their windows, locks
// and leases last so long that nothing ends or refills in a run, so every algorithm is a counter.

const (
	// poolKey is the third key of a group.
	poolKey   = 2
	poolLimit = 5
	leaseIDs  = 6
	// chargeIDs are numbered from 1, since 0 is no ID.
	chargeIDs = 32
	// checkerTimeout is for one group, which takes milliseconds as a rule.
	checkerTimeout = time.Minute
)

// request is a call on a group. A multi-check names key first, and then the other limiter.
type request struct {
	verb        Verb
	key, id     int
	limit, cost int64
	block       bool
	// byPolicy names the policy that has this limit, instead of the limit itself.
	byPolicy bool
}

func (q request) keys() []int {
	if q.verb == MultiCheck {
		return []int{q.key, 1 - q.key}
	}
	return []int{q.key}
}

// verdict is the part of the five integers that does not depend on time.
type verdict struct {
	allowed          bool
	limit, remaining int64
}

func (v verdict) numbers() []int64 { return []int64{bit(v.allowed), v.limit, v.remaining} }

// overallFits reports whether a multi-check's first five integers sum up the rest. Its wait is the
// longest. If all limiters allow, its figures are those of one with least remaining, and otherwise
// those of a denier with the longest wait.
func overallFits(numbers []int64) bool {
	const allowed, remaining, wait = 0, 2, 3
	// As an unsigned number, the -1 that means never is the longest wait.
	byWait := func(a, b []int64) int { return cmp.Compare(uint64(a[wait]), uint64(b[wait])) }
	tighter := func(a, b []int64) int {
		if a[allowed] == 0 && b[allowed] == 0 {
			return -byWait(a, b)
		}
		return cmp.Or(cmp.Compare(a[allowed], b[allowed]), cmp.Compare(a[remaining], b[remaining]))
	}
	overall, parts := numbers[:5], slices.Collect(slices.Chunk(numbers[5:], 5))
	tightest := slices.MinFunc(parts, tighter)
	return overall[wait] == slices.MaxFunc(parts, byWait)[wait] && slices.ContainsFunc(parts, func(part []int64) bool {
		return tighter(part, tightest) == 0 && slices.Equal(part[:wait], overall[:wait])
	})
}

func bit(set bool) int64 {
	if set {
		return 1
	}
	return 0
}

// timeless drops wait_ms and reset_ms from each five integers of a reply.
func timeless(numbers []int64) (kept []int64) {
	for five := range slices.Chunk(numbers, 5) {
		kept = append(kept, five[:min(3, len(five))]...)
	}
	return kept
}

// receipt is a remembered ID; its cost is 0 if there is none.
type receipt struct {
	cost, limit, remaining int8
	settled                bool
}

type counter struct {
	used     int64
	locked   bool
	receipts [chargeIDs + 1]receipt
}

func (l *counter) judge(q request) verdict {
	if l.locked {
		return verdict{false, q.limit, 0}
	}
	return verdict{l.used+q.cost <= q.limit, q.limit, max(0, q.limit-l.used)}
}

type state struct {
	// refunds is false for a leaky bucket.
	refunds  [2]bool
	limiters [2]counter
	leases   [leaseIDs]int64
}

// apply carries out a request, and returns the timeless numbers of its reply. Those of a multi-check
// are of its limiters only.
func (s *state) apply(q request) []int64 {
	switch q.verb {
	case Check, MultiCheck:
		return s.check(q)
	case Peek:
		return s.limiters[q.key].judge(q).numbers()
	case Partial:
		l := &s.limiters[q.key]
		q.cost = max(1, min(q.cost, q.limit-l.used))
		return s.check(q)
	case Adjust:
		l := &s.limiters[q.key]
		l.used, q.cost = l.used+q.cost, 1
		return l.judge(q).numbers()
	case Settle:
		return s.settle(q)
	case Acquire:
		return s.acquire(q).numbers()
	case Release:
		held := s.leases[q.id] > 0
		s.leases[q.id] = 0
		return []int64{bit(held)}
	default: // Reset and Clear
		before := *s
		if q.key == poolKey {
			clear(s.leases[:])
		} else {
			s.limiters[q.key] = counter{}
		}
		return []int64{bit(*s != before)}
	}
}

func (s *state) check(q request) (numbers []int64) {
	allowed := !slices.ContainsFunc(q.keys(), func(key int) bool {
		l := &s.limiters[key]
		return l.receipts[q.id].cost == 0 && !l.judge(q).allowed
	})
	for _, key := range q.keys() {
		l := &s.limiters[key]
		v := l.judge(q)
		switch first := l.receipts[q.id]; {
		case first.cost != 0:
			v = verdict{true, int64(first.limit), int64(first.remaining)}
		case allowed:
			l.used, v.remaining = l.used+q.cost, v.remaining-q.cost
			if q.id != 0 {
				l.receipts[q.id] = receipt{cost: int8(q.cost), limit: int8(v.limit), remaining: int8(v.remaining)}
			}
		case q.block && !v.allowed:
			l.locked, v.remaining = true, 0
		}
		numbers = append(numbers, v.numbers()...)
	}
	return numbers
}

func (s *state) settle(q request) []int64 {
	l := &s.limiters[q.key]
	first := &l.receipts[q.id]
	switch more := q.cost - int64(first.cost); {
	case first.cost == 0:
		return nil
	case first.settled:
		return []int64{0}
	case more > 0 || s.refunds[q.key]:
		l.used += more
	}
	first.settled = true
	return []int64{1}
}

func (s *state) acquire(q request) verdict {
	var used int64
	for _, cost := range s.leases {
		used += cost
	}
	after := used - s.leases[q.id] + q.cost
	if after <= poolLimit && q.cost > 0 {
		s.leases[q.id], used = q.cost, after
	}
	return verdict{after <= poolLimit, poolLimit, poolLimit - used}
}

// model returns the specification of a group with these algorithms. A call whose outcome is
// unknown takes effect with any reply; one that never happened is ordered after all others.
func model(algorithms [2]limiter.Algorithm) porcupine.Model {
	seed := maphash.MakeSeed()
	return porcupine.Model{
		Init: func() any {
			return state{refunds: [2]bool{algorithms[0] != limiter.Leaky, algorithms[1] != limiter.Leaky}}
		},
		Step: func(before, input, output any) (bool, any) {
			s, q, r := before.(state), input.(request), output.(Reply)
			expected := s.apply(q)
			switch {
			case r.Outcome == Unknown:
				return true, s
			case q.verb == MultiCheck:
				return overallFits(r.Numbers) && slices.Equal(expected, timeless(r.Numbers[5:])), s
			default:
				return slices.Equal(expected, timeless(r.Numbers)), s
			}
		},
		Hash: func(s any) uint64 { return maphash.Comparable(seed, s.(state)) },
		DescribeOperation: func(input, output any) string {
			r := output.(Reply)
			return fmt.Sprintf("%+v: %v %s", input, r.Numbers, r.Cause)
		},
	}
}

func operation(client int, q request, r Reply) porcupine.Operation {
	return porcupine.Operation{ClientId: client, Input: q, Call: int64(r.sent), Output: r, Return: int64(r.returned)}
}
