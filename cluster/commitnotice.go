package cluster

import (
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/limitkv/limitkv/cluster/peer"
)

// Raft sends a follower the commit index with the next entries, or after 1 to 2 times commitNotice if
// there are none. A follower that has a request waiting for an index therefore asks the leader to send
// the commit index immediately, in an AppendEntries request without entries. That writes nothing to
// disk. If it fails, or the leader's release lacks the method, the follower waits for Raft's own request.

const sendCommitNoticeMethod peer.Method[*CommitNoticeRequest, bool] = handlerName + ".SendCommitNotice"

// minCommitNoticeBackoff is the first retry delay while the follower has not yet stored the entry.
const minCommitNoticeBackoff = 500 * time.Microsecond

// CommitNoticeRequest asks the leader to tell Follower that the log is committed up to Index.
type CommitNoticeRequest struct {
	Follower raft.ServerID
	Index    uint64
}

// commitNoticeState limits a follower to one CommitNoticeRequest in flight.
type commitNoticeState struct {
	// awaitedIndex is the highest index that a read has waited for.
	awaitedIndex atomic.Uint64
	running      atomic.Bool
}

// requestCommitNotice asks the leader, in the background, for the commit notice of a committed index.
func (n *Node) requestCommitNotice(index uint64) {
	state := &n.proposer.commitNotice
	for old := state.awaitedIndex.Load(); old < index; old = state.awaitedIndex.Load() {
		state.awaitedIndex.CompareAndSwap(old, index)
	}
	if !state.running.CompareAndSwap(false, true) {
		return
	}
	n.group.Go(func() {
		requestedIndex := n.pollCommitNotice(&state.awaitedIndex)
		state.running.Store(false)
		if awaitedIndex := state.awaitedIndex.Load(); awaitedIndex > requestedIndex {
			n.requestCommitNotice(awaitedIndex)
		}
	})
}

// pollCommitNotice repeats the request until the leader has sent the notice or Raft's own is due.
// It returns the index in its last attempt.
func (n *Node) pollCommitNotice(awaitedIndex *atomic.Uint64) (index uint64) {
	for backoff := minCommitNoticeBackoff; ; backoff *= 2 {
		index = awaitedIndex.Load()
		leader := n.leadership.leader().remote
		if leader == nil || n.machine.applied.Load() >= index {
			return index
		}
		sent, err := sendCommitNoticeMethod.Call(n.group.Context(), leader.Client, &CommitNoticeRequest{n.server.id, index})
		if sent || err != nil || backoff > commitNotice || !n.group.Sleep(backoff) {
			return index
		}
	}
}

// SendCommitNotice sets sent if this node leads and the follower has accepted the commit index.
func (h handler) SendCommitNotice(request *CommitNoticeRequest, sent *bool) error {
	*sent = h.node.sendCommitNotice(request.Follower, request.Index)
	return nil
}

func (n *Node) sendCommitNotice(follower raft.ServerID, index uint64) (sent bool) {
	// An entry that the leader has applied is committed, and is on the leader's disk.
	term := n.leadership.leading()
	if term == 0 || index > n.machine.applied.Load() || !n.server.transport.hasStored(follower, term, index) {
		return false
	}
	var entry raft.Log
	if n.server.log.GetLog(index, &entry) != nil {
		return false
	}
	request := raft.AppendEntriesRequest{
		RPCHeader: n.server.transport.header(), Term: term,
		PrevLogEntry: index, PrevLogTerm: entry.Term, LeaderCommitIndex: index,
	}
	for _, member := range n.server.members() {
		if member.ID == follower {
			// raftTransport.AppendEntries would lower the follower's recorded match index to index.
			var response raft.AppendEntriesResponse
			err := n.server.transport.NetworkTransport.AppendEntries(member.ID, member.Address, &request, &response)
			return err == nil && response.Success
		}
	}
	return false
}
