package shard

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"regexp"
	"slices"
	"time"

	"github.com/limitkv/limitkv/cluster"
	"github.com/limitkv/limitkv/internal/node"
	"github.com/limitkv/limitkv/internal/slots"
	"github.com/limitkv/limitkv/service"
)

var (
	namePattern   = regexp.MustCompile(`^[A-Za-z0-9._-]{1,64}$`)
	errIncomplete = errors.New("some slots have no shard: first add the other restored ones")
	errNotEmpty   = errors.New("the cluster is not empty: only one without keys or policies can become a shard")
)

const (
	// candidateDialTimeout is how long RL.SHARD ADD retries an address that refuses connections, and
	// candidateLeaderTimeout how long it waits for a leader. Both end before the sender's timeout for a request to main.
	candidateDialTimeout   = time.Second
	candidateLeaderTimeout = 5 * time.Second
)

func checkShardArguments(name, address string) error {
	if !namePattern.MatchString(name) {
		return fmt.Errorf("shard name %.80q must be 1 to 64 letters, digits, dots, dashes or underscores", name)
	}
	return cluster.CheckAddress(address)
}

// checkNotRemoved refuses a change of the slot map through a removed shard. The other fences permit it, as it is their remedy.
func (r *Router) checkNotRemoved() error {
	if err := r.CheckFence(); r.fencing.awaitFence().State == node.FenceRemoved {
		return cmp.Or(err, convertToError(r.fencing.GetFence()))
	}
	return nil
}

// AddShard implements service.Shards.
func (r *Router) AddShard(name, address string) error {
	if err := checkShardArguments(name, address); err != nil {
		return err
	}
	if err := r.checkNotRemoved(); err != nil {
		return err
	}
	return r.tellKeeper(&question{Kind: askAdd, Name: name, Address: address})
}

// RemoveShard implements service.Shards.
func (r *Router) RemoveShard(name string) error {
	if err := r.checkNotRemoved(); err != nil {
		return err
	}
	return r.tellKeeper(&question{Kind: askRemove, Name: name})
}

// connectCandidate returns a client of the cluster at address, which the caller must close, and the cluster's description.
// Its errors never wrap node.ErrNoLeader, which would blame this cluster.
func (r *Router) connectCandidate(address string) (Remote, *description, error) {
	candidate := r.config.Connect("", []string{address})
	err := r.awaitCandidateLeader(candidate)
	var response *answer
	if err == nil {
		response, err = call(candidate, &question{Kind: askDescription, Count: 1})
	}
	if err != nil {
		candidate.Close()
		return nil, nil, fmt.Errorf("no cluster answers at %.80q: give the peer address of a running one with the same secret (%s)",
			address, err.Error())
	}
	d := &response.Description
	d.Format = cmp.Or(d.Format, candidate.Status().Version)
	return candidate, d, nil
}

func (r *Router) awaitCandidateLeader(candidate Remote) error {
	for start := time.Now(); r.group.Sleep(verificationPollInterval); {
		switch status := candidate.Status(); {
		case status.Leader != "":
			return nil
		case status.Unreachable && time.Since(start) >= candidateDialTimeout:
			return fmt.Errorf("no peer connection within %v", candidateDialTimeout)
		case time.Since(start) >= candidateLeaderTimeout:
			return fmt.Errorf("no leader responded there within %v", candidateLeaderTimeout)
		}
	}
	return errors.New("the server is stopping")
}

// tellKeeper has the keeper change the map, and learns the new one.
func (r *Router) tellKeeper(q *question) error {
	var keeper Group = r.Member
	if err := r.read(); err != nil {
		return err
	}
	if l := r.current(); l != nil {
		keeper = l.keeper()
	}
	if _, err := call(keeper, q); err != nil {
		return err
	}
	r.refresh(keeper, "after a change", r.config.RequestTimeout)
	return nil
}

// add takes in the cluster at an address. The cluster is told first, and then the map is changed,
// so if the keeper fails in between, repeating the command finishes it.
func (c *coordinator) add(name, address string) error {
	r := c.router
	candidate, d, err := r.connectCandidate(address)
	if err != nil {
		return err
	}
	defer candidate.Close()
	if err := checkFormatVersion(d.Format, r.MinFormatVersion()); err != nil {
		return err
	}
	fence := r.fencing.awaitFence()
	own, err := r.describe(nil, false)
	if err != nil {
		return err
	}
	if own.Note != nil && own.Note.Self == keeperID && (own.Note.awaitsAdding(own.Cluster) || fence.RejectsRequests()) {
		return c.addToRecoveredKeeper(name, &own, d)
	}
	if err := convertToError(fence); err != nil {
		return err
	}
	if d.Whole && d.Revision == 0 {
		if err := service.CheckCatalogFits(r.Local().Policies(), d.Room); err != nil {
			return err
		}
	}
	if err := c.startMap(name, &own, d); err != nil {
		return err
	}
	var id shardID
	var expanding bool
	err = c.change(func(m *slotMap) (changed bool, err error) {
		id, err = m.reserveID(name, d)
		expanding = len(m.Shards) == 1 && id != keeperID
		m.Expanding = expanding
		return err == nil, err
	})
	if err != nil {
		return err
	}
	if expanding {
		c.drainMembers()
		defer c.cancelExpansion()
	}
	err = c.change(func(m *slotMap) (bool, error) {
		m.Expanding = false
		if err := checkFormatVersion(d.Format, m.getFormatVersion()); err != nil {
			return false, err // The version was raised after the first check.
		}
		entry := shardEntry{ID: id, Name: name, Cluster: d.Cluster, Peers: d.Peers, Slots: d.Slots, Revision: r.Local().Policies().Revision()}
		if listed := m.shard(id); listed != nil {
			if err := r.checkShardLost(listed, d); err != nil {
				return false, err
			}
			return true, m.replace(listed, d, r.groupOf)
		}
		if err := m.admits(&entry); err != nil {
			return false, err
		}
		adoption := question{Kind: askAdopt, Note: &note{Self: id, Map: *m}}
		adoption.Note.Map.Version-- // The shard is not listed yet.
		if len(d.Slots) > 0 {
			adoption.Slots = d.Slots[0]
		}
		if _, err := call(candidate, &adoption); err != nil {
			return false, err
		}
		m.Shards = append(m.Shards, entry)
		slog.Info("adding a shard", "shard", name, "address", address)
		return true, nil
	})
	if m := c.stored(); err == nil && m != nil {
		// This ends the candidate's fence before the reply. After a failure it receives the slot map by following main.
		_, _ = callIfUp(candidate, &question{Kind: askDescription, Note: &note{Map: *m}})
	}
	return err
}

