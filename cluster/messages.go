package cluster

import (
	"time"

	"github.com/hashicorp/raft"

	"github.com/limitkv/limitkv/cluster/peer"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/node"
)

// This file is what nodes say to each other beside Raft. Messages travel as gob, which matches
// fields by name. So no method or field may be renamed, and the zero value of a new field must
// describe a release that does not send it.

const handlerName = "Peer"

// The methods of handler.
const (
	askReport   peer.Method[bool, Report]                  = handlerName + ".Report"
	askTerm     peer.Method[raft.ServerID, uint64]         = handlerName + ".Term"
	askSubmit   peer.Method[*Batch, Answer]                = handlerName + ".Submit"
	askChange   peer.Method[*Change, bool]                 = handlerName + ".Change"
	askLeader   peer.Method[*LeaderQuestion, LeaderAnswer] = handlerName + ".LeaderQuestion"
	askQuestion peer.Method[[]byte, []byte]                = handlerName + ".Question"
	askClaim    peer.Method[*MembershipClaim, bool]        = handlerName + ".Claim"
)

// Report is a node's account of itself. Every node polls every other for it.
type Report struct {
	ID            raft.ServerID
	ClientAddress string
	// Cluster names the cluster whose state the node holds.
	Cluster string
	// Empty means that the node has no log at all.
	Empty bool
	// Peers and Seed are what an empty node would found a cluster with.
	Peers map[string]string
	Seed  string
	// Servers is the node's latest configuration, and Members its IDs, which are all that V1 sends.
	Servers []raft.Server
	Members []raft.ServerID

	Term, Applied     uint64
	Leading, CaughtUp bool
	// AppliedTerm is the term of the last entry or snapshot that the node has applied, or 0 if its release does not report it.
	AppliedTerm uint64
	// LastIndex is the end of the node's log, and Orphaned means that its leader's process seems to be gone.
	LastIndex uint64
	Orphaned  bool
	// Unfit means that the node cannot store entries or vote.
	Unfit bool
	// NoQuorum means that the node leads, but too few voters are fit for it to commit.
	NoQuorum bool
	// WriteTime is how long a write to the node's log takes at present.
	WriteTime time.Duration
	// Pressure is how short the node's own memory is.
	Pressure limiter.Pressure

	// Room is how many bytes it can take before refusals begin.
	Room int64
	// PolicyRevision counts the changes of policies that the node has applied.
	PolicyRevision uint64

	// Time is the cluster's steady time, or 0 if the node does not know it yet.
	Time limiter.Micros
	// Wall is the reading of the node's own wall clock, or 0 if its release does not report it.
	Wall limiter.Micros

	// Supports is the highest format version of the node's release, or 0 for V1.
	Supports format.Version
	// Version is the active format version as far as the node has applied the log, or 0 for V1.
	Version format.Version
	// Digests are the node's latest, and Diverged means that one differed from the majority's.
	Digests  []Digest
	Diverged bool

	// Epoch is the version of the slot map that the node has applied, or 0.
	Epoch uint64
	Fence node.Fence
	// Claimed means that the node is empty and has received a MembershipClaim.
	Claimed bool
	// Unseeded is fencingState.unseeded.
	Unseeded bool
}

// orV1 reads a version from a message. Releases that send none know only V1.
func orV1(v format.Version) format.Version { return max(v, format.V1) }

// Batch is the calls that a proposer had queued. A call is one connection's ops, encoded.
type Batch struct {
	// Lane is the proposer's ID. With Number it identifies the batch. A proposer's numbers rise,
	// and it has one batch out at a time.
	Lane, Number uint64
	// Resent is set if an earlier copy may have been applied.
	Resent bool
	// Calls keep their positions in every copy. One that is not to be run is empty.
	Calls [][]byte
	// Supports is the highest format version in which the sender can read results, or 0 for V1.
	Supports format.Version
	// Cluster is set by a sender that is no member, to the cluster that the batch is for.
	Cluster string
}

// Outcome is what became of one attempt at a batch.
type Outcome uint8

// The outcomes.
const (
	// Unknown means that the batch may be applied, now or later.
	Unknown Outcome = iota
	// Refused means that this copy of the batch will never be applied.
	Refused
	// Decided means that the answer has the results.
	Decided
)

// Answer is the leader's reply to a batch.
type Answer struct {
	Outcome Outcome
	// Results has each call's results, encoded.
	Results [][]byte
	// Applied is an index that covers every write acknowledged before the batch was sent.
	Applied uint64
	// Logged is set if the batch needed a commit.
	Logged bool
	// Version is the active format version, or 0 for V1.
	Version format.Version
}

// Verb is a kind of Change.
type Verb uint8

// The verbs.
const (
	Add Verb = iota
	Remove
	Transfer
)

// Change is an operator's request to change the membership or the leader.
type Change struct {
	Verb        Verb
	ID, Address string
}

// LeaderQuestion is a question for the leader of one cluster.
type LeaderQuestion struct {
	Cluster  string
	Question []byte
}

// LeaderAnswer has an answer only if the node led that cluster.
type LeaderAnswer struct {
	Led    bool
	Answer []byte
}

// handler answers the calls of other nodes.
type handler struct{ node *Node }

// Report answers a poll.
func (h handler) Report(_ bool, report *Report) error {
	*report = h.node.report()
	return nil
}

// Term returns the node's Raft term, or 0 if it is not the server asked for or has lost its vote.
func (h handler) Term(id raft.ServerID, term *uint64) error {
	if server := h.node.server; id == server.id && !server.diverged.Load() {
		*term = server.term()
	}
	return nil
}

// Submit decides a follower's batch.
func (h handler) Submit(batch *Batch, answer *Answer) error {
	if batch.Cluster == "" {
		*answer = h.node.decider.decide(batch)
	} else {
		*answer = h.node.decider.decideForwarded(batch, h.node.getFence())
	}
	return nil
}

// Change makes a change of membership or leadership, if this node leads.
func (h handler) Change(change *Change, led *bool) (err error) {
	*led, err = h.node.membership.submit(h.node.group.Context(), change)
	return err
}

// Question answers a question that was put with Node.Ask.
func (h handler) Question(question []byte, answer *[]byte) error {
	respond := h.node.respond.Load()
	if respond == nil {
		return errNoAnswer
	}
	*answer = (*respond)(question)
	return nil
}

// LeaderQuestion answers a question that was put with Node.Call.
func (h handler) LeaderQuestion(question *LeaderQuestion, answer *LeaderAnswer) error {
	*answer = h.node.answerAsLeader(question)
	return nil
}
