package cluster

import (
	"slices"
	"time"

	"github.com/limitkv/limitkv/engine/limiter"
)

// report describes this node to its peers.
func (n *Node) report() Report {
	state := n.machine.engine()
	report := Report{
		ID: n.server.id, ClientAddress: n.config.ClientAddress, Cluster: n.machine.cluster(), Empty: true, Seed: n.seedDigest,
		Applied: n.machine.applied.Load(), Leading: n.leadership.leading() != 0, Term: n.server.term(),
		Unfit: n.server.Unfit(), WriteTime: n.server.writes.writeTime(), Pressure: n.config.Memory.Pressure(),
		Wall: n.config.Clock.Wall(), Supports: n.config.supports, Digests: n.machine.digests.latest(), Diverged: n.server.diverged.Load(),
		Servers: n.server.members(), Version: state.Version(), PolicyRevision: state.Policies().Revision(), Room: n.config.Room(),
	}
	report.AppliedTerm = n.server.applied.load().term
	report.NoQuorum = report.Leading && !n.leadership.hasQuorum()
	for _, member := range report.Servers {
		report.Members = append(report.Members, member.ID)
	}
	if r := n.server.raft.Load(); r != nil {
		following := n.progress.caughtUp() && time.Since(r.LastContact()) < staleAfter && !report.Unfit && n.machine.engineAt(0) != nil
		report.LastIndex, report.Orphaned = r.LastIndex(), n.leadership.orphaned()
		report.Empty = report.LastIndex == 0
		report.CaughtUp = (report.Leading || following) && slices.Contains(report.Members, n.server.id)
	}
	if report.Empty && !n.config.Join {
		report.Peers = n.config.Peers
	}
	if ownership := state.Ownership(); ownership != nil {
		report.Epoch = ownership.NoteVersion
	}
	report.Fence = n.getFence()
	report.Claimed = report.Empty && n.fencing.claim.Load() != nil
	report.Unseeded = n.fencing.unseeded.Load()
	if n.time.known.Load() {
		report.Time = n.config.Clock.Now()
	}
	return report
}

// pollPeers polls every other member, or before there are members every other one of --peers.
func (n *Node) pollPeers() {
	var addresses []string
	members := n.server.members()
	for _, member := range members {
		if plain(member.ID) != n.config.ID {
			addresses = append(addresses, plain(member.Address))
		}
	}
	for name, address := range n.config.Peers {
		if len(members) == 0 && name != n.config.ID {
			addresses = append(addresses, address)
		}
	}
	n.peers.pollAll(addresses)
	if applied := n.machine.applied.Load(); n.leadership.leading() != 0 {
		n.progress.note(applied, applied) // A leader that steps down starts out as a follower that keeps up.
	}
	n.notePeerPressure()
}

func (n *Node) notePeerPressure() {
	n.peerPressure.Store(uint32(n.peers.worstPressure(n.server.members())))
}

// heard passes a peer's report to the parts that learn from it.
func (n *Node) heard(report *Report, earliest limiter.Micros) {
	if !n.machine.belongsTo(report.Cluster) {
		return
	}
	n.time.follow(report, earliest, report.Leading && report.Term >= n.leadership.leader().term)
	if report.Leading {
		n.progress.note(n.machine.applied.Load(), report.Applied)
		n.policyProgress.note(n.machine.engine().Policies().Revision(), report.PolicyRevision)
	}
	n.notePeerPressure()
	n.leadership.changed.fire()
}
