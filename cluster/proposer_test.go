package cluster

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/background"
)

// termSource is a leaderSource whose leader changes with its term. Term 0 has none.
type termSource struct {
	term    atomic.Uint64
	changed broadcast
}

func (s *termSource) leaderChanged() <-chan struct{} { return s.changed.wait() }

func (s *termSource) leader() leader {
	if term := s.term.Load(); term != 0 {
		return leader{id: "someone", term: term}
	}
	return leader{}
}

func startProposer(t *testing.T, term uint64, submit func(leader, *Batch) Answer) (*proposer, *termSource) {
	leaders := &termSource{}
	leaders.term.Store(term)
	p := &proposer{
		group: background.NewGroup(), leaders: leaders, submit: submit, diskStalled: func() bool { return false },
		timeout: time.Second, queue: make(chan *call, queuedCalls),
	}
	p.group.Go(p.run)
	t.Cleanup(p.group.Stop)
	return p, leaders
}

func TestACallIsUncertainOnlyIfACopyMayHaveBeenApplied(t *testing.T) {
	for first, want := range map[Outcome]limiter.Status{Refused: limiter.NoLeader, Unknown: limiter.Uncertain} {
		synctest.Test(t, func(t *testing.T) {
			var attempts atomic.Int32
			p, _ := startProposer(t, 1, func(leader, *Batch) Answer {
				if attempts.Add(1) == 1 {
					return Answer{Outcome: first}
				}
				return Answer{Outcome: Refused}
			})
			p.timeout += retryAfter / 2 // The deadline falls between two attempts.
			require.Equal(t, want, p.propose([]byte("op")).status)
			require.Greater(t, attempts.Load(), int32(1))
		})
	}
}

func TestABatchGoesToANewLeaderWithoutWaitingForTheOld(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		copies := make(chan Batch, 2)
		p, leaders := startProposer(t, 1, func(to leader, batch *Batch) Answer {
			copies <- *batch
			if to.term == 1 {
				<-t.Context().Done()
				return Answer{Outcome: Unknown}
			}
			return Answer{Outcome: Decided, Results: [][]byte{[]byte("result")}}
		})
		time.AfterFunc(time.Millisecond, func() {
			leaders.term.Store(2)
			leaders.changed.fire()
		})
		require.Equal(t, "result", string(p.propose([]byte("op")).results))
		first, second := <-copies, <-copies
		require.False(t, first.Resent)
		first.Resent = true
		require.Equal(t, first, second)
	})
}
