package cluster

import (
	"errors"
	"fmt"
	"io"

	"github.com/hashicorp/raft"

	"github.com/limitkv/limitkv/internal/fault"
)

// hashicorp/raft does not reconcile a follower's log with a snapshot from the leader. This file adds three invariants:
//
//  1. An index at or below the applied index is committed, so it matches every leader's log and is not compared
//     (skipAppliedEntries). checkLeaderEntry detects a leader that was elected after committed entries were lost.
//  2. A snapshot is installed only if the follower does not have its last entry. The state machine and the
//     configuration therefore never revert (raftTransport.installSnapshot).
//  3. Every entry at or below the snapshot's index is a committed entry, so a leader may replicate it (logPruningFSM).
//
// Conflicting entries above the snapshot's index remain until the leader overwrites them: Raft caches the last index in
// memory, and would reject every append if they were deleted. They are never applied, because raftTransport.AppendEntries
// announces no commit beyond the entries that match.

// PrevLogEntryNotInSnapshot is the injected bug that disables skipAppliedEntries.
const PrevLogEntryNotInSnapshot fault.Bug = "prev-log-entry-not-in-snapshot"

// skipAppliedEntries removes from request the entries, and the PrevLogEntry check, at or below appliedIndex. It is idempotent.
//
// Raft looks for PrevLogEntry only in the log and at its last index. If the entry is in the snapshot instead, Raft rejects
// the request, and the leader sends the same snapshot indefinitely (hashicorp/raft#741, #697).
func skipAppliedEntries(request *raft.AppendEntriesRequest, appliedIndex uint64) {
	if request.PrevLogEntry > appliedIndex || fault.Broken(PrevLogEntryNotInSnapshot) {
		return
	}
	for len(request.Entries) > 0 && request.Entries[0].Index <= appliedIndex {
		request.Entries = request.Entries[1:]
	}
	request.PrevLogEntry = 0
	request.PrevLogTerm = 0
}

// installSnapshot passes an InstallSnapshot request to Raft's main loop, unless this node already has the snapshot's
// last entry, as it may when the request was delayed. The caller holds t.deliveryLock, so no other request changes the
// log between the check and the end of the installation.
func (t *raftTransport) installSnapshot(rpc raft.RPC, request *raft.InstallSnapshotRequest) raft.RPCResponse {
	// If the log has the entry, this request commits it, which has the same effect as the snapshot.
	matchResult := t.callMainLoop(raft.RPC{Command: &raft.AppendEntriesRequest{
		RPCHeader: request.RPCHeader, Term: request.Term,
		PrevLogEntry: request.LastLogIndex, PrevLogTerm: request.LastLogTerm, LeaderCommitIndex: request.LastLogIndex,
	}})
	if matchResult.Error != nil {
		return matchResult
	}
	match := matchResult.Response.(*raft.AppendEntriesResponse)
	if match.Term > request.Term {
		return raft.RPCResponse{Response: &raft.InstallSnapshotResponse{Term: match.Term}}
	}
	if match.Success || request.LastLogIndex <= t.server.getAppliedIndex() {
		return raft.RPCResponse{Response: &raft.InstallSnapshotResponse{Term: match.Term, Success: true}}
	}
	return t.callMainLoop(rpc)
}

// logPruningFSM deletes the log entries that a restored snapshot supersedes. Raft keeps them, although they may never
// have been committed, and as leader would replicate them as committed entries (hashicorp/raft#721).
//
// Raft also calls Restore at startup, which completes a deletion that a crash interrupted.
type logPruningFSM struct {
	raft.FSM
	logs      raft.LogStore
	snapshots raft.SnapshotStore
	// fatal stops the state machine and the node.
	fatal func(error)
}

// Restore implements raft.FSM. Raft's main loop is blocked until it returns.
func (f logPruningFSM) Restore(snapshot io.ReadCloser) error {
	if err := f.FSM.Restore(snapshot); err != nil {
		return err
	}
	if err := f.deleteSupersededEntries(); err != nil {
		// The state machine is now ahead of Raft's applied index, so the node cannot continue.
		err = fmt.Errorf("delete the log entries that the snapshot supersedes: %w", err)
		f.fatal(err)
		return err
	}
	return nil
}

// deleteSupersededEntries deletes the entries up to the latest snapshot's index, unless the log has the snapshot's
// last entry, which proves that all of them are committed.
func (f logPruningFSM) deleteSupersededEntries() error {
	snapshots, err := f.snapshots.List()
	if err != nil || len(snapshots) == 0 {
		return err
	}
	latest := snapshots[0]
	firstIndex, err := f.logs.FirstIndex()
	if err != nil || firstIndex == 0 || firstIndex > latest.Index {
		return err
	}
	var entry raft.Log
	switch err := f.logs.GetLog(latest.Index, &entry); {
	case err == nil && entry.Term == latest.Term:
		return nil
	case err != nil && !errors.Is(err, raft.ErrLogNotFound):
		return fmt.Errorf("read entry %d: %w", latest.Index, err)
	}
	return f.logs.DeleteRange(firstIndex, latest.Index)
}
