package engine

import (
	"iter"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/fault"
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/slots"
	"github.com/limitkv/limitkv/internal/wire"
)

// MoveDropsLateKeys is an injected bug for the checkers to detect: a migration omits the records
// that were inserted after PlanMove, and the writes that followed the scan.
const MoveDropsLateKeys fault.Bug = "move-drops-late-keys"

// pieceBytes keeps an Import from delaying the log entries behind it.
const pieceBytes = 256 << 10

// Export returns the live records of the slots of r that are owned or frozen, as they stand at the
// time at, in pieces for Import. Nothing may write to those slots, so in a cluster they are frozen.
// It serves Merge and the format 2 protocol; format 3 shards use an Exporter.
func (e *Engine) Export(r slots.Range, at limiter.Micros) (pieces [][]byte) {
	var w worker
	w.begin(e, Mode{At: at})
	defer w.end()
	now, own := w.now(), e.Ownership()
	var h limiter.Header
	var s limiter.State
	for t, slot := range w.recordsOf(r) {
		record := w.inspect(t, slot)
		record.decode(&h, &s)
		s.Advance(&h.Rule, now)
		if s.Idle() || own.phaseOf(h.Key) < owned || w.forgotten(&h, &s, now) {
			continue
		}
		if len(pieces) == 0 || len(pieces[len(pieces)-1]) >= pieceBytes {
			pieces = append(pieces, appendSigned(wire.AppendUint(nil, now), w.env.WallOffset))
		}
		pieces[len(pieces)-1] = s.AppendRecord(pieces[len(pieces)-1], h.Name, now)
	}
	return pieces
}

// recordsOf yields the table and the position of each record whose key is in r.
func (w *worker) recordsOf(r slots.Range) iter.Seq2[*table, int] {
	return func(yield func(*table, int) bool) {
		var h limiter.Header
		yieldMatches := func(records iter.Seq2[*table, int]) bool {
			for t, slot := range records {
				if r.Has(slots.Of(h.Key)) && !yield(t, slot) {
					return false
				}
			}
			return true
		}
		hashes, indexed := w.e.slotIndex.Load().listHashes(r)
		if !indexed {
			yieldMatches(w.everyRecord(&h))
		}
		for _, hash := range hashes {
			if !yieldMatches(w.findByHash(hash, &h)) {
				return
			}
		}
	}
}

// piece is part of an export: the source's time and wall offset, and then records as in a snapshot.
type piece struct {
	source limiter.Env
	data   []byte
	// reader stands at the first record.
	reader wire.Reader
}

type record struct {
	header limiter.Header
	state  limiter.State
}

func readPiece(data []byte) *piece {
	p := &piece{data: data, reader: wire.NewReader(data)}
	p.source = limiter.Env{Now: limiter.ReadTime(&p.reader), WallOffset: readSigned(&p.reader)}
	if max(p.source.WallOffset, -p.source.WallOffset) > limiter.MaxWallOffset {
		p.reader.Fail()
	}
	return p
}

// decode returns all records, or fails if any is malformed or outside the slots.
func (p *piece) decode(shift limiter.Shift, within slots.Range) (records []record, err error) {
	for r := &p.reader; r.Len() > 0; {
		records = append(records, record{})
		h, s := &records[len(records)-1].header, &records[len(records)-1].state
		h.Read(r, p.data)
		s.ReadRecord(r, h, p.source.Now, format.Latest)
		if r.Err() != nil || len(h.Key) == 0 || !within.Has(slots.Of(h.Key)) {
			return nil, wire.ErrMalformed
		}
		s.Shift(&h.Rule, shift)
	}
	return records, p.reader.Err()
}
