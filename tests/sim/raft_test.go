package sim

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
	"github.com/limitkv/limitkv/internal/fault"
	"github.com/limitkv/limitkv/tests/workload"
)

var (
	errNoCatchUp        = errors.New("a follower does not catch up with an idle leader")
	errIncompleteLeader = errors.New("a node that lacks committed entries was elected")
)

var (
	leadAfterSnapshot        = kind{"node catches up by snapshot, leads and is partitioned", 0, leadAfterSnapshotInstall}
	restoreWithLaggingVoters = kind{"directory is restored while other voters lag", workload.Outage, restoreVoterIntoLaggingMajority}
)

// raftFaults target snapshot installation, delayed messages and elections. They apply to one cluster of any size.
var raftFaults = []kind{
	leadAfterSnapshot,
	{"snapshot conflicts with a deposed leader's log", 0, installOverConflictingLog},
	{"crash during install over a conflicting log", 0, crashDuringConflictingInstall},
	{"partition leader with a minority", workload.Sudden, func(w *world, c cast) { w.partitionMinority(c) }},
	{"partition with one node on both sides", workload.Sudden | workload.Outage, partitionAroundFollower},
	{"partition random directed links", workload.Sudden | workload.Outage, cutRandomStreams},
	{"messages of old terms arrive late and reordered", 0, delayMessagesAcrossTerms},
	{"directory is restored from an older copy", 0, restoreOlderCopy},
	restoreWithLaggingVoters,
}

// logBounds describes what a disk holds.
type logBounds struct{ firstIndex, lastIndex, snapshotIndex uint64 }

func (c *contents) getLogBounds() logBounds {
	bounds := logBounds{firstIndex: c.first, lastIndex: c.last}
	if c.snapshot != nil {
		bounds.snapshotIndex = c.snapshot.meta.Index
	}
	bounds.lastIndex = max(bounds.lastIndex, bounds.snapshotIndex)
	return bounds
}

func (m *machine) readLogBounds() (bounds logBounds) {
	running := m.use(func(p *process) {
		defer p.disk.lock().Unlock()
		bounds = p.disk.getLogBounds()
	})
	if !running {
		return m.contents.getLogBounds()
	}
	return bounds
}

// pauseClients stops all client traffic until resume is called.
func (w *world) pauseClients() (resume func()) {
	resumeLoad := w.load.Pause()
	w.side.paused.Store(true)
	return func() {
		w.side.paused.Store(false)
		resumeLoad()
	}
}

// commitPadding tries to commit entryCount log entries of about 1 KiB, which affect no client.
func (m *machine) commitPadding(entryCount int) {
	for range entryCount {
		_, _ = m.change(&policy.Change{Verb: policy.Ban, Key: bytes.Repeat([]byte("x"), limiter.MaxKeyBytes)})
	}
}

// waitForLeader returns the first of candidates to lead.
func (w *world) waitForLeader(candidates []*machine) *machine {
	index := -1
	w.await("a leader is elected", func() bool {
		index = slices.IndexFunc(candidates, (*machine).isLeader)
		return index >= 0
	})
	return candidates[max(index, 0)]
}

func (m *machine) isLeader() (leads bool) {
	m.use(func(p *process) { leads = p.node.Leads() })
	return leads
}

// compactBeyond commits entries until follower can catch up with leader only by snapshot.
func (w *world) compactBeyond(leader, follower *machine) {
	w.await(leader.id+" has compacted its log", func() bool {
		leader.commitPadding(16)
		return leader.readLogBounds().firstIndex > follower.readLogBounds().lastIndex+1
	})
}

// pollUntil evaluates condition every interval, and reports whether it became true within timeout.
func pollUntil(interval, timeout time.Duration, condition func() bool) bool {
	for deadline := time.Now().Add(timeout); time.Now().Before(deadline); time.Sleep(interval) {
		if condition() {
			return true
		}
	}
	return false
}

// leadAfterSnapshotInstall leaves a node with a snapshot and one uncommitted entry, so that the next leader's
// PrevLogEntry is only in that snapshot (hashicorp/raft#741). Clients are paused, because a later snapshot would hide the bug.
func leadAfterSnapshotInstall(w *world, c cast) {
	const (
		compactionDelay = 120 * time.Millisecond
		catchUpTimeout  = 5 * time.Second
	)
	defer w.pauseClients()()
	c.follower.kill()
	w.compactBeyond(c.leader, c.follower)
	w.await("the leader's log ends at its snapshot", func() bool {
		c.leader.commitPadding(12)
		time.Sleep(compactionDelay)
		bounds := c.leader.readLogBounds()
		return bounds.snapshotIndex == bounds.lastIndex
	})
	c.follower.start()
	w.await(c.follower.id+" is ready", func() bool { return c.follower.status().Ready })

	// The partition begins after the new leader has stored its first entry, and before it has sent it.
	lastIndex := c.follower.readLogBounds().lastIndex
	w.operate(c.leader, transferTo(c.follower))
	pollUntil(usualDelay/20, shortestFault, func() bool { return c.follower.readLogBounds().lastIndex > lastIndex })
	isolate(theFollower)(w, c)
	w.network.sever()
	successor := w.waitForLeader(without(w.members, c.follower))
	successor.commitPadding(1)
	w.network.mend()

	appliedIndex := successor.status().Self.Applied
	if !pollUntil(pollEvery, catchUpTimeout, func() bool { return c.follower.status().Self.Applied >= appliedIndex }) {
		w.fail(fmt.Errorf("%w: %s has %+v, expected index %d", errNoCatchUp, c.follower.id, c.follower.readLogBounds(), appliedIndex))
	}
}

