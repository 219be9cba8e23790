// Package node is what a server, alone or in a cluster, says about itself. It lets
// commands and metrics describe a cluster without importing it.
package node

import (
	"errors"

	"github.com/limitkv/limitkv/internal/format"
)

// ErrNoLeader is the answer to a change of membership that found no leader to make it.
var ErrNoLeader = errors.New("no leader answered within --request-timeout")

// Mode is how a node keeps its state.
type Mode string

// The modes.
const (
	InMemory   Mode = "in-memory"
	Persistent Mode = "persistent"
	Cluster    Mode = "cluster"
)

// Member is one node as this one sees it.
type Member struct {
	ID string
	// ClientAddress is empty if unknown, and for a single node that was given none.
	ClientAddress string
	PeerAddress   string
	Voter         bool
	Reachable     bool
	Applied       uint64
	// Supports is the highest format version of the member's release, or 0 if it is not known.
	Supports format.Version
	// Diverged means that the member's state differed from the majority's, so it no longer votes.
	Diverged bool
}

// Status is a node's view at one moment. A single node is the leader of a cluster of one.
type Status struct {
	Mode Mode
	// ClusterID is empty on a single node, and until a cluster node has its first snapshot.
	ClusterID string
	Self      Member
	// Leader is the leader's ID, or empty if none is known.
	Leader string
	// Members includes Self once that has joined.
	Members []Member
	// Ready means caught up and able to serve.
	Ready bool
	// Unreachable is set only in the status of another shard, if the last poll of each of its addresses has failed.
	Unreachable bool
	// Fence is the node's own or, in the status of another shard, that of its leader.
	Fence Fence
	// Epoch is the version of the stored slot map, or 0 without one.
	Epoch uint64
	Term  uint64
	// Version is the active format version.
	Version format.Version
	// Lag is how many entries this node is behind the leader.
	Lag uint64

	// Room is how many bytes the fullest member that is up can take before refusals begin.
	Room        int64
	Records     int
	DiskBytes   int64
	DiskFailing bool
}

// Leads reports whether this node is the leader.
func (s *Status) Leads() bool { return s.Leader == s.Self.ID }

// Primary returns the node that clients should prefer: the leader or, since every node
// takes every command, this one while no leader is known.
func (s *Status) Primary() Member {
	for _, m := range s.Members {
		if m.ID == s.Leader && m.ClientAddress != "" {
			return m
		}
	}
	return s.Self
}

// Others returns the members, apart from the one named, that clients can be sent to.
func (s *Status) Others(id string) (others []Member) {
	for _, m := range s.Members {
		if m.ID != id && m.ClientAddress != "" {
			others = append(others, m)
		}
	}
	return others
}
