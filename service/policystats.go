package service

import (
	"iter"
	"maps"
	"sync"
	"sync/atomic"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
)

// LimitCounters counts the checks that one limit has seen.
type LimitCounters struct {
	// NearLimit counts those of the allowed that left over 80% used. Denied counts, for a
	// shadow limit, the calls that it would have denied.
	Allowed, NearLimit, Denied atomic.Uint64
}

// tally holds counts back while they are for the same limit, so that a run of its checks writes
// to shared memory once.
type tally struct {
	counters                   *LimitCounters
	allowed, nearLimit, denied uint64
}

// count adds a limit's own result in a call that was allowed or denied as a whole.
func (t *tally) count(c *LimitCounters, result *limiter.Result, callAllowed bool) {
	if c != t.counters {
		t.flush()
		t.counters = c
	}
	switch {
	case !result.Allowed:
		t.denied++
	case callAllowed:
		t.allowed++
		if 5*result.Remaining < result.Limit {
			t.nearLimit++
		}
	}
}

func (t *tally) flush() {
	if t.allowed > 0 {
		t.counters.Allowed.Add(t.allowed)
	}
	if t.nearLimit > 0 {
		t.counters.NearLimit.Add(t.nearLimit)
	}
	if t.denied > 0 {
		t.counters.Denied.Add(t.denied)
	}
	*t = tally{}
}

// policyStats is the counters of one definition of a policy, in the order of its limits. It is immutable.
type policyStats struct {
	policy     *policy.Policy
	limits     []*LimitCounters
	hasShadows bool
}

// policyRegistry finds a policy's counters without a lock, except the first time after it has changed.
// It holds only the policies that exist, which bounds the number of series.
type policyRegistry struct {
	// byName is replaced, never changed.
	byName    atomic.Pointer[map[string]*policyStats]
	replacing sync.Mutex
}

func (r *policyRegistry) all() map[string]*policyStats {
	if byName := r.byName.Load(); byName != nil {
		return *byName
	}
	return nil
}

func (r *policyRegistry) of(p *policy.Policy) *policyStats {
	if stats := r.all()[p.Name]; stats != nil && stats.policy == p {
		return stats
	}
	stats := &policyStats{policy: p}
	r.replace(func(byName map[string]*policyStats) {
		for i := range p.Limits {
			l := &p.Limits[i]
			stats.limits = append(stats.limits, byName[p.Name].countersFor(l))
			stats.hasShadows = stats.hasShadows || l.Variant&limiter.Shadow != 0
		}
		byName[p.Name] = stats
	})
	return stats
}

// countersFor returns the counters that a limit had in this earlier definition, or new ones.
func (s *policyStats) countersFor(l *policy.Limit) *LimitCounters {
	for i := 0; s != nil && i < len(s.limits); i++ {
		if earlier := &s.policy.Limits[i]; earlier.Label == l.Label && (earlier.Variant^l.Variant)&limiter.Shadow == 0 {
			return s.limits[i]
		}
	}
	return new(LimitCounters)
}

func (r *policyRegistry) replace(change func(map[string]*policyStats)) {
	r.replacing.Lock()
	defer r.replacing.Unlock()
	next := map[string]*policyStats{}
	maps.Copy(next, r.all())
	change(next)
	r.byName.Store(&next)
}

// forgetDeletedPolicies drops the counters of policies that no longer exist.
func (s *Service) forgetDeletedPolicies() {
	catalog := s.config.Node.Local().Policies()
	deleted := func(name string, _ *policyStats) bool { return catalog.Policy([]byte(name)) == nil }
	for name := range s.policyStats.all() {
		if deleted(name, nil) {
			s.policyStats.replace(func(byName map[string]*policyStats) { maps.DeleteFunc(byName, deleted) })
			return
		}
	}
}

// PolicyLimit is one limit of one policy, and what this node has counted for it.
type PolicyLimit struct {
	Policy, Label string
	Shadow        bool
	*LimitCounters
}

// PolicyLimits yields every limit of every policy.
func (s *Service) PolicyLimits() iter.Seq[PolicyLimit] {
	return func(yield func(PolicyLimit) bool) {
		catalog := s.config.Node.Local().Policies()
		for _, name := range catalog.Names() {
			p := catalog.Policy([]byte(name))
			for i := 0; p != nil && i < len(p.Limits); i++ {
				l := &p.Limits[i]
				if !yield(PolicyLimit{name, l.Label, l.Variant&limiter.Shadow != 0, s.policyStats.of(p).limits[i]}) {
					return
				}
			}
		}
	}
}

// PolicyCounts returns how many keys and prefixes have assignments, and how many are banned.
func (s *Service) PolicyCounts() (assigned, banned int) {
	return s.config.Node.Local().Policies().Counts()
}
