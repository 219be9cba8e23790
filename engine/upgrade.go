package engine

import (
	"maps"
	"slices"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/format"
)

// Upgrade raises the active version, unless it is as high already. No write may be running, but
// reads, sweeps and a snapshot may. It migrates records as they stand at the engine's time, so
// replicas must be at the same time when they call it.
func (e *Engine) Upgrade(to format.Version) {
	if to <= e.Version() {
		return
	}
	// A cut that starts now must see either none of the migration or all of it.
	e.flipping.Lock()
	defer e.flipping.Unlock()
	var w worker
	w.begin(e, Mode{Replay: true})
	defer w.end()
	if e.Version() == format.V1 {
		w.mergeZoneAliases()
	}
	e.version.Store(uint32(to))
}

// aliased is a limiter that V1 kept under an alias of its time zone, and the IDs it may have.
type aliased struct {
	key  []byte
	rule limiter.Rule
	ids  [][]byte
}

// mergeZoneAliases moves every limiter that is named by an alias into the one that V2 uses for it.
func (w *worker) mergeZoneAliases() {
	found, calendars := map[string]*aliased{}, map[string]*limiter.Calendar{}
	var h limiter.Header
	for range w.everyRecord(&h) {
		if h.Calendar == nil {
			continue
		}
		calendar := calendars[string(h.Calendar)]
		if calendar == nil {
			calendar = limiter.NewCalendar(string(h.Calendar), [4]limiter.Micros{})
			calendars[calendar.Name] = calendar
		}
		if calendar.NameAt(format.V2) == calendar.Name {
			continue
		}
		name := string(h.AppendLimiterName(nil))
		if found[name] == nil {
			found[name] = &aliased{key: h.Key, rule: limiter.Rule{Algorithm: limiter.Fixed, Calendar: calendar}}
		}
		if h.ID != nil {
			found[name].ids = append(found[name].ids, h.ID)
		}
	}
	// The order decides whose limits and IDs win, so it must be the same on every replica.
	for _, name := range slices.Sorted(maps.Keys(found)) {
		w.merge(found[name])
	}
}

// merge keeps the canonical limiter's receipt for an ID that both remember.
func (w *worker) merge(a *aliased) {
	var from, into limiter.State
	w.move(a, nil, func(alias, canonical *limiter.State) {
		canonical.Merge(alias)
		from, into = *alias, *canonical
	})
	for _, id := range a.ids {
		w.move(a, id, func(alias, canonical *limiter.State) {
			if from.Owns(alias) && !into.Owns(canonical) {
				*canonical = into.Adopt(alias)
			}
		})
	}
}

// move lets change combine a record under its V1 name with the one under its V2 name, and
// empties the former. It is a write like any other, so a snapshot in progress stays exact.
func (w *worker) move(a *aliased, id []byte, change func(alias, canonical *limiter.State)) {
	hash := w.e.recordHash(&limiter.Header{Key: a.key, ID: id})
	for done := false; !done; {
		w.views = slices.Grow(w.views[:0], 2)[:2]
		for i, version := range []format.Version{format.V1, format.V2} {
			v := &w.views[i]
			v.name, v.hash, v.rule = limiter.AppendName(v.name[:0], a.key, &a.rule, id, version), hash, a.rule
			v.isID = id != nil
			w.look(v)
		}
		w.advanceViews()
		change(&w.views[0].State, &w.views[1].State)
		w.views[0].State = limiter.State{}
		done = w.insertMissing()
		if done {
			done = w.transact(nil, false, false)
		}
	}
}
