package cluster

import (
	"time"

	"github.com/limitkv/limitkv/engine/limiter"
)

// delivery is one batch, from its first attempt until each call is answered or out of time.
type delivery struct {
	*proposer
	// calls has nil for those that have been answered.
	calls []*call
	batch Batch
	// attempt receives the answer to the copy that was sent to target. It is nil while none is out.
	attempt chan Answer
	target  leader
}

// run sends the batch to each new leader, and again after a failed attempt. It reports whether
// the batch was decided by a commit.
func (d *delivery) run() (logged bool) {
	timer := time.NewTimer(0)
	defer timer.Stop()
	var notBefore time.Time
	for {
		wake, waiting := d.expire()
		if !waiting {
			return false
		}
		changed, lead := d.leaders.leaderChanged(), d.leaders.leader()
		isNew := lead.id != "" && lead != d.target
		if isNew || lead.id != "" && d.attempt == nil && !time.Now().Before(notBefore) {
			d.send(lead)
		}
		if d.attempt == nil {
			timer.Reset(min(time.Until(wake), retryAfter))
		} else {
			timer.Reset(time.Until(wake))
		}
		select {
		case answer := <-d.attempt:
			if answer.Outcome == Decided && len(answer.Results) == len(d.calls) {
				d.finish(&answer)
				return answer.Logged
			}
			d.batch.Resent = d.batch.Resent || answer.Outcome != Refused
			d.attempt, notBefore = nil, time.Now().Add(retryAfter)
		case <-d.group.Context().Done():
			return false
		case <-changed:
		case <-timer.C:
		}
	}
}

// send starts an attempt, and gives up on any that is still out.
func (d *delivery) send(to leader) {
	d.batch.Resent = d.batch.Resent || d.attempt != nil
	batch, attempt := d.batch, make(chan Answer, 1)
	batch.Calls = make([][]byte, len(d.calls))
	for i, c := range d.calls {
		if c != nil {
			batch.Calls[i] = c.ops
		}
	}
	d.attempt, d.target = attempt, to
	d.group.Go(func() { attempt <- d.submit(to, &batch) })
}

// expire fails the calls whose time is up. It returns the next deadline, if any call is left.
func (d *delivery) expire() (next time.Time, waiting bool) {
	now := time.Now()
	for i, c := range d.calls {
		switch {
		case c == nil:
		case c.deadline.After(now):
			if !waiting || c.deadline.Before(next) {
				next, waiting = c.deadline, true
			}
		default:
			c.status, d.calls[i] = d.failure(), nil
			c.done <- struct{}{}
		}
	}
	return next, waiting
}

func (d *delivery) failure() limiter.Status {
	switch {
	case d.batch.Resent || d.attempt != nil:
		return limiter.Uncertain
	case d.diskStalled():
		return limiter.DiskRefused
	default:
		return limiter.NoLeader
	}
}

func (d *delivery) finish(answer *Answer) {
	for i, c := range d.calls {
		if c != nil {
			c.results, c.applied, c.version = answer.Results[i], answer.Applied, orV1(answer.Version)
			c.done <- struct{}{}
		}
	}
}
