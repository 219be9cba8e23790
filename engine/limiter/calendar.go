package limiter

import (
	_ "embed"
	"strings"
	"sync"

	"github.com/limitkv/limitkv/internal/format"
)

// Calendar is a fixed window whose length varies. The caller looks up the bounds, so deciding
// needs no time-zone data and replicas agree even when theirs differs. Make one with NewCalendar.
type Calendar struct {
	// Name identifies the window, as in "month Europe/Paris" or "year UTC from 03-15".
	Name string
	// Bounds are the wall times at which the previous, current, next and following windows
	// start. That leaves a whole window of slack for the op to reach the engine.
	Bounds [4]Micros

	// canonical is set if Name uses an alias of its zone.
	canonical string
}

// NewCalendar returns a calendar that, from V2 on, names the same limiter as any other
// spelling of its zone.
func NewCalendar(name string, bounds [4]Micros) *Calendar {
	c := &Calendar{Name: name, Bounds: bounds}
	period, rest, _ := strings.Cut(name, " ")
	zone, _, _ := strings.Cut(rest, " ")
	if target, isAlias := zoneAliases()[zone]; isAlias && len(name)-len(zone)+len(target) <= maxCalendarBytes {
		c.canonical = period + " " + target + rest[len(zone):]
	}
	return c
}

// NameAt returns the name under which a format version keeps the limiter.
func (c *Calendar) NameAt(version format.Version) string {
	if c.canonical == "" || version == format.V1 {
		return c.Name
	}
	return c.canonical
}

// endOf returns the end of the window that holds a wall time, or 0 if that is out of bounds.
func (c *Calendar) endOf(wall Micros) Micros {
	for i, end := range c.Bounds[1:] {
		if c.Bounds[i] <= wall && wall < end {
			return end
		}
	}
	return 0
}

//go:embed zonealiases.txt
var zoneAliasText string

var zoneAliases = sync.OnceValue(func() map[string]string {
	aliases := map[string]string{}
	for line := range strings.Lines(zoneAliasText) {
		if fields := strings.Fields(line); fields[0] != "#" {
			aliases[fields[0]] = fields[1]
		}
	}
	return aliases
})
