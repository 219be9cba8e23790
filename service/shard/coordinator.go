package shard

import (
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/limitkv/limitkv/internal/node"
)

const (
	// visitEvery is how often the keeper looks for shards whose members have changed.
	visitEvery = 5 * time.Second
	// complainEvery is how often it is logged why slots do not move.
	complainEvery = 30 * time.Second
)

// coordinator changes the map. It acts only on the keeper's leader, and keeps nothing that a new
// leader would miss. Each change replaces the version that it was made from, so two coordinators
// cannot undo each other's.
type coordinator struct {
	router *Router
	// turn is full while the map is being changed. It is a channel because its holder waits for the log.
	turn chan struct{}
	// recovered has the clusters that a recovered keeper has been told of. It is guarded by turn.
	recovered map[shardID]*description
	// heldUntil is in Unix nanoseconds.
	heldUntil atomic.Int64

	// These belong to run.
	visited, complained time.Time
}

// stored returns the map in this node's own log, if this is the keeper's leader.
func (c *coordinator) stored() *slotMap {
	r := c.router
	if l := r.current(); l == nil || l.Self != keeperID || !r.Leads() {
		return nil
	}
	n := noteOf(r.Local().Ownership())
	// A main that was restored as a new cluster waits to be added, also if it is the only shard and so not fenced.
	if n == nil || n.awaitsAdding(r.GetClusterID()) || r.fencing.GetFence().State != node.FenceNone {
		return nil
	}
	return &n.Map
}

// change stores what edit makes of a copy of the map, if it reports a change.
func (c *coordinator) change(edit func(*slotMap) (changed bool, err error)) error {
	c.turn <- struct{}{}
	defer func() { <-c.turn }()
	old := c.stored()
	if old == nil {
		return node.ErrNoLeader
	}
	next := old.next()
	if changed, err := edit(next); !changed || err != nil {
		return err
	}
	return reshard(c.router.Member, replacing(old.Version, &note{Self: keeperID, Map: *next}))
}

// run moves slots until all shards have their share, or something is in the way.
func (c *coordinator) run() {
	r := c.router
	for m := c.stored(); m != nil && r.group.Context().Err() == nil; m = c.stored() {
		if time.Since(c.visited) >= visitEvery {
			c.visited = time.Now()
			r.group.Go(func() { c.visitShards(m) })
		}
		c.raiseFormatVersion(m)
		progress, err := c.advance(m)
		if err != nil && time.Since(c.complained) >= complainEvery {
			c.complained = time.Now()
			slog.Warn("slots cannot move now; trying again", "error", err)
		}
		if !progress || err != nil {
			return
		}
	}
}

// callIfUp is call, but does not wait for an election.
func callIfUp(to Group, q *question) (*answer, error) {
	if to.Status().Leader == "" {
		return nil, node.ErrNoLeader
	}
	return call(to, q)
}

func (r *Router) groupOf(entry *shardEntry) Group {
	if l := r.current(); l != nil && l.Self == entry.ID {
		return r.Member
	}
	return r.remote(entry)
}

// visitShards gives every shard the map, in case it has lost touch with the keeper, and writes
// down where its members now are.
func (c *coordinator) visitShards(m *slotMap) {
	var visits sync.WaitGroup
	for _, entry := range m.Shards {
		visits.Go(func() {
			a, err := callIfUp(c.router.groupOf(&entry), &question{Kind: askDescription, Note: &note{Map: *m}})
			if err != nil || len(a.Description.Peers) == 0 || slices.Equal(a.Description.Peers, entry.Peers) {
				return
			}
			_ = c.change(func(now *slotMap) (bool, error) { // The next visit tries again.
				listed := now.shard(entry.ID)
				if listed == nil || listed.Cluster != a.Description.Cluster {
					return false, nil
				}
				listed.Peers = a.Description.Peers
				return true, nil
			})
		})
	}
	visits.Wait()
}

func peersOf(status *node.Status) (peers []string) {
	for _, m := range status.Members {
		peers = append(peers, m.PeerAddress)
	}
	slices.Sort(peers)
	return slices.Compact(peers)
}
