package engine

import (
	"hash/crc64"
	"sync/atomic"

	"github.com/cespare/xxhash/v2"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
	"github.com/limitkv/limitkv/internal/format"
)

// Cut is a snapshot in progress: the engine exactly as it was before one sequence number, read
// while writes go on. The package's introduction says how. The caller must end it with Scan,
// ScanDigest or Digest.
type Cut struct {
	// Sequence is the first step that the snapshot does not include.
	Sequence uint64
	// At is the time of the cut; no later step has an earlier one.
	At limiter.Micros
	// Version and WallOffset are the engine's at the cut.
	Version    format.Version
	WallOffset limiter.Micros

	e         *Engine
	parity    bool
	policies  *policy.Snapshot
	ownership *Ownership
	// handed is a stack of the states that writers replaced.
	handed atomic.Pointer[handedState]
	// flushed is set before a Flush takes effect. Once that has ended, flushedTables holds the
	// last table of each shard from before it, which nobody writes to any more.
	flushed       atomic.Bool
	flushedTables [2 * shardCount]atomic.Pointer[table]
}

type handedState struct {
	stored
	next *handedState
}

// TryCut starts a snapshot. It returns nil if another is under way.
func (e *Engine) TryCut() *Cut {
	locked := e.cutting.TryLock()
	if !locked {
		return nil
	}
	return e.startCut()
}

// Cut is TryCut, but waits its turn.
func (e *Engine) Cut() *Cut {
	e.cutting.Lock()
	return e.startCut()
}

func (e *Engine) startCut() *Cut {
	e.flipping.Lock()
	defer e.flipping.Unlock()
	c := &Cut{At: e.Now(), e: e, parity: !e.nextSequence().cutParity()}
	e.cut.Store(c)
	// Wait for batches that read the time before c.At. Otherwise one of them could be
	// journalled after the cut with a time before it.
	e.quiesce()
	e.configuring.Lock()
	defer e.configuring.Unlock()
	c.Sequence, c.Version, c.WallOffset = e.flip(sequenceCut, 0).number(), e.Version(), e.WallOffset()
	c.policies = e.policies.Snapshot()
	c.ownership = e.Ownership()
	return c
}

// Records is about how many records the snapshot will have, not counting IDs.
func (c *Cut) Records() int {
	limiters, _ := c.e.countRecords()
	return limiters
}

// Latest is, after Scan, a time that no saved state is ahead of.
func (c *Cut) Latest() limiter.Micros { return c.e.Now() }

// preserve takes a state that was just replaced under seq, if the snapshot needs it.
func (c *Cut) preserve(old *stored, seq sequence) {
	empty := old.ptr == absentPtr() || old.ptr.isNil() && old.word.payload() == 0
	if seq.cutParity() != c.parity || old.parity() == c.parity || empty {
		return
	}
	node := &handedState{stored: *old}
	for pushed := false; !pushed; {
		node.next = c.handed.Load()
		pushed = c.handed.CompareAndSwap(node.next, node)
	}
}

// Scan passes all records to save, many at a time and in a buffer that it reuses, and
// ends the snapshot. After an error from save it saves no more, and returns that error.
func (c *Cut) Scan(save func(records []byte) error) error {
	s := scan{Cut: c, save: save}
	s.run()
	return s.err
}

// ScanDigest is Scan, and also returns what Engine.Digest would have at the cut.
func (c *Cut) ScanDigest(save func(records []byte) error) (digest uint64, err error) {
	s := scan{Cut: c, save: save, digesting: true}
	s.run()
	return s.digest, s.err
}

// Digest ends the snapshot without saving it, and returns what Engine.Digest would have at the cut.
func (c *Cut) Digest() uint64 {
	digest, _ := c.ScanDigest(func([]byte) error { return nil }) // Only save can fail.
	return digest
}

// checksum is one record's share of a digest. Shares are added, so their order does not matter.
// Format 1 has a slower hash, which replicas keep to while one of them may know no other.
func checksum(record []byte, version format.Version) uint64 {
	if version == format.V1 {
		return crc64.Checksum(record, crc64.MakeTable(crc64.ECMA))
	}
	return xxhash.Sum64(record)
}

