package service

import (
	"bytes"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
)

// Assignments looks up assignments for a front end whose ops have their own rules unless an
// assignment replaces them. It is valid for one request.
type Assignments struct {
	catalog *policy.Catalog
	now     limiter.Micros
}

// LocalAssignments returns this node's assignments without waiting. They may be stale.
func (s *Service) LocalAssignments() Assignments {
	return Assignments{s.config.Node.Local().Policies(), s.config.Clock.Now()}
}

// AwaitAssignments returns assignments that are as current as those that Execute applies.
// If the status is not limiter.OK, it returns the local ones.
func (s *Service) AwaitAssignments() (Assignments, limiter.Status) {
	e, status := s.engineWithPolicies(0)
	if status != limiter.OK {
		return s.LocalAssignments(), status
	}
	return Assignments{e.Policies(), s.config.Clock.Now()}, limiter.OK
}

// FindPlan returns the plan in force for key. Its Policy is nil if key has no assignment, or if the
// assignment's own key or prefix does not start with namespace.
func (a Assignments) FindPlan(key, namespace []byte) (plan policy.Plan) {
	if !a.catalog.Plan(key, a.now, &plan) || !bytes.HasPrefix(plan.Key, namespace) {
		return policy.Plan{}
	}
	return plan
}

// GetAllowPlan returns the plan without limits, under which only a ban denies an op.
func (a Assignments) GetAllowPlan() policy.Plan {
	return policy.Plan{Policy: a.catalog.Policy([]byte(policy.Allow))}
}

// HasBans reports whether any key may be banned.
func (a Assignments) HasBans() bool { return a.catalog.HasBans() }

// IsBanned reports whether a ban covers key.
func (a Assignments) IsBanned(key []byte) bool {
	return a.HasBans() && a.catalog.Ban(key, a.now).Left != 0
}
