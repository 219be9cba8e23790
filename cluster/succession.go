package cluster

import (
	"log/slog"
	"time"

	"github.com/hashicorp/raft"
)

// When a leader's process dies, its connections are reset at once, and its followers need not sit out
// Raft's timeout. Each takes itself for orphaned if it cannot reconnect and heartbeats have stopped.
// If all that are up are orphaned, and they are a majority, the one with the longest log calls an
// election. A leader that is merely slow or far away keeps its connections until a poll has taken
// staleAfter, which is longer than Raft's timeout, so this does not depose it any sooner.
// Whenever the followers do not agree, Raft's own timeout is still running.

const (
	// orphanedAfter is just over the longest pause between two heartbeats.
	orphanedAfter = heartbeatTimeout / 4
	// successionCheckEvery is how often a follower looks at its connection to the leader.
	successionCheckEvery = 20 * time.Millisecond
)

// silentLeader returns the node that Raft follows, if the connection to it has closed and it has
// sent nothing for orphanedAfter. Otherwise it returns nil.
func (l *leadership) silentLeader() *remote {
	r := l.server.raft.Load()
	if r == nil || r.State() != raft.Follower || time.Since(r.LastContact()) < orphanedAfter {
		return nil
	}
	_, id := r.LeaderWithID()
	for _, member := range l.server.members() {
		if lead := l.peers.at(member); member.ID == id && lead != nil && !lead.Connected() {
			return lead
		}
	}
	return nil
}

// orphaned reports whether the leader is silent and an attempt to reconnect to it has failed.
func (l *leadership) orphaned() bool {
	lead := l.silentLeader()
	return lead != nil && lead.lost.Load()
}

// succeedDeadLeader calls an election if the leader's process is gone and this node is next in line.
func (l *leadership) succeedDeadLeader() {
	lead := l.silentLeader()
	if lead == nil || l.peers.poll(lead) != nil || l.server.Unfit() {
		return
	}
	own := &Report{ID: l.server.id, Term: l.server.term(), LastIndex: l.server.raft.Load().LastIndex(), Orphaned: true}
	voters := l.server.voters()
	var reports []*Report
	for _, voter := range voters {
		if voter.ID == own.ID {
			reports = append(reports, own)
		} else if l.peers.reportOf(voter) != nil {
			if report := l.peers.pollMember(voter); report != nil && !report.Unfit {
				reports = append(reports, report)
			}
		}
	}
	if nextInLine(reports, len(voters)) == own.ID && l.orphaned() && l.server.term() == own.Term {
		slog.Info("the leader's process is gone; calling an election")
		l.server.transport.standForElection()
	}
}

// nextInLine returns which of the voters that are up and fit should call an election, if any.
func nextInLine(reports []*Report, voters int) raft.ServerID {
	if !isMajority(len(reports), voters) {
		return ""
	}
	best := reports[0]
	for _, report := range reports {
		if !report.Orphaned || report.Term != best.Term {
			return ""
		}
		if report.LastIndex > best.LastIndex {
			best = report
		}
	}
	return best.ID
}
