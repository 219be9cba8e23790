package cluster

import (
	"bytes"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/persistence"
)

// scriptedFollower is a node that receives Raft requests only from the test, in a fixed order. The other voters, "a" and
// "b", do not exist.
type scriptedFollower struct{ *testNode }

// runScriptedFollower runs test on a follower that has installed a snapshot at index 1 and term 1.
func runScriptedFollower(t *testing.T, test func(*testing.T, scriptedFollower)) {
	runEmpty(t, func(t *testing.T, c *testCluster) {
		follower := scriptedFollower{c.add(nil)}
		follower.start()
		follower.installSnapshot(1, logPosition{index: 1, term: 1})
		test(t, follower)
	})
}

type logPosition struct{ index, term uint64 }

func newHeader(senderID raft.ServerID) raft.RPCHeader {
	return raft.RPCHeader{ProtocolVersion: raft.ProtocolVersionMax, ID: []byte(senderID), Addr: []byte(senderID + ":1")}
}

func (f scriptedFollower) sendRequest(rpc raft.RPC) raft.RPCResponse {
	responses := make(chan raft.RPCResponse, 1)
	rpc.RespChan = responses
	f.server.transport.forward(rpc)
	defer synctest.Wait()
	return <-responses
}

func (f scriptedFollower) newConfiguration(otherIDs ...raft.ServerID) []byte {
	var configuration raft.Configuration
	for _, id := range append(otherIDs, f.server.id) {
		configuration.Servers = append(configuration.Servers, raft.Server{ID: id, Address: raft.ServerAddress(plain(id) + ":1")})
	}
	return raft.EncodeConfiguration(configuration)
}

// newSnapshotRequest returns a request from the leader "a" of leaderTerm, with a snapshot that ends at last.
func (f scriptedFollower) newSnapshotRequest(leaderTerm uint64, last logPosition) raft.RPC {
	var data bytes.Buffer
	header := snapshotHeader{cluster: "test", applied: last.index}
	size, err := persistence.WriteSnapshot(&data, engine.NewAt(format.Latest).Cut(), header.encode())
	require.NoError(f.t, err)
	return raft.RPC{Reader: &data, Command: &raft.InstallSnapshotRequest{
		RPCHeader: newHeader("a"), SnapshotVersion: raft.SnapshotVersionMax, Term: leaderTerm, Size: size,
		LastLogIndex: last.index, LastLogTerm: last.term, Configuration: f.newConfiguration("a", "b"), ConfigurationIndex: 1,
	}}
}

// installSnapshot requires that the follower acknowledges the request of newSnapshotRequest, and reads all its data.
func (f scriptedFollower) installSnapshot(leaderTerm uint64, last logPosition) {
	f.t.Helper()
	rpc := f.newSnapshotRequest(leaderTerm, last)
	result := f.sendRequest(rpc)
	require.NoError(f.t, result.Error)
	require.True(f.t, result.Response.(*raft.InstallSnapshotResponse).Success)
	require.Zero(f.t, rpc.Reader.(*bytes.Buffer).Len(), "unread snapshot bytes")
}

// newEntries returns no-op entries of term, from firstIndex to lastIndex inclusive.
func newEntries(term, firstIndex, lastIndex uint64) (entries []*raft.Log) {
	for index := firstIndex; index <= lastIndex; index++ {
		entries = append(entries, &raft.Log{Index: index, Term: term, Type: raft.LogNoop})
	}
	return entries
}

// appendEntries reports whether the follower accepts entries from the leader "a" of leaderTerm.
func (f scriptedFollower) appendEntries(leaderTerm uint64, previous logPosition, entries []*raft.Log, commitIndex uint64) bool {
	result := f.sendRequest(raft.RPC{Command: &raft.AppendEntriesRequest{
		RPCHeader: newHeader("a"), Term: leaderTerm, PrevLogEntry: previous.index, PrevLogTerm: previous.term,
		Entries: entries, LeaderCommitIndex: commitIndex,
	}})
	require.NoError(f.t, result.Error)
	return result.Response.(*raft.AppendEntriesResponse).Success
}

// readLog returns the position of each entry on the follower's disk.
func (f scriptedFollower) readLog() (positions []logPosition) {
	lastIndex, err := f.disk.LastIndex()
	require.NoError(f.t, err)
	for index := range lastIndex + 1 {
		var entry raft.Log
		if f.disk.GetLog(index, &entry) == nil {
			positions = append(positions, logPosition{entry.Index, entry.Term})
		}
	}
	return positions
}

// hashicorp/raft#741.
func TestAppendEntries_PreviousEntryOnlyInSnapshot(t *testing.T) {
	runScriptedFollower(t, func(t *testing.T, f scriptedFollower) {
		f.installSnapshot(2, logPosition{10, 2})
		require.True(t, f.appendEntries(2, logPosition{10, 2}, newEntries(2, 11, 12), 10))

		require.True(t, f.appendEntries(3, logPosition{10, 2}, newEntries(3, 11, 11), 11))
		require.Equal(t, []logPosition{{11, 3}}, f.readLog())
		require.EqualValues(t, 11, f.server.getAppliedIndex())
	})
}

