package shard

import (
	"errors"
	"slices"
	"sync"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/node"
	"github.com/limitkv/limitkv/internal/slots"
	"github.com/limitkv/limitkv/service"
)

// These are the commands that are not ops on keys: they look at a key's owner, or go to every shard.

// read waits until this node has all that its shard has acknowledged, the map included.
func (r *Router) read() error {
	if _, status := r.Member.Read(); status != limiter.OK {
		return node.ErrNoLeader
	}
	return nil
}

// onEach runs work for every shard at once, and returns the outcomes in the map's order.
func onEach[T any](l *layout, work func(*place) T) []T {
	outcomes := make([]T, len(l.places))
	var running sync.WaitGroup
	for i, p := range l.places {
		running.Go(func() { outcomes[i] = work(p) })
	}
	running.Wait()
	return outcomes
}

// Ask implements service.Node, for the members of all shards.
func (r *Router) Ask(data []byte) (answers [][]byte) {
	q := encode(&question{Kind: askService, Data: data})
	var replies [][]byte
	if l := r.current(); l == nil {
		replies = r.Member.Ask(q)
	} else {
		replies = slices.Concat(onEach(l, func(p *place) [][]byte { return p.Ask(q) })...)
	}
	for _, reply := range replies {
		if a, err := decode[answer](reply); err == nil {
			answers = append(answers, a.Data)
		}
	}
	return answers
}

// Usages implements service.Shards.
func (r *Router) Usages(key []byte, leases int) ([]service.Usage, error) {
	if !allowsKeyRequests(r.fencing.awaitFence()) {
		return nil, service.StatusError(limiter.NoLeader)
	}
	for a := (attempt{router: r, layout: r.current()}); ; {
		owner := &place{shardEntry: &shardEntry{}, Group: r.Member, own: true}
		if a.layout != nil {
			owner = a.Place(&limiter.Op{Key: key})
		}
		found, err := r.usagesAt(owner, key, leases)
		if err != nil {
			return nil, service.StatusError(limiter.NoLeader)
		}
		if !found.Moved {
			return found.Usages, nil
		}
		var ok bool
		if a, ok = a.next(owner, owner.Name); !ok {
			return nil, service.StatusError(limiter.NoLeader)
		}
	}
}

func (r *Router) usagesAt(owner *place, key []byte, leases int) (a *answer, err error) {
	switch {
	case owner == nil:
		return nil, node.ErrNoLeader
	case !owner.own:
		return callIfUp(owner, &question{Kind: askUsages, Data: key, Count: leases})
	}
	a = new(answer)
	a.Usages, a.Moved, err = r.ownUsages(key, leases)
	return a, err
}

func (r *Router) ownUsages(key []byte, leases int) (_ []service.Usage, moved bool, _ error) {
	e, status := r.Read()
	if status != limiter.OK {
		return nil, false, node.ErrNoLeader
	}
	owned := e.Ownership()
	usages := service.UsagesIn(e, key, r.config.Clock.Now(), leases)
	for _, then := range [...]*engine.Ownership{owned, e.Ownership()} {
		moved = moved || then != nil && !then.Owns(slots.Of(key))
	}
	return usages, moved, nil
}

// CountKeys implements service.Shards.
func (r *Router) CountKeys() map[string]int {
	l := r.current()
	if l == nil {
		return map[string]int{node.KeeperName: r.countKeys(r.Local())}
	}
	counts := map[string]int{}
	for i, a := range onEach(l, func(p *place) *answer {
		a, _ := callIfUp(p, &question{Kind: askDescription, Count: 1}) // A shard that is down has no count.
		return a
	}) {
		if a != nil {
			counts[l.places[i].Name] = a.Description.Keys
		}
	}
	return counts
}

func (r *Router) countKeys(e *engine.Engine) int { return service.CountKeys(e, r.config.Clock.Now()) }

// atRest runs work, on all shards, while no slot moves. If one moves after all, because the keeper
// has a new leader, it runs work again. work calls hold at least once a second. A migration in
// progress is cancelled, unless request has DeferCutover: its destination may then hold staged records.
func (r *Router) atRest(l *layout, request migrationRequest, work func(l *layout, hold func()) error) error {
	const attempts = 3
	keeper := l.keeper()
	hold := func() (*answer, error) { return call(keeper, &question{Kind: askHold, Migration: request}) }
	for range attempts {
		before, err := hold()
		if err != nil {
			return err
		}
		r.refresh(keeper, "at rest", r.config.RequestTimeout)
		if l = r.current(); l.Map.countEndedMoves() != before.Moves {
			continue
		}
		if l.Map.shard(l.Self) == nil {
			return errors.New("this shard is not in the slot map")
		}
		if err := work(l, func() { _, _ = hold() }); err != nil { // The last hold tells whether these worked.
			return err
		}
		if after, err := hold(); err != nil || after.Moves == before.Moves {
			return err
		}
	}
	return node.ErrNoLeader
}

// flush empties every shard, each atomically.
func (r *Router) flush() limiter.Result {
	flushOne := func(group Group) limiter.Result {
		b := engine.Batch{Ops: []limiter.Op{{Kind: limiter.Flush}}}
		group.Execute(&b)
		return b.Results[0]
	}
	// A replica that is behind may not know that it has other shards.
	if !r.Member.PoliciesCurrent() && r.read() != nil {
		return limiter.Result{Status: limiter.NoLeader}
	}
	l := r.current()
	if l == nil {
		return flushOne(r.Member)
	}
	failure := limiter.NoLeader
	err := r.atRest(l, migrationRequest{}, func(l *layout, _ func()) error {
		failure = limiter.Uncertain
		results := onEach(l, func(p *place) limiter.Result { return flushOne(p) })
		if slices.ContainsFunc(results, func(r limiter.Result) bool { return r.Status != limiter.OK }) {
			return errors.New("a shard was not flushed")
		}
		return nil
	})
	if err != nil {
		return limiter.Result{Status: failure}
	}
	return limiter.Result{Allowed: true}
}
