package cluster

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/limitkv/limitkv/cluster/peer"
	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/background"
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/node"
)

// A node may be a client of dozens of clusters, so it polls each only often enough for the reports
// to stay fresh, and at the faster rate only while calls are looking for a leader.
const (
	remotePollEvery   = staleAfter / 2
	remoteSearchEvery = pollEvery / 2
)

// Remote is a client of another cluster that has the same secret. It follows that cluster's members
// and leader, and sends it calls as one of its followers would. It is safe for concurrent use.
type Remote struct {
	group    *background.Group
	peers    *peerSet
	proposer *proposer
	// seeds are the addresses to start from, and to go back to when no known member answers.
	seeds []string
	// detach stops the node from closing this client.
	detach func() bool

	// cluster is the cluster's ID. It is set once.
	cluster atomic.Pointer[string]
	// best is the report that says most about the members: the latest from the highest term.
	best    atomic.Pointer[Report]
	changed broadcast
	// search asks for an early poll.
	search chan struct{}
}

// Remote returns a client of the first cluster that it finds at these peer addresses.
func (n *Node) Remote(peerAddresses []string) *Remote { return n.RemoteOf("", peerAddresses) }

// RemoteOf returns a client of the cluster with this ID, some of whose members are at these peer
// addresses. The client ends with Close, or with the node.
func (n *Node) RemoteOf(clusterID string, peerAddresses []string) *Remote {
	group := background.NewGroup()
	r := &Remote{group: group, seeds: slices.Clone(peerAddresses), search: make(chan struct{}, 1)}
	if clusterID != "" {
		r.cluster.Store(&clusterID)
	}
	r.best.Store(&Report{})
	transport := peer.NewTransport(group.Context(), n.config.Network, "", nil) // It only makes calls.
	r.peers = &peerSet{group: group, transport: transport, elapsed: n.config.Clock.Elapsed, heard: r.heard}
	r.peers.notify = func(polled *remote, report *Report) { r.sendAnnouncement(n.fencing.fencer.Load(), polled, report) }
	r.proposer = &proposer{
		group: group, leaders: r, submit: r.submit, diskStalled: func() bool { return false },
		version:  func() format.Version { return orV1(r.best.Load().Version) },
		supports: n.config.supports, timeout: n.config.RequestTimeout, queue: make(chan *call, queuedCalls),
	}
	group.Go(r.proposer.run)
	group.Go(r.poll)
	r.detach = context.AfterFunc(n.group.Context(), group.Stop)
	return r
}

// Close ends the client. Calls that are under way fail.
func (r *Remote) Close() {
	r.detach()
	r.group.Stop()
}

func (r *Remote) clusterID() string {
	if id := r.cluster.Load(); id != nil {
		return *id
	}
	return ""
}

func (r *Remote) members() []raft.Server { return r.best.Load().Servers }

func (r *Remote) poll() {
	for {
		var addresses []string
		for _, member := range r.members() {
			addresses = append(addresses, plain(member.Address))
		}
		if len(r.peers.reportsOf(r.members())) == 0 {
			addresses = append(addresses, r.seeds...)
		}
		r.peers.pollAll(slices.Compact(slices.Sorted(slices.Values(addresses))))
		if !r.group.Sleep(remoteSearchEvery) {
			return
		}
		interval := remotePollEvery
		if r.knownLeader().id == "" {
			interval = pollEvery // A restarted node waits only briefly for announcements (fencing.go).
		}
		select {
		case <-r.search:
		case <-time.After(interval - remoteSearchEvery):
		case <-r.group.Context().Done():
			return
		}
	}
}

func (r *Remote) pollSoon() {
	select {
	case r.search <- struct{}{}:
	default:
	}
}

func (r *Remote) heard(report *Report, _ limiter.Micros) {
	if report.Cluster == "" {
		return
	}
	r.cluster.CompareAndSwap(nil, &report.Cluster)
	if report.Cluster != r.clusterID() {
		return
	}
	best := r.best.Load()
	if report.Term > best.Term || report.Term == best.Term && (report.Leading || !best.Leading && report.Applied >= best.Applied) {
		r.best.CompareAndSwap(best, report) // If another report won, the next poll decides.
		if !slices.Equal(report.Servers, best.Servers) {
			r.pollSoon()
		}
	}
	r.changed.fire()
}

// leader implements leaderSource.
func (r *Remote) leader() leader {
	best := r.knownLeader()
	if best.id == "" {
		r.pollSoon()
	}
	return best
}

func (r *Remote) knownLeader() (best leader) {
	id := r.clusterID()
	for _, candidate := range r.peers.all() {
		if report := candidate.fresh(); report != nil && report.Cluster == id && report.Leading && report.Term >= best.term {
			best = leader{report.ID, report.Term, candidate}
		}
	}
	return best
}

// leaderChanged implements leaderSource.
func (r *Remote) leaderChanged() <-chan struct{} { return r.changed.wait() }

func (r *Remote) submit(to leader, batch *Batch) Answer {
	batch.Cluster = r.clusterID()
	answer := submitTo(r.group.Context(), to.remote, batch)
	if answer.Outcome != Decided {
		r.pollSoon()
	}
	return answer
}

// Execute is Node.Execute on the other cluster.
func (r *Remote) Execute(b *engine.Batch) { r.proposer.executeBatch(b) }

// Call is Node.Call on the other cluster.
func (r *Remote) Call(question []byte) ([]byte, error) {
	return callLeader(r.proposer, func(ctx context.Context, to leader) (LeaderAnswer, error) {
		answer, err := askLeader.Call(ctx, to.remote.Client, &LeaderQuestion{r.clusterID(), question})
		if !answer.Led {
			r.pollSoon()
		}
		return answer, err
	})
}

// Ask puts a question to all of the other cluster's members, and returns the answers that come within a second.
func (r *Remote) Ask(question []byte) [][]byte { return r.peers.ask(r.members(), question) }

// Pressure returns the worst memory pressure among the other cluster's members that are up.
func (r *Remote) Pressure() limiter.Pressure { return r.peers.worstPressure(r.members()) }

// Status describes the other cluster. It has no Self and no Records, and is ready if its leader can commit.
func (r *Remote) Status() node.Status {
	best, lead := r.best.Load(), r.knownLeader()
	status := node.Status{
		Mode: node.Cluster, ClusterID: r.clusterID(), Leader: plain(lead.id), Term: best.Term, Version: best.Version,
		Room: leastRoom(r.peers.reportsOf(best.Servers)),
	}
	for _, server := range best.Servers {
		status.Members = append(status.Members, r.peers.describe(server))
	}
	status.Unreachable = len(r.peers.all()) > 0
	for _, polled := range r.peers.all() {
		status.Unreachable = status.Unreachable && polled.lost.Load()
	}
	if report := lead.remote.fresh(); report != nil {
		status.Ready = !report.NoQuorum && report.Fence.State == node.FenceNone
		status.Fence = report.Fence
		status.Epoch = report.Epoch
	} else if count := r.countWipedNodes(); count > 0 && status.ClusterID != "" {
		status.Fence = node.Fence{State: node.FenceUnlisted, Detail: fmt.Sprintf(
			"the shard has no leader, and %d of its addresses respond without the data of cluster %s: recover it from a survivor "+
				"and run RL.SHARD ADD, or run RL.SHARD REPLACE if it has none", count, status.ClusterID)}
	}
	return status
}
