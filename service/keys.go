package service

import (
	"log/slog"
	"slices"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
	"github.com/limitkv/limitkv/internal/background"
)

// View reads the policies, and the keys of this node's own shard. It shows every write that was
// acknowledged there before it was made.
type View struct {
	engine *engine.Engine
	now    limiter.Micros
}

// View waits until this node has those writes, and policies of at least a Batch's Revision.
func (s *Service) View(revision uint64) (View, error) {
	e, status := s.read(revision)
	if status != limiter.OK {
		return View{}, StatusError(status)
	}
	return View{e, s.config.Clock.Now()}, nil
}

// Usage describes a live limiter or pool, in a form that can be sent to another node.
type Usage struct {
	limiter.Usage
	// Listed has those of a pool's leases that end first, and Unlisted counts the others.
	Listed   []limiter.Lease
	Unlisted int
}

// UsagesIn describes all that is live under a key in one engine, with up to so many leases. A pool comes last.
func UsagesIn(e *engine.Engine, key []byte, now limiter.Micros, leases int) (usages []Usage) {
	for _, found := range e.Inspect(key, now) {
		u := Usage{Usage: found}
		for lease := range found.AllLeases() {
			if len(u.Listed) == leases {
				break
			}
			u.Listed = append(u.Listed, lease)
		}
		u.Unlisted = found.LeaseCount() - len(u.Listed)
		usages = append(usages, u)
	}
	return usages
}

// Usages describes all that is live under a key, whichever shard has it, without listing leases.
func (s *Service) Usages(key []byte) ([]Usage, error) {
	if err := validateKeys(key); err != nil {
		return nil, err
	}
	return s.Shards().Usages(key, 0)
}

// CountLive returns how many of some keys have anything live.
func (s *Service) CountLive(keys [][]byte) (live int, err error) {
	if err := validateKeys(keys...); err != nil {
		return 0, err
	}
	// Without shards, one view serves for all the keys.
	var view View
	if s.config.Node.Local().Ownership() == nil {
		if view, err = s.View(0); err != nil {
			return 0, err
		}
	}
	for _, key := range keys {
		var usages []Usage
		if view.engine != nil && view.engine.Ownership() == nil {
			usages = UsagesIn(view.engine, key, view.now, 0)
		} else if usages, err = s.Usages(key); err != nil {
			return 0, err
		}
		live += min(len(usages), 1)
	}
	return live, nil
}

// CountKeys counts an engine's live keys, without holding up checks.
func CountKeys(e *engine.Engine, now limiter.Micros) (keys int) {
	View{e, now}.Scan(0, func([]byte) { keys++ }, func() bool { return false })
	return keys
}

// CountKeys counts the live keys.
func (v View) CountKeys() int { return CountKeys(v.engine, v.now) }

// Policies returns the policies, assignments and bans, for looking at only.
func (v View) Policies() *policy.Catalog { return v.engine.Policies() }

// ScanAssignments is the catalog's Scan at the view's time.
func (v View) ScanAssignments(cursor, count int, visit func(*policy.Change)) (next int) {
	return v.Policies().Scan(cursor, count, v.now, visit)
}

// Scan visits live keys from a cursor on, until there are no more or enough says so. The first
// cursor is 0, and so is the one after the last key. A key is valid only during its visit.
func (v View) Scan(cursor int, visit func(key []byte), enough func() bool) (next int) {
	for rest := background.Pacer(); ; rest() {
		cursor = v.engine.Keys(cursor, v.now, visit)
		if cursor == 0 || enough() {
			return cursor
		}
	}
}

// KeyReport is all that decides a key's calls.
type KeyReport struct {
	Ban policy.BanStatus
	// Assignments has the assignment that is in force, with what it inherits, and then those that it hides.
	Assignments []policy.Change
	// Usages has the limit and burst that are in force for each limiter of the key's policy.
	Usages []Usage
	// Labels has, for each usage, the label of the plan's limit that counts there, or nothing.
	Labels []string
}

