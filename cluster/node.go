// Package cluster replicates the engine over several nodes with Raft.
//
// A call takes this way through the parts of a Node:
//
//   - The proposer of the node that received it queues it, and sends it to the leader in a
//     numbered batch, again and again if need be (proposer.go, delivery.go).
//   - The leader's decider answers the calls that change nothing from its own state, and commits
//     the others to the log (decider.go).
//   - Every node's state machine applies the entry to its engine. It keeps the results in the
//     deduplication table, so a batch that is sent again is not charged again (statemachine.go).
//
// Beside that, every node polls the others for their reports (peers.go). From those and from Raft,
// leadership knows who leads (leadership.go), and membership adds and removes nodes
// (membership.go). The reports also carry the time (timekeeper.go) and digests of the replicas
// (digest.go). The Raft library is wrapped in raftserver.go and rafttransport.go.
//
// A node reaches the world only through the Storage, Network and Clock in its Config, and never
// waits while it holds a mutex. So whole clusters can run under testing/synctest.
package cluster

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net/rpc"
	"sync/atomic"
	"time"

	"github.com/limitkv/limitkv/cluster/peer"
	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/background"
	"github.com/limitkv/limitkv/internal/clock"
	"github.com/limitkv/limitkv/internal/format"
)

// shutdownTimeout bounds the wait for Raft, which a stalled disk would make endless.
const shutdownTimeout = 3 * time.Second

// Config is what a Node needs.
type Config struct {
	ID string
	// Peers maps IDs to peer addresses. It matters only until the cluster is founded.
	Peers map[string]string
	// Join makes an empty node wait to be added, and never found a cluster.
	Join          bool
	ClientAddress string

	Network peer.Network
	// Storage is closed by the node, also if Open fails.
	Storage Storage
	Clock   *clock.Clock
	Memory  Memory
	// Room, if set, returns how many more bytes this node can take before refusals begin.
	Room func() int64

	RequestTimeout time.Duration
	// SnapshotBytes, if set, is how much log causes a snapshot. By default that follows the size of the state.
	SnapshotBytes int64
	// Drain, if set, is called on the leader before it transfers leadership, to hold its clients'
	// calls. The function that it returns is called when the transfer has succeeded or failed.
	Drain func() (resume func())
	// Fatal is told of an error after which the node cannot go on. It must not wait for Close.
	Fatal func(error)

	// supports lets a test stand in for an older release. Zero means format.Latest.
	supports format.Version
}

// Memory is this process's memory gauge.
type Memory interface {
	Pressure() limiter.Pressure
	// Sweep removes an engine's expired records.
	Sweep(*engine.Engine)
}

// Node is one member of a cluster. It only connects the parts, which do the work.
type Node struct {
	config Config
	// group has every goroutine that may wait for Raft.
	group *background.Group

	transport  *peer.Transport
	server     *raftServer
	machine    *stateMachine
	peers      *peerSet
	time       *timekeeper
	leadership *leadership
	membership *membership
	decider    *decider
	proposer   *proposer
	// progress follows the leader's log, and policyProgress its policies.
	progress, policyProgress progress

	fencing fencingState
	// seedDigest identifies the restored state that this node would found a cluster with.
	seedDigest string
	// peerPressure is the worst limiter.Pressure among the other members that are up.
	peerPressure atomic.Uint32
	diskBytes    atomic.Int64
	// respond is the function given to AnswerWith.
	respond atomic.Pointer[func(question []byte) []byte]
}

// Open starts a node. It returns at once; calls are held until there is a leader.
func Open(config Config) (*Node, error) {
	n := newNode(config)
	if err := n.start(); err != nil {
		return nil, errors.Join(err, n.Close())
	}
	return n, nil
}

func newNode(config Config) *Node {
	if config.Drain == nil {
		config.Drain = func() func() { return func() {} }
	}
	if config.Room == nil {
		config.Room = func() int64 { return 0 }
	}
	config.supports = cmp.Or(config.supports, format.Latest)
	group, incarnation := background.NewGroup(), config.Storage.Incarnation()
	server, machine := newRaftServer(serverID(config.ID, incarnation), config.Storage), newStateMachine(config.Fatal)
	n := &Node{config: config, group: group, server: server, machine: machine}
	n.transport = peer.NewTransport(group.Context(), config.Network, incarnation, server)
	n.peers = &peerSet{group: group, transport: n.transport, elapsed: config.Clock.Elapsed, heard: n.heard, notify: n.claimMember}
	n.time = &timekeeper{clock: config.Clock, machine: machine, server: server, peers: n.peers}
	n.leadership = &leadership{group: group, server: server, peers: n.peers, machine: machine, time: n.time, drain: config.Drain}
	n.decider = &decider{server: server, leadership: n.leadership, machine: machine, now: config.Clock.Now, pressure: n.Pressure}
	n.time.setOffset = n.decider.setWallOffset
	n.membership = &membership{
		group: group, server: server, peers: n.peers, machine: machine, leadership: n.leadership,
		supports: config.supports, raiseVersion: n.decider.raiseVersion, queue: make(chan pendingChange),
	}
	n.proposer = &proposer{
		group: group, leaders: n.leadership, submit: n.submit, diskStalled: config.Storage.Stalled,
		version: machine.version, supports: config.supports, timeout: config.RequestTimeout, queue: make(chan *call, queuedCalls),
	}
	return n
}

