package shard

// Fencing keeps a shard whose data is stale, wiped or removed from serving as if it were current.
//
// The epoch is the version of the slot map. The leader of main commits each version before any other shard
// receives it, and a recovery of main skips lostVersions, so a higher epoch on any node proves that a lower one is
// outdated. A shard that observes a higher epoch stores that slot map in its own log. Its fence is then a function
// of its replicated state (computeFence), which makes the fence durable and equal on all replicas:
//
//	stale     main has stored a slot map that it did not write, or another shard lacks a migration or a slot that
//	          the slot map records for it
//	unlisted  the slot map has another cluster ID for the shard: this one was wiped or replaced
//	recovered the same, for a cluster that limitkv restore made from a survivor
//	removed   the slot map no longer has the shard
//
// A node observes epochs in three ways:
//
//  1. After process start it requests the slot map of every shard that it knows, and serves nothing until they have
//     responded or verificationTimeout has passed. It skips this if its leader has already done it.
//  2. Every node announces its slot map to the listed addresses that report a lower epoch or another cluster.
//     A starting node waits announcementWindow for that. Only this reaches a node that has no slot map.
//  3. A leader requests the slot map of any shard that reports a higher epoch, as after a partition.
//
// Router.Execute and Router.Read enforce the fence for local clients, Router.checkRequest for requests between
// shards, and the cluster node for forwarded batches. RL.SHARD ADD and REPLACE end it (recovery.go, replace.go).

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/limitkv/limitkv/cluster"
	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/fault"
	"github.com/limitkv/limitkv/internal/node"
	"github.com/limitkv/limitkv/internal/slots"
)

const (
	// announcementWindow covers several polls by the other shards' nodes, which retry a lost address every 100 ms.
	announcementWindow = 500 * time.Millisecond
	// minVerificationAttempts extends that window on a machine that is short of CPU, where handshakes are slow too.
	minVerificationAttempts = 8
	// verificationTimeout is how long a starting shard waits for one that is down. It covers an election.
	verificationTimeout = 2 * time.Second
	// verificationPollInterval is the delay between the checks of a starting node.
	verificationPollInterval = 20 * time.Millisecond
	// fenceLogInterval is how often a fenced node repeats its log line.
	fenceLogInterval = time.Minute
)

// fencing is a Router's volatile state for fencing. It implements cluster.Fencer.
type fencing struct {
	router *Router
	// verified is set, and verifiedSignal then closed, when the verification after process start has ended.
	verified       atomic.Bool
	verifiedSignal chan struct{}
	// windowEnd is the end of the announcement window, in Unix nanoseconds.
	windowEnd atomic.Int64
	// logDelayOnce logs the first extension of that window.
	logDelayOnce sync.Once
	// observed has the highest epoch received from another shard. Its Self is the shard that the
	// sender lists at this node's address, or 0 if this node requested the slot map.
	observed atomic.Pointer[note]
	// cached is the result of computeFence for the engine's latest Ownership.
	cached atomic.Pointer[cachedFence]
	// conflict is the fence of a cluster that has no slot map. It lasts until the process ends or the cluster stores one.
	conflict atomic.Pointer[node.Fence]

	// These belong to run.
	attemptCount int
	logged       node.Fence
	loggedAt     time.Time
}

type cachedFence struct {
	ownership *engine.Ownership
	hasNote   bool
	fence     node.Fence
}

func newFencing(r *Router) *fencing {
	f := &fencing{router: r, verifiedSignal: make(chan struct{})}
	f.cached.Store(new(cachedFence))
	f.windowEnd.Store(time.Now().Add(announcementWindow).UnixNano())
	return f
}

// computeFence returns the fence of the cluster clusterID, whose engine has ownership and its note n.
func computeFence(n *note, ownership *engine.Ownership, clusterID string) node.Fence {
	entry := n.Map.shard(n.Self)
	switch {
	case entry == nil && n.Joining:
		return node.Fence{}
	case entry == nil && len(ownership.Ranges()) == 0:
		return node.Fence{State: node.FenceRemoved, Detail: "this shard has been removed: stop its nodes, or add it again with RL.SHARD ADD"}
	case entry == nil:
		return node.Fence{State: node.FenceStale, Detail: "this shard's data predates its removal: stop it, and empty its data directories"}
	}
	remedy := fmt.Sprintf("run RL.SHARD ADD %s <peer address of this node> here", entry.Name)
	switch {
	case n.awaitsAdding(clusterID) && (len(n.Map.Shards) > 1 || n.Superseded):
		if n.EmptyCatalog {
			remedy = fmt.Sprintf("run RL.SHARD REPLACE %s <peer address of this node>, which recovers no keys", entry.Name)
		}
		state := node.FenceRecovered
		if n.Unlisted {
			state = node.FenceUnlisted
		}
		return node.Fence{State: state, Detail: fmt.Sprintf(
			"shard %s is cluster %s at epoch %d, and this is cluster %s: if %[2]s is permanently lost, %[5]s; otherwise stop this cluster",
			entry.Name, entry.Cluster, n.Map.Version, clusterID, remedy)}
	case n.Superseded || ownership.LastMove() < entry.LastMove || !n.Map.matchesSlots(entry, ownership):
		return node.Fence{State: node.FenceStale, Detail: fmt.Sprintf(
			"the data of shard %s predates the slot map: restart it on its current data directories, or accept the loss of later writes and %s",
			entry.Name, remedy)}
	}
	return node.Fence{}
}