// partitionMinority separates the largest minority that includes the leader from the other members, which it returns.
func (w *world) partitionMinority(c cast) (majority []*machine) {
	majority = without(w.members, c.leader)[:len(w.members)/2+1]
	w.network.impair(cut, links(without(w.members, majority...), majority)...)
	return majority
}

// createConflictingLog leaves the leader partitioned, with uncommitted entries that its successor has compacted.
func (w *world) createConflictingLog(c cast) {
	majority := w.partitionMinority(c)
	w.operators.Go(func() { c.leader.commitPadding(1) })
	w.compactBeyond(w.waitForLeader(majority), c.leader)
	w.network.sever()
}

// installOverConflictingLog makes the deposed leader install a snapshot and then lead a lagging follower.
func installOverConflictingLog(w *world, c cast) {
	w.createConflictingLog(c)
	w.network.mend()
	w.operateUntilDone(transferTo(c.leader))
}

// crashDuringConflictingInstall kills the deposed leader while it writes the snapshot, or before it prunes its log.
func crashDuringConflictingInstall(w *world, c cast) {
	w.createConflictingLog(c)
	c.leader.setHealth(health{crashAt: workload.Pick(w.random, fault.DuringSnapshot, fault.DuringInstall)})
	w.network.mend()
	w.await(c.leader.id+" crashes", func() bool { return !c.leader.up() })
}

// partitionAroundFollower splits the members into two halves that only c.follower connects.
func partitionAroundFollower(w *world, c cast) {
	others := without(w.members, c.follower)
	w.network.impair(cut, links(others[:len(others)/2], others[len(others)/2:])...)
}

// cutRandomStreams blocks each direction of each connection with a probability of one in four.
func cutRandomStreams(w *world, _ cast) {
	for _, replies := range []bool{false, true} {
		for _, s := range streams(w.members, w.members, replies) {
			if w.random.IntN(4) == 0 {
				w.network.impair(cut, s)
			}
		}
	}
}

// delayMessagesAcrossTerms blocks a leader's requests, including a TimeoutNow, until a later term has a leader. It then
// releases them one destination at a time, while random delays reorder the messages of different connections.
func delayMessagesAcrossTerms(w *world, c cast) {
	others := without(w.members, c.leader)
	w.operate(c.leader, transferTo(c.follower))
	time.Sleep(w.upTo(6 * usualDelay))
	w.network.impair(cut, streams(theLeader(w, c), others, false)...)
	w.network.impair(cut, streams(others, theLeader(w, c), true)...)
	w.waitForLeader(others).commitPadding(4)
	w.network.impair(condition{delay: 30 * time.Millisecond}, links(others, others)...)
	for _, index := range w.random.Perm(len(others)) {
		time.Sleep(w.upTo(200 * time.Millisecond))
		w.network.impair(condition{delay: 30 * time.Millisecond}, links(theLeader(w, c), others[index:index+1])...)
	}
}

// restoreOlderCopy rolls one voter back by some entries and, half of the time, by a term.
func restoreOlderCopy(w *world, c cast) {
	copied := c.anyone.copyDisk()
	if workload.Pick(w.random, false, true) {
		w.operateUntilDone(transferTo(c.bystander))
	}
	time.Sleep(w.upTo(shortestFault))
	c.anyone.restoreDisk(copied)
	c.anyone.start()
	w.await(c.anyone.id+" is ready", func() bool { return c.anyone.status().Ready })
}

// restoreVoterIntoLaggingMajority rolls one voter back and kills every other voter that has the latest committed entries.
// The remaining majority must not elect a leader.
func restoreVoterIntoLaggingMajority(w *world, c cast) {
	const reportDelay = 300 * time.Millisecond
	lagging := without(w.members, c.leader, c.follower)[:len(w.members)/2]
	incomplete := append(slices.Clone(lagging), c.follower)
	complete := without(w.members, incomplete...)
	copied := c.follower.copyDisk()
	for _, m := range lagging {
		m.setHealth(health{stalled: true})
	}
	c.leader.commitPadding(40)
	time.Sleep(reportDelay)
	for _, m := range complete {
		m.kill()
	}
	c.follower.restoreDisk(copied)
	c.follower.start()
	w.endFaults()
	if pollUntil(pollEvery, 2*shortestFault, func() bool { return slices.ContainsFunc(incomplete, (*machine).isLeader) }) {
		w.fail(errIncompleteLeader)
	}
	startAll(w, c)
	w.await(c.follower.id+" is ready", func() bool { return c.follower.status().Ready })
}
