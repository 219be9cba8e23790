// Package enginememory puts the memory gauge's readings into the engine's terms, for both
// kinds of node.
package enginememory

import (
	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/background"
	"github.com/limitkv/limitkv/internal/memory"
)

// Memory is a gauge as a node uses it.
type Memory struct{ gauge *memory.Gauge }

// Of returns the view of a gauge.
func Of(gauge *memory.Gauge) Memory { return Memory{gauge} }

// Pressure returns what the engine should refuse now.
func (m Memory) Pressure() limiter.Pressure {
	switch m.gauge.Level() {
	case memory.Full:
		return limiter.NoGrowth
	case memory.Short:
		return limiter.NoNewKeys
	default:
		return limiter.Roomy
	}
}

// Sweep removes e's expired records, sooner if memory is short.
func (m Memory) Sweep(e *engine.Engine) {
	catalogBytes := e.Policies().SizeBytes()
	rebuilt := e.Sweep(m.Pressure(), background.Pacer())
	if rebuilt > 0 || e.Policies().SizeBytes() < catalogBytes {
		m.gauge.Freed()
	}
}
