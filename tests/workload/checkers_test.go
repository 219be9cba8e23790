package workload

import (
	"slices"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine/limiter"
)

// These tests give the checkers small histories whose verdicts are plain to see.

func answeredAt(at time.Duration, numbers ...int64) Reply {
	return Reply{sent: at, returned: at + time.Millisecond, Outcome: Answered, Numbers: numbers}
}

func unknownAt(at time.Duration) Reply { return Reply{sent: at, returned: never, Outcome: Unknown} }

func TestLinearizabilityChecker(t *testing.T) {
	charge := request{verb: Check, limit: 9, cost: 1}
	withID, both := charge.withID(3), request{verb: MultiCheck, limit: 9, cost: 1}
	left := func(at time.Duration, q request, remaining int64) porcupine.Operation {
		return operation(0, q, answeredAt(at, 1, 9, remaining, 0, 0))
	}
	look := func(at time.Duration, key int, remaining int64) porcupine.Operation {
		return left(at, request{verb: Peek, key: key, limit: 9, cost: 1}, remaining)
	}
	doubt := func(q request) porcupine.Operation { return operation(1, q, unknownAt(0)) }

	type history = []porcupine.Operation
	for name, c := range map[string]struct {
		history history
		verdict error
	}{
		"an unknown charge never lands":  {history{doubt(charge), look(1*time.Second, 0, 9)}, nil},
		"an unknown charge lands late":   {history{doubt(charge), look(1*time.Second, 0, 9), look(2*time.Second, 0, 8)}, nil},
		"a repeat gets the first reply":  {history{doubt(withID), left(1*time.Second, charge, 7), left(2*time.Second, withID, 8)}, nil},
		"an unknown charge lands twice":  {history{doubt(charge), look(1*time.Second, 0, 7)}, ErrNotLinearizable},
		"a charge that was seen is gone": {history{doubt(charge), look(1*time.Second, 0, 8), look(2*time.Second, 0, 9)}, ErrNotLinearizable},
		"an acknowledged charge is lost": {history{left(1*time.Second, charge, 8), look(2*time.Second, 0, 9)}, ErrNotLinearizable},
		"a refused call has charged":     {history{look(1*time.Second, 0, 8)}, ErrNotLinearizable},
		"a repeat is charged again":      {history{left(1*time.Second, withID, 8), left(2*time.Second, withID, 7)}, ErrNotLinearizable},
		"half of a multi-check lands":    {history{doubt(both), look(1*time.Second, 0, 8), look(2*time.Second, 1, 9)}, ErrNotLinearizable},
	} {
		gs := groups{all: []*group{{name: "group", history: c.history}}}
		assert.ErrorIs(t, gs.verify(t.TempDir()), c.verdict, name)
	}
}

func TestOverallFiguresOfAMultiCheck(t *testing.T) {
	minute, day, open := []int64{0, 5, 0, 60, 60}, []int64{0, 10, 1, 9000, 9000}, []int64{1, 9, 3, 0, 5}
	assert.True(t, overallFits(slices.Concat(day, minute, day)))
	assert.True(t, overallFits(slices.Concat(open, []int64{1, 9, 4, 0, 5}, open)))
	assert.False(t, overallFits(slices.Concat([]int64{0, 5, 0, 9000, 60}, minute, day)), "the figures of the shorter wait")
	assert.False(t, overallFits(slices.Concat(minute, minute, day)), "the shorter wait")
	assert.False(t, overallFits(slices.Concat(open, open, day)), "allowed in spite of a denial")
	assert.False(t, overallFits(slices.Concat(open, open, []int64{1, 9, 2, 0, 5})), "not the least remaining")
}

func TestCheckerOfShortWindows(t *testing.T) {
	// burst uses up a limit of 3 at one moment.
	burst := func(at time.Duration) []Reply {
		return []Reply{answeredAt(at, 1, 3, 2), answeredAt(at, 1, 3, 1), answeredAt(at, 1, 3, 0)}
	}
	denial := func(at time.Duration) []Reply { return []Reply{answeredAt(at, 0, 3, 0)} }
	const soon, later = 100 * time.Millisecond, 3 * time.Second
	for _, algorithm := range Algorithms {
		verify := func(parts ...[]Reply) error {
			return meter{algorithm: algorithm, rate: rate{3, time.Second}}.verify(slices.Concat(parts...))
		}
		require.NoError(t, verify(burst(0), denial(soon), burst(later)), algorithm.String())
		require.NoError(t, verify(slices.Repeat([]Reply{unknownAt(0)}, 3), denial(later)), algorithm.String())
		require.ErrorIs(t, verify(burst(0), burst(soon), burst(2*soon)), ErrOverLimit, algorithm.String())
		require.ErrorIs(t, verify(burst(0), denial(later)), ErrLockedOut, algorithm.String())
		require.ErrorIs(t, verify(burst(0)[1:]), ErrLockedOut, algorithm.String())
		// Only a fixed window admits twice its limit at once, around a boundary.
		assert.Equal(t, algorithm == limiter.Fixed, verify(burst(0), burst(soon)) == nil, algorithm.String())
	}
}
