package client

import (
	"context"

	"github.com/redis/go-redis/v9"
)

// Status is one node's view of its cluster. A single node is a cluster of one.
type Status struct {
	Mode string
	// ID is the node that answered. Leader is empty while it knows of none.
	ID, Leader string
	// Ready means caught up and able to serve.
	Ready bool
	// Term is Raft's. Applied is the last entry that the node has applied, and Lag how many are still to apply.
	Term, Applied, Lag int64
	// Format is the version of the formats that the cluster is using.
	Format  int64
	Members []Member
}

// Member is one node of a cluster.
type Member struct {
	ID, PeerAddress, ClientAddress string
	Voter, Reachable               bool
	Applied                        int64
	// SupportsFormat is the highest version that the node can use.
	SupportsFormat int64
	// Diverged is set if its state was found to differ from the majority's.
	Diverged bool
}

// ClusterStatus returns membership and leadership. The servers of a Ring are no cluster:
// ask each through a Client of its own.
func (c *Client) ClusterStatus(ctx context.Context) (Status, error) {
	if c.ring != nil {
		return Status{}, invalid("each server of a Ring has its own status; call New on its shard's client")
	}
	reply, err := c.query(ctx, redis.NewCmd(ctx, "rl.cluster", "status"))
	f := fieldsOf(reply)
	status := Status{
		Mode: f.text("mode"), ID: f.text("id"), Leader: f.text("leader"), Ready: f.flag("ready"),
		Term: f.number("term"), Applied: f.number("applied"), Lag: f.number("lag"), Format: f.number("format"),
	}
	for _, item := range listOf(f["members"]) {
		m := fieldsOf(item)
		status.Members = append(status.Members, Member{
			ID: m.text("id"), PeerAddress: m.text("peer_address"), ClientAddress: m.text("client_address"),
			Voter: m.flag("voter"), Reachable: m.flag("reachable"), Applied: m.number("applied"),
			SupportsFormat: m.number("supports_format"), Diverged: m.flag("diverged"),
		})
	}
	return status, err
}
