package engine

import (
	"slices"

	"github.com/limitkv/limitkv/engine/limiter"
)

// view is a worker's view of one record: where it is, what it held when it was read,
// and a private copy of its state.
type view struct {
	name []byte
	hash uint64
	isID bool
	// rule has the limits of the record's header, under which a packed state is kept.
	rule limiter.Rule

	// stored has a handle of 0 if the table has no such record.
	stored
	slot int
	// stale is set if the table was frozen, so that what was read cannot be used.
	stale bool

	limiter.Draft
	wasLive bool
	// crowded is set if the op opens a limiter under a key that may be at its cap.
	crowded bool
	// idPayload is set if this attempt inserted an ID's record. It is the word that completes it.
	idPayload uint64
}

// opensLimiter reports whether storing the view gives its key one more live limiter.
func (v *view) opensLimiter() bool {
	return !v.wasLive && v.Live() && v.rule.Algorithm != limiter.Leases
}

// current returns a shard's table, first replacing it if it has been flushed.
func (w *worker) current(shard int) *table {
	for {
		t := w.e.shards[shard].Load()
		w.pause()
		parity := w.e.nextSequence().flushParity()
		if t.flushParity == parity {
			return t
		}
		replaced := w.e.shards[shard].CompareAndSwap(t, w.e.emptyTable(parity))
		if cut := w.e.cut.Load(); replaced && cut != nil {
			cut.flushedTables[shard].CompareAndSwap(nil, t)
		}
	}
}

// look finds the record that v names and reads it.
func (w *worker) look(v *view) {
	for shard := shardOf(v.hash); ; w.rebuild(shard, v.table, rebuildPlan{}) {
		v.table = w.current(shard)
		v.slot, v.handle = v.table.findName(v.hash, v.name)
		w.readRecord(v)
		if !v.stale {
			return
		}
	}
}

// readRecord reads the record at v's slot, or finds that its table is frozen and sets v.stale.
func (w *worker) readRecord(v *view) {
	w.pause()
	v.word, v.ptr, v.crowded, v.idPayload = 0, statePtr{}, false, 0
	v.Clear()
	v.stale = v.table.frozen.Load()
	if v.stale || v.handle == 0 {
		return
	}
	w.pause()
	v.word = w.readWord(v.table, v.handle)
	if v.word&wordOverflowed != 0 {
		v.ptr = w.readOverflow(v.table, v.slot)
		v.ptr.state().Expand(&v.State)
		v.stale = v.ptr.frozen()
		return
	}
	v.stale = v.word&wordFrozen != 0
	if v.isID && v.word.payload() != 0 {
		v.decode(new(limiter.Header), &v.State)
		return
	}
	v.rule.Limit, v.rule.Capacity = limiter.Limits(v.table.headerOf(v.handle)[len(v.name):])
	v.Unpack(&v.rule, v.word.payload(), v.table.base, 0)
}

// readWord returns a record's word, after finishing any transaction that is pending there.
func (w *worker) readWord(t *table, handle uint32) word {
	at := t.wordOf(handle)
	for {
		read := word(at.Load())
		if !read.pending() {
			return read
		}
		w.help((*w.e.txns.Load())[read.payload()], func() bool { return word(at.Load()) == read })
	}
}

// readOverflow returns the state of an overflowed record. On the way it fills an overflow that
// is still empty from the word, and finishes any transaction that is pending there.
func (w *worker) readOverflow(t *table, slot int) statePtr {
	o := t.overflowOf(slot)
	for {
		w.pause()
		switch p := o.load(); {
		case p.isNil():
			handle := t.slots[slot].Load()
			last := stored{table: t, handle: handle, word: word(t.wordOf(handle).Load())}
			o.swap(p, last.toPtr())
		case p.pending():
			w.help(p.txn(), func() bool { return o.load() == p })
		default:
			return p
		}
	}
}

// stored is a record's state as it was at some moment, not yet decoded.
type stored struct {
	table  *table
	handle uint32
	word   word
	// ptr is nil unless the word has overflowed.
	ptr statePtr
}

