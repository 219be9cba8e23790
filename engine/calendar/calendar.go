// Package calendar turns a window, as a user names it, into a rule's window: it works out
// where days, weeks, months and years begin in a time zone, and from a billing date.
package calendar

import (
	"cmp"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/format"
)

// Period is a window that follows the calendar. The values are part of the stored formats.
type Period uint8

// The periods. Unless a date anchors them, a week starts on Monday, and the others on the 1st.
const (
	None Period = iota
	Day
	Week
	Month
	Year
)

func (p Period) String() string { return [...]string{"", "day", "week", "month", "year"}[p] }

// Date is a day of the calendar, with 1970-01-01 as 1. The zero Date is none.
type Date uint32

// MaxDate is 9999-12-31.
const MaxDate Date = 2_932_897

const secondsPerDay = 24 * 60 * 60

// ParseDate reads a date such as 2026-03-15, from 1970 on.
func ParseDate(text string) (_ Date, ok bool) {
	t, err := time.Parse(time.DateOnly, text)
	if err != nil || t.Unix() < 0 {
		return 0, false
	}
	return Date(t.Unix()/secondsPerDay + 1), true
}

func (d Date) time() time.Time { return time.Unix(int64(d-1)*secondsPerDay, 0).UTC() }

func (d Date) String() string { return d.time().Format(time.DateOnly) }

// Window is a limit's window with all that says where it begins.
type Window struct {
	// Length is 0 for a month or a year.
	Length limiter.Micros
	// Period is set if the window follows the calendar, which only a fixed one can.
	Period Period
	// Zone is a name that ZoneNamed returned. Empty means UTC.
	Zone string
	// From is a date whose midnight windows are counted from.
	From Date
	// FromFirst makes each window start at its first charge, and last for Length.
	FromFirst bool
}

// Plain reports whether Length says all there is to say. A day in UTC is the same window as 24h.
func (w *Window) Plain() bool {
	return !w.FromFirst && (w.Period == None && w.From == 0 || w.Period == Day && w.Zone == "")
}

// HasSameBoundaries reports whether two windows name the same limiter. It uses no time zone data, so every replica
// gets the same result. It therefore treats two dates of a constant-length window as different in any zone but UTC.
func (w *Window) HasSameBoundaries(other *Window) bool {
	return w.getIdentity() == other.getIdentity()
}

// windowIdentity is equal for windows that have the same boundaries.
type windowIdentity struct {
	length, phase limiter.Micros
	calendarName  string
	fromFirst     bool
}

func (w *Window) getIdentity() windowIdentity {
	if w.FromFirst || w.Plain() {
		return windowIdentity{length: w.Length, fromFirst: w.FromFirst}
	}
	// The name resolves the aliases of the zone.
	name := limiter.NewCalendar(w.anchor().name(w.Period, w.Zone), [4]limiter.Micros{}).NameAt(format.V3)
	midnight := limiter.Micros(w.From-1) * limiter.Day
	switch {
	case w.Period != None:
		return windowIdentity{calendarName: name}
	case w.Zone == "":
		return windowIdentity{length: w.Length, phase: midnight % w.Length}
	}
	return windowIdentity{length: w.Length, phase: midnight, calendarName: name}
}

// anchor is what matters of a From date: dates with the same anchor give the same boundaries.
type anchor struct {
	weekday time.Weekday
	month   time.Month
	day     int
}

var defaultAnchor = anchor{time.Monday, time.January, 1}

func (w *Window) anchor() anchor {
	a := defaultAnchor
	switch from := w.From.time(); {
	case w.From == 0:
	case w.Period == Week:
		a.weekday = from.Weekday()
	case w.Period == Month:
		a.day = from.Day()
	case w.Period == Year:
		a.month, a.day = from.Month(), from.Day()
	}
	return a
}

// name identifies a calendar window within a key, as in "month Europe/Paris from 15".
func (a anchor) name(p Period, zone string) string {
	name := p.String() + " " + cmp.Or(zone, "UTC")
	switch {
	case a == defaultAnchor:
		return name
	case p == Week:
		return name + " from " + a.weekday.String()
	case p == Month:
		return fmt.Sprintf("%s from %d", name, a.day)
	default:
		return fmt.Sprintf("%s from %02d-%02d", name, a.month, a.day)
	}
}

// windowsInUTC has a window for each name that a calendar in UTC can have. Every anchor is that
// of some day in the leap year 1972.
var windowsInUTC = sync.OnceValue(func() map[string]Window {
	const firstOf1972 Date = 731
	windows := map[string]Window{}
	for period := Day; period <= Year; period++ {
		for w := (Window{Period: period, From: firstOf1972}); w.From < firstOf1972+366; w.From++ {
			windows[w.anchor().name(period, "")] = w
		}
	}
	return windows
})

// Named returns a window that has the name of a limiter's calendar.
func Named(name string) (Window, bool) {
	period, rest, _ := strings.Cut(name, " ")
	spelled, _, _ := strings.Cut(rest, " ")
	zone, knownZone := ZoneNamed([]byte(spelled))
	w, knownWindow := windowsInUTC()[period+" UTC"+rest[len(spelled):]]
	if !knownZone || !knownWindow || spelled != cmp.Or(zone, "UTC") {
		return Window{}, false
	}
	w.Zone = zone
	return w, true
}
