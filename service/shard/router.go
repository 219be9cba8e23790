package shard

import (
	"slices"
	"time"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/node"
	"github.com/limitkv/limitkv/internal/slots"
	"github.com/limitkv/limitkv/service/split"
)

// frozenPause is how often a call looks whether its slot has arrived. A move takes some tens of
// milliseconds, and a call that has waited for longer than that looks less often.
const frozenPause = 2 * time.Millisecond

// Execute implements service.Node.
func (r *Router) Execute(b *engine.Batch) {
	if !allowsKeyRequests(r.fencing.awaitFence()) {
		b.PrepareResults()
		limiter.Fail(b.Results, limiter.NoLeader)
		return
	}
	if len(b.Ops) == 1 && b.Ops[0].Kind == limiter.Flush {
		b.PrepareResults()
		b.Results[0] = r.flush()
		return
	}
	if len(b.Ops) >= minReorderableOps && r.current().isSingleShard() {
		// The increment precedes the load of the layout below, so a drain cannot miss this batch.
		r.unsplitBatchCount.Add(1)
		defer r.unsplitBatchCount.Add(-1)
	}
	a := attempt{router: r, layout: r.current()}
	if a.layout != nil {
		split.Execute(a, b)
		return
	}
	r.Member.Execute(b)
	// This replica may not know yet that its cluster has become a shard.
	a.resendMoved(r.Member, "", b)
}

// attempt is one try at routing some ops. It implements split.Router.
type attempt struct {
	router *Router
	layout *layout
	// frozenAt is when the ops were first answered with Moved, or zero.
	frozenAt time.Time
	// firstMove is the number of the move that was under way just after that.
	firstMove uint64
	// retryCount is the number of times that the ops were answered with Moved.
	retryCount int
}

// sourceRetryInterval is how often a retry goes to the source of a migration instead of its
// destination. The source serves frozen slots again if the migration is restarted or cancelled.
const sourceRetryInterval = 4

// Place implements split.Router. It returns nil for a slot that nobody owns.
func (a attempt) Place(op *limiter.Op) *place {
	if op.Kind == limiter.Configure {
		if a.router.fencing.GetFence().State == node.FenceRemoved {
			return nil
		}
		return a.layout.keeper()
	}
	return a.layout.owner(slots.Of(op.Key), a.retryCount%sourceRetryInterval != 0)
}

// MayPart implements split.Router. This node can hear late of a move, so any two slots may part.
func (a attempt) MayPart(call []limiter.Op) bool {
	if a.layout.isSingleShard() {
		return false
	}
	first := slots.Of(call[0].Key)
	return slices.ContainsFunc(call[1:], func(op limiter.Op) bool { return slots.Of(op.Key) != first })
}

// Run implements split.Router.
func (a attempt) Run(to *place, b *engine.Batch) {
	// Waiting again for a shard that is down would hold up the rest of every pipeline that names it.
	if to == nil || to.down() {
		b.PrepareResults()
		limiter.Fail(b.Results, limiter.NoLeader)
		return
	}
	if !to.own {
		markAt(to, b.Ops)
	}
	to.Execute(b)
	if status := b.Results[0].Status; status == limiter.NoLeader || status == limiter.Uncertain {
		to.timedOut.Store(true)
	}
	a.resendMoved(to, to.Name, b)
}

// markAt replaces the marks of memory pressure that this node gave some ops, from its own records,
// with those of the shard that has their keys. That takes a call only while memory is short there.
func markAt(to *place, ops []limiter.Op) {
	for i := range ops {
		ops[i].Pressure = limiter.Roomy
	}
	if to.Pressure() != limiter.NoNewKeys {
		return
	}
	answer, err := call(to, &question{Kind: askMarks, Data: new(limiter.Encoder).Append(nil, ops)})
	if err == nil && len(answer.Marks) == len(ops) {
		for i := range ops {
			ops[i].Pressure = answer.Marks[i]
		}
	}
}

func moved(result limiter.Result) bool { return result.Status == limiter.Moved }

// resendMoved routes again the calls that a shard has answered with Moved, and so has not charged.
func (a attempt) resendMoved(from Group, name string, b *engine.Batch) {
	if !slices.ContainsFunc(b.Results, moved) {
		return
	}
	var again engine.Batch
	var origins []int
	var end int
	for start := 0; start < len(b.Ops); start = end {
		end = start + split.CallLen(b.Ops[start:])
		for i := start; i < end && moved(b.Results[start]); i++ {
			again.Ops, origins = append(again.Ops, b.Ops[i]), append(origins, i)
		}
	}
	if len(origins) == 0 {
		return // Only a shadow limit was missed.
	}
	if next, ok := a.next(from, name); ok {
		split.Execute(next, &again)
	} else {
		again.PrepareResults()
		limiter.Fail(again.Results, limiter.NoLeader)
	}
	for i, origin := range origins {
		b.Results[origin] = again.Results[i]
	}
}

// next prepares another try after a shard has said Moved. It reports false if the time is up.
func (a attempt) next(from Group, name string) (_ attempt, ok bool) {
	r := a.router
	a.retryCount++
	first := a.frozenAt.IsZero()
	if first {
		a.frozenAt = time.Now()
	} else if !a.pause() {
		return a, false
	}
	if r.current() == a.layout {
		r.refresh(from, name, r.config.RequestTimeout-time.Since(a.frozenAt))
	}
	a.layout = r.current()
	if first && a.layout != nil {
		a.firstMove = a.layout.Map.Moves
	}
	return a, a.layout != nil
}

// pause waits before a further try, and reports whether to make one. Once a move has outlasted one
// call's timeout, other calls do not wait for it.
func (a attempt) pause() bool {
	r, m, waited := a.router, &a.layout.Map, time.Since(a.frozenAt)
	if waited < r.config.RequestTimeout {
		stuck := m.Move != nil && m.Moves == r.stuckMove.Load()
		return !stuck && r.group.Sleep(max(frozenPause, waited/8))
	}
	if m.Moves == a.firstMove {
		r.stuckMove.Store(m.Moves)
	}
	return false
}
