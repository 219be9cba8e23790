package sim

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"time"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/node"
	"github.com/limitkv/limitkv/internal/slots"
	"github.com/limitkv/limitkv/persistence"
	"github.com/limitkv/limitkv/service"
	"github.com/limitkv/limitkv/tests/workload"
)

const (
	// moveRecords makes the addition or removal of a shard take a dozen moves or more.
	moveRecords = 48
	// movesTake is about how long those last, so a fault that strikes within it may meet any step.
	movesTake = 400 * time.Millisecond
	// markers are keys that are charged once, before the first move, and then only move.
	markers = 400
)

var (
	errPoliciesDiffer = errors.New("a shard does not have the keeper's policies")
	errBadBackup      = errors.New("a backup does not have each slot and key exactly once")
	errNotFlushed     = errors.New("a key has outlived a flush")
)

// simShard is one Raft group among several. One that has been removed goes on running, and forwards
// its clients' calls, until it is added again.
type simShard struct {
	name    string
	members []*machine
	// listed says whether it is in the slot map, once the command under way has been carried out.
	listed bool
}

// addShards makes the cluster the keeper, and adds two more. In half of the worlds their clocks are hours apart.
func (w *world) addShards() {
	w.chargeMarkers()
	w.shards = []*simShard{{name: node.KeeperName, members: w.members, listed: true}}
	apart := workload.Pick(w.random, 0, time.Hour)
	for i, zone := range []time.Duration{apart, -3 * apart} {
		s := &simShard{name: string(rune('a' + i))}
		s.members = w.addFounders(s.name)
		for _, m := range s.members {
			m.zone = zone
		}
		w.shards = append(w.shards, s)
		w.heal()
		w.toggle(s)
		w.heal()
	}
	w.awaitRevision(w.members[0].catalog().Revision(), w.machines)
}

// isRemovedAndCaughtUp reports whether m would be ready if its shard had not been removed.
func isRemovedAndCaughtUp(m *machine) bool {
	status := m.status()
	return status.Fence.State == node.FenceRemoved && status.Leader != "" && status.Lag == 0 && status.Self.Voter
}

func markerCalls(kind limiter.Kind) (calls []workload.Call) {
	rule := limiter.Rule{Algorithm: limiter.Log, Window: 300 * limiter.Day, Limit: 1, Capacity: 1}
	for i := range markers {
		calls = append(calls, workload.Call{Verb: workload.Check, Ops: []limiter.Op{{Kind: kind, Key: fmt.Append(nil, "marker", i), Rule: rule, Cost: 1}}})
	}
	return calls
}

// countAllowed sends calls until all are answered.
func (w *world) countAllowed(calls []workload.Call) (allowed int64) {
	w.fail(w.insist(func() error {
		allowed = 0
		for _, r := range w.members[0].send(calls) {
			if r.Outcome != workload.Answered {
				return fmt.Errorf("no answer about the markers: %s", r.Cause)
			}
			allowed += r.Numbers[0]
		}
		return nil
	}))
	return allowed
}

func (w *world) chargeMarkers() { w.countAllowed(markerCalls(limiter.Check)) }

// toggle begins to remove a shard that is listed, or to add one that is not.
func (w *world) toggle(s *simShard) {
	s.listed = !s.listed
	adding := s.listed
	change := func(through *service.Service) error {
		if adding {
			return through.Shards().AddShard(s.name, s.members[0].address)
		}
		if err := through.Shards().RemoveShard(s.name); err != nil && err.Error() != fmt.Sprintf("no shard is called %q", s.name) {
			return err
		}
		return nil // Perhaps an earlier attempt has done it.
	}
	main := w.shards[0].members[0]
	w.change = func(through *service.Service) error {
		err := change(through)
		if err != nil && through.Status().Fence.State == node.FenceRemoved {
			// A removed shard refuses administrative commands.
			main.use(func(p *process) { err = change(p.service) })
		}
		return err
	}
	w.operate(w.members[0], w.change)
}

// beginMoves adds or removes a shard, and says which.
func (w *world) beginMoves() string {
	w.load.Allow(workload.Moves)
	s := workload.Pick(w.random, w.shards[1:]...)
	w.toggle(s)
	return fmt.Sprintf("shard %s is listed: %v", s.name, s.listed)
}

// awaitMoves waits until every node knows that each listed shard has its share, and each
// shard's engine owns just those slots.
func (w *world) awaitMoves() {
	listed := slices.DeleteFunc(slices.Clone(w.shards), func(s *simShard) bool { return !s.listed })
	if len(w.shards) == 0 || len(w.shards) == 2 && len(listed) == 1 {
		return // There is no slot map yet.
	}
	for _, s := range w.shards {
		for _, m := range s.members {
			w.await(m.id+" has seen the moves finish", func() (settled bool) {
				m.use(func(p *process) { settled = p.settled(s, len(listed)) })
				return settled
			})
		}
	}
}

