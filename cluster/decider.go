package cluster

import (
	"errors"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sync"

	"github.com/hashicorp/raft"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/fault"
	"github.com/limitkv/limitkv/internal/format"
)

// decider is the leader's side of a batch. It answers the calls that change nothing from its own
// state, and commits the others to the log.
type decider struct {
	server     *raftServer
	leadership *leadership
	machine    *stateMachine
	now        func() limiter.Micros
	pressure   func() limiter.Pressure
}

// resultFormat is the format that last changed the encoding of results. A sender that supports it is served even if
// it does not support the active version: shards upgrade separately, and forward to each other meanwhile.
const resultFormat = format.V2

var screeningBatches = sync.Pool{New: func() any { return new(engine.Batch) }}

// newEntry fixes the inputs that every replica will run a batch with.
func (d *decider) newEntry(batch Batch) entry {
	e := entry{version: d.machine.version(), at: d.now(), pressure: d.pressure(), Batch: batch}
	if e.version > format.V1 && e.pressure < limiter.NoGrowth {
		e.pressure = limiter.Roomy // Below the ceiling, the service marks single ops instead.
	}
	return e
}

// decide decides a batch, if this node leads.
func (d *decider) decide(batch *Batch) Answer {
	term := d.leadership.leading()
	if term == 0 || orV1(batch.Supports) < min(d.machine.version(), resultFormat) || !d.machine.belongsTo(batch.Cluster) {
		return Answer{Outcome: Refused}
	}
	answer := Answer{Outcome: Decided, Results: make([][]byte, len(batch.Calls)), Applied: d.machine.applied.Load()}
	e := d.newEntry(*batch)
	answer.Version = e.version
	e.Calls = d.screen(&e, answer.Results)
	if !slices.ContainsFunc(e.Calls, func(call []byte) bool { return len(call) > 0 }) {
		if !d.leadership.confirm(term) {
			return Answer{Outcome: Refused}
		}
		return answer
	}

	if fault.Broken(fault.AckBeforeCommit) {
		// The deliberate bug of the fault tests: apply here, answer, and tell nobody else.
		return Answer{Outcome: Decided, Results: d.machine.applyUncommitted(e, batch.Calls), Version: e.version}
	}
	results, outcome := d.commit(&e)
	if outcome != Decided {
		return Answer{Outcome: outcome}
	}
	// Only a commit in the same term confirms what was screened.
	if d.server.term() != term || len(results) != len(e.Calls) {
		return Answer{Outcome: Unknown}
	}
	answer.Logged = true
	for i, call := range e.Calls {
		if len(call) > 0 {
			answer.Results[i] = results[i]
		}
	}
	return answer
}

// commit adds an entry to the log, and returns its results once this node has applied it.
func (d *decider) commit(e *entry) (results [][]byte, _ Outcome) {
	admitted := d.leadership.beginCommit()
	defer d.leadership.endCommit()
	if !admitted {
		return nil, Refused
	}
	future := d.server.raft.Load().Apply(e.encode(), heartbeatTimeout)
	switch err := future.Error(); {
	case err == nil:
		results, _ = future.Response().([][]byte)
		return results, Decided
	case errors.Is(err, raft.ErrNotLeader), errors.Is(err, raft.ErrEnqueueTimeout), errors.Is(err, raft.ErrLeadershipTransferInProgress):
		return nil, Refused
	default:
		return nil, Unknown
	}
}

// screen returns the calls that must go to the log, and answers the others from the applied state.
// A call with one write goes to the log whole, which keeps its connection's order. A call that
// cannot be decoded gets no results, and is kept from the log, where it would stop every replica.
func (d *decider) screen(e *entry, results [][]byte) (rest [][]byte) {
	b := screeningBatches.Get().(*engine.Batch)
	defer screeningBatches.Put(b)
	current, mode := d.machine.engine(), engine.Mode{At: e.at, Pressure: e.pressure, ReadOnly: true}
	writes := func(ops []limiter.Op) bool {
		b.Ops = ops
		current.Execute(b, mode)
		return slices.ContainsFunc(b.Results, func(r limiter.Result) bool { return r.Status == limiter.ReadOnly })
	}
	rest = make([][]byte, len(e.Calls))
	for i, call := range e.Calls {
		ops, err := e.appendCall(b.Ops[:0], call)
		b.Ops = ops
		switch {
		case err != nil:
			slog.Error("refused a call that cannot be decoded", "version", e.version, "error", err)
		case len(ops) == 0:
		case e.Resent:
			// Its first copy may have taken the last token, which only the log can tell.
			rest[i] = call
		case writes(ops[:limiter.GroupLen(ops)]) || writes(ops):
			// Most calls that write do so in their first op, which saves deciding the others twice.
			rest[i] = call
		default:
			results[i] = limiter.AppendResults(nil, b.Results)
		}
	}
	return rest
}

// tick commits an empty entry, which advances the replicas' time, when no calls do. It does so only if that lets the
// replicas free memory, or after idleDigestInterval without an entry, so that they compare digests.
func (d *decider) tick() {
	current, e := d.machine.engine(), d.newEntry(Batch{})
	idleTime := e.at - current.Now()
	if d.leadership.leading() == 0 || idleTime <= limiter.Second {
		return
	}
	isDigestDue := current.Now() > 0 && idleTime >= idleDigestInterval
	if isDigestDue || current.Sweepable(e.at, e.pressure) {
		d.commit(&e)
	}
}

// raiseVersion commits the empty entry that makes a format version the active one.
func (d *decider) raiseVersion(to format.Version) {
	e := d.newEntry(Batch{})
	e.version = to
	d.commit(&e) // If it fails, the version stays lower, and the caller tries again.
}

// setWallOffset commits a new wall offset, and reports whether that is known to have worked.
func (d *decider) setWallOffset(offset limiter.Micros) bool {
	op := limiter.Op{Kind: limiter.SetWallOffset, Offset: max(-limiter.MaxWallOffset, min(offset, limiter.MaxWallOffset))}
	e := d.newEntry(Batch{Lane: rand.Uint64(), Calls: [][]byte{new(limiter.Encoder).Append(nil, []limiter.Op{op})}})
	if e.version < op.MinVersion() {
		return false
	}
	_, outcome := d.commit(&e)
	return outcome == Decided
}
