package engine

import (
	"math"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/slots"
	"github.com/limitkv/limitkv/internal/wire"
)

// This file is the replicated state machine of a streamed slot migration, on both shards.
// service/shard/move.go describes the protocol and its invariants.

// StreamOutcome is the outcome of a change whose verb is between ResetImport and CancelMove.
type StreamOutcome uint8

// The outcomes. They are part of the protocol between shards.
const (
	// StreamApplied means that the change has taken effect, now or earlier.
	StreamApplied StreamOutcome = iota
	// StreamTooEarly means that the destination's clock has not reached the last chunk's time.
	StreamTooEarly
	// StreamSuperseded means that a later attempt or a later migration has begun.
	StreamSuperseded
	// StreamCompleted means that the destination has activated the slots, or the source has released them.
	StreamCompleted
	// StreamCancelled means that the migration was cancelled.
	StreamCancelled
)

// StreamResult is the result of such a change.
type StreamResult struct {
	Outcome StreamOutcome
	// Attempt is the shard's current attempt number.
	Attempt uint64
	// DiscardedChunks is the number of staged chunks that a ResetImport discarded.
	DiscardedChunks uint64
	// RetryAfter is set for StreamTooEarly.
	RetryAfter limiter.Micros
}

// DecodeStreamResult decodes a result that has the status OK.
func DecodeStreamResult(result limiter.Result) StreamResult {
	return StreamResult{
		Outcome: StreamOutcome(result.Remaining), Attempt: result.Limit, DiscardedChunks: result.Granted, RetryAfter: result.Wait,
	}
}

// streamProgress is a shard's progress in the migration Ownership.move. It is zero unless that is streamed.
type streamProgress struct {
	attempt uint64
	// nextChunk is the index of the chunk that the destination expects.
	nextChunk uint64
	cancelled bool
}

// maxAttempt bounds attempt numbers so that they fit in a result.
const maxAttempt = limiter.MaxCount

func (p streamProgress) append(dst []byte) []byte {
	dst = wire.AppendUint(wire.AppendUint(dst, p.attempt), p.nextChunk)
	if p.cancelled {
		return append(dst, 1)
	}
	return append(dst, 0)
}

func readStreamProgress(r *wire.Reader) streamProgress {
	return streamProgress{attempt: r.Uint(maxAttempt), nextChunk: r.Uint(math.MaxUint64), cancelled: r.Uint(1) == 1}
}

// GetAttempt returns the latest attempt of a migration that this shard has recorded, or 0.
func (o *Ownership) GetAttempt(move uint64) uint64 {
	if o == nil || o.move != move {
		return 0
	}
	return o.stream.attempt
}

// CountStagedChunks returns the number of chunks that an unfinished streamed import has applied.
func (o *Ownership) CountStagedChunks() uint64 {
	if o == nil || o.verb != Import || o.stream.cancelled {
		return 0
	}
	return o.stream.nextChunk
}

// isStaged reports whether a key belongs to an unfinished streamed import. Its limiter and its IDs
// may then be from different points in time, so the limiter cannot tell which IDs are forgotten.
func (o *Ownership) isStaged(key []byte) bool {
	return o != nil && o.stream.attempt > 0 && o.phaseOf(key) == incoming
}

func (o *Ownership) encodeOutcome(outcome StreamOutcome) limiter.Result {
	return limiter.Result{Allowed: outcome == StreamApplied, Remaining: uint64(outcome), Limit: o.stream.attempt}
}

// applyStreamChange applies a change whose verb is between ResetImport and CancelMove. next is a
// copy of the engine's ownership. Its verb keeps the meaning that it has in the format 2 protocol.
func (w *worker) applyStreamChange(c *SlotChange, next *Ownership) limiter.Result {
	switch {
	case w.env.Version < format.V3:
		return rejected
	case c.Move < next.move:
		return next.encodeOutcome(StreamSuperseded)
	case c.Move > next.move:
		next.beginMove(c.Move)
	case next.stream.cancelled:
		return next.encodeOutcome(StreamCancelled)
	case next.verb >= Activate:
		return next.encodeOutcome(StreamCompleted)
	}
	isSource, isDestination := next.all(c.Slots, owned, frozen), next.all(c.Slots, foreign, incoming)
	var discardedChunks uint64
	switch {
	case c.Verb == CancelMove && isSource:
		next.set(c.Slots, owned)
		next.stream.cancelled = true
	case c.Verb == CancelMove && isDestination:
		next.set(c.Slots, foreign)
		next.stream.cancelled = true
	case c.Verb == ResetImport && isDestination:
		discardedChunks = min(next.stream.nextChunk, limiter.MaxCount)
		next.set(c.Slots, foreign)
		next.stream = streamProgress{attempt: min(max(next.stream.attempt, c.Attempt)+1, maxAttempt)}
	case c.Verb == BeginExport && isSource && c.Attempt > next.stream.attempt:
		next.set(c.Slots, owned)
		next.verb = SetNote
		next.stream.attempt = c.Attempt
	case c.Attempt != next.stream.attempt || c.Attempt == 0:
		return next.encodeOutcome(StreamSuperseded)
	case c.Verb == BeginExport && isSource:
		// A duplicate must not undo the FreezeExport of its own attempt.
	case c.Verb == FreezeExport && isSource:
		next.freezeSlots(c)
		next.verb = Freeze
	case (c.Verb == ImportChunk || c.Verb == ImportLastChunk) && isDestination:
		return w.importChunk(c, next)
	default:
		return rejected
	}
	w.setOwnership(next)
	result := next.encodeOutcome(StreamApplied)
	result.Granted = discardedChunks
	return result
}

