package service

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/clock/clocktest"
)

func TestTopFindsHeavyHittersInAFlood(t *testing.T) {
	const events = 500_000
	s := newSketch(exactUsages)
	for i := range events {
		key := []byte("heavy")
		if i%25 != 0 {
			key = fmt.Append(nil, "noise:", i)
		}
		s.record(key, clocktest.NewYear)
	}
	found := s.counts(clocktest.NewYear)
	require.LessOrEqual(t, len(found), sketchSets*sketchWays)
	heaviest := largest(found, 1)[0]
	require.Equal(t, "heavy", heaviest.Key)
	require.InEpsilon(t, events/25, heaviest.Count, 0.25)
}

func FuzzPeerAnswer(f *testing.F) {
	f.Add([]byte("\x01k\x05\x01k\x07"))
	f.Fuzz(func(t *testing.T, answer []byte) {
		counts := map[string]int64{}
		addCounts(counts, answer)
		for key, count := range counts {
			require.LessOrEqual(t, len(key), limiter.MaxKeyBytes)
			require.GreaterOrEqual(t, count, int64(0))
		}
	})
}
