package cluster

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"

	"github.com/hashicorp/raft"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/node"
)

// A wiped or restored node has no local evidence of what it has lost, so the nodes that poll it supply that.
//
//   - A voter sends a MembershipClaim to each member's address that reports another cluster, or none. Empty nodes do
//     not bootstrap while one of them is claimed. A claim that arrives after the bootstrap is a conflict, which fences
//     the node. Both rules exempt a cluster that is bootstrapped from limitkv restore or init, which is deliberate.
//   - A Remote sends the Fencer's announcement to the nodes of another shard (service/shard/fencing.go).

// bootstrapDelay is how long an empty node listens for claims before it bootstraps a cluster without a seed.
const bootstrapDelay = 3 * pollEvery

// claimLogDelay is how long a claim blocks the bootstrap before it is logged. Every earlier report has expired by then.
const claimLogDelay = 2 * staleAfter

// Fencer decides whether a node may serve. Its methods are called concurrently, and must neither block nor call Node.Status.
type Fencer interface {
	GetFence() node.Fence
	// BuildAnnouncement returns the request to send to a polled node of another shard, or nil.
	BuildAnnouncement(polled PolledNode) []byte
}

// PolledNode is what a Remote has observed at one peer address.
type PolledNode struct {
	Address string
	// ExpectedCluster is the Remote's cluster ID, and ExpectedHasLeader is set if that cluster has a leader.
	ExpectedCluster   string
	ExpectedHasLeader bool
	// Cluster and Epoch are those of the node's Report.
	Cluster string
	Epoch   uint64
}

// MembershipClaim tells a node that a running cluster lists it as a member.
type MembershipClaim struct {
	Cluster string
	// Sender is the ID of the node that claims, and Leading is set if it leads.
	Sender  string
	Leading bool
}

// fencingState is a node's volatile state for fencing.
type fencingState struct {
	fencer atomic.Pointer[Fencer]
	// claim is the latest claim of a cluster other than the node's own.
	claim atomic.Pointer[MembershipClaim]
	// unseeded is set if this process has bootstrapped an empty cluster, or has joined one from such a process.
	unseeded atomic.Bool
}

// SetFencer installs the Fencer. Without one, the node is never fenced.
func (n *Node) SetFencer(fencer Fencer) { n.fencing.fencer.Store(&fencer) }

// GetClusterID returns the ID of the cluster whose state this node holds, or "" before its first snapshot.
func (n *Node) GetClusterID() string { return n.machine.cluster() }

func (n *Node) getFence() node.Fence {
	if fencer := n.fencing.fencer.Load(); fencer != nil {
		return (*fencer).GetFence()
	}
	return node.Fence{}
}

// GetBootstrapConflict returns a fence if this node's cluster was bootstrapped while an older one still listed the node.
func (n *Node) GetBootstrapConflict() node.Fence {
	claim := n.fencing.claim.Load()
	if claim == nil || !n.fencing.unseeded.Load() || n.machine.belongsTo(claim.Cluster) {
		return node.Fence{}
	}
	return node.Fence{State: node.FenceUnlisted, Detail: "this cluster was bootstrapped from empty data directories, but " + claim.describe()}
}

func (c *MembershipClaim) describe() string {
	return fmt.Sprintf("node %s of the running cluster %s lists this node as a member: stop all nodes and recover from %[1]s with "+
		"limitkv restore, or stop that cluster's nodes and restart this one to discard its data", c.Sender, c.Cluster)
}

// Claim records a MembershipClaim.
func (h handler) Claim(claim *MembershipClaim, _ *bool) error {
	if claim.Cluster != h.node.machine.cluster() {
		h.node.fencing.claim.Store(claim)
	}
	return nil
}

