package calendar

import (
	"hash/maphash"
	"sync/atomic"
	"time"

	"github.com/limitkv/limitkv/engine/limiter"
)

// cachedWindows leaves few collisions among the 31 billing days in a few dozen zones.
const cachedWindows = 4096

// Cache remembers where windows begin, as working that out is slow. It is safe for concurrent
// use, takes no lock, and allocates only on a miss. Make one with NewCache.
type Cache struct {
	seed    maphash.Seed
	entries [cachedWindows]atomic.Pointer[cached]
}

type cached struct {
	key cacheKey
	// calendar is nil for a window of constant length, which has a phase instead.
	calendar *limiter.Calendar
	phase    limiter.Micros
}

type cacheKey struct {
	period Period
	zone   string
	anchor anchor
	// from is set only for a window of constant length.
	from Date
}

// NewCache returns an empty cache.
func NewCache() *Cache { return &Cache{seed: maphash.MakeSeed()} }

// SetWindow gives a rule the window w, as it stands at the wall time now.
func (c *Cache) SetWindow(r *limiter.Rule, w *Window, now limiter.Micros) {
	r.Window, r.Calendar, r.Phase = w.Length, nil, 0
	switch {
	case w.FromFirst:
		r.Variant |= limiter.FromFirst
	case w.Plain():
	case w.Period == None:
		r.Phase = (c.lookUp(cacheKey{zone: w.Zone, from: w.From}, now).phase%w.Length + w.Length) % w.Length
	default:
		r.Window, r.Calendar = 0, c.lookUp(cacheKey{period: w.Period, zone: w.Zone, anchor: w.anchor()}, now).calendar
	}
}

func (c *Cache) lookUp(key cacheKey, now limiter.Micros) *cached {
	slot := &c.entries[maphash.Comparable(c.seed, key)%cachedWindows]
	entry := slot.Load()
	if entry != nil && entry.key == key && (entry.calendar == nil || entry.calendar.Bounds[1] <= now && now < entry.calendar.Bounds[2]) {
		return entry
	}
	entry = &cached{key: key}
	if location := locationOf(key.zone); key.period == None {
		entry.phase = startOfDay(key.from.time(), location)
	} else {
		entry.calendar = limiter.NewCalendar(key.anchor.name(key.period, key.zone), boundsAround(key.period, key.anchor, location, now))
	}
	slot.Store(entry)
	return entry
}

// boundsAround returns the starts of the window that holds now, the one before and the two after.
func boundsAround(p Period, a anchor, location *time.Location, now limiter.Micros) (bounds [4]limiter.Micros) {
	local := time.UnixMicro(int64(now)).In(location)
	start := func(step int) limiter.Micros { return startOfDay(a.firstDay(p, local, step), location) }
	previous := -1
	if start(0) > now {
		previous--
	}
	for i := range bounds {
		bounds[i] = start(previous + i)
	}
	return bounds
}

// firstDay returns the date on which a window starts, as midnight in UTC. Step 0 is the window
// that starts in local's own week, month or year, which may be after local.
func (a anchor) firstDay(p Period, local time.Time, step int) time.Time {
	year, month, day := local.Date()
	switch p {
	case Week:
		day += int(a.weekday-local.Weekday()) + 7*step
	case Month:
		month += time.Month(step)
		day = min(a.day, daysIn(year, month))
	case Year:
		year, month = year+step, a.month
		day = min(a.day, daysIn(year, month))
	default:
		day += step
	}
	return time.Date(year, month, day, 0, 0, 0, 0, time.UTC)
}

func daysIn(year int, month time.Month) int {
	return time.Date(year, month+1, 0, 0, 0, 0, 0, time.UTC).Day()
}

// startOfDay returns the first instant at which the local date is midnight's, or later.
// time.Date will not do: where daylight saving skips or repeats midnight, it may pick either side.
func startOfDay(midnight time.Time, location *time.Location) limiter.Micros {
	// Walk the zone's offsets from a day before, which no offset reaches.
	for from := midnight.AddDate(0, 0, -1).In(location); ; {
		_, offset := from.Zone()
		_, until := from.ZoneBounds()
		start := midnight.Add(-time.Duration(offset) * time.Second)
		if !until.After(from) || start.Before(until) {
			return limiter.Micros(max(start.UnixMicro(), from.UnixMicro()))
		}
		from = until
	}
}
