package cluster

// LeaderPolicyRevision returns the policy revision in the latest report of the other cluster's leader.
// available is false if no leader with a quorum has reported within staleAfter.
func (r *Remote) LeaderPolicyRevision() (revision uint64, available bool) {
	report := r.knownLeader().remote.fresh()
	if report == nil || report.NoQuorum {
		return 0, false
	}
	return report.PolicyRevision, true
}
