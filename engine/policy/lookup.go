package policy

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/limitkv/limitkv/engine/calendar"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/wire"
)

// Plan is the policy in force for a key, with what its assignment adds.
type Plan struct {
	Policy *Policy
	// Key is the key or prefix that is assigned. It points into the key that was looked up, or into the catalog.
	Key    []byte
	Prefix bool
	// Ends is 0 unless the assignment is temporary.
	Ends limiter.Micros
	From calendar.Date

	// overrides is encoded.
	overrides []byte
	// inherited is the encoded overrides of hidden assignments. They apply to the labels that overrides lacks.
	inherited []byte
}

// Customized reports whether any limit may differ from the policy's own.
func (p *Plan) Customized() bool { return p.From != 0 || len(p.overrides)+len(p.inherited) > 0 }

// findOverride returns the override of label that is in force.
func (p *Plan) findOverride(label string) (count, burst uint64, found bool) {
	for _, encoded := range [...][]byte{p.overrides, p.inherited} {
		for r := wire.NewReader(encoded); r.Len() > 0; {
			if candidate, count, burst := readOverride(&r); string(candidate) == label {
				return count, burst, true
			}
		}
	}
	return 0, 0, false
}

// SetLimit makes l the policy's i-th limit, with the assignment's figures and date.
func (p *Plan) SetLimit(l *Limit, i int) {
	*l = p.Policy.Limits[i]
	if p.From != 0 && l.Window.Period >= calendar.Month {
		l.Window.From = p.From
	}
	if count, burst, found := p.findOverride(l.Label); found {
		l.override(count, burst)
	}
}

// Plan fills plan from a key's own assignment, or else that of its longest network or prefix, and
// reports whether there is one.
func (c *Catalog) Plan(key []byte, now limiter.Micros, plan *Plan) bool {
	for {
		index := c.policies.Load()
		c.fill(plan, key, now, index)
		// An assignment and a policy from different moments may not fit together.
		if c.policies.Load() == index {
			return plan.Policy != nil
		}
	}
}

// fill takes the nearest assignment. A temporary one inherits the date and the overrides of the assignments that it
// hides, so that extra credit neither restarts a key's quota nor lowers its other limits.
func (c *Catalog) fill(plan *Plan, key []byte, now limiter.Micros, index *policyIndex) {
	*plan = Plan{}
	var p pair
	var id policyID
	var needsDate, needsOverrides bool
	for n, value := range c.assignments.matches(key) {
		if plan.Policy == nil {
			// The common case, a permanent assignment that nothing hides, inherits nothing.
			if id := readPermanent(value, now, plan); id != 0 {
				plan.Policy = index.byID[id]
				plan.Key, _ = n.split()
				plan.Prefix = n.prefix
				return
			}
		}
		p.read(value, now)
		for _, a := range [...]*assignment{&p.temporary, &p.permanent} {
			if a.policy == 0 {
				continue
			}
			if plan.Policy == nil {
				keyPrefix, _ := n.split()
				*plan = Plan{Policy: index.byID[a.policy], Key: keyPrefix, Prefix: n.prefix, Ends: a.ends, From: a.from, overrides: a.overrides}
				id = a.policy
				needsDate = true
				needsOverrides = true
			} else {
				if needsDate && a.from != 0 && plan.Policy.anchorable() {
					plan.From = a.from
				}
				if needsOverrides && a.policy == id {
					plan.inherit(a.overrides)
				}
			}
			needsDate = needsDate && !a.definesDate()
			needsOverrides = needsOverrides && a.policy == id && a.inheritsOverrides
			if !needsDate && !needsOverrides {
				return
			}
		}
	}
}

// inherit adds the encoded overrides of the next hidden assignment. It allocates only if two of those have overrides.
func (p *Plan) inherit(overrides []byte) {
	if len(p.inherited) == 0 {
		p.inherited = overrides
	} else {
		p.inherited = append(slices.Clip(p.inherited), overrides...)
	}
}

