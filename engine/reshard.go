package engine

import (
	"cmp"
	"math"
	"slices"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/slots"
	"github.com/limitkv/limitkv/internal/wire"
)

// SlotVerb is what a SlotChange does. The values are part of the stored formats.
type SlotVerb uint8

// The verbs. A move of slots takes those from Freeze to ReleaseSlots in order, and has no way back. Anyone
// may repeat them: an engine remembers the furthest Move and verb that it has applied, and answers an
// earlier one, or the same one unless it is Import, with OK but not Allowed.
const (
	// SetNote stores Note, if the stored version is Move and NoteVersion is higher.
	SetNote SlotVerb = iota
	// Adopt makes the engine own exactly Slots, forget all moves, and store Note. It is rejected
	// if the engine has a note already, or live keys outside Slots.
	Adopt
	// Freeze stops the source from serving Slots, which are going to the group To.
	Freeze
	// Import stores a piece from Export at the destination, in place of any records of the same names.
	Import
	// Activate makes the destination serve Slots.
	Activate
	// ReleaseSlots makes the source forget Slots.
	ReleaseSlots
	// realign is made by Realigning.
	realign

	// The following verbs make up a streamed migration, and need format 3. Their results are
	// decoded by DecodeStreamResult. The source ends a streamed migration with ReleaseSlots.

	// ResetImport discards the destination's staged records, and starts an attempt whose number is
	// above both Attempt and every earlier one.
	ResetImport
	// BeginExport records Attempt at the source, which serves Slots again if an earlier attempt froze them.
	BeginExport
	// ImportChunk applies the chunk ChunkIndex of Attempt, from an Exporter, to the staged records.
	ImportChunk
	// FreezeExport is Freeze, unless the source has recorded another attempt.
	FreezeExport
	// ImportLastChunk is ImportChunk followed atomically by Activate.
	ImportLastChunk
	// CancelMove permanently ends the migration Move, with Slots at the source.
	CancelMove
)

func (v SlotVerb) isStreamed() bool { return ResetImport <= v && v <= CancelMove }

// SlotChange is the Change of a Reshard op. It is for replicas, which apply one write at a time;
// it is rejected in a batch that is journalled.
type SlotChange struct {
	Verb SlotVerb
	// Move numbers the moves of a whole cluster in order.
	Move        uint64
	Slots       slots.Range
	To          uint32
	Records     []byte
	Note        []byte
	NoteVersion uint64
	// Attempt and ChunkIndex are encoded only for the verbs of a streamed migration.
	Attempt, ChunkIndex uint64
}

// Append encodes the change.
func (c *SlotChange) Append(dst []byte) []byte {
	dst = wire.AppendUint(appendRange(wire.AppendUint(append(dst, byte(c.Verb)), c.Move), c.Slots), c.To)
	dst = wire.AppendUint(wire.AppendBytes(dst, c.Note), c.NoteVersion)
	if c.Verb.isStreamed() {
		dst = wire.AppendUint(wire.AppendUint(dst, c.Attempt), c.ChunkIndex)
	}
	return append(dst, c.Records...)
}

// Realigning returns the change that makes an engine which may have missed moves own exactly the
// slots that it has after a given one. Those that it gains are empty. An engine that has taken part
// in a later move has missed none, and stays as it is.
func Realigning(afterMove uint64, owned []slots.Range) SlotChange {
	c := SlotChange{Verb: realign, Move: afterMove}
	for _, r := range owned {
		c.Records = appendRange(c.Records, r)
	}
	return c
}

func readSlotChange(r *wire.Reader) SlotChange {
	c := SlotChange{
		Verb: SlotVerb(r.Uint(uint64(CancelMove))), Move: r.Uint(math.MaxUint64), Slots: readRange(r),
		To: uint32(r.Uint(math.MaxUint32)), Note: r.Bytes(MaxNoteBytes), NoteVersion: r.Uint(math.MaxUint64),
	}
	if c.Verb.isStreamed() {
		c.Attempt = r.Uint(maxAttempt)
		c.ChunkIndex = r.Uint(math.MaxUint64)
	}
	c.Records = r.Rest()
	return c
}

var rejected = limiter.Result{Status: limiter.Rejected}

func (w *worker) reshard(op *limiter.Op) limiter.Result {
	r := wire.NewReader(op.Change)
	c := readSlotChange(&r)
	if r.Err() != nil || w.mode.Journal {
		return rejected
	}
	w.env.Now = w.now()
	next := w.e.Ownership().clone()
	switch c.Verb {
	case SetNote:
		if c.Move != next.NoteVersion || c.NoteVersion <= next.NoteVersion {
			return rejected
		}
	case Adopt:
		if len(next.Note) > 0 || w.hasLiveKeysOutside(c.Slots) {
			return rejected
		}
		next = owningOnly(c.Slots)
	case realign:
		return w.realign(&c, next)
	case ResetImport, BeginExport, ImportChunk, FreezeExport, ImportLastChunk, CancelMove:
		return w.applyStreamChange(&c, next)
	default:
		return w.moveSlots(&c, next)
	}
	next.Note, next.NoteVersion = slices.Clone(c.Note), c.NoteVersion
	w.setOwnership(next)
	return limiter.Result{Allowed: true}
}

func (w *worker) realign(c *SlotChange, old *Ownership) limiter.Result {
	if old.move > c.Move {
		return limiter.Result{}
	}
	next := &Ownership{Note: old.Note, NoteVersion: old.NoteVersion, move: c.Move, verb: ReleaseSlots}
	r := wire.NewReader(c.Records)
	for r.Len() > 0 {
		next.set(readRange(&r), owned)
	}
	if r.Err() != nil {
		return rejected
	}
	w.setOwnership(next)
	return limiter.Result{Allowed: true}
}

