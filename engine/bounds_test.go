package engine_test

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/format"
)

func TestCalendarIsGoodForAWindowOnEitherSide(t *testing.T) {
	bounds := [4]micros{epoch - 23*limiter.Hour, epoch, epoch + 25*limiter.Hour, epoch + 49*limiter.Hour}
	o := check(hotKey, rule{Limit: 1, Capacity: 1, Calendar: &limiter.Calendar{Name: "day", Bounds: bounds}}, 1)
	e := engine.New()
	require.Equal(t, limiter.CalendarOutOfBounds, executeAt(e, bounds[0]-1, o).Status)
	for i, start := range bounds[:3] {
		require.Equal(t, result{Allowed: true, Limit: 1, Reset: bounds[i+1] - start}, executeAt(e, start, o))
		require.Equal(t, result{Limit: 1, Wait: 1, Reset: 1}, executeAt(e, bounds[i+1]-1, o))
	}
	results := execute(e, engine.Mode{At: bounds[3]}, group(check(otherKey, slowRule(limiter.Token, 1), 1), o)...)
	require.Equal(t, []result{{Status: limiter.CalendarOutOfBounds}, {Status: limiter.CalendarOutOfBounds}}, results)
	require.Empty(t, allKeys(e, 0))
}

func TestLargestGroupsAcrossALongBatch(t *testing.T) {
	var ops []op
	for _, size := range []int{1, limiter.MaxGroup, limiter.MaxGroup, 30, limiter.MaxGroup, limiter.MaxGroup} {
		var checks []op
		for key := range size {
			checks = append(checks, withID(check(userKey(key), slowRule(algorithms[key%5], 4), 1), strconv.Itoa(len(ops)), limiter.Minute))
		}
		ops = append(ops, group(checks...)...)
	}
	m := newModel(format.Latest)
	var want []result
	for rest := ops; len(rest) > 0; rest = rest[limiter.GroupLen(rest):] {
		want = append(want, m.execute(atEpoch, rest[:limiter.GroupLen(rest)])...)
	}
	require.Equal(t, want, execute(engine.New(), atEpoch, ops...))
}
