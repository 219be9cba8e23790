package envoy

import (
	"log/slog"
	"sync/atomic"

	"github.com/limitkv/limitkv/gateway/envoy/rules"
)

// Config is the rules in force, and what has been counted under them. It is a
// prometheus.Collector, and is safe for concurrent use.
type Config struct {
	loaded     atomic.Pointer[loadedRules]
	loadFailed atomic.Bool

	callsOK, callsOverLimit, callsInvalid, callsUndecided atomic.Uint64
	unknownDomains                                        atomic.Uint64
}

// loadedRules is one version of the files.
type loadedRules struct {
	*rules.Set
	// counters has those of each rule, at its index.
	counters []*counters
	series   *seriesTable
}

// IsLoaded reports whether any Load has succeeded.
func (c *Config) IsLoaded() bool { return c.loaded.Load() != nil }

// Load puts the rules at path in force. If it fails, the old ones stay. It fails if parsing and
// storing the rules would take more than maxBytes of memory. Calls must not overlap.
func (c *Config) Load(path string, maxBytes uint64) error {
	set, err := rules.Load(path, maxBytes)
	c.loadFailed.Store(err != nil)
	if err != nil {
		return err
	}
	for _, warning := range set.Warnings {
		slog.Warn("a file of Envoy rules may not do what was meant", "cause", warning)
	}
	var earlier *seriesTable
	if old := c.loaded.Load(); old != nil {
		earlier = old.series
	}
	next := &loadedRules{Set: set}
	next.series, next.counters = newSeriesTable(set.Rules, earlier)
	c.loaded.Store(next)
	return nil
}
