package clock_test

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/internal/clock"
	"github.com/limitkv/limitkv/internal/clock/clocktest"
	"github.com/limitkv/limitkv/internal/micros"
)

// server steers a clock as a single node does.
type server struct {
	clocktest.Source
	clock       *clock.Clock
	offset      micros.Micros
	corrections int
}

func newServer() *server {
	s := &server{}
	s.clock = clock.New(&s.Source)
	return s
}

func (s *server) steer() {
	if corrected, due := s.clock.Steer(s.Wall(), s.offset); due {
		s.offset = corrected
		s.corrections++
	}
}

func (s *server) run(seconds int) {
	for range seconds {
		s.Pass(micros.Second)
		s.steer()
	}
}

func TestFollowsElapsedTimeWhateverTheWallClockDoes(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 1))
	s := newServer()
	last := s.clock.Now()
	require.Equal(t, clocktest.NewYear, last)
	for range 10_000 {
		if size := int64(1) << r.IntN(38); r.IntN(3) == 0 {
			s.StepWall(micros.Micros(r.Int64N(2*size) - size))
		}
		passed := micros.Micros(r.Int64N(1 << r.IntN(30)))
		s.Pass(passed)
		s.steer()
		now := s.clock.Now()
		require.GreaterOrEqual(t, now, last)
		require.InDelta(t, int64(passed), int64(now-last), float64(passed/2000+1))
		last = now
	}
}

func TestASmallGapIsSlewedAway(t *testing.T) {
	for _, step := range []micros.Micros{clock.Tolerance, -clock.Tolerance} {
		s := newServer()
		s.StepWall(step)
		s.run(201)
		require.Equal(t, s.Wall(), s.clock.Now())
		require.Zero(t, s.corrections)
	}
}

func TestALargeGapChangesOnlyTheOffsetOnceItHasSettled(t *testing.T) {
	for _, step := range []micros.Micros{micros.Second, -8 * micros.Hour, 365*micros.Day + 7*micros.Hour} {
		s := newServer()
		s.StepWall(step)
		s.run(5)
		s.StepWall(step)
		s.run(9)
		require.Zero(t, s.corrections, "the wall clock is still moving")
		s.run(46)
		require.Equal(t, 1, s.corrections)
		require.Equal(t, 2*step, s.offset)
		require.Equal(t, clocktest.NewYear+micros.Minute, s.clock.Now())
	}
}

func TestResuming(t *testing.T) {
	const wall, hour, year = clocktest.NewYear, micros.Hour, 365 * micros.Day
	for name, c := range map[string]struct{ stored, offset, now, corrected micros.Micros }{
		"an hour down":                         {wall - hour, 0, wall, 0},
		"booted eight hours behind":            {wall + 8*hour, 0, wall + 8*hour, -8 * hour},
		"an hour down, once a year ahead":      {wall + year - hour, -year, wall + year, -year},
		"an hour down, once corrected forward": {wall - 9*hour, 8 * hour, wall - 8*hour, 8 * hour},
		"put right while down":                 {wall - hour, -year, wall, 0},
	} {
		s := newServer()
		s.offset = c.offset
		s.clock.Resume(c.stored, c.offset, wall)
		s.steer()
		require.Equal(t, c.now, s.clock.Now(), name)
		require.Equal(t, c.corrected, s.offset, name)
	}
}
