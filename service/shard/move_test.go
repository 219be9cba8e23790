package shard

import (
	"bytes"
	"fmt"
	"io"
	"math"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/clock"
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/node"
	"github.com/limitkv/limitkv/internal/slots"
)

const (
	testChunkBytes = 1024
	testKeyCount   = 1000
	// testStepLatency is the virtual time that a shard takes to log a step.
	testStepLatency = 5 * time.Millisecond
)

// migrationShard is a shard of one node, which is its own Member and the other shard's Remote.
type migrationShard struct {
	loneMember
	clusterID string
	router    *Router
	handler   atomic.Pointer[func([]byte) []byte]
	freeBytes atomic.Int64
	// intercept, if set, runs before each step of a migration. If it returns false, the step is lost.
	intercept atomic.Pointer[func(engine.SlotVerb) bool]
}

func (s *migrationShard) Execute(b *engine.Batch) {
	if b.Ops[0].Kind == limiter.Reshard {
		time.Sleep(testStepLatency)
		if intercept := s.intercept.Load(); intercept != nil && !(*intercept)(engine.SlotVerb(b.Ops[0].Change[0])) {
			b.PrepareResults()
			limiter.Fail(b.Results, limiter.Uncertain)
			return
		}
	}
	s.loneMember.Execute(b)
}

func (s *migrationShard) Status() node.Status {
	return node.Status{ClusterID: s.clusterID, Leader: "n1", Term: 1, Ready: true, Room: s.freeBytes.Load(), Version: s.engine.Version()}
}

func (s *migrationShard) AnswerWith(handler func([]byte) []byte) { s.handler.Store(&handler) }
func (s *migrationShard) Call(request []byte) ([]byte, error) {
	if handler := s.handler.Load(); handler != nil {
		return (*handler)(request), nil
	}
	return nil, node.ErrNoLeader
}
func (*migrationShard) Ask([]byte) [][]byte        { return nil }
func (*migrationShard) Pressure() limiter.Pressure { return limiter.Roomy }
func (*migrationShard) Close()                     {}

func (s *migrationShard) setIntercept(intercept func(engine.SlotVerb) bool) {
	s.intercept.Store(&intercept)
}

// migrationCluster has a source with testKeyCount keys in one slot, which the destination must take over.
type migrationCluster struct {
	t                   *testing.T
	source, destination *migrationShard
	tag                 string
}

func withMigrationCluster(t *testing.T, sourceFormat, destinationFormat format.Version, test func(*migrationCluster)) {
	synctest.Test(t, func(t *testing.T) {
		c := &migrationCluster{t: t, source: &migrationShard{clusterID: "c1"}, destination: &migrationShard{clusterID: "c2"}, tag: "{foo}"}
		c.source.engine = engine.NewAt(sourceFormat)
		c.destination.engine = engine.NewAt(destinationFormat)
		shards := map[string]*migrationShard{"c1": c.source, "c2": c.destination}
		for _, s := range shards {
			s.freeBytes.Store(math.MaxInt64)
			s.router = New(Config{
				Member: s, Clock: clock.New(s), RequestTimeout: testTimeout, MigrationChunkBytes: testChunkBytes,
				Connect: func(clusterID string, _ []string) Remote {
					if clusterID == "c1" {
						return c.source
					}
					return c.destination
				},
				Backup: func(*engine.Engine) (io.ReadCloser, error) { return io.NopCloser(new(bytes.Buffer)), nil },
			})
		}
		defer func() {
			for _, s := range shards {
				s.router.Stop()
			}
			for _, s := range shards {
				s.router.Wait()
			}
			time.Sleep(time.Minute) // Requests between the shards time out.
		}()
		for index := range testKeyCount {
			require.Equal(t, limiter.OK, c.chargeKey(index).Status)
		}
		test(c)
	})
}

func (c *migrationCluster) chargeKey(index int) limiter.Result {
	rule := limiter.Rule{Algorithm: limiter.Log, Window: limiter.Day, Limit: 1_000_000, Capacity: 1_000_000}
	b := engine.Batch{Ops: []limiter.Op{{Key: fmt.Append(nil, c.tag, index), Rule: rule, Cost: 1}}}
	c.source.router.Execute(&b)
	return b.Results[0]
}

func (c *migrationCluster) addDestination() {
	require.NoError(c.t, c.source.router.coordinator.add("second", "second:7001"))
}

func (c *migrationCluster) waitUntil(description string, condition func() bool) {
	c.t.Helper()
	for began := time.Now(); !condition(); time.Sleep(time.Millisecond) {
		require.Less(c.t, time.Since(began), time.Minute, "timed out waiting until %s", description)
	}
}

func (c *migrationCluster) waitUntilStaging() {
	c.waitUntil("chunks are staged", func() bool { return c.destination.engine.Ownership().CountStagedChunks() > 8 })
}

func (c *migrationCluster) isMigrating() bool { return c.source.router.current().Map.Move != nil }

