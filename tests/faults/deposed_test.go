//go:build long

package faults

import (
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/workload"
)

// A leader that wakes from a pause believes for an instant that it still leads. Under load its
// lanes are busy during that instant, so here it is idle, and a peek is waiting when it wakes.
func TestWakingLeaderAnswersNothingFromItsOldState(t *testing.T) {
	t.Parallel()
	const rounds = 6
	r := newClusterRig(t, *firstSeed)
	for round := range rounds {
		r.heal()
		c, limiter := r.cast(), words("key%d log 1 1d", round)
		sleeper, other := caller{server: c.leader.Server}, caller{server: c.follower.Server}
		sleeper.insist(t, append(command{"RL.PEEK"}, limiter...)...)

		c.leader.signal(syscall.SIGSTOP)
		r.cutBothWays(c.leader, r.nodes...)
		other.insist(t, append(command{"RL.CHECK"}, limiter...)...)
		peeked := make(chan reply)
		go func() { peeked <- sleeper.call(append(command{"RL.PEEK"}, limiter...)) }()
		time.Sleep(20 * time.Millisecond) // Time for the peek to reach its socket.
		c.leader.signal(syscall.SIGCONT)

		// Being cut off, it can learn of the charge from nobody.
		reply := <-peeked
		require.Contains(t, []workload.Outcome{workload.Refused, workload.Unknown}, reply.Outcome, "the old leader said %v %v", reply.Numbers, reply.err)
		sleeper.hangUp()
		other.hangUp()
	}
}
