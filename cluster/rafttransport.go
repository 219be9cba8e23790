package cluster

import (
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/limitkv/limitkv/internal/background"
	"github.com/limitkv/limitkv/internal/fault"
)

const (
	// raftIOTimeout is how long a leader waits for a follower to store entries, which takes one write.
	raftIOTimeout = 3 * time.Second
	// patientIOTimeout is for votes and snapshots, which take the receiver six syncs or more.
	patientIOTimeout = maxElectionTimeout
	// slowestSnapshotRate, in bytes a second, extends that for a large snapshot.
	slowestSnapshotRate = 80 << 10
)

var errNoRequests = errors.New("this node takes no Raft requests at present")

// raftTransport stands between Raft and its network transport. It sees to it that only Raft's main
// loop changes Raft's state, and that requests do not pile up while that loop is blocked.
type raftTransport struct {
	*raft.NetworkTransport
	// patient sends the requests that get patientIOTimeout.
	patient *raft.NetworkTransport
	group   *background.Group
	server  *raftServer
	// requests is read by Raft's main loop.
	requests chan raft.RPC
	// heartbeat holds a heartbeat that has been answered, until the main loop can take it.
	heartbeat chan raft.RPC
	// deliveryLock is a binary semaphore. It is held while a request from the network, other than a heartbeat, is
	// prepared and passed to the main loop, and for the whole installation of a snapshot.
	deliveryLock chan struct{}
	// installing is positive while a snapshot is being installed.
	installing atomic.Int32

	mu sync.Mutex
	// matched is how far each follower's log matches the log of the leader of a term.
	matched map[raft.ServerID]position
}

// position is a term and a log index.
type position struct{ term, index uint64 }

func newRaftTransport(group *background.Group, server *raftServer, stream raft.StreamLayer, logger hclog.Logger) *raftTransport {
	t := &raftTransport{
		NetworkTransport: raft.NewNetworkTransportWithConfig(&raft.NetworkTransportConfig{
			Stream: stream, Logger: logger, MaxPool: 3, Timeout: raftIOTimeout,
			// Pipelined replication can deadlock (hashicorp/raft#612), and would bypass AppendEntries below.
			MaxRPCsInFlight: 1,
		}),
		patient: raft.NewNetworkTransportWithConfig(&raft.NetworkTransportConfig{
			Stream: dialOnly{stream, group.Context().Done()}, Logger: logger, MaxPool: 1, Timeout: patientIOTimeout,
		}),
		group: group, server: server, requests: make(chan raft.RPC), heartbeat: make(chan raft.RPC, 1),
		deliveryLock: make(chan struct{}, 1), matched: map[raft.ServerID]position{},
	}
	t.patient.TimeoutScale = slowestSnapshotRate * int(patientIOTimeout/time.Second)
	group.Go(t.forwardRequests)
	group.Go(t.forwardHeartbeats)
	return t
}

// dialOnly is a stream layer that leaves incoming connections to another user.
type dialOnly struct {
	raft.StreamLayer
	closed <-chan struct{}
}

func (d dialOnly) Accept() (net.Conn, error) {
	<-d.closed
	return nil, net.ErrClosed
}

// Close implements raft.WithClose.
func (t *raftTransport) Close() error {
	return errors.Join(t.NetworkTransport.Close(), t.patient.Close())
}

// RequestPreVote implements raft.WithPreVote. It leaves a connection ready for the vote.
func (t *raftTransport) RequestPreVote(
	id raft.ServerID, to raft.ServerAddress, request *raft.RequestPreVoteRequest, response *raft.RequestPreVoteResponse,
) error {
	if err := t.server.watermark.checkCandidateLog(position{term: request.LastLogTerm, index: request.LastLogIndex}); err != nil {
		return err
	}
	return t.patient.RequestPreVote(id, to, request, response)
}

// RequestVote implements raft.Transport.
func (t *raftTransport) RequestVote(id raft.ServerID, to raft.ServerAddress, request *raft.RequestVoteRequest, response *raft.RequestVoteResponse) error {
	if err := t.server.watermark.checkCandidateLog(position{term: request.LastLogTerm, index: request.LastLogIndex}); err != nil {
		return err
	}
	return t.patient.RequestVote(id, to, request, response)
}

// InstallSnapshot implements raft.Transport.
func (t *raftTransport) InstallSnapshot(
	id raft.ServerID, to raft.ServerAddress, request *raft.InstallSnapshotRequest, response *raft.InstallSnapshotResponse, data io.Reader,
) error {
	if err := t.checkRequestTerm(request.Term); err != nil {
		return err
	}
	return t.patient.InstallSnapshot(id, to, request, response, data)
}

// Consumer implements raft.Transport.
func (t *raftTransport) Consumer() <-chan raft.RPC { return t.requests }

