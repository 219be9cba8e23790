package cluster

import (
	"math/rand/v2"
	"time"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/background"
	"github.com/limitkv/limitkv/internal/format"
)

const (
	// maxBatchBytes closes a batch early; the remaining calls go in the next. Larger entries
	// would hold up replication for everyone queued behind them.
	maxBatchBytes = 256 << 10
	// queuedCalls is how many calls are queued without blocking. A connection has one at a
	// time and stops reading meanwhile, so overload slows clients down.
	queuedCalls = 4096
	// retryAfter is the pause before a leader that refused a batch is tried again.
	retryAfter = 10 * time.Millisecond
)

// leaderSource says where batches go.
type leaderSource interface {
	// leader returns the best-known leader. Its id is empty if there is none.
	leader() leader
	// leaderChanged returns a channel that is closed when leader may return something else.
	leaderChanged() <-chan struct{}
}

// proposer collects this node's calls into numbered batches, and sends each to the leader until it
// is decided or its calls are out of time.
type proposer struct {
	group   *background.Group
	leaders leaderSource
	// submit makes one attempt. It returns when the leader answers or is found to be unreachable.
	submit func(leader, *Batch) Answer
	// diskStalled reports whether this node's disk explains why there is no leader.
	diskStalled func() bool
	// version is the active format version as far as this node knows, and supports its own highest.
	version  func() format.Version
	supports format.Version
	timeout  time.Duration
	queue    chan *call
	// commitNotice is unused in a Remote, which has no log.
	commitNotice commitNoticeState
}

// call is one connection's ops on their way to the leader.
type call struct {
	ops      []byte
	deadline time.Time
	// done receives once, after the fields below are set.
	done    chan struct{}
	status  limiter.Status
	results []byte
	// applied and version are those of the leader's answer.
	applied uint64
	version format.Version
}

// propose returns when the encoded ops have been decided, the timeout has passed or the proposer has stopped.
func (p *proposer) propose(ops []byte) *call {
	c := &call{ops: ops, deadline: time.Now().Add(p.timeout), done: make(chan struct{}, 1)}
	stopped := p.group.Context().Done()
	select {
	case p.queue <- c:
	case <-stopped:
	}
	select {
	case <-c.done:
		return c
	case <-stopped:
		return &call{status: limiter.Uncertain}
	}
}

// run sends everything that is queued as one batch, waits for its answer, and repeats. A second
// batch in flight would make both smaller, and a commit costs far more than a call.
func (p *proposer) run() {
	id := rand.Uint64()
	var delay batchDelay
	began := time.Now()
	for number := uint64(1); ; number++ {
		calls := p.gather(delay.expected, delay.limit)
		if calls == nil {
			return
		}
		gathered := time.Since(began)
		began = time.Now()
		d := delivery{proposer: p, calls: calls, batch: Batch{Lane: id, Number: number, Supports: p.supports}}
		logged := d.run()
		if logged {
			delay.answered(sentBatch{calls: len(calls), queued: len(p.queue), gathered: gathered, took: time.Since(began)})
		} else {
			delay = batchDelay{}
		}
	}
}

// gather waits for a call and takes all that are queued, or returns nil if the node stops.
// From the first call on, it waits up to limit for the expected number.
func (p *proposer) gather(expected int, limit time.Duration) (calls []*call) {
	var late <-chan time.Time
	for size := 0; size < maxBatchBytes && (len(calls) < max(expected, 1) || len(p.queue) > 0); {
		if len(calls) == 1 && expected > 1 && late == nil {
			late = time.After(limit)
		}
		select {
		case c := <-p.queue:
			calls, size = append(calls, c), size+len(c.ops)
		case <-late:
			expected = 0
		case <-p.group.Context().Done():
			return nil
		}
	}
	return calls
}