// matchesSlots reports whether ownership has exactly the slots of entry, apart from those that are migrating.
// That holds for every slot map that a current shard stores, because both shards store the slot map before a migration.
func (m *slotMap) matchesSlots(entry *shardEntry, ownership *engine.Ownership) bool {
	return slices.Equal(m.excludeMigrating(entry.Slots), m.excludeMigrating(ownership.Ranges()))
}

// excludeMigrating returns ranges without the migrating slots, sorted and merged.
func (m *slotMap) excludeMigrating(ranges []slots.Range) (merged []slots.Range) {
	if m.Move != nil {
		ranges = without(ranges, m.Move.Slots)
	}
	for _, r := range ranges {
		merged = with(merged, r)
	}
	return merged
}

// GetFence implements cluster.Fencer.
func (f *fencing) GetFence() node.Fence {
	if fault.Broken(fault.NoFencing) {
		return node.Fence{}
	}
	if !f.verified.Load() {
		return node.Fence{State: node.FenceVerifying, Detail: "the node has not yet compared its epoch with the other shards'"}
	}
	cached := f.cached.Load()
	if ownership := f.router.Local().Ownership(); ownership != cached.ownership {
		cached = &cachedFence{ownership: ownership}
		if n := noteOf(ownership); n != nil {
			cached.hasNote = true
			cached.fence = computeFence(n, ownership, f.router.GetClusterID())
		}
		f.cached.Store(cached)
	}
	if conflict := f.conflict.Load(); conflict != nil && !cached.hasNote {
		return *conflict
	}
	return cached.fence
}

// awaitFence is GetFence, but waits up to the request timeout for the verification to end.
func (f *fencing) awaitFence() node.Fence {
	fence := f.GetFence()
	if fence.State != node.FenceVerifying {
		return fence
	}
	select {
	case <-f.verifiedSignal:
	case <-time.After(f.router.config.RequestTimeout):
	case <-f.router.group.Context().Done():
	}
	return f.GetFence()
}

// allowsKeyRequests reports whether a node with the fence may execute or forward requests on keys.
func allowsKeyRequests(fence node.Fence) bool {
	return fence.State == node.FenceNone || fence.State == node.FenceRemoved
}

// convertToError returns nil for the zero fence.
func convertToError(fence node.Fence) error {
	switch fence.State {
	case node.FenceNone:
		return nil
	case node.FenceVerifying:
		return node.ErrNoLeader
	default:
		return errors.New("the shard is fenced as " + fence.String())
	}
}

// BuildAnnouncement implements cluster.Fencer.
func (f *fencing) BuildAnnouncement(polled cluster.PolledNode) []byte {
	l := f.router.current()
	if l == nil || fault.Broken(fault.NoFencing) {
		return nil
	}
	entry := l.Map.find(func(s *shardEntry) bool { return s.Cluster == polled.ExpectedCluster })
	switch {
	case entry == nil || entry.ID == l.Self:
		return nil
	case polled.Cluster != entry.Cluster:
		// While the shard has a leader, the address belongs to one replaced member or to an unrelated cluster.
		// A removed shard may outlive the other shards, so its slot map does not prove that their addresses are still reserved.
		if polled.ExpectedHasLeader || !slices.Contains(entry.Peers, polled.Address) || l.Map.shard(l.Self) == nil {
			return nil
		}
	case polled.Epoch >= l.Map.Version:
		return nil
	}
	return encode(&question{Kind: askAnnounce, Note: &note{Self: entry.ID, Map: l.Map}, Provisional: !f.router.caughtUpOnce.Load()})
}

