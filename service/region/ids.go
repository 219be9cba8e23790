package region

import (
	"container/heap"
	"encoding/binary"

	"github.com/limitkv/limitkv/engine/limiter"
)

const (
	// overflowSlots keeps the few IDs with a long KEEP from sending all others home for as long.
	overflowSlots = 4096
	// forgetAtOnce keeps the lock for well under a millisecond.
	forgetAtOnce = 1024
)

// idTable knows which IDs may have been charged through this node, and where. The repeat of a call
// that a block has paid for gets the first reply. That of a call that went home goes home again,
// and is neither paid from a block nor given another call's denial.
type idTable struct {
	max      int
	receipts map[digest]receipt
	expiries expiries
	// overflow has, for IDs that went home when the table was full, the time until which any ID
	// in their slot has to be taken for one of them.
	overflow [overflowSlots]limiter.Micros
}

// receipt is a remembered ID. One that went home has only its expiry.
type receipt struct {
	expires  limiter.Micros
	local    bool
	charging limiter.Charging
	cost     uint64
	reply    limiter.Result
}

func (t *idTable) slot(id digest) *limiter.Micros {
	return &t.overflow[binary.LittleEndian.Uint32(id[:])%overflowSlots]
}

func (t *idTable) hasRoom(ids int) bool { return len(t.expiries)+ids <= t.max }

func (t *idTable) find(id digest, now limiter.Micros) (_ receipt, known bool) {
	if r := t.receipts[id]; now < r.expires {
		return r, true
	}
	return receipt{}, now < *t.slot(id)
}

// remember needs room for a local receipt.
func (t *idTable) remember(id digest, r receipt) {
	old, queued := t.receipts[id]
	if !r.local {
		r.expires = max(r.expires, old.expires)
	}
	switch {
	case queued:
		t.receipts[id] = r
	case t.hasRoom(1):
		t.receipts[id] = r
		heap.Push(&t.expiries, expiry{r.expires, id})
	default:
		*t.slot(id) = max(*t.slot(id), r.expires)
	}
}

// forgetSome drops expired IDs, and reports whether there may be more.
func (t *idTable) forgetSome(now limiter.Micros) (more bool) {
	for range forgetAtOnce {
		if len(t.expiries) == 0 || now < t.expiries[0].at {
			return false
		}
		first := &t.expiries[0]
		first.at = t.receipts[first.id].expires
		if now < first.at {
			heap.Fix(&t.expiries, 0)
			continue
		}
		delete(t.receipts, first.id)
		heap.Pop(&t.expiries)
	}
	return true
}

// expiries is a heap with one element for each receipt, at the expiry that the receipt first had.
type expiries []expiry

type expiry struct {
	at limiter.Micros
	id digest
}

func (e expiries) Len() int           { return len(e) }
func (e expiries) Less(i, j int) bool { return e[i].at < e[j].at }
func (e expiries) Swap(i, j int)      { e[i], e[j] = e[j], e[i] }
func (e *expiries) Push(x any)        { *e = append(*e, x.(expiry)) }
func (e *expiries) Pop() any          { *e = (*e)[:len(*e)-1]; return nil }
