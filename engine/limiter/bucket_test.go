package limiter_test

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/format"
)

const start = 1_800_000_000 * limiter.Second

// store is the least that can execute ops: one limiter and its IDs.
type store struct {
	env   limiter.Env
	state limiter.Draft
	ids   map[string]*limiter.Draft
}

func newStore(version format.Version) *store {
	return &store{env: limiter.Env{Now: start, Version: version}, ids: map[string]*limiter.Draft{}}
}

func (s *store) do(kind limiter.Kind, r limiter.Rule, cost uint64, id string) limiter.Result {
	ops, results := []limiter.Op{{Kind: kind, Key: []byte("k"), Rule: r, Cost: cost, ID: []byte(id), Keep: limiter.Day}}, make([]limiter.Result, 1)
	drafts := []*limiter.Draft{new(s.state)}
	if id != "" {
		drafts = append(drafts, new(*cmp.Or(s.ids[id], &limiter.Draft{})))
	}
	for _, d := range drafts {
		d.Advance(&r, s.env.Now)
	}
	changed := limiter.Decide(ops, drafts, &s.env, results)
	if changed {
		s.state, s.ids[id] = *drafts[0], drafts[len(drafts)-1]
	}
	return results[0]
}

func (s *store) check(r limiter.Rule, cost uint64) limiter.Result {
	return s.do(limiter.Check, r, cost, "")
}

func (s *store) remaining(r limiter.Rule) uint64 { return s.do(limiter.Peek, r, 0, "").Remaining }

func token(limit uint64, window limiter.Micros, burst uint64) limiter.Rule {
	return limiter.Rule{Algorithm: limiter.Token, Window: window, Limit: limit, Capacity: burst}
}

func TestDowngradeDrainsTheExcessAtTheOldRate(t *testing.T) {
	for _, algorithm := range []limiter.Algorithm{limiter.Token, limiter.Leaky} {
		s, high, low := newStore(format.V2), token(6000, limiter.Minute, 6000), token(60, limiter.Minute, 10)
		high.Algorithm, low.Algorithm = algorithm, algorithm
		s.check(high, 6000)
		require.Equal(t, limiter.Result{Limit: 10, Wait: 60_900 * limiter.Millisecond, Reset: 69_900 * limiter.Millisecond}, s.check(low, 1))
		s.env.Now += 60_900*limiter.Millisecond - 1
		require.False(t, s.check(low, 1).Allowed)
		s.env.Now++
		require.True(t, s.check(low, 1).Allowed)
	}
}

func TestDowngradeInStagesRemembersTheFastestRate(t *testing.T) {
	for version, want := range map[format.Version]limiter.Micros{format.V1: 499 * limiter.Day, format.V2: 12 * limiter.Hour} {
		s := newStore(version)
		s.check(token(100_000, limiter.Day, 100_000), 50_000)
		s.check(token(1000, limiter.Day, 100_000), 0)
		s.check(token(1000, limiter.Day, 1000), 0)
		require.InEpsilon(t, float64(want), float64(s.check(token(100, limiter.Day, 100), 1).Wait), 0.02)
	}
}

// Whatever is admitted under a mix of limits, a bucket with the highest of them admits too.
func TestAlternatingLimitsNeverGetMoreThanTheHigherAlone(t *testing.T) {
	admitted := 0
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		rules, highest := make([]limiter.Rule, 2+seed%12), token(0, limiter.Second, 0)
		for i := range rules {
			rules[i] = token(1+random.Uint64N(1000), limiter.Second, 1+random.Uint64N(100))
			highest.Limit, highest.Capacity = max(highest.Limit, rules[i].Limit), max(highest.Capacity, rules[i].Capacity)
		}
		mixed, alone := newStore(format.V2), newStore(format.V2)
		for range 300 {
			mixed.env.Now += limiter.Micros(random.Int64N(1 << random.IntN(18)))
			alone.env.Now = mixed.env.Now
			if cost := 1 + random.Uint64N(20); mixed.check(rules[random.IntN(len(rules))], cost).Allowed {
				require.True(t, alone.check(highest, cost).Allowed, "seed %d", seed)
				admitted++
			}
		}
	}
	require.Greater(t, admitted, 10_000)
}

func TestLateRefundDoesNotOverfill(t *testing.T) {
	for version, want := range map[format.Version]uint64{format.V1: 52, format.V2: 5} {
		s, r := newStore(version), token(100, 2*limiter.Second, 100)
		s.do(limiter.Check, r, 50, "a")
		s.env.Now += 950 * limiter.Millisecond
		require.True(t, s.check(r, 95).Allowed)
		require.True(t, s.do(limiter.Settle, r, 0, "a").Allowed)
		require.Equal(t, want, s.remaining(r))
	}
}

