package shard

// Slot migration.
//
// The coordinator (rebalance.go) writes a migration into the slot map and polls the source's leader,
// which executes it in the background. The source serves the slots while their records are copied,
// and freezes them only for the last chunk. One attempt has these steps, each a log entry:
//
//	destination   ResetImport       discards staged records; allocates the attempt number
//	source        BeginExport       records that number; unfreezes the slots
//	destination   ImportChunk...    stages the chunks of an engine.Exporter: one scan of the slots, mixed
//	                                with the records written since, and diffs of large logs and pools
//	source        FreezeExport      requests for the slots now wait at their routers
//	destination   ImportLastChunk   stages the last writes, and serves the slots
//	source        ReleaseSlots      the sweep then frees the records
//
// The Exporter is not replicated. After any failure, such as a leader change on the source, the next
// poll starts a new attempt from the first step. CancelMove, on the destination and then on the
// source, ends a migration with the slots at the source. The coordinator requests it when the
// destination runs out of memory, and for a flush. A backup only defers the freeze, so that the copy
// keeps its progress. It cancels a migration that has already begun to cut over.
//
// Invariants:
//
//  1. At most one shard serves a slot. The destination activates only in an attempt for which the
//     source has frozen. The source unfreezes only after the destination, without having activated,
//     has logged a later attempt or CancelMove, and so refuses every chunk of that attempt.
//  2. Every step names its migration and attempt, and a chunk also its index. A shard ignores a step
//     that it has applied or that a later one supersedes. Resends and former leaders change nothing.
//  3. The destination activates exactly the source's state at the freeze. The last chunk is read after
//     the freeze is applied on the exporting replica, and all chunks apply in order to empty slots. A
//     Flush on either shard ends the attempt.
//  4. All chunks of an attempt are shifted to the destination's clock by one offset, which never
//     shortens a duration. Activation waits until the shifted time of the freeze has been reached.
//  5. Memory is bounded. One chunk is in flight. The source adds the names of the dirty records, up to
//     64 chunks' worth, and the tree nodes that were replaced in a large log or pool since it was last
//     sent. The destination holds only the records, and the attempt ends before it would refuse requests.
//  6. A migration converges. The scan gets at least a quarter of each chunk, and the slots are frozen
//     at most maxCatchUpChunks after it, or after the last backup. If writes outpace the copy in
//     maxOverflowCount attempts, the next one freezes the slots before it copies them.
//  7. A migration completes or is cancelled, never both: the destination's log decides which. The
//     slot map changes only after the source has logged the same outcome.
//
// If either shard is at format 2, migrateFrozen runs the protocol of that format. Both protocols
// share the progress in each shard's log, so a migration that began with one can end with the other.

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/node"
)

const (
	// defaultChunkBytes takes the destination some milliseconds to apply, during which its other slots wait.
	defaultChunkBytes = 128 << 10
	// maxCatchUpChunks is the number of chunks after the scan at which the slots are frozen even if writes remain.
	maxCatchUpChunks = 64
	// maxOverflowCount is the number of attempts that may fail with engine.ErrDirtySetOverflow.
	maxOverflowCount = 3
	// slowChunkDuration is the latency of a chunk above which an overflow is attributed to an outage, and not counted.
	slowChunkDuration = 500 * time.Millisecond
	// reserveBytes is the free memory that a large migration leaves on the destination. It covers
	// what arrives between two measurements.
	reserveBytes = 4 << 20
	// A new attempt waits for the sweep to free discarded records, at this rate and for at most
	// maxSweepWait. Otherwise its first chunk would delete them, and delay the destination's log.
	sweepBytesPerSecond = 4 << 20
	maxSweepWait        = 5 * time.Second
	// maxClockWait bounds the wait of invariant 4. A longer one means that a clock has stepped.
	maxClockWait = time.Second
	// pollTimeout is how long askMove waits for the outcome, and so how soon a migration can be
	// cancelled. A format 2 coordinator logs a timeout as an error, and gets legacyPollTimeout.
	pollTimeout       = 200 * time.Millisecond
	legacyPollTimeout = 5 * time.Second
)