func (n *Node) start() error {
	calls := rpc.NewServer()
	if err := calls.RegisterName(handlerName, handler{n}); err != nil {
		return err
	}
	if err := n.startOrFound(); err != nil {
		return err
	}
	// Only now may peers ask: a node that is still loading would seem empty.
	n.group.Go(func() { n.transport.Serve(calls) })
	n.group.Go(n.proposer.run)
	n.group.Go(n.membership.run)
	n.pollPeers()
	n.group.Every(pollEvery, n.pollPeers)
	n.group.Every(time.Second, func() {
		n.diskBytes.Store(n.config.Storage.Size())
		n.config.Memory.Sweep(n.machine.engine())
	})
	return nil
}

func (n *Node) startRaft() error {
	comparer := &digestComparer{server: n.server, peers: n.peers, own: n.machine.digests.latest}
	if err := comparer.load(); err != nil {
		return err
	}
	if err := n.server.start(n.group, n.machine, n.transport); err != nil {
		return err
	}
	n.group.Go(n.leadership.watch)
	n.group.Go(func() { compact(n.group, n.server, n.machine, n.config.SnapshotBytes) })
	n.group.Every(pollEvery, n.leadership.tuneElections)
	n.group.Every(successionCheckEvery, n.leadership.succeedDeadLeader)
	n.group.Every(time.Second, n.decider.tick)
	n.group.Every(probeEvery, newWatchdog(n.server, n.machine, n.config.Fatal).check)
	n.group.Every(pollEvery, comparer.compare)
	n.group.Every(time.Second, func() {
		if n.leadership.leading() != 0 {
			n.time.steer()
		}
	})
	n.group.Go(n.recordVersion)
	return n.config.Storage.DropSeed()
}

// recordVersion keeps the storage's format at the active version. It may lag, as on a full disk,
// because each entry and snapshot also carries a version that an older release refuses.
func (n *Node) recordVersion() {
	for recorded := format.V1; recorded < format.Latest && n.group.Sleep(pollEvery); {
		active := n.machine.version()
		if active == recorded {
			continue
		}
		if err := n.config.Storage.RaiseFormat(active); err != nil {
			slog.Warn("cannot record the new format version; trying again", "error", err)
			n.group.Sleep(repeatAfter)
			continue
		}
		recorded = active
	}
}

// submit makes one attempt to have a batch decided.
func (n *Node) submit(to leader, batch *Batch) Answer {
	if to.remote == nil {
		return n.decider.decide(batch)
	}
	return submitTo(n.group.Context(), to.remote, batch)
}

func submitTo(ctx context.Context, leader *remote, batch *Batch) Answer {
	switch answer, err := askSubmit.Call(ctx, leader.Client, batch); {
	case err == nil:
		return answer
	case errors.Is(err, peer.ErrNotSent):
		return Answer{Outcome: Refused}
	default:
		return Answer{Outcome: Unknown}
	}
}

// Local returns this node's engine as it stands, which may be behind the leader's.
func (n *Node) Local() *engine.Engine { return n.machine.engine() }

// Pressure returns the worst memory pressure among the members that are up.
func (n *Node) Pressure() limiter.Pressure {
	return max(n.config.Memory.Pressure(), limiter.Pressure(n.peerPressure.Load()))
}

// Leads reports whether this node is the leader and able to serve.
func (n *Node) Leads() bool { return n.leadership.leading() != 0 }

// PoliciesCurrent reports whether Local has the policies that the leader had within the last second.
func (n *Node) PoliciesCurrent() bool {
	return n.Leads() || n.policyProgress.caughtUp() && n.machine.engineAt(0) != nil && !n.server.diverged.Load()
}

// Digest returns the index of the last entry applied, and a digest of the state there.
// It is exact only while nothing is being applied.
func (n *Node) Digest() (applied, digest uint64) {
	return n.machine.applied.Load(), n.machine.engine().Digest()
}

// AddMember adds a running, empty node. It becomes a voter once it has caught up.
func (n *Node) AddMember(id, address string) error {
	if err := errors.Join(CheckID(id), CheckAddress(address)); err != nil {
		return err
	}
	return n.membership.request(&Change{Add, id, address}, n.config.RequestTimeout)
}

// RemoveMember removes a member, unless that would leave no majority of the voters up.
func (n *Node) RemoveMember(id string) error {
	return n.membership.request(&Change{Verb: Remove, ID: id}, n.config.RequestTimeout)
}

// TransferLeadership makes a voter the leader: the one named, or any other if id is empty.
func (n *Node) TransferLeadership(id string) error {
	return n.membership.request(&Change{Verb: Transfer, ID: id}, n.config.RequestTimeout)
}

// HandOver passes leadership on, if this node has it and another can take it.
func (n *Node) HandOver() {
	const attempts = 3
	ctx, cancel := context.WithTimeout(n.group.Context(), shutdownTimeout)
	defer cancel()
	for range attempts {
		// A transfer logs its own failure.
		if _, err := n.membership.submit(ctx, &Change{Verb: Transfer}); err == nil || errors.Is(err, errNoSuccessor) {
			return
		}
	}
}

// Close stops the node, and fails the calls that are under way. If the disk has stalled, Close returns
// after shutdownTimeout, and the node's last goroutines end when the write does.
func (n *Node) Close() error {
	closed := make(chan error, 1)
	go func() {
		// This closes all connections, so a leader steps down and answers whoever waits for a commit.
		n.group.Stop()
		err := n.server.stop()
		n.machine.endScans()
		closed <- errors.Join(err, n.config.Storage.Close())
	}()
	select {
	case err := <-closed:
		return err
	case <-time.After(shutdownTimeout):
		slog.Warn("leaving without waiting for the disk")
		return nil
	}
}