// startMap makes this cluster the keeper, if it has no map yet and d can become its first other shard.
func (c *coordinator) startMap(name string, own, d *description) error {
	switch {
	case d.Cluster == own.Cluster && own.Note != nil && name == node.KeeperName:
		return nil // The command that has added a recovered keeper is being repeated.
	case d.Cluster == own.Cluster:
		return errors.New("the address is of this very cluster")
	case name == node.KeeperName:
		return errors.New("another shard is called " + node.KeeperName)
	case d.Whole && (d.Keys > 0 || d.Revision > 0):
		return errNotEmpty
	case own.Note != nil:
		return nil
	case own.Whole:
		own.Slots = []slots.Range{slots.All}
	}
	keeper := shardEntry{ID: keeperID, Name: node.KeeperName, Cluster: own.Cluster, Peers: own.Peers, Slots: own.Slots}
	first := slotMap{Version: 1, Origin: own.Cluster, Shards: []shardEntry{keeper}, LastID: keeperID}
	first.FormatVersion = c.router.Local().Version()
	if _, err := first.next().reserveID(name, d); err != nil {
		return err
	}
	return reshard(c.router.Member, replacing(0, &note{Self: keeperID, Map: first}))
}

// reserveID returns the ID that a cluster has as a shard of this map, or else a new one.
func (m *slotMap) reserveID(name string, d *description) (shardID, error) {
	var id shardID
	if d.Note != nil {
		if d.Note.Map.Origin != m.Origin {
			return 0, errStranger
		}
		id = d.Note.Self
	}
	named, listed := m.named(name), m.shard(id)
	switch {
	case listed != nil && listed != named:
		return 0, fmt.Errorf("that cluster is already the shard %s", listed.Name)
	case listed != named:
		return 0, fmt.Errorf("another shard is called %s", name)
	case listed != nil && listed.Leaving && listed.Cluster == d.Cluster:
		return 0, fmt.Errorf("shard %s is being removed: add it again when RL.SHARD STATUS no longer lists it", name)
	case id == 0:
		m.LastID++
		return m.LastID, nil
	}
	return id, nil
}

func (m *slotMap) admits(entry *shardEntry) error {
	if len(m.Shards) == MaxShards {
		return fmt.Errorf("there are already %d shards", MaxShards)
	}
	for i := range m.Shards {
		other := &m.Shards[i]
		if other.Name == entry.Name {
			return fmt.Errorf("another shard is called %s", entry.Name)
		}
		if slices.ContainsFunc(entry.Slots, func(r slots.Range) bool { return slots.Total(without(other.Slots, r)) < slots.Total(other.Slots) }) {
			return fmt.Errorf("the cluster was restored with slots that the shard %s has", other.Name)
		}
	}
	return nil
}

func (c *coordinator) remove(name string) error {
	unknown := fmt.Errorf("no shard is called %.80q", name)
	if name == node.KeeperName {
		return errors.New("the shard " + node.KeeperName + " keeps the slot map, and cannot be removed")
	}
	if c.router.current() == nil {
		return unknown
	}
	return c.change(func(m *slotMap) (bool, error) {
		entry := m.named(name)
		switch {
		case entry == nil:
			return false, unknown
		case !m.complete():
			return false, errIncomplete
		}
		entry.Leaving = true
		slog.Info("removing a shard", "shard", name)
		return true, nil
	})
}

// AwaitMap implements service.Shards.
func (r *Router) AwaitMap() error {
	if !r.caughtUpOnce.Load() {
		if err := r.read(); err != nil {
			return err
		}
	}
	if r.fencing.awaitFence().State == node.FenceVerifying {
		return node.ErrNoLeader
	}
	return nil
}

// List implements service.Shards.
func (r *Router) List() (shards []node.Shard) {
	l := r.current()
	if l == nil {
		own := node.Shard{Name: node.KeeperName, Keeper: true, Own: true, Slots: []slots.Range{slots.All}, Status: r.Status()}
		if owned := r.Local().Ownership(); owned != nil {
			own.Slots = owned.Ranges()
		}
		return []node.Shard{own}
	}
	for _, p := range l.places {
		surplus := l.Map.surplus(p.shardEntry)
		s := node.Shard{Name: p.Name, Keeper: p.ID == keeperID, Own: p.own, Slots: p.Slots, Moving: max(surplus, -surplus), Status: p.Status()}
		if m := l.Map.Move; m != nil && (m.From == p.ID || m.To == p.ID) {
			s.Moving = max(s.Moving, m.Slots.Len())
		}
		shards = append(shards, s)
	}
	return shards
}
