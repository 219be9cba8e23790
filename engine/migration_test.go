package engine_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/slots"
)

// testMigration executes the steps of a streamed migration between two engines.
type testMigration struct {
	t                         testing.TB
	source, destination       *engine.Engine
	slots                     slots.Range
	move, attempt, chunkCount uint64
	exporter                  *engine.Exporter
	// afterDestinationStep, if set, receives each step that requireOutcome has applied to the destination.
	afterDestinationStep func(engine.SlotChange)
}

func newTestMigration(t testing.TB, r slots.Range) *testMigration {
	m := &testMigration{t: t, source: engine.New(), destination: emptyShard(t, epoch), slots: r, move: 1}
	m.source.Advance(epoch)
	return m
}

func (m *testMigration) buildStep(verb engine.SlotVerb, chunk []byte) engine.SlotChange {
	return engine.SlotChange{Verb: verb, Move: m.move, Slots: m.slots, To: 7, Attempt: m.attempt, ChunkIndex: m.chunkCount, Records: chunk}
}

func (m *testMigration) requireOutcome(expected engine.StreamOutcome, e *engine.Engine, step engine.SlotChange) engine.StreamResult {
	m.t.Helper()
	actual := reshard(e, step)
	require.Equal(m.t, limiter.OK, actual.Status)
	require.Equal(m.t, expected, engine.DecodeStreamResult(actual).Outcome)
	if e == m.destination && m.afterDestinationStep != nil {
		m.afterDestinationStep(step)
	}
	return engine.DecodeStreamResult(actual)
}

func (m *testMigration) beginAttempt(chunkBytes int) {
	m.chunkCount = 0
	m.attempt = m.requireOutcome(engine.StreamApplied, m.destination, m.buildStep(engine.ResetImport, nil)).Attempt
	m.requireOutcome(engine.StreamApplied, m.source, m.buildStep(engine.BeginExport, nil))
	m.exporter = m.source.StartExport(m.slots, chunkBytes)
}

// sendChunk sends the next chunk twice, as after a lost response. It uses verbIfCaughtUp if no write remains.
func (m *testMigration) sendChunk(verbIfCaughtUp engine.SlotVerb) (size int, caughtUp bool) {
	chunk, caughtUp, err := m.exporter.NextChunk(0)
	require.NoError(m.t, err)
	step := m.buildStep(engine.ImportChunk, chunk)
	if caughtUp {
		step.Verb = verbIfCaughtUp
	}
	m.requireOutcome(engine.StreamApplied, m.destination, step)
	require.Equal(m.t, limiter.OK, reshard(m.destination, step).Status)
	m.chunkCount++
	return len(chunk), caughtUp
}

func (m *testMigration) freezeSource() {
	m.requireOutcome(engine.StreamApplied, m.source, m.buildStep(engine.FreezeExport, nil))
}

// cutOver returns the number of bytes that were sent while the slots were frozen.
func (m *testMigration) cutOver() (frozenBytes int) {
	m.freezeSource()
	for caughtUp := false; !caughtUp; {
		var size int
		size, caughtUp = m.sendChunk(engine.ImportLastChunk)
		frozenBytes += size
	}
	m.exporter.Close()
	require.Equal(m.t, applied, reshard(m.source, m.buildStep(engine.ReleaseSlots, nil)))
	return frozenBytes
}

// digestRecords returns a digest of the records that e serves, without its ownership.
func digestRecords(t testing.TB, e *engine.Engine) uint64 {
	restricted := reload(t, e)
	restricted.Restrict(slots.All)
	return restricted.Digest()
}