// scan is the state of the one goroutine that reads a cut.
type scan struct {
	*Cut
	w    worker
	save func(records []byte) error
	err  error
	buf  []byte

	digesting bool
	digest    uint64

	// Forgotten IDs are left out, and only an ID's limiter can tell whether it is forgotten. So the
	// first pass takes the limiters and notes, by name, the generations of those that were reset.
	// The IDs that writers hand over meanwhile are postponed.
	limitersOnly bool
	generations  map[string]uint32
	postponed    []stored
}

func (s *scan) run() {
	defer s.e.cutting.Unlock()
	// Wait for writes that drew their number before the cut.
	s.e.waitForWorkers()
	eachSetting(s.ownership, s.policies, s.At, s.addSetting)
	s.limitersOnly, s.generations = true, map[string]uint32{}
	s.pass(0, shardCount)
	s.limitersOnly = false
	for i := range s.postponed {
		s.add(&s.postponed[i])
	}
	s.pass(shardCount, len(s.e.shards))
	s.e.cut.Store(nil)
}

// pass saves a range of shards. It goes on after an error, since the next cut needs every parity flipped.
func (s *scan) pass(from, to int) {
	for shard := from; shard < to; shard++ {
		s.captureShard(shard)
		s.send()
	}
	// Wait for writers that have flipped a parity to hand over its state.
	s.e.waitForWorkers()
	s.send()
}

// send saves what has been captured or handed over.
func (s *scan) send() {
	for node := s.handed.Swap(nil); node != nil; node = node.next {
		s.add(&node.stored)
	}
	s.write()
}

func (s *scan) write() {
	if s.err == nil && len(s.buf) > 0 {
		s.err = s.save(s.buf)
	}
	s.buf = s.buf[:0]
}

func (s *scan) captureShard(shard int) {
	w := &s.w
	w.begin(s.e, Mode{})
	for t := w.current(shard); !s.flushed.Load(); t = w.current(shard) {
		done := s.capture(t)
		if done {
			w.end()
			return
		}
		w.rebuild(shard, t, rebuildPlan{})
	}
	w.end()

	// Wait for the Flush to end. Its new tables hold nothing from before the cut.
	s.e.waitForWorkers()
	t := s.flushedTables[shard].Load()
	for slot := range t.occupied() {
		record := w.inspect(t, slot)
		if record.parity() != s.parity {
			s.add(&record)
		}
	}
}

// capture takes the records of t that nobody has taken. It stops early if t is frozen.
func (s *scan) capture(t *table) (done bool) {
	t.touchRecords()
	for slot := range t.occupied() {
		for taken := false; !taken; {
			old := s.w.inspect(t, slot)
			var flipped bool
			switch {
			case old.word&wordFrozen != 0 || old.ptr.frozen():
				return false
			case old.parity() == s.parity:
				taken = true
			case old.ptr.isNil():
				flipped = t.wordOf(old.handle).CompareAndSwap(uint64(old.word), uint64(old.word.withParity(s.parity)))
			default:
				flipped = t.overflowOf(slot).swap(old.ptr, old.ptr.withParity(s.parity))
			}
			if flipped {
				s.add(&old)
				taken = true
			}
		}
	}
	return true
}

// add appends a record as it stood at the cut, unless it had expired or been forgotten.
func (s *scan) add(record *stored) {
	var h limiter.Header
	var state limiter.State
	record.decode(&h, &state)
	state.Advance(&h.Rule, s.At)
	switch {
	case state.Idle() || s.ownership.phaseOf(h.Key) == foreign:
		return
	case s.limitersOnly && h.ID != nil:
		s.postponed = append(s.postponed, *record)
		return
	case s.limitersOnly && state.ForgottenUntil() != 0:
		s.generations[string(h.Name)] = state.Generation()
	case h.ID != nil && len(s.generations) > 0 && !s.ownership.isStaged(h.Key):
		s.w.header = h.AppendLimiterName(s.w.header[:0])
		if generation, wasReset := s.generations[string(s.w.header)]; wasReset && generation != state.Generation() {
			return
		}
	}
	start := len(s.buf)
	s.buf = state.AppendRecord(s.buf, h.Name, s.At)
	s.sum(s.buf[start:])
}

func (s *scan) sum(record []byte) {
	if s.digesting {
		s.digest += checksum(record, s.Version)
	}
}

// settingBufferBytes keeps a million assignments from being gathered in one buffer.
const settingBufferBytes = 64 << 10

func (s *scan) addSetting(record []byte) {
	s.buf = append(s.buf, record...)
	s.sum(record)
	if len(s.buf) >= settingBufferBytes {
		s.write()
	}
}
