// Package region is a server that has an upstream. Its GLOBAL limits are counted at home, and
// everything else by the node that it wraps.
//
// A call on a quiet limiter goes home (link.go). A busy limiter is answered from blocks: quota
// that home has already charged, which is used for at most a second, after which the rest is given
// back (fetch.go). Home's denials are repeated for a short while (share.go). call.go chooses among
// these, and ids.go keeps a repeated ID from being charged both here and at home.
//
// Nothing here can admit what home has not charged. All of it lives in memory, so a crash or a
// lost message wastes quota and never adds any.
package region

import (
	"bytes"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/background"
	"github.com/limitkv/limitkv/internal/clock"
	"github.com/limitkv/limitkv/service"
	"github.com/limitkv/limitkv/service/split"
)

// The most memory that one of each takes, with the slack of its table. Most of a block is the
// stack of its goroutine.
const (
	shareBytes = 512
	blockBytes = 10 << 10
	idBytes    = 256
)

// maxChain is the most servers that a call may pass through on its way home.
const maxChain = 8

// Config is what a Node needs.
type Config struct {
	// Node decides all but the GLOBAL limits.
	Node service.Node
	// Home has one for each of home's addresses.
	Home []Upstream
	// Clock is used for elapsed time only.
	Clock *clock.Clock
	// Timeout is how long a call waits for home.
	Timeout time.Duration
	// MaxBytes bounds the memory for limiters, blocks and IDs. Without room, calls go home.
	MaxBytes uint64
}

// Node implements service.Node and service.Forwarder.
type Node struct {
	service.Node
	clock *clock.Clock
	link  *link
	// fetches has a goroutine for each block, from asking for it to giving back the rest.
	fetches *background.Group
	counts  counts

	// mu guards what follows, and every share. It is never held while waiting or reading the clock.
	mu     sync.Mutex
	shares shareTable
	ids    idTable
	// blocks counts the goroutines of fetches.
	blocks, maxBlocks int
}

// New returns a node whose background work runs until Close.
func New(config Config) *Node {
	n := &Node{
		Node: config.Node, clock: config.Clock, link: newLink(config.Home, config.Timeout), fetches: background.NewGroup(),
		shares:    shareTable{max: int(config.MaxBytes / 4 / shareBytes)},
		maxBlocks: int(config.MaxBytes / 4 / blockBytes),
		ids:       idTable{max: int(config.MaxBytes / 2 / idBytes), receipts: map[digest]receipt{}},
	}
	n.fetches.Every(time.Second, n.forgetOld)
	return n
}

// Close gives back what is left of the blocks. No Execute may be running, and the wrapped node is
// its maker's to close.
func (n *Node) Close() {
	n.fetches.Stop()
	n.link.close()
}

func (n *Node) forgetOld() {
	now := n.clock.Elapsed()
	for more := true; more; {
		n.mu.Lock()
		n.shares.age(now)
		more = n.ids.forgetSome(now)
		n.mu.Unlock()
	}
}

// Execute implements service.Node. A call with both kinds of limit is decided in two steps.
func (n *Node) Execute(b *engine.Batch) {
	split.Execute(router{n, n.link.failures.Load()}, b)
}

// router routes one batch, and names a place by whether it is home.
type router struct {
	*Node
	// failures is the link's count when the batch began.
	failures uint64
}

func (router) Place(op *limiter.Op) (home bool) { return op.Rule.Variant&limiter.Global != 0 }

// MayPart implements split.Router. A limit's place is fixed by its rule.
func (router) MayPart([]limiter.Op) bool { return false }

func (r router) Run(home bool, b *engine.Batch) {
	switch {
	case !home:
		r.Node.Node.Execute(b)
	case r.link.down.Load() && r.link.failures.Load() != r.failures:
		// The later steps of a batch do not each wait in vain again.
		b.PrepareResults()
		limiter.Fail(b.Results, r.link.unreached())
	default:
		r.executeGlobal(b)
	}
}

// Forward implements service.Forwarder. It uses no blocks, since a block cut from a block could
// be used more than a second after home was asked.
func (n *Node) Forward(chain []byte, b *engine.Batch) {
	b.PrepareResults()
	for passed := range slices.Chunk(chain, identityBytes) {
		if bytes.Equal(passed, n.link.identity) || len(chain) >= maxChain*identityBytes {
			limiter.Fail(b.Results, limiter.UpstreamLoop)
			return
		}
	}
	ctx, cancel := context.WithTimeout(context.Background(), n.link.timeout)
	defer cancel()
	var encoder limiter.Encoder
	n.link.exchange(ctx, slices.Concat(chain, n.link.identity), encoder.Append(nil, b.Ops), n.link.resendable(b.Ops), b.Results)
	excuseReads(b.Ops, b.Results)
}
