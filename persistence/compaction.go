package persistence

import (
	"cmp"
	"time"

	"github.com/limitkv/limitkv/internal/fault"
)

const (
	// A log may grow to eight times its snapshot, which keeps snapshots to a few percent of
	// the work, within these bounds. The upper one is some seconds of replay at start-up.
	minLogBytes = 8 << 20
	maxLogBytes = 256 << 20
	// After tidyEvery, a snapshot is also taken if it would halve the room in use.
	tidyEvery    = 30 * time.Second
	minTidyBytes = 1 << 20
	// backOff is the pause after a failure, since a snapshot on a full disk is work for nothing.
	backOff = 5 * time.Second
)

// Compaction decides when a log should be replaced by a snapshot, so that disk use follows
// live keys and not traffic. Sizes of the log are running totals.
type Compaction struct {
	// EveryBytes, if set, is how much the log grows between snapshots, whatever their size.
	EveryBytes int64

	logBytes, snapshotBytes int64
	records                 int
	done, failed            time.Time
}

// Due reports whether it is time for a snapshot.
func (c *Compaction) Due(logBytes int64, records int) bool {
	grown := logBytes - c.logBytes
	if time.Since(c.failed) < backOff {
		return false
	}
	usual := max(minLogBytes, min(8*c.snapshotBytes, maxLogBytes), c.snapshotBytes/2)
	if grown >= fault.CompactBytes(cmp.Or(c.EveryBytes, usual)) {
		return true
	}
	return time.Since(c.done) >= tidyEvery && grown+c.snapshotBytes >= minTidyBytes &&
		(grown > c.snapshotBytes || records < c.records/2)
}

// Done notes a snapshot, and the log and the records as they were just before it.
func (c *Compaction) Done(logBytes, snapshotBytes int64, records int) {
	*c = Compaction{EveryBytes: c.EveryBytes, logBytes: logBytes, snapshotBytes: snapshotBytes, records: records, done: time.Now()}
}

// Failed notes that a snapshot could not be written.
func (c *Compaction) Failed() { c.failed = time.Now() }