// FindAssignments returns the assignment that is in force for key, and then those that it hides, up to the first
// permanent one. The first has the date and the overrides that are in force, inherited ones included.
func (c *Catalog) FindAssignments(key []byte, now limiter.Micros, plan *Plan) (assignments []Change) {
	// The lock makes the plan and the assignments consistent.
	c.writing.Lock()
	defer c.writing.Unlock()
	if !c.Plan(key, now, plan) {
		return nil
	}
	var p pair
	for n, value := range c.assignments.matches(key) {
		p.read(value, now)
		for _, a := range [...]*assignment{&p.temporary, &p.permanent} {
			if policy := c.policies.Load().byID[a.policy]; policy != nil {
				assignments = append(assignments, a.toChange(n, policy.Name, now))
			}
		}
		if p.permanent.policy != 0 {
			break
		}
	}
	inForce := &assignments[0]
	inForce.From = plan.From
	for _, inherited := range (&assignment{overrides: plan.inherited}).decodeOverrides() {
		if !slices.ContainsFunc(inForce.Overrides, func(o Override) bool { return o.Label == inherited.Label }) {
			inForce.Overrides = append(inForce.Overrides, inherited)
		}
	}
	return assignments
}

// findEntry returns the assignment or ban, as Scan yields it, that target would replace. It takes no lock.
func (c *Catalog) findEntry(target *Change, now limiter.Micros) (entry Change, found bool) {
	n := target.getName()
	if target.Verb == Ban {
		remaining := banLeft(c.bans.get(n), now)
		entry = n.toChange(Ban)
		entry.For = max(0, remaining)
		return entry, remaining != 0
	}
	var p pair
	p.read(c.assignments.get(n), now)
	a := &p.permanent
	if target.For != 0 {
		a = &p.temporary
	}
	policy := c.policies.Load().byID[a.policy]
	if policy == nil {
		return Change{}, false
	}
	return a.toChange(n, policy.Name, now), true
}

// Policy returns the policy with a name, or nil.
func (c *Catalog) Policy(name []byte) *Policy {
	index := c.policies.Load()
	return index.byID[index.byName[string(name)]]
}

// Names returns the policies' names in order, without Allow.
func (c *Catalog) Names() []string { return c.policies.Load().names() }

func (index *policyIndex) names() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(index.byName)), func(name string) bool { return name == Allow })
}

// HasBans reports whether any key may be banned.
func (c *Catalog) HasBans() bool { return c.bans.size.Load() > 0 }

// BanStatus is the ban that keeps a key out longest.
type BanStatus struct {
	// Left is 0 if the key is not banned, and limiter.Never if the ban has no end.
	Left limiter.Micros
	// name points into the key that was looked up, or into the catalog.
	name name
}

// GetScope returns the key or prefix that is banned, and the network of a CIDR ban.
func (b *BanStatus) GetScope() (key []byte, prefix bool, network netip.Prefix) {
	change := b.name.toChange(Ban)
	return change.Key, change.Prefix, change.Network
}

// Ban says whether a key is banned, by itself, by a network or by a prefix.
func (c *Catalog) Ban(key []byte, now limiter.Micros) (longest BanStatus) {
	for n, value := range c.bans.matches(key) {
		switch left := banLeft(value, now); {
		case left == limiter.Never:
			return BanStatus{left, n}
		case left > longest.Left:
			longest = BanStatus{left, n}
		}
	}
	return longest
}

// Scan visits assignments and bans from a cursor on, each as the change that would make it at
// the time now, until it has seen at least count or there are no more. The first cursor is 0,
// and so is the one after the last. A change is valid only during its visit.
func (c *Catalog) Scan(cursor, count int, now limiter.Micros, visit func(*Change)) (next int) {
	seen := 0
	counting := func(change *Change) {
		seen++
		visit(change)
	}
	for ; cursor < shardCount && seen < count; cursor++ {
		s := c.currentShard(cursor)
		s.each(now, counting)
	}
	if cursor >= shardCount {
		return 0
	}
	return cursor
}

// currentShard is one shard of a Snapshot taken now.
func (c *Catalog) currentShard(shard int) shardSnapshot {
	c.writing.Lock()
	defer c.writing.Unlock()
	return c.snapshotShard(shard)
}
