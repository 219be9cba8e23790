package calendar

import (
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine/limiter"
)

// label names the calendar window that holds an instant, in the obvious way.
func label(p Period, at limiter.Micros, location *time.Location) [2]int {
	local := time.UnixMicro(int64(at)).In(location)
	switch p {
	case Year:
		return [2]int{local.Year()}
	case Month:
		return [2]int{local.Year(), int(local.Month())}
	case Week:
		year, number := local.ISOWeek()
		return [2]int{year, number}
	default:
		return [2]int{local.Year(), local.YearDay()}
	}
}

// Times are drawn near each zone's changes of offset, where days are short, long or start late.
func TestCalendarBoundsAreWhereTheLocalDateChanges(t *testing.T) {
	r := rand.New(rand.NewPCG(4, 4))
	for _, name := range strings.Fields(zoneNames) {
		zone, ok := ZoneNamed([]byte(strings.ToUpper(name)))
		require.True(t, ok, name)
		location, err := time.LoadLocation(zone)
		require.NoError(t, err, name)
		for range 12 {
			near := time.Date(2027+r.IntN(20), time.Month(1+r.IntN(12)), 15, 0, 0, 0, 0, location)
			if _, change := near.ZoneBounds(); !change.IsZero() {
				near = change
			}
			now := limiter.Micros(near.UnixMicro()+r.Int64N(int64(2*limiter.Day))) - limiter.Day
			p := []Period{Day, Day, Week, Month, Year}[r.IntN(5)]
			bounds := boundsAround(p, defaultAnchor, location, now)
			require.True(t, bounds[1] <= now && now < bounds[2], "%s %s at %d", name, p, now)
			for i, start := range bounds[:3] {
				require.NotEqual(t, label(p, start, location), label(p, start-1, location), "%s %s at %d", name, p, now)
				require.Equal(t, label(p, start, location), label(p, bounds[i+1]-1, location), "%s %s at %d", name, p, now)
			}
		}
	}
}

func date(t *testing.T, text string) Date {
	d, ok := ParseDate(text)
	require.True(t, ok, text)
	require.Equal(t, text, d.String())
	return d
}

func TestWindowsAreCountedFromADate(t *testing.T) {
	cache := NewCache()
	for _, c := range []struct {
		period                  Period
		from, now, name, bounds string
	}{
		{Month, "2026-03-15", "2027-01-14", "month UTC from 15", "2026-11-15 2026-12-15 2027-01-15 2027-02-15"},
		{Month, "2030-07-15", "2027-01-15", "month UTC from 15", "2026-12-15 2027-01-15 2027-02-15 2027-03-15"},
		{Month, "2026-01-31", "2027-02-28", "month UTC from 31", "2027-01-31 2027-02-28 2027-03-31 2027-04-30"},
		{Month, "2026-06-01", "2027-01-14", "month UTC", "2026-12-01 2027-01-01 2027-02-01 2027-03-01"},
		{Year, "2024-02-29", "2028-02-28", "year UTC from 02-29", "2026-02-28 2027-02-28 2028-02-29 2029-02-28"},
		{Week, "2027-01-03", "2027-01-09", "week UTC from Sunday", "2026-12-27 2027-01-03 2027-01-10 2027-01-17"},
		{Week, "2027-01-02", "2027-01-03", "week UTC from Saturday", "2026-12-26 2027-01-02 2027-01-09 2027-01-16"},
	} {
		var rule, again limiter.Rule
		now := limiter.Micros(date(t, c.now).time().UnixMicro())
		cache.SetWindow(&rule, &Window{Period: c.period, From: date(t, c.from)}, now)
		var bounds []string
		for _, bound := range rule.Calendar.Bounds {
			bounds = append(bounds, time.UnixMicro(int64(bound)).UTC().Format(time.DateOnly))
		}
		require.Equal(t, c.name, rule.Calendar.Name)
		require.Equal(t, c.bounds, strings.Join(bounds, " "))

		named, ok := Named(c.name)
		require.True(t, ok, c.name)
		NewCache().SetWindow(&again, &named, now)
		require.Equal(t, rule, again)
	}
}

func TestADurationIsCountedFromLocalMidnight(t *testing.T) {
	var rule limiter.Rule
	NewCache().SetWindow(&rule, &Window{Length: 30 * limiter.Day, Zone: "Asia/Tokyo", From: date(t, "1970-01-01")}, 0)
	require.Equal(t, limiter.Rule{Window: 30 * limiter.Day, Phase: 30*limiter.Day - 9*limiter.Hour}, rule)
	require.Equal(t, MaxDate, date(t, "9999-12-31"))
}

// Home looks up the name of every calendar that a region sends it.
func TestNamedIsStrictAndCheap(t *testing.T) {
	for _, name := range []string{"", "month", "month utc", "month Etc/UTC", "month Mars/Olympus", "hour UTC", "day UTC from 2", "month UTC from 1", "month UTC from 32", "month UTC "} {
		_, ok := Named(name)
		require.False(t, ok, name)
	}
	var w Window
	allocations := testing.AllocsPerRun(10, func() { w, _ = Named("year Europe/Paris from 12-31") })
	require.Equal(t, Window{Period: Year, Zone: "Europe/Paris", From: date(t, "1972-12-31")}, w)
	require.LessOrEqual(t, allocations, 2.0)
}
