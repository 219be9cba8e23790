package service

import (
	"time"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
)

// Execute decides a batch's accepted calls, and gives each op its result. When it returns, what
// the results acknowledge is as safe as the node's mode promises.
func (s *Service) Execute(b *Batch) {
	if observe := s.config.ObserveLatency; observe != nil {
		defer func(start time.Time) { observe(time.Since(start).Seconds()) }(time.Now())
	}
	s.config.Memory.Throttle()
	e, status := s.engineWithPolicies(b.Revision)
	if status != limiter.OK {
		s.Fail(b, status)
		return
	}
	catalog := e.Policies()
	inPlace := !b.UsesPolicies() || s.findPlain(b, catalog)
	switch {
	case !inPlace || s.anyBanned(b.Ops, catalog):
		s.expand(b, catalog)
		s.run(&b.expansion.Batch, e)
		s.fold(b)
	case b.UsesPolicies():
		s.setPlainRules(b)
		s.run(&b.Batch, e)
		b.countPlain()
	default:
		s.run(&b.Batch, e)
	}
	s.watchKeys(b)
	if b.audited {
		s.finishChanges(b)
		s.audit.record(b)
	}
}

// engineWithPolicies returns this node's engine, once its policies and bans have at least the
// given revision and are within a second of the leader's. Only a node that is behind waits.
func (s *Service) engineWithPolicies(revision uint64) (*engine.Engine, limiter.Status) {
	node := s.config.Node
	if node.PoliciesCurrent() {
		if e := node.Local(); e.Policies().Revision() >= revision {
			return e, limiter.OK
		}
	}
	return s.read(revision)
}

// read returns an engine with every write that its shard has acknowledged, and policies of at least a revision.
func (s *Service) read(revision uint64) (*engine.Engine, limiter.Status) {
	e, status := s.config.Node.Read()
	if status != limiter.OK {
		return nil, status
	}
	if !s.Shards().AwaitPolicies(revision) {
		return nil, limiter.NoLeader
	}
	return e, limiter.OK
}

// run has the node execute ops that all have their rules.
func (s *Service) run(b *engine.Batch, local *engine.Engine) {
	if len(b.Ops) == 0 {
		return
	}
	s.markRestrictedOps(b.Ops, local)
	s.config.Node.Execute(b)
	s.stats.count(b)
}

// Fail gives all of a batch's ops the same status without trying them, and counts them as failed.
func (s *Service) Fail(b *Batch, status limiter.Status) {
	b.PrepareResults()
	limiter.Fail(b.Results, status)
	s.stats.count(&b.Batch)
}
