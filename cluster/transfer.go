package cluster

import (
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/hashicorp/raft"

	"github.com/limitkv/limitkv/internal/fault"
)

// transferPoll is how often a transfer looks at its progress. Writes are held meanwhile.
const transferPoll = time.Millisecond

var errNoSuccessor = errors.New("no such voter is up and caught up")

// beginCommit reports whether an entry may be added to the log. Call endCommit in either case.
func (l *leadership) beginCommit() bool {
	l.commits.Add(1)
	return !l.transferring.Load()
}

func (l *leadership) endCommit() { l.commits.Add(-1) }

// transfer passes leadership to the candidate that is furthest on, and waits until that one leads.
// Only one transfer may run at a time.
func (l *leadership) transfer(candidates []raft.Server) error {
	successor, found := l.chooseSuccessor(candidates)
	if !found {
		return errNoSuccessor
	}
	slog.Info("transferring leadership", "to", plain(successor.ID))
	resume := l.drain()
	defer resume()
	patience := 2 * l.server.raft.Load().ReloadableConfig().ElectionTimeout
	err := l.stepAside(successor, patience)
	if err == nil && !l.await(staleAfter+patience, func() bool { return l.leader().id == successor.ID }) {
		err = fmt.Errorf("%s did not win the election", plain(successor.ID))
	}
	if err != nil {
		slog.Warn("cannot transfer leadership", "to", plain(successor.ID), "error", err)
		return err
	}
	slog.Info("transferred leadership", "to", plain(successor.ID))
	return nil
}

func (l *leadership) chooseSuccessor(candidates []raft.Server) (best raft.Server, found bool) {
	var furthest uint64
	for _, candidate := range candidates {
		// Polling a node that is down would keep the caller waiting.
		if candidate.Suffrage != raft.Voter || l.peers.reportOf(candidate) == nil {
			continue
		}
		report := l.peers.pollMember(candidate)
		if report != nil && report.CaughtUp && report.Applied >= furthest {
			best, furthest, found = candidate, report.Applied, true
		}
	}
	return best, found
}

// stepAside holds new entries until the successor has the whole log, and then has it call an
// election. These are the steps of Raft's own LeadershipTransfer, which cannot be used: after two
// attempts on a follower that has stalled, it may refuse entries for ever (hashicorp/raft#696).
func (l *leadership) stepAside(successor raft.Server, patience time.Duration) error {
	r, term := l.server.raft.Load(), l.servingTerm.Load()
	if fault.Broken(fault.LibraryTransfer) {
		return r.LeadershipTransferToServer(successor.ID, successor.Address).Error()
	}
	l.transferring.Store(true)
	defer l.transferring.Store(false)
	hasWholeLog := func() bool {
		return l.commits.Load() == 0 && l.server.transport.hasStored(successor.ID, term, r.LastIndex())
	}
	if !l.await(patience, hasWholeLog) {
		return fmt.Errorf("%s did not catch up in time", plain(successor.ID))
	}
	// Whether the request worked shows in the term.
	l.group.Go(func() { _ = l.server.transport.startElection(successor) })
	if !l.await(patience, func() bool { return !l.electedIn(term) }) {
		return fmt.Errorf("%s did not call an election in time", plain(successor.ID))
	}
	return nil
}

// await reports whether a condition came true in time.
func (l *leadership) await(patience time.Duration, condition func() bool) bool {
	for deadline := time.Now().Add(patience); !condition(); {
		if time.Now().After(deadline) || !l.group.Sleep(transferPoll) {
			return false
		}
	}
	return true
}