// SetHeartbeatHandler implements raft.Transport. It discards Raft's handler, which changes the term
// and the state while the main loop is using them. A deposed leader could then store its entries
// under its successor's term (hashicorp/raft#695).
func (t *raftTransport) SetHeartbeatHandler(unsynchronised func(raft.RPC)) {
	handler := t.answerHeartbeat
	if fault.Broken(fault.HeartbeatFastPath) {
		handler = unsynchronised
	}
	t.NetworkTransport.SetHeartbeatHandler(handler)
}

// answerHeartbeat answers at once, so that a leader keeps its lease while this node's main loop
// waits for a slow disk. It changes nothing, and leaves a copy for the main loop. No commit or read
// depends on the answer to a heartbeat.
func (t *raftTransport) answerHeartbeat(rpc raft.RPC) {
	if t.server.diverged.Load() {
		rpc.Respond(nil, errNoRequests)
		return
	}
	request, term := rpc.Command.(*raft.AppendEntriesRequest), t.server.term()
	if request.Term >= term {
		select {
		case t.heartbeat <- withoutSender(request):
		default:
		}
	}
	rpc.Respond(&raft.AppendEntriesResponse{Term: term, Success: request.Term == term}, nil)
}

// withoutSender returns a request whose response nobody reads.
func withoutSender(request raft.WithRPCHeader) raft.RPC {
	return raft.RPC{Command: request, RespChan: make(chan raft.RPCResponse, 1)}
}

func (t *raftTransport) forwardHeartbeats() {
	for {
		select {
		case rpc := <-t.heartbeat:
			t.offer(rpc, heartbeatTimeout)
		case <-t.group.Context().Done():
			return
		}
	}
}

func (t *raftTransport) forwardRequests() {
	for {
		select {
		case rpc := <-t.NetworkTransport.Consumer():
			t.forward(rpc)
		case <-t.group.Context().Done():
			return
		}
	}
}

// forward passes a request to the main loop without blocking. It fails the request once its sender
// has timed out, which frees the connection and the entries that it holds.
func (t *raftTransport) forward(rpc raft.RPC) {
	if !t.tryDeliverEntries(rpc) {
		t.group.Go(func() { t.deliver(rpc) })
	}
}

// tryDeliverEntries is the fast path of deliver, for an AppendEntries request that finds the main loop idle.
func (t *raftTransport) tryDeliverEntries(rpc raft.RPC) bool {
	if _, isAppend := rpc.Command.(*raft.AppendEntriesRequest); !isAppend {
		return false
	}
	select {
	case t.deliveryLock <- struct{}{}:
		defer func() { <-t.deliveryLock }()
	default:
		return false
	}
	if t.prepareRequest(rpc) != nil {
		return false
	}
	select {
	case t.requests <- rpc:
		return true
	default:
		return false
	}
}

// deliver passes a request from the network to the main loop, or responds with an error.
func (t *raftTransport) deliver(rpc raft.RPC) {
	deadline := time.Now().Add(raftIOTimeout)
	select {
	case t.deliveryLock <- struct{}{}:
	case <-time.After(raftIOTimeout):
		respond(rpc, raft.RPCResponse{Error: errNoRequests})
		return
	case <-t.group.Context().Done():
		respond(rpc, raft.RPCResponse{Error: errNoRequests})
		return
	}
	response := t.deliverLocked(rpc, deadline)
	<-t.deliveryLock
	// During a shutdown the main loop may still be reading rpc.Reader, and the connection is being closed.
	if response != nil && t.group.Context().Err() == nil {
		respond(rpc, *response)
	}
}

// deliverLocked returns nil if the main loop has taken the request and will respond to it.
func (t *raftTransport) deliverLocked(rpc raft.RPC, deadline time.Time) *raft.RPCResponse {
	if err := t.prepareRequest(rpc); err != nil {
		return &raft.RPCResponse{Error: err}
	}
	if request, isSnapshot := rpc.Command.(*raft.InstallSnapshotRequest); isSnapshot {
		t.installing.Add(1)
		defer t.installing.Add(-1)
		return new(t.installSnapshot(rpc, request))
	}
	if !t.offer(rpc, time.Until(deadline)) {
		return &raft.RPCResponse{Error: errNoRequests}
	}
	return nil
}

