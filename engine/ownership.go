package engine

import (
	"math"
	"slices"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/slots"
	"github.com/limitkv/limitkv/internal/wire"
)

// MaxNoteBytes bounds an Ownership's note, which has room for the map of all slots.
const MaxNoteBytes = 256 << 10

// Ownership says which hash slots of Redis Cluster an engine serves, when several Raft groups
// share the keys. It is replicated state that Flush leaves alone, and is immutable. An engine
// that was never resharded has a nil Ownership, and owns every slot.
type Ownership struct {
	// Note is kept for the caller, and means nothing to the engine.
	Note        []byte
	NoteVersion uint64

	// phases has the phase of each slot.
	phases [slots.Count]slotPhase
	// move and verb are the furthest stage of a move that has been applied.
	move uint64
	verb SlotVerb
	// stream is the progress of that migration, if it is streamed.
	stream streamProgress
	// lastFrozen is going, or has gone, to the group lastTo.
	lastFrozen slots.Range
	lastTo     uint32
	// shift is fixed by a move's first Import. The times in a limiter and in its IDs must keep
	// matching, even if they arrive in different pieces.
	shift limiter.Shift
}

type slotPhase uint8

const (
	// foreign slots belong to another group. Any record of theirs is a stray, which no answer,
	// snapshot or digest shows, and which is removed before its slot can come back.
	foreign slotPhase = iota
	incoming
	owned
	frozen
)

// Ownership returns the engine's, which is nil if it was never resharded.
func (e *Engine) Ownership() *Ownership { return e.ownership.Load() }

func (o *Ownership) phase(slot slots.Slot) slotPhase {
	if o == nil {
		return owned
	}
	return o.phases[slot]
}

// phaseOf spares an engine that was never resharded from hashing the key.
func (o *Ownership) phaseOf(key []byte) slotPhase {
	if o == nil {
		return owned
	}
	return o.phases[slots.Of(key)]
}

// Owns reports whether ops on a slot's keys are executed. They are not while it is frozen.
func (o *Ownership) Owns(slot slots.Slot) bool { return o.phase(slot) == owned }

// OwnsAll reports whether Owns is true of every slot of r.
func (o *Ownership) OwnsAll(r slots.Range) bool { return o == nil || o.all(r, owned) }

// Holds reports whether every slot of r is owned or frozen.
func (o *Ownership) Holds(r slots.Range) bool { return o == nil || o.all(r, owned, frozen) }

// Ranges returns the slots that are owned or frozen, in order.
func (o *Ownership) Ranges() (ranges []slots.Range) {
	for slot := range slots.Slot(slots.Count) {
		switch last := len(ranges) - 1; {
		case o.phase(slot) < owned:
		case last >= 0 && ranges[last].To == slot:
			ranges[last].To++
		default:
			ranges = append(ranges, slots.Range{From: slot, To: slot + 1})
		}
	}
	return ranges
}

// firstMoved returns the first slot that a group names which is not served here.
func (o *Ownership) firstMoved(ops []limiter.Op) (slot slots.Slot, found bool) {
	for i := range ops {
		if slot = slots.Of(ops[i].Key); len(ops[i].Key) > 0 && !o.Owns(slot) {
			return slot, true
		}
	}
	return 0, false
}

func (o *Ownership) serves(ops []limiter.Op) bool { return o == nil || !o.anyMoved(ops) }

func (o *Ownership) anyMoved(ops []limiter.Op) bool {
	_, moved := o.firstMoved(ops)
	return moved
}

// refuse answers a group that is not served here.
func (o *Ownership) refuse(ops []limiter.Op, results []limiter.Result) {
	limiter.Fail(results, limiter.Moved)
	if slot, _ := o.firstMoved(ops); o.lastFrozen.Has(slot) {
		for i := range results {
			results[i].Limit = uint64(o.lastTo)
		}
	}
}

// clone returns a copy to change.
func (o *Ownership) clone() *Ownership {
	if o == nil {
		return owningOnly(slots.All)
	}
	return new(*o)
}

func owningOnly(r slots.Range) *Ownership {
	o := &Ownership{}
	o.set(r, owned)
	return o
}

func (o *Ownership) set(r slots.Range, phase slotPhase) {
	for slot := r.From; slot < r.To; slot++ {
		o.phases[slot] = phase
	}
}

func (o *Ownership) freezeSlots(c *SlotChange) {
	o.set(c.Slots, frozen)
	o.lastFrozen = c.Slots
	o.lastTo = c.To
}

// all reports whether every slot of r is in one of the phases.
func (o *Ownership) all(r slots.Range, phases ...slotPhase) bool {
	return !slices.ContainsFunc(o.phases[r.From:r.To], func(p slotPhase) bool { return !slices.Contains(phases, p) })
}

// verbHasStream, in the verb byte of an encoded Ownership, means that a streamProgress follows. It is new in format 3.
const verbHasStream = 0x40

// append encodes the ownership for a snapshot. The phases are runs of a phase and its end.
func (o *Ownership) append(dst []byte) []byte {
	dst = wire.AppendUint(wire.AppendBytes(dst, o.Note), o.NoteVersion)
	dst = append(wire.AppendUint(dst, o.move), byte(o.verb))
	if o.stream != (streamProgress{}) {
		dst[len(dst)-1] |= verbHasStream
		dst = o.stream.append(dst)
	}
	dst = wire.AppendUint(appendRange(dst, o.lastFrozen), o.lastTo)
	for _, by := range []limiter.Micros{o.shift.Steady, o.shift.Fixed, o.shift.Sliding} {
		dst = appendSigned(dst, by)
	}
	for slot, phase := range o.phases {
		if slot+1 == slots.Count || o.phases[slot+1] != phase {
			dst = wire.AppendUint(append(dst, byte(phase)), slot+1)
		}
	}
	return dst
}

func readOwnership(r *wire.Reader) *Ownership {
	o := &Ownership{Note: slices.Clone(r.Bytes(MaxNoteBytes)), NoteVersion: r.Uint(math.MaxUint64), move: r.Uint(math.MaxUint64)}
	verb := r.Byte()
	o.verb = SlotVerb(verb &^ verbHasStream)
	if o.verb > ReleaseSlots {
		r.Fail()
	}
	if verb&verbHasStream != 0 {
		o.stream = readStreamProgress(r)
	}
	o.lastFrozen = readRange(r)
	o.lastTo = uint32(r.Uint(math.MaxUint32))
	o.shift = limiter.Shift{Steady: readSigned(r), Fixed: readSigned(r), Sliding: readSigned(r)}
	for run := (slots.Range{}); run.To < slots.Count && r.Err() == nil; run.From = run.To {
		phase := slotPhase(r.Uint(uint64(frozen)))
		run.To = slots.Slot(r.Uint(slots.Count))
		o.set(run, phase)
	}
	return o
}

func appendRange(dst []byte, r slots.Range) []byte {
	return wire.AppendUint(wire.AppendUint(dst, int(r.From)), r.Len())
}

func readRange(r *wire.Reader) slots.Range {
	from := r.Uint(slots.Count)
	return slots.Range{From: slots.Slot(from), To: slots.Slot(from + r.Uint(slots.Count-from))}
}

// maxSigned bounds the difference between two times.
const maxSigned = 2 * limiter.MaxTime

func appendSigned(dst []byte, d limiter.Micros) []byte { return wire.AppendUint(dst, d+maxSigned) }

func readSigned(r *wire.Reader) limiter.Micros {
	return limiter.Micros(r.Uint(uint64(2*maxSigned))) - maxSigned
}
