package cluster

import (
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/background"
)

// Replicas check each other by taking digests of their live state at common log indexes. They need
// no message to agree on those: each takes one after the first entry of every period of the log's
// own time. A replica doubles its period until the work is at most a percent of it. Every boundary
// of a longer period is also one of a shorter, so replicas of different speeds still share indexes.

const (
	minDigestPeriod = 8 * limiter.Second
	// idleDigestInterval is how often the leader of a cluster without writes commits an empty entry, to trigger a digest.
	idleDigestInterval = 60 * limiter.Second
	periodPerWork      = 100
	// keptDigests leaves a common index between replicas whose periods differ up to eightfold.
	keptDigests = 8
)

// Digest is a hash of a replica's live state after one entry.
type Digest struct{ Index, Sum uint64 }

// digester takes a state machine's digests in the background. Only latest and scanning may be used from
// another goroutine than the state machine's.
type digester struct {
	// taken is replaced, never changed.
	taken atomic.Pointer[takenDigests]
	// running is closed when the latest scan has ended, and hurry makes that scan stop pausing.
	running chan struct{}
	hurry   atomic.Bool
	// scanning is set while the engine has no cut to spare for a snapshot.
	scanning atomic.Bool
}

type takenDigests struct {
	digests []Digest
	// lastWork is how long the last one took, without its rests. work is the smaller of that and the
	// one before, so that a paused process does not put off the next digest for hours.
	work, lastWork time.Duration
	ended          time.Time
}

func (d *digester) load() takenDigests {
	if taken := d.taken.Load(); taken != nil {
		return *taken
	}
	return takenDigests{}
}

func (d *digester) latest() []Digest { return d.load().digests }

func digestPeriod(work time.Duration) limiter.Micros {
	period := minDigestPeriod
	for period < periodPerWork*limiter.Micros(work.Microseconds()) {
		period *= 2
	}
	return period
}

// consider starts a digest if the entry at index, which found the engine at the time before, began a period.
func (d *digester) consider(e *engine.Engine, index uint64, before limiter.Micros) {
	last := d.load()
	period := digestPeriod(last.work)
	// The log's time runs far ahead of real time while a replica catches up.
	if e.Now()/period == before/period || time.Since(last.ended) < periodPerWork/2*last.work {
		return
	}
	cut := e.TryCut()
	if cut == nil {
		return // A snapshot or the last digest is still being taken.
	}
	d.finish()
	done := make(chan struct{})
	d.running = done
	d.scanning.Store(true)
	go func() {
		defer close(done)
		defer d.scanning.Store(false)
		d.scan(cut, index)
	}()
}

func (d *digester) scan(cut *engine.Cut, index uint64) {
	began, rest := time.Now(), background.Pacer()
	var rested time.Duration
	sum, _ := cut.ScanDigest(func([]byte) error { // Only this function could fail.
		if !d.hurry.Load() {
			stopped := time.Now()
			rest()
			rested += time.Since(stopped)
		}
		return nil
	})
	last, took := d.load(), time.Since(began)-rested
	earlier := last.digests
	digest := Digest{index, sum ^ uint64(cut.WallOffset) ^ uint64(cut.Version)<<56}
	d.taken.Store(&takenDigests{
		digests: slices.Concat(earlier[max(0, len(earlier)+1-keptDigests):], []Digest{digest}),
		work:    min(took, last.lastWork), lastWork: took, ended: time.Now(),
	})
}

// finish returns when no scan is running.
func (d *digester) finish() {
	if d.running != nil {
		d.hurry.Store(true)
		<-d.running
		d.hurry.Store(false)
	}
}

// divergedKey is where the stable store keeps the index at which the replica was found to differ.
const divergedKey = "limitkv-diverged"

// digestComparer takes this node out of Raft if its digest differs from a majority's. That lasts
// until its data directory is emptied, since its log or its snapshot may be what is wrong.
type digestComparer struct {
	server *raftServer
	peers  *peerSet
	own    func() []Digest
	// warned is the last index at which a difference without a majority was logged.
	warned uint64
}

// load keeps a node out that had diverged before it was restarted.
func (c *digestComparer) load() error {
	index, err := c.server.storage.GetUint64([]byte(divergedKey))
	if err != nil && err.Error() != "not found" { // Raft's stores have no other way to say so.
		return err
	}
	if index != 0 {
		c.withdraw(index)
	}
	return nil
}

func (c *digestComparer) compare() {
	if c.server.diverged.Load() {
		return
	}
	voters := c.server.voters()
	reports := slices.DeleteFunc(c.peers.reportsOf(voters), func(r *Report) bool { return r.Diverged })
	for _, own := range c.own() {
		switch against := largestDissent(own, reports); {
		case isMajority(against, len(voters)):
			c.withdraw(own.Index)
			_ = c.server.storage.SetUint64([]byte(divergedKey), own.Index) // A Storage's writes never fail.
			return
		case against > 0 && own.Index > c.warned:
			c.warned = own.Index
			slog.Warn("another replica's state differs from this one's", "index", own.Index)
		}
	}
}

func (c *digestComparer) withdraw(index uint64) {
	c.server.diverged.Store(true)
	slog.Error("this replica's state differs from the majority's, so it no longer votes or serves reads: "+
		"stop it, empty its data directory and start it again", "index", index)
}

// largestDissent returns the most reports that agree with each other, and not with own, at its index.
func largestDissent(own Digest, reports []*Report) (most int) {
	counts := map[uint64]int{}
	for _, report := range reports {
		for _, theirs := range report.Digests {
			if theirs.Index == own.Index && theirs.Sum != own.Sum {
				counts[theirs.Sum]++
				most = max(most, counts[theirs.Sum])
			}
		}
	}
	return most
}
