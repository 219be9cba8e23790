package cluster

import (
	"fmt"
	"log/slog"
	"time"

	"github.com/hashicorp/raft"

	"github.com/limitkv/limitkv/internal/fault"
)

// The keys under which hashicorp/raft stores its latest vote.
const (
	voteTermKey      = "LastVoteTerm"
	voteCandidateKey = "LastVoteCand"
)

// voteStore reverses the order of the two writes in which Raft stores a vote.
//
// Raft writes the term and then the candidate. A crash between them records a vote in the new term for the previous
// candidate, which Raft then grants without comparing logs (hashicorp/raft#746). In the reverse order a crash changes
// only the candidate of an earlier term. That is harmless: the current term is already stored, and Raft rejects
// requests from earlier terms.
type voteStore struct {
	raft.StableStore
	// pendingTerm is the term of the vote that is being stored. Only Raft's main goroutine uses it.
	pendingTerm uint64
}

// SetUint64 implements raft.StableStore.
func (s *voteStore) SetUint64(key []byte, value uint64) error {
	if string(key) == voteTermKey {
		s.pendingTerm = value
		return nil
	}
	return s.StableStore.SetUint64(key, value)
}

// Set implements raft.StableStore.
func (s *voteStore) Set(key, value []byte) error {
	if err := s.StableStore.Set(key, value); err != nil || string(key) != voteCandidateKey {
		return err
	}
	return s.StableStore.SetUint64([]byte(voteTermKey), s.pendingTerm)
}

// lostEntriesLogDelay is how long a majority must lack a committed entry before that is logged. It exceeds staleAfter,
// the maximum age of the reports that are compared.
const lostEntriesLogDelay = 3 * staleAfter

// NoCommitWatermark is the injected bug that disables commitWatermark.
const NoCommitWatermark fault.Bug = "no-commit-watermark"

// commitWatermark is the highest log position that any member has reported as applied, and that is therefore committed.
//
// Raft assumes that a voter keeps every entry that it has acknowledged. A voter whose data directory was restored from an
// older copy does not, and together with a lagging voter it could elect a leader that lacks committed entries. So a node
// neither requests nor grants a vote for a log that ends below the watermark. No such log can win an election among
// intact voters, so the rule never delays one.
//
// Positions are compared by term first, so the most up-to-date log among the members always passes. Otherwise a node
// that returns after the loss was accepted would prevent every election with an index of the abandoned history.
//
// The watermark is not stored: restarting the nodes together is how an operator accepts the loss.
type commitWatermark struct {
	committed highestPosition
	// missingSince is when a majority of the voters was first seen to lack committed, or zero. Only update uses it.
	missingSince time.Time
}

// checkCandidateLog returns an error if a log that ends at last must not win an election.
func (w *commitWatermark) checkCandidateLog(last position) error {
	if committed := w.committed.load(); last.isBefore(committed) && !fault.Broken(NoCommitWatermark) {
		return fmt.Errorf("the candidate's last entry %d of term %d precedes committed entry %d of term %d",
			last.index, last.term, committed.index, committed.term)
	}
	return nil
}

// update raises the watermark from the members' latest reports, and logs the remedy while it prevents every election.
func (w *commitWatermark) update(server *raftServer, machine *stateMachine, peers *peerSet) {
	w.committed.raise(server.applied.load())
	for _, member := range server.members() {
		// The report's age does not matter, because a committed entry stays committed.
		if report := peers.lastOf(member); report != nil && report.ID == member.ID && report.Cluster == machine.cluster() {
			w.committed.raise(position{term: report.AppliedTerm, index: report.Applied})
		}
	}

	committedIndex := w.committed.load().index
	voters := server.voters()
	reports := peers.reportsOf(voters)
	lastIndex := server.raft.Load().LastIndex()
	for _, report := range reports {
		lastIndex = max(lastIndex, report.LastIndex)
	}
	switch {
	case lastIndex >= committedIndex || !isMajority(len(reports)+1, len(voters)):
		w.missingSince = time.Time{}
	case w.missingSince.IsZero():
		w.missingSince = time.Now()
	case time.Since(w.missingSince) > lostEntriesLogDelay:
		w.missingSince = time.Now().Add(repeatAfter)
		slog.Error("no reachable voter has all committed log entries, so no leader is elected; a data directory was probably restored "+
			"from an older copy: start the unreachable voters, or, to accept the loss of those entries, stop all nodes and then start them",
			"committed_index", committedIndex, "last_index", lastIndex)
	}
}
