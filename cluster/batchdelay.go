package cluster

import (
	"slices"
	"time"
)

const (
	// minDelayedCalls is the fewest callers that are worth waiting for.
	minDelayedCalls = 8
	// recentBatches is how far back the delay looks. One batch says little on a busy machine.
	recentBatches = 4
	// The delay is suspended once it has been in vain maxMisses times more often than not. Each
	// suspension lasts twice as many batches as the last, less those that have paid off since.
	maxMisses                    = 8
	minSuspension, maxSuspension = 32, 1024
	// maxBatchDelay keeps one slow commit, such as a failover's, from delaying the next.
	maxBatchDelay = 10 * time.Millisecond
)

// batchDelay decides whether the proposer waits for more calls before it sends its next batch.
//
// Busy connections call again as soon as they are answered. Left alone they would split into
// groups that take turns, each waiting out the others' commits. So the proposer waits for as many
// callers as it has lately had at once, up to as long as a recent commit took. Callers that arrive
// on their own schedule gain nothing from that, so the delay is suspended when it does not pay off.
type batchDelay struct {
	// expected is how many calls the next batch should have, or 0 if it is not to wait.
	expected int
	// limit is the longest that it waits for them.
	limit time.Duration
	// returning is how many of the expected calls were not yet queued.
	returning int
	// misses counts up to maxMisses, and suspended down from suspension.
	misses, suspended, suspension int

	// callers and took have, for each recent batch, the calls in it or queued behind it, and the
	// length of its commit. The next batch takes the place of the oldest.
	callers [recentBatches]int
	took    [recentBatches]time.Duration
	oldest  int
}

// sentBatch is what the delay learns from a batch.
type sentBatch struct {
	// queued is how many calls came while the batch was out.
	calls, queued int
	// gathered is the time from the last batch's leaving until this one's, and took the length of its commit.
	gathered, took time.Duration
}

// paidOff reports whether the callers that a batch waited for came, and the calls then ceased, as
// they do when every caller is in the batch.
func (d *batchDelay) paidOff(b sentBatch) bool {
	ceased := 2*time.Duration(b.queued)*b.gathered <= time.Duration(b.calls)*b.took
	return d.expected-b.calls <= d.returning/4 && ceased
}

// answered sets the delay of the batch after b.
func (d *batchDelay) answered(b sentBatch) {
	switch {
	case d.expected == 0:
	case d.paidOff(b):
		d.misses, d.suspension = max(0, d.misses-1), max(0, d.suspension-1)
	case d.misses+1 < maxMisses:
		d.misses++
	default:
		d.suspension = max(minSuspension, min(2*d.suspension, maxSuspension))
		d.misses, d.suspended = 0, d.suspension
	}
	d.callers[d.oldest], d.took[d.oldest] = b.calls+b.queued, b.took
	d.oldest = (d.oldest + 1) % recentBatches
	callers := slices.Max(d.callers[:])
	if d.suspended > 0 || callers < minDelayedCalls {
		d.expected, d.suspended = 0, max(0, d.suspended-1)
		return
	}
	d.expected, d.returning, d.limit = callers, callers-b.queued, min(slices.Max(d.took[:]), maxBatchDelay)
}