func (p *process) settled(own *simShard, listed int) bool {
	owned := p.node.Local().Ownership()
	if owned == nil {
		return !own.listed // It has never been added.
	}
	shards := p.router.List()
	var share []slots.Range
	for _, s := range shards {
		if s.Moving > 0 {
			return false
		}
		if s.Name == own.name {
			share = s.Slots
		}
	}
	return len(shards) == listed && slices.Equal(share, owned.Ranges())
}

// comparePolicies waits until every shard has the keeper's policies, assignments and bans.
func (w *world) comparePolicies() {
	contents := func(s *simShard) [][]byte {
		changes, _ := s.members[0].catalog().Page(0, math.MaxInt, 0)
		slices.SortFunc(changes, bytes.Compare)
		return changes
	}
	for _, s := range w.shards[min(1, len(w.shards)):] {
		w.require(fmt.Errorf("%w: %s", errPoliciesDiffer, s.name), func() bool {
			keeper := w.shards[0]
			return s.members[0].catalog().Revision() == keeper.members[0].catalog().Revision() &&
				slices.EqualFunc(contents(s), contents(keeper), bytes.Equal)
		})
	}
}

// takeShardDown requires that a shard without a quorum fails only its own keys.
func takeShardDown(w *world, c cast) {
	kill(everyone)(w, c)
	for _, m := range without(w.machines, w.members...) {
		w.require(fmt.Errorf("%w from %s while another shard is down", errNoService, m.id), m.chargesAnOwnKey)
	}
}

// chargesAnOwnKey reports whether the machine grants a charge on a key of its own shard, if that has any.
func (m *machine) chargesAnOwnKey() bool {
	var owned *engine.Ownership
	m.use(func(p *process) { owned = p.node.Local().Ownership() })
	for i := range markers {
		if key := fmt.Append(nil, "probe", i); owned.Owns(slots.Of(key)) {
			rule := limiter.Rule{Window: limiter.Second, Limit: 1000, Capacity: 1000}
			r := m.send([]workload.Call{{Verb: workload.Check, Ops: []limiter.Op{{Key: key, Rule: rule, Cost: 1}}}})[0]
			return r.Outcome == workload.Answered && r.Numbers[0] == 1
		}
	}
	return true
}

// backUpDuringMoves starts a backup. Other faults may make it fail, but not come out wrong.
func backUpDuringMoves(w *world, c cast) {
	w.operate(c.anyone, func(s *service.Service) error {
		file, err := s.Shards().Backup()
		if err != nil {
			return err
		}
		defer file.Close()
		data, err := io.ReadAll(file)
		if err == nil {
			w.fail(checkBackup(data))
			w.load.Tally.Add(workload.CommandsHeading, "backup during moves")
		}
		return err
	})
}

func checkBackup(data []byte) error {
	var owners [slots.Count]int
	found, calls := 0, markerCalls(limiter.Peek)
	for rest := data; len(rest) > 0; {
		snapshot, err := persistence.ReadSnapshot(bytes.NewReader(rest))
		if err != nil {
			return err
		}
		rest = rest[snapshot.Bytes:]
		owned := snapshot.Engine.Ownership()
		for slot := range slots.Slot(slots.Count) {
			if owned.Owns(slot) {
				owners[slot]++
			}
		}
		for _, call := range calls {
			if key := call.Ops[0].Key; owned.Owns(slots.Of(key)) {
				found += len(snapshot.Engine.Inspect(key, snapshot.Latest))
			}
		}
	}
	if found != markers || slices.Min(owners[:]) != 1 || slices.Max(owners[:]) != 1 {
		return fmt.Errorf("%w: %d of %d markers, and %d to %d owners of a slot", errBadBackup, found, markers, slices.Min(owners[:]), slices.Max(owners[:]))
	}
	return nil
}

// flushDuringMoves ends a world. The markers must have come through all its moves, and none may
// slip past a flush by being on its way between two shards.
func (w *world) flushDuringMoves() {
	w.members = w.shards[0].members // Any other shard may be removed, and then refuses a flush.
	if lost := w.countAllowed(markerCalls(limiter.Peek)); lost > 0 {
		w.fail(fmt.Errorf("%d markers were lost in moves", lost))
	}
	for range 3 {
		w.chargeMarkers()
		w.beginMoves()
		time.Sleep(w.upTo(movesTake / 4))
		w.operateUntilDone(func(s *service.Service) error { return s.Flush("the simulation") })
		w.heal()
		if gone := w.countAllowed(markerCalls(limiter.Peek)); gone != markers {
			w.fail(fmt.Errorf("%w: %d of %d are gone", errNotFlushed, gone, markers))
		}
	}
}
