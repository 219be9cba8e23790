package shard

import (
	"maps"
	"strings"
	"sync/atomic"
	"time"

	"github.com/limitkv/limitkv/internal/slots"
)

// layout is a map, prepared for routing. It is immutable.
type layout struct {
	note
	// places has one for each shard, in the map's order.
	places []*place
	// owners has, for each slot, 1 more than its owner's index, or 0 if it has none.
	owners [slots.Count]uint8
}

// place is a shard as a destination.
type place struct {
	*shardEntry
	Group
	own bool
	// timedOut is set from when a call to the shard has timed out until it is seen to have a leader.
	// All layouts share it.
	timedOut *atomic.Bool
}

// down reports whether the shard is still without a leader after a call has waited for one in vain.
func (p *place) down() bool {
	if !p.timedOut.Load() {
		return false
	}
	leaderless := p.Status().Leader == ""
	p.timedOut.Store(leaderless)
	return leaderless
}

func (l *layout) keeper() *place { return l.places[0] }

func (l *layout) place(id shardID) *place {
	for _, p := range l.places {
		if p.ID == id {
			return p
		}
	}
	return nil
}

// owner returns nil for a slot that nobody owns. If afterMove is set, it returns the destination
// for a slot that is migrating.
func (l *layout) owner(slot slots.Slot, afterMove bool) *place {
	if m := l.Map.Move; afterMove && m != nil && m.Slots.Has(slot) {
		return l.place(m.To)
	}
	if index := l.owners[slot]; index != 0 {
		return l.places[index-1]
	}
	return nil
}

// current returns the latest layout, or nil if this cluster belongs to no set of shards.
func (r *Router) current() *layout {
	if owned := r.Local().Ownership(); owned != r.seen.Load() {
		r.learn(noteOf(owned))
		r.seen.Store(owned)
	}
	return r.layout.Load()
}

// learn starts routing by a map, unless a later one is known.
func (r *Router) learn(n *note) {
	for n != nil {
		old := r.layout.Load()
		if old != nil && old.Self == n.Self && old.Map.Version >= n.Map.Version {
			return
		}
		startsDiverged := old == nil && n.DivergedRevision != 0 && n.DivergedRevision == r.Local().Policies().Revision()
		if startsDiverged || old != nil && n.Map.hasRecoveredMainSince(&old.Map) {
			r.keeperReplaced.Store(true)
		}
		if r.layout.CompareAndSwap(old, r.prepare(n)) {
			r.closeReplacedRemotes(old, &n.Map)
			return
		}
	}
}

// closeReplacedRemotes closes the connections of old, which may be nil, to the clusters that m has replaced. Requests to
// those would otherwise block until their timeout, and with them the coordinator and the replication of policies.
func (r *Router) closeReplacedRemotes(old *layout, m *slotMap) {
	if old == nil {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, p := range old.places {
		key := connectionKey(p.shardEntry)
		if entry := m.shard(p.ID); entry != nil && entry.Cluster != p.Cluster && r.remotes[key] != nil {
			r.group.Go(r.remotes[key].Close) // Close waits for the Remote's goroutines, and the caller may be one of them.
			delete(r.remotes, key)
		}
	}
}

func (r *Router) prepare(n *note) *layout {
	l := &layout{note: *n}
	for i := range l.Map.Shards {
		entry := &l.Map.Shards[i]
		p := &place{shardEntry: entry, Group: r.Member, own: entry.ID == l.Self, timedOut: new(atomic.Bool)}
		if old := r.layout.Load(); old != nil && old.place(entry.ID) != nil {
			p.timedOut = old.place(entry.ID).timedOut
		}
		if !p.own {
			p.Group = r.remote(entry)
		}
		l.places = append(l.places, p)
		for _, owned := range entry.Slots {
			for slot := owned.From; slot < owned.To; slot++ {
				l.owners[slot] = uint8(len(l.places))
			}
		}
	}
	return l
}

// refresh learns the map that a shard has. One that has given slots away knows where they went. It
// waits no longer than patience, and its caller tries again whatever comes of it.
func (r *Router) refresh(from Group, name string, patience time.Duration) {
	done := r.refreshing.DoChan(name, func() (any, error) {
		answer, err := call(from, &question{Kind: askNote})
		if err != nil || answer.Note == nil {
			return nil, err
		}
		if l := r.current(); l != nil {
			answer.Note.Self = l.Self
		}
		r.learn(answer.Note)
		return nil, nil
	})
	select {
	case <-done:
	case <-time.After(patience):
	}
}

// connection is a Remote that is kept for as long as the map lists it.
type connection struct {
	Remote
	listed time.Time
}

func connectionKey(entry *shardEntry) string {
	return entry.Cluster + " " + strings.Join(entry.Peers, ",")
}

func (r *Router) remote(entry *shardEntry) Remote {
	r.mu.Lock()
	defer r.mu.Unlock()
	c := r.remotes[connectionKey(entry)]
	if c == nil {
		c = &connection{Remote: r.config.Connect(entry.Cluster, entry.Peers)}
		r.remotes[connectionKey(entry)] = c
	}
	c.listed = time.Now()
	return c.Remote
}

// noticeRecoveries keeps an outage that ended while no call came from being held against a shard.
func (r *Router) noticeRecoveries() {
	if l := r.current(); l != nil {
		for _, p := range l.places {
			p.down()
		}
	}
}

// closeUnusedRemotes closes those that left the map so long ago that no call can still be using them.
func (r *Router) closeUnusedRemotes() {
	l := r.current()
	if l == nil {
		return
	}
	for _, p := range l.places {
		if !p.own {
			r.remote(p.shardEntry)
		}
	}
	r.closeRemotes(func(c *connection) bool { return time.Since(c.listed) > time.Minute+4*r.config.RequestTimeout })
}

func (r *Router) closeRemotes(unused func(*connection) bool) {
	var closing []Remote
	r.mu.Lock()
	maps.DeleteFunc(r.remotes, func(_ string, c *connection) bool {
		gone := unused(c)
		if gone {
			closing = append(closing, c.Remote)
		}
		return gone
	})
	r.mu.Unlock()
	for _, remote := range closing {
		remote.Close()
	}
}
