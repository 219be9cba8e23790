package cluster

import (
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/clock"
)

// maxResumeDelay bounds the age of the wall time that the clock is set to. A goroutine that was
// descheduled in between would start the cluster behind, and its next start would jump ahead.
const maxResumeDelay = 10 * limiter.Millisecond

// timekeeper keeps this node's steady clock at the cluster's time, so that a new leader goes on
// where the last one stopped. On the leader it also keeps the cluster's wall time at the median of
// the voters' wall clocks, which one wrong machine cannot move.
type timekeeper struct {
	clock   *clock.Clock
	machine *stateMachine
	server  *raftServer
	peers   *peerSet
	// setOffset commits a wall offset, and reports whether that worked.
	setOffset func(limiter.Micros) bool
	// known is true once the clock has the cluster's time.
	known atomic.Bool
}

// follow takes the time from the leader's report, or from anyone's until this node has it.
func (t *timekeeper) follow(report *Report, earliest limiter.Micros, fromLeader bool) {
	if report.Time != 0 && (fromLeader || !t.known.Load()) {
		t.clock.Follow(report.Time, earliest)
		t.known.Store(true)
	}
}

// lead makes this node's time the cluster's. If no voter knew the time, the whole cluster has just
// started, and the wall clocks say how long it was down.
func (t *timekeeper) lead() {
	stored := t.machine.engine()
	if t.known.Load() {
		t.clock.AtLeast(stored.Now())
		return
	}
	t.saveDowntimeBackup(stored)
	for prompt := false; !prompt; {
		began := t.clock.Elapsed()
		wall, _ := t.medianWall()
		t.clock.Resume(stored.Now(), stored.WallOffset(), wall)
		prompt = t.clock.Elapsed()-began < maxResumeDelay
	}
	t.known.Store(true)
	t.steer()
}

// downtimeBackupStorage is a Storage that has a data directory.
type downtimeBackupStorage interface {
	SaveDowntimeBackup(e *engine.Engine, downtime limiter.Micros) error
}

// SaveDowntimeBackup implements downtimeBackupStorage.
func (s diskStorage) SaveDowntimeBackup(e *engine.Engine, downtime limiter.Micros) error {
	return s.dir.SaveDowntimeBackup(e, downtime)
}

// saveDowntimeBackup saves the state before the wall clocks advance it by a long downtime. A failure does
// not stop the election, because a leader that does not serve would block the other voters.
func (t *timekeeper) saveDowntimeBackup(stored *engine.Engine) {
	storage, ok := t.server.storage.(downtimeBackupStorage)
	if !ok {
		return
	}
	wall, _ := t.medianWall()
	if err := storage.SaveDowntimeBackup(stored, t.clock.GetUnverifiedDowntime(stored.Now(), stored.WallOffset(), wall)); err != nil {
		slog.Error("starting without a backup of the previous state", "error", err)
	}
}

// steer moves the cluster's wall time towards the voters' median. Only the leader calls it.
func (t *timekeeper) steer() {
	wall, ofMajority := t.medianWall()
	if !ofMajority {
		return
	}
	old := t.machine.engine().WallOffset()
	offset, due := t.clock.Steer(wall, old)
	if !due {
		return
	}
	if committed := t.setOffset(offset); committed {
		slog.Warn("corrected the cluster's wall time to the voters' median", "by", time.Duration(offset-old)*time.Microsecond)
	}
}

// medianWall returns the median of the voters' wall clocks, the earlier if there are two, and whether
// a majority went into it. A voter that is down counts with its last reading, moved on by the time
// since, so that its absence does not leave a wrong clock in the middle. A reading is only as
// exact as its poll was quick, so it counts as the possible value that is nearest to this node's own.
func (t *timekeeper) medianWall() (wall limiter.Micros, ofMajority bool) {
	voters, own, now := t.server.voters(), t.clock.Wall(), t.clock.Elapsed()
	walls := []limiter.Micros{own}
	for _, voter := range voters {
		if last := t.peers.lastOf(voter); last != nil && last.Wall != 0 {
			walls = append(walls, min(max(own, last.Wall+now-last.latest), last.Wall+now-last.earliest))
		}
	}
	return lowerMedian(walls), isMajority(len(walls), len(voters))
}