// migrationRequest holds the options of an askMove request. A format 2 metadata shard sends the zero value.
type migrationRequest struct {
	// AcceptsStatus is set if the sender reads the migrationStatus of the response.
	AcceptsStatus bool
	// Cancel requests that the migration be cancelled, unless the destination already serves the slots.
	Cancel bool
	// DeferCutover requests only that the slots stay unfrozen for holdFor. It needs format 3 on every shard.
	// In an askHold request, it means that a migration in that state need not be cancelled.
	DeferCutover bool
}

// migrationStatus is the response to askMove. A 4319acb source always sends the zero value.
type migrationStatus uint8

const (
	migrationCompleted migrationStatus = iota
	migrationInProgress
	migrationCancelled
	// migrationOutOfMemory means that the attempt has ended because the destination is short of memory.
	migrationOutOfMemory
	// migrationDeferred grants DeferCutover, and proves that the destination has not activated the slots.
	migrationDeferred
)

var (
	errMigrationInProgress = errors.New("the slot migration is in progress")
	errMigrationCancelled  = errors.New("the slot migration was cancelled")
	errDestinationFull     = errors.New("the destination has too little free memory for the slots: raise its --max-memory, or remove it")
	errAttemptSuperseded   = errors.New("a later attempt or migration has superseded this attempt")
	// errStepObsolete means that the destination has activated the slots, or the source has released them.
	errStepObsolete = errors.New("the shard has already completed its part of the slot migration")
)

// migrator is a node's volatile state for migrations. The zero value is ready to use.
type migrator struct {
	// mu guards attempt, the latest one that this node has started as the source's leader, and
	// cutoverDeferredUntil, before which no streamed attempt freezes its slots.
	mu                   sync.Mutex
	attempt              *migrationAttempt
	cutoverDeferredUntil time.Time

	// retryAt belongs to coordinator.run, which plans no migration before it.
	retryAt time.Time
	// cancelUntil is the time, in Unix nanoseconds, until which the coordinator cancels a migration for a hold.
	cancelUntil atomic.Int64
}

// migrationAttempt is one execution of the steps. Only its goroutine writes to it until done is closed.
type migrationAttempt struct {
	router     *Router
	note       *note
	chunkBytes int
	// overflowCount is carried over from the previous attempt at the same migration.
	overflowCount int

	number, chunkCount uint64
	lastChunkDuration  time.Duration

	done chan struct{}
	err  error
	// reported is guarded by migrator.mu, and is set once a response has carried err.
	reported bool
	// isCuttingOver is guarded by migrator.mu, and is set before the attempt freezes the slots.
	isCuttingOver bool
}

// moveStep returns a step of the migration in progress.
func (m *slotMap) moveStep(verb engine.SlotVerb, records []byte) engine.SlotChange {
	return engine.SlotChange{Verb: verb, Move: m.Moves, Slots: m.Move.Slots, To: uint32(m.Move.To), Records: records}
}

// migrate handles askMove for the migration in n, of which this shard is the source.
func (r *Router) migrate(n *note, request migrationRequest) (migrationStatus, error) {
	if n == nil || n.Map.Move == nil {
		return 0, errors.New("the slot map has no migration")
	}
	if request.DeferCutover {
		return r.deferCutover(&n.Map)
	}
	err := r.awaitMigration(n, request)
	switch {
	case !request.AcceptsStatus:
		return migrationCompleted, err
	case errors.Is(err, errMigrationInProgress):
		return migrationInProgress, nil
	case errors.Is(err, errMigrationCancelled):
		return migrationCancelled, nil
	case errors.Is(err, errDestinationFull):
		return migrationOutOfMemory, nil
	default:
		return migrationCompleted, err
	}
}

// deferCutover returns migrationDeferred, or migrationInProgress if the cutover has already begun. The
// deferral is volatile, so a backup relies only on the response to the request that follows its snapshots.
func (r *Router) deferCutover(m *slotMap) (migrationStatus, error) {
	r.migrator.mu.Lock()
	r.migrator.cutoverDeferredUntil = time.Now().Add(holdFor)
	a := r.migrator.attempt
	isCuttingOver := a != nil && a.note.Map.Moves == m.Moves && a.isCuttingOver
	r.migrator.mu.Unlock()
	source, status := r.Read()
	if status != limiter.OK {
		return 0, node.ErrNoLeader
	}
	// By invariant 1, the source never serves the slots again in a migration whose destination has activated them.
	ownership := source.Ownership()
	if isCuttingOver || ownership == nil || ownership.LastMove() > m.Moves || !ownership.OwnsAll(m.Move.Slots) {
		return migrationInProgress, nil
	}
	return migrationDeferred, nil
}

