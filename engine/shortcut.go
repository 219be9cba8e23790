package engine

import (
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/format"
)

// Nearly every op is a plain check of a limiter that has a packed record with the op's own
// limits. The shortcut takes such an op through the same stages as run does, with the same
// arithmetic, but needs no views. It is an attempt like any other: whatever it does not
// finish, a lost race included, is left untouched for run.

// plainCheck is the shortcut's scratch space.
type plainCheck struct {
	// tail is what follows the key in a header, for the last rule and version asked about.
	tail    []byte
	rule    limiter.Rule
	version format.Version
	// state is always simple.
	state limiter.State
}

// shortcut reports whether it has answered ops[0].
func (w *worker) shortcut(ops []limiter.Op, hash uint64, result *limiter.Result) bool {
	op, env, p := &ops[0], &w.env, &w.plain
	r, s := &op.Rule, &p.state
	plain := (op.Kind == limiter.Check || op.Kind == limiter.Peek) && !op.More && len(op.ID) == 0 && op.Charging == limiter.Exact && !op.DryRun
	if !plain || op.Cost == 0 || r.Limit == 0 || r.Algorithm == limiter.Log || !w.supports(op) || !w.e.Ownership().serves(ops) {
		return false
	}
	if !r.Equal(&p.rule) || p.version != env.Version {
		p.rule, p.version, p.tail = *r, env.Version, limiter.AppendTail(p.tail[:0], r, env.Version)
	}
	t := w.current(shardOf(hash))
	_, handle := t.find(hash, op.Key, p.tail)
	w.pause()
	if handle == 0 || t.frozen.Load() {
		return false
	}
	w.pause()
	old := stored{table: t, handle: handle, word: word(t.wordOf(handle).Load())}
	env.Now = w.now()
	if old.word&(wordOverflowed|wordFrozen) != 0 || !r.Covers(env) {
		return false
	}

	s.Unpack(r, old.word.payload(), t.base, env.Now)
	w.pause()
	s.Judge(r, op.Cost, env.Now, result)
	if op.Kind == limiter.Peek || !result.Allowed {
		result.Reset = s.ResetAfter(r, env.Now)
		return op.Block == 0
	}
	if w.mode.ReadOnly || !s.Live() && !plainlyRoomFor(w.pressure(op), 1, t, hash) {
		return false
	}
	s.Take(r, op.Cost, env, result)
	payload, packed := s.Pack(r, t.base)
	if !packed {
		return false
	}
	seq, done := w.swapWord(&old, payload)
	w.journal(seq, ops, done)
	if done {
		w.preserve(&old, seq)
	}
	return done
}
