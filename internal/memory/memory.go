// Package memory keeps the process within --max-memory. It measures the real heap rather
// than adding up objects, says how short the data is of memory, and paces the collector.
//
// What connections hold is not data. They use the room that the data leaves, and a little beyond
// the limit; when the data needs its room back, they are evicted. So they never get a key refused.
package memory

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/limitkv/limitkv/internal/admission"
	"github.com/limitkv/limitkv/internal/background"
)

const (
	// programBytes is about what the binary and the log's mapped segments take beside the heap.
	programBytes = 28 << 20
	// Percentages of the heap's budget that live data may reach. The gap between the two is
	// the headroom of live keys, and the rest is for garbage.
	noNewKeysPercent = 65
	noGrowthPercent  = 80
	// catchUpPercent is where callers wait for the collector, which is paced to stay below it.
	catchUpPercent = 90
	// connectionsPercent is how far connections may take the heap past its budget, as a
	// percentage of the limit.
	connectionsPercent = 8

	// The heap is read every pollEvery. While it grows fast it is read as often as it gains
	// pollPercent of its budget, up to every minPoll, so that a flood is noticed before the ceiling.
	pollEvery, minPoll = 20 * time.Millisecond, 2 * time.Millisecond
	pollPercent        = 2
)

// Level is how short memory is.
type Level uint8

// The levels.
const (
	Roomy Level = iota
	// Short begins at RefusalBytes.
	Short
	// Full begins at CeilingBytes.
	Full
)

// Gauge says how short memory is. The zero Gauge is always roomy.
type Gauge struct {
	// Limit is in bytes.
	Limit uint64

	used  atomic.Uint64
	level atomic.Uint32
	// freed is set when memory has been let go, which an idle process would never collect.
	freed atomic.Bool
	// catchingUp is shut while callers must wait for a collection.
	catchingUp background.Gate
}

// budget is the part of the limit that is for the heap. A limit so small that the program would
// leave nothing useful gives the heap about half, and is exceeded.
func (g *Gauge) budget() uint64 {
	const beyondHalf = 8 << 20
	return max(g.Limit-min(programBytes, g.Limit), min(g.Limit/2+beyondHalf, g.Limit))
}

// Level returns how short memory is now.
func (g *Gauge) Level() Level { return Level(g.level.Load()) }

// Used returns the live heap and stacks without the connections' share, as of the last collection.
func (g *Gauge) Used() uint64 { return g.used.Load() }

// RefusalBytes returns the value of Used at which refusals begin.
func (g *Gauge) RefusalBytes() uint64 { return g.budget() / 100 * noNewKeysPercent }

// FreeBytes returns how much Used can grow before refusals begin.
func (g *Gauge) FreeBytes() int64 { return max(0, int64(g.RefusalBytes())-int64(g.Used())) }

// CeilingBytes returns the value of Used at which all growth is refused.
func (g *Gauge) CeilingBytes() uint64 { return g.budget() / 100 * noGrowthPercent }

// Freed notes that memory was let go.
func (g *Gauge) Freed() { g.freed.Store(true) }

// Throttle waits while garbage has outrun the collector, which Go would otherwise answer by
// going past the limit.
func (g *Gauge) Throttle() { g.catchingUp.Pass() }

// Run measures the heap, sets the collector's pace and tells the pool its room, until ctx ends.
func (g *Gauge) Run(ctx context.Context, connections *admission.Pool) {
	var (
		data    dataMeter
		pace    pacer
		tidy    tidier
		warning shortageLog
	)
	wait, allocated := pollEvery, uint64(0)
	timer := time.NewTimer(wait)
	defer timer.Stop()
	for {
		connectionBytes := max(data.getRecentConnectionBytes(), uint64(connections.Bytes()))
		allowed := g.budget() + min(connectionBytes, g.Limit/100*connectionsPercent)
		now := pace.step(allowed, &g.catchingUp)
		isNewCycle := data.update(&now, readConnectionUsage(connections))
		if isNewCycle && g.needsConfirmation(&data) {
			now = collectWithCallersPaused(&g.catchingUp)
			data.update(&now, readConnectionUsage(connections))
		}
		confirmed := data.getConfirmed()
		g.used.Store(data.latest.dataBytes)
		g.level.Store(uint32(g.levelOf(data.latest.dataBytes, confirmed.dataBytes)))
		connections.SetRoom(g.roomForConnections(confirmed.unavailableBytes, uint64(connections.Buffers.Size())))
		warning.consider(g, confirmed.dataBytes)
		tidy.consider(g, &now)
		wait, allocated = g.nextPoll(wait, now.allocated-allocated), now.allocated
		timer.Reset(wait)
		select {
		case <-ctx.Done():
			return
		case <-timer.C:
		}
	}
}

// needsConfirmation reports whether the latest measurement would start refusals that connections may
// have caused. Their stacks make a collection slow, and all that is allocated during one counts as live.
func (g *Gauge) needsConfirmation(data *dataMeter) bool {
	const minConnectionShare = 16 // The divisor of the budget.
	return g.Level() == Roomy && data.latest.dataBytes >= g.RefusalBytes() && data.getRecentConnectionBytes() >= g.budget()/minConnectionShare
}

// nextPoll returns how long to wait, given what was allocated during the last wait.
func (g *Gauge) nextPoll(last time.Duration, allocated uint64) time.Duration {
	steps := float64(allocated) / float64(g.budget()/100*pollPercent)
	// The wait only doubles, since a flood comes in batches with rests between them.
	return min(max(time.Duration(float64(last)/max(steps, 0.5)), minPoll), pollEvery)
}

func (g *Gauge) levelOf(latest, agreed uint64) Level {
	switch {
	case agreed >= g.CeilingBytes():
		return Full
	case latest >= g.RefusalBytes():
		return Short
	default:
		return Roomy
	}
}

// roomForConnections is what the data, the garbage and the connections' buffers leave for idle
// connections. They always get a sixteenth of the limit, so that a full node can still be reached.
func (g *Gauge) roomForConnections(data, buffers uint64) int64 {
	heap := (g.budget() + g.Limit/100*connectionsPercent) / 100 * catchUpPercent
	overdrawn := buffers / 100 * uint64(admission.Everyday)
	return max(int64(heap)-int64(data+overdrawn), int64(g.Limit/16))
}

// shortageLog says that memory is short, at most once a minute unless it gets worse.
type shortageLog struct {
	next     time.Time
	severity int
}

func (l *shortageLog) consider(g *Gauge, data uint64) {
	var severity int
	var message string
	switch {
	case data > g.budget():
		severity, message = 3, "the data does not fit in --max-memory: raise it; until then all growth is refused and the limit is exceeded"
	case data >= g.CeilingBytes():
		severity, message = 2, "memory is full, so all growth is refused: raise --max-memory"
	case data >= g.RefusalBytes():
		severity, message = 1, "memory is short, so some new keys are refused: raise --max-memory"
	default:
		return
	}
	if severity > l.severity || time.Now().After(l.next) {
		l.next, l.severity = time.Now().Add(time.Minute), severity
		slog.Warn(message, "used", humanize.IBytes(data), "refusals_from", humanize.IBytes(g.RefusalBytes()), "max_memory", humanize.IBytes(g.Limit))
	}
}
