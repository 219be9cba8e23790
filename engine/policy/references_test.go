package policy

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine/calendar"
	"github.com/limitkv/limitkv/engine/limiter"
)

// Format 2 decided Set and Delete by a scan. Its logs replay identically only if the index agrees with one.
func TestReferenceIndex_MatchesScan(t *testing.T) {
	r := rand.New(rand.NewPCG(0, 0))
	generateCount := func() uint64 { return pickRandom[uint64](r, 0, 0, 1, 2, 99, 100, 101, 1000, 1<<33, limiter.MaxCount) }
	generateLimit := func(label string) Limit {
		if r.IntN(4) == 0 {
			return Limit{Label: label, Count: 1, Window: calendar.Window{Period: calendar.Month}}
		}
		window := calendar.Window{Length: pickRandom(r, limiter.Second, limiter.Day, limiter.MaxWindow)}
		return Limit{Label: label, Algorithm: limiter.Token, Count: limiter.MaxCount, Burst: generateCount(), Window: window}
	}
	c := NewCatalog()
	now := start
	outcomeCounts := map[string]int{}
	for step := range 4000 {
		now += limiter.Micros(r.IntN(10)) * limiter.Second
		change := assigning(fmt.Sprint(r.IntN(3)), "p")
		switch r.IntN(6) {
		case 0:
			change = &Change{Verb: Unassign, Key: change.Key}
		case 1:
			change = &Change{Verb: Delete, Policy: change.Policy}
		case 2, 3:
			change = &Change{Verb: Set, Policy: Policy{"p", []Limit{generateLimit("x"), generateLimit(pickRandom(r, "y", "z"))}}}
		default:
			change.For = pickRandom(r, 0, 10*limiter.Second, limiter.Minute)
			change.From = calendar.Date(r.IntN(2))
			change.Overrides = []Override{{"x", generateCount(), generateCount()}, {"y", generateCount(), 0}}[:r.IntN(3)]
		}
		conflicts := false
		if !change.HasKey() {
			c.Scan(0, math.MaxInt, now, func(a *Change) {
				conflicts = conflicts || change.Verb == Delete || change.Policy.accepts(a.Overrides, a.From) != nil
			})
		}
		result, _ := c.Apply(change.Append(nil), now)
		if !change.HasKey() {
			require.Equal(t, conflicts, result.Status == limiter.Rejected, "step %d: %+v", step, change)
			outcomeCounts[fmt.Sprint(change.Verb, conflicts)]++
		}
		if step%100 == 0 {
			c.Sweep(now)
		}
	}
	require.Len(t, outcomeCounts, 4)
}

func TestReferenceIndex_DecidesWithoutReadingAssignments(t *testing.T) {
	c := NewCatalog()
	apply(t, c, definition("used", "x", "y"))
	apply(t, c, definition("unused", "x"))
	apply(t, c, &Change{Verb: Assign, Key: []byte("k"), Policy: Policy{Name: "used"}, Overrides: []Override{{Label: "x", Count: 1}}})
	c.assignments = nil // Any read of an assignment panics.
	for _, test := range []struct {
		change   *Change
		expected limiter.Status
	}{
		{&Change{Verb: Delete, Policy: Policy{Name: "unused"}}, limiter.OK},
		{&Change{Verb: Delete, Policy: Policy{Name: "used"}}, limiter.Rejected},
		{definition("used", "x", "z"), limiter.OK},
		{definition("used", "z"), limiter.Rejected},
	} {
		result, _ := c.Apply(test.change.Append(nil), start)
		require.Equal(t, test.expected, result.Status, "%+v", test.change)
	}
}

func TestReferenceIndex_SweepRemovesExpiredReferences(t *testing.T) {
	c := NewCatalog()
	for i := range 3000 {
		apply(t, c, assigning(fmt.Sprint(i), Allow))
	}
	permanentBytes := c.references.sizeBytes.Load()
	apply(t, c, definition("p", "x"))
	for i := range 6000 {
		change := assigning(fmt.Sprint(i), "p")
		change.For = limiter.Hour + limiter.Micros(i)
		change.Overrides = []Override{{Label: "x", Count: uint64(i)}}
		apply(t, c, change)
	}
	peakBytes := c.SizeBytes()
	c.Sweep(start + 2*limiter.Hour)
	require.Len(t, c.references.byPolicy, 1)
	require.Equal(t, permanentBytes, c.references.sizeBytes.Load())
	require.Less(t, c.SizeBytes(), peakBytes/2)
}

func TestReferenceSet_StaysSortedAcrossChunks(t *testing.T) {
	r := rand.New(rand.NewPCG(0, 0))
	var set referenceSet
	var expected []reference
	sizeBytes := 0
	for range 10 * maxChunkLength {
		added := reference{r.Uint64N(20), r.Uint64N(20), limiter.Micros(r.IntN(20))}
		expected = append(expected, added)
		sizeBytes += set.update(added, 1)
	}
	for len(expected) > 0 {
		first := slices.MinFunc(expected, func(a, b reference) int { return compareReferences(&a, &b) })
		require.Equal(t, first, *set.findFirstUnexpired(-1))
		index := pickRandom(r, slices.Index(expected, first), r.IntN(len(expected)))
		sizeBytes += set.update(expected[index], -1)
		expected = slices.Delete(expected, index, index+1)
	}
	require.Empty(t, set.chunks)
	require.Zero(t, sizeBytes)
}

func BenchmarkCatalog_SetAndDeleteAmongMillionAssignments(b *testing.B) {
	c := NewCatalog()
	for i := range 1_000_000 {
		apply(b, c, assigning(fmt.Sprint("api:", i), Allow))
	}
	for b.Loop() {
		apply(b, c, definition("p", "x"))
		apply(b, c, &Change{Verb: Delete, Policy: Policy{Name: "p"}})
	}
}
