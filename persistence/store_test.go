package persistence

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"os"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/clock/clocktest"
	"github.com/limitkv/limitkv/internal/node"
)

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	os.Exit(m.Run())
}

const testLimit = 1_000_000

// Every charge is one group over three limiters, so they always have the same usage. The long
// key makes frames cross sectors and fill segments.
var testKeys = [][]byte{[]byte("short"), bytes.Repeat([]byte("long"), 250), []byte("log")}

func chargeOps(groups int) (ops []limiter.Op) {
	for range groups {
		for i, key := range testKeys {
			algorithm := []limiter.Algorithm{limiter.Fixed, limiter.Token, limiter.Log}[i]
			rule := limiter.Rule{Algorithm: algorithm, Window: limiter.Day, Limit: testLimit, Capacity: testLimit}
			ops = append(ops, limiter.Op{Kind: limiter.Check, Key: key, Rule: rule, Cost: 1, More: i < len(testKeys)-1})
		}
	}
	return ops
}

func charge(s *Store, groups int) limiter.Status {
	b := engine.Batch{Ops: chargeOps(groups)}
	s.Execute(&b, engine.Mode{At: clocktest.NewYear})
	return b.Results[0].Status
}

// charges returns how many charges e has, and fails if it has part of one.
func charges(t *testing.T, e *engine.Engine) int {
	var used [3]int
	for i, key := range testKeys {
		for _, usage := range e.Inspect(key, clocktest.NewYear) {
			used[i] = int(usage.Used)
		}
	}
	require.Equal(t, [3]int{used[0], used[0], used[0]}, used)
	return used[0]
}

func emptyDisk(t testing.TB) *disk {
	d := newDisk()
	_, err := createDirectory(d, node.Persistent, engine.New())
	require.NoError(t, err)
	return d
}

func open(t testing.TB, d *disk, syncAlways bool) *Store {
	s, err := OpenStore(d, Options{SyncAlways: syncAlways, Timeout: 2 * time.Second, Fatal: func(err error) { t.Error(err) }})
	require.NoError(t, err)
	d.stores.Store(&s.log.mu)
	return s
}

func recovered(t *testing.T, dir FS) int {
	e, err := Recover(dir)
	require.NoError(t, err)
	return charges(t, e)
}

// crash is a disk as a crash left it, and the least and most charges that it may have.
type crash struct {
	disk        *disk
	least, most int
}

// history is a workload's record of what it has asked for and been told.
type history struct {
	mu           sync.Mutex
	sent         int
	acknowledged []time.Time
}

func (h *history) acknowledgedBy(t time.Time) (n int) {
	for n < len(h.acknowledged) && !h.acknowledged[n].After(t) {
		n++
	}
	return n
}

// crashesOf runs a workload with compactions and restarts, and crashes it before every write and sync.
func crashesOf(t *testing.T, r *rand.Rand, syncAlways bool, each func(crash)) {
	d, h := emptyDisk(t), history{}
	var crashes []crash
	d.before = func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		durable := len(h.acknowledged)
		if !syncAlways {
			durable = h.acknowledgedBy(time.Now().Add(-time.Second))
		}
		crashes = append(crashes, crash{d.afterKill(), len(h.acknowledged), h.sent}, crash{d.afterPowerCut(r), durable, h.sent})
	}
	rounds := 14
	if testing.Short() {
		rounds = 3
	}
	for range 2 {
		s := open(t, d, syncAlways)
		for i := range rounds {
			groups := 1 + r.IntN(60)
			h.mu.Lock()
			h.sent += groups
			h.mu.Unlock()
			require.Equal(t, limiter.OK, charge(s, groups))
			h.mu.Lock()
			for range groups {
				h.acknowledged = append(h.acknowledged, time.Now())
			}
			h.mu.Unlock()
			synctest.Wait()
			time.Sleep(170 * time.Millisecond)
			synctest.Wait()
			if i%6 == 2 {
				_, err := s.compact()
				require.NoError(t, err)
			}
			for _, c := range crashes {
				each(c)
			}
			crashes = nil
		}
		require.NoError(t, s.Close())
	}
}

