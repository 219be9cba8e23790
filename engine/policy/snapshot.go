package policy

import (
	"math"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/wire"
)

// Snapshot is a catalog as it was at one moment. Taking one copies no assignment.
type Snapshot struct {
	revision, mirrorTerm uint64
	index                *policyIndex
	shards               []shardSnapshot
}

type shardSnapshot struct {
	index             *policyIndex
	assignments, bans tableView
}

// Snapshot returns the catalog as it stands.
func (c *Catalog) Snapshot() *Snapshot {
	c.writing.Lock()
	defer c.writing.Unlock()
	s := &Snapshot{revision: c.Revision(), mirrorTerm: c.mirrorTerm.Load(), index: c.policies.Load()}
	for shard := range shardCount {
		if snapshot := c.snapshotShard(shard); snapshot.assignments.table.liveRecords+snapshot.bans.table.liveRecords > 0 {
			s.shards = append(s.shards, snapshot)
		}
	}
	return s
}

func (c *Catalog) snapshotShard(shard int) shardSnapshot {
	return shardSnapshot{c.policies.Load(), viewOf(c.assignments.shards[shard].Load()), viewOf(c.bans.shards[shard].Load())}
}

// Each visits encoded changes which, given to Load in order with the same time, make an equal
// catalog. Equal catalogs yield the same ones, in any order, and one that was never changed
// yields none. The bytes are valid only during the visit.
func (s *Snapshot) Each(at limiter.Micros, visit func(change []byte)) {
	if s.revision == 0 && s.mirrorTerm == 0 {
		return
	}
	buf := wire.AppendUint(wire.AppendUint([]byte{byte(setRevision)}, s.revision), s.mirrorTerm)
	visit(buf)
	encode := func(change *Change) {
		buf = change.Append(buf[:0])
		visit(buf)
	}
	s.index.each(encode)
	for i := range s.shards {
		s.shards[i].each(at, encode)
	}
}

// each visits the changes that would make the policies.
func (index *policyIndex) each(visit func(*Change)) {
	for _, name := range index.names() {
		visit(&Change{Verb: Set, Policy: *index.byID[index.byName[name]]})
	}
}

// each visits the changes that would make the shard's assignments and bans at the time now.
func (s *shardSnapshot) each(now limiter.Micros, visit func(*Change)) {
	var p pair
	var change Change
	for n, value := range s.assignments.all() {
		p.read(value, now)
		for _, a := range [...]*assignment{&p.permanent, &p.temporary} {
			// A policy can be deleted the moment that its last assignment ends, which may be just after now.
			if policy := s.index.byID[a.policy]; policy != nil {
				change = a.toChange(n, policy.Name, now)
				visit(&change)
			}
		}
	}
	for n, value := range s.bans.all() {
		if left := banLeft(value, now); left != 0 {
			change = n.toChange(Ban)
			change.For = max(0, left)
			visit(&change)
		}
	}
}

// Load takes back what a Snapshot's Each yielded.
func (c *Catalog) Load(data []byte, at limiter.Micros) error {
	c.writing.Lock()
	defer c.writing.Unlock()
	r := wire.NewReader(data)
	if Verb(r.Byte()) == setRevision {
		c.revision.Store(r.Uint(maxRevision))
		c.mirrorTerm.Store(r.Uint(math.MaxUint64))
		return r.Err()
	}
	change, err := Decode(data)
	isUnresolved := change.KeepFrom || change.KeepUsage
	lacksPolicy := change.Verb == Assign && c.Policy([]byte(change.Policy.Name)) == nil
	if err != nil || isUnresolved || lacksPolicy || c.Revision() == 0 && !c.Mirrors() {
		return wire.ErrMalformed
	}
	c.apply(&change, at)
	return nil
}
