package raftstore

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/persistence"
)

func entryOf(index uint64, size int) *raft.Log {
	return &raft.Log{Index: index, Term: uint64(size), Data: bytes.Repeat([]byte{byte(index%255) + 1}, size)}
}

func segmentsOf(s *Store) *segmentLog { return s.Database.(*database).segments.Load() }

func segmentFiles(t *testing.T, path string) []string {
	files, err := filepath.Glob(filepath.Join(path, logName, "*"))
	require.NoError(t, err)
	return files
}

func openError(t *testing.T, path string) (err error) {
	claim(t, path, func(dir *persistence.Directory) {
		var s *Store
		if s, err = Open(dir); err == nil {
			require.NoError(t, s.Close())
		}
	})
	return err
}

// requireLog compares a store with entries that are in order.
func requireLog(t *testing.T, s *Store, want []*raft.Log) {
	t.Helper()
	first, firstErr := s.FirstIndex()
	last, lastErr := s.LastIndex()
	require.NoError(t, errors.Join(firstErr, lastErr))
	if len(want) == 0 {
		require.Zero(t, first+last)
		return
	}
	require.Equal(t, []uint64{want[0].Index, want[len(want)-1].Index}, []uint64{first, last})
	for index := first - 1; index <= last+1; index++ {
		var got raft.Log
		err := s.GetLog(index, &got)
		if len(want) == 0 || want[0].Index != index {
			require.ErrorIs(t, err, raft.ErrLogNotFound, index)
			continue
		}
		require.NoError(t, err, index)
		require.True(t, got.Index == index && got.Term == want[0].Term && bytes.Equal(got.Data, want[0].Data), index)
		want = want[1:]
	}
}

func TestTheLogIsAListThroughTrimsConflictsGapsRestartsAndTheChangeOfFormat(t *testing.T) {
	for seed := range uint64(3) {
		random, path := rand.New(rand.NewPCG(seed, 0)), t.TempDir()
		var want []*raft.Log
		next := uint64(2)
		for run := range 4 {
			withStore(t, path, func(s *Store) {
				requireLog(t, s, want)
				for step := range 20 {
					if run == 0 && step == 10 {
						require.NoError(t, s.RaiseFormat(format.V2))
					}
					switch choice := random.IntN(8); {
					case choice == 0 && len(want) > 0:
						at := random.IntN(len(want))
						require.NoError(t, s.DeleteRange(want[0].Index, want[at].Index))
						want = want[at+1:]
					case choice == 1 && len(want) > 0:
						at := random.IntN(len(want))
						require.NoError(t, s.DeleteRange(want[at].Index, want[len(want)-1].Index))
						want, next = want[:at], want[at].Index
					case choice == 2:
						next += 3
					default:
						start := len(want)
						for range 1 + random.IntN(3) {
							want, next = append(want, entryOf(next, random.IntN(16<<10))), next+1
						}
						require.NoError(t, s.StoreLogs(want[start:]))
					}
					requireLog(t, s, want)
				}
			})
		}
	}
}

func TestAnAppendSyncsOnceAndIsRepeatedAfterAFailure(t *testing.T) {
	path, want := t.TempDir(), []*raft.Log{entryOf(1, 10), entryOf(2, 20)}
	withStore(t, path, func(s *Store) {
		require.NoError(t, s.RaiseFormat(format.V2))
		segmentsOf(s).sync = func(*os.File) error { return syscall.ENOSPC }
		require.ErrorIs(t, s.Database.StoreLogs(want), syscall.ENOSPC)
		requireLog(t, s, nil)

		syncs := 0
		segmentsOf(s).sync = func(file *os.File) error { syncs++; return syncData(file) }
		votes, err := os.ReadFile(filepath.Join(path, databaseName))
		require.NoError(t, err)
		require.NoError(t, s.StoreLogs(want))
		require.Equal(t, 1, syncs)
		after, err := os.ReadFile(filepath.Join(path, databaseName))
		require.NoError(t, err)
		require.True(t, bytes.Equal(votes, after), "bbolt takes no part")
	})
	withStore(t, path, func(s *Store) { requireLog(t, s, want) })
}

// twoAppends makes a log with two frames, and returns its entries, its file and where the second frame lies.
func twoAppends(t *testing.T, path string) (entries []*raft.Log, file string, start, end int) {
	entries = []*raft.Log{entryOf(1, 700), entryOf(2, 600), entryOf(3, 900)}
	withStore(t, path, func(s *Store) {
		require.NoError(t, s.RaiseFormat(format.V2))
		require.NoError(t, s.StoreLogs(entries[:1]))
		start = segmentsOf(s).used
		require.NoError(t, s.StoreLogs(entries[1:]))
		end = segmentsOf(s).used
	})
	return entries, segmentFiles(t, path)[0], start, end
}

func TestAPowerCutLosesAllOfTheLastAppendWhicheverSectorsReachedTheDisk(t *testing.T) {
	path := t.TempDir()
	entries, file, start, end := twoAppends(t, path)
	whole, err := os.ReadFile(file)
	require.NoError(t, err)
	first := start / sectorBytes
	sectors := (end-1)/sectorBytes - first + 1
	for missing := 1; missing < 1<<sectors; missing++ {
		data := bytes.Clone(whole)
		for i := range sectors {
			if missing>>i&1 == 1 {
				clear(data[max(start, (first+i)*sectorBytes) : (first+i+1)*sectorBytes])
			}
		}
		require.NoError(t, os.WriteFile(file, data, 0o600))
		shorter := entryOf(2, 1)
		withStore(t, path, func(s *Store) {
			requireLog(t, s, entries[:1])
			require.NoError(t, s.StoreLog(shorter))
		})
		withStore(t, path, func(s *Store) { requireLog(t, s, []*raft.Log{entries[0], shorter}) })
	}
}

