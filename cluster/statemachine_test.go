package cluster

import (
	"bytes"
	"encoding/binary"
	"io"
	"runtime"
	"slices"
	"testing"
	"weak"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/clock/clocktest"
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/persistence"
)

func encodeCall(kind limiter.Kind) []byte {
	rule := limiter.Rule{Algorithm: limiter.Fixed, Window: limiter.Day, Limit: 10, Capacity: 10}
	return new(limiter.Encoder).Append(nil, []limiter.Op{{Kind: kind, Key: []byte("k"), Rule: rule, Cost: 1}})
}

var checkCall = encodeCall(limiter.Check)

// remaining applies a batch, and returns what each call was told remains, or -1 if it was not run.
func remaining(t *testing.T, f *stateMachine, proposer, number uint64, calls ...[]byte) (left []int) {
	e := entry{version: format.Latest, at: clocktest.NewYear, Batch: Batch{Lane: proposer, Number: number, Calls: calls}}
	for _, encoded := range f.Apply(&raft.Log{Index: f.applied.Load() + 1, Data: e.encode()}).([][]byte) {
		results := make([]limiter.Result, 1)
		if left = append(left, -1); len(encoded) > 0 {
			require.NoError(t, limiter.ReadResults(encoded, results))
			left[len(left)-1] = int(results[0].Remaining)
		}
	}
	f.digests.finish()
	return left
}

type memorySink struct {
	raft.SnapshotSink
	bytes.Buffer
}

func (s *memorySink) Write(p []byte) (int, error) { return s.Buffer.Write(p) }

func TestAResentBatchIsChargedOnceEvenAfterASnapshot(t *testing.T) {
	f := newStateMachine(nil)
	require.Equal(t, []int{9, -1}, remaining(t, f, 7, 1, checkCall, nil))
	cut, err := f.Snapshot()
	require.NoError(t, err)
	require.Equal(t, []int{8}, remaining(t, f, 8, 1, checkCall), "this one is after the cut")
	var sink memorySink
	require.NoError(t, cut.Persist(&sink))

	f = newStateMachine(nil)
	require.NoError(t, f.Restore(io.NopCloser(&sink.Buffer)))
	require.Equal(t, []int{9, 8}, remaining(t, f, 7, 1, checkCall, checkCall), "only the call that had been screened out runs")
	require.Equal(t, []int{7}, remaining(t, f, 7, 2, checkCall))
	require.Empty(t, remaining(t, f, 7, 1, checkCall, checkCall), "a late copy is ignored")
	require.Equal(t, []int{6}, remaining(t, f, 8, 1, checkCall))
}

// A leader of format 1 logs a large batch as several entries, each with the others' calls left empty.
func TestThePartsOfABatchRunEachCallOnceWhicheverOfThemCameBefore(t *testing.T) {
	parts := [][][]byte{{checkCall, nil, nil}, {nil, checkCall, nil}, {nil, nil, checkCall}}
	for survived := range len(parts) + 1 {
		f := newStateMachine(nil)
		var left []int
		for _, calls := range slices.Concat(parts[:survived], parts) {
			left = remaining(t, f, 1, 1, calls...)
		}
		require.Equal(t, []int{9, 8, 7}, left)
	}
}

func TestAFlushDoesNotWaitForASnapshotThatHasNotStarted(t *testing.T) {
	f := newStateMachine(nil)
	remaining(t, f, 1, 1, checkCall)
	cut, err := f.Snapshot()
	require.NoError(t, err)
	require.Equal(t, []int{0, 9}, remaining(t, f, 1, 2, encodeCall(limiter.Flush), checkCall))
	var sink memorySink
	require.NoError(t, cut.Persist(&sink))
	require.NoError(t, f.Restore(io.NopCloser(&sink.Buffer)))
	require.Equal(t, []int{8}, remaining(t, f, 1, 2, checkCall), "the snapshot is from before the flush")
}

func TestAReplicaStopsAtAnEntryItCannotRead(t *testing.T) {
	for want, at := range map[string]int{"newer": 0, "checksum": 5} {
		var stopped error
		f := newStateMachine(func(err error) { stopped = err })
		sound := (&entry{version: format.Latest, at: clocktest.NewYear, Batch: Batch{Calls: [][]byte{checkCall}}}).encode()
		damaged := bytes.Clone(sound)
		damaged[at]++
		f.Apply(&raft.Log{Index: 1, Data: damaged})
		f.Apply(&raft.Log{Index: 2, Data: sound})
		require.ErrorContains(t, stopped, want)
		require.Zero(t, f.applied.Load())
	}
}

func TestAReplicaStopsAtACallItCannotDecode(t *testing.T) {
	for _, call := range [][]byte{checkCall[:len(checkCall)-1], encodeOps(needsV2("k"))} {
		var stopped error
		f := newStateMachine(func(err error) { stopped = err })
		e := entry{version: format.V1, at: clocktest.NewYear, Batch: Batch{Calls: [][]byte{checkCall, call}}}
		f.Apply(&raft.Log{Index: 1, Data: e.encode()})
		require.ErrorContains(t, stopped, "log entry 1: call 1")
		require.Zero(t, f.engine().Records())
	}
}

func TestASnapshotIsLoadedWithoutTheOldEngineAndWithNoReads(t *testing.T) {
	var stopped error
	f := newStateMachine(func(err error) { stopped = err })
	remaining(t, f, 1, 1, checkCall)
	cut, err := f.Snapshot()
	require.NoError(t, err)
	var sink memorySink
	require.NoError(t, cut.Persist(&sink))
	require.NoError(t, f.Restore(io.NopCloser(bytes.NewReader(sink.Bytes()))))
	remaining(t, f, 1, 2, checkCall)

	old := weak.Make(f.engineAt(2))
	require.NotNil(t, old.Value())
	from, to := io.Pipe()
	restored := make(chan error)
	go func() { restored <- f.Restore(from) }()
	_, err = to.Write(sink.Bytes()[:1])
	require.NoError(t, err)
	runtime.GC()
	require.Nil(t, old.Value())
	require.Nil(t, f.engineAt(0))

	require.NoError(t, to.Close())
	require.Error(t, <-restored)
	require.ErrorContains(t, stopped, "snapshot", "there is no state to go back to")
}

func FuzzEntry(f *testing.F) {
	seed := (&entry{version: format.Latest, at: clocktest.NewYear, Batch: Batch{Lane: 1, Number: 2, Calls: [][]byte{checkCall, nil}}}).encode()
	f.Add(seed[:len(seed)-4])
	f.Fuzz(func(t *testing.T, data []byte) {
		e, err := decodeEntry(binary.LittleEndian.AppendUint32(bytes.Clone(data), persistence.Checksum(data)))
		if err != nil {
			return
		}
		again, err := decodeEntry(e.encode())
		require.NoError(t, err)
		require.Equal(t, e, again)
		replica := newStateMachine(nil)
		first, err := replica.apply(&e)
		if err == nil {
			second, err := replica.apply(&again)
			require.NoError(t, err)
			require.Equal(t, first, second)
		}
	})
}

func FuzzSnapshotHeader(f *testing.F) {
	f.Add(snapshotHeader{"abc", 9, dedupTable{4: {2, clocktest.NewYear, [][]byte{{1}, {}}}}}.encode())
	f.Fuzz(func(t *testing.T, data []byte) {
		if l, err := decodeSnapshotHeader(data); err == nil {
			again, err := decodeSnapshotHeader(l.encode())
			require.NoError(t, err)
			require.Equal(t, l, again)
		}
	})
}