func TestAppendEntries_EntriesOverlapSnapshot(t *testing.T) {
	runScriptedFollower(t, func(t *testing.T, f scriptedFollower) {
		f.installSnapshot(2, logPosition{10, 2})
		require.True(t, f.appendEntries(2, logPosition{4, 2}, newEntries(2, 5, 6), 6))
		require.Empty(t, f.readLog())
		require.True(t, f.appendEntries(2, logPosition{7, 2}, newEntries(2, 8, 12), 10))
		require.Equal(t, []logPosition{{11, 2}, {12, 2}}, f.readLog())

		require.False(t, f.appendEntries(3, logPosition{11, 3}, newEntries(3, 12, 12), 12), "entry 11 is not applied, so it is compared")
		require.False(t, f.appendEntries(2, logPosition{10, 2}, nil, 10), "the request's term is outdated")
	})
}

// A request that finds the main loop busy is prepared twice.
func TestAppendEntries_MainLoopBusy(t *testing.T) {
	runScriptedFollower(t, func(t *testing.T, f scriptedFollower) {
		f.disk.syncTime.Store(int64(5 * time.Millisecond))
		f.server.transport.forward(withoutSender(&raft.AppendEntriesRequest{RPCHeader: newHeader("a"), Term: 2}))
		synctest.Wait()
		require.True(t, f.appendEntries(2, logPosition{1, 1}, newEntries(2, 2, 3), 1))
		require.Equal(t, []logPosition{{2, 2}, {3, 2}}, f.readLog())
	})
}

// hashicorp/raft#697 and #721.
func TestInstallSnapshot_ConflictingLog(t *testing.T) {
	for name, lastIndex := range map[string]uint64{"ends before snapshot": 7, "ends at snapshot": 10, "ends after snapshot": 14} {
		t.Run(name, func(t *testing.T) {
			runScriptedFollower(t, func(t *testing.T, f scriptedFollower) {
				require.True(t, f.appendEntries(2, logPosition{1, 1}, newEntries(2, 2, lastIndex), 3))
				f.installSnapshot(3, logPosition{10, 3})

				require.True(t, f.appendEntries(3, logPosition{10, 3}, newEntries(3, 11, 12), 12))
				require.Equal(t, []logPosition{{11, 3}, {12, 3}}, f.readLog(), "no entry of term 2 remains to be replicated")
			})
		})
	}
}

func TestInstallSnapshot_CrashBeforeLogIsPruned(t *testing.T) {
	runScriptedFollower(t, func(t *testing.T, f scriptedFollower) {
		f.installSnapshot(3, logPosition{10, 3})
		f.stop()
		require.NoError(t, f.disk.StoreLogs(newEntries(2, 2, 14)))
		f.start()

		require.True(t, f.appendEntries(3, logPosition{10, 3}, newEntries(3, 11, 11), 11))
		require.Equal(t, []logPosition{{11, 3}}, f.readLog())
	})
}

func TestRestart_KeepsEntriesThatMatchSnapshot(t *testing.T) {
	runScriptedFollower(t, func(t *testing.T, f scriptedFollower) {
		f.installSnapshot(2, logPosition{10, 2})
		f.stop()
		require.NoError(t, f.disk.StoreLogs(newEntries(2, 9, 11)))
		f.start()
		require.Equal(t, []logPosition{{9, 2}, {10, 2}, {11, 2}}, f.readLog())
	})
}

func TestInstallSnapshot_DelayedRequestRevertsNothing(t *testing.T) {
	for name, commitIndex := range map[string]uint64{"last entry applied": 12, "last entry not applied": 3} {
		t.Run(name, func(t *testing.T) {
			runScriptedFollower(t, func(t *testing.T, f scriptedFollower) {
				addVoter := &raft.Log{Index: 12, Term: 2, Type: raft.LogConfiguration, Data: f.newConfiguration("a", "b", "c")}
				require.True(t, f.appendEntries(2, logPosition{1, 1}, append(newEntries(2, 2, 11), addVoter), commitIndex))

				f.installSnapshot(2, logPosition{10, 2})
				require.Equal(t, max(commitIndex, 10), f.server.getAppliedIndex())
				require.Len(t, f.server.voters(), 4)
				require.Len(t, f.readLog(), 11)
			})
		})
	}
}

func TestInstallSnapshot_OlderThanInstalledSnapshot(t *testing.T) {
	runScriptedFollower(t, func(t *testing.T, f scriptedFollower) {
		f.installSnapshot(2, logPosition{20, 2})
		f.installSnapshot(2, logPosition{10, 2})
		require.EqualValues(t, 20, f.machine.applied.Load())

		result := f.sendRequest(f.newSnapshotRequest(1, logPosition{5, 1}))
		require.Equal(t, &raft.InstallSnapshotResponse{Term: 2}, result.Response, "a deposed leader gets no acknowledgement")
	})
}

