package shard

import (
	"errors"
	"fmt"
	"time"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/node"
)

// RL.SHARD REPLACE gives a cluster without a slot map the identity of a lost shard. The cluster is
// then a recovered shard like any other, and the rest is RL.SHARD ADD (recovery.go).

// leaderExpiryTimeout exceeds the time for which the last report of a dead leader counts as recent.
const leaderExpiryTimeout = 1500 * time.Millisecond

// ReplaceShard implements service.Shards.
func (r *Router) ReplaceShard(name, address string) error {
	if err := checkShardArguments(name, address); err != nil {
		return err
	}
	if err := r.checkNotRemoved(); err != nil {
		return err
	}
	if err := r.read(); err != nil {
		return err
	}
	known := r.fencing.observed.Load()
	if l := r.current(); l != nil {
		known = &l.note
	}
	if known == nil || known.Map.named(name) == nil {
		return fmt.Errorf("no shard is called %.80q: send the command to a node of a running shard", name)
	}
	entry := known.Map.named(name)
	candidate, d, err := r.connectCandidate(address)
	if err != nil {
		return err
	}
	defer candidate.Close()
	if d.Note == nil {
		// Only main can have had keys before it had a slot map.
		if entry.ID != keeperID && (!d.Whole || d.Keys > 0 || d.Revision > 0) {
			return errNotEmpty
		}
		if err := checkFormatVersion(d.Format, known.Map.getFormatVersion()); err != nil {
			return err
		}
		if err := r.checkShardLost(entry, d); err != nil {
			return err
		}
		if _, err := call(candidate, &question{Kind: askAssume, Note: &note{Self: entry.ID, Map: known.Map}}); err != nil {
			return err
		}
	}
	addition := &question{Kind: askAdd, Name: name, Address: address}
	if entry.ID == keeperID {
		_, err = call(candidate, addition)
		return err
	}
	return r.tellKeeper(addition)
}

// assumeShard stores n as the note of a cluster that has none. The cluster is then fenced until it is added as the shard n.Self.
func (r *Router) assumeShard(n *note) error {
	if n == nil || n.Map.shard(n.Self) == nil {
		return errMalformed
	}
	assumed := &note{Self: n.Self, Map: n.Map, Superseded: n.Self == keeperID, EmptyCatalog: r.Local().Policies().Revision() == 0}
	assumed.Unlisted = assumed.awaitsAdding(r.GetClusterID())
	err := reshard(r.Member, replacing(0, assumed))
	if !errors.Is(err, errRejected) {
		return err
	}
	if err := r.read(); err != nil {
		return err
	}
	if own := noteOf(r.Local().Ownership()); own == nil || own.Self != n.Self || own.Map.Origin != n.Map.Origin {
		return errStranger
	}
	return nil
}

// checkShardLost refuses to replace the cluster of entry with another while it still serves.
func (r *Router) checkShardLost(entry *shardEntry, replacement *description) error {
	if entry.Cluster == replacement.Cluster {
		return nil
	}
	listed := r.remote(entry)
	start := time.Now()
	// The first delay lets a new connection complete a poll.
	for delay := 3 * idlePause; r.group.Sleep(delay); delay = idlePause {
		status := listed.Status()
		if status.Leader == "" || status.Fence.RejectsRequests() {
			return nil
		}
		if time.Since(start) >= leaderExpiryTimeout {
			return fmt.Errorf("shard %s is still served by cluster %s with the leader %s: stop that cluster before replacing it",
				entry.Name, entry.Cluster, status.Leader)
		}
	}
	return node.ErrNoLeader
}

// importPolicies copies the policies, assignments and bans into a main that has none, from the shard of m with the
// highest revision. It is idempotent. Without it, the other shards would delete theirs to match main's empty catalog.
func (c *coordinator) importPolicies(m *slotMap) error {
	r := c.router
	var source Group
	var highestRevision uint64
	for _, entry := range m.Shards[1:] {
		if d := c.recovered[entry.ID]; d != nil {
			entry.Cluster = d.Cluster
			entry.Peers = d.Peers
		}
		response, err := call(r.remote(&entry), &question{Kind: askDescription})
		if err != nil {
			return fmt.Errorf("shard %s: %w", entry.Name, err)
		}
		if response.Description.Revision > highestRevision {
			source = r.remote(&entry)
			highestRevision = response.Description.Revision
		}
	}
	var catalogID uint64
	for cursor := 0; source != nil; {
		page, err := call(source, &question{Kind: askPolicyPage, Cursor: cursor})
		if err != nil {
			return err
		}
		if cursor != 0 && page.Token != catalogID {
			return errors.New("the shard that supplies the policies has a new leader: repeat the command")
		}
		if err := r.applyPolicyChanges(page.Changes); err != nil || page.Cursor == 0 {
			return err
		}
		catalogID = page.Token
		cursor = page.Cursor
	}
	return nil
}

func (r *Router) applyPolicyChanges(changes [][]byte) error {
	if len(changes) == 0 {
		return nil
	}
	var b engine.Batch
	for _, change := range changes {
		b.Ops = append(b.Ops, limiter.Op{Kind: limiter.Configure, Change: change})
	}
	r.Member.Execute(&b)
	for _, result := range b.Results {
		if result.Status != limiter.OK {
			return fmt.Errorf("cannot copy the policies to %s (status %d): repeat the command", node.KeeperName, result.Status)
		}
	}
	return nil
}