// awaitMigration returns nil once the migration has completed.
func (r *Router) awaitMigration(n *note, request migrationRequest) error {
	if request.Cancel {
		a := r.newAttempt(n)
		canStream, err := a.announceMigration()
		if err == nil && canStream {
			err = a.cancelMigration()
		}
		if err != nil && !errors.Is(err, errStepObsolete) {
			return err
		}
	}
	a, err := r.joinAttempt(n)
	if err != nil {
		return err
	}
	timeout := legacyPollTimeout
	if request.AcceptsStatus {
		timeout = pollTimeout
	}
	select {
	case <-a.done:
	case <-time.After(timeout):
		return errMigrationInProgress
	}
	r.migrator.mu.Lock()
	defer r.migrator.mu.Unlock()
	a.reported = true
	return a.err
}

func (r *Router) newAttempt(n *note) *migrationAttempt {
	return &migrationAttempt{
		router: r, note: n, chunkBytes: cmp.Or(r.config.MigrationChunkBytes, defaultChunkBytes), done: make(chan struct{}),
	}
}

// getDestination looks the connection up on each use, which keeps it open during a long attempt.
func (a *migrationAttempt) getDestination() Group {
	return a.router.remote(a.note.Map.shard(a.note.Map.Move.To))
}

// joinAttempt returns the attempt at the migration in n whose outcome has not been reported, or starts one.
func (r *Router) joinAttempt(n *note) (*migrationAttempt, error) {
	r.migrator.mu.Lock()
	defer r.migrator.mu.Unlock()
	previous := r.migrator.attempt
	isSameMigration := previous != nil && previous.note.Map.Moves == n.Map.Moves
	switch {
	case r.group.Context().Err() != nil:
		return nil, node.ErrNoLeader
	case isSameMigration && !previous.reported:
		return previous, nil
	case previous != nil && !previous.reported && previous.note.Map.Moves > n.Map.Moves:
		return nil, fmt.Errorf("migration %d: %w", n.Map.Moves, errAttemptSuperseded)
	}
	a := r.newAttempt(n)
	if isSameMigration {
		a.overflowCount = previous.overflowCount
	}
	r.migrator.attempt = a
	r.group.Go(func() {
		defer close(a.done)
		a.err = a.executeSteps()
	})
	return a, nil
}

// announceMigration stores the slot map on both shards, and reports whether both are at format 3.
// A router that gets Moved can then ask for the destination, and a metadata shard that is recovered
// from a survivor can learn of the migration.
func (a *migrationAttempt) announceMigration() (canStream bool, err error) {
	if err := a.router.storeMap(&a.note.Map); err != nil {
		return false, err
	}
	response, err := call(a.getDestination(), &question{Kind: askDescription, Note: a.note})
	if err != nil {
		return false, err
	}
	return min(a.router.Local().Version(), response.Description.Format) >= format.V3, nil
}

func (a *migrationAttempt) executeSteps() error {
	r, m := a.router, &a.note.Map
	canStream, err := a.announceMigration()
	switch {
	case err != nil:
		return err
	case canStream:
		err = a.streamSlots()
	default:
		err = a.migrateFrozen()
	}
	switch {
	case errors.Is(err, errMigrationCancelled):
		return a.cancelMigration() // An earlier leader may have cancelled on one shard only.
	case errors.Is(err, engine.ErrDirtySetOverflow) && a.lastChunkDuration < slowChunkDuration:
		a.overflowCount++
		return err
	case err != nil && !errors.Is(err, errStepObsolete):
		return err
	}
	// The Freeze takes effect only on a source that was recovered from an earlier state.
	if err := reshard(r.Member, m.moveStep(engine.Freeze, nil), m.moveStep(engine.ReleaseSlots, nil)); err != nil {
		return err
	}
	after := m.next()
	after.finishMove()
	if after.surplus(after.shard(m.Move.From)) <= 0 {
		r.Local().EndMoves()
	}
	return nil
}

