package engine

import "github.com/limitkv/limitkv/engine/limiter"

// word is the one mutable part of a record, changed only by compare-and-swap.
//
//	bit 63  frozen: the table is being rebuilt, and the word never changes again
//	bit 62  overflowed: the state has moved to the slot's overflow, and the payload is stale
//	bit 61  the parity of the last cut that the state was captured for
//	rest    the payload, which is what limiter.State.Pack returned
//
// A word that has overflowed is not frozen; its overflow is. Both bits together are instead the mark
// of a pending transaction, whose number is then the payload.
//
// An ID's payload is its expiry, and its header is followed by a byte with a length and by what
// limiter.State.AppendReceipt wrote. Those bytes are written with the header and count only once the
// payload is set. An ID that changes later goes to its overflow, until the next rebuild packs it again.
type word uint64

const (
	wordFrozen     word = 1 << 63
	wordOverflowed word = 1 << 62
	wordParity     word = 1 << 61
	wordPending         = wordFrozen | wordOverflowed
	wordPayload    word = 1<<limiter.PackedBits - 1
)

func pendingWord(txnNumber int) word { return wordPending | word(txnNumber) }

func (w word) pending() bool { return w&wordPending == wordPending }

func (w word) payload() uint64 { return uint64(w & wordPayload) }

func (w word) parity() bool { return w&wordParity != 0 }

func (w word) withParity(parity bool) word {
	if parity {
		return w | wordParity
	}
	return w &^ wordParity
}
