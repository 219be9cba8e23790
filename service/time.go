package service

import (
	"log/slog"
	"time"

	"github.com/limitkv/limitkv/engine/calendar"
	"github.com/limitkv/limitkv/engine/limiter"
)

// maxQuietSkew is far above what NTP leaves, and the error of reading the leader's clock.
const maxQuietSkew = limiter.Second

// Time returns the wall time that calendar windows go by.
func (s *Service) Time() limiter.Micros { return s.config.Clock.Now() + s.WallOffset() }

// WallOffset is the sum of all corrections to Time.
func (s *Service) WallOffset() limiter.Micros { return s.config.Node.Local().WallOffset() }

// SetWindow gives a rule a window, as that stands now.
func (s *Service) SetWindow(r *limiter.Rule, w *calendar.Window) {
	s.calendars.SetWindow(r, w, s.Time())
}

// Skew returns how far this machine's wall clock is ahead of Time.
func (s *Service) Skew() limiter.Micros { return s.config.Clock.Wall() - s.Time() }

// skewWatcher returns a function that logs when a skew begins and when it ends.
func (s *Service) skewWatcher() func() {
	var reported bool
	return func() {
		skew := s.Skew()
		skewed := max(skew, -skew) > maxQuietSkew
		if skewed && !reported {
			slog.Warn("this machine's clock differs from the time that limits go by", "ahead_by", time.Duration(skew)*time.Microsecond)
		} else if !skewed && reported {
			slog.Info("this machine's clock agrees again with the time that limits go by")
		}
		reported = skewed
	}
}
