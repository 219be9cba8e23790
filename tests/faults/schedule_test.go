//go:build long

package faults

import (
	"math/rand/v2"
	"regexp"
	"slices"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/workload"
)

const (
	// shortestFault outlasts an election and the request timeout, and a server has read its
	// wall clock by then. A fault lasts up to half as long again.
	shortestFault = 1100 * time.Millisecond
	// leadIn lets the clients use up the new short windows, so there is something to forget.
	leadIn = 250 * time.Millisecond
)

// round is the faults that strike between two healings.
type round []kind

// schedule returns the rounds for those kinds that -only picks.
func schedule(random *rand.Rand, kinds []kind, count int) [][]kind {
	wanted := regexp.MustCompile(*onlyFaults)
	kinds = slices.DeleteFunc(slices.Clone(kinds), func(k kind) bool { return !wanted.MatchString(k.name) })
	return workload.Schedule(random, kinds, func(k kind) workload.Traits { return k.traits }, count)
}

// play strikes, heals, and requires that every member serves again.
func (faults round) play(r *rig, l *workload.Load) {
	l.RotateWindows()
	time.Sleep(leadIn)
	c, began := r.cast(), time.Now()
	for i, k := range faults {
		if i > 0 {
			time.Sleep(time.Duration(r.random.Int64N(int64(shortestFault / 2))))
			began = time.Now()
		}
		r.t.Logf("%v: %s (%s led)", began.Format("15:04:05.000"), k.name, c.leader.ID)
		k.strike(r, c)
		l.Tally.Add(workload.FaultsHeading, k.name)
	}
	if len(faults) == 1 {
		faults[0].observe(r, l, c)
		l.Tally.Add(workload.RoundsHeading, "one fault")
	} else {
		l.Tally.Add(workload.RoundsHeading, "mixed faults")
	}
	time.Sleep(shortestFault + time.Duration(r.random.Int64N(int64(shortestFault/2))) - time.Since(began))

	r.heal()
	healed := time.Now()
	for _, n := range r.members {
		r.await(n.ID+" serves again", func() bool { return l.ChargedSince(healed, n.ID) })
	}
	require.NoError(r.t, l.Tally.Surprises())
}

// observe waits for what must happen while a lone fault lasts.
func (k kind) observe(r *rig, l *workload.Load, c cast) {
	if k.felt != nil {
		k.felt(r, c)
	}
	if k.refusal != "" {
		refusals := func() int { return l.Tally.Under(string(workload.Refused))[k.refusal] }
		before := refusals()
		r.await("a client gets "+k.refusal, func() bool { return refusals() > before })
	}
	if struck := time.Now(); k.traits&workload.Outage == 0 {
		r.await("a node serves in spite of the fault", func() bool { return l.ChargedSince(struck, ids(r.members)...) })
	}
}