// The leader of term 3 was elected without the entries of term 2 that the follower has applied.
func TestLeaderLacksAppliedEntries_NotAcknowledged(t *testing.T) {
	newAppendRequest := func(previous logPosition, entries []*raft.Log) raft.RPC {
		return raft.RPC{Command: &raft.AppendEntriesRequest{
			RPCHeader: newHeader("a"), Term: 3, PrevLogEntry: previous.index, PrevLogTerm: previous.term, Entries: entries,
		}}
	}
	for name, newRequest := range map[string]func(scriptedFollower) raft.RPC{
		"previous entry": func(scriptedFollower) raft.RPC { return newAppendRequest(logPosition{10, 3}, newEntries(3, 11, 11)) },
		"entries":        func(scriptedFollower) raft.RPC { return newAppendRequest(logPosition{4, 2}, newEntries(3, 5, 6)) },
		"snapshot":       func(f scriptedFollower) raft.RPC { return f.newSnapshotRequest(3, logPosition{8, 3}) },
	} {
		t.Run(name, func(t *testing.T) {
			runScriptedFollower(t, func(t *testing.T, f scriptedFollower) {
				f.installSnapshot(2, logPosition{10, 2})
				require.Error(t, f.sendRequest(newRequest(f)).Error)
				require.True(t, f.Status().Self.Diverged)
				require.Empty(t, f.readLog())
			})
		})
	}
}

// The leader of term 4 committed entries of term 2, which the deposed leader of term 3 never had.
func TestAppendEntries_DeposedLeaderDoesNotMarkDivergence(t *testing.T) {
	runScriptedFollower(t, func(t *testing.T, f scriptedFollower) {
		f.installSnapshot(4, logPosition{10, 2})
		require.False(t, f.appendEntries(3, logPosition{4, 2}, newEntries(3, 5, 6), 4))
		require.False(t, f.Status().Self.Diverged)
	})
}

func TestTimeoutNow_FromDeposedLeader(t *testing.T) {
	runScriptedFollower(t, func(t *testing.T, f scriptedFollower) {
		require.True(t, f.appendEntries(2, logPosition{1, 1}, newEntries(2, 2, 2), 2))

		require.Error(t, f.sendRequest(raft.RPC{Command: &raft.TimeoutNowRequest{RPCHeader: newHeader("b")}}).Error)
		require.EqualValues(t, 2, f.server.term())

		require.NoError(t, f.sendRequest(raft.RPC{Command: &raft.TimeoutNowRequest{RPCHeader: newHeader("a")}}).Error)
		require.EqualValues(t, 3, f.server.term())
	})
}

// hashicorp/raft#778.
func TestAppendEntries_NotSentAfterTermChange(t *testing.T) {
	runEmpty(t, func(t *testing.T, c *testCluster) {
		deposed := scriptedFollower{c.add(nil)}
		lagging := scriptedFollower{c.add(nil)}
		for _, f := range []scriptedFollower{deposed, lagging} {
			f.start()
			f.installSnapshot(2, logPosition{1, 1})
		}
		// The replication goroutine of term 2 has read an entry that the leader of term 3 wrote.
		sendEntry := func() error {
			request := &raft.AppendEntriesRequest{
				RPCHeader: deposed.server.transport.header(), Term: 2, PrevLogEntry: 1, PrevLogTerm: 1, Entries: newEntries(3, 2, 2),
			}
			address := serverAddress(lagging.network.address, lagging.server.id)
			return deposed.server.transport.AppendEntries(lagging.server.id, address, request, new(raft.AppendEntriesResponse))
		}
		require.True(t, deposed.appendEntries(3, logPosition{1, 1}, newEntries(3, 2, 2), 2))
		require.ErrorContains(t, sendEntry(), "the current term is 3")
		require.Empty(t, lagging.readLog())
	})
}

// hashicorp/raft#746.
func TestRequestVote_CrashAtAnyWriteGrantsNoOtherVote(t *testing.T) {
	type storedVote struct {
		term      uint64
		candidate string
	}
	runScriptedFollower(t, func(t *testing.T, f scriptedFollower) {
		requestVote := func(candidateID raft.ServerID, term uint64) <-chan raft.RPCResponse {
			responses := make(chan raft.RPCResponse, 1)
			f.server.transport.forward(raft.RPC{RespChan: responses, Command: &raft.RequestVoteRequest{
				RPCHeader: newHeader(candidateID), Term: term, LastLogIndex: 1, LastLogTerm: 1, LeadershipTransfer: true,
			}})
			return responses
		}
		<-requestVote("a", 2)

		f.disk.syncTime.Store(int64(5 * time.Millisecond))
		var diskStates []storedVote
		for responses := requestVote("b", 3); len(responses) == 0; {
			time.Sleep(time.Millisecond)
			synctest.Wait()
			term, err := f.disk.GetUint64([]byte(voteTermKey))
			require.NoError(t, err)
			candidate, err := f.disk.Get([]byte(voteCandidateKey))
			require.NoError(t, err)
			diskStates = append(diskStates, storedVote{term, string(candidate)})
		}
		require.Equal(t, []storedVote{{2, "a:1"}, {2, "b:1"}, {3, "b:1"}}, slices.Compact(diskStates))
	})
}