// requireMigrated waits for the end of all migrations, and checks that each key was charged once before.
func (c *migrationCluster) requireMigrated() {
	c.t.Helper()
	c.waitUntil("the slots are balanced", func() bool { return len(c.source.router.current().Map.wantedMoves()) == 0 })
	require.True(c.t, c.destination.engine.Ownership().Owns(slots.Of([]byte(c.tag))))
	require.Equal(c.t, []slots.Range{slots.Part(0, 2)}, c.source.engine.Ownership().Ranges())
	for index := range testKeyCount {
		require.EqualValues(c.t, 1_000_000-2, c.chargeKey(index).Remaining, "key %d", index)
	}
}

// startWriter charges one more key every millisecond. stop checks that key's usage, and returns the longest latency.
func (c *migrationCluster) startWriter() (stop func() time.Duration) {
	var stopped atomic.Bool
	var writer sync.WaitGroup
	var chargeCount, failureCount int
	var maxLatency time.Duration
	writer.Go(func() {
		for ; !stopped.Load(); time.Sleep(time.Millisecond) {
			began := time.Now()
			if c.chargeKey(testKeyCount).Allowed {
				chargeCount++
			} else {
				failureCount++
			}
			maxLatency = max(maxLatency, time.Since(began))
		}
	})
	c.t.Cleanup(func() { stopped.Store(true) })
	return func() time.Duration {
		stopped.Store(true)
		writer.Wait()
		require.Zero(c.t, failureCount)
		require.EqualValues(c.t, 1_000_000-chargeCount-1, c.chargeKey(testKeyCount).Remaining)
		return maxLatency
	}
}

func TestMigration_SlotServesUntilCutover(t *testing.T) {
	withMigrationCluster(t, format.V3, format.V3, func(c *migrationCluster) {
		stopWriter := c.startWriter()
		c.addDestination()
		c.waitUntilStaging()
		c.requireMigrated()
		require.Less(c.t, stopWriter(), 5*testStepLatency)
	})
}

func TestMigration_UsesFormat2ProtocolIfEitherShardNeedsIt(t *testing.T) {
	withMigrationCluster(t, format.V2, format.V3, func(c *migrationCluster) {
		c.destination.setIntercept(func(verb engine.SlotVerb) bool { return verb < engine.ResetImport })
		stopWriter := c.startWriter()
		c.addDestination()
		c.requireMigrated()
		stopWriter()
	})
}

func TestMigration_BeginsAtFormat2AndEndsAtFormat3(t *testing.T) {
	withMigrationCluster(t, format.V2, format.V2, func(c *migrationCluster) {
		c.destination.setIntercept(func(verb engine.SlotVerb) bool { return verb != engine.Import })
		c.addDestination()
		c.waitUntil("the slot is frozen", func() bool { return !c.source.engine.Ownership().Owns(slots.Of([]byte(c.tag))) })
		for _, s := range []*migrationShard{c.source, c.destination} {
			s.writing.Lock()
			s.engine.Upgrade(format.V3)
			s.writing.Unlock()
		}
		c.requireMigrated()
	})
}

func TestMigration_RestartsAfterLostStep(t *testing.T) {
	for _, lostVerb := range []engine.SlotVerb{
		engine.ResetImport, engine.BeginExport, engine.ImportChunk, engine.FreezeExport, engine.ImportLastChunk, engine.ReleaseSlots,
	} {
		t.Run(fmt.Sprint("verb ", lostVerb), func(t *testing.T) {
			withMigrationCluster(t, format.V3, format.V3, func(c *migrationCluster) {
				var wasLost atomic.Bool
				for _, s := range []*migrationShard{c.source, c.destination} {
					// ReleaseSlots shares a batch with a Freeze.
					s.setIntercept(func(verb engine.SlotVerb) bool {
						matches := verb == lostVerb || lostVerb == engine.ReleaseSlots && verb == engine.Freeze
						return !matches || wasLost.Swap(true)
					})
				}
				stopWriter := c.startWriter()
				c.addDestination()
				c.requireMigrated()
				require.True(c.t, wasLost.Load())
				require.Less(c.t, stopWriter(), 2*idlePause, "a new attempt must unfreeze the slot before it copies")
			})
		})
	}
}

func TestMigration_IsCancelledWhenDestinationRunsOutOfMemory(t *testing.T) {
	withMigrationCluster(t, format.V3, format.V3, func(c *migrationCluster) {
		stopWriter := c.startWriter()
		c.addDestination()
		c.waitUntilStaging()
		c.destination.freeBytes.Store(testChunkBytes)
		c.waitUntil("the migration is cancelled", func() bool { return !c.isMigrating() })
		require.Less(c.t, stopWriter(), testStepLatency)
		require.Equal(c.t, []slots.Range{slots.All}, c.source.engine.Ownership().Ranges())
		c.destination.engine.Sweep(limiter.NoNewKeys, func() {})
		require.Zero(c.t, c.destination.engine.Records())

		c.destination.freeBytes.Store(math.MaxInt64)
		c.requireMigrated()
	})
}