// applyStep has a shard log a step of this attempt. Every outcome but StreamApplied and StreamTooEarly is an error.
func (a *migrationAttempt) applyStep(shard Group, verb engine.SlotVerb, chunk []byte) (engine.StreamResult, error) {
	change := a.note.Map.moveStep(verb, chunk)
	change.Attempt = a.number
	change.ChunkIndex = a.chunkCount
	batch := engine.Batch{Ops: []limiter.Op{{Kind: limiter.Reshard, Change: change.Append(nil)}}}
	shard.Execute(&batch)
	result := engine.DecodeStreamResult(batch.Results[0])
	var err error
	switch status := batch.Results[0].Status; {
	case status == limiter.OutOfMemory:
		err = errDestinationFull
	case status == limiter.Rejected:
		err = errRejected
	case status != limiter.OK:
		err = node.ErrNoLeader
	case result.Outcome == engine.StreamSuperseded:
		err = errAttemptSuperseded
	case result.Outcome == engine.StreamCompleted:
		err = errStepObsolete
	case result.Outcome == engine.StreamCancelled:
		err = errMigrationCancelled
	default:
		return result, nil
	}
	return result, fmt.Errorf("migration %d, attempt %d, verb %d, chunk %d: %w", change.Move, a.number, verb, a.chunkCount, err)
}

// cancelMigration returns errMigrationCancelled if it succeeds, and errStepObsolete if the destination has activated.
func (a *migrationAttempt) cancelMigration() error {
	// A destination that was recovered from an earlier state may not know that it has activated.
	source, status := a.router.Read()
	if status != limiter.OK {
		return node.ErrNoLeader
	}
	if !source.Ownership().Holds(a.note.Map.Move.Slots) {
		return errStepObsolete
	}
	for _, shard := range []Group{a.getDestination(), a.router.Member} {
		if _, err := a.applyStep(shard, engine.CancelMove, nil); err != nil && !errors.Is(err, errMigrationCancelled) {
			return err
		}
	}
	a.router.Local().EndMoves() // The next plan needs a new estimate of the slots' memory.
	return errMigrationCancelled
}

// streamSlots returns nil or errStepObsolete once the destination serves the slots.
func (a *migrationAttempt) streamSlots() error {
	r := a.router
	a.number = r.Local().Ownership().GetAttempt(a.note.Map.Moves)
	reset, err := a.applyStep(a.getDestination(), engine.ResetImport, nil)
	if err != nil {
		return err
	}
	a.number = reset.Attempt
	_, err = a.applyStep(r.Member, engine.BeginExport, nil)
	if errors.Is(err, errStepObsolete) {
		// The source has released the slots, so the destination was recovered from an earlier state. They start empty.
		now := r.config.Clock.Now()
		return a.sendChunk(engine.ImportLastChunk, engine.AppendChunkHeader(nil, now, now, r.Local().WallOffset()))
	}
	if err != nil {
		return err
	}
	if reset.DiscardedChunks > 0 {
		discardedSeconds := float64(reset.DiscardedChunks) * float64(a.chunkBytes) / sweepBytesPerSecond
		r.group.Sleep(time.Duration(min(discardedSeconds, maxSweepWait.Seconds()) * float64(time.Second)))
	}

	if a.overflowCount >= maxOverflowCount {
		slog.Warn("writes to the migrating slots outpace the copy, so the slots are frozen until it ends", "slots", a.note.Map.Move.Slots)
	}
	source := r.Local()
	exporter := source.StartExport(a.note.Map.Move.Slots, a.chunkBytes)
	defer exporter.Close()
	for {
		if err := a.copyWhileServing(exporter); err != nil {
			return err
		}
		if a.tryBeginCutover() {
			return a.cutOver(source, exporter)
		}
		if !r.group.Sleep(idlePause) {
			return node.ErrNoLeader
		}
	}
}

// tryBeginCutover reports false while the cutover is deferred.
func (a *migrationAttempt) tryBeginCutover() bool {
	state := &a.router.migrator
	state.mu.Lock()
	defer state.mu.Unlock()
	a.isCuttingOver = !time.Now().Before(state.cutoverDeferredUntil)
	return a.isCuttingOver
}

