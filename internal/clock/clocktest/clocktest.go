// Package clocktest has a clock source that moves only when a test says so.
package clocktest

import (
	"sync/atomic"

	"github.com/limitkv/limitkv/internal/micros"
)

// NewYear is 2027-01-01T00:00:00Z, where every Source starts.
const NewYear = 1_798_761_600 * micros.Second

// Source is a clock.Source whose zero value stands at NewYear.
type Source struct{ elapsed, step atomic.Int64 }

// Wall implements clock.Source.
func (s *Source) Wall() micros.Micros { return NewYear + s.Elapsed() + micros.Micros(s.step.Load()) }

// Elapsed implements clock.Source.
func (s *Source) Elapsed() micros.Micros { return micros.Micros(s.elapsed.Load()) }

// Pass lets time go by.
func (s *Source) Pass(d micros.Micros) { s.elapsed.Add(int64(d)) }

// StepWall moves the wall clock alone.
func (s *Source) StepWall(d micros.Micros) { s.step.Add(int64(d)) }
