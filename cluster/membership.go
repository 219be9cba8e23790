package cluster

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/rpc"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/limitkv/limitkv/internal/background"
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/node"
)

// membership changes who is in the cluster and who leads it. On the leader, one goroutine makes
// all changes, one at a time: those that operators ask for, and those that need no operator. It
// also raises the format version, so that no old node can be added while it does.
type membership struct {
	group      *background.Group
	server     *raftServer
	peers      *peerSet
	machine    *stateMachine
	leadership *leadership
	// supports is this node's highest format version, and raiseVersion makes a version the active one.
	supports     format.Version
	raiseVersion func(format.Version)
	queue        chan pendingChange
	// lastRefusal keeps a node that cannot rejoin from being logged at every poll.
	lastRefusal string
}

type pendingChange struct {
	*Change
	done chan changeResult
}

type changeResult struct {
	// led is false if the change must be taken to another node.
	led bool
	err error
}

// request takes a change to the leader, wherever that is.
func (m *membership) request(change *Change, timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(m.group.Context(), timeout)
	defer cancel()
	for ; ctx.Err() == nil; m.group.Sleep(retryAfter) {
		led, err := m.submit(ctx, change)
		if lead := m.leadership.leader(); !led && lead.remote != nil && ctx.Err() == nil {
			led, err = askChange.Call(ctx, lead.remote.Client, change)
		}
		if _, refused := errors.AsType[rpc.ServerError](err); led || refused {
			return err
		}
	}
	return node.ErrNoLeader
}

// submit makes a change if this node leads, and ctx lasts long enough to see it made.
func (m *membership) submit(ctx context.Context, change *Change) (led bool, err error) {
	if m.leadership.leading() == 0 {
		return false, nil
	}
	pending := pendingChange{change, make(chan changeResult, 1)}
	select {
	case m.queue <- pending:
	case <-ctx.Done():
		return false, nil
	}
	select {
	case result := <-pending.done:
		return result.led, result.err
	case <-ctx.Done():
		return false, nil
	}
}

func (m *membership) run() {
	ticker := time.NewTicker(pollEvery)
	defer ticker.Stop()
	for {
		select {
		case pending := <-m.queue:
			led, err := m.change(pending.Change)
			pending.done <- changeResult{led, err}
		case <-ticker.C:
			m.upgrade()
			if err := m.reconcile(); err != nil {
				slog.Warn("cannot change the membership", "error", err)
			}
		case <-m.group.Context().Done():
			return
		}
	}
}

func (m *membership) change(change *Change) (led bool, err error) {
	if m.leadership.leading() == 0 {
		return false, nil
	}
	members := m.server.members()
	at := slices.IndexFunc(members, func(s raft.Server) bool { return plain(s.ID) == change.ID })
	switch {
	case change.Verb == Add:
		return true, m.add(change.ID, change.Address)
	case change.Verb == Transfer && change.ID == "":
		return true, m.leadership.transfer(members)
	case at < 0:
		return true, fmt.Errorf("no member is called %.80q", change.ID)
	case change.Verb == Remove && members[at].ID == m.server.id && len(members) > 1:
		// The successor makes the change, so that there is no election and the answer gets back.
		err := m.leadership.transfer(members)
		return err != nil, err
	case change.Verb == Remove:
		return true, m.remove(members[at])
	case members[at].ID == m.server.id:
		return true, nil
	default:
		return true, m.leadership.transfer(members[at : at+1])
	}
}

func (m *membership) add(name, address string) error {
	report, err := m.peers.pollStranger(address)
	if err != nil {
		return fmt.Errorf("no node answers at %s; start it with --join and the same secret first: %w", address, err)
	}
	if plain(report.ID) != name {
		return fmt.Errorf("the node at %s calls itself %s", address, plain(report.ID))
	}
	if err := m.checkJoiner(&report, address); err != nil {
		return err
	}
	for _, member := range m.server.members() {
		switch {
		case member.ID == report.ID && plain(member.Address) == address:
			return nil
		case plain(member.ID) == name && member.ID != report.ID && plain(member.Address) != address:
			return fmt.Errorf("another member is called %s: remove it first", name)
		}
	}
	return m.addNonvoter(report.ID, address, "added a member, which gets its vote when it has caught up")
}

