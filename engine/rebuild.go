package engine

import "github.com/limitkv/limitkv/engine/limiter"

// grace is how long an expired record is kept. A key that comes back every few seconds then
// keeps its record, so it pays for no insert and Knows tells it from a new key. IDs get none.
const grace = 10 * limiter.Second

// rebuildPlan says why a table is rebuilt. The zero plan helps someone else's rebuild.
type rebuildPlan struct {
	// roomRecords and roomWords are what is about to be inserted.
	roomRecords, roomWords int
	// sweep also drops empty records, strays and forgotten IDs, and packs overflowed states that fit a word.
	// Growth does not, since that would undo what the op that needs the room has prepared.
	sweep bool
	// tight waives the grace period.
	tight bool
}

// horizon returns the time at which a rebuild judges records. It never passes a snapshot
// in progress, which needs every record that was live when it was cut.
func (e *Engine) horizon(now limiter.Micros, tight bool) limiter.Micros {
	if !tight {
		now -= grace
	}
	if cut := e.cut.Load(); cut != nil {
		return min(now, cut.At)
	}
	return now
}

// rebuild is growth, shrinking and expiry in one: freeze the old table's records, copy
// those worth keeping to a new one, and publish it. Any number of workers may do this
// at once. They copy the same frozen states, and the first to publish wins.
func (w *worker) rebuild(shard int, old *table, plan rebuildPlan) {
	e := w.e
	if e.shards[shard].Load() != old {
		return
	}
	// Helpers follow a sweep's plan. Otherwise they would have less to do, and always win.
	if plan.sweep {
		old.sweepingTight.Store(plan.tight)
		old.sweeping.Store(true)
	}
	now, sweep := e.Now(), old.sweeping.Load()
	base := max(old.base, e.horizon(now, old.sweepingTight.Load() || w.mode.Pressure == limiter.NoGrowth))
	idBase := max(base, e.horizon(now, true))
	w.pause()
	old.frozen.Store(true)
	old.touchRecords()

	var words, overflows int
	holdsIDs := shard >= shardCount
	w.survivors, w.packedIDs = w.survivors[:0], w.packedIDs[:0]
	for slot := range old.occupied() {
		record := w.freeze(old, slot)
		var s survivor
		var keep bool
		if holdsIDs {
			s, keep = w.survivingID(&record, idBase, sweep)
		} else {
			s, keep = w.survivor(&record, base, sweep)
		}
		if !keep {
			continue
		}
		s.slot = uint32(slot)
		w.survivors, words = append(w.survivors, s), words+wordsFor(int(s.size))
		if s.word&wordOverflowed != 0 {
			overflows++
		}
	}

	records := len(w.survivors)
	slack := slackFor(records, overflows, holdsIDs)
	next := newTable(withSlack(records, slack)+plan.roomRecords, withSlack(words, slack)+plan.roomWords, base, now, old.flushParity)
	packedIDs := w.packedIDs
	for i := range w.survivors {
		if s := &w.survivors[i]; s.way == packedID {
			next.add(s.hash, packedIDs[:s.size], s.word, statePtr{})
			packedIDs = packedIDs[s.size:]
		} else {
			w.carry(s, old, next)
		}
	}
	w.pause()
	e.shards[shard].CompareAndSwap(old, next)
}

// survivor is a record that a rebuild keeps.
type survivor struct {
	hash uint64
	// word is the new one, and size how many bytes follow it.
	word word
	slot uint32
	size uint16
	way  wayToCarry
}

type wayToCarry uint8

const (
	// copied takes the record's bytes from the old table.
	copied wayToCarry = iota
	// packedID takes them from the front of worker.packedIDs.
	packedID
	// storedAnew leaves the form, the word and the header's limits to place.
	storedAnew
)

// survivor says whether a frozen limiter is to be kept, and how.
func (w *worker) survivor(record *stored, base limiter.Micros, sweep bool) (kept survivor, keep bool) {
	var h limiter.Header
	var s limiter.State
	record.decode(&h, &s)
	wasEmpty := s.Idle()
	shrinks := s.AdvanceShrinks(&h.Rule, base)
	if s.Idle() && (sweep || !wasEmpty) || sweep && w.canDrop(&h, &s) {
		return survivor{}, false
	}
	hash := w.e.hash(h.Key)
	if record.ptr.isNil() {
		if payload, packs := s.Pack(&h.Rule, base); packs {
			return survivor{hash: hash, word: word(payload).withParity(record.parity()), size: uint16(h.Size)}, true
		}
	} else if tidy := sweep && (shrinks || s.Simple()); !tidy && s.TreeBytes() < largeBytes {
		// A large state is stored anew too, which tells the new table of its size.
		return survivor{hash: hash, word: wordOverflowed, size: uint16(h.Size)}, true
	}
	return survivor{hash: hash, way: storedAnew, size: uint16(len(w.headerFor(h.Name, &s)))}, true
}

