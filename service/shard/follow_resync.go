package shard

import (
	"log/slog"
	"math"
	"slices"
	"time"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
	"github.com/limitkv/limitkv/internal/node"
	"github.com/limitkv/limitkv/internal/wire"
)

// pageEntryCount is the minimum number of entries in a page, and the maximum in one log entry.
const pageEntryCount = 1000

// policyPage serves a resynchronization, on main's leader. If q.Data is empty, the response has the page at
// q.Cursor. Otherwise q.Data has entries of the mirror, the response has their removals, and a.Ready is
// set. Format 2 releases ignore q.Data, and never set a.Ready.
func (r *Router) policyPage(q *question, a *answer) error {
	// A deposed leader would revert the mirror to its own, older state.
	if err := r.read(); err != nil {
		return err
	}
	catalog := r.Local().Policies()
	a.Token = catalog.EnableHistory()
	a.Revision = catalog.Revision()
	if len(q.Data) == 0 {
		a.Changes, a.Cursor = catalog.Page(max(0, q.Cursor), pageEntryCount, r.config.Clock.Now())
		return nil
	}
	entries, err := decodeEntries(q.Data)
	if err != nil {
		return err
	}
	a.Ready = true
	a.Changes, err = catalog.ListRemovals(entries, r.config.Clock.Now())
	return err
}

func encodeEntries(entries [][]byte) (data []byte) {
	for _, entry := range entries {
		data = wire.AppendBytes(data, entry)
	}
	return data
}

func decodeEntries(data []byte) (entries [][]byte, _ error) {
	reader := wire.NewReader(data)
	for reader.Len() > 0 && reader.Err() == nil {
		entries = append(entries, reader.Bytes(math.MaxInt32))
	}
	return entries, reader.Err()
}

// resynchronization is one attempt of a shard's leader to make its catalog equal to main's. It holds one
// page at a time, and logs only differences, so a later attempt does not rewrite what this one has copied.
type resynchronization struct {
	router  *Router
	main    Group
	term    uint64
	catalog *policy.Catalog

	// firstResponse has the revision from which the mirror replays main's changes afterwards.
	firstResponse *answer
	// mainEntries is nil unless main runs a format 2 release.
	mainEntries *policy.EntrySet
	changeCount int
}

// resynchronizePolicies runs steps 1 to 4 of engine/policy/mirror.go.
func (r *Router) resynchronizePolicies(main Group, term uint64, catalog *policy.Catalog) error {
	s := resynchronization{router: r, main: main, term: term, catalog: catalog}
	start := time.Now()
	if err := s.removeStaleEntries(); err != nil {
		return err
	}
	if err := s.readPages(s.applyPage); err != nil {
		return err
	}
	if err := s.removeIfStale(catalog.ListPolicyEntries()); err != nil {
		return err
	}
	var b engine.Batch
	addMirror(&b, term, s.firstResponse.Revision, nil)
	if err := r.logMirrors(&b); err != nil {
		return err
	}
	slog.Info("resynchronized the policy catalog with main",
		"revision", s.firstResponse.Revision, "changes", s.changeCount, "duration", time.Since(start))
	return nil
}

func (s *resynchronization) callMain(q *question) (*answer, error) {
	if !s.router.Leads() {
		return nil, node.ErrNoLeader
	}
	response, err := call(s.main, q)
	if err == nil && s.firstResponse == nil {
		s.firstResponse = &answer{Revision: response.Revision}
	}
	return response, err
}

// readPages visits all of main's entries. If main's leader changes, it restarts at the first page.
func (s *resynchronization) readPages(visit func(entries [][]byte) error) error {
	var catalogID uint64
	for cursor := 0; ; {
		page, err := s.callMain(&question{Kind: askPolicyPage, Cursor: cursor})
		if err != nil {
			return err
		}
		if cursor != 0 && page.Token != catalogID {
			cursor = 0
			continue
		}
		if err := visit(page.Changes); err != nil || page.Cursor == 0 {
			return err
		}
		catalogID = page.Token
		cursor = page.Cursor
	}
}

func (s *resynchronization) applyPage(entries [][]byte) error {
	entries = s.catalog.DeleteUnchanged(entries, s.router.config.Clock.Now())
	// Only the first copy may pause: a shard that has a revision may be serving slots.
	if len(entries) >= pageEntryCount && s.catalog.Revision() == 0 {
		if err := s.waitForMemory(); err != nil {
			return err
		}
	}
	return s.logChanges(entries)
}

// waitForMemory blocks while a member of this shard is at its memory limit.
func (s *resynchronization) waitForMemory() error {
	const warningDelay = 5 * time.Second
	warningAt := time.Now().Add(warningDelay)
	for s.router.Pressure() == limiter.NoGrowth {
		if time.Now().After(warningAt) {
			assignmentCount, banCount := s.catalog.Counts()
			slog.Warn("paused copying the policy catalog of main at the memory limit: raise --max-memory",
				"assignments", assignmentCount, "bans", banCount)
			warningAt = time.Now().Add(time.Minute)
		}
		if !s.router.group.Sleep(idlePause) || !s.router.Leads() {
			return node.ErrNoLeader
		}
	}
	return nil
}

// removeStaleEntries removes the assignments and bans that main does not have.
func (s *resynchronization) removeStaleEntries() error {
	for cursor := 0; ; {
		entries, next := s.catalog.ScanEntries(cursor, pageEntryCount, s.router.config.Clock.Now())
		if err := s.removeIfStale(entries); err != nil || next == 0 {
			return err
		}
		cursor = next
	}
}

func (s *resynchronization) removeIfStale(entries [][]byte) error {
	if len(entries) == 0 {
		return nil
	}
	removals, err := s.fetchRemovals(entries)
	if err != nil {
		return err
	}
	return s.logChanges(removals)
}

func (s *resynchronization) fetchRemovals(entries [][]byte) ([][]byte, error) {
	if s.mainEntries == nil {
		response, err := s.callMain(&question{Kind: askPolicyPage, Data: encodeEntries(entries)})
		if err != nil {
			return nil, err
		}
		if response.Ready {
			return response.Changes, nil
		}
		s.mainEntries = new(policy.EntrySet)
		err = s.readPages(func(page [][]byte) error {
			if err := s.mainEntries.Add(page); err != nil {
				return err
			}
			return s.applyPage(page)
		})
		if err != nil {
			return nil, err
		}
	}
	return s.mainEntries.ListRemovals(entries)
}

// logChanges commits changes to this shard's log, without advancing the catalog's revision.
func (s *resynchronization) logChanges(changes [][]byte) error {
	for chunk := range slices.Chunk(changes, pageEntryCount) {
		var b engine.Batch
		for _, change := range chunk {
			addMirror(&b, s.term, s.catalog.Revision(), change)
		}
		if err := s.router.logMirrors(&b); err != nil {
			return err
		}
		s.changeCount += len(chunk)
	}
	return nil
}
