package policy

import (
	"maps"
	"sync"
	"sync/atomic"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/wire"
)

// grace is how long what has ended is kept, so that a lookup whose time was read a moment ago finds it.
const grace = 10 * limiter.Second

// Catalog is all policies, assignments and bans. It is safe for concurrent use.
type Catalog struct {
	policies          atomic.Pointer[policyIndex]
	assignments, bans *keyMap
	revision          atomic.Uint64
	// mirrorTerm is 0 unless the catalog copies another.
	mirrorTerm atomic.Uint64

	// writing is held for each change, and guards what follows.
	writing    sync.Mutex
	lastID     policyID
	references referenceIndex
	// valueBuffer holds the value that is being written, unless that is longer.
	valueBuffer [128]byte
	history     *history
}

// policyIndex is replaced, never changed.
type policyIndex struct {
	byID   map[policyID]*Policy
	byName map[string]policyID
}

// NewCatalog returns a catalog that has only the policy Allow.
func NewCatalog() *Catalog {
	c := &Catalog{assignments: newKeyMap(pairEnds), bans: newKeyMap(banEnds)}
	c.references.byPolicy = map[policyID]map[referenceClass]*referenceSet{}
	c.assignments.trim = trimPair
	c.assignments.onChange = c.references.update
	c.policies.Store(&policyIndex{map[policyID]*Policy{}, map[string]policyID{}})
	c.setPolicy(&Policy{Name: Allow})
	return c
}

// Revision counts the changes that the catalog has had. It is the same on every replica.
func (c *Catalog) Revision() uint64 { return c.revision.Load() }

// Counts returns how many keys and prefixes have assignments, and how many have a ban. They
// include those that have ended in the last minute or so.
func (c *Catalog) Counts() (assigned, banned int) {
	return int(c.assignments.size.Load()), int(c.bans.size.Load())
}

// SizeBytes returns the memory of the assignments, the bans and their indexes. It takes no lock.
func (c *Catalog) SizeBytes() int64 {
	sizeBytes := c.references.sizeBytes.Load()
	for _, m := range [...]*keyMap{c.assignments, c.assignments.subnets, c.bans, c.bans.subnets} {
		sizeBytes += m.sizeBytes.Load()
	}
	return sizeBytes
}

// Apply makes an encoded change. The result's Limit is how many things the change set or removed,
// and its Remaining is the revision that has the change. If the change does not suit the catalog as
// it stands, the status is limiter.Rejected, and Check tells why. A mirror answers limiter.Moved.
func (c *Catalog) Apply(data []byte, now limiter.Micros) (result limiter.Result, changed bool) {
	c.writing.Lock()
	defer c.writing.Unlock()
	if len(data) > 0 && Verb(data[0]) == mirror {
		if !c.applyMirrored(data, now) {
			return limiter.Result{Status: limiter.Rejected}, false
		}
		return limiter.Result{Allowed: true}, true
	}
	if c.Mirrors() {
		return limiter.Result{Status: limiter.Moved}, false
	}
	change, err := Decode(data)
	if err != nil || c.resolve(&change, now) != nil {
		return limiter.Result{Status: limiter.Rejected, Remaining: c.Revision()}, false
	}
	count := c.apply(&change, now)
	if count > 0 {
		c.revision.Add(1)
		if c.history != nil {
			if data[0] >= limiter.MinV3ChangeByte {
				data = change.Append(nil) // Mirrors need the resolved change.
			}
			c.history.add(data, now)
		}
	}
	return limiter.Result{Allowed: count > 0, Limit: uint64(count), Remaining: c.Revision()}, count > 0
}

func (c *Catalog) apply(change *Change, now limiter.Micros) (count int) {
	switch change.Verb {
	case Set:
		c.setPolicy(new(change.Policy))
		return 1
	case Delete:
		return c.deletePolicy(change.Policy.Name)
	case Assign, Unassign:
		return c.changeAssignments(change, now)
	default:
		return c.changeBan(change, now)
	}
}

func (c *Catalog) copyIndex() *policyIndex {
	old := c.policies.Load()
	return &policyIndex{maps.Clone(old.byID), maps.Clone(old.byName)}
}

func (c *Catalog) setPolicy(p *Policy) {
	index := c.copyIndex()
	if _, exists := index.byName[p.Name]; !exists {
		c.lastID++
		index.byName[p.Name] = c.lastID
	}
	index.byID[index.byName[p.Name]] = p
	c.policies.Store(index)
}

func (c *Catalog) deletePolicy(name string) (count int) {
	id, exists := c.policies.Load().byName[name]
	if !exists {
		return 0
	}
	index := c.copyIndex()
	delete(index.byName, name)
	delete(index.byID, id)
	c.policies.Store(index)
	return 1
}

func (c *Catalog) changeAssignments(change *Change, now limiter.Micros) (count int) {
	var p pair
	p.read(c.assignments.get(change.getName()), now)
	if change.Verb == Unassign {
		before := len(p.held())
		p.temporary = assignment{}
		if !change.Temporary {
			p.permanent = assignment{}
		}
		count = before - len(p.held())
	} else {
		count = 1
		a := assignment{policy: c.policies.Load().byName[change.Policy.Name], from: change.From, overrides: appendOverrides(nil, change.Overrides)}
		if change.For == 0 {
			p.permanent = a
		} else {
			a.ends = now + change.For
			a.noFrom = change.NoFrom
			a.inheritsOverrides = change.InheritOverrides
			p.temporary = a
		}
	}
	if count > 0 {
		c.assignments.store(change, p.append(c.valueBuffer[:0]), now)
	}
	return count
}

func (c *Catalog) changeBan(change *Change, now limiter.Micros) (count int) {
	var value []byte
	switch {
	case change.Verb == Unban && banLeft(c.bans.get(change.getName()), now) == 0:
		return 0
	case change.Verb == Ban && change.For == 0:
		value = wire.AppendUint(nil, 0)
	case change.Verb == Ban:
		value = wire.AppendUint(nil, now+change.For)
	}
	c.bans.store(change, value, now)
	return 1
}

// Sweep frees the memory of assignments and bans that have expired or were removed. No later change may
// have a time much before now.
func (c *Catalog) Sweep(now limiter.Micros) {
	if c.Revision() == 0 && !c.Mirrors() {
		return
	}
	for shard := range shardCount {
		c.writing.Lock()
		c.assignments.sweep(shard, now-grace)
		c.bans.sweep(shard, now-grace)
		c.writing.Unlock()
	}
}