// survivingID is survivor for an ID. Nearly all are packed, and need not be decoded.
func (w *worker) survivingID(record *stored, base limiter.Micros, sweep bool) (kept survivor, keep bool) {
	expires := limiter.Micros(record.word.payload())
	switch {
	case !record.ptr.isNil() || expires == 0 || sweep && w.mayDrop(base):
		return w.repackID(record, base, sweep)
	case expires <= base:
		return survivor{}, false
	}
	contents := record.table.headerOf(record.handle)
	key, id, size := limiter.SplitID(contents)
	hash := w.e.receiptHash(w.e.hash(key), id)
	return survivor{hash: hash, word: record.word &^ wordFrozen, size: uint16(packedIDSize(contents, size))}, true
}

// repackID is survivingID for an ID in any form.
func (w *worker) repackID(record *stored, base limiter.Micros, sweep bool) (kept survivor, keep bool) {
	var h limiter.Header
	var s limiter.State
	record.decode(&h, &s)
	hash := w.e.recordHash(&h)
	if s.Idle() {
		return survivor{hash: hash, word: record.word &^ wordFrozen, size: uint16(h.Size)}, !sweep
	}
	s.Advance(&h.Rule, base)
	if s.Idle() || sweep && w.canDrop(&h, &s) {
		return survivor{}, false
	}
	contents, payload := w.packID(h.Name, &s)
	w.packedIDs = append(w.packedIDs, contents...)
	return survivor{hash: hash, way: packedID, word: word(payload).withParity(record.parity()), size: uint16(len(contents))}, true
}

// carry copies a survivor to a table that has room for it.
func (w *worker) carry(kept *survivor, from, to *table) {
	if kept.way == copied && kept.word&wordOverflowed == 0 {
		to.add(kept.hash, from.headerOf(from.slots[kept.slot].Load())[:kept.size], kept.word, statePtr{})
		return
	}
	record := w.inspect(from, int(kept.slot))
	if kept.way == copied {
		to.add(kept.hash, from.headerOf(record.handle)[:kept.size], kept.word, record.ptr)
		return
	}
	var h limiter.Header
	var s limiter.State
	record.decode(&h, &s)
	s.Advance(&h.Rule, to.base)
	if from.sweeping.Load() {
		s.Prune(to.base)
	}
	w.place(to, kept.hash, &h, &s, record.parity())
}

// slackFor returns by how many quarters a table may grow before its next rebuild. A quarter trades
// more copying for memory per key. IDs arrive with every call, so copying them costs more; and a
// table that is small beside its overflowed states may as well double.
func slackFor(records, overflows int, holdsIDs bool) (quarters int) {
	switch {
	case 2*overflows > records:
		return 4
	case holdsIDs:
		return 2
	default:
		return 1
	}
}

// withSlack lets any small table double.
func withSlack(n, quarters int) int { return n + max(n*quarters/4, min(n, 64)) + 2 }

// headerFor returns a header that is valid until the next call.
func (w *worker) headerFor(name []byte, s *limiter.State) []byte {
	limit, capacity := s.Limits()
	w.header = limiter.AppendLimits(append(w.header[:0], name...), limit, capacity)
	return w.header
}

// freeze stops a record from ever changing again.
func (w *worker) freeze(t *table, slot int) stored {
	for {
		w.pause()
		record := w.inspect(t, slot)
		var frozen bool
		if record.ptr.isNil() {
			frozen = t.wordOf(record.handle).CompareAndSwap(uint64(record.word), uint64(record.word|wordFrozen))
		} else {
			frozen = record.ptr.frozen() || t.overflowOf(slot).swap(record.ptr, record.ptr.freeze())
		}
		if frozen {
			return record
		}
	}
}

// packID returns what follows the word of a packed ID, valid until the next header is made, and its payload.
func (w *worker) packID(name []byte, s *limiter.State) (contents []byte, payload uint64) {
	length := len(w.headerFor(name, s))
	var expires limiter.Micros
	w.header, expires = s.AppendReceipt(append(w.header, 0))
	w.header[length] = byte(len(w.header) - length - 1)
	return w.header, uint64(expires)
}

// place adds a state to a table that nobody else uses, and reports whether there was room.
func (w *worker) place(t *table, hash uint64, h *limiter.Header, s *limiter.State, parity bool) bool {
	if h.ID != nil && !s.Idle() {
		contents, payload := w.packID(h.Name, s)
		_, placed := t.add(hash, contents, word(payload).withParity(parity), statePtr{})
		return placed
	}
	if payload, ok := s.Pack(&h.Rule, t.base); ok {
		_, placed := t.add(hash, w.headerFor(h.Name, s), word(payload).withParity(parity), statePtr{})
		return placed
	}
	slot, placed := t.add(hash, w.headerFor(h.Name, s), wordOverflowed, newPtr(s, parity))
	if placed {
		t.noteSize(slot, s.TreeBytes())
	}
	return placed
}
