package cluster

import (
	"sync"
	"sync/atomic"
	"time"
)

// progress tracks whether a follower keeps up with a number that rises on the leader. Under load
// it is always a little behind, so the test is whether it has what the leader had a moment ago.
type progress struct {
	mu sync.Mutex
	// goal is what the leader had at goalAt.
	goal   uint64
	goalAt time.Time
	// reachedAt is the goalAt of the last goal that was reached.
	reachedAt atomic.Pointer[time.Time]
}

func (p *progress) note(own, leaders uint64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if own >= p.goal {
		p.reachedAt.Store(new(p.goalAt))
		p.goal, p.goalAt = leaders, time.Now()
	}
	if own >= leaders {
		p.reachedAt.Store(new(time.Now()))
	}
}

func (p *progress) caughtUp() bool {
	reachedAt := p.reachedAt.Load()
	return reachedAt != nil && time.Since(*reachedAt) < staleAfter
}
