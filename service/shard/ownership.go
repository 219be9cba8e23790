package shard

import (
	"errors"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/node"
	"github.com/limitkv/limitkv/internal/slots"
)

// This is what a shard's leader does when the coordinator asks.

var (
	errRejected = errors.New("the shard has changed meanwhile")
	errStranger = errors.New("the cluster belongs to another set of shards")
)

// reshard has a group log some changes of its slots, in order. If it fails, any start of them may be logged.
func reshard(group Group, changes ...engine.SlotChange) error {
	var b engine.Batch
	for i := range changes {
		b.Ops = append(b.Ops, limiter.Op{Kind: limiter.Reshard, Change: changes[i].Append(nil)})
	}
	group.Execute(&b)
	for _, result := range b.Results {
		switch result.Status {
		case limiter.OK:
		case limiter.Rejected:
			return errRejected
		case limiter.UpgradeNeeded:
			return errors.New("shards need a newer limitkv on every member: finish the upgrade")
		default:
			return node.ErrNoLeader
		}
	}
	return nil
}

// replacing returns the change that stores n if the shard's map still has the version stored.
func replacing(stored uint64, n *note) engine.SlotChange {
	return engine.SlotChange{Verb: engine.SetNote, Move: stored, Note: n.encode(), NoteVersion: n.Map.Version}
}

// storeMap returns when this shard's log has a map, or a later one.
func (r *Router) storeMap(m *slotMap) error {
	for {
		own := noteOf(r.Local().Ownership())
		switch {
		case own == nil || own.Map.Origin != m.Origin:
			return errStranger
		case own.Map.Version >= m.Version:
			return nil
		}
		next := &note{Self: own.Self, Map: *m, Superseded: own.Self == keeperID}
		next.Joining = own.Joining && m.shard(own.Self) == nil
		next.Unlisted = next.awaitsAdding(r.GetClusterID()) && (own.Unlisted || !own.awaitsAdding(r.GetClusterID()))
		next.EmptyCatalog = own.EmptyCatalog && (next.Superseded || next.awaitsAdding(r.GetClusterID()))
		next.DivergedRevision = own.DivergedRevision
		if m.hasRecoveredMainSince(&own.Map) {
			next.DivergedRevision = r.Local().Policies().Revision()
		}
		if err := reshard(r.Member, replacing(own.Map.Version, next)); !errors.Is(err, errRejected) {
			return err
		}
		// Another version was stored meanwhile.
		if err := r.read(); err != nil {
			return err
		}
	}
}

// adopt makes this cluster one of a set of shards, which owns the given slots.
func (r *Router) adopt(n *note, owned slots.Range) error {
	if n == nil {
		return errStranger
	}
	own := noteOf(r.Local().Ownership())
	switch {
	case own == nil:
	case own.Map.Origin != n.Map.Origin:
		return errStranger
	case own.Self == n.Self:
		return nil
	default:
		return errors.New("the cluster has been a shard before: empty its data directories")
	}
	n.Joining = true
	err := reshard(r.Member, engine.SlotChange{Verb: engine.Adopt, Slots: owned, Note: n.encode(), NoteVersion: n.Map.Version})
	if errors.Is(err, errRejected) {
		return errNotEmpty
	}
	return err
}

// description is what a shard's leader says of it.
type description struct {
	Cluster string
	Peers   []string
	Note    *note
	// Slots is what a resharded or partly restored cluster owns, and Whole is set for any other.
	Slots []slots.Range
	Whole bool
	// Revision is that of its policies, and Room the bytes that it can still take.
	Revision uint64
	Room     int64
	// Fence is the leader's, and Current is set if it has none. A format 2 release leaves both zero.
	Fence   node.Fence
	Current bool
	// Keys is counted only on request.
	Keys int
	// Format is the active format version. A 4319acb node leaves it 0.
	Format format.Version
}

// describe first stores the slot map in n, if there is one, and then fails if the shard is fenced.
func (r *Router) describe(n *note, countKeys bool) (description, error) {
	if n != nil {
		if err := r.storeMap(&n.Map); err != nil {
			return description{}, err
		}
		if fence := r.fencing.GetFence(); fence.RejectsRequests() {
			return description{}, convertToError(fence)
		}
	}
	e, status := r.Local(), r.Status()
	d := description{Cluster: status.ClusterID, Peers: peersOf(&status), Revision: e.Policies().Revision(), Room: status.Room}
	d.Format = e.Version()
	d.Fence = status.Fence
	d.Current = status.Fence.State == node.FenceNone
	if owned := e.Ownership(); owned == nil {
		d.Whole = true
	} else {
		d.Note, d.Slots = noteOf(owned), owned.Ranges()
	}
	if countKeys {
		d.Keys = r.countKeys(e)
	}
	return d, nil
}
