package shard

import (
	"cmp"
	"encoding/json"
	"slices"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/slots"
)

// MaxShards bounds the links between nodes: each node follows every shard.
const MaxShards = 64

// shardID is never used twice in one map. The keeper's is 1.
type shardID uint32

const keeperID shardID = 1

// slotMap says which shard owns which slots. One that has been stored or shared is not changed.
type slotMap struct {
	// Version grows with every change. It is the epoch of fencing.go.
	Version uint64 `json:"version"`
	// Origin is the cluster ID of the keeper that made the first version. It tells one set of shards from another.
	Origin string `json:"origin"`
	// Shards starts with the keeper.
	Shards []shardEntry `json:"shards"`
	LastID shardID      `json:"last_id"`
	// Moves counts the moves that have begun, and so is the number of Move, if there is one.
	Moves uint64 `json:"moves"`
	Move  *move  `json:"move,omitempty"`
	// FormatVersion is the format version that every shard has activated. Read it with getFormatVersion.
	FormatVersion format.Version `json:"format_version,omitempty"`
	// MainRecoveryCount counts the recoveries of main. After each, the other shards resynchronize their policies.
	MainRecoveryCount uint64 `json:"main_recovery_count,omitempty"`
	// Expanding is set while the second shard is being added (expansion.go).
	Expanding bool `json:"expanding,omitempty"`
}

type shardEntry struct {
	ID      shardID  `json:"id"`
	Name    string   `json:"name"`
	Cluster string   `json:"cluster"`
	Peers   []string `json:"peers"`
	// Slots is sorted. The slots of a move are the source's until the move has ended.
	Slots []slots.Range `json:"slots"`
	// Leaving is set from RL.SHARD REMOVE until the shard has no slots.
	Leaving bool `json:"leaving,omitempty"`
	// Revision is that of the policies when the shard was added. It serves nothing until it has them.
	Revision uint64 `json:"revision,omitempty"`
	// LastMove is the number of the shard's last completed migration, or 0 if a format 2 release wrote the slot map.
	LastMove uint64 `json:"last_move,omitempty"`
}

type move struct {
	Slots slots.Range `json:"slots"`
	From  shardID     `json:"from"`
	To    shardID     `json:"to"`
}

// note is what a shard stores beside its slots: the latest map that it has heard of, and who it is.
type note struct {
	Self shardID `json:"self"`
	Map  slotMap `json:"map"`
	// Joining is set from the adoption of a new shard until it stores a slot map that lists it.
	Joining bool `json:"joining,omitempty"`
	// Superseded is set on a main that has stored a slot map which it did not write, until it is added again.
	Superseded bool `json:"superseded,omitempty"`
	// Unlisted is set on a cluster that was replaced, or that assumed the identity of a shard, until it is added.
	Unlisted bool `json:"unlisted,omitempty"`
	// EmptyCatalog is set on a cluster that had no policies when it assumed the identity of a shard, until it is added.
	// Keys do not count, because a wiped cluster may have served requests before it was fenced.
	EmptyCatalog bool `json:"empty_catalog,omitempty"`
	// DivergedRevision is this shard's policy revision when it last stored a recovery of main, which may have lost changes.
	// Only the last step of a resynchronization changes that revision, so a node that starts with it resynchronizes again.
	DivergedRevision uint64 `json:"diverged_revision,omitempty"`
}

// hasRecoveredMainSince reports whether main was recovered or replaced between the slot maps earlier and m.
func (m *slotMap) hasRecoveredMainSince(earlier *slotMap) bool {
	return m.Shards[0].Cluster != earlier.Shards[0].Cluster || m.MainRecoveryCount != earlier.MainRecoveryCount
}

func (n *note) encode() []byte {
	data, _ := json.Marshal(n) // It has only numbers, strings and lists of them.
	return data
}

// noteOf returns nil for an engine that belongs to no set of shards.
func noteOf(owned *engine.Ownership) *note {
	var n note
	if owned == nil || json.Unmarshal(owned.Note, &n) != nil || !n.sound() {
		return nil
	}
	return &n
}

