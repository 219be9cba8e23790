package engine

import "github.com/limitkv/limitkv/engine/limiter"

// Mode is how a batch is executed.
type Mode struct {
	// At is the time. The engine uses the latest time it has been given, if that is later.
	At       limiter.Micros
	Pressure limiter.Pressure
	// ReadOnly answers the ops that change nothing and leaves the engine's time alone.
	ReadOnly bool
	// Journal records the batch's writes in its Steps.
	Journal bool
	// Replay repeats journalled ops, each at its own time and without the refusals they once passed.
	Replay bool
	// WallOffset takes the place of the engine's own during a replay.
	WallOffset limiter.Micros
}

// Step is one write. Replaying all steps in sequence rebuilds the engine's state,
// however the callers that made them were interleaved.
type Step struct {
	// Sequence numbers the engine's steps without gaps.
	Sequence uint64
	At       limiter.Micros
	// WallOffset is the offset that the write saw.
	WallOffset limiter.Micros
	// Ops is the op or group that wrote; it is empty if the attempt lost a race.
	Ops []limiter.Op
}

// Batch is ops that are executed in order, with the room to do so. Its owner reuses it.
type Batch struct {
	Ops     []limiter.Op
	Results []limiter.Result
	Steps   []Step

	worker worker
}

// PrepareResults makes Results as long as Ops.
func (b *Batch) PrepareResults() {
	if cap(b.Results) < len(b.Ops) {
		b.Results = make([]limiter.Result, cap(b.Ops))
	}
	b.Results = b.Results[:len(b.Ops)]
}
