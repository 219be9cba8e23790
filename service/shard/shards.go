package shard

import (
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/limitkv/limitkv/cluster"
	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/background"
	"github.com/limitkv/limitkv/internal/clock"
	"github.com/limitkv/limitkv/internal/node"
	"github.com/limitkv/limitkv/service"
)

// Group is one shard's Raft group, this node's or another.
type Group interface {
	Execute(b *engine.Batch)
	// Call puts a question to the group's leader, perhaps more than once.
	Call(question []byte) ([]byte, error)
	// Ask puts a question to every member of the group but this node.
	Ask(question []byte) [][]byte
	Status() node.Status
	Pressure() limiter.Pressure
}

// Member is the cluster node of this process.
type Member interface {
	service.Node
	Call(question []byte) ([]byte, error)
	Leads() bool
	GetClusterID() string
	SetFencer(cluster.Fencer)
	GetBootstrapConflict() node.Fence
}

// Remote is another shard's group.
type Remote interface {
	Group
	Close()
}

// Config is what a Router needs.
type Config struct {
	Member Member
	// Connect reaches the cluster at some peer addresses, and only if it has the ID, unless that is empty.
	Connect func(clusterID string, peers []string) Remote
	// Backup returns a snapshot of an engine, ready to be read.
	Backup         service.BackupFunc
	Clock          *clock.Clock
	RequestTimeout time.Duration
	// MoveRecords, if set, is how many records make one move, in place of defaultMoveRecords.
	MoveRecords int
	// MigrationChunkBytes, if set, replaces defaultChunkBytes as the size of one chunk of a slot migration.
	MigrationChunkBytes int
}

// Router is a service.Node for all shards' keys, and implements service.Shards. Until a shard is
// added, it passes everything to its Member.
type Router struct {
	Member
	config Config
	group  *background.Group

	// layout is the latest map that this node has heard of, or nil. seen is the engine's
	// ownership when that was last looked at.
	layout     atomic.Pointer[layout]
	seen       atomic.Pointer[engine.Ownership]
	refreshing singleflight.Group
	// keeperReplaced is set from when the keeper was restored as a new cluster until this node has copied
	// its policies afresh. It may have lost changes, and then its revisions are not the mirror's.
	keeperReplaced atomic.Bool
	// caughtUpOnce is set when this node has been level with its leader. Until then it has only the
	// map and the policies of its last snapshot, which may be far older than those it has served by.
	caughtUpOnce atomic.Bool
	// stuckMove is the number of the last move that has kept a call waiting for a whole request timeout.
	stuckMove atomic.Uint64
	// unsplitBatchCount counts the batches in flight that rely on there being one shard (expansion.go).
	unsplitBatchCount atomic.Int64

	mu      sync.Mutex
	remotes map[string]*connection

	fencing     *fencing
	staleness   stalenessBound
	coordinator coordinator
	migrator    migrator
	backups     stagedBackups
	// answer and mark are the service's.
	answer atomic.Pointer[func(question []byte) []byte]
	mark   atomic.Pointer[func(ops []limiter.Op)]
}

// New returns a router whose background work runs until Stop.
func New(config Config) *Router {
	r := &Router{Member: config.Member, config: config, group: background.NewGroup(), remotes: map[string]*connection{}}
	r.coordinator = coordinator{router: r, turn: make(chan struct{}, 1), recovered: map[shardID]*description{}}
	r.fencing = newFencing(r)
	config.Member.SetFencer(r.fencing)
	config.Member.AnswerWith(r.handle)
	r.group.Go(r.fencing.run)
	r.group.Go(r.awaitCatchingUp)
	r.group.Every(idlePause, r.coordinator.run)
	r.group.Every(idlePause, r.follow)
	r.group.Every(revisionSampleInterval, r.sampleMainRevision)
	r.group.Every(time.Second, func() {
		r.noticeRecoveries()
		r.closeUnusedRemotes()
		r.backups.expire(time.Now())
	})
	return r
}

// idlePause is how soon a new leader takes up its duties, and how soon they are retried after a failure.
const idlePause = 100 * time.Millisecond

func (r *Router) awaitCatchingUp() {
	for !r.hasCaughtUp() {
		if !r.group.Sleep(idlePause) {
			return
		}
	}
	r.caughtUpOnce.Store(true)
}

// hasCaughtUp reports whether this node has its leader's state, whether or not it is fenced.
func (r *Router) hasCaughtUp() bool {
	status := r.Status()
	return status.Ready || !status.Fence.AllowsReadiness() && status.Leader != "" && r.read() == nil
}

// Stop begins to end the background work. No Execute may be running. The work may be waiting for the
// Member, so close that next, and then call Wait.
func (r *Router) Stop() {
	r.group.Cancel()
	r.closeRemotes(func(*connection) bool { return true })
}

// Wait returns when the background work has ended.
func (r *Router) Wait() {
	r.group.Stop()
	r.Stop()
	r.backups.expire(time.Now().Add(2 * backupPatience))
}

// AnswerWith implements service.Node.
func (r *Router) AnswerWith(answer func(question []byte) []byte) { r.answer.Store(&answer) }

// MarkWith implements service.Shards.
func (r *Router) MarkWith(mark func(ops []limiter.Op)) { r.mark.Store(&mark) }
