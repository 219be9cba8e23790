package cluster

import (
	"maps"
	"math"
	"slices"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/wire"
)

// forgetProposerAfter is far longer than any batch is resent for. A process draws a new proposer
// ID when it starts, so the IDs of earlier processes have to go.
const forgetProposerAfter = limiter.Hour

// MaxRequestTimeout is the longest that a batch may be resent for.
const MaxRequestTimeout = forgetProposerAfter / 12

// dedupTable is the deduplication table. It has the results of each proposer's latest batch, by
// the proposer's ID, so that a batch which is sent again is answered and not run again.
type dedupTable map[uint64]*lastBatch

type lastBatch struct {
	number uint64
	at     limiter.Micros
	// results has each call's encoded results, or nothing for a call that has not been run. Each
	// entry makes a new slice, because answers on their way out share the old one.
	results [][]byte
}

// open returns the record for an entry's batch, or nil if its proposer has sent a later one.
func (t dedupTable) open(e *entry) *lastBatch {
	last := t[e.Lane]
	switch {
	case last == nil:
		maps.DeleteFunc(t, func(_ uint64, b *lastBatch) bool { return e.at-b.at > forgetProposerAfter })
	case e.Number < last.number:
		return nil
	}
	next := &lastBatch{e.Number, e.at, make([][]byte, len(e.Calls))}
	if last != nil && last.number == e.Number {
		copy(next.results, last.results)
	}
	t[e.Lane] = next
	return next
}

// snapshotHeader is the replicated state that a snapshot holds beside the engine's.
type snapshotHeader struct {
	// cluster is the founder's incarnation.
	cluster string
	// applied is the index of the last entry applied.
	applied uint64
	dedup   dedupTable
}

func (h snapshotHeader) encode() []byte {
	dst := wire.AppendUint(wire.AppendBytes(nil, h.cluster), h.applied)
	for _, proposer := range slices.Sorted(maps.Keys(h.dedup)) {
		last := h.dedup[proposer]
		dst = appendList(wire.AppendUint(wire.AppendUint(wire.AppendUint(dst, proposer), last.number), last.at), last.results)
	}
	return dst
}

func decodeSnapshotHeader(data []byte) (snapshotHeader, error) {
	r := wire.NewReader(data)
	h := snapshotHeader{cluster: string(r.Bytes(len(data))), applied: r.Uint(math.MaxUint64), dedup: dedupTable{}}
	for r.Len() > 0 {
		proposer := r.Uint(math.MaxUint64)
		h.dedup[proposer] = &lastBatch{r.Uint(math.MaxUint64), limiter.ReadTime(&r), readList(&r)}
	}
	return h, r.Err()
}