// sound reports whether routing and planning can rely on a note, if there is one. An unsound one
// that reached the log would crash every replica at each start.
func (n *note) sound() bool {
	if n == nil {
		return true
	}
	m := &n.Map
	if len(m.Shards) == 0 || len(m.Shards) > MaxShards || m.Shards[0].ID != keeperID || m.Shards[0].Leaving {
		return false
	}
	for i := range m.Shards {
		if m.shard(m.Shards[i].ID) != &m.Shards[i] || slices.ContainsFunc(m.Shards[i].Slots, func(r slots.Range) bool { return !isRange(r) }) {
			return false
		}
	}
	return m.Move == nil || isRange(m.Move.Slots) && m.shard(m.Move.From) != nil && m.shard(m.Move.To) != nil
}

func isRange(r slots.Range) bool { return r.From <= r.To && r.To <= slots.Count }

// next returns a copy to change.
func (m *slotMap) next() *slotMap {
	next := *m
	next.Version++
	next.Shards = slices.Clone(m.Shards)
	return &next
}

func (m *slotMap) find(is func(*shardEntry) bool) *shardEntry {
	for i := range m.Shards {
		if is(&m.Shards[i]) {
			return &m.Shards[i]
		}
	}
	return nil
}

func (m *slotMap) shard(id shardID) *shardEntry {
	return m.find(func(s *shardEntry) bool { return s.ID == id })
}

func (m *slotMap) named(name string) *shardEntry {
	return m.find(func(s *shardEntry) bool { return s.Name == name })
}

// complete reports whether every slot has an owner. After a restore into several shards, that is
// so only when all of them have been added.
func (m *slotMap) complete() bool {
	total := 0
	for i := range m.Shards {
		total += slots.Total(m.Shards[i].Slots)
	}
	return total == slots.Count
}

// surplus returns how many more slots a shard has than its share, or below 0 how many it lacks.
func (m *slotMap) surplus(s *shardEntry) int {
	if !m.complete() {
		return 0
	}
	staying, position := 0, 0
	for i := range m.Shards {
		if m.Shards[i].ID == s.ID {
			position = staying
		}
		if !m.Shards[i].Leaving {
			staying++
		}
	}
	if s.Leaving {
		return slots.Total(s.Slots)
	}
	return slots.Total(s.Slots) - slots.Part(position, staying).Len()
}

// wantedMoves returns, for each shard that lacks slots, the move that would give it most of them
// from one range of the first shard that has too many.
func (m *slotMap) wantedMoves() (moves []move) {
	from := m.find(func(s *shardEntry) bool { return m.surplus(s) > 0 })
	if from == nil {
		return nil
	}
	last := from.Slots[len(from.Slots)-1]
	for i := range m.Shards {
		if lack := -m.surplus(&m.Shards[i]); lack > 0 {
			size := min(lack, m.surplus(from), last.Len())
			moves = append(moves, move{slots.Range{From: last.To - slots.Slot(size), To: last.To}, from.ID, m.Shards[i].ID})
		}
	}
	return moves
}

// finishMove gives the slots of the move under way to their new owner.
func (m *slotMap) finishMove() {
	from, to := m.shard(m.Move.From), m.shard(m.Move.To)
	from.Slots, to.Slots = without(from.Slots, m.Move.Slots), with(to.Slots, m.Move.Slots)
	from.LastMove = m.Moves
	to.LastMove = m.Moves
	m.Move = nil
}

// dropEmptied removes the leaving shards that have nothing left, and reports whether there were
// any. No move may be under way.
func (m *slotMap) dropEmptied() bool {
	before := len(m.Shards)
	m.Shards = slices.DeleteFunc(m.Shards, func(s shardEntry) bool { return s.Leaving && len(s.Slots) == 0 })
	return len(m.Shards) < before
}

func without(ranges []slots.Range, gone slots.Range) (rest []slots.Range) {
	for _, r := range ranges {
		for _, part := range [...]slots.Range{{From: r.From, To: min(r.To, gone.From)}, {From: max(r.From, gone.To), To: r.To}} {
			if part.From < part.To {
				rest = append(rest, part)
			}
		}
	}
	return rest
}

func with(ranges []slots.Range, added slots.Range) (joined []slots.Range) {
	all := append(slices.Clone(ranges), added)
	slices.SortFunc(all, func(a, b slots.Range) int { return cmp.Compare(a.From, b.From) })
	for _, r := range all {
		if last := len(joined) - 1; last >= 0 && joined[last].To == r.From {
			joined[last].To = r.To
		} else {
			joined = append(joined, r)
		}
	}
	return joined
}
