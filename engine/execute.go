package engine

import (
	"math/rand/v2"
	"slices"
	"sync/atomic"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/format"
)

// worker is one goroutine's visit to the engine, and its scratch space.
type worker struct {
	e       *Engine
	mode    Mode
	stripe  int
	working *atomic.Int64
	// env.Now is the time that the current op is decided at.
	env limiter.Env

	views []view
	// drafts points into views.
	drafts    []*limiter.Draft
	hashes    []uint64
	order     []uint64
	steps     []Step
	header    []byte
	survivors []survivor
	packedIDs []byte
	plain     plainCheck
	peek      [1]limiter.Op
	// lastTxn is the number of the txn to try first, so that a core tends to keep to one.
	lastTxn int
	// swept is set once the current op has swept its shard.
	swept bool
	// onPause, in tests, runs between any two accesses to shared memory.
	onPause func()
}

func (w *worker) begin(e *Engine, mode Mode) {
	if w.e == nil {
		w.stripe = rand.IntN(workerStripes)
	}
	w.e, w.mode = e, mode
	w.working = &e.working[w.stripe].inPhase[e.phase.Load()%2]
	w.working.Add(1)
	w.env.Version, w.env.WallOffset = e.Version(), e.WallOffset()
	if mode.Replay {
		w.env.WallOffset = mode.WallOffset
	}
}

// end also lets go of the tables and states that were read, since the worker outlives them.
func (w *worker) end() {
	for views := w.views[:cap(w.views)]; len(views) > 0 && views[0].table != nil; views = views[1:] {
		views[0] = view{name: views[0].name}
	}
	clear(w.drafts[:cap(w.drafts)])
	w.working.Add(-1)
}

func (w *worker) pause() {
	if w.onPause != nil {
		w.onPause()
	}
}

func (w *worker) now() limiter.Micros { return max(w.mode.At, w.e.Now()) }

// Execute runs b.Ops in order and fills b.Results and, if asked to, b.Steps.
func (e *Engine) Execute(b *Batch, mode Mode) {
	if !mode.ReadOnly && !mode.Replay {
		e.Advance(mode.At)
	}
	b.PrepareResults()
	w := &b.worker
	w.begin(e, mode)
	w.steps, w.hashes = b.Steps[:0], w.hashes[:0]
	// lastReal is where the latest group starts that was not a shadow check.
	lastReal := -1
	for i := 0; i < len(b.Ops); i++ {
		if i >= len(w.hashes) {
			w.prefetch(b.Ops[len(w.hashes):min(i+prefetchOps, len(b.Ops))])
		}
		ops := b.Ops[i : i+1]
		if op := &ops[0]; op.Rule.Variant&limiter.Shadow != 0 && op.Kind == limiter.Check {
			w.executeShadow(b, i, lastReal)
			continue
		}
		lastReal = i
		answered := w.shortcut(ops, w.hashes[i], &b.Results[i])
		if !answered {
			i += w.executeGroup(b, i) - 1
		}
	}
	b.Steps = w.steps
	w.end()
}

// executeGroup answers the op or group at start, and returns how many ops it has.
func (w *worker) executeGroup(b *Batch, start int) (count int) {
	end := start + limiter.GroupLen(b.Ops[start:])
	if end > len(w.hashes) {
		w.prefetch(b.Ops[len(w.hashes):min(start+prefetchOps, len(b.Ops))])
	}
	ops, results := b.Ops[start:end], b.Results[start:end]
	if own := w.e.Ownership(); own.serves(ops) {
		w.execute(ops, w.hashes[start:end], results)
	} else {
		own.refuse(ops, results)
	}
	return len(ops)
}

// executeShadow answers the check of a shadow limit at i, which follows the real group at lastReal.
func (w *worker) executeShadow(b *Batch, i, lastReal int) {
	ops := b.Ops[i : i+1]
	if !ops[0].Standalone && !w.mode.Replay && w.e.Ownership().serves(ops) {
		if verdict := b.verdict(lastReal); !verdict.Allowed {
			w.skipShadow(&ops[0], verdict.Status, w.hashes[i:i+1], b.Results[i:i+1])
			return
		}
	}
	answered := w.shortcut(ops, w.hashes[i], &b.Results[i])
	if !answered {
		w.executeGroup(b, i)
	}
}

// verdict returns that of the group at start. A dry run, or no group at all, is not allowed.
func (b *Batch) verdict(start int) limiter.Result {
	if start < 0 || b.Ops[start].DryRun {
		return limiter.Result{}
	}
	end := start + limiter.GroupLen(b.Ops[start:])
	return limiter.Verdict(b.Ops[start:end], b.Results[start:end])
}

// skipShadow answers the check of a shadow limit whose real group was not allowed, with a peek.
func (w *worker) skipShadow(op *limiter.Op, realStatus limiter.Status, hashes []uint64, results []limiter.Result) {
	if realStatus == limiter.ReadOnly {
		// The real group has yet to be decided, and so has this.
		limiter.Fail(results, limiter.ReadOnly)
		return
	}
	w.peek[0] = *op
	w.peek[0].Kind = limiter.Peek
	w.execute(w.peek[:], hashes, results)
	results[0].Allowed, w.peek[0] = results[0].Status == limiter.OK, limiter.Op{}
}