// copyWhileServing sends chunks until few enough writes remain for a cutover.
func (a *migrationAttempt) copyWhileServing(exporter *engine.Exporter) error {
	if a.overflowCount >= maxOverflowCount {
		return nil
	}
	for catchUpCount := 0; catchUpCount < maxCatchUpChunks; {
		chunk, caughtUp, err := exporter.NextChunk(a.router.config.Clock.Now())
		if err == nil {
			err = a.sendChunk(engine.ImportChunk, chunk)
		}
		if err != nil || caughtUp {
			return err
		}
		if exporter.ScanComplete() {
			catchUpCount++
		}
	}
	return nil
}

// cutOver freezes the slots, sends the remaining chunks, and activates the destination.
func (a *migrationAttempt) cutOver(source *engine.Engine, exporter *engine.Exporter) error {
	r := a.router
	if _, err := a.applyStep(r.Member, engine.FreezeExport, nil); errors.Is(err, errStepObsolete) {
		return errAttemptSuperseded
	} else if err != nil {
		return err
	}
	// A replica that installs a snapshot gets a new engine, whose writes the exporter does not see.
	if current, status := r.Read(); status != limiter.OK || current != source {
		return node.ErrNoLeader
	}
	for {
		chunk, caughtUp, err := exporter.NextChunk(r.config.Clock.Now())
		switch {
		case err != nil:
			return err
		case caughtUp:
			return a.sendChunk(engine.ImportLastChunk, chunk)
		}
		if err := a.sendChunk(engine.ImportChunk, chunk); err != nil {
			return err
		}
	}
}

func (a *migrationAttempt) sendChunk(verb engine.SlotVerb, chunk []byte) error {
	r := a.router
	if r.group.Context().Err() != nil || !r.Leads() {
		return node.ErrNoLeader
	}
	began := time.Now()
	if err := a.checkCapacity(); err != nil {
		return err
	}
	result, err := a.applyStep(a.getDestination(), verb, chunk)
	for err == nil && result.Outcome == engine.StreamTooEarly {
		wait := time.Duration(result.RetryAfter) * time.Microsecond
		if time.Since(began)+wait > maxClockWait || !r.group.Sleep(wait) {
			return fmt.Errorf("the destination's clock has fallen %v behind the source's during the migration", wait)
		}
		result, err = a.applyStep(a.getDestination(), verb, chunk)
	}
	a.chunkCount++
	a.lastChunkDuration = time.Since(began)
	return err
}

// checkCapacity returns errDestinationFull if another chunk could make the destination refuse
// requests. The first chunks are covered by the coordinator's estimate.
func (a *migrationAttempt) checkCapacity() error {
	const uncheckedChunks = 4
	requiredBytes := min(int64(a.chunkCount)*int64(a.chunkBytes), reserveBytes)
	// Status costs no request, but reports 0 free bytes while it has no recent report.
	if a.chunkCount < uncheckedChunks || a.getDestination().Status().Room > requiredBytes {
		return nil
	}
	response, err := call(a.getDestination(), &question{Kind: askDescription})
	if err == nil && response.Description.Room <= requiredBytes {
		return errDestinationFull
	}
	return err
}

// importBytes is how much of a format 2 migration goes in one entry of the destination's log.
const importBytes = 1 << 20

// migrateFrozen is the format 2 protocol, up to the activation: it freezes the slots, and then
// exports them at once. Any leader can repeat it from its start.
func (a *migrationAttempt) migrateFrozen() error {
	r, m := a.router, &a.note.Map
	if err := reshard(r.Member, m.moveStep(engine.Freeze, nil)); err != nil {
		return err
	}
	frozen, status := r.Read()
	if status != limiter.OK {
		return node.ErrNoLeader
	}
	var imports []engine.SlotChange
	batchBytes := 0
	for _, records := range frozen.Export(m.Move.Slots, r.config.Clock.Now()) {
		if batchBytes >= importBytes {
			if err := reshard(a.getDestination(), imports...); err != nil {
				return err
			}
			imports = nil
			batchBytes = 0
		}
		imports = append(imports, m.moveStep(engine.Import, records))
		batchBytes += len(records)
	}
	return reshard(a.getDestination(), append(imports, m.moveStep(engine.Activate, nil))...)
}
