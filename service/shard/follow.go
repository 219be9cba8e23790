package shard

import (
	"log/slog"
	"time"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
	"github.com/limitkv/limitkv/internal/node"
)

// The leader of every other shard copies main's slot map and policy catalog into its own log.
// engine/policy/mirror.go describes the protocol, follow_resync.go implements full resynchronization,
// and staleness.go stops a node whose catalog lags.

const (
	// longPollTimeout is how long main holds a request for updates while it has none.
	longPollTimeout = time.Second
	// slotMapPollInterval is how often main checks for a new slot map during a long poll.
	slotMapPollInterval = 10 * time.Millisecond
	// minRevisionPollInterval is the initial interval at which AwaitPolicies checks the catalog's revision.
	minRevisionPollInterval = time.Millisecond
	// maxUpdateBytes bounds one response to a long poll: about 30,000 changes with typical keys. A mirror logs one
	// response per commit, so it keeps up with an import only if that covers what all nodes of main can log in one commit.
	maxUpdateBytes = 2 << 20
)

// follow returns when this node no longer leads such a shard, or main does not respond.
func (r *Router) follow() {
	for r.group.Context().Err() == nil {
		l := r.current()
		if l != nil && l.Self == keeperID {
			// Any replica of main may become the leader that the other shards replicate from.
			r.Local().Policies().EnableHistory()
		}
		if l == nil || l.Self == keeperID || !r.Leads() {
			return
		}
		if err := r.fetchNews(l.keeper()); err != nil {
			slog.Debug("cannot replicate the slot map and policies from main", "error", err)
			return
		}
	}
}

func (r *Router) fetchNews(keeper Group) error {
	// The term is read first. It fences this leader's copying once a successor has begun its own,
	// but only if this node still leads after reading it.
	term, e := r.Status().Term, r.Local()
	owned, catalog := e.Ownership(), e.Policies()
	if owned == nil || !r.Leads() {
		return node.ErrNoLeader
	}
	if replaced := r.keeperReplaced.Load(); replaced || !catalog.Mirrors() {
		err := r.resynchronizePolicies(keeper, term, catalog)
		if err == nil && replaced {
			r.keeperReplaced.Store(false)
		}
		return err
	}
	revision := catalog.Revision()
	news, err := call(keeper, &question{Kind: askNews, Version: owned.NoteVersion, Revision: revision})
	if err == nil && news.Note != nil {
		err = r.storeMap(&news.Note.Map)
		r.current() // This sets keeperReplaced if the slot map records a recovery of main.
	}
	switch {
	case err != nil:
		return err
	case r.keeperReplaced.Load():
		return nil // The changes do not follow this catalog's revision. The next call resynchronizes.
	case news.TooOld:
		return r.resynchronizePolicies(keeper, term, catalog)
	}
	var b engine.Batch
	for _, change := range news.Changes {
		revision++
		addMirror(&b, term, revision, change)
	}
	return r.logMirrors(&b)
}

// news responds to a long poll for updates, on main's leader.
func (r *Router) news(q *question, a *answer) {
	confirmed := false
	for deadline := time.Now().Add(longPollTimeout); r.Leads() && time.Now().Before(deadline); {
		e := r.Local()
		if owned := e.Ownership(); owned != nil && owned.NoteVersion > q.Version {
			a.Note = noteOf(owned)
		}
		changed := e.Policies().WatchChanges()
		changes, retained := e.Policies().ChangesAfter(q.Revision, maxUpdateBytes, r.config.Clock.Now())
		if !retained && !confirmed {
			// A deposed leader may be behind the mirror, which must not resynchronize because of that.
			if r.read() != nil {
				return
			}
			confirmed = true
			continue
		}
		a.Changes = changes
		a.TooOld = !retained
		if a.Note != nil || len(a.Changes) > 0 || a.TooOld {
			return
		}
		select {
		case <-changed:
		case <-time.After(slotMapPollInterval):
		case <-r.group.Context().Done():
			return
		}
	}
}

func addMirror(b *engine.Batch, term, revision uint64, change []byte) {
	b.Ops = append(b.Ops, limiter.Op{Kind: limiter.Configure, Change: policy.Mirror(term, revision, change)})
}

func (r *Router) logMirrors(b *engine.Batch) error {
	if len(b.Ops) > 0 {
		r.Member.Execute(b)
	}
	for _, result := range b.Results {
		if result.Status != limiter.OK {
			return node.ErrNoLeader
		}
	}
	return nil
}

// PoliciesCurrent implements service.Node. A node whose own shard has no leader continues with the
// policies that it has, so that it still serves the other shards' keys, unless it has restarted since
// or main has newer policies.
func (r *Router) PoliciesCurrent() bool {
	if !allowsKeyRequests(r.fencing.GetFence()) {
		return false
	}
	l := r.current()
	if l == nil {
		return r.Member.PoliciesCurrent()
	}
	if r.Local().Policies().Revision() < max(l.leastRevision(), r.staleness.getRequiredRevision(l)) {
		return false
	}
	return r.Member.PoliciesCurrent() || r.caughtUpOnce.Load() && r.Status().Leader == ""
}

// leastRevision is that of the policies which this shard must have before it serves.
func (l *layout) leastRevision() uint64 {
	if own := l.Map.shard(l.Self); own != nil {
		return own.Revision
	}
	return 0
}

// AwaitPolicies implements service.Shards.
func (r *Router) AwaitPolicies(revision uint64) bool {
	if l := r.current(); l != nil {
		revision = max(revision, l.leastRevision())
	}
	requiredAtStart := r.staleness.getRequiredRevision(r.current())
	isCurrent := func() bool {
		// The required revision falls to 0 if main becomes unavailable during the wait.
		return r.Local().Policies().Revision() >= max(revision, min(requiredAtStart, r.staleness.getRequiredRevision(r.current())))
	}
	for start := time.Now(); !isCurrent(); {
		elapsed := time.Since(start)
		if elapsed >= r.config.RequestTimeout || !r.group.Sleep(max(minRevisionPollInterval, elapsed/8)) {
			return false
		}
		// On a follower, a read obtains the leader's commit index without waiting for the next heartbeat.
		if !isCurrent() && !r.Leads() && r.read() != nil {
			return false
		}
	}
	return true
}
