package cluster

import (
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/limitkv/limitkv/internal/background"
)

// leadership knows who leads. When that is this node, it prepares the node to serve, confirms for
// reads that it still leads, and hands leadership on (transfer.go). It also replaces a leader whose
// process has died (succession.go).
type leadership struct {
	group   *background.Group
	server  *raftServer
	peers   *peerSet
	machine *stateMachine
	time    *timekeeper
	// drain is Config.Drain.
	drain func() (resume func())

	// servingTerm is the last term in which this node, as leader, had applied all earlier entries.
	servingTerm atomic.Uint64
	// changed fires when the leader may have changed.
	changed broadcast
	// transferring refuses new commits, and commits counts those under way.
	transferring atomic.Bool
	commits      atomic.Int64
}

// leader is who leads in which term. remote is nil for this node itself.
type leader struct {
	id     raft.ServerID
	term   uint64
	remote *remote
}

// leading returns the term in which this node leads and can serve, or 0.
func (l *leadership) leading() uint64 {
	if term := l.servingTerm.Load(); l.electedIn(term) && !l.server.Unfit() {
		return term
	}
	return 0
}

func (l *leadership) electedIn(term uint64) bool {
	return l.server.Elected() && l.server.term() == term
}

// leader implements leaderSource. It goes by the peers' reports as well as by Raft, which hears
// nothing while its disk has stalled or it is cut off in one direction.
func (l *leadership) leader() (best leader) {
	named := l.server.getLeaderID()
	term := l.server.term()
	if l.leading() != 0 {
		best = leader{id: l.server.id, term: term}
	}
	for _, r := range l.peers.all() {
		report := r.fresh()
		switch {
		case report == nil || !l.machine.belongsTo(report.Cluster):
		case report.Leading && report.Term >= max(term, best.term):
			best = leader{report.ID, report.Term, r}
		case report.ID == named && term > best.term:
			best = leader{named, term, r}
		}
	}
	return best
}

// leaderChanged implements leaderSource.
func (l *leadership) leaderChanged() <-chan struct{} { return l.changed.wait() }

// hasQuorum reports whether this node and the voters that it knows to be fit are a majority. Raft
// keeps a leader whose followers answer heartbeats, even if they can store nothing.
func (l *leadership) hasQuorum() bool {
	voters, fit := l.server.voters(), 1
	for _, report := range l.peers.reportsOf(voters) {
		if !report.Unfit {
			fit++
		}
	}
	return isMajority(fit, len(voters))
}

// confirm reports whether a majority is still in term, in which case no later leader has
// acknowledged anything yet. Raft's VerifyLeader would also count the answer to a heartbeat
// that left before the call came, which a leader that was paused may be just about to read.
func (l *leadership) confirm(term uint64) bool {
	return l.askVoters(untilMajority, func(r *remote, id raft.ServerID) bool {
		theirs, err := askTerm.Call(l.group.Context(), r.Client, id)
		return err == nil && theirs == term
	}) && l.leading() == term
}

// waitFor says how many answers askVoters waits for.
type waitFor bool

const (
	untilMajority waitFor = false
	untilAll      waitFor = true
)

// askVoters puts a question to the other voters, and reports whether this node and those that
// agree are a majority.
func (l *leadership) askVoters(wait waitFor, agrees func(*remote, raft.ServerID) bool) bool {
	voters := l.server.voters()
	answers := make(chan bool, len(voters))
	for _, voter := range voters {
		if r := l.peers.at(voter); voter.ID == l.server.id || r == nil {
			answers <- voter.ID == l.server.id
		} else {
			l.group.Go(func() { answers <- agrees(r, voter.ID) })
		}
	}
	agreed := 0
	for range voters {
		if <-answers {
			agreed++
		}
		if wait == untilMajority && isMajority(agreed, len(voters)) {
			break
		}
	}
	return isMajority(agreed, len(voters))
}

// watch announces each change of leader, and prepares this node whenever it is elected.
func (l *leadership) watch() {
	// One observation is enough to cause a look at the present state, so more may be dropped.
	observations := make(chan raft.Observation, 1)
	l.server.raft.Load().RegisterObserver(raft.NewObserver(observations, false, func(o *raft.Observation) bool {
		_, isLeader := o.Data.(raft.LeaderObservation)
		return isLeader
	}))
	var prepared uint64
	for {
		l.changed.fire()
		if term := l.server.term(); l.electedIn(term) && term != prepared {
			prepared = term
			l.group.Go(func() { l.prepare(term) })
		}
		select {
		case <-l.group.Context().Done():
			return
		case <-observations:
		}
	}
}

// prepare makes a new leader ready to serve: it applies all earlier entries, and sets its clock.
func (l *leadership) prepare(term uint64) {
	for running := true; running && l.electedIn(term); running = l.group.Sleep(retryAfter) {
		if err := l.server.raft.Load().Barrier(0).Error(); err != nil {
			continue
		}
		// A node that has just started must first hear whether any voter knows the cluster's time.
		if !l.time.known.Load() && !l.askVoters(untilAll, func(r *remote, _ raft.ServerID) bool { return l.peers.poll(r) != nil }) {
			continue
		}
		l.time.lead()
		if old := l.servingTerm.Load(); old < term && l.servingTerm.CompareAndSwap(old, term) {
			l.changed.fire()
			return
		}
	}
}

// tuneElections updates the election parameters from the peers' reports: the commit watermark, and an election timeout
// that allows for the disks of the voters that this node needs.
func (l *leadership) tuneElections() {
	l.server.watermark.update(l.server, l.machine, l.peers)
	voters := l.server.voters()
	var others []time.Duration
	for _, report := range l.peers.reportsOf(voters) {
		others = append(others, report.WriteTime)
	}
	slowest := quorumWriteTime(l.server.writes.writeTime(), others, len(voters))
	// Raft refuses only a timeout below the heartbeat's.
	_ = l.server.reconfigure(func(c *raft.ReloadableConfig) { c.ElectionTimeout = electionTimeout(slowest) })
}
