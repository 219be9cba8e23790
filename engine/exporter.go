package engine

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/fault"
	"github.com/limitkv/limitkv/internal/slots"
	"github.com/limitkv/limitkv/internal/wire"
)

// This file is the source's side of a streamed slot migration; service/shard/move.go describes the
// protocol. A chunk is the source's time and wall offset, followed by updates:
//
//	update   mode byte, a record without log entries or leases, then limiter.Diff's edits for a log or pool
//
// An update with an empty state deletes the record.
const (
	// updateReplace applies the edits to an empty log or pool.
	updateReplace = iota
	// updatePatch applies them to the destination's current one.
	updatePatch
)

const (
	// dirtyChunks bounds the memory of the dirty set, as a multiple of the chunk size.
	dirtyChunks = 64
	// dirtyEntryBytes is the memory of one entry of the dirty set, without its name.
	dirtyEntryBytes = 64
	// maxResentBytes is the memory of a log or pool above which only its changes are sent again.
	maxResentBytes = 4 << 10
)

// ErrDirtySetOverflow means that the exported slots were written faster than they were exported.
var ErrDirtySetOverflow = errors.New("the set of records modified during the export exceeded its limit")

var errExportInvalidated = errors.New("the export was invalidated by a flush or by a later export")

// Exporter copies the records of some slots in chunks while they are being written. It scans the
// slots once, and sends each record again that is written afterwards. Only one goroutine may call
// its methods. It is not replicated, and an engine has at most one.
type Exporter struct {
	engine     *Engine
	slots      slots.Range
	chunkBytes int
	// trackedTables is the number of tables whose writes are tracked. It is raised before the scan
	// reads a table, so every write is seen by the scan or is tracked.
	trackedTables atomic.Int32

	// mu guards the following group, which writers modify.
	mu sync.Mutex
	// dirtyQueue lists the records written since they were last read, oldest first. dirtyNames has the same names.
	dirtyQueue []recordName
	dirtyNames map[string]struct{}
	dirtyBytes int
	overflowed bool

	worker worker
	// The scan reads indexedHashes if it has an index, and otherwise the tables from nextTable on.
	indexedHashes []uint64
	nextTable     int
	scanQueue     []recordName
	// scanTransfer and dirtyTransfer are the logs or pools that did not fit in the last chunk.
	scanTransfer, dirtyTransfer *recordTransfer
	// baselines has, by name, the version of each large log or pool that the destination has once
	// all edits are applied. It shares all unchanged tree nodes with the engine's version.
	baselines map[string]limiter.Elements
}

type recordName struct {
	name string
	hash uint64
}

// recordTransfer is a version of a log or pool whose edits are being sent.
type recordTransfer struct {
	name string
	// state has no elements.
	state limiter.State
	rule  limiter.Rule
	mode  byte
	diff  *limiter.Diff
}

// StartExport invalidates any earlier Exporter, and returns one whose chunks exceed chunkBytes by
// at most two records without elements. The caller must Close it.
func (e *Engine) StartExport(r slots.Range, chunkBytes int) *Exporter {
	x := &Exporter{
		engine: e, slots: r, chunkBytes: chunkBytes, dirtyNames: map[string]struct{}{}, baselines: map[string]limiter.Elements{},
	}
	// An index covers all tables at once, so tracking must start before it is read.
	x.trackedTables.Store(int32(len(e.shards)))
	e.exporter.Store(x)
	hashes, indexed := e.slotIndex.Load().listHashes(r)
	if indexed {
		x.indexedHashes = hashes
		x.nextTable = len(e.shards)
	} else {
		x.trackedTables.Store(0)
	}
	return x
}

// Close stops the tracking of writes.
func (x *Exporter) Close() { x.engine.exporter.CompareAndSwap(x, nil) }

