package engine

import "github.com/limitkv/limitkv/engine/limiter"

// maxSiblings is how many records of one key, expired ones included, make an insert sweep its
// shard, unless the table is new. A caller whose short window varies per call leaves a trail of them.
const maxSiblings = 3 * limiter.MaxLimitersPerKey

// commit publishes the views' states, and reports whether it did. It does not if a record has
// changed since it was read.
func (w *worker) commit(ops []limiter.Op) (done bool) {
	ready := w.insertMissing()
	for i := 0; ready && i < min(len(ops), len(w.views)); i++ {
		if w.views[i].crowded {
			ready = w.includeSiblings(i, ops[i].Key)
		}
	}
	for i := range w.views {
		w.e.forgottenUntil.raise(w.views[i].ForgottenUntil())
	}
	// Only a check is sure to give a word a value that it has never had.
	mayPack, isReset := ops[0].Kind == limiter.Check, ops[0].Kind == limiter.Reset
	switch {
	case !ready:
		return false
	case len(w.views) > 1 || isReset:
		return w.transact(ops, mayPack, isReset)
	default:
		return w.swapOne(&w.views[0], ops, mayPack)
	}
}

// swapOne stores a single view: in its word if it may and fits, and otherwise in its overflow.
func (w *worker) swapOne(v *view, ops []limiter.Op, mayPack bool) (done bool) {
	var seq sequence
	if payload, ok := v.packed(); ok && mayPack {
		seq, done = w.swapWord(&v.stored, payload)
	} else {
		moved := w.moveToOverflow(v)
		if !moved {
			return false
		}
		seq = w.draw()
		w.pause()
		if seq.flushParity() == v.table.flushParity {
			done = v.table.overflowOf(v.slot).swap(v.ptr, newPtr(&v.State, seq.cutParity()))
		}
	}
	w.conclude(seq, ops, done)
	return done
}

// packed returns the view's state as a payload, if the record's word can take it.
func (v *view) packed() (payload uint64, ok bool) {
	if limit, capacity := v.Limits(); !v.ptr.isNil() || v.isID || limit != v.rule.Limit || capacity != v.rule.Capacity {
		return 0, false
	}
	return v.Pack(&v.rule, v.table.base)
}

// swapWord draws a sequence number, and stores a payload under it unless the record has changed.
func (w *worker) swapWord(old *stored, payload uint64) (seq sequence, done bool) {
	seq = w.draw()
	w.pause()
	if seq.flushParity() == old.table.flushParity {
		done = old.table.wordOf(old.handle).CompareAndSwap(uint64(old.word), uint64(word(payload).withParity(seq.cutParity())))
	}
	w.pause()
	return seq, done
}

// conclude tells the journal, and any snapshot in progress, how a write of the views went.
func (w *worker) conclude(seq sequence, ops []limiter.Op, done bool) {
	w.pause()
	w.journal(seq, ops, done)
	for i := 0; done && i < len(w.views); i++ {
		v := &w.views[i]
		w.preserve(&v.stored, seq)
		if v.HasTrees() {
			v.table.noteSize(v.slot, v.TreeBytes())
		}
	}
}

// preserve reports a published write to the snapshot and the export in progress, if any.
func (w *worker) preserve(old *stored, seq sequence) {
	if exporter := w.e.exporter.Load(); exporter != nil {
		exporter.trackWrite(old)
	}
	if cut := w.e.cut.Load(); cut != nil {
		cut.preserve(old, seq)
	}
}

// insertMissing gives every view a record, and reports whether the views still hold.
func (w *worker) insertMissing() (ok bool) {
	ok = true
	for i := 0; ok && i < len(w.views); i++ {
		if w.views[i].handle == 0 {
			ok = w.insert(&w.views[i])
		}
	}
	return ok
}

// insert adds an empty record for a view that has none, and reports whether the view still holds.
// An empty record equals an absent one, so the charge that follows is a swap like any other.
func (w *worker) insert(v *view) bool {
	t := v.table
	v.rule.Limit, v.rule.Capacity = v.Limits()
	var header []byte
	if v.isID && !v.Idle() {
		header, v.idPayload = w.packID(v.name, &v.State)
	} else {
		header = w.headerFor(v.name, &v.State)
	}
	w.pause()
	handle := t.allocate(v.hash, header)
	if handle == 0 {
		w.rebuild(shardOf(v.hash), t, rebuildPlan{roomRecords: len(w.views), roomWords: len(w.views) * wordsFor(len(header))})
		return false
	}
	for {
		w.pause()
		claimed := t.slots[v.slot].CompareAndSwap(0, handle)
		if claimed {
			break
		}
		v.slot, v.handle = t.findName(v.hash, v.name)
		if v.handle != 0 {
			return false
		}
	}
	v.handle = handle
	w.e.indexInsert(v.name, v.hash)
	w.pause()
	if v.isID {
		return !t.frozen.Load()
	}
	siblings := t.countCandidates(v.hash)
	if siblings > maxSiblings && !w.swept && w.e.Now()-t.born >= 10*limiter.Millisecond {
		w.swept = true
		w.rebuild(shardOf(v.hash), t, rebuildPlan{sweep: true, tight: true})
	}
	v.crowded = siblings > limiter.MaxLimitersPerKey && !w.mode.Replay && v.opensLimiter()
	return !t.frozen.Load()
}

// moveToOverflow moves a view's record to its overflow, where it stays until the table is swept.
// It reports whether the overflow holds what the view read.
func (w *worker) moveToOverflow(v *view) bool {
	if !v.ptr.isNil() {
		return true
	}
	v.ptr = v.toPtr()
	w.pause()
	flagged := v.table.wordOf(v.handle).CompareAndSwap(uint64(v.word), uint64(v.word|wordOverflowed))
	if !flagged {
		return false
	}
	w.pause()
	return v.table.overflowOf(v.slot).swap(statePtr{}, v.ptr)
}
