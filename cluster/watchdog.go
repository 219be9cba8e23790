package cluster

import (
	"errors"
	"log/slog"
	"sync/atomic"
	"time"
)

const (
	probeEvery = time.Second
	// A node stands aside after missing hungProbes in a row, and exits after fatalProbes, so that
	// it is restarted. Probes are counted, not timed, so a paused process misses only one.
	hungProbes  = 3
	fatalProbes = 30
)

var errRaftHung = errors.New("the Raft loop has hung: restart this node")

// watchdog notices when Raft's main loop stops for no known reason.
type watchdog struct {
	// responds reports whether the loop takes a request within probeEvery.
	responds func() bool
	// busy reports whether the loop has a reason to be blocked.
	busy  func() bool
	hung  *atomic.Bool
	fatal func(error)

	missed int
}

func (w *watchdog) check() {
	if w.responds() || w.busy() {
		w.missed = 0
	} else {
		w.missed++
	}
	w.hung.Store(w.missed >= hungProbes)
	switch w.missed {
	case hungProbes:
		slog.Error("the Raft loop does not respond; this node stands aside, and exits if that lasts")
	case fatalProbes:
		w.fatal(errRaftHung)
	}
}

func newWatchdog(server *raftServer, machine *stateMachine, fatal func(error)) *watchdog {
	var progress uint64
	return &watchdog{
		responds: func() bool { return server.transport.probe(probeEvery) },
		// The loop waits for the disk, for a snapshot to load, and for a state machine that is far behind.
		busy: func() bool {
			before := progress
			progress = machine.applied.Load() + server.writes.count.Load()
			return server.storage.Stalled() || server.transport.installing.Load() > 0 || progress != before
		},
		hung: &server.hung, fatal: fatal,
	}
}