// prepareRequest adapts a request from the network for the main loop, or returns why it is rejected. It is idempotent.
func (t *raftTransport) prepareRequest(rpc raft.RPC) error {
	if t.server.diverged.Load() {
		return errNoRequests
	}
	switch request := rpc.Command.(type) {
	case *raft.AppendEntriesRequest:
		if err := t.server.checkLeaderEntries(request); err != nil {
			return err
		}
		skipAppliedEntries(request, t.server.getAppliedIndex())
	case *raft.InstallSnapshotRequest:
		return t.server.checkLeaderEntry(request.Term, position{term: request.LastLogTerm, index: request.LastLogIndex})
	case *raft.RequestPreVoteRequest:
		return t.server.watermark.checkCandidateLog(position{term: request.LastLogTerm, index: request.LastLogIndex})
	case *raft.RequestVoteRequest:
		return t.server.watermark.checkCandidateLog(position{term: request.LastLogTerm, index: request.LastLogIndex})
	case *raft.TimeoutNowRequest:
		// The request has no term, so Raft would obey a delayed one from a deposed leader, and depose the current one.
		if leaderID := t.server.getLeaderID(); leaderID != "" && leaderID != raft.ServerID(request.ID) {
			return fmt.Errorf("rejected TimeoutNow from %s: the leader is %s", request.ID, leaderID)
		}
	}
	return nil
}

// respond sends the response to a request from the network.
func respond(rpc raft.RPC, response raft.RPCResponse) {
	if rpc.Reader != nil {
		_, _ = io.Copy(io.Discard, rpc.Reader) // The rest of a snapshot must not be read as requests.
	}
	rpc.RespChan <- response
}

// offer reports whether the main loop took a request within timeout.
func (t *raftTransport) offer(rpc raft.RPC, timeout time.Duration) bool {
	select {
	case t.requests <- rpc:
		return true
	case <-time.After(timeout):
	case <-t.group.Context().Done():
	}
	return false
}

// callMainLoop passes a request to the main loop and returns its response. It does not use rpc.RespChan.
func (t *raftTransport) callMainLoop(rpc raft.RPC) raft.RPCResponse {
	responses := make(chan raft.RPCResponse, 1)
	rpc.RespChan = responses
	if !t.offer(rpc, raftIOTimeout) {
		return raft.RPCResponse{Error: errNoRequests}
	}
	select {
	case response := <-responses:
		return response
	case <-t.group.Context().Done():
		return raft.RPCResponse{Error: errNoRequests}
	}
}

func (t *raftTransport) header() raft.RPCHeader {
	return raft.RPCHeader{ProtocolVersion: raft.ProtocolVersionMax, ID: []byte(t.server.id), Addr: []byte(t.LocalAddr())}
}

// probe reports whether the main loop takes a request in time. The request is from term 0, so a
// server that has a term ignores it.
func (t *raftTransport) probe(timeout time.Duration) bool {
	return t.server.term() == 0 || t.offer(withoutSender(&raft.AppendEntriesRequest{RPCHeader: t.header()}), timeout)
}

// AppendEntries implements raft.Transport. It announces no commit that rests on the leader's own
// unfinished write, and none beyond the entries that this request shows to match.
func (t *raftTransport) AppendEntries(id raft.ServerID, to raft.ServerAddress, request *raft.AppendEntriesRequest, response *raft.AppendEntriesResponse) error {
	if err := t.checkRequestTerm(request.Term); err != nil {
		return err
	}
	last := request.PrevLogEntry + uint64(len(request.Entries))
	request.LeaderCommitIndex = t.server.log.onDisk(min(request.LeaderCommitIndex, last))
	err := t.NetworkTransport.AppendEntries(id, to, request, response)
	if err == nil && response.Success && last > 0 {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.matched[id] = position{request.Term, last}
	}
	return err
}

// checkRequestTerm returns an error if this node has left the term in which it began to build a request as leader.
//
// Raft's replication goroutines outlive the leadership. One can read entries or a commit index that the next leader has
// since written, and send them in the old term to a follower that is still in it (hashicorp/raft#778). The term changes
// before the log does, so a request that passes this check was built entirely in its own term.
func (t *raftTransport) checkRequestTerm(requestTerm uint64) error {
	if currentTerm := t.server.term(); currentTerm > requestTerm {
		return fmt.Errorf("request of term %d not sent: the current term is %d", requestTerm, currentTerm)
	}
	return nil
}

// hasStored reports whether a follower has acknowledged the log of a term's leader up to an index.
func (t *raftTransport) hasStored(id raft.ServerID, term, index uint64) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.matched[id].term == term && t.matched[id].index >= index
}

// standForElection makes this node a candidate at once, as a leader that hands over would.
func (t *raftTransport) standForElection() {
	t.offer(withoutSender(&raft.TimeoutNowRequest{RPCHeader: t.header()}), orphanedAfter)
}

// startElection tells a follower to stand for election at once.
func (t *raftTransport) startElection(follower raft.Server) error {
	return t.TimeoutNow(follower.ID, follower.Address, &raft.TimeoutNowRequest{RPCHeader: t.header()}, &raft.TimeoutNowResponse{})
}