// trackWrite marks a record dirty. The caller has already published the record's new state.
func (x *Exporter) trackWrite(record *stored) {
	var h limiter.Header
	record.table.describe(record.handle, &h)
	if !x.slots.Has(slots.Of(h.Key)) || fault.Broken(MoveDropsLateKeys) {
		return
	}
	hash := x.engine.recordHash(&h)
	if shardOf(hash) >= int(x.trackedTables.Load()) {
		return
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	if _, isDirty := x.dirtyNames[string(h.Name)]; isDirty || x.overflowed {
		return
	}
	name := string(h.Name)
	x.dirtyNames[name] = struct{}{}
	x.dirtyQueue = append(x.dirtyQueue, recordName{name, hash})
	x.dirtyBytes += dirtyEntryBytes + len(name)
	x.overflowed = x.dirtyBytes > dirtyChunks*x.chunkBytes
}

// popDirty removes the oldest dirty record that the scan is not sending.
func (x *Exporter) popDirty() (record recordName, found bool) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if len(x.dirtyQueue) > 0 && x.scanTransfer.isOf(x.dirtyQueue[0].name) {
		if len(x.dirtyQueue) == 1 {
			return recordName{}, false
		}
		x.dirtyQueue[0], x.dirtyQueue[1] = x.dirtyQueue[1], x.dirtyQueue[0]
	}
	if len(x.dirtyQueue) == 0 {
		return recordName{}, false
	}
	record = x.dirtyQueue[0]
	x.dirtyQueue = x.dirtyQueue[1:]
	delete(x.dirtyNames, record.name)
	x.dirtyBytes -= dirtyEntryBytes + len(record.name)
	return record, true
}

func (t *recordTransfer) isOf(name string) bool { return t != nil && t.name == name }

// ScanComplete reports whether every record has been sent at least once.
func (x *Exporter) ScanComplete() bool {
	return x.scanTransfer == nil && len(x.scanQueue) == 0 && len(x.indexedHashes) == 0 && x.nextTable == len(x.engine.shards)
}

// NextChunk returns the next chunk for ImportChunk, with the records as they stand at the time at
// or later. If caughtUp is set, the chunks so far contain every write that ended before the call.
func (x *Exporter) NextChunk(at limiter.Micros) (chunk []byte, caughtUp bool, err error) {
	// Dirty records come first, which keeps their set small. The scan is guaranteed a quarter.
	dirtyLimit := x.chunkBytes
	scanWasComplete := x.ScanComplete()
	if !scanWasComplete {
		dirtyLimit -= x.chunkBytes / 4
	}
	now := max(at, x.engine.Now())
	updates, drained := x.appendDirty(nil, now, dirtyLimit)
	updates = x.appendScanned(updates, now, max(x.chunkBytes, len(updates)+1))
	if !scanWasComplete && x.ScanComplete() {
		// appendDirty may have skipped the record that the scan was sending.
		drained = false
		if len(updates) < x.chunkBytes {
			updates, drained = x.appendDirty(updates, now, x.chunkBytes)
		}
	}

	x.mu.Lock()
	defer x.mu.Unlock()
	switch {
	case x.overflowed:
		return nil, false, fmt.Errorf("%w of %d bytes", ErrDirtySetOverflow, dirtyChunks*x.chunkBytes)
	case x.engine.exporter.Load() != x:
		return nil, false, errExportInvalidated
	}
	// Records are encoded at now, but a concurrent write may have given one a later time.
	chunk = AppendChunkHeader(nil, now, max(now, x.engine.Now()), x.engine.WallOffset())
	return append(chunk, updates...), drained && x.ScanComplete(), nil
}

// appendDirty appends updates of dirty records until len(dst) reaches maxBytes or none is left.
func (x *Exporter) appendDirty(dst []byte, now limiter.Micros, maxBytes int) (_ []byte, drained bool) {
	dst, x.dirtyTransfer = x.dirtyTransfer.appendUpdate(dst, now, maxBytes)
	for x.dirtyTransfer == nil && len(dst) < maxBytes {
		record, found := x.popDirty()
		if !found {
			return dst, true
		}
		dst, x.dirtyTransfer = x.appendRecord(dst, record, true, now, maxBytes)
	}
	return dst, false
}

// appendScanned continues the scan until len(dst) reaches maxBytes or the scan is complete.
func (x *Exporter) appendScanned(dst []byte, now limiter.Micros, maxBytes int) []byte {
	dst, x.scanTransfer = x.scanTransfer.appendUpdate(dst, now, maxBytes)
	for x.scanTransfer == nil && len(dst) < maxBytes && !x.ScanComplete() {
		if len(x.scanQueue) == 0 {
			x.fillScanQueue()
			continue
		}
		record := x.scanQueue[0]
		x.scanQueue = x.scanQueue[1:]
		if x.dirtyTransfer.isOf(record.name) {
			// The scan takes the transfer over. It must not complete before the whole record has been sent.
			dst, x.scanTransfer = x.dirtyTransfer.appendUpdate(dst, now, maxBytes)
			x.dirtyTransfer = nil
		} else {
			dst, x.scanTransfer = x.appendRecord(dst, record, false, now, maxBytes)
		}
	}
	return dst
}

