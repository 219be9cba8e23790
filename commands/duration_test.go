package commands

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine/calendar"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/service"
)

var durations = map[string]unit{
	"60": {length: limiter.Minute}, "0.5": {length: 500_000}, ".25": {length: 250_000}, "60.0": {length: limiter.Minute},
	"0.30000000000000004": {length: 300_000}, "1.5ms": {length: 1500}, "500MS": {length: 500_000}, "1500µs": {length: 1500},
	"1h30m": {length: 90 * limiter.Minute}, "1H 30min": {length: 90 * limiter.Minute}, "1m0s": {length: limiter.Minute},
	"10 seconds": {length: 10 * limiter.Second}, "Minute": {length: limiter.Minute}, "HOUR": {length: limiter.Hour},
	"1000000s": {length: 1_000_000 * limiter.Second}, "366d": {length: limiter.MaxWindow}, "24h": {length: limiter.Day},
	"day": {limiter.Day, calendar.Day}, "1D": {limiter.Day, calendar.Day}, "1w": {limiter.Week, calendar.Week}, "2w": {length: 2 * limiter.Week},
	"1d0h": {length: limiter.Day}, "month": {period: calendar.Month}, "1mo": {period: calendar.Month},
}

func TestDurations(t *testing.T) {
	for text, want := range durations {
		length, p, err := parseDuration([]byte(text), limiter.MaxWindow)
		require.NoError(t, err, text)
		require.Equal(t, want, unit{length, p}, text)
	}
}

func TestBadDurationsNameTheirCause(t *testing.T) {
	for want, texts := range map[string][]string{
		"is not a duration": {"", "s", "m", "-1", "1e3", "1q", "1h30", "1..5", "1.2.3s", "days", "1,5", "1.s"},
		"minutes or months": {"1M", "1h30M"},
		"nanoseconds":       {"1000000", "60000000000", "31622401", "99999999999999999999999"},
		"from 1ms to 366d":  {"0", "0s", "999us", "0.0009", "367d", "99999999999999999999999w"},
		"counts months":     {"2mo", "1mo1d"},
	} {
		for _, text := range texts {
			_, _, err := parseDuration([]byte(text), limiter.MaxWindow)
			require.ErrorContains(t, err, want, text)
		}
	}
}

func FuzzDuration(f *testing.F) {
	for text := range durations {
		f.Add([]byte(text))
	}
	f.Add([]byte("1y"))
	f.Fuzz(func(t *testing.T, text []byte) {
		length, p, err := parseDuration(text, limiter.MaxWindow)
		if err != nil || p == calendar.Month || p == calendar.Year {
			require.Zero(t, length)
			return
		}
		require.GreaterOrEqual(t, length, limiter.MinWindow)
		require.LessOrEqual(t, length, limiter.MaxWindow)
		again, _, err := parseDuration([]byte(service.FormatDuration(length)), limiter.MaxWindow)
		require.NoError(t, err)
		require.Equal(t, length, again)
	})
}
