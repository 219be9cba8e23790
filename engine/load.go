package engine

import (
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/wire"
)

// maxPresize bounds what a snapshot's own count of its records can make a Loader allocate.
const maxPresize = 1 << 24

// Loader builds an engine from the records that a Cut saved.
type Loader struct {
	w       worker
	at      limiter.Micros
	records int
	// headers and states are a run of records, as many as the worker has hashes.
	headers [prefetchOps]limiter.Header
	states  [prefetchOps]limiter.State
}

// NewLoader starts an engine from a cut with the given version, time and wall offset, and about this many records.
func NewLoader(version format.Version, at, wallOffset limiter.Micros, records int) *Loader {
	l := &Loader{at: at, records: min(records, maxPresize)}
	l.w.e = NewAt(version)
	l.w.e.wallOffset.Store(int64(wallOffset))
	l.w.e.Advance(at)
	return l
}

// Engine returns the engine with all that was loaded.
func (l *Loader) Engine() *Engine { return l.w.e }

// Load adds one buffer of records.
func (l *Loader) Load(records []byte) error {
	for r := wire.NewReader(records); r.Len() > 0; {
		for l.w.hashes = l.w.hashes[:0]; len(l.w.hashes) < prefetchOps && r.Len() > 0; {
			if records[r.Offset()] == settingMark {
				l.w.e.loadSetting(&r, l.at)
				continue
			}
			n := len(l.w.hashes)
			l.headers[n].Read(&r, records)
			l.states[n].ReadRecord(&r, &l.headers[n], l.at, l.w.e.Version())
			l.w.hashes = append(l.w.hashes, l.w.e.recordHash(&l.headers[n]))
		}
		if err := r.Err(); err != nil {
			return err
		}
		l.presize()
		l.w.e.touch(l.w.hashes, limiterWords)
		for i, hash := range l.w.hashes {
			isNew := l.add(&l.headers[i], &l.states[i], hash)
			if !isNew {
				return wire.ErrMalformed
			}
		}
	}
	return nil
}

// presize makes the limiters' tables as large as the first full run of records suggests, which
// saves growing them step by step. In an older snapshot the run has IDs too, and so does the count.
func (l *Loader) presize() {
	if l.records == 0 || len(l.w.hashes) < prefetchOps {
		return
	}
	var limiters, words int
	for i := range l.headers {
		if h := &l.headers[i]; h.ID == nil {
			limiters, words = limiters+1, words+wordsFor(h.Size)
		}
	}
	records := l.records / shardCount * 9 / 8
	plan := rebuildPlan{roomRecords: records * limiters / prefetchOps, roomWords: records * words / prefetchOps}
	for shard := range shardCount {
		l.w.rebuild(shard, l.w.current(shard), plan)
	}
	l.records = 0
}

// add stores one record, and reports whether its name was new.
func (l *Loader) add(h *limiter.Header, s *limiter.State, hash uint64) bool {
	w := &l.w
	s.Advance(&h.Rule, l.at)
	if s.Idle() {
		return true
	}
	w.e.forgottenUntil.raise(s.ForgottenUntil())
	for shard := shardOf(hash); ; {
		t := w.current(shard)
		if _, handle := t.findName(hash, h.Name); handle != 0 {
			return false
		}
		placed := w.place(t, hash, h, s, false)
		if placed {
			return true
		}
		w.rebuild(shard, t, rebuildPlan{roomWords: wordsFor(len(w.header))})
	}
}