// The reference engine never migrates. The shards' clocks differ by a multiple of every window.
func TestMigration_MatchesReferenceEngine(t *testing.T) {
	t.Parallel()
	p := smallFigures
	p.tokenRefunds = true
	p.limiters, p.ids = 8, 24
	p.minCount, p.maxCount, p.maxCost = 10, 200, 3
	p.minWindow, p.maxWindow, p.pace = limiter.Minute, limiter.Minute, 300
	for seed := range rounds(8) {
		g, reference, m := newGenerator(p, uint64(seed)), engine.New(), newTestMigration(t, slots.All)
		sourceOffset, destinationOffset := micros(0), pick(g, 0, 400*limiter.Day, limiter.Hour)
		for now := epoch; m.move <= 12; now = g.later(now, result{}) {
			m.source.Advance(now + sourceOffset)
			m.destination.Advance(now + destinationOffset)
			ops := g.next(now)
			if ops[0].Kind != limiter.SetWallOffset {
				expected := execute(reference, engine.Mode{At: now}, ops...)
				require.Equal(t, expected, execute(m.source, engine.Mode{At: now + sourceOffset}, ops...), "seed %d: %s", seed, describe(ops))
			}
			switch action := g.IntN(200); {
			case m.exporter == nil || ops[0].Kind == limiter.Flush || action == 0:
				if g.oneIn(2) {
					m.source.PlanMove(slots.All, 1)
				}
				m.beginAttempt(pick(g, 400, 1000))
			case action == 1:
				m.freezeSource()
				m.source = reload(t, m.source)
				m.beginAttempt(400)
			case action == 2:
				m.destination = reload(t, m.destination)
			case action == 3:
				pick(g, m.source, m.destination).Sweep(limiter.NoGrowth, noRest)
			case action < 7:
				m.cutOver()
				require.Empty(t, allKeys(m.source, 0))
				m = &testMigration{t: t, source: m.destination, destination: m.source, slots: slots.All, move: m.move + 1}
				sourceOffset, destinationOffset = destinationOffset, sourceOffset
			case action < 80:
				m.sendChunk(engine.ImportChunk)
			}
		}
	}
}

// largeSlotWriters each return a random write to the slot of the hash tag "t". Writes before the
// migration, whose index is below largeSlotSize, only add records or elements.
var largeSlotWriters = map[string]func(random *rand.Rand, index int) op{
	"keys": func(random *rand.Rand, index int) op {
		if index >= largeSlotSize && random.IntN(4) == 0 {
			return reset(fmt.Sprint("{t}", random.IntN(index)))
		}
		return check(fmt.Sprint("{t}", random.IntN(index+1)), slowRule(limiter.Token, 100), 1)
	},
	"IDs": func(random *rand.Rand, index int) op {
		r := slowRule(limiter.Fixed, 1<<30)
		if index >= largeSlotSize && random.IntN(2) == 0 {
			return settle("{t}", r, fmt.Sprint(random.IntN(index)), 1)
		}
		return withID(check("{t}", r, 2), fmt.Sprint(index), limiter.Hour)
	},
	"pool": func(random *rand.Rand, index int) op {
		duration := micros(1+random.IntN(20_000)) * limiter.Millisecond
		switch {
		case index < largeSlotSize || random.IntN(3) == 0:
			return acquire("{t}", 1<<30, fmt.Sprint(index), duration)
		case random.IntN(2) == 0:
			return acquire("{t}", 1<<30, fmt.Sprint(random.IntN(index)), duration)
		default:
			return release("{t}", fmt.Sprint(random.IntN(index)))
		}
	},
	"log": func(random *rand.Rand, index int) op {
		r := newRule(limiter.Log, 1<<30, 4*limiter.Second)
		switch action := random.IntN(6); {
		case index < largeSlotSize && index%50 != 0:
			return check("{t}", r, 2)
		case index < largeSlotSize || action < 4:
			return withID(check("{t}", r, 2), fmt.Sprint(index), limiter.Hour)
		case action == 4:
			return settle("{t}", r, fmt.Sprint(random.IntN(index/50)*50), uint64(random.IntN(4)))
		default:
			return adjustBy("{t}", r, -int64(random.IntN(100)+1))
		}
	},
}