// requireLossesAreNoticed deletes, empties and cuts each segment, and then deletes them all. Each
// loss must stop the start, or else leave exactly the state that there was.
func requireLossesAreNoticed(t *testing.T, r *rand.Rand, d *disk) {
	whole, names := recovered(t, d), maps.Clone(d.names)
	noticed := func(what string) {
		if e, err := Recover(d); err == nil {
			require.Equal(t, whole, charges(t, e), what)
		} else {
			require.ErrorIs(t, err, ErrCorrupt, what)
		}
		d.names = maps.Clone(names)
	}
	numbers, err := segmentNumbers(d)
	require.NoError(t, err)
	for _, number := range numbers {
		name := segmentName(number)
		delete(d.names, name)
		noticed(name + " is deleted")
		used := bytes.TrimRight(names[name].data, "\x00")
		for _, size := range []int{0, r.IntN(len(used) + 1)} {
			d.names[name] = &diskFile{data: used[:size]}
			noticed(fmt.Sprintf("%s is cut at %d", name, size))
		}
	}
	for _, number := range numbers {
		delete(d.names, segmentName(number))
	}
	noticed("all segments are deleted")
}

func TestACrashAtEveryWriteAndSyncKeepsWhatWasPromised(t *testing.T) {
	for _, syncAlways := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			r := rand.New(rand.NewPCG(6, 6))
			count, forgetful := 0, 0
			crashesOf(t, r, syncAlways, func(c crash) {
				if count%7 == 0 {
					requireLossesAreNoticed(t, r, c.disk)
				}
				s := open(t, c.disk, true)
				kept := charges(t, s.engine)
				require.GreaterOrEqual(t, kept, c.least)
				require.LessOrEqual(t, kept, c.most)
				if count++; kept < c.most {
					forgetful++
				}
				// What was recovered is now durable, and what was dropped does not come back.
				require.Equal(t, limiter.OK, charge(s, 1))
				require.NoError(t, s.Close())
				require.Equal(t, kept+1, recovered(t, c.disk.afterPowerCut(r)))
			})
			t.Logf("fsync always=%v: %d crashes, of which %d dropped writes that were not synced", syncAlways, count, forgetful)
			require.Positive(t, forgetful)
		})
	}
}

func TestParallelBatchesAndCompactionsRecoverExactly(t *testing.T) {
	dir := osFS(t.TempDir())
	_, err := createDirectory(dir, node.Persistent, engine.New())
	require.NoError(t, err)
	s, err := OpenStore(dir, Options{Timeout: time.Minute, Fatal: func(err error) { t.Error(err) }})
	require.NoError(t, err)
	var workers sync.WaitGroup
	for range 8 {
		workers.Go(func() {
			for range 100 {
				if status := charge(s, 5); status != limiter.OK {
					t.Error(status)
				}
			}
		})
	}
	for range 3 {
		_, err := s.compact()
		require.NoError(t, err)
	}
	workers.Wait()
	require.NoError(t, s.Close())
	e, err := Recover(dir)
	require.NoError(t, err)
	require.Equal(t, 8*100*5, charges(t, e))
	require.Equal(t, s.engine.Digest(), e.Digest())
}

func TestAFullDiskRefusesChargesUntilThereIsRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := emptyDisk(t)
		s := open(t, d, false)
		d.full.Store(true)
		acknowledged := 0
		for ; charge(s, 10) == limiter.OK; acknowledged += 10 {
			synctest.Wait()
		}
		require.Equal(t, limiter.DiskRefused, charge(s, 10))
		require.Equal(t, acknowledged, charges(t, s.engine))
		require.Equal(t, acknowledged, recovered(t, d))

		peek := engine.Batch{Ops: chargeOps(1)[2:]}
		peek.Ops[0].Kind = limiter.Peek
		s.Execute(&peek, engine.Mode{At: clocktest.NewYear})
		require.EqualValues(t, testLimit-acknowledged, peek.Results[0].Remaining)

		d.full.Store(false)
		time.Sleep(retryEvery)
		synctest.Wait()
		require.Equal(t, limiter.OK, charge(s, 1))
		require.NoError(t, s.Close())
		require.Equal(t, acknowledged+1, recovered(t, d))
	})
}

