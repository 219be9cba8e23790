package clock

import (
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/limitkv/limitkv/internal/fault"
	"github.com/limitkv/limitkv/internal/micros"
)

// Go's monotonic clock is quick to read, but stops while the machine is suspended. The
// kernel's boot clock goes on, but reading it is a system call. So the difference between
// the two is looked up once in a while, and added.
const (
	suspensionCheckEvery = 100 * time.Millisecond
	// minSuspension is far above the time between reading the two clocks, on a busy machine too.
	minSuspension = time.Second
)

type system struct {
	start time.Time
	// sinceBoot reads the clock that includes suspensions, and bootAtStart is its reading at start.
	sinceBoot   func() time.Duration
	bootAtStart time.Duration
	// suspended only grows. checked is the monotonic time at which it was last looked up.
	suspended, checked atomic.Int64
}

// System returns the real clocks.
func System() Source { return newSystem(sinceBoot) }

func newSystem(sinceBoot func() time.Duration) *system {
	return &system{start: time.Now(), sinceBoot: sinceBoot, bootAtStart: sinceBoot()}
}

func (s *system) Wall() micros.Micros {
	return micros.Micros(time.Now().Add(fault.WallOffset()).UnixMicro())
}

func (s *system) Elapsed() micros.Micros {
	running := time.Since(s.start)
	if running-time.Duration(s.checked.Load()) >= suspensionCheckEvery {
		s.checked.Store(int64(running))
		// The boot clock is read first, so a delay between the two readings is never taken for a suspension.
		known := s.suspended.Load()
		suspended := s.sinceBoot() - s.bootAtStart - time.Since(s.start)
		if suspended-time.Duration(known) >= minSuspension {
			s.suspended.CompareAndSwap(known, int64(suspended))
		}
	}
	return micros.Micros((running + time.Duration(s.suspended.Load())).Microseconds())
}

// ReadBootClock implements BootSource.
func (s *system) ReadBootClock() (bootID string, uptime micros.Micros) {
	return getBootID(), micros.Micros(s.sinceBoot().Microseconds())
}

var getBootID = sync.OnceValue(readBootID)

func sinceBoot() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(bootClock, &now) // It fails only for a clock that does not exist.
	return time.Duration(now.Nano())
}
