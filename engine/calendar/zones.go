package calendar

import (
	_ "embed"
	"strings"
	"sync"
	"time"
	_ "time/tzdata" // Zones must work in an image that has no files but the binary.
)

// zoneNames lists the IANA zones, from the tz database (public domain). The time package
// cannot list them, and finds them only in their exact letter case.
//
//go:embed zones.txt
var zoneNames string

// MaxZoneBytes is longer than any zone's name.
const MaxZoneBytes = 40

// zonesByLowerName has every zone's name as the tz database spells it, and "" for UTC's names.
var zonesByLowerName = sync.OnceValue(func() map[string]string {
	zones := map[string]string{}
	for _, name := range strings.Fields(zoneNames) {
		zones[strings.ToLower(name)] = name
		switch strings.TrimPrefix(name, "Etc/") {
		case "UTC", "UCT", "Universal", "Zulu", "GMT", "GMT0", "GMT+0", "GMT-0", "Greenwich":
			zones[strings.ToLower(name)] = ""
		}
	}
	return zones
})

// ZoneNamed returns the Window.Zone for an IANA name in any letter case.
func ZoneNamed(name []byte) (zone string, ok bool) {
	if len(name) > MaxZoneBytes {
		return "", false
	}
	lower := make([]byte, 0, MaxZoneBytes)
	for _, c := range name {
		if 'A' <= c && c <= 'Z' {
			c += 'a' - 'A'
		}
		lower = append(lower, c)
	}
	zone, ok = zonesByLowerName()[string(lower)]
	return zone, ok
}

// locationOf loads a zone. All that ZoneNamed returns are in the embedded database. One that a
// later release has stored in a policy, and this one lacks, keeps its name and has UTC's days.
func locationOf(zone string) *time.Location {
	location, err := time.LoadLocation(zone)
	if err != nil {
		return time.FixedZone(zone, 0)
	}
	return location
}