const largeSlotSize = 10_000

func TestMigration_LargeSlotUsesBoundedChunksAndShortCutover(t *testing.T) {
	const chunkBytes, writesPerChunk, maxRecordBytes = 2048, 10, 100
	for name, nextWrite := range largeSlotWriters {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			m, random, writeCount := newTestMigration(t, slotOf("t")), rand.New(rand.NewPCG(1, 2)), 0
			applyWrites := func(count int) {
				for range count {
					now := m.source.Now() + micros(random.IntN(3))*300
					m.destination.Advance(now)
					require.NotEqual(t, limiter.Moved, executeAt(m.source, now, nextWrite(random, writeCount)).Status)
					writeCount++
				}
			}
			applyWrites(largeSlotSize)
			m.beginAttempt(chunkBytes)
			for caughtUp := false; !caughtUp; applyWrites(writesPerChunk) {
				var size int
				size, caughtUp = m.sendChunk(engine.ImportChunk)
				require.LessOrEqual(t, size, chunkBytes+2*maxRecordBytes)
				require.Less(t, m.chunkCount, uint64(1000), "the migration does not converge")
			}
			require.Greater(t, m.chunkCount, uint64(20))
			expected := digestRecords(t, m.source)
			require.Less(t, m.cutOver(), chunkBytes)
			require.Equal(t, expected, digestRecords(t, m.destination))
		})
	}
}

func TestMigration_ExportsConcurrentlyWithWritesAndSweeps(t *testing.T) {
	t.Parallel()
	m, random := newTestMigration(t, slotOf("t")), rand.New(rand.NewPCG(3, 4))
	applyWrites := func(first, count int) {
		for index := first; index < first+count; index++ {
			for _, name := range []string{"keys", "IDs", "pool"} {
				executeAt(m.source, epoch, largeSlotWriters[name](random, index))
			}
		}
	}
	applyWrites(0, 3000)
	m.beginAttempt(32 << 10)
	var background sync.WaitGroup
	background.Go(func() { applyWrites(largeSlotSize, 3000) })
	background.Go(func() { m.source.Sweep(limiter.NoGrowth, noRest) })
	for range 200 {
		m.sendChunk(engine.ImportChunk)
	}
	background.Wait()
	expected := digestRecords(t, m.source)
	m.cutOver()
	require.Equal(t, expected, digestRecords(t, m.destination))
}

// The destination stages a limiter after one reset, and then an ID from after the next reset.
func TestMigration_KeepsStagedIDOfLaterGeneration(t *testing.T) {
	m, r := newTestMigration(t, slotOf(hotKey)), slowRule(limiter.Fixed, 9)
	charge := withID(check(hotKey, r, 1), "id", limiter.Hour)
	execute(m.source, atEpoch, charge, reset(hotKey), charge)
	m.beginAttempt(20)
	m.sendChunk(engine.ImportChunk)
	execute(m.source, atEpoch, reset(hotKey), charge)
	// A second export has the ID in its second chunk, and the current limiter in its first.
	m.exporter = m.source.StartExport(m.slots, 20)
	limiterChunk, _, err := m.exporter.NextChunk(0)
	require.NoError(t, err)
	m.sendChunk(engine.ImportChunk)
	require.Equal(t, 2, m.destination.Records())
	m.destination.Sweep(limiter.NoGrowth, noRest)
	m.destination.SweepShardOfID(new(engine.Batch), hotKey, "id")
	require.Equal(t, m.destination.Digest(), m.destination.Cut().Digest())
	m.destination = reload(t, m.destination)
	m.requireOutcome(engine.StreamApplied, m.destination, m.buildStep(engine.ImportLastChunk, limiterChunk))
	require.Equal(t, digestRecords(t, m.source), digestRecords(t, m.destination))
}