func TestMigration_IsCancelledByHold(t *testing.T) {
	withMigrationCluster(t, format.V3, format.V3, func(c *migrationCluster) {
		c.destination.setIntercept(func(engine.SlotVerb) bool {
			time.Sleep(testTimeout / 10) // The migration outlasts the timeout of the hold.
			return true
		})
		c.addDestination()
		c.waitUntilStaging()
		_, err := c.source.router.coordinator.hold(false)
		require.NoError(c.t, err)
		require.Equal(c.t, []slots.Range{slots.All}, c.source.engine.Ownership().Ranges())
		c.requireMigrated()
	})
}

func (c *migrationCluster) requireBackup() {
	c.t.Helper()
	backup, err := c.source.router.Backup()
	require.NoError(c.t, err)
	require.NoError(c.t, backup.Close())
}

func (c *migrationCluster) destinationOwnsSlot() bool {
	return c.destination.engine.Ownership().Owns(slots.Of([]byte(c.tag)))
}

func TestMigration_CompletesBetweenFrequentBackups(t *testing.T) {
	const chunkLatency, backupInterval, maxBackupCount = 400 * time.Millisecond, 2 * holdFor, 10
	withMigrationCluster(t, format.V3, format.V3, func(c *migrationCluster) {
		c.destination.setIntercept(func(verb engine.SlotVerb) bool {
			if verb == engine.ImportChunk {
				time.Sleep(chunkLatency)
			}
			return true
		})
		c.addDestination()
		c.waitUntilStaging()
		backupCount := 0
		for ; !c.destinationOwnsSlot(); backupCount++ {
			require.Less(c.t, backupCount, maxBackupCount, "each backup restarts the copy")
			c.requireBackup()
			time.Sleep(backupInterval)
		}
		require.Greater(c.t, backupCount, 1, "the copy must outlast backupInterval")
		c.requireMigrated()
	})
}

func TestMigration_BackupDefersCutover(t *testing.T) {
	withMigrationCluster(t, format.V3, format.V3, func(c *migrationCluster) {
		stopWriter := c.startWriter()
		c.addDestination()
		c.waitUntilStaging()
		moveNumber := c.source.router.current().Map.Moves
		for range 4 {
			c.requireBackup()
			time.Sleep(holdFor / 2)
			require.Equal(c.t, []slots.Range{slots.All}, c.source.engine.Ownership().Ranges())
			require.False(c.t, c.destinationOwnsSlot())
		}
		c.waitUntil("the slot has migrated", c.destinationOwnsSlot)
		require.Equal(c.t, moveNumber, c.destination.engine.Ownership().LastMove())
		c.requireMigrated()
		require.Less(c.t, stopWriter(), 5*testStepLatency)
	})
}

// A new leader of the source does not know of the deferral. Both shards then hold the slot until the release.
func TestMigration_HoldDetectsCutoverAfterLostDeferral(t *testing.T) {
	withMigrationCluster(t, format.V3, format.V3, func(c *migrationCluster) {
		r := c.source.router
		c.addDestination()
		c.waitUntilStaging()
		before, err := r.coordinator.hold(true)
		require.NoError(c.t, err)
		var canRelease atomic.Bool
		c.source.setIntercept(func(verb engine.SlotVerb) bool { return verb != engine.Freeze || canRelease.Load() })
		r.migrator.mu.Lock()
		r.migrator.cutoverDeferredUntil = time.Time{}
		r.migrator.mu.Unlock()
		c.waitUntil("the destination has activated the slot", c.destinationOwnsSlot)
		_, err = r.coordinator.hold(true)
		require.ErrorIs(c.t, err, node.ErrNoLeader)

		canRelease.Store(true)
		after, err := r.coordinator.hold(true)
		require.NoError(c.t, err)
		require.Equal(c.t, before+1, after)
		c.requireMigrated()
	})
}

func TestMigration_ConvergesWhenWritesOutpaceCopy(t *testing.T) {
	withMigrationCluster(t, format.V3, format.V3, func(c *migrationCluster) {
		// Each chunk is accompanied by more dirty records than the dirty set can hold.
		c.destination.setIntercept(func(verb engine.SlotVerb) bool {
			var b engine.Batch
			for index := 0; verb == engine.ImportChunk && index < 3*testKeyCount; index++ {
				rule := limiter.Rule{Window: limiter.Day, Limit: 1000, Capacity: 1000}
				b.Ops = append(b.Ops, limiter.Op{Key: fmt.Append(nil, c.tag, "other", index), Rule: rule, Cost: 1})
			}
			c.source.loneMember.Execute(&b)
			return true
		})
		c.addDestination()
		c.requireMigrated()
		require.Equal(c.t, maxOverflowCount, c.source.router.migrator.attempt.overflowCount)
	})
}
