package engine_test

import (
	"cmp"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/anishathalye/porcupine"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/internal/format"
)

// maxSteps is far more than any op needs while the others stand still. One that takes
// as many is waiting for them.
const maxSteps = 100_000

// history records overlapping calls on one engine. Only one of them runs at any moment.
type history struct {
	*testing.T
	e     *engine.Engine
	clock int64
	calls []porcupine.Operation
	steps []engine.Step
}

// call is the input of a recorded call. Without ops it only moves the time.
type call struct {
	at  micros
	ops []op
}

func newHistory(t *testing.T) *history {
	h := &history{T: t, e: engine.New()}
	h.advance(epoch)
	return h
}

// begin notes the start of a call, and returns what notes its end.
func (h *history) begin(at micros, ops []op) (end func(*engine.Batch)) {
	h.clock++
	start := h.clock
	return func(b *engine.Batch) {
		h.clock++
		h.calls = append(h.calls, porcupine.Operation{Input: call{at, ops}, Call: start, Output: b.Results, Return: h.clock})
		h.steps = append(h.steps, b.Steps...)
	}
}

func (h *history) advance(d micros) {
	h.e.Advance(h.e.Now() + d)
	h.begin(h.e.Now(), nil)(&engine.Batch{})
}

func (h *history) execute(b *engine.Batch, ops []op) {
	at := h.e.Now()
	end := h.begin(at, ops)
	b.Ops = ops
	h.e.Execute(b, engine.Mode{At: at, Journal: true})
	end(b)
}

// do runs one op or group to its end.
func (h *history) do(ops ...op) {
	var b engine.Batch
	var steps int
	b.SetPause(func() {
		if steps++; steps > maxSteps {
			h.Fatalf("%s waits for a parked goroutine", describe(ops))
		}
	})
	h.execute(&b, ops)
}

// stepwise starts work in a goroutine of its own. Each call of step lets it run to its
// next access to shared memory and parks it there; step returns false once it has ended.
func stepwise(work func(*engine.Batch)) (step func() bool) {
	next, _ := iter.Pull(func(yield func(struct{}) bool) {
		var b engine.Batch
		b.SetPause(func() { yield(struct{}{}) })
		work(&b)
	})
	return func() bool {
		_, parked := next()
		return parked
	}
}

var sequentialModel = porcupine.Model{
	Init: func() any { return newModel(format.Latest) },
	Step: func(state, input, output any) (bool, any) {
		before, c := state.(*model), input.(call)
		m := &model{version: before.version, wallOffset: before.wallOffset, now: max(before.now, c.at), limiters: maps.Clone(before.limiters)}
		return c.ops == nil || slices.Equal(m.execute(engine.Mode{}, c.ops), output.([]result)), m
	},
}

// requireLinearizable fails unless the model gives the same results to the calls in
// some order that respects which ones ended before others began.
func (h *history) requireLinearizable(when string) {
	h.Helper()
	if porcupine.CheckOperations(sequentialModel, h.calls) {
		return
	}
	var lines []string
	for _, c := range h.calls {
		lines = append(lines, fmt.Sprintf("%d-%d at %d %s => %+v", c.Call, c.Return, c.Input.(call).at, describe(c.Input.(call).ops), c.Output))
	}
	h.Fatalf("%s: no order of the calls explains their results:\n%s", when, strings.Join(lines, "\n"))
}

// replay applies the steps from the sequence first on, and requires that none is missing
// up to the sequence end.
func replay(t testing.TB, e *engine.Engine, steps []engine.Step, first, end uint64) {
	t.Helper()
	steps = slices.SortedFunc(slices.Values(steps), func(a, b engine.Step) int { return cmp.Compare(a.Sequence, b.Sequence) })
	var b engine.Batch
	next := first
	for _, step := range steps {
		if step.Sequence < first {
			continue
		}
		if step.Sequence != next {
			t.Fatalf("sequence %d comes where %d should", step.Sequence, next)
		}
		next++
		b.Ops = step.Ops
		e.Execute(&b, engine.Mode{At: step.At, WallOffset: step.WallOffset, Replay: true})
	}
	require.Equal(t, end, next, "the last sequences are missing")
}

// requireReplayable fails unless the steps, on top of a snapshot, rebuild the state of e.
func requireReplayable(t testing.TB, e *engine.Engine, from snapshot, steps []engine.Step) {
	t.Helper()
	replica := from.load(t)
	replay(t, replica, steps, from.sequence, e.Sequence())
	replica.Advance(e.Now())
	require.Equal(t, e.WallOffset(), replica.WallOffset())
	require.Equal(t, e.Digest(), replica.Digest(), "digest after replaying from sequence %d", from.sequence)
}