func TestMigration_FencesEarlierAttempts(t *testing.T) {
	m, charge := newTestMigration(t, slotOf(hotKey)), check(hotKey, slowRule(limiter.Token, 5), 1)
	executeAt(m.source, epoch, charge)
	m.beginAttempt(1000)
	m.sendChunk(engine.ImportChunk)
	m.freezeSource()
	m.requireOutcome(engine.StreamApplied, m.source, m.buildStep(engine.BeginExport, nil))
	require.Equal(t, limiter.Moved, executeAt(m.source, 0, charge).Status, "a duplicate BeginExport must not unfreeze")

	emptyChunk, stale := engine.AppendChunkHeader(nil, epoch, epoch, 0), *m
	m.beginAttempt(1000)
	m.source, m.destination = reload(t, m.source), reload(t, m.destination)
	m.requireOutcome(engine.StreamSuperseded, m.destination, stale.buildStep(engine.ImportLastChunk, emptyChunk))
	m.requireOutcome(engine.StreamSuperseded, m.source, stale.buildStep(engine.FreezeExport, nil))
	require.Equal(t, rejected, reshard(m.destination, m.buildStep(engine.Activate, nil)), "a format 2 step must not activate")
	_, _, err := stale.exporter.NextChunk(0)
	require.Error(t, err)
	require.True(t, executeAt(m.source, 0, reset(hotKey)).Allowed)

	m.beginAttempt(1000)
	skipping := m.buildStep(engine.ImportLastChunk, emptyChunk)
	skipping.ChunkIndex++
	require.Equal(t, rejected, reshard(m.destination, skipping))
	m.cutOver()
	m.requireOutcome(engine.StreamCompleted, m.destination, m.buildStep(engine.ResetImport, nil))
	m.requireOutcome(engine.StreamCompleted, m.destination, m.buildStep(engine.CancelMove, nil))
	m.requireOutcome(engine.StreamCompleted, m.source, m.buildStep(engine.BeginExport, nil))
	require.EqualValues(t, 4, executeAt(m.destination, 0, charge).Remaining, "the first attempt's record must be discarded")
}

func TestMigration_CancellationIsPermanent(t *testing.T) {
	m, charge := newTestMigration(t, slotOf(hotKey)), check(hotKey, slowRule(limiter.Token, 5), 1)
	executeAt(m.source, epoch, charge)
	m.beginAttempt(1000)
	m.sendChunk(engine.ImportChunk)
	m.freezeSource()
	for _, e := range []*engine.Engine{m.destination, m.source} {
		m.requireOutcome(engine.StreamApplied, e, m.buildStep(engine.CancelMove, nil))
		reloaded := reload(t, e)
		for verb := engine.ResetImport; verb <= engine.CancelMove; verb++ {
			m.requireOutcome(engine.StreamCancelled, reloaded, m.buildStep(verb, nil))
		}
		require.Equal(t, repeated, reshard(e, m.buildStep(engine.Freeze, nil)))
		require.Equal(t, rejected, reshard(e, m.buildStep(engine.Activate, nil)))
		require.Equal(t, rejected, reshard(e, m.buildStep(engine.ReleaseSlots, nil)))
	}
	require.EqualValues(t, 3, executeAt(m.source, 0, charge).Remaining)
	m.destination.Sweep(limiter.NoNewKeys, noRest)
	require.Zero(t, m.destination.Records())

	m.move++
	m.beginAttempt(1000)
	m.cutOver()
	require.EqualValues(t, 2, executeAt(m.destination, 0, charge).Remaining)
}

func TestMigration_FlushEndsAttempt(t *testing.T) {
	m := newTestMigration(t, slots.All)
	m.beginAttempt(1000)
	m.sendChunk(engine.ImportChunk)
	executeAt(m.destination, 0, op{Kind: limiter.Flush})
	emptyChunk := engine.AppendChunkHeader(nil, epoch, epoch, 0)
	m.requireOutcome(engine.StreamSuperseded, m.destination, m.buildStep(engine.ImportLastChunk, emptyChunk))
	executeAt(m.source, 0, op{Kind: limiter.Flush})
	_, _, err := m.exporter.NextChunk(0)
	require.Error(t, err)
}

