package shard

import (
	"math"
	"sync/atomic"
	"time"
)

// Every node of a shard other than main bounds the staleness of its own policy catalog. It already
// polls main's leader for its status every 500 ms, and that status has the policy revision. At most
// 400 ms after a poll, the node requires that revision: until its catalog has it, requests wait and
// then get NOLEADER. While main has no reachable leader, no revision is required.

const (
	// revisionSampleInterval is the interval of sampleMainRevision.
	revisionSampleInterval = 100 * time.Millisecond
	// revisionSampleCount samples span the 300 ms that replication may take before it delays a request.
	revisionSampleCount = 4
	// maxMissedSamples keeps the required revision in force during a leader election of main.
	maxMissedSamples = 10
)

// revisionReporter is implemented by a Remote that knows the policy revision of its cluster's leader.
type revisionReporter interface {
	LeaderPolicyRevision() (revision uint64, available bool)
}

// stalenessBound is the policy revision that this node must have to serve requests.
type stalenessBound struct {
	requiredRevision atomic.Uint64
	// initialized is set once main has reported a revision, or has missed maxMissedSamples. Until then a
	// restarted node cannot know how stale its catalog is.
	initialized atomic.Bool

	// Only the goroutine that calls sampleMainRevision uses the remaining fields.
	// samples has main's latest revisions, oldest first, and is empty while main is unavailable.
	samples           []uint64
	missedSampleCount int
}

// getRequiredRevision returns the required revision for a node with the layout l, which may be nil.
func (b *stalenessBound) getRequiredRevision(l *layout) uint64 {
	switch {
	case l == nil || l.Self == keeperID:
		return 0
	case !b.initialized.Load():
		return math.MaxUint64
	}
	return b.requiredRevision.Load()
}

// addSample records main's revision, or that main is unavailable.
func (b *stalenessBound) addSample(revision uint64, available bool) {
	if !available {
		b.missedSampleCount++
		if b.missedSampleCount > maxMissedSamples {
			b.samples = b.samples[:0]
			b.requiredRevision.Store(0)
			b.initialized.Store(true)
		}
		if len(b.samples) == 0 {
			return
		}
		revision = b.samples[len(b.samples)-1]
	} else {
		b.missedSampleCount = 0
	}
	if len(b.samples) == revisionSampleCount {
		b.samples = append(b.samples[:0], b.samples[1:]...)
	}
	b.samples = append(b.samples, revision)
	// The revision decreases if main is restored from older data.
	b.requiredRevision.Store(min(b.samples[0], revision))
	b.initialized.Store(true)
}

// sampleMainRevision updates the staleness bound. It runs on every node.
func (r *Router) sampleMainRevision() {
	l := r.current()
	if l == nil || l.Self == keeperID {
		return
	}
	var revision uint64
	var available bool
	if main, ok := l.keeper().Group.(revisionReporter); ok {
		revision, available = main.LeaderPolicyRevision()
	}
	r.staleness.addSample(revision, available)
}
