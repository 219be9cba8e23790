package policy

import (
	"fmt"

	"github.com/limitkv/limitkv/engine/calendar"
	"github.com/limitkv/limitkv/engine/limiter"
)

// UnknownError is the name of a policy that does not exist.
type UnknownError string

func (e UnknownError) Error() string {
	return fmt.Sprintf("no policy is called %.80q: create it with RL.POLICY SET", string(e))
}

// conflictError rejects a Set or Delete because of an assignment of the policy.
type conflictError struct {
	id policyID
	// cause is nil for a Delete.
	cause error
}

func (e *conflictError) Error() string {
	if e.cause == nil {
		return "the policy is still assigned"
	}
	return "the new definition does not suit the overrides of an assignment: " + e.cause.Error()
}

// Check returns the reason why Apply would reject a valid change, or nil. To name an assignment that conflicts with a
// Set or Delete it scans the assignments, without blocking changes.
func (c *Catalog) Check(change *Change, now limiter.Micros) error {
	resolved := *change
	c.writing.Lock()
	err := c.resolve(&resolved, now)
	c.writing.Unlock()
	conflict, isConflict := err.(*conflictError) //nolint:errorlint // resolve does not wrap it.
	if !isConflict {
		return err
	}
	var p pair
	for shard := range shardCount {
		for n, value := range c.currentShard(shard).assignments.all() {
			p.read(value, now)
			for _, a := range [...]*assignment{&p.permanent, &p.temporary} {
				if a.policy != conflict.id {
					continue
				}
				if change.Verb == Delete {
					return fmt.Errorf("policy '%s' is still assigned, for one to %s", change.Policy.Name, n)
				}
				if err := change.Policy.accepts(a.decodeOverrides(), a.from); err != nil {
					return fmt.Errorf("the new definition does not suit the overrides of %s: %w", n, err)
				}
			}
		}
	}
	return conflict // The assignment was removed during the scan.
}

// resolve decides whether the catalog accepts change. It replaces KeepFrom and KeepUsage with their outcome, so that
// the resolved change has the same effect on a catalog in any state. Its time does not depend on the number of
// assignments. The caller holds c.writing.
func (c *Catalog) resolve(change *Change, now limiter.Micros) error {
	index := c.policies.Load()
	id, exists := index.byName[change.Policy.Name]
	switch change.Verb {
	case Assign:
		if !exists {
			return UnknownError(change.Policy.Name)
		}
		return c.resolveAssign(change, index.byID[id], now)
	case Ban:
		return c.bans.checkSubnetCount(change, now)
	case Delete:
		if exists && c.references.isAssigned(id, now) {
			return &conflictError{id: id}
		}
	case Set:
		keepUsage := change.KeepUsage
		change.KeepUsage = false
		if !exists && len(index.byID) > MaxPolicies {
			return fmt.Errorf("there are already %d policies: for one customer's figures, use RL.ASSIGN with LIMIT", MaxPolicies)
		}
		if err := c.references.check(id, &change.Policy, now); err != nil {
			return &conflictError{id, err}
		}
		if exists && keepUsage {
			return change.Policy.checkKeepsUsage(index.byID[id])
		}
	}
	return nil
}

func (c *Catalog) resolveAssign(change *Change, policy *Policy, now limiter.Micros) error {
	if err := policy.accepts(change.Overrides, change.From); err != nil {
		return err
	}
	if err := c.assignments.checkSubnetCount(change, now); err != nil || !change.KeepFrom {
		return err
	}
	change.KeepFrom = false
	var replaced pair
	replaced.read(c.assignments.get(change.getName()), now)
	if change.For != 0 {
		// Only the date of the replaced assignment is copied. Lookups inherit that of a hidden one.
		change.NoFrom = replaced.temporary.noFrom
		if policy.anchorable() {
			change.From = replaced.temporary.from
		}
		return nil
	}
	change.From = replaced.permanent.from
	if change.From == 0 {
		change.From = c.findBillingDate(change, now)
	}
	if err := policy.accepts(nil, change.From); err != nil {
		return fmt.Errorf("cannot keep the billing date %s, because %w: add FROM none to remove the date", change.From, err)
	}
	return nil
}

// findBillingDate returns the date that is in force for the scope of change, or 0.
func (c *Catalog) findBillingDate(change *Change, now limiter.Micros) calendar.Date {
	values := make([][]byte, 0, typicalNetworkMatches)
	if change.Network.IsValid() {
		for _, supernet := range c.assignments.findSupernets(change.Key, change.Network) {
			values = append(values, supernet.value)
		}
	}
	if change.Prefix {
		for _, value := range c.assignments.prefixes(change.Key) {
			values = append(values, value)
		}
	} else {
		for _, value := range c.assignments.matches(change.Key) {
			values = append(values, value)
		}
	}
	var p pair
	for _, value := range values {
		p.read(value, now)
		for _, a := range [...]*assignment{&p.temporary, &p.permanent} {
			if a.policy != 0 && a.definesDate() {
				return a.from
			}
		}
	}
	return 0
}

// checkKeepsUsage returns an error if replacing old with p would restart the usage of a label whose window is a day
// or longer. A label may be removed, and a shadow limit may become a real one.
func (p *Policy) checkKeepsUsage(old *Policy) error {
	for i := range old.Limits {
		before := &old.Limits[i]
		after := p.Find(before.Label)
		if after == nil || before.Window.Period == calendar.None && before.Window.Length < limiter.Day {
			continue
		}
		var difference string
		switch changedVariants := before.Variant ^ after.Variant; {
		case after.Algorithm != before.Algorithm:
			difference = "its algorithm changes"
		case !after.Window.HasSameBoundaries(&before.Window):
			difference = "its window, TZ or FROM changes"
		case changedVariants&limiter.Global != 0:
			difference = "it gains or loses GLOBAL"
		case changedVariants&limiter.OwnCost != 0:
			difference = "it gains or loses COST"
		case changedVariants&after.Variant&limiter.Shadow != 0:
			difference = "it becomes SHADOW"
		default:
			continue
		}
		return fmt.Errorf("the usage of limit '%s' would restart at 0 for every key, because %s: "+
			"add RESETUSAGE as the final option to permit that", before.Label, difference)
	}
	return nil
}
