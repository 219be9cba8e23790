package engine

import (
	"hash/maphash"
	"sync"
	"sync/atomic"
	"time"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
	"github.com/limitkv/limitkv/internal/format"
)

// shardBits makes a shard of a 10M-key engine quick to rebuild, and keeps all the
// tables' headers in a core's cache. There are shardCount shards of limiters, and after them as many
// of IDs. IDs come and go with every call, and apart they cause no limiter to be copied.
const (
	shardBits  = 10
	shardCount = 1 << shardBits
)

// Engine holds all limiters. Its methods are safe for concurrent use.
type Engine struct {
	seed   maphash.Seed
	shards [2 * shardCount]atomic.Pointer[table]
	// cut is the snapshot being taken, if any.
	cut atomic.Pointer[Cut]
	// cutting is held for a whole snapshot.
	cutting sync.Mutex
	// flipping is held to flip a bit of the sequence and to quiesce, so that a Flush is never half
	// done when a cut starts. Its holder waits for workers, so no worker may wait for it.
	flipping sync.Mutex
	// configuring puts changes of wallOffset, policies and ownership in the order of their sequence numbers, and of cuts.
	configuring sync.Mutex

	policies   *policy.Catalog
	version    atomic.Uint32
	wallOffset atomic.Int64
	ownership  atomic.Pointer[Ownership]
	// releases counts the times that slots were given up. The table has no strays while
	// releasesSwept, which a sweep sets when it has seen none left, is equal to it. releasesSeen is what
	// the last sweep began with.
	releases, releasesSeen, releasesSwept atomic.Uint64
	// slotIndex and exporter are nil unless this replica is the source of a slot migration.
	slotIndex atomic.Pointer[slotIndex]
	exporter  atomic.Pointer[Exporter]
	// forgottenUntil is a time by which all IDs that a reset has forgotten have expired. After it
	// nobody needs to look for them. It is raised before such a reset is stored.
	forgottenUntil latest

	// txns lists the transactions by number. It only grows, and is copied to do so.
	txns atomic.Pointer[[]*txn]

	// phase says which of its two counters a worker joins; see quiesce.
	phase atomic.Uint32

	// All of the above is seldom written. What follows is written often, and so each has a cache
	// line of its own.
	_   cacheLine
	now latest
	_   cacheLine
	// sequence is the next sequence number, with its parities.
	sequence atomic.Uint64
	_        cacheLine
	// working counts the workers. Each keeps to one stripe, so that cores seldom share a counter.
	working [workerStripes]struct {
		inPhase [2]atomic.Int64
		_       cacheLine
	}
}

// cacheLine is padding. Processors fetch lines of 64 bytes in pairs.
type cacheLine [128]byte

// workerStripes is enough for the cores of a large machine, and few enough for quiesce to poll.
const workerStripes = 64

// latest is a time that only grows.
type latest struct{ micros atomic.Int64 }

func (l *latest) get() limiter.Micros { return limiter.Micros(l.micros.Load()) }

func (l *latest) raise(to limiter.Micros) {
	for old := l.get(); old < to; old = l.get() {
		l.micros.CompareAndSwap(int64(old), int64(to))
	}
}

// sequence is a sequence number above two parities, which flip at each cut and each Flush.
type sequence uint64

const (
	sequenceCut sequence = 1 << iota
	sequenceFlush
	sequenceOne
)

func (s sequence) number() uint64    { return uint64(s / sequenceOne) }
func (s sequence) cutParity() bool   { return s&sequenceCut != 0 }
func (s sequence) flushParity() bool { return s&sequenceFlush != 0 }

// New returns an empty engine at the latest format version.
func New() *Engine { return NewAt(format.Latest) }

// NewAt returns an empty engine that follows the rules of a format version.
func NewAt(version format.Version) *Engine {
	e := &Engine{seed: maphash.MakeSeed(), policies: policy.NewCatalog()}
	e.version.Store(uint32(version))
	e.txns.Store(new([]*txn))
	for i := range e.shards {
		e.shards[i].Store(e.emptyTable(false))
	}
	return e
}

func (e *Engine) emptyTable(flushParity bool) *table {
	return newTable(0, 0, e.Now(), e.Now(), flushParity)
}

// Version returns the active format version.
func (e *Engine) Version() format.Version { return format.Version(e.version.Load()) }

// WallOffset returns what must be added to the engine's time to get wall time.
func (e *Engine) WallOffset() limiter.Micros { return limiter.Micros(e.wallOffset.Load()) }

// Policies returns the policies, assignments and bans. They are changed only by executing a
// Configure, and Flush and Reset leave them alone.
func (e *Engine) Policies() *policy.Catalog { return e.policies }

// Now returns the latest time the engine has been given.
func (e *Engine) Now() limiter.Micros { return e.now.get() }

// Advance moves the engine's time on to now, unless it is already later.
func (e *Engine) Advance(now limiter.Micros) { e.now.raise(now) }

// ResumeAt sets the next sequence number. It is for an engine that nobody uses yet.
func (e *Engine) ResumeAt(number uint64) {
	e.sequence.Store(number*uint64(sequenceOne) | uint64(e.nextSequence()%sequenceOne))
}

// Sequence returns the next sequence number. Any state that has been read was written under a lower one.
func (e *Engine) Sequence() uint64 { return e.nextSequence().number() }

func (e *Engine) nextSequence() sequence { return sequence(e.sequence.Load()) }

// flip toggles one of the parities and uses up count numbers. It returns the sequence
// that was next, with the new parity. The caller holds flipping.
func (e *Engine) flip(parity sequence, count uint64) sequence {
	for {
		flipped := e.nextSequence() ^ parity
		swapped := e.sequence.CompareAndSwap(uint64(flipped^parity), uint64(flipped)+count*uint64(sequenceOne))
		if swapped {
			return flipped
		}
	}
}

// idHashBit is set in the hashes of IDs and of nothing else.
const idHashBit = 1 << 63

func (e *Engine) hash(data []byte) uint64 { return maphash.Bytes(e.seed, data) &^ idHashBit }

// receiptHash spreads a key's receipts over the whole engine. Its limiters all have the
// key's own hash, so that one probe finds them.
func (e *Engine) receiptHash(keyHash uint64, id []byte) uint64 {
	return (keyHash + 3*e.hash(id)) | idHashBit
}

func (e *Engine) recordHash(h *limiter.Header) uint64 {
	if h.ID != nil {
		return e.receiptHash(e.hash(h.Key), h.ID)
	}
	return e.hash(h.Key)
}

func shardOf(hash uint64) int { return int(hash >> (63 - shardBits)) }

func (e *Engine) waitForWorkers() {
	e.flipping.Lock()
	defer e.flipping.Unlock()
	e.quiesce()
}

// quiesce waits for every worker that has already begun to end. It sends new workers to the
// other counter while it waits for each. The caller holds flipping.
func (e *Engine) quiesce() {
	for range 2 {
		old := (e.phase.Add(1) - 1) % 2
		for i := range e.working {
			for e.working[i].inPhase[old].Load() != 0 {
				time.Sleep(50 * time.Microsecond)
			}
		}
	}
}