func (w *worker) supports(op *limiter.Op) bool {
	return w.env.Version == format.Latest || op.MinVersion() <= w.env.Version
}

// execute answers one op or group of any kind.
func (w *worker) execute(ops []limiter.Op, hashes []uint64, results []limiter.Result) {
	for i := range ops {
		if !w.supports(&ops[i]) {
			limiter.Fail(results, limiter.UpgradeNeeded)
			return
		}
	}
	switch kind := ops[0].Kind; {
	case kind != limiter.Flush && kind != limiter.SetWallOffset && kind != limiter.Configure && kind != limiter.Reshard:
		w.run(ops, hashes, results)
	case w.mode.ReadOnly:
		limiter.Fail(results, limiter.ReadOnly)
	case kind == limiter.Flush:
		results[0] = w.flush(ops)
	case kind == limiter.Reshard:
		results[0] = w.reshard(&ops[0])
	case kind == limiter.Configure:
		results[0] = w.configure(ops)
	default:
		results[0] = w.setWallOffset(ops)
	}
}

// run reads, decides and commits one op or group, as often as it takes to do so undisturbed.
func (w *worker) run(ops []limiter.Op, hashes []uint64, results []limiter.Result) {
	w.swept = false
	for done := false; !done; {
		w.read(ops, hashes)
		changed := limiter.Decide(ops, w.drafts, &w.env, results)
		if !changed {
			done = w.steady(ops[0].Kind == limiter.Reset)
			continue
		}
		if status := w.refusal(ops); status != limiter.OK {
			limiter.Fail(results, status)
			return
		}
		done = w.commit(ops)
	}
}

// read fills w.views and w.drafts as Decide expects them.
func (w *worker) read(ops []limiter.Op, hashes []uint64) {
	if ops[0].Kind == limiter.Reset {
		w.readKey(ops[0].Key, hashes[0])
		return
	}
	count := len(ops)
	if ops[0].HasReceipt() {
		count *= 2
	}
	w.views = slices.Grow(w.views[:0], count)[:count]
	for i := range ops {
		op, v := &ops[i], &w.views[i]
		v.name, v.hash, v.rule = limiter.AppendName(v.name[:0], op.Key, &op.Rule, nil, w.env.Version), hashes[i], op.Rule
		v.isID = false
		w.look(v)
		if count > len(ops) {
			v = &w.views[len(ops)+i]
			v.name, v.rule = limiter.AppendName(v.name[:0], op.Key, &op.Rule, op.ID, w.env.Version), op.Rule
			v.hash, v.isID = w.e.receiptHash(hashes[i], op.ID), true
			w.look(v)
		}
	}
	w.advanceViews()
}

// draw takes the sequence number for a write that is about to be tried. Without a journal only
// its parities matter.
func (w *worker) draw() sequence {
	w.pause()
	if !w.mode.Journal {
		return w.e.nextSequence()
	}
	return sequence(w.e.sequence.Add(uint64(sequenceOne))) - sequenceOne
}

// journal accounts for a sequence number, whether or not its write was done.
func (w *worker) journal(seq sequence, ops []limiter.Op, done bool) {
	if !done {
		ops = nil
	}
	if w.mode.Journal {
		w.steps = append(w.steps, Step{Sequence: seq.number(), At: w.env.Now, WallOffset: w.env.WallOffset, Ops: ops})
	}
}

// flush takes effect at the instant the parity flips: from then on, whoever meets an old table
// replaces it. The rest makes sure that none is left when the parity flips back.
func (w *worker) flush(ops []limiter.Op) limiter.Result {
	e := w.e
	w.end()
	e.flipping.Lock()
	defer e.flipping.Unlock()
	if cut := e.cut.Load(); cut != nil {
		cut.flushed.Store(true)
	}
	var count uint64
	if w.mode.Journal {
		count = 1
	}
	e.invalidateMigration()
	seq := e.flip(sequenceFlush, count)
	w.env.Now = w.now()
	w.journal(seq, ops, true)
	for shard := range e.shards {
		w.current(shard)
	}
	e.quiesce()
	w.begin(e, w.mode)
	return limiter.Result{Allowed: true}
}

func (w *worker) setWallOffset(ops []limiter.Op) limiter.Result {
	w.e.configuring.Lock()
	defer w.e.configuring.Unlock()
	w.env.Now, w.env.WallOffset = w.now(), ops[0].Offset
	w.e.wallOffset.Store(int64(ops[0].Offset))
	w.journal(w.draw(), ops, true)
	return limiter.Result{Allowed: true}
}

func (w *worker) configure(ops []limiter.Op) limiter.Result {
	w.e.configuring.Lock()
	defer w.e.configuring.Unlock()
	w.env.Now = w.now()
	result, changed := w.e.policies.Apply(ops[0].Change, w.env.Now)
	if changed {
		w.journal(w.draw(), ops, true)
	}
	return result
}