// receiveAnnouncement handles askAnnounce, on any member.
func (f *fencing) receiveAnnouncement(q *question) {
	if q.Note == nil || q.Note.Map.shard(q.Note.Self) == nil {
		return
	}
	entry := q.Note.Map.shard(q.Note.Self)
	if !q.Provisional || f.router.current() != nil || entry.Cluster == f.router.GetClusterID() {
		f.observe(q.Note)
		return
	}
	// The sender's slot map may list an address that is free by now, so it only delays the start.
	f.windowEnd.Store(time.Now().Add(2 * announcementWindow).UnixNano())
	if !f.verified.Load() && f.router.GetClusterID() != "" {
		f.logDelayOnce.Do(func() {
			slog.Warn("a restarted node of another shard lists this address: this node serves nothing until that node has a leader or stops",
				"listed_shard", entry.Name, "listed_cluster", entry.Cluster)
		})
	}
}

// observe records n if it has the highest epoch so far.
func (f *fencing) observe(n *note) {
	if l := f.router.current(); l != nil && l.Map.Origin != n.Map.Origin {
		return
	}
	for {
		previous := f.observed.Load()
		if previous != nil && previous.Map.Origin == n.Map.Origin && previous.Map.Version >= n.Map.Version {
			return
		}
		if f.observed.CompareAndSwap(previous, n) {
			return
		}
	}
}

// isAhead reports whether observed has a slot map that the shard with the note own must store. Either may be nil.
func isAhead(observed, own *note) bool {
	if observed == nil || own == nil {
		return observed != nil && observed.Self != 0
	}
	return laterMap(&own.Map, &observed.Map) != &own.Map
}

// applyObservations stores the observed slot map if it is ahead of the shard's, and records any conflict.
func (f *fencing) applyObservations() error {
	r := f.router
	if conflict := r.GetBootstrapConflict(); conflict.State != node.FenceNone {
		f.conflict.CompareAndSwap(nil, &conflict)
	}
	observed := f.observed.Load()
	if observed == nil {
		return nil
	}
	if err := f.storeObserved(observed); err != nil {
		return err
	}
	if r.current() != nil {
		f.observed.CompareAndSwap(observed, nil) // Without a slot map, RL.SHARD REPLACE needs it.
	}
	return nil
}

func (f *fencing) storeObserved(observed *note) error {
	r := f.router
	if !isAhead(observed, noteOf(r.Local().Ownership())) {
		return nil
	}
	// This replica may lag its shard's log.
	if err := r.read(); err != nil {
		return err
	}
	e := r.Local()
	own := noteOf(e.Ownership())
	if !isAhead(observed, own) {
		return nil
	}
	if own != nil {
		return r.storeMap(&observed.Map)
	}
	entry := observed.Map.shard(observed.Self)
	if entry.Cluster == r.GetClusterID() || e.Records() == 0 && e.Policies().Revision() == 0 && e.Ownership() == nil {
		return r.assumeShard(observed)
	}
	// The data may be a restored backup, which a slot map in the log would make unusable on its own.
	remedy := fmt.Sprintf("run RL.SHARD REPLACE %s <peer address of this node>", entry.Name)
	if entry.ID != keeperID {
		remedy = "restart this cluster on empty data directories and " + remedy
	}
	f.conflict.Store(&node.Fence{State: node.FenceUnlisted, Detail: fmt.Sprintf(
		"running shards list this node's address under shard %s, which is cluster %s and not this one: %s, "+
			"or stop those shards and restart this cluster", entry.Name, entry.Cluster, remedy)})
	return nil
}

// run verifies the epoch after process start, and then monitors it until the Router stops.
func (f *fencing) run() {
	r := f.router
	for !f.verifyEpoch() {
		if !r.group.Sleep(verificationPollInterval) {
			return
		}
	}
	f.verified.Store(true)
	close(f.verifiedSignal)
	for running := true; running; running = r.group.Sleep(idlePause) {
		f.fetchHigherEpoch()
		if err := f.applyObservations(); err != nil {
			slog.Debug("cannot store the observed slot map", "error", err)
		}
		f.logFence()
	}
}

// verifyEpoch makes one attempt at the verification, and reports whether it has ended.
func (f *fencing) verifyEpoch() bool {
	r := f.router
	if r.Member.Status().Leader == "" {
		return false
	}
	if !f.isLeaderVerified() {
		f.attemptCount++
		if f.attemptCount < minVerificationAttempts || time.Now().UnixNano() < f.windowEnd.Load() || r.read() != nil {
			return false
		}
		f.fetchAllSlotMaps()
	}
	return f.applyObservations() == nil && r.read() == nil
}

// isLeaderVerified reports whether another node leads this shard, has ended its verification, and is not fenced.
func (f *fencing) isLeaderVerified() bool {
	if f.router.Leads() {
		return false
	}
	response, err := call(f.router.Member, &question{Kind: askDescription})
	return err == nil && response.Description.Current
}

