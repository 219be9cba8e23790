package engine

import (
	"slices"
	"sync/atomic"

	"github.com/limitkv/limitkv/engine/limiter"
)

// txn changes several records at once, by multi-word compare-and-swap. It claims each record in
// turn, by putting its own mark in the word or the overflow. If all still hold what was read it
// commits, and otherwise it aborts. Then it replaces its marks by the new states or the old ones.
// Anyone who meets a mark can do all of that, since only the status changes meanwhile.
//
// The engine reuses its txns, so that a group allocates nothing, and numbers them, so that a
// word can name one.
type txn struct {
	// users counts the owner and the helpers. Each removes all marks before it leaves, so a txn
	// without users has none and can be reused.
	users  atomic.Int32
	status atomic.Uint32
	number int
	parts  []part
	// key is set for a Reset, which also needs its key to have gained no limiter.
	key wholeKey
	_   cacheLine
}

const (
	undecided = iota
	committed
	aborted
)

// part is one record's share of a txn. It has a word, an overflow, or both if the state moves from
// the one to the other. The mark goes where the old state is.
type part struct {
	word              *atomic.Uint64
	oldWord, nextWord word
	overflow          *overflow
	old, next         statePtr
}

// claim reports whether the record now has the mark of tx.
func (p *part) claim(tx *txn) bool {
	if p.word != nil {
		mark := uint64(pendingWord(tx.number))
		return p.word.CompareAndSwap(uint64(p.oldWord), mark) || p.word.Load() == mark
	}
	return p.overflow.swap(p.old, pendingPtr(tx)) || p.overflow.load() == pendingPtr(tx)
}

// release replaces the mark of tx, if the record still has it.
func (p *part) release(tx *txn, commit bool) {
	mark := uint64(pendingWord(tx.number))
	switch {
	case p.word == nil && commit:
		p.overflow.swap(pendingPtr(tx), p.next)
	case p.word == nil:
		p.overflow.swap(pendingPtr(tx), p.old)
	case commit:
		if p.overflow != nil {
			// Nobody reads the overflow until the word says so, and it is never empty again.
			p.overflow.swap(statePtr{}, p.next)
		}
		p.word.CompareAndSwap(mark, uint64(p.nextWord))
	default:
		p.word.CompareAndSwap(mark, uint64(p.oldWord))
	}
}

// takeTxn returns an empty txn with the worker as its owner. It adds one to the engine's if all
// are in use, so there are as many as have ever run at one moment.
func (w *worker) takeTxn() *txn {
	for {
		list := w.e.txns.Load()
		all := *list
		for range all {
			if w.lastTxn >= len(all) {
				w.lastTxn = 0
			}
			tx := all[w.lastTxn]
			taken := tx.users.CompareAndSwap(0, 1)
			if taken {
				return tx
			}
			w.lastTxn++
		}
		w.e.txns.CompareAndSwap(list, new(append(slices.Clip(all), &txn{number: len(all)})))
	}
}

// leave ends a use of tx. The last user empties it, so that it keeps no old table in memory.
func (tx *txn) leave() {
	for left := false; !left; {
		users := tx.users.Load()
		if users == 1 {
			clear(tx.parts)
			tx.parts, tx.key = tx.parts[:0], wholeKey{}
		}
		left = tx.users.CompareAndSwap(users, users-1)
	}
}

// help finishes a txn whose mark was seen in a record. The txn may have ended and been reused
// since, so the helper first becomes a user and then asks whether the mark is still there.
func (w *worker) help(tx *txn, stillMarked func() bool) {
	w.pause()
	tx.users.Add(1)
	w.pause()
	if stillMarked() {
		w.finish(tx)
	}
	tx.leave()
}

// wholeKey remembers how many limiters' records a key had.
type wholeKey struct {
	table *table
	hash  uint64
	key   []byte
	count int
}

func (w *worker) wholeKey() wholeKey {
	v := &w.views[0]
	var h limiter.Header
	v.table.describe(v.handle, &h)
	return wholeKey{v.table, v.hash, h.Key, len(w.views)}
}

func (k wholeKey) unchanged() bool {
	var h limiter.Header
	for range k.table.limiters(k.hash, k.key, &h) {
		k.count--
	}
	return k.count == 0
}

// transact stores all of the views or none, and reports which. If mayPack is set, the limiters
// that were charged stay in their words where they fit.
func (w *worker) transact(ops []limiter.Op, mayPack, wholeKey bool) (done bool) {
	seq := w.draw()
	for i := range w.views {
		if w.views[i].table.flushParity != seq.flushParity() {
			w.conclude(seq, ops, false)
			return false
		}
	}

	tx := w.takeTxn()
	tx.status.Store(undecided)
	w.pause()
	if wholeKey {
		tx.key = w.wholeKey()
	}
	tx.parts = slices.Grow(tx.parts, len(w.views))[:len(w.views)]
	for i, order := range w.claimOrder() {
		tx.parts[i].plan(&w.views[order%(1<<24)], mayPack, seq.cutParity())
	}
	done = w.finish(tx)
	tx.leave()
	w.conclude(seq, ops, done)
	return done
}

// claimOrder returns the views' indexes, each in the low 24 bits of a number, in order of shard and
// slot. That order is the same in every txn, so of two which overlap, one gets all its records.
func (w *worker) claimOrder() []uint64 {
	w.order = w.order[:0]
	for i := range w.views {
		v := &w.views[i]
		w.order = append(w.order, uint64(shardOf(v.hash))<<52|uint64(v.slot)<<24|uint64(i))
	}
	slices.Sort(w.order)
	return w.order
}

// plan makes an empty part store a view.
func (p *part) plan(v *view, mayPack, parity bool) {
	if v.ptr.isNil() {
		p.word, p.oldWord = v.table.wordOf(v.handle), v.word
	}
	payload, packs := v.idPayload, v.idPayload != 0
	if mayPack && v.Charged {
		payload, packs = v.packed()
	}
	if packs {
		p.nextWord = word(payload).withParity(parity)
		return
	}
	p.nextWord = v.word | wordOverflowed
	p.overflow, p.old, p.next = v.table.overflowOf(v.slot), v.ptr, newPtr(&v.State, parity)
}

// finish takes tx to its end, from wherever it stands, and reports whether it committed.
func (w *worker) finish(tx *txn) bool {
	outcome := uint32(committed)
	for i := 0; i < len(tx.parts) && outcome == committed && tx.status.Load() == undecided; i++ {
		w.pause()
		claimed := tx.parts[i].claim(tx)
		if !claimed {
			outcome = aborted
		}
	}
	w.pause()
	if outcome == committed && tx.key.table != nil && !tx.key.unchanged() {
		outcome = aborted
	}
	w.pause()
	tx.status.CompareAndSwap(undecided, outcome)

	done := tx.status.Load() == committed
	for i := range tx.parts {
		w.pause()
		tx.parts[i].release(tx, done)
	}
	return done
}
