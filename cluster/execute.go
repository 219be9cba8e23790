package cluster

import (
	"time"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/format"
)

// Execute has the leader decide a batch's ops, in order, and fills in their results.
func (n *Node) Execute(b *engine.Batch) { n.proposer.executeBatch(b) }

func (p *proposer) executeBatch(b *engine.Batch) {
	b.PrepareResults()
	if version := p.version(); version == format.Latest || minVersion(b.Ops) <= version {
		p.execute(b.Ops, b.Results)
		return
	}
	// This node may be behind, so only the leader can say that the version is too low.
	c := p.propose(nil)
	if c.status == limiter.OK {
		p.executeAt(c.version, b)
	} else {
		limiter.Fail(b.Results, limiter.NoLeader)
	}
}

func minVersion(ops []limiter.Op) (version format.Version) {
	for i := range ops {
		version = max(version, ops[i].MinVersion())
	}
	return version
}

// executeAt refuses the groups that need more than the active version, and runs the others.
func (p *proposer) executeAt(version format.Version, b *engine.Batch) {
	var ops []limiter.Op
	var places []int
	var end int
	for start := 0; start < len(b.Ops); start = end {
		end = start + limiter.GroupLen(b.Ops[start:])
		if minVersion(b.Ops[start:end]) > version {
			limiter.Fail(b.Results[start:end], limiter.UpgradeNeeded)
			continue
		}
		for i := start; i < end; i++ {
			ops, places = append(ops, b.Ops[i]), append(places, i)
		}
	}
	results := make([]limiter.Result, len(ops))
	p.execute(ops, results)
	for i, place := range places {
		b.Results[place] = results[i]
	}
}

func (p *proposer) execute(ops []limiter.Op, results []limiter.Result) {
	const typicalOpBytes = 24
	var encoder limiter.Encoder
	c := p.propose(encoder.Append(make([]byte, 0, typicalOpBytes*(len(ops)+1)), ops))
	if c.status == limiter.OK && limiter.ReadResults(c.results, results) == nil {
		return
	}
	for i := range ops {
		switch {
		case ops[i].Kind == limiter.Peek:
			results[i] = limiter.Result{Status: limiter.NoLeader}
		case c.status == limiter.OK:
			results[i] = limiter.Result{Status: limiter.Uncertain}
		default:
			results[i] = limiter.Result{Status: c.status}
		}
	}
}

// Read returns this node's engine once it has every write that was acknowledged before the call.
// It asks the leader how far the log has been applied, and waits to get there.
func (n *Node) Read() (*engine.Engine, limiter.Status) {
	c := n.proposer.propose(nil)
	late := time.After(time.Until(c.deadline))
	for c.status == limiter.OK && !n.server.diverged.Load() {
		advanced := n.machine.advanced.wait()
		if e := n.machine.engineAt(c.applied); e != nil {
			return e, limiter.OK
		}
		n.requestCommitNotice(c.applied)
		select {
		case <-advanced:
		case <-late:
			return nil, limiter.NoLeader
		}
	}
	return nil, limiter.NoLeader
}
