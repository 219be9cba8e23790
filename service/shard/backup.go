package shard

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"time"
)

// A backup of several shards is their snapshots, one after another, the keeper's first. Each
// shard's leader writes its own to its disk while no slot moves, and then hands it out in pieces.

const (
	backupPieceBytes = 1 << 20
	// backupPause is how often a shard is asked whether its snapshot is ready.
	backupPause = 50 * time.Millisecond
	// backupPatience is how long a snapshot is kept after it was last asked for.
	backupPatience = 10 * time.Minute
	// maxStagedBackups bounds the disk that abandoned backups take.
	maxStagedBackups = 4
)

// Backup implements service.Shards.
func (r *Router) Backup() (io.ReadCloser, error) {
	if err := r.read(); err != nil {
		return nil, err
	}
	if err := convertToError(r.fencing.awaitFence()); err != nil {
		return nil, err
	}
	l := r.current()
	switch {
	case l == nil && r.Local().Ownership() == nil:
		return r.config.Backup(r.Local())
	case l == nil || !l.Map.complete():
		return nil, errIncomplete
	}
	var parts backupParts
	// A mismatch fails the backup only if atRest finds no migration that explains it.
	var mismatch error
	err := r.atRest(l, migrationRequest{DeferCutover: true}, func(l *layout, hold func()) error {
		_ = parts.Close() // It never fails.
		parts = nil
		for _, p := range l.places {
			// The slot map in the request fences a stale shard, which then responds with an error.
			response, err := call(p, &question{Kind: askDescription, Note: &note{Map: l.Map}})
			if err != nil {
				return fmt.Errorf("shard %s: %w", p.Name, err)
			}
			mismatch = checkListedSlots(p.shardEntry, &response.Description)
			if mismatch != nil {
				return nil //nolint:nilerr // atRest retries if a migration has ended, and otherwise mismatch is returned below.
			}
			parts = append(parts, &backupPart{place: p, token: rand.Uint64()})
		}
		for waiting := true; waiting; hold() {
			waiting = false
			for _, part := range parts {
				a, err := call(part.place, &question{Kind: askBackup, Token: part.token, Cursor: prepare})
				if err != nil {
					return fmt.Errorf("shard %s: %w", part.place.Name, err)
				}
				waiting = waiting || !a.Ready
			}
			if waiting && !r.group.Sleep(backupPause) {
				return errors.New("the server is stopping")
			}
		}
		return nil
	})
	if err := cmp.Or(err, mismatch); err != nil {
		return nil, errors.Join(err, parts.Close())
	}
	return &parts, nil
}

// checkListedSlots returns an error unless the shard described by d has the slots of entry. A backup
// restores only if its snapshots have each slot exactly once.
func checkListedSlots(entry *shardEntry, d *description) error {
	if d.Whole || !slices.Equal(d.Slots, entry.Slots) {
		return fmt.Errorf("shard %s has the slots %v, but the slot map lists %v", entry.Name, d.Slots, entry.Slots)
	}
	return nil
}

// A question about a backup has the number of the piece that it wants, or one of these.
const (
	prepare = -1
	discard = -2
)

type backupPart struct {
	place  *place
	token  uint64
	pieces int
	unread []byte
}

// backupParts reads the shards' snapshots in turn.
type backupParts []*backupPart

func (parts *backupParts) Read(into []byte) (int, error) {
	for len(*parts) > 0 {
		part := (*parts)[0]
		if len(part.unread) > 0 {
			n := copy(into, part.unread)
			part.unread = part.unread[n:]
			return n, nil
		}
		a, err := call(part.place, &question{Kind: askBackup, Token: part.token, Cursor: part.pieces})
		if err != nil {
			return 0, fmt.Errorf("shard %s: %w", part.place.Name, err)
		}
		part.unread = a.Data
		part.pieces++
		if len(a.Data) == 0 {
			part.discard()
			*parts = (*parts)[1:]
		}
	}
	return 0, io.EOF
}

func (parts *backupParts) Close() error {
	for _, part := range *parts {
		part.discard()
	}
	return nil
}

func (part *backupPart) discard() {
	_, _ = callIfUp(part.place, &question{Kind: askBackup, Token: part.token, Cursor: discard}) // It expires otherwise.
}

// stagedBackups is the snapshots that this node has written for backups, by their tokens.
type stagedBackups struct {
	mu      sync.Mutex
	byToken map[uint64]*stagedBackup
}

type stagedBackup struct {
	asked time.Time
	// done is set, with file or err, when the snapshot has been written.
	done bool
	file io.ReadCloser
	err  error
	// last is the piece before number next, since a question may come twice.
	last []byte
	next int
}

func (s *stagedBackups) serve(r *Router, q *question, a *answer) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	staged := s.byToken[q.Token]
	switch {
	case q.Cursor == discard:
		s.drop(func(b *stagedBackup) bool { return b == staged })
		return nil
	case staged == nil && q.Cursor != prepare:
		return errors.New("it has a new leader: take the backup again")
	case staged == nil && len(s.byToken) >= maxStagedBackups:
		return errors.New("too many backups are being taken")
	case staged == nil:
		staged = s.stage(r, q.Token)
	}
	staged.asked, a.Ready = time.Now(), staged.done
	if q.Cursor == prepare || !staged.done || staged.err != nil {
		return staged.err
	}
	if q.Cursor == staged.next {
		staged.last, staged.err = io.ReadAll(io.LimitReader(staged.file, backupPieceBytes))
		staged.next++
	}
	a.Data = staged.last
	return staged.err
}

// stage starts writing a snapshot. Its caller holds the mutex.
func (s *stagedBackups) stage(r *Router, token uint64) *stagedBackup {
	if s.byToken == nil {
		s.byToken = map[uint64]*stagedBackup{}
	}
	staged := &stagedBackup{}
	s.byToken[token] = staged
	r.group.Go(func() {
		var file io.ReadCloser
		err := r.read()
		if err == nil {
			file, err = r.config.Backup(r.Local())
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		staged.done, staged.file, staged.err = true, file, err
	})
	return staged
}

func (s *stagedBackups) expire(now time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.drop(func(b *stagedBackup) bool { return now.Sub(b.asked) > backupPatience })
}

// drop removes finished snapshots. One that is still being written is left to expire.
func (s *stagedBackups) drop(unwanted func(*stagedBackup) bool) {
	maps.DeleteFunc(s.byToken, func(_ uint64, b *stagedBackup) bool {
		gone := b.done && unwanted(b)
		if gone && b.file != nil {
			_ = b.file.Close() // It was only read.
		}
		return gone
	})
}
