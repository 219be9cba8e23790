package shard

import (
	"errors"
	"fmt"
	"maps"
	"time"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/internal/node"
)

// A shard that has lost its quorum for good is replaced by a new cluster, restored from a survivor.
// The survivor may have missed moves, so the new cluster serves no slot until it has been added under
// the old name. That gives it exactly the slots which the latest map has for it.

const (
	// lostVersions is more than a lost keeper can have made without any shard storing them. A
	// node may still route by one of those, and takes only a later map.
	lostVersions = 1 << 20
	// rollCallPatience is how long a recovered keeper looks for the other shards' leaders.
	rollCallPatience = 3 * time.Second
)

var errKeeperWaits = errors.New("this cluster is stale or was recovered from a survivor: first add it as " + node.KeeperName)

// awaitsAdding reports whether a cluster is a recovered shard that the map does not list yet.
func (n *note) awaitsAdding(clusterID string) bool {
	own := n.Map.shard(n.Self)
	return own != nil && clusterID != "" && own.Cluster != clusterID
}

// replace gives a recovered or stale cluster exactly the slots of entry, and lists it there.
func (m *slotMap) replace(entry *shardEntry, with *description, group func(*shardEntry) Group) error {
	recovered := entry.Cluster != with.Cluster || with.Fence.State == node.FenceStale
	entry.Cluster, entry.Peers = with.Cluster, with.Peers
	if !recovered {
		return nil
	}
	if m.Move == nil {
		return reshard(group(entry), engine.Realigning(m.Moves, entry.Slots))
	}
	changes := []engine.SlotChange{engine.Realigning(m.Moves-1, entry.Slots)}
	if m.Move.From == entry.ID {
		changes = append(changes, m.moveStep(engine.Freeze, nil)) // The destination may serve them already.
	}
	return reshard(group(entry), changes...)
}

// addToRecoveredKeeper is add on a keeper that is itself recovered. Other shards, which are recovered too or
// which the survivor has not heard of, are only noted until the keeper is added.
func (c *coordinator) addToRecoveredKeeper(name string, own, d *description) error {
	c.turn <- struct{}{}
	defer func() { <-c.turn }()
	if d.Note == nil {
		return errKeeperWaits
	}
	id, err := laterMap(&own.Note.Map, &d.Note.Map).next().reserveID(name, d)
	switch {
	case err != nil:
		return err
	case d.Cluster == own.Cluster:
		return c.replaceKeeper(own)
	case id == keeperID:
		return errors.New("send this command to the recovered cluster itself")
	}
	c.recovered[id] = d
	return nil
}

// laterMap returns other only if it is a later version of known.
func laterMap(known, other *slotMap) *slotMap {
	if other.Origin == known.Origin && other.Version > known.Version {
		return other
	}
	return known
}

func (c *coordinator) replaceKeeper(own *description) error {
	r := c.router
	latest, err := c.latestMap(&own.Note.Map)
	if err != nil {
		return err
	}
	replacements := maps.Clone(c.recovered)
	replacements[keeperID] = own
	for _, entry := range latest.Shards {
		d := replacements[entry.ID]
		if d == nil {
			continue
		}
		if err := checkFormatVersion(d.Format, latest.getFormatVersion()); err != nil {
			return fmt.Errorf("shard %s: %w", entry.Name, err)
		}
		if err := r.checkShardLost(&entry, d); err != nil {
			return err
		}
	}
	if own.Note.EmptyCatalog {
		if err := c.importPolicies(latest); err != nil {
			return err
		}
		own.Revision = r.Local().Policies().Revision()
	}
	m := latest.next()
	m.MainRecoveryCount++
	m.Expanding = false
	m.Version += lostVersions
	for i := range m.Shards {
		entry := &m.Shards[i]
		entry.Revision = min(entry.Revision, own.Revision) // The later ones may be lost.
		if d := replacements[entry.ID]; d != nil {
			if err := m.replace(entry, d, r.groupOf); err != nil {
				return fmt.Errorf("shard %s: %w", entry.Name, err)
			}
		}
	}
	// Fencing may have stored one of the other shards' slot maps since own was read.
	ownership := r.Local().Ownership()
	if ownership == nil || ownership.NoteVersion > latest.Version {
		return errRejected
	}
	if err := reshard(r.Member, replacing(ownership.NoteVersion, &note{Self: keeperID, Map: *m})); err != nil {
		return err
	}
	clear(c.recovered)
	return nil
}

// latestMap returns the latest map that any shard has stored. Both ends of a move store its map before it
// begins, so no shard has made a later move. Each must answer: it may be the only one that knows of a move.
func (c *coordinator) latestMap(known *slotMap) (*slotMap, error) {
	r := c.router
	for _, d := range c.recovered {
		known = laterMap(known, &d.Note.Map)
	}
	for began := time.Now(); ; {
		asked, silent := known, ""
		for _, entry := range asked.Shards[1:] {
			if d := c.recovered[entry.ID]; d != nil {
				entry.Cluster, entry.Peers = d.Cluster, d.Peers
			}
			if a, err := callIfUp(r.remote(&entry), &question{Kind: askNote}); err == nil && a.Note != nil {
				known = laterMap(known, &a.Note.Map)
			} else {
				silent = entry.Name
			}
		}
		switch {
		case known != asked:
		case silent == "":
			return known, nil
		case time.Since(began) >= rollCallPatience || !r.group.Sleep(idlePause):
			return nil, fmt.Errorf("shard %s does not answer, and may have a later slot map: start it, or recover it too and add it here first", silent)
		}
	}
}