// fetchAllSlotMaps observes the slot map of each other shard whose leader responds within verificationTimeout.
func (f *fencing) fetchAllSlotMaps() {
	r := f.router
	l := r.current()
	if l == nil {
		return
	}
	deadline := time.Now().Add(verificationTimeout)
	responses := make(chan struct{}, len(l.places))
	for _, p := range l.places {
		r.group.Go(func() {
			for !p.own && !f.fetchSlotMap(p) && time.Now().Before(deadline) {
				if !r.group.Sleep(verificationPollInterval) {
					break
				}
			}
			responses <- struct{}{}
		})
	}
	timeout := time.After(verificationTimeout)
	for range l.places {
		select {
		case <-responses:
		case <-timeout:
			return
		case <-r.group.Context().Done():
			return
		}
	}
}

// fetchSlotMap observes the slot map of a shard's leader, and reports whether the leader responded.
func (f *fencing) fetchSlotMap(from Group) bool {
	response, err := callIfUp(from, &question{Kind: askNote})
	if err == nil && response.Note != nil {
		f.observe(&note{Map: response.Note.Map})
	}
	return err == nil
}

// fetchHigherEpoch observes the slot map of a shard that reports a higher epoch. Only main's leader needs to:
// the other shards' leaders follow main, and receive announcements.
func (f *fencing) fetchHigherEpoch() {
	r := f.router
	l := r.current()
	if l == nil || l.Self != keeperID || !r.Leads() {
		return
	}
	for _, p := range l.places[1:] {
		epoch := p.Status().Epoch
		if ownership := r.Local().Ownership(); ownership != nil && epoch > ownership.NoteVersion && f.fetchSlotMap(p) {
			return
		}
	}
}

func (f *fencing) logFence() {
	fence := f.GetFence()
	if fence.State == f.logged.State && (fence.State == node.FenceNone || time.Since(f.loggedAt) < fenceLogInterval) {
		return
	}
	f.logged = fence
	f.loggedAt = time.Now()
	switch fence.State {
	case node.FenceNone:
		slog.Info("this node is no longer fenced")
	case node.FenceRecovered:
		slog.Warn("this node is fenced: it refuses requests until it is added", "state", fence.State, "remedy", fence.Detail)
	case node.FenceRemoved:
		slog.Warn("this node is fenced: it is not ready, and only forwards checks", "state", fence.State, "remedy", fence.Detail)
	default:
		slog.Error("this node is fenced: it is not ready, and refuses requests", "state", fence.State, "remedy", fence.Detail)
	}
}

// Read implements service.Node. It fails on a fenced node.
func (r *Router) Read() (*engine.Engine, limiter.Status) {
	e, status := r.Member.Read()
	if status == limiter.OK && !allowsKeyRequests(r.fencing.awaitFence()) {
		return nil, limiter.NoLeader
	}
	return e, status
}

// CheckFence implements service.Shards.
func (r *Router) CheckFence() error {
	l := r.current()
	if l != nil && l.isInLastRemovalStep() && l.keeper().Status().Leader != "" {
		// The removal may have completed on main a moment ago.
		r.fencing.fetchSlotMap(l.keeper())
		_ = r.fencing.applyObservations() // Without a quorum the command itself fails.
	}
	if fence := r.fencing.GetFence(); fence.NeedsOperator() {
		return convertToError(fence)
	}
	return nil
}

// isInLastRemovalStep reports whether the shard is being removed, and has no slots apart from those that are migrating.
func (n *note) isInLastRemovalStep() bool {
	entry := n.Map.shard(n.Self)
	return entry != nil && entry.Leaving && len(n.Map.excludeMigrating(entry.Slots)) == 0
}

// checkRequest refuses a request of another node that this shard must not serve under its fence.
func (r *Router) checkRequest(q *question) error {
	switch q.Kind {
	case askService, askNote, askDescription, askAdopt, askAdd, askAnnounce, askAssume, askDrain:
		return nil
	case askPolicyPage:
		// A replacement of main copies the policies from a shard that may itself be waiting to be added.
		if l := r.current(); l != nil && l.Self != keeperID {
			return nil
		}
	case askMove:
		// The migration's slot map may be what reveals that this shard is stale.
		if q.Note != nil {
			if err := r.storeMap(&q.Note.Map); err != nil {
				return err
			}
		}
	default:
	}
	if fence := r.fencing.awaitFence(); !allowsKeyRequests(fence) {
		return convertToError(fence)
	}
	return nil
}
