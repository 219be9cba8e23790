package shard

import (
	"cmp"
	"fmt"
	"log/slog"
	"time"

	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/node"
)

const (
	// defaultMoveRecords is the size of one migration, and so what a failed attempt repeats. A slot
	// with more records migrates by itself.
	defaultMoveRecords = 4096
	// outOfMemoryBackoff is the pause after a migration that was cancelled because its destination was full.
	outOfMemoryBackoff = 15 * time.Second
	// holdFor is how long no move begins after a backup or a flush has asked for that.
	holdFor = 3 * time.Second
)

// pollMigration asks the source for the status of the map's migration, and starts it if necessary.
// Only a format 3 metadata shard cancels, because a 4319acb leader could not record that outcome.
func (c *coordinator) pollMigration(m *slotMap) (migrationStatus, error) {
	r := c.router
	source := m.shard(m.Move.From)
	canCancel := r.Local().Version() >= format.V3
	mustCancel := time.Now().UnixNano() < r.migrator.cancelUntil.Load() || c.isBackingOff()
	request := migrationRequest{AcceptsStatus: true, Cancel: canCancel && mustCancel}
	response, err := call(r.groupOf(source), &question{Kind: askMove, Note: &note{Map: *m}, Migration: request})
	if err == nil && response.Migration == migrationOutOfMemory {
		r.migrator.retryAt = time.Now().Add(outOfMemoryBackoff)
		err = errDestinationFull
	}
	if err != nil {
		return 0, fmt.Errorf("from %s to %s: %w", source.Name, m.shard(m.Move.To).Name, err)
	}
	return response.Migration, nil
}

func (c *coordinator) isBackingOff() bool { return time.Now().Before(c.router.migrator.retryAt) }

// endMove removes the migration from the map. The slots change their owner only if it has completed.
func (m *slotMap) endMove(status migrationStatus) {
	if status == migrationCompleted {
		m.finishMove()
	}
	m.Move = nil
}

// advance polls the map's migration, if it has one. Once that has ended, it writes the outcome and the next migration.
func (c *coordinator) advance(m *slotMap) (progress bool, err error) {
	after := m.next()
	var status migrationStatus
	if m.Move != nil {
		status, err = c.pollMigration(m)
		if err != nil || status == migrationInProgress {
			return err == nil, err
		}
		after.endMove(status)
		if status == migrationCancelled {
			slog.Info("a slot migration was cancelled, and will be planned again", "slots", m.Move.Slots)
		}
	}
	next, planErr := c.plan(after)
	emptied := after.dropEmptied()
	if m.Move == nil && next == nil && !emptied {
		return false, planErr
	}
	err = c.change(func(now *slotMap) (bool, error) {
		if now.Moves != m.Moves || (now.Move == nil) != (m.Move == nil) {
			return false, errRejected
		}
		if now.Move != nil {
			now.endMove(status)
		}
		now.dropEmptied()
		// A shard that was added or removed meanwhile changes what should move next.
		if next != nil && now.Version == after.Version && !c.held() {
			now.Move = next
			now.Moves++
		}
		return true, nil
	})
	if err == nil && len(after.wantedMoves()) == 0 {
		slog.Info("every shard has its share of the slots", "shards", len(after.Shards))
	}
	return true, err
}

// plan returns the next move, or nil if none is wanted or can be made now.
func (c *coordinator) plan(m *slotMap) (_ *move, err error) {
	if c.held() || c.isBackingOff() {
		return nil, nil
	}
	r := c.router
	for _, wanted := range m.wantedMoves() {
		from, to := m.shard(wanted.From), m.shard(wanted.To)
		var planned, described *answer
		request := question{Kind: askPlan, Slots: wanted.Slots, Count: cmp.Or(r.config.MoveRecords, defaultMoveRecords)}
		if planned, err = callIfUp(r.groupOf(from), &request); err != nil {
			return nil, fmt.Errorf("shard %s: %w", from.Name, err)
		}
		switch described, err = callIfUp(r.groupOf(to), &question{Kind: askDescription}); {
		case err != nil:
			err = fmt.Errorf("shard %s: %w", to.Name, err)
		case described.Description.Room <= addHeadroom(int64(planned.Bytes)):
			err = fmt.Errorf("shard %s has no room for more slots: raise its --max-memory, or remove it", to.Name)
		case described.Description.Revision >= to.Revision:
			wanted.Slots = planned.Slots
			return &wanted, nil
		}
	}
	return nil, err
}

// addHeadroom returns the free memory that a destination needs for records of an estimated size:
// a quarter more for the unused capacity of its tables, and reserveBytes unless the migration is small.
func addHeadroom(bytes int64) int64 { return bytes + min(bytes, bytes/4+reserveBytes) }

func (c *coordinator) held() bool { return time.Now().UnixNano() < c.heldUntil.Load() }

// countEndedMoves returns the number of migrations that have completed or were cancelled.
func (m *slotMap) countEndedMoves() uint64 {
	if m.Move != nil {
		return m.Moves - 1
	}
	return m.Moves
}

// hold starts no migration for holdFor, and waits until the one in progress has ended or, if canDefer is set, has
// deferred its cutover. It returns countEndedMoves: if that is the same at a later hold, no slot changed its owner in between.
func (c *coordinator) hold(canDefer bool) (endedMoveCount uint64, err error) {
	r := c.router
	for began := time.Now(); time.Since(began) < r.config.RequestTimeout; {
		c.heldUntil.Store(time.Now().Add(holdFor).UnixNano())
		if err := r.read(); err != nil {
			return 0, err
		}
		if m := c.stored(); m != nil {
			if m.Move == nil {
				return m.countEndedMoves(), nil
			}
			if canDefer && c.tryDeferCutover(m) {
				return m.countEndedMoves(), nil
			}
			r.migrator.cancelUntil.Store(c.heldUntil.Load())
		}
		if !r.group.Sleep(idlePause / 10) {
			break
		}
	}
	return 0, node.ErrNoLeader
}

// tryDeferCutover reports whether the source of the migration in m still serves the slots, and has deferred the cutover.
func (c *coordinator) tryDeferCutover(m *slotMap) bool {
	if m.getFormatVersion() < format.V3 {
		return false
	}
	request := question{Kind: askMove, Note: &note{Map: *m}, Migration: migrationRequest{DeferCutover: true}}
	response, err := call(c.router.groupOf(m.shard(m.Move.From)), &request)
	return err == nil && response.Migration == migrationDeferred
}
