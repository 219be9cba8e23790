package cluster

import (
	"io"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine/limiter"
)

func TestALeaderIsElectedHoweverSlowTheSyncsOfAWorkingDisk(t *testing.T) {
	for _, milliseconds := range []int{250, 600, 900} {
		electOnSlowDisks(t, time.Duration(milliseconds)*time.Millisecond)
	}
}

func TestAnElectionWaitsOnlyForTheDisksThatItNeeds(t *testing.T) {
	require.EqualValues(t, 2, quorumWriteTime(1, []time.Duration{9, 2}, 3))
	require.EqualValues(t, 5, quorumWriteTime(5, []time.Duration{9, 2}, 3))
	require.EqualValues(t, 9, quorumWriteTime(1, []time.Duration{9}, 3))
	require.EqualValues(t, 3, quorumWriteTime(1, []time.Duration{9, 2, 8, 3}, 5))
	require.EqualValues(t, 1, quorumWriteTime(1, nil, 3))
}

func TestALongInstallIsNotAHungLoop(t *testing.T) {
	runCluster(t, func(t *testing.T, c *testCluster) {
		_, others := c.leader()
		transport, answered := others[0].server.transport, make(chan raft.RPCResponse, 1)
		snapshot, sender := io.Pipe()
		request := &raft.InstallSnapshotRequest{
			RPCHeader: transport.header(), SnapshotVersion: raft.SnapshotVersionMax, Term: others[0].server.term(),
			LastLogIndex: 1000, Size: 1, Configuration: raft.EncodeConfiguration(raft.Configuration{}),
		}
		transport.forward(raft.RPC{Command: request, Reader: snapshot, RespChan: answered})
		time.Sleep(2 * (hungProbes + 1) * probeEvery)
		require.False(t, others[0].server.hung.Load())
		require.NoError(t, sender.Close())
		<-answered
		synctest.Wait()
		require.Zero(t, transport.installing.Load())
	})
}

func electOnSlowDisks(t *testing.T, sync time.Duration) {
	runCluster(t, func(t *testing.T, c *testCluster) {
		for _, n := range c.nodes {
			n.disk.syncTime.Store(int64(sync))
		}
		old, others := c.leader()
		old.stop()
		c.leader()
		c.await("a follower is ready", func() bool { return others[0].Status().Ready })
		require.Equal(t, limiter.OK, others[0].check("k").Status)

		c.stop()
		c.start()
		require.EqualValues(t, testLimit-2, old.check("k").Remaining)
	})
}

func TestADeadLeaderIsReplacedBeforeRaftsTimeoutInOneElection(t *testing.T) {
	runCluster(t, func(t *testing.T, c *testCluster) {
		for range 6 {
			old, others := c.leader()
			term := old.server.term()
			old.stop()
			began := time.Now()
			require.Equal(t, limiter.OK, others[0].check("k").Status)
			require.Less(t, time.Since(began), 150*time.Millisecond)
			require.Equal(t, term+1, others[0].server.term())
			c.start()
		}
	})
}

func TestASilentLeaderIsReplacedByRaftsTimeout(t *testing.T) {
	var pauses []time.Duration
	for range 15 {
		runCluster(t, func(t *testing.T, c *testCluster) {
			old, others := c.leader()
			old.network.delay.Store(int64(time.Hour))
			began := time.Now()
			require.Equal(t, limiter.OK, others[0].check("k").Status)
			pauses = append(pauses, time.Since(began))
		})
	}
	require.Less(t, lowerMedian(pauses), 600*time.Millisecond)
}

func TestSlowDisksAndDistanceCauseNoElection(t *testing.T) {
	runCluster(t, func(t *testing.T, c *testCluster) {
		leader, others := c.leader()
		term := leader.server.term()
		for _, n := range c.nodes {
			n.disk.syncTime.Store(int64(500 * time.Millisecond))
			n.network.delay.Store(int64(40 * time.Millisecond))
		}
		for range 30 {
			require.Equal(t, limiter.OK, others[0].check("k").Status)
		}
		require.Equal(t, term, leader.leadership.leading())
	})
}

func TestBrokenConnectionsDoNotDeposeALeaderThatStillReachesAFollower(t *testing.T) {
	runCluster(t, func(t *testing.T, c *testCluster) {
		leader, others := c.leader()
		term := leader.server.term()
		c.listeners.Delete(leader.network.address) // As when it is out of descriptors.
		for _, n := range others {
			n.peers.all()[leader.network.address].HangUp()
		}
		time.Sleep(2 * time.Second)
		require.Equal(t, term, leader.leadership.leading())
	})
}

func TestOnlyAMajorityThatAllMissTheLeaderHasASuccessor(t *testing.T) {
	orphan := func(id raft.ServerID, last uint64) *Report { return &Report{ID: id, LastIndex: last, Orphaned: true} }
	require.EqualValues(t, "b", nextInLine([]*Report{orphan("a", 4), orphan("b", 5), orphan("c", 5)}, 5))
	require.Empty(t, nextInLine([]*Report{orphan("a", 4), orphan("b", 5)}, 5))
	require.Empty(t, nextInLine([]*Report{orphan("a", 4), orphan("b", 5), orphan("c", 5), {ID: "d"}}, 5))
}