// beginMove resets the progress for a later migration.
func (o *Ownership) beginMove(move uint64) {
	o.move = move
	o.verb = SetNote
	o.stream = streamProgress{}
}

func (w *worker) importChunk(c *SlotChange, next *Ownership) limiter.Result {
	switch {
	case c.ChunkIndex < next.stream.nextChunk:
		return next.encodeOutcome(StreamApplied)
	case c.ChunkIndex > next.stream.nextChunk:
		return rejected
	case w.mode.Pressure == limiter.NoGrowth:
		return limiter.Result{Status: limiter.OutOfMemory}
	}
	chunk := readPiece(c.Records)
	encodedAt := limiter.ReadTime(&chunk.reader)
	if c.ChunkIndex == 0 {
		next.shift = limiter.ShiftBetween(&chunk.source, &w.env)
	}
	// Validate the whole chunk first, so that a rejected one changes nothing.
	err := readUpdates(*chunk, encodedAt, c.Slots, func(*recordUpdate) {})
	if err != nil {
		return rejected
	}
	// No op may read a state from its own future.
	if wait := chunk.source.Now + next.shift.Steady - w.env.Now; wait > 0 && c.Verb == ImportLastChunk {
		result := next.encodeOutcome(StreamTooEarly)
		result.Wait = min(wait, limiter.MaxWait)
		return result
	}
	next.set(c.Slots, incoming)
	next.verb = Import
	next.stream.nextChunk++
	w.setOwnership(next)
	_ = readUpdates(*chunk, encodedAt, c.Slots, func(update *recordUpdate) { w.applyUpdate(update, next.shift) }) // It was validated above.
	if c.Verb == ImportLastChunk {
		next = next.clone()
		next.set(c.Slots, owned)
		next.verb = Activate
		w.setOwnership(next)
	}
	return next.encodeOutcome(StreamApplied)
}

// recordUpdate is one decoded update of a chunk. Its slices point into the chunk.
type recordUpdate struct {
	record
	mode  uint64
	edits wire.Reader
}

// readUpdates visits a chunk's updates, up to the first that is malformed or outside the slots.
func readUpdates(chunk piece, encodedAt limiter.Micros, within slots.Range, visit func(*recordUpdate)) error {
	r := &chunk.reader
	var update recordUpdate
	for r.Len() > 0 {
		h := &update.header
		update.mode = r.Uint(updatePatch)
		h.Read(r, chunk.data)
		update.state.ReadRecord(r, h, encodedAt, format.Latest)
		update.edits = *r
		if h.HasElements() {
			limiter.SkipEdits(r, h.Rule.Algorithm)
		}
		if r.Err() != nil || len(h.Key) == 0 || !within.Has(slots.Of(h.Key)) {
			return wire.ErrMalformed
		}
		visit(&update)
	}
	return r.Err()
}

func (w *worker) applyUpdate(update *recordUpdate, shift limiter.Shift) {
	h, s := &update.header, &update.state
	s.Shift(&h.Rule, shift)
	// A staged bucket's time can be later than env.Now, and its packed form does not keep that time. Replicas
	// pack at different moments, so the bucket is rebased to env.Now here, which keeps their digests equal.
	s.Advance(&h.Rule, w.env.Now)
	if payload, packs := s.Pack(&h.Rule, w.env.Now); packs && h.Rule.Algorithm.IsBucket() {
		s.Unpack(&h.Rule, payload, w.env.Now, w.env.Now)
	}
	if h.HasElements() {
		var staged limiter.State
		if update.mode == updatePatch {
			staged = w.readLimiter(w.e.hash(h.Key), h.Name, w.env.Now)
		}
		s.SetElements(staged.GetElements())
		s.ApplyEdits(&update.edits, h.Rule.Algorithm, shift, w.env.Now)
	}
	w.put(h, s)
}

// invalidateMigration ends the current attempt on this shard, after a Flush has deleted its records.
func (e *Engine) invalidateMigration() {
	e.exporter.Store(nil)
	if old := e.Ownership(); old != nil && old.verb == Import && old.stream.attempt > 0 && !old.stream.cancelled {
		next := old.clone()
		next.stream.attempt = min(next.stream.attempt+1, maxAttempt)
		e.ownership.Store(next)
	}
}