func TestMigration_LastChunkWaitsForDestinationClock(t *testing.T) {
	m := newTestMigration(t, slots.All)
	m.beginAttempt(1000)
	m.sendChunk(engine.ImportChunk)
	last := m.buildStep(engine.ImportLastChunk, engine.AppendChunkHeader(nil, epoch+5, epoch+5, 0))
	require.EqualValues(t, 5, m.requireOutcome(engine.StreamTooEarly, m.destination, last).RetryAfter)
	m.destination.Advance(epoch + 5)
	full := execute(m.destination, engine.Mode{Pressure: limiter.NoGrowth}, op{Kind: limiter.Reshard, Change: last.Append(nil)})
	require.Equal(t, limiter.OutOfMemory, full[0].Status)
	m.requireOutcome(engine.StreamApplied, m.destination, last)
}

func TestMigration_DirtySetIsBounded(t *testing.T) {
	m := newTestMigration(t, slotOf("t"))
	m.beginAttempt(100)
	m.sendChunk(engine.ImportChunk)
	for index := range 200 {
		executeAt(m.source, epoch, check(fmt.Sprint("{t}", index), slowRule(limiter.Token, 5), 1))
	}
	_, _, err := m.exporter.NextChunk(0)
	require.ErrorIs(t, err, engine.ErrDirtySetOverflow)
}

func TestMigration_ScansSlotThatExceedsIndex(t *testing.T) {
	t.Parallel()
	const keyCount = 70_000
	m := newTestMigration(t, slotOf("t"))
	source := caller{e: m.source}
	for index := range keyCount {
		source.do(atEpoch, check(fmt.Sprint("{t}", index), slowRule(limiter.Fixed, 5), 1))
	}
	_, bytes := m.source.PlanMove(m.slots, 1)
	require.Greater(t, bytes, 20*keyCount)
	m.beginAttempt(128 << 10)
	m.cutOver()
	require.Equal(t, keyCount, m.destination.Records())
}

func TestMigration_ReleasesIndexAndExporter(t *testing.T) {
	m := newTestMigration(t, slots.All)
	m.source.PlanMove(m.slots, 1)
	m.beginAttempt(1000)
	m.cutOver()
	require.True(t, m.source.HoldsMigrationState(), "the next migration can use the index")
	m.source.EndMoves()
	require.False(t, m.source.HoldsMigrationState())

	m.destination.PlanMove(m.slots, 1)
	m.destination.Advance(epoch + limiter.Minute)
	m.destination.Sweep(limiter.Roomy, noRest)
	require.False(t, m.destination.HoldsMigrationState(), "the sweep frees an unused index")
}

func TestMigration_RequiresFormat3(t *testing.T) {
	e := engine.NewAt(format.V2)
	for verb := engine.ResetImport; verb <= engine.CancelMove; verb++ {
		require.Equal(t, rejected, reshard(e, engine.SlotChange{Verb: verb, Move: 1, Attempt: 1, Slots: slots.All}))
	}
	require.Nil(t, e.Ownership())
}

func FuzzImportChunk(f *testing.F) {
	samples(func(_ []op, _ []result, e *engine.Engine) {
		exporter := e.StartExport(slots.All, 200)
		defer exporter.Close()
		first, _, _ := exporter.NextChunk(0) // Only writes or a flush can cause an error.
		second, _, _ := exporter.NextChunk(0)
		f.Add(first, second)
	})
	f.Fuzz(func(t *testing.T, first, second []byte) {
		m := newTestMigration(t, slots.All)
		m.beginAttempt(1000)
		results := []result{reshard(m.destination, m.buildStep(engine.ImportChunk, first))}
		m.chunkCount++
		results = append(results, reshard(m.destination, m.buildStep(engine.ImportLastChunk, second)))
		for _, key := range allKeys(m.destination, 0) {
			for _, usage := range m.destination.Inspect([]byte(key), 0) {
				results = slices.Concat(results, execute(m.destination, atEpoch, exercise(key, &usage)...))
			}
		}
		requireSound(t, m.destination, results)
	})
}

