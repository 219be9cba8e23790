package sim

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/limitkv/limitkv/tests/workload"
)

const (
	// shortestFault outlasts an election, and the second after which a disk counts as stalled. A
	// fault lasts up to half as long again, and one in longFaults outlasts every timeout of Raft's.
	shortestFault = 1100 * time.Millisecond
	longFault     = 12 * time.Second
	longFaults    = 50
	// leadIn lets the clients use up the new short windows, so there is something to forget.
	leadIn = 250 * time.Millisecond
)

// run is the life of one world.
type run struct {
	seed   uint64
	kinds  []kind
	faults int
	// clusterSize is the number of members of each Raft group. Zero means founders.
	clusterSize int
	// sharded makes it a world of several shards, whose slots move in every round.
	sharded bool
	// begun, if set, is called once the world has its policies and its clients.
	begun func(*world)
	tally *workload.Tally

	// schedule has a line for each fault so far, and log the last lines that the servers logged.
	schedule []string
	log      recentLog
	// simulated is how much virtual time has passed.
	simulated time.Duration
}

// do returns why the run failed, with all that is needed to look into it.
func (r *run) do(t *testing.T) error {
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(&r.log))
	var w *world
	var state string
	leak := inBubble(t, func() {
		random, began := rand.New(rand.NewPCG(r.seed, 0)), time.Now()
		rounds := workload.Schedule(random, r.kinds, func(k kind) workload.Traits { return k.traits }, r.faults)
		w = newWorldOfSize(random, r.tally, cmp.Or(r.clusterSize, founders))
		w.begin(r.sharded)
		if r.begun != nil {
			r.begun(w)
		}
		for ; len(rounds) > 0 && w.err() == nil; rounds = rounds[1:] {
			r.play(w, rounds[0])
		}
		if w.err() == nil {
			w.fail(w.insist(w.load.Covered))
			w.audit()
		}
		state, r.simulated = r.describe(w), time.Since(began)
		w.end()
	})
	if err := errors.Join(w.err(), leak, w.load.Verify(t.ArtifactDir())); err != nil {
		return fmt.Errorf("seed %d: %w\n\nThe schedule, with a request timeout of %v:\n%s\n\n%s", r.seed, err, w.requestTimeout, strings.Join(r.schedule, "\n"), state)
	}
	return nil
}

// inBubble runs work on virtual time, and returns an error if goroutines are left blocked.
func inBubble(t *testing.T, work func()) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("%v", cause)
		}
	}()
	synctest.Test(t, func(*testing.T) { work() })
	return nil
}

// play strikes, heals, and requires that every member serves again.
func (r *run) play(w *world, faults []kind) {
	w.load.RotateWindows()
	time.Sleep(leadIn)
	if r.sharded {
		w.members = workload.Pick(w.random, w.shards...).members
	}
	c, starts, wrongClocks := w.cast(), w.starts, w.clocksAreWrong()
	if r.sharded {
		r.note("%s", w.beginMoves())
		time.Sleep(w.upTo(movesTake))
	}
	var began time.Time
	for i, k := range faults {
		if i > 0 {
			time.Sleep(w.upTo(shortestFault / 2))
		}
		began = time.Now()
		r.note("%s (leader %s, follower %s, either %s)", k.name, c.leader.id, c.follower.id, c.anyone.id)
		k.strike(w, c)
		r.tally.Add(workload.FaultsHeading, k.name)
	}
	lasts := shortestFault + w.upTo(shortestFault/2)
	if w.random.IntN(longFaults) == 0 {
		lasts = longFault
	}
	if len(faults) > 1 {
		r.tally.Add(workload.RoundsHeading, "mixed faults")
	} else {
		r.tally.Add(workload.RoundsHeading, "one fault")
	}
	if len(faults) == 1 && faults[0].traits&workload.Outage == 0 {
		w.requireService(time.Now(), "in spite of the fault", w.members...)
	}
	time.Sleep(lasts - time.Since(began))
	if w.err() != nil {
		return
	}

	r.note("heal")
	wrongClocks = wrongClocks || w.clocksAreWrong()
	w.heal()
	// Nodes that start under wrong clocks, and cannot ask one that has the time, go by those clocks.
	if restarts := w.starts - starts; wrongClocks && (restarts > 1 || restarts > 0 && len(faults) > 1) {
		w.load.Allow(workload.TimeStep)
	} else if wrongClocks {
		w.load.Allow(workload.WallCorrection)
	}
	for _, m := range w.machines {
		m.skew.Store(0)
	}
	healed := time.Now()
	for _, m := range w.everyMember() {
		w.requireService(healed, "after the healing", m)
	}
	w.compareReplicas()
}

func (r *run) note(format string, args ...any) {
	r.schedule = append(r.schedule, timestamp(time.Now())+" "+fmt.Sprintf(format, args...))
}

func timestamp(t time.Time) string { return t.UTC().Format("15:04:05.000") }

func (r *run) describe(w *world) string {
	var text strings.Builder
	fmt.Fprintln(&text, "The nodes at", timestamp(time.Now()))
	for _, m := range w.machines {
		if m.up() {
			fmt.Fprintf(&text, "%s: %+v\n", m.id, m.status())
		}
	}
	return text.String() + "\nThe servers' log ends:\n" + r.log.String()
}

// recentLog is a slog.Handler that keeps the last records, and formats them only if they are asked for.
type recentLog struct {
	mu      sync.Mutex
	records []slog.Record
}

func (*recentLog) Enabled(_ context.Context, level slog.Level) bool { return level >= logLevel }
func (l *recentLog) WithAttrs([]slog.Attr) slog.Handler             { return l }
func (l *recentLog) WithGroup(string) slog.Handler                  { return l }

func (l *recentLog) Handle(_ context.Context, record slog.Record) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.records = append(l.records[max(0, len(l.records)-*logLines):], record.Clone())
	return nil
}

func (l *recentLog) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	var text strings.Builder
	for _, record := range l.records {
		fmt.Fprint(&text, timestamp(record.Time), " ", record.Message)
		for attribute := range record.Attrs {
			fmt.Fprint(&text, " ", attribute)
		}
		fmt.Fprintln(&text)
	}
	return text.String()
}