func TestDamageThatNoCrashExplainsIsRefused(t *testing.T) {
	path := t.TempDir()
	_, file, start, end := twoAppends(t, path)
	whole, err := os.ReadFile(file)
	require.NoError(t, err)
	for name, damage := range map[string]func([]byte) []byte{
		"a changed earlier frame": func(data []byte) []byte { data[start-20]++; return data },
		"a changed last frame":    func(data []byte) []byte { data[end-20]++; return data },
		"a changed last length":   func(data []byte) []byte { data[start+2]++; return data },
		"a zeroed earlier frame":  func(data []byte) []byte { clear(data[segmentHeadBytes:start]); return data },
		"cut between frames":      func(data []byte) []byte { return data[:start] },
		"emptied":                 func([]byte) []byte { return nil },
	} {
		require.NoError(t, os.WriteFile(file, damage(bytes.Clone(whole)), 0o600))
		require.ErrorIs(t, openError(t, path), persistence.ErrCorrupt, name)
	}
	require.NoError(t, os.RemoveAll(filepath.Dir(file)))
	require.ErrorContains(t, openError(t, path), "is gone")
}

func directoryBytes(t *testing.T, path string) (size int64) {
	claim(t, path, func(dir *persistence.Directory) {
		dir.Measure()
		size = dir.Bytes()
	})
	return size
}

func TestRoomComesBackAfterABurstAndNoSegmentCanGoMissing(t *testing.T) {
	const entries, entryBytes = 160, 64 << 10
	path := t.TempDir()
	withStore(t, path, func(s *Store) {
		for index := uint64(1); index <= entries; index++ {
			if index == entries/4 {
				require.NoError(t, s.RaiseFormat(format.V2))
			}
			require.NoError(t, s.StoreLog(entryOf(index, entryBytes)))
		}
		require.Eventually(t, func() bool { return len(segmentFiles(t, path)) > 1 }, time.Minute, time.Millisecond)
	})
	require.Greater(t, directoryBytes(t, path), int64(entries*entryBytes))
	for _, file := range segmentFiles(t, path) {
		require.NoError(t, os.Rename(file, file+".away"))
		require.ErrorContains(t, openError(t, path), filepath.Base(file)+" is gone")
		require.NoError(t, os.Rename(file+".away", file))
	}

	last, oldest := entryOf(entries+1, 1), segmentFiles(t, path)[0]
	withStore(t, path, func(s *Store) {
		require.NoError(t, s.StoreLog(last))
		require.NoError(t, s.DeleteRange(1, entries))
		require.Eventually(t, func() bool { return segmentFiles(t, path)[0] != oldest }, time.Minute, time.Millisecond)
	})
	withStore(t, path, func(s *Store) { requireLog(t, s, []*raft.Log{last}) })
	votes, err := os.Stat(filepath.Join(path, databaseName))
	require.NoError(t, err)
	require.Less(t, votes.Size(), int64(1<<20))
	require.LessOrEqual(t, len(segmentFiles(t, path)), 2)
}

func TestACrashAtAnyStepOfTheChangeOfFormatLosesNothing(t *testing.T) {
	steps := []func(path string, s *Store) error{
		func(path string, _ *Store) error { return os.MkdirAll(path, 0o700) },
		func(path string, _ *Store) error {
			return os.WriteFile(filepath.Join(path, "00000001"), []byte("LK"), 0o600)
		},
		func(path string, _ *Store) error {
			return createSegment(filepath.Join(path, "00000001"), smallSegmentBytes)
		},
		func(_ string, s *Store) error { return s.SetUint64([]byte(newestSegmentKey), 1) },
		func(_ string, s *Store) error { return s.SetUint64([]byte(oldestSegmentKey), 1) },
	}
	for done := range len(steps) + 1 {
		path, want := t.TempDir(), []*raft.Log{entryOf(1, 10), entryOf(2, 10)}
		withStore(t, path, func(s *Store) {
			require.NoError(t, s.StoreLog(want[0]))
			for _, step := range steps[:done] {
				require.NoError(t, step(filepath.Join(path, logName), s))
			}
		})
		withStore(t, path, func(s *Store) {
			requireLog(t, s, want[:1])
			require.NoError(t, s.RaiseFormat(format.V2))
			require.NoError(t, s.StoreLog(want[1]))
			first, _ := segmentsOf(s).bounds()
			require.EqualValues(t, 2, first)
		})
		withStore(t, path, func(s *Store) { requireLog(t, s, want) })
	}
}

// Whatever a frame holds, the index stays in order and points into the frame.
func FuzzFrame(f *testing.F) {
	f.Add(appendEntry(appendEntry([]byte{appendKind}, entryOf(2, 3)), entryOf(1, 1)))
	f.Add([]byte{deleteKind, 1, 2})
	f.Fuzz(func(t *testing.T, payload []byte) {
		head := []byte("LKVR\x02\x00\x00\x00\x10\x00\x00\x00\x00\x00\x00\x00")
		frame, _ := sealFrame(append(make([]byte, frameHeadBytes), payload...))
		for _, data := range [][]byte{append(bytes.Clone(head), frame...), append(bytes.Clone(head), payload...)} {
			var index entryIndex
			if _, _, err := scanSegment(data, func(p []byte, offset int) error { return index.apply(p, 1, offset) }); err != nil {
				continue
			}
			for i, at := range index {
				require.True(t, i == 0 || index[i-1].index < at.index)
				require.LessOrEqual(t, int(at.offset+at.size), len(data))
			}
		}
	})
}