// fillScanQueue lists the records of the next indexed hash, or of the next table.
func (x *Exporter) fillScanQueue() {
	w := &x.worker
	w.begin(x.engine, Mode{})
	defer w.end()
	var h limiter.Header
	enqueueRecord := func() {
		if x.slots.Has(slots.Of(h.Key)) {
			x.scanQueue = append(x.scanQueue, recordName{string(h.Name), x.engine.recordHash(&h)})
		}
	}
	if len(x.indexedHashes) > 0 {
		for range w.findByHash(x.indexedHashes[0], &h) {
			enqueueRecord()
		}
		x.indexedHashes = x.indexedHashes[1:]
		return
	}
	x.trackedTables.Store(int32(x.nextTable + 1))
	t := w.current(x.nextTable)
	x.nextTable++
	for slot := range t.occupied() {
		t.describe(t.slots[slot].Load(), &h)
		enqueueRecord()
	}
}

// readState returns a record's current state, which is empty if the record is absent, expired or a forgotten ID.
func (x *Exporter) readState(record recordName, h *limiter.Header, now limiter.Micros) (s limiter.State) {
	w := &x.worker
	w.begin(x.engine, Mode{})
	defer w.end()
	header := limiter.AppendLimits([]byte(record.name), 0, 0)
	t := w.current(shardOf(record.hash))
	slot, handle := t.findName(record.hash, header[:len(record.name)])
	if handle == 0 {
		reader := wire.NewReader(header)
		h.Read(&reader, header)
		return s
	}
	current := w.inspect(t, slot)
	current.decode(h, &s)
	s.Advance(&h.Rule, now)
	if s.Idle() || w.forgotten(h, &s, now) {
		return limiter.State{}
	}
	return s
}

// appendRecord appends an update to a record's current state. It returns a transfer if edits remain.
func (x *Exporter) appendRecord(dst []byte, record recordName, isDirty bool, now limiter.Micros, maxBytes int) ([]byte, *recordTransfer) {
	var h limiter.Header
	s := x.readState(record, &h, now)
	if s.Idle() && !isDirty {
		return dst, nil
	}
	if !h.HasElements() {
		return s.AppendRecord(append(dst, updateReplace), h.Name, now), nil
	}
	transfer := &recordTransfer{name: record.name, rule: h.Rule, state: s, mode: updateReplace}
	transfer.state.SetElements(limiter.Elements{})
	var baseline limiter.Elements
	if s.TreeBytes() < min(maxResentBytes, x.chunkBytes) {
		delete(x.baselines, record.name)
	} else {
		var wasSent bool
		baseline, wasSent = x.baselines[record.name]
		if wasSent {
			transfer.mode = updatePatch
		}
		x.baselines[record.name] = s.GetElements()
	}
	transfer.diff = limiter.NewDiff(baseline, s.GetElements())
	return transfer.appendUpdate(dst, now, maxBytes)
}

// appendUpdate appends the transfer's next edits, and returns the transfer if any remain. t may be nil.
func (t *recordTransfer) appendUpdate(dst []byte, now limiter.Micros, maxBytes int) (_ []byte, remaining *recordTransfer) {
	if t == nil {
		return dst, nil
	}
	t.state.Advance(&t.rule, now)
	dst = t.state.AppendRecord(append(dst, t.mode), []byte(t.name), now)
	t.mode = updatePatch
	dst, exhausted := t.diff.AppendEdits(dst, t.rule.Algorithm, now, maxBytes)
	if exhausted {
		return dst, nil
	}
	return dst, t
}

// AppendChunkHeader appends the header of a chunk, which by itself is an empty chunk. The records
// are encoded at encodedAt, and latest is the source's time after the last one was read.
func AppendChunkHeader(dst []byte, encodedAt, latest, wallOffset limiter.Micros) []byte {
	return wire.AppendUint(appendSigned(wire.AppendUint(dst, latest), wallOffset), encodedAt)
}