// claimMember sends a MembershipClaim if the polled node has a member's ID and address, but not this cluster's state.
func (n *Node) claimMember(polled *remote, report *Report) {
	clusterID := n.machine.cluster()
	if clusterID == "" || report.Cluster == clusterID {
		return
	}
	isVoter := slices.ContainsFunc(n.server.voters(), func(s raft.Server) bool { return s.ID == n.server.id })
	isListed := slices.ContainsFunc(n.server.members(), func(s raft.Server) bool {
		return plain(s.ID) == plain(report.ID) && plain(s.Address) == polled.Address
	})
	if !isVoter || !isListed {
		return
	}
	ctx, cancel := context.WithTimeout(n.group.Context(), staleAfter)
	defer cancel()
	claim := &MembershipClaim{Cluster: clusterID, Sender: n.config.ID, Leading: n.Leads()}
	_, _ = askClaim.Call(ctx, polled.Client, claim) // The next poll retries. Format 2 releases lack the method.
}

// checkUnclaimed returns an error if a running cluster lists one of the empty nodes that sent reports.
func (n *Node) checkUnclaimed(reports map[string]*Report) error {
	if claim := n.fencing.claim.Load(); claim != nil {
		return fmt.Errorf("this data directory is empty, but %s", claim.describe())
	}
	for _, report := range reports {
		if report.Claimed {
			return errors.New("a running cluster lists one of --peers as a member: see the log of that node")
		}
	}
	return nil
}

// sendAnnouncement sends the Fencer's announcement, if it has one, to a node that r has polled.
func (r *Remote) sendAnnouncement(fencer *Fencer, polled *remote, report *Report) {
	if fencer == nil {
		return
	}
	request := (*fencer).BuildAnnouncement(PolledNode{
		Address: polled.Address, ExpectedCluster: r.clusterID(), ExpectedHasLeader: r.knownLeader().id != "",
		Cluster: report.Cluster, Epoch: report.Epoch,
	})
	if request == nil {
		return
	}
	ctx, cancel := context.WithTimeout(r.group.Context(), staleAfter)
	defer cancel()
	if _, err := askQuestion.Call(ctx, polled.Client, request); err != nil {
		slog.Debug("cannot announce the slot map", "address", polled.Address, "error", err)
	}
}

// countWipedNodes returns how many polled addresses answer without the expected cluster's state.
func (r *Remote) countWipedNodes() (count int) {
	for _, polled := range r.peers.all() {
		if report := polled.fresh(); report != nil && report.Cluster != r.clusterID() {
			count++
		}
	}
	return count
}

// rejectFencedCalls returns a copy of batch without the calls that a fenced shard must not execute, and the
// results of those calls by index. Reshard ops remain, because they are what recovers the shard.
func (d *decider) rejectFencedCalls(batch *Batch) (remaining *Batch, results [][]byte) {
	remaining = new(*batch)
	remaining.Calls = slices.Clone(batch.Calls)
	results = make([][]byte, len(batch.Calls))
	status := limiter.NoLeader
	if batch.Resent {
		status = limiter.Uncertain
	}
	e := d.newEntry(*batch)
	for i, call := range batch.Calls {
		ops, err := e.appendCall(nil, call)
		if err != nil || len(ops) == 0 || ops[0].Kind == limiter.Reshard {
			continue
		}
		failures := make([]limiter.Result, len(ops))
		limiter.Fail(failures, status)
		results[i] = limiter.AppendResults(nil, failures)
		remaining.Calls[i] = nil
	}
	return remaining, results
}

// decideForwarded is decide for a batch from another shard, whose sender cannot apply this shard's fence.
func (d *decider) decideForwarded(batch *Batch, fence node.Fence) Answer {
	if fence.State == node.FenceVerifying {
		return Answer{Outcome: Refused}
	}
	if !fence.RejectsRequests() {
		return d.decide(batch)
	}
	remaining, rejections := d.rejectFencedCalls(batch)
	answer := d.decide(remaining)
	for i := range answer.Results {
		if rejections[i] != nil {
			answer.Results[i] = rejections[i]
		}
	}
	return answer
}
