package region

import (
	"bytes"
	"time"

	"github.com/limitkv/limitkv/engine/limiter"
)

const (
	// driftDivisor shortens a block's life by twice what this clock and home's may differ in speed.
	driftDivisor = 500
	// pickUpTime lets the calls that waited for a block take their part, even if it has expired since
	// they arrived.
	pickUpTime = 10 * limiter.Millisecond
)

// fetchIfDue starts the fetch that a share needs, if any, after a check of it. It is called with
// the lock held.
func (n *Node) fetchIfDue(s *share, op *limiter.Op, now limiter.Micros) {
	roundTrip := n.link.roundTrip()
	if s.fetched != nil || n.blocks >= n.maxBlocks || !s.suitsBlocks(&op.Rule, roundTrip) {
		return
	}
	var size uint64
	cost := needs(op)
	if d := &s.denial; d.covers(cost, now) {
		// Only ask whether the denial still stands, in time for a flood to see no gap.
		if !d.outlastsMaxAge() || now+leadTime(roundTrip) < d.until {
			return
		}
		cost = d.cost
	} else {
		size = min(s.wanted+s.ahead(cost, now, roundTrip), limiter.MaxCount)
		if size == 0 {
			return
		}
	}
	s.fetched, s.wanted = make(chan struct{}), 0
	n.blocks++
	peek := limiter.Op{Kind: limiter.Peek, Key: bytes.Clone(op.Key), Rule: op.Rule, Cost: cost}
	n.fetches.Go(func() {
		n.fetch(s, peek, size)
		n.mu.Lock()
		defer n.mu.Unlock()
		n.blocks--
	})
}

// fetch is the life of one block of up to size, which may be 0. The peek follows the charge, and
// says whether the calls that the block does not cover are to be denied.
func (n *Node) fetch(s *share, peek limiter.Op, size uint64) {
	ops := []limiter.Op{peek}
	if size > 0 {
		charge := limiter.Op{Kind: limiter.Check, Charging: limiter.Partial, Standalone: peek.Rule.Variant&limiter.Shadow != 0, Key: peek.Key, Rule: peek.Rule, Cost: size}
		ops = []limiter.Op{charge, peek}
		n.link.giveID(ops)
	}
	asked := n.clock.Elapsed()
	results := n.sendAlone(ops)
	received := n.clock.Elapsed()
	b := newBlock(&peek.Rule, &results[0], asked)

	n.mu.Lock()
	s.blocks = append(s.blocks, b)
	s.hear(answer{results[len(ops)-1], asked, received}, peek.Cost)
	close(s.fetched)
	s.fetched = nil
	n.mu.Unlock()

	if results[0].Granted > 0 {
		n.fetches.Sleep(time.Duration(max(b.expires-received, pickUpTime)) * time.Microsecond)
	}
	n.mu.Lock()
	s.drop(b)
	n.mu.Unlock()
	if b.left > 0 {
		// A limit of 0 leaves the limiter's figures as they are, in case they have changed since.
		settle := limiter.Op{Kind: limiter.Settle, Key: peek.Key, Rule: peek.Rule, ID: ops[0].ID, Cost: results[0].Granted - b.left}
		settle.Rule.Limit, settle.Rule.Capacity = 0, 0
		n.sendAlone([]limiter.Op{settle}) // If this fails, the rest of the block is wasted.
	}
}

func (n *Node) sendAlone(ops []limiter.Op) []limiter.Result {
	ctx, cancel := n.link.patience()
	defer cancel()
	return n.link.send(ctx, ops)
}

// newBlock counts a block's life from before home was asked, so it ends no later than it would by
// home's clock. A window's Reset is the time for which the charge counts.
func newBlock(r *limiter.Rule, grant *limiter.Result, asked limiter.Micros) *block {
	life := maxAge
	if r.Algorithm != limiter.Token {
		life = min(life, grant.Reset)
	}
	return &block{left: grant.Granted, expires: asked + life - life/driftDivisor, endsWindow: r.Algorithm == limiter.Fixed && life < maxAge}
}
