package sim

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
	"github.com/limitkv/limitkv/service"
	"github.com/limitkv/limitkv/tests/workload"
)

// Two promises are weaker than linearizability, and so have clients and checkers of their own:
// callers see their own changes of policies, and a multi-check across shards never grants quota.

const (
	// pairLimit is small, so that calls often race for a pair's last unit.
	pairLimit = 4
	pairCalls = 10
	// racers call on one pair at the same moment.
	racers = 3
)

var (
	errChangeUnseen = errors.New("a caller does not see its own change")
	errPairWrong    = errors.New("the calls on a pair of keys do not explain its usage")
)

type sideClients struct {
	running         sync.WaitGroup
	stopped, paused atomic.Bool
	// pairs belongs to the one goroutine that races on them, until that has stopped.
	pairs []*pair
}

func (s *sideClients) stop() {
	s.stopped.Store(true)
	s.running.Wait()
}

func (s *sideClients) every(pause time.Duration, step func()) {
	s.running.Go(func() {
		for ; !s.stopped.Load(); time.Sleep(pause) {
			if !s.paused.Load() {
				step()
			}
		}
	})
}

func (w *world) startSideClients() {
	o, random := &operator{world: w, random: fork(w.random)}, fork(w.random)
	w.side.every(2*meanPause, o.step)
	if len(w.shards) > 0 {
		w.side.every(meanPause, func() { w.race(random) })
	}
}

// change makes a change through a machine. It returns the revision that has it.
func (m *machine) change(change *policy.Change) (revision uint64, err error) {
	err = errors.New(workload.NodeDown)
	m.use(func(p *process) {
		b := p.service.Batch()
		defer p.service.Release(b)
		if err = errors.Join(p.service.AddChange(b, change), b.Accept()); err != nil {
			m.world.fail(err)
			return
		}
		p.service.Execute(b)
		revision, err = b.Revision, b.Err(0, 1)
		if p.dead.Load() {
			err = errors.New(workload.BrokenConnection)
		}
	})
	return revision, err
}

func (w *world) setPolicies() {
	var revision uint64
	for _, p := range workload.Policies() {
		w.fail(w.insist(func() (err error) {
			revision, err = w.members[0].change(&policy.Change{Verb: policy.Set, Policy: p})
			return err
		}))
	}
	w.awaitRevision(revision, w.members)
}

func (w *world) awaitRevision(revision uint64, machines []*machine) {
	for _, m := range machines {
		w.await(m.id+" has the policies", func() bool { return m.catalog().Revision() >= revision })
	}
}

// catalog is empty for a machine that is down.
func (m *machine) catalog() (catalog *policy.Catalog) {
	if !m.use(func(p *process) { catalog = p.node.Local().Policies() }) {
		return policy.NewCatalog()
	}
	return catalog
}

// operator changes the assignment and the ban of a key through any node, and then looks at the key
// through any other.
type operator struct {
	world  *world
	random *rand.Rand
	// key is replaced once a change may be pending. limit is its override, or 0.
	key    int
	limit  uint64
	banned bool
}

func (o *operator) step() {
	w, fallback := o.world, workload.Policies()[0]
	change := policy.Change{Verb: workload.Pick(o.random, policy.Assign, policy.Assign, policy.Unassign, policy.Ban, policy.Unban)}
	change.Key = fmt.Append(nil, "customer", o.key)
	switch change.Verb {
	case policy.Assign:
		o.limit = 100 + o.random.Uint64N(900)
		change.Policy.Name, change.Overrides = fallback.Name, []policy.Override{{Label: workload.Label, Count: o.limit}}
	case policy.Unassign:
		o.limit = 0
	default:
		o.banned = change.Verb == policy.Ban
	}
	revision, err := workload.Pick(o.random, w.machines...).change(&change)
	if err != nil {
		*o = operator{world: w, random: o.random, key: o.key + 1}
		return
	}

	want := cmp.Or(o.limit, fallback.Limits[0].Count)
	if o.banned {
		want = 0
	}
	workload.Pick(o.random, w.machines...).use(func(p *process) {
		b := p.service.Batch()
		defer p.service.Release(b)
		op := b.Add(limiter.Peek)
		op.Key, op.Cost, b.Revision = change.Key, 1, revision
		b.UsePolicy(op, service.PolicyRequest{Default: []byte(fallback.Name)})
		w.fail(b.Accept())
		p.service.Execute(b)
		if got := b.Results[0]; got.Status == limiter.OK && (got.Limit != want || got.Allowed == o.banned) {
			w.fail(fmt.Errorf("%w: after %v of %s at revision %d, %s says %+v, not a limit of %d",
				errChangeUnseen, change.Verb, change.Key, revision, p.machine.id, got, want))
		} else if got.Status == limiter.OK {
			w.load.Tally.Add(workload.CommandsHeading, "change seen by its caller")
		}
	})
}

// pair is two keys that are only ever charged together, and are often on different shards.
type pair struct {
	name string
	// doubtful counts the calls that may have charged either key: the denied and the unknown.
	calls, allowed, doubtful int64
}

func (p *pair) call(verb workload.Verb, kind limiter.Kind, limit uint64, keys ...string) workload.Call {
	call := workload.Call{Verb: verb}
	for i, key := range keys {
		rule := limiter.Rule{Algorithm: limiter.Log, Window: 300 * limiter.Day, Limit: limit, Capacity: limit}
		call.Ops = append(call.Ops, limiter.Op{Kind: kind, Key: []byte(p.name + key), Rule: rule, Cost: 1, More: i < len(keys)-1})
	}
	return call
}

func (w *world) race(random *rand.Rand) {
	s := &w.side
	if len(s.pairs) == 0 || s.pairs[len(s.pairs)-1].calls >= pairCalls {
		s.pairs = append(s.pairs, &pair{name: fmt.Sprint("pair", len(s.pairs))})
	}
	p, replies := s.pairs[len(s.pairs)-1], make(chan workload.Reply)
	for range racers {
		m := workload.Pick(random, w.machines...)
		go func() {
			replies <- m.send([]workload.Call{p.call(workload.MultiCheck, limiter.Check, pairLimit, "a", "b")})[0]
		}()
	}
	for range racers {
		r := <-replies
		w.load.Tally.Reply(r)
		p.calls++
		switch {
		case r.Outcome == workload.Answered && r.Numbers[0] == 1:
			p.allowed++
		case r.Outcome != workload.Refused:
			p.doubtful++
		}
	}
}

// used reads back how much of a pair's key is in use.
func (w *world) used(p *pair, key string) (used int64) {
	const roomy = 100
	w.fail(w.insist(func() error {
		r := w.members[0].send([]workload.Call{p.call(workload.Peek, limiter.Peek, roomy, key)})[0]
		if r.Outcome != workload.Answered {
			return fmt.Errorf("cannot read %s back: %s", p.name, r.Cause)
		}
		used = roomy - r.Numbers[2]
		return nil
	}))
	return used
}

// auditPairs requires that each allowed call has charged both keys, and that neither is over its limit.
func (w *world) auditPairs() {
	for _, p := range w.side.pairs {
		for _, key := range []string{"a", "b"} {
			if used := w.used(p, key); used < p.allowed || used > min(pairLimit, p.allowed+p.doubtful) {
				w.fail(fmt.Errorf("%w: %d of key %s after %+v", errPairWrong, used, key, *p))
			}
		}
	}
}