// inspect returns what an occupied slot holds, frozen or not.
func (w *worker) inspect(t *table, slot int) stored {
	handle := t.slots[slot].Load()
	record := stored{table: t, handle: handle, word: w.readWord(t, handle)}
	if record.word&wordOverflowed != 0 {
		record.ptr = w.readOverflow(t, slot)
	}
	return record
}

func (s *stored) parity() bool {
	if s.ptr.isNil() {
		return s.word.parity()
	}
	return s.ptr.parity()
}

func (s *stored) decode(h *limiter.Header, into *limiter.State) {
	s.table.describe(s.handle, h)
	*into = limiter.State{}
	switch {
	case !s.ptr.isNil():
		s.ptr.state().Expand(into)
	case s.isPackedID(h):
		into.ExpandReceipt(s.table.headerOf(s.handle)[h.Size+1:s.size(h)], limiter.Micros(s.word.payload()))
	default:
		into.Unpack(&h.Rule, s.word.payload(), s.table.base, 0)
	}
}

func (s *stored) isPackedID(h *limiter.Header) bool {
	return h.ID != nil && s.ptr.isNil() && s.word.payload() != 0
}

// size returns how many bytes of the arena follow the record's word and still matter.
func (s *stored) size(h *limiter.Header) int {
	if s.isPackedID(h) {
		return packedIDSize(s.table.headerOf(s.handle), h.Size)
	}
	return h.Size
}

func packedIDSize(contents []byte, headerSize int) int {
	return headerSize + 1 + int(contents[headerSize])
}

// toPtr returns what stands for a packed state in its overflow.
func (s *stored) toPtr() statePtr {
	if s.word.payload() == 0 {
		return absentPtr()
	}
	var h limiter.Header
	var unpacked limiter.State
	s.decode(&h, &unpacked)
	return newPtr(&unpacked, s.word.parity())
}

// readKey fills w.views with all of a key's limiters, advanced to the present.
func (w *worker) readKey(key []byte, hash uint64) {
	var h limiter.Header
	for shard := shardOf(hash); ; {
		t := w.current(shard)
		w.views = w.views[:0]
		for slot, handle := range t.limiters(hash, key, &h) {
			w.addView(t, slot, handle, hash, &h)
		}
		// A record is frozen only after its table is, so this covers them all.
		if !t.frozen.Load() {
			w.advanceViews()
			return
		}
		w.rebuild(shard, t, rebuildPlan{})
	}
}

// addView appends a view of the record with header h.
func (w *worker) addView(t *table, slot int, handle uint32, hash uint64, h *limiter.Header) {
	w.views = slices.Grow(w.views, 1)[:len(w.views)+1]
	v := &w.views[len(w.views)-1]
	v.name, v.hash, v.rule = append(v.name[:0], h.Name...), hash, h.Rule
	v.table, v.slot, v.handle, v.isID = t, slot, handle, false
	w.readRecord(v)
}

// advanceViews reads the time, which must come after reading the records, and brings them up to it.
func (w *worker) advanceViews() {
	w.env.Now, w.drafts = w.now(), w.drafts[:0]
	for i := range w.views {
		v := &w.views[i]
		v.Advance(&v.rule, w.env.Now)
		v.wasLive, w.drafts = v.Live(), append(w.drafts, &v.Draft)
	}
	w.pause()
}

// steady reports whether the views all still hold what was read. If so, they all held it at one
// instant, and an answer that changes nothing can stand on them. If they are a whole key, that
// must also have gained no limiter.
func (w *worker) steady(wholeKey bool) bool {
	if len(w.views) < 2 {
		return true
	}
	for i := range w.views {
		v := &w.views[i]
		w.pause()
		_, handle := v.table.findName(v.hash, v.name)
		switch {
		case handle != v.handle || v.table.frozen.Load() || v.table.flushParity != w.e.nextSequence().flushParity():
			return false
		case handle == 0:
		case v.ptr.isNil() && word(v.table.wordOf(handle).Load()) != v.word:
			return false
		case !v.ptr.isNil() && v.table.overflowOf(v.slot).load() != v.ptr:
			return false
		}
	}
	return !wholeKey || w.wholeKey().unchanged()
}
