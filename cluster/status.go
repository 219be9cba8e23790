package cluster

import (
	"cmp"
	"context"
	"slices"

	"github.com/hashicorp/raft"

	"github.com/limitkv/limitkv/internal/node"
)

// Status returns this node's view of the cluster.
func (n *Node) Status() node.Status {
	own, lead := n.report(), n.leadership.leader()
	status := node.Status{
		Mode: node.Cluster, ClusterID: own.Cluster, Leader: plain(lead.id), Term: own.Term, Version: own.Version,
		Self: describe(&own, true), Records: n.machine.engine().Records(), Room: leastRoom(append(n.peers.reportsOf(own.Servers), &own)),
		DiskBytes: n.diskBytes.Load(), DiskFailing: n.config.Storage.Stalled(), Fence: own.Fence, Epoch: own.Epoch,
	}
	for _, server := range own.Servers {
		member := n.peers.describe(server)
		if server.ID == own.ID {
			status.Self.PeerAddress, status.Self.Voter = member.PeerAddress, member.Voter
			member = status.Self
		}
		status.Members = append(status.Members, member)
	}
	leaders := &own
	if lead.remote != nil {
		leaders = lead.remote.fresh()
	}
	if leaders != nil {
		status.Lag = leaders.Applied - min(own.Applied, leaders.Applied)
		status.Ready = own.CaughtUp && status.Self.Voter && leaders.Leading && !leaders.NoQuorum && own.Fence.AllowsReadiness()
	}
	return status
}

// leastRoom returns 0 if there are no reports.
func leastRoom(reports []*Report) int64 {
	if len(reports) == 0 {
		return 0
	}
	return slices.MinFunc(reports, func(a, b *Report) int { return cmp.Compare(a.Room, b.Room) }).Room
}

// describe returns what the configuration and its last report say of a member.
func (ps *peerSet) describe(server raft.Server) (member node.Member) {
	if last := ps.lastOf(server); last != nil {
		member = describe(&last.Report, ps.reportOf(server) != nil)
	}
	member.ID, member.PeerAddress, member.Voter = plain(server.ID), plain(server.Address), server.Suffrage == raft.Voter
	return member
}

func describe(report *Report, reachable bool) node.Member {
	return node.Member{
		ID: plain(report.ID), ClientAddress: report.ClientAddress, Reachable: reachable, Applied: report.Applied,
		Supports: orV1(report.Supports), Diverged: report.Diverged,
	}
}

// WatchLeader calls changed each time there is a new leader, until ctx ends.
func (n *Node) WatchLeader(ctx context.Context, changed func(id string)) {
	var last raft.ServerID
	for {
		next := n.leadership.leaderChanged()
		if id := n.leadership.leader().id; id != last && id != "" {
			last = id
			changed(plain(id))
		}
		select {
		case <-ctx.Done():
			return
		case <-next:
		}
	}
}
