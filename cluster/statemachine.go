package cluster

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"sync/atomic"

	"github.com/hashicorp/raft"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/fault"
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/persistence"
)

// entryOverhead is about what an entry takes in the log beyond its data.
const entryOverhead = 256

// stateMachine is the replicated state: an engine and the deduplication table. It implements
// raft.FSM. Raft calls it from one goroutine, and others may use only its atomic fields and
// digests.latest.
type stateMachine struct {
	state   atomic.Pointer[replicaState]
	applied atomic.Uint64
	// advanced fires when applied has grown.
	advanced broadcast
	// logBytes counts all entries applied, and snapshotBytes is the last snapshot's size.
	logBytes, snapshotBytes atomic.Int64

	fatal   func(error)
	stopped bool
	dedup   dedupTable
	// batch and callEnds are reused for each entry.
	batch    engine.Batch
	callEnds []int
	digests  digester
	// lastSnapshot may still be scanning the engine.
	lastSnapshot *snapshot
}

// replicaState is what a snapshot replaces.
type replicaState struct {
	engine *engine.Engine
	// cluster is empty until the first snapshot has been loaded.
	cluster string
	// loaded is false while engine is an empty stand-in.
	loaded bool
}

func newStateMachine(fatal func(error)) *stateMachine {
	m := &stateMachine{fatal: fatal, dedup: dedupTable{}}
	m.state.Store(&replicaState{engine: engine.NewAt(format.V1)})
	return m
}

func (m *stateMachine) engine() *engine.Engine  { return m.state.Load().engine }
func (m *stateMachine) version() format.Version { return m.engine().Version() }
func (m *stateMachine) cluster() string         { return m.state.Load().cluster }

// engineAt returns the engine if it has applied the log up to index, and otherwise nil.
func (m *stateMachine) engineAt(index uint64) *engine.Engine {
	if m.applied.Load() < index {
		return nil
	}
	if state := m.state.Load(); state.loaded {
		return state.engine
	}
	return nil
}

// belongsTo reports whether this node is of a cluster, as far as both IDs are known.
func (m *stateMachine) belongsTo(cluster string) bool {
	own := m.cluster()
	return own == "" || cluster == "" || cluster == own
}

// stop ends the applying of entries, because going on would leave this replica wrong for good.
func (m *stateMachine) stop(cause error) {
	m.stopped = true
	m.fatal(cause)
}

// Apply implements raft.FSM. It returns each call's encoded results.
func (m *stateMachine) Apply(log *raft.Log) any {
	if m.stopped {
		return nil
	}
	before := m.engine().Now()
	var results [][]byte
	e, err := decodeEntry(log.Data)
	if err == nil {
		results, err = m.apply(&e)
	}
	if err != nil {
		m.stop(fmt.Errorf("log entry %d: %w", log.Index, err))
		return nil
	}
	m.digests.consider(m.engine(), log.Index, before)
	m.logBytes.Add(int64(len(log.Data) + entryOverhead))
	m.setApplied(log.Index)
	return results
}

func (m *stateMachine) setApplied(index uint64) {
	m.applied.Store(index)
	m.advanced.fire()
}

// apply runs those of an entry's calls that no earlier copy of its batch has run.
func (m *stateMachine) apply(e *entry) (_ [][]byte, err error) {
	if e.version > m.version() {
		m.engine().Advance(e.at)
		m.engine().Upgrade(e.version)
		slog.Info("the cluster has raised its format version", "version", e.version)
	}
	last := m.dedup.open(e)
	if last == nil {
		return nil, nil
	}
	b := &m.batch
	b.Ops, m.callEnds = b.Ops[:0], m.callEnds[:0]
	for i, call := range e.Calls {
		if len(last.results[i]) == 0 || fault.Broken(fault.NoDeduplication) {
			if b.Ops, err = e.appendCall(b.Ops, call); err != nil {
				return nil, fmt.Errorf("call %d: %w", i, err)
			}
		}
		m.callEnds = append(m.callEnds, len(b.Ops))
	}
	m.engine().Execute(b, engine.Mode{At: e.at, Pressure: e.pressure})

	const typicalResultBytes = 12
	encoded, start := make([]byte, 0, typicalResultBytes*len(b.Ops)), 0
	for i, end := range m.callEnds {
		if end > start {
			from := len(encoded)
			encoded = limiter.AppendResults(encoded, b.Results[start:end])
			last.results[i], start = encoded[from:], end
		}
	}
	return last.results, nil
}

// endScans returns when no cut that the state machine took is still open.
func (m *stateMachine) endScans() {
	m.digests.finish()
	if m.lastSnapshot != nil {
		m.lastSnapshot.Release()
		m.lastSnapshot = nil
	}
}

// applyUncommitted decides calls on this replica alone. Only a deliberately broken server does.
func (m *stateMachine) applyUncommitted(e entry, calls [][]byte) [][]byte {
	alone := newStateMachine(nil)
	alone.state.Store(m.state.Load())
	e.Batch = Batch{Calls: calls}
	results, _ := alone.apply(&e) // The calls have been decoded once.
	return results
}

// Snapshot implements raft.FSM. It only marks the cut; applying goes on during the scan.
func (m *stateMachine) Snapshot() (raft.FSMSnapshot, error) {
	if m.stopped {
		return nil, errors.New("the state machine has stopped")
	}
	cut := m.engine().TryCut()
	if cut == nil {
		return nil, errors.New("a backup or a digest is being taken")
	}
	m.lastSnapshot = newSnapshot(cut, snapshotHeader{m.cluster(), m.applied.Load(), m.dedup}, m.snapshotBytes.Store)
	return m.lastSnapshot, nil
}

// Restore implements raft.FSM. It lets go of the old engine first, since memory may not hold two.
// There is then no state to go back to, so a running node cannot survive a failure.
func (m *stateMachine) Restore(from io.ReadCloser) error {
	fault.Crash(fault.DuringInstall)
	hadState := m.unload()
	err := m.load(from)
	if err != nil && hadState {
		m.stop(fmt.Errorf("cannot load the leader's snapshot: %w", err))
	}
	return err
}

func (m *stateMachine) unload() (hadState bool) {
	m.endScans()
	m.batch = engine.Batch{} // It points into the engine that it last ran on.
	return m.state.Swap(&replicaState{engine: engine.NewAt(m.version()), cluster: m.cluster()}).loaded
}

func (m *stateMachine) load(from io.Reader) error {
	s, err := persistence.ReadSnapshot(from)
	if err != nil {
		return err
	}
	header, err := decodeSnapshotHeader(s.Extra)
	if err != nil {
		return err
	}
	m.dedup = header.dedup
	m.state.Store(&replicaState{engine: s.Engine, cluster: header.cluster, loaded: true})
	m.snapshotBytes.Store(s.Bytes)
	m.setApplied(header.applied)
	return nil
}