// checkJoiner refuses a node that cannot become a member.
func (m *membership) checkJoiner(report *Report, address string) error {
	if blank := report.Empty && report.Seed == ""; !blank && report.Cluster != m.machine.cluster() {
		return fmt.Errorf("the node at %s has other data: empty its directory, and start it with --join", address)
	}
	if supports, active := orV1(report.Supports), m.machine.version(); supports < active {
		return fmt.Errorf("the node at %s supports format version %d, and the cluster uses %d: upgrade limitkv there", address, supports, active)
	}
	return nil
}

func (m *membership) addNonvoter(id raft.ServerID, address, message string) error {
	joiner := raft.Server{ID: id, Address: serverAddress(address, id)}
	return logChange(m.server.raft.Load().AddNonvoter(joiner.ID, joiner.Address, 0, staleAfter), message, joiner)
}

func (m *membership) remove(leaving raft.Server) error {
	staying := slices.DeleteFunc(m.server.voters(), func(s raft.Server) bool { return s.ID == leaving.ID })
	up := 0
	for _, voter := range staying {
		if report := m.peers.pollMember(voter); voter.ID == m.server.id || report != nil && report.CaughtUp {
			up++
		}
	}
	if !isMajority(up, len(staying)) {
		return fmt.Errorf("without %s, no majority of the voters would be up", plain(leaving.ID))
	}
	return logChange(m.server.raft.Load().RemoveServer(leaving.ID, 0, staleAfter), "removed a member", leaving)
}

// reconcile makes one step of the changes that need no operator. A member that comes back
// wiped is added under its new incarnation without a vote, and its old one is removed. A
// member without a vote gets one when it has caught up.
func (m *membership) reconcile() error {
	if m.leadership.leading() == 0 {
		return nil
	}
	r, members := m.server.raft.Load(), m.server.members()
	for _, member := range members {
		report := m.peers.at(member).fresh()
		switch {
		case report == nil || plain(report.ID) != plain(member.ID):
		case report.ID == member.ID:
			if member.Suffrage != raft.Voter && report.CaughtUp {
				return logChange(r.AddVoter(member.ID, member.Address, 0, staleAfter), "a member has caught up, and gets its vote", member)
			}
		case slices.ContainsFunc(members, func(other raft.Server) bool { return other.ID == report.ID }):
			return logChange(r.RemoveServer(member.ID, 0, staleAfter), "removed a member's earlier incarnation", member)
		default:
			refusal := m.checkJoiner(report, plain(member.Address))
			if refusal == nil {
				return m.addNonvoter(report.ID, plain(member.Address), "a member has come back without its data")
			}
			if refusal.Error() != m.lastRefusal {
				m.lastRefusal = refusal.Error()
				slog.Warn("a member cannot rejoin", "member", plain(member.ID), "error", refusal)
			}
		}
	}
	return nil
}

// upgrade raises the active version to the highest that every member supports, voter or not. A
// member that is down holds it back, since it may return with any release.
func (m *membership) upgrade() {
	if m.leadership.leading() == 0 {
		return
	}
	members, common := m.server.members(), m.supports
	others := m.peers.reportsOf(members)
	for _, report := range others {
		common = min(common, orV1(report.Supports))
	}
	if len(others) == len(members)-1 && common > m.machine.version() {
		m.raiseVersion(common)
	}
}

// logChange waits for a change of membership, and logs it if it was committed.
func logChange(change raft.Future, message string, member raft.Server) error {
	if err := change.Error(); err != nil {
		return err
	}
	slog.Info(message, "member", plain(member.ID), "address", plain(member.Address))
	return nil
}