func TestADiskThatFillsAfterTheDecisionIsUncertain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := emptyDisk(t)
		s := open(t, d, false)
		d.full.Store(true)
		const groups = 1000 // More than the spare segments hold.
		require.Equal(t, limiter.Uncertain, charge(s, groups))
		d.full.Store(false)
		time.Sleep(retryEvery)
		synctest.Wait()
		require.NoError(t, s.Close())
		require.Equal(t, groups, recovered(t, d))
	})
}

func TestAStalledDiskStopsAcknowledgementsWithinASecond(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := emptyDisk(t)
		s := open(t, d, false)
		resume := make(chan struct{})
		d.stalled.Store(&resume)
		began := time.Now()
		for charge(s, 1) == limiter.OK {
			require.Less(t, time.Since(began), time.Second)
			time.Sleep(90 * time.Millisecond)
		}
		require.Equal(t, limiter.DiskRefused, charge(s, 1))
		close(resume)
		time.Sleep(syncEvery)
		require.Equal(t, limiter.OK, charge(s, 1))
		require.NoError(t, s.Close())
	})
}

func TestAStartOnAFullDiskServesPeeksUntilThereIsRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := usedDisk(t)
		d.full.Store(true)
		s := open(t, d, false)
		require.Equal(t, limiter.DiskRefused, charge(s, 1))
		require.Equal(t, 4, charges(t, s.engine))
		d.full.Store(false)
		time.Sleep(retryEvery)
		synctest.Wait()
		require.Equal(t, limiter.OK, charge(s, 1))
		require.NoError(t, s.Close())
		require.Equal(t, 5, recovered(t, d))
	})
}

func TestABatchPausedBeforeTheLogHoldsNobodyPastTheTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := emptyDisk(t)
		s := open(t, d, false)
		paused := engine.Batch{Ops: chargeOps(1)}
		s.engine.Execute(&paused, engine.Mode{At: clocktest.NewYear, Journal: true})

		began := time.Now()
		var callers sync.WaitGroup
		for _, kind := range []limiter.Kind{limiter.Check, limiter.Check, limiter.Peek} {
			callers.Go(func() {
				b := engine.Batch{Ops: chargeOps(2)}
				if kind == limiter.Peek {
					b.Ops, b.Ops[5].Kind = b.Ops[5:], kind
				}
				s.Execute(&b, engine.Mode{At: clocktest.NewYear})
				assert.Equal(t, limiter.Uncertain, b.Results[0].Status)
				clear(b.Ops) // A connection reuses its ops as soon as it has replied.
			})
		}
		callers.Wait()
		require.Equal(t, s.log.timeout, time.Since(began))

		// Later callers are refused at once, however many syncs go by.
		time.Sleep(time.Minute)
		began = time.Now()
		require.Equal(t, limiter.DiskRefused, charge(s, 1))
		require.Zero(t, time.Since(began))

		require.True(t, s.log.commit(paused.Steps, s.engine.Sequence()))
		time.Sleep(syncEvery)
		synctest.Wait()
		require.Equal(t, limiter.OK, charge(s, 1))
		require.NoError(t, s.Close())
		require.Equal(t, 1+2+2+1, recovered(t, d))
	})
}