func TestBusyBucketRefundsInFull(t *testing.T) {
	for _, othersHaveIDs := range []bool{false, true} {
		s, r := newStore(format.V2), token(100, limiter.Second, 100)
		s.do(limiter.Check, r, 20, "a")
		for i := range 2000 {
			s.env.Now += limiter.Millisecond
			if othersHaveIDs {
				s.do(limiter.Check, r, 1, strconv.Itoa(i))
			} else {
				s.check(r, 1)
			}
			if i == 1000 {
				s.env.Now += 300 * limiter.Millisecond
				require.True(t, s.do(limiter.Check, r, 25, "b").Allowed)
			}
		}
		require.Zero(t, s.remaining(r))
		s.do(limiter.Settle, r, 0, "b")
		require.EqualValues(t, 25, s.remaining(r))
		s.do(limiter.Settle, r, 1, "a")
		require.EqualValues(t, 44, s.remaining(r))
	}
}

// pastCall is a call to repeat, with the cost that it was settled at in the end.
type pastCall struct {
	at   limiter.Micros
	rule limiter.Rule
	cost uint64
}

// asIfCharged returns what would remain now if each call had had its final cost from the start.
func asIfCharged(calls []pastCall, now limiter.Micros) limiter.Result {
	s := newStore(format.V2)
	for _, c := range calls {
		s.env.Now = c.at
		s.do(limiter.Adjust, c.rule, c.cost, "")
	}
	s.env.Now = now
	return s.do(limiter.Peek, calls[len(calls)-1].rule, 0, "")
}

func TestRefundsLeaveNoMoreThanIfTheSmallerCostsHadBeenCharged(t *testing.T) {
	var granted, due uint64
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 0))
		s, r, changesLimits := newStore(format.V2), token(1000, limiter.Second, 1000), seed%2 == 1
		var calls []pastCall
		var open []int
		for range 100 {
			s.env.Now += limiter.Micros(random.Int64N(1 << random.IntN(12+int(seed%8))))
			if changesLimits && random.IntN(15) == 0 {
				r = token(1+random.Uint64N(2000), limiter.Second, 1+random.Uint64N(1000))
			}
			call := pastCall{s.env.Now, r, 0}
			if len(open) <= random.IntN(1+int(seed%20)) {
				if cost := 1 + random.Uint64N(100); s.do(limiter.Check, r, cost, strconv.Itoa(len(calls))).Allowed {
					call.cost, open = cost, append(open, len(calls))
				}
				calls = append(calls, call)
				continue
			}
			calls = append(calls, call)
			i := random.IntN(len(open))
			settled := &calls[open[i]]
			before, idealBefore := s.remaining(r), asIfCharged(calls, s.env.Now)
			settled.cost = random.Uint64N(settled.cost)
			s.do(limiter.Settle, r, settled.cost, strconv.Itoa(open[i]))
			open = slices.Delete(open, i, i+1)
			got, ideal := s.do(limiter.Peek, r, 0, ""), asIfCharged(calls, s.env.Now)
			require.LessOrEqual(t, got.Remaining, ideal.Remaining, "seed %d", seed)
			if !changesLimits {
				require.GreaterOrEqual(t, got.Reset, ideal.Reset, "seed %d", seed)
				granted, due = granted+got.Remaining-before, due+ideal.Remaining-idealBefore.Remaining
			}
		}
	}
	t.Logf("refunded %d of the %d tokens that were due", granted, due)
	require.Greater(t, granted, due*9/10)
}

func TestBusyBucketRefundsInFullThoughItsLimitChanges(t *testing.T) {
	s, rules := newStore(format.V2), []limiter.Rule{token(30, limiter.MaxWindow, 30), token(36, limiter.MaxWindow, 36)}
	for i := range 11 {
		s.env.Now += 100 * limiter.Millisecond
		require.True(t, s.do(limiter.Check, rules[(i+1)%2], 3, strconv.Itoa(i)).Allowed)
	}
	s.check(rules[0], 0)
	s.env.Now += 100 * limiter.Millisecond
	for i := range uint64(5) {
		s.do(limiter.Settle, rules[1], 1, strconv.FormatUint(2*i+1, 10))
		require.Equal(t, 5+2*i, s.remaining(rules[1]))
	}
}
