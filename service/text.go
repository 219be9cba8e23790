package service

import (
	"fmt"
	"strings"

	"github.com/limitkv/limitkv/engine/calendar"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
)

// These write durations and limits as a user would type them, for replies and log lines.

// FormatDuration writes d in the largest unit that divides it.
func FormatDuration(d limiter.Micros) string {
	for _, unit := range []struct {
		name   string
		length limiter.Micros
	}{{"d", limiter.Day}, {"h", limiter.Hour}, {"m", limiter.Minute}, {"s", limiter.Second}, {"ms", limiter.Millisecond}} {
		if d%unit.length == 0 {
			return fmt.Sprint(int64(d/unit.length), unit.name)
		}
	}
	return fmt.Sprint(int64(d), "us")
}

// FormatWindow writes a window without its zone and date.
func FormatWindow(w *calendar.Window) string {
	if w.Period != calendar.None {
		return w.Period.String()
	}
	return FormatDuration(w.Length)
}

// FormatFrom writes the value of a window's FROM, or nothing if it has none.
func FormatFrom(w *calendar.Window) string {
	switch {
	case w.FromFirst:
		return "first"
	case w.From != 0:
		return w.From.String()
	}
	return ""
}

// FormatLimit writes a limit as RL.POLICY SET takes it, without its label.
func FormatLimit(l *policy.Limit) string {
	words := []string{l.Algorithm.String(), fmt.Sprint(l.Count), FormatWindow(&l.Window)}
	option := func(given bool, text ...string) {
		if given {
			words = append(words, text...)
		}
	}
	option(l.Burst != 0, "BURST", fmt.Sprint(l.Burst))
	option(l.Block != 0, "BLOCK", FormatDuration(l.Block))
	option(l.Window.Zone != "", "TZ", l.Window.Zone)
	option(FormatFrom(&l.Window) != "", "FROM", FormatFrom(&l.Window))
	option(l.Variant&limiter.OwnCost != 0, "COST", fmt.Sprint(l.Cost))
	option(l.Variant&limiter.Shadow != 0, "SHADOW")
	option(l.Variant&limiter.Global != 0, "GLOBAL")
	return strings.Join(words, " ")
}

// LimiterWindow writes the window that is part of a limiter's name, such as "1m", "1h from
// first" or "month Europe/Paris from 15".
func LimiterWindow(window, phase limiter.Micros, calendarName string, variant limiter.Variant) string {
	switch {
	case calendarName != "":
		return calendarName
	case variant&limiter.FromFirst != 0:
		return FormatDuration(window) + " from first"
	case phase != 0:
		return FormatDuration(window) + " from +" + FormatDuration(phase)
	}
	return FormatDuration(window)
}