func TestAStallThatIsOverDoesNotSlowTheNextFailover(t *testing.T) {
	runCluster(t, func(t *testing.T, c *testCluster) {
		leader, others := c.leader()
		release := others[0].disk.hold()
		leader.check("k")
		time.Sleep(2 * time.Second)
		release()
		time.Sleep(time.Second)
		for _, n := range c.nodes {
			require.Equal(t, heartbeatTimeout, n.server.raft.Load().ReloadableConfig().ElectionTimeout)
		}
	})
}

func TestTransfersToAStalledFollowerLeaveTheLeaderServing(t *testing.T) {
	runCluster(t, func(t *testing.T, c *testCluster) {
		leader, others := c.leader()
		stalled, sound := others[0], others[1]
		release := stalled.disk.hold()
		defer release()
		leader.check("k")
		for range 2 {
			require.Error(t, leader.TransferLeadership(stalled.settings.ID))
			time.Sleep(retryAfter)
		}
		began := time.Now()
		require.Equal(t, limiter.OK, leader.check("k").Status)
		require.Less(t, time.Since(began), heartbeatTimeout)

		require.NoError(t, sound.TransferLeadership(sound.settings.ID))
		require.NoError(t, sound.TransferLeadership(leader.settings.ID))
		require.EqualValues(t, testLimit-3, sound.check("k").Remaining)
	})
}

func TestEveryVoluntaryTransferDrainsTheLeader(t *testing.T) {
	for name, cause := range map[string]func(leader, follower *testNode) error{
		"transfer": func(_, follower *testNode) error { return follower.TransferLeadership("") },
		"remove":   func(leader, follower *testNode) error { return follower.RemoveMember(leader.settings.ID) },
		"shutdown": func(leader, _ *testNode) error { leader.HandOver(); return nil },
	} {
		runCluster(t, func(t *testing.T, c *testCluster) {
			old, others := c.leader()
			require.NoError(t, cause(old, others[0]), name)
			require.Zero(t, old.leadership.leading(), name)
			require.EqualValues(t, 1, old.drains.Load(), name)
		})
	}
}

func TestAHeartbeatChangesNothingUntilTheMainLoopTakesIt(t *testing.T) {
	runCluster(t, func(t *testing.T, c *testCluster) {
		leader, others := c.leader()
		term, release := leader.server.term(), leader.disk.hold()
		defer release()
		leader.server.raft.Load().Barrier(0) // The main loop now waits for the disk.
		synctest.Wait()

		sender := others[0].server.transport
		heartbeat := &raft.AppendEntriesRequest{RPCHeader: sender.header(), Term: term + 1}
		var response raft.AppendEntriesResponse
		require.NoError(t, sender.AppendEntries(leader.server.id, serverAddress(leader.network.address, leader.server.id), heartbeat, &response))
		require.True(t, leader.leadership.electedIn(term))

		release()
		synctest.Wait()
		require.Equal(t, term+1, leader.server.term())
	})
}

func TestWithoutAQuorumOfWorkingDisksNoNodeIsReadyAndNoConnectionsPileUp(t *testing.T) {
	runCluster(t, func(t *testing.T, c *testCluster) {
		leader, others := c.leader()
		releases := []func(){others[0].disk.hold(), others[1].disk.hold()}
		require.Equal(t, limiter.Uncertain, leader.check("k").Status)
		for _, n := range c.nodes {
			require.False(t, n.Status().Ready)
		}
		before := others[0].network.open.Load()
		time.Sleep(25 * time.Second)
		require.LessOrEqual(t, others[0].network.open.Load(), before+2)
		for _, release := range releases {
			release()
		}
		c.start()
	})
}

func TestAHungRaftLoopFirstStandsAsideAndThenStopsTheNode(t *testing.T) {
	var hung atomic.Bool
	var stopped error
	responds, busy := false, true
	w := watchdog{responds: func() bool { return responds }, busy: func() bool { return busy }, hung: &hung, fatal: func(err error) { stopped = err }}
	probe := func(times int) {
		for range times {
			w.check()
		}
	}
	probe(fatalProbes)
	require.False(t, hung.Load(), "it waits for the disk")
	busy = false
	probe(hungProbes)
	require.True(t, hung.Load())
	responds = true
	probe(1)
	require.False(t, hung.Load())
	responds = false
	probe(fatalProbes - 1)
	require.NoError(t, stopped)
	probe(1)
	require.ErrorIs(t, stopped, errRaftHung)
}

func TestAnotherNodeTakesOverFromALeaderWhoseRaftLoopHangs(t *testing.T) {
	runCluster(t, func(t *testing.T, c *testCluster) {
		leader, others := c.leader()
		// An observer that nobody reads blocks the main loop when it sees a request for a vote.
		blocked := make(chan raft.Observation)
		observer := raft.NewObserver(blocked, true, func(o *raft.Observation) bool {
			_, isVote := o.Data.(raft.RequestVoteRequest)
			return isVote
		})
		leader.server.raft.Load().RegisterObserver(observer)
		leader.server.transport.requests <- raft.RPC{
			Command: &raft.RequestVoteRequest{RPCHeader: leader.server.transport.header()}, RespChan: make(chan raft.RPCResponse, 1),
		}
		c.await("another leads", func() bool { return others[0].leadership.leading()+others[1].leadership.leading() != 0 })
		require.False(t, leader.Status().Ready)
		require.Equal(t, limiter.OK, leader.check("k").Status)
		go func() {
			for range blocked {
			}
		}()
		leader.server.raft.Load().DeregisterObserver(observer)
		close(blocked)
	})
}