func (w *worker) moveSlots(c *SlotChange, next *Ownership) limiter.Result {
	// A request of the format 2 protocol must not activate a streamed migration's records, or take a
	// cancelled migration for a completed one.
	isStreaming := next.stream.attempt > 0 && next.verb < Activate
	switch {
	case c.Move != next.move:
	case next.stream.cancelled && c.Verb == Freeze:
		return limiter.Result{}
	case next.stream.cancelled, isStreaming && (c.Verb == Import || c.Verb == Activate):
		return rejected
	}
	progress := cmp.Or(cmp.Compare(c.Move, next.move), cmp.Compare(c.Verb, next.verb))
	if progress < 0 || progress == 0 && c.Verb != Import {
		return limiter.Result{}
	}
	if c.Move > next.move {
		next.beginMove(c.Move)
	}
	next.verb = c.Verb
	var records []record
	switch {
	case c.Verb == Freeze && next.all(c.Slots, owned, frozen):
		next.freezeSlots(c)
	case c.Verb == Import && next.all(c.Slots, foreign, incoming):
		next.set(c.Slots, incoming)
		p := readPiece(c.Records)
		if progress > 0 {
			next.shift = limiter.ShiftBetween(&p.source, &w.env)
		}
		var err error
		records, err = p.decode(next.shift, c.Slots)
		if err != nil {
			return rejected
		}
	case c.Verb == Activate && next.all(c.Slots, foreign, incoming):
		next.set(c.Slots, owned)
	case c.Verb == ReleaseSlots && next.all(c.Slots, frozen):
		next.set(c.Slots, foreign)
	default:
		return rejected
	}
	w.setOwnership(next)
	for i := range records {
		w.put(&records[i].header, &records[i].state)
	}
	return limiter.Result{Allowed: true}
}

// setOwnership first removes the strays of slots that come back, unless the sweep has done so.
func (w *worker) setOwnership(next *Ownership) {
	e, old := w.e, w.e.Ownership()
	var gains, loses bool
	for slot := range slots.Slot(slots.Count) {
		gains = gains || old.phase(slot) == foreign && next.phase(slot) != foreign
		loses = loses || old.phase(slot) != foreign && next.phase(slot) == foreign
	}
	if gains && e.mayHaveStrays() {
		w.removeKeys(func(key []byte) bool { return old.phaseOf(key) == foreign && next.phaseOf(key) != foreign })
	}
	e.configuring.Lock()
	defer e.configuring.Unlock()
	e.ownership.Store(next)
	if loses {
		e.releases.Add(1)
	}
}

func (e *Engine) mayHaveStrays() bool { return e.releases.Load() != e.releasesSwept.Load() }

func (w *worker) hasLiveKeysOutside(r slots.Range) bool {
	var h limiter.Header
	own := w.e.Ownership()
	for t, slot := range w.everyRecord(&h) {
		if !r.Has(slots.Of(h.Key)) && own.phaseOf(h.Key) != foreign && w.liveAt(t, slot, w.env.Now) {
			return true
		}
	}
	return false
}

// removeKeys empties all records of the keys that match.
func (w *worker) removeKeys(matches func(key []byte) bool) {
	var h limiter.Header
	for range w.everyRecord(&h) {
		if matches(h.Key) {
			w.put(&h, &limiter.State{})
		}
	}
}

// put stores a state in a record that no op can name at present. It is a write like any other, so
// sweeps and a snapshot may go on.
func (w *worker) put(h *limiter.Header, s *limiter.State) {
	w.e.forgottenUntil.raise(s.ForgottenUntil())
	w.views = slices.Grow(w.views[:0], 1)[:1]
	v := &w.views[0]
	v.name, v.hash, v.rule = append(v.name[:0], h.Name...), w.e.recordHash(h), h.Rule
	v.isID = h.ID != nil
	for done := false; !done; {
		w.look(v)
		wasIdle := v.Idle()
		v.State = *s
		v.Advance(&h.Rule, w.now())
		if wasIdle && v.Idle() {
			return
		}
		inserted := w.insertMissing()
		switch {
		case !inserted:
		case v.idPayload != 0:
			// Only a transaction stores a new ID in its packed form.
			done = w.transact(nil, false, false)
		default:
			done = w.swapOne(v, nil, true)
		}
	}
}

// Restrict makes an engine that nobody uses yet own only keep, with no note, and removes all other
// keys. If keep is every slot, the engine is as if it had never been resharded.
func (e *Engine) Restrict(keep slots.Range) {
	var w worker
	w.begin(e, Mode{})
	defer w.end()
	old := e.Ownership()
	if old == nil && keep == slots.All {
		return
	}
	w.removeKeys(func(key []byte) bool { return old.phaseOf(key) < owned || !keep.Has(slots.Of(key)) })
	if keep == slots.All {
		e.ownership.Store(nil)
	} else {
		e.ownership.Store(owningOnly(keep))
	}
}

// Merge adds the keys that other owns within keep, with their times shifted as by Import. Nobody
// uses e yet, and it owns keep, so any Restrict comes first. Policies are not merged.
func (e *Engine) Merge(other *Engine, keep slots.Range) error {
	var w worker
	w.begin(e, Mode{})
	defer w.end()
	w.env.Now = w.now()
	for _, data := range other.Export(keep, 0) {
		p := readPiece(data)
		records, err := p.decode(limiter.ShiftBetween(&p.source, &w.env), keep)
		if err != nil {
			return err
		}
		for i := range records {
			w.put(&records[i].header, &records[i].state)
		}
	}
	return nil
}