// maxListedLeases keeps the description of a pool to about a megabyte.
const maxListedLeases = 10_000

// Inspect says why a key's calls are allowed or denied. revision is a Batch's.
func (s *Service) Inspect(key []byte, revision uint64) (report KeyReport, err error) {
	if err := validateKeys(key); err != nil {
		return report, err
	}
	if report.Usages, err = s.Shards().Usages(key, maxListedLeases); err != nil {
		return report, err
	}
	// These are the policies that a check would use, so another shard's key does not wait for this one.
	e, status := s.engineWithPolicies(revision)
	if status != limiter.OK {
		return report, StatusError(status)
	}
	v := View{e, s.config.Clock.Now()}
	report.Ban = v.Policies().Ban(key, v.now)
	report.Labels = make([]string, len(report.Usages))
	var plan policy.Plan
	report.Assignments = v.Policies().FindAssignments(key, v.now, &plan)
	if plan.Policy == nil {
		return report, nil
	}
	for u := range report.Usages {
		live := limiter.Op{Rule: s.ruleOf(&report.Usages[u])}
		for i := range plan.Policy.Limits {
			var planned limiter.Op
			var l policy.Limit
			plan.SetLimit(&l, i)
			s.setRule(&planned.Rule, &l, s.Time())
			if !planned.SameLimiter(&live) {
				continue
			}
			report.Labels[u] = l.Label
			if err := s.applyRuleToUsage(&report.Usages[u], key, &planned.Rule); err != nil {
				return report, err
			}
		}
	}
	return report, nil
}

// applyRuleToUsage makes u describe its limiter under rule. A limiter stores the limit and burst of its last write,
// which an assignment or a policy may have changed since.
func (s *Service) applyRuleToUsage(u *Usage, key []byte, rule *limiter.Rule) error {
	if u.Limit == rule.Limit && u.Capacity == rule.Capacity {
		return nil
	}
	u.Limit = rule.Limit
	u.Capacity = rule.Capacity
	if !rule.Algorithm.IsBucket() || rule.Limit == 0 {
		return nil
	}
	// A bucket's reset time depends on its limit. The peek bypasses bans and statistics.
	peek := engine.Batch{Ops: []limiter.Op{{Kind: limiter.Peek, Key: key, Rule: *rule, Cost: 1}}}
	s.config.Node.Execute(&peek)
	if status := peek.Results[0].Status; status != limiter.OK {
		return StatusError(status)
	}
	if u.Locked == 0 {
		u.Reset = peek.Results[0].Reset
	}
	return nil
}

// Reset forgets everything under some keys, so many at a time, and returns how many of them existed.
// caller is the address to log.
func (s *Service) Reset(caller string, keys [][]byte, atOnce int) (existed int, err error) {
	if err := validateKeys(keys...); err != nil {
		return 0, err
	}
	b := s.Batch()
	defer s.Release(b)
	for some := range slices.Chunk(keys, atOnce) {
		b.Reset()
		b.Caller = caller
		for _, key := range some {
			b.Add(limiter.Reset).Key = key
		}
		s.Execute(b)
		for _, result := range b.Results {
			if result.Allowed {
				existed++
			}
		}
		if err := b.Err(0, len(some)); err != nil && existed == 0 {
			return 0, err
		} else if err != nil {
			return 0, StatusError(limiter.Uncertain)
		}
	}
	return existed, nil
}

// Flush forgets all usage, and keeps policies, assignments and bans. caller is the address to log.
func (s *Service) Flush(caller string) error {
	b := s.Batch()
	defer s.Release(b)
	b.Add(limiter.Flush)
	s.Execute(b)
	err := b.Err(0, 1)
	s.Audit(caller, "flush", err)
	if err != nil {
		slog.Warn("a flush of all keys failed", "caller", caller, "error", err)
		return err
	}
	slog.Warn("all keys were flushed", "caller", caller)
	s.config.Memory.Freed()
	return nil
}
