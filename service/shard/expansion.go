package shard

import "time"

// With one shard, a Router sends a pipeline as one batch. If a multi-check in it met a frozen slot, later requests
// of the batch would overtake it. So before the second shard is listed, main marks the slot map as Expanding, which
// makes routers split pipelines, and waits until each reachable member has applied that and completed its unsplit batches.

// minReorderableOps is the size of the smallest batch that can be reordered: a multi-check and one later op.
const minReorderableOps = 3

// isSingleShard reports whether no slot can migrate under l, which may be nil.
func (l *layout) isSingleShard() bool { return l == nil || len(l.places) == 1 && !l.Map.Expanding }

// drainUnsplitBatches handles askDrain, and reports whether this node has no unsplit batch in flight and will start none.
func (r *Router) drainUnsplitBatches() bool {
	if r.read() != nil {
		return false
	}
	for start := time.Now(); r.unsplitBatchCount.Load() > 0; {
		if time.Since(start) >= r.config.RequestTimeout || !r.group.Sleep(frozenPause) {
			return false
		}
	}
	return true
}

// drainMembers waits up to the request timeout, which also ends any earlier batch, for the members of main to drain.
func (c *coordinator) drainMembers() {
	r := c.router
	for start := time.Now(); time.Since(start) < r.config.RequestTimeout; {
		pendingCount := 0
		for _, member := range r.Status().Members {
			if member.Reachable {
				pendingCount++
			}
		}
		if r.drainUnsplitBatches() {
			pendingCount--
		}
		for _, data := range r.Member.Ask(encode(&question{Kind: askDrain})) {
			// A format 2 release responds with an error.
			if response, err := decode[answer](data); err != nil || response.Ready || response.Err != "" {
				pendingCount--
			}
		}
		if pendingCount <= 0 || !r.group.Sleep(idlePause) {
			return
		}
	}
}

// cancelExpansion clears Expanding after RL.SHARD ADD has failed.
func (c *coordinator) cancelExpansion() {
	_ = c.change(func(m *slotMap) (bool, error) { // If it stays set, pipelines with multi-checks are only slower.
		wasExpanding := m.Expanding
		m.Expanding = false
		return wasExpanding, nil
	})
}