func TestTheWallOffsetOfEachWriteIsReplayed(t *testing.T) {
	d := emptyDisk(t)
	s := open(t, d, false)
	for i, offset := range []limiter.Micros{7 * limiter.Hour, -5 * limiter.Hour, 0, -limiter.Millisecond} {
		check := chargeOps(1)[0]
		check.Key, check.More = []byte{byte(i)}, false
		b := engine.Batch{Ops: []limiter.Op{{Kind: limiter.SetWallOffset, Offset: offset}, check}}
		s.Execute(&b, engine.Mode{At: clocktest.NewYear})
		require.True(t, b.Results[0].Allowed && b.Results[1].Allowed)
		for _, compact := range []bool{false, i == 1} {
			if compact {
				_, err := s.compact()
				require.NoError(t, err)
			}
			e, err := Recover(d)
			require.NoError(t, err)
			require.Equal(t, offset, e.WallOffset())
			require.Equal(t, s.engine.Digest(), e.Digest())
		}
	}
	require.NoError(t, s.Close())
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

func TestAFlushDuringABackupNeitherWaitsForItNorSpoilsIt(t *testing.T) {
	d := emptyDisk(t)
	s := open(t, d, false)
	const keys = 2 * SnapshotBufferBytes / limiter.MaxKeyBytes // The first write then comes in the middle of the scan.
	var b engine.Batch
	for i := range keys {
		op := chargeOps(1)[0]
		op.Key, op.More = fmt.Appendf(nil, "%0*d", limiter.MaxKeyBytes, i), false
		b.Ops = append(b.Ops, op)
	}
	s.Execute(&b, engine.Mode{At: clocktest.NewYear})
	before := s.engine.Digest()

	var backup bytes.Buffer
	_, err := WriteSnapshot(writerFunc(func(p []byte) (int, error) {
		flush := engine.Batch{Ops: []limiter.Op{{Kind: limiter.Flush}}}
		s.Execute(&flush, engine.Mode{At: clocktest.NewYear})
		require.Equal(t, limiter.OK, flush.Results[0].Status)
		require.Equal(t, limiter.OK, charge(s, 1))
		return backup.Write(p)
	}), s.engine.Cut(), nil)
	require.NoError(t, err)
	snapshot, err := ReadSnapshot(&backup)
	require.NoError(t, err)
	require.Equal(t, before, snapshot.Engine.Digest())
	require.NoError(t, s.Close())
	require.Equal(t, 1, recovered(t, d))
}

func TestWhereMsyncIsNotEnoughTheFileIsSyncedToo(t *testing.T) {
	s, err := createSegment(osFS(t.TempDir()), 0, minSegmentBytes)
	require.NoError(t, err)
	mapping := s.mapping.(*osMapping)
	mapping.msyncFlushesDrive = false
	require.NoError(t, mapping.Sync())
	require.NoError(t, mapping.file.Close())
	require.ErrorIs(t, mapping.Sync(), os.ErrClosed)
	require.ErrorIs(t, mapping.Close(), os.ErrClosed)
}

// usedPart returns a segment that was closed cleanly, without its zeros.
func usedPart(segment []byte) []byte {
	return segment[:binary.LittleEndian.Uint32(segment[markOffset:])]
}

// usedDisk has a snapshot and a log of small frames, closed cleanly.
func usedDisk(t testing.TB) *disk {
	d := emptyDisk(t)
	s := open(t, d, false)
	for i := range 4 {
		require.Equal(t, limiter.OK, charge(s, 1))
		if i == 1 {
			_, err := s.compact()
			require.NoError(t, err)
		}
	}
	require.NoError(t, s.Close())
	return d
}

func TestDamageToSyncedDataStopsTheStartAndChangesNothing(t *testing.T) {
	d := usedDisk(t)
	// The spares and the zeros go, which leaves only bytes that matter.
	segment := d.names[segmentName(0)]
	require.NoError(t, (&segmentList{dir: d}).trimTo([]listedSegment{{Number: 0, Bytes: len(usedPart(segment.data))}}))
	require.Equal(t, 4, recovered(t, d))
	d.before = func() { t.Error("a file was changed") }
	refused := func(what string) {
		_, err := OpenStore(d, Options{})
		require.Error(t, err, what)
	}
	for name, f := range d.names {
		whole := bytes.TrimSuffix(f.data, []byte("\n"))
		for i := 0; i < len(whole); i += 1 + i/40 {
			whole[i] ^= 0x10
			refused(fmt.Sprintf("byte %d of %s is wrong", i, name))
			whole[i] ^= 0x10
			f.data = whole[:i]
			refused(fmt.Sprintf("%s is cut at %d", name, i))
			f.data = whole
		}
	}
	d.names[snapshotName].data[len(snapshotMagic)]++
	_, err := OpenStore(d, Options{})
	require.ErrorContains(t, err, "format version 4 is newer")
}

func TestDamageBeforeTheFirstSyncIsNotTakenForATornTail(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := emptyDisk(t)
		s := open(t, d, false)
		for range 3 {
			require.Equal(t, limiter.OK, charge(s, 1))
		}
		killed := d.afterKill()
		require.NoError(t, s.Close())
		killed.names[segmentName(0)].data[1500]++
		_, err := Recover(killed)
		require.ErrorIs(t, err, ErrCorrupt)
	})
}