// The pool is written before the scan reaches it, so its transfer starts from the dirty set.
func TestMigration_ScanIsIncompleteDuringFirstTransferOfDirtyPool(t *testing.T) {
	const chunkBytes, leaseCount = 256, 2000
	m := newTestMigration(t, slotOf("t"))
	for index := range leaseCount {
		executeAt(m.source, epoch, acquire("{t}", 1<<30, fmt.Sprint(index), limiter.Hour))
	}
	m.source.PlanMove(m.slots, 1)
	m.beginAttempt(chunkBytes)
	executeAt(m.source, epoch, release("{t}", "0"))
	for !m.exporter.ScanComplete() {
		m.sendChunk(engine.ImportChunk)
	}
	expected := digestRecords(t, m.source)
	require.Less(t, m.cutOver(), chunkBytes)
	require.Equal(t, expected, digestRecords(t, m.destination))
}

// A chunk with a lower latency than the first has times that the destination's clock has not reached.
func TestMigration_StagedFutureBucketHasOneDigest(t *testing.T) {
	m, r := newTestMigration(t, slotOf(hotKey)), slowRule(limiter.Token, 5)
	executeAt(m.source, epoch, check(hotKey, r, 1))
	m.beginAttempt(1000)
	m.sendChunk(engine.ImportChunk)
	// The changed limit stores the staged record unpacked, and a replica that loads a snapshot packs it.
	executeAt(m.source, epoch+limiter.Millisecond, check(hotKey, slowRule(limiter.Token, 9), 1))
	m.sendChunk(engine.ImportChunk)
	require.Equal(t, m.destination.Digest(), reload(t, m.destination).Digest())

	m.destination.Advance(m.source.Now())
	expected := digestRecords(t, m.source)
	m.cutOver()
	require.Equal(t, expected, digestRecords(t, m.destination))
}

// Chunks arrive with varying latency. One replica of the destination restarts from snapshots.
func TestMigration_ReplicasMatchUnderVaryingLatency(t *testing.T) {
	t.Parallel()
	p := smallFigures
	p.tokenRefunds = true
	p.limiters, p.ids = 8, 24
	p.minCount, p.maxCount, p.maxCost = 10, 200, 3
	p.minWindow, p.maxWindow, p.pace = limiter.Minute, limiter.Minute, 300
	for seed := range rounds(8) {
		g, m, replica := newGenerator(p, uint64(seed)), newTestMigration(t, slots.All), emptyShard(t, epoch)
		m.afterDestinationStep = func(step engine.SlotChange) {
			replica.Advance(m.destination.Now())
			reshard(replica, step)
			if g.oneIn(2) {
				replica = reload(t, replica)
			}
			require.Equal(t, m.destination.Digest(), replica.Digest(), "seed %d, chunk %d", seed, m.chunkCount)
		}
		m.beginAttempt(400)
		m.sendChunk(engine.ImportChunk)
		for now := epoch; m.chunkCount < 60; now = g.later(now, result{}) {
			m.source.Advance(now)
			if ops := g.next(now); ops[0].Kind != limiter.SetWallOffset && ops[0].Kind != limiter.Flush {
				execute(m.source, engine.Mode{At: now}, ops...)
			}
			if g.oneIn(3) {
				m.destination.Advance(now - micros(g.IntN(1000))*limiter.Millisecond)
				m.sendChunk(engine.ImportChunk)
			}
		}
		m.destination.Advance(m.source.Now())
		expected := digestRecords(t, m.source)
		m.cutOver()
		require.Equal(t, expected, digestRecords(t, m.destination), "seed %d", seed)
	}
}
