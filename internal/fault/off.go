//go:build !faults

// Package fault is where tests inject failures into a real server. In a normal
// build every hook is empty and compiles to nothing; only a binary built with
// the "faults" tag can be told to misbehave.
package fault

import (
	"net"
	"time"
)

// Disk runs before each write or sync that can fail. It may block, as a stalled
// disk does, or return the error of a full one.
func Disk() error { return nil }

// WallOffset is added to the wall clock, and not to elapsed time.
func WallOffset() time.Duration { return 0 }

// Crash may kill the process at the named point.
func Crash(Point) {}

// Broken reports whether the server should commit the named bug on purpose.
func Broken(Bug) bool { return false }

// Dialer may adjust how peers are dialled, so that a proxy can tell who calls.
func Dialer(*net.Dialer) {}

// CompactBytes may lower the amount of log that triggers a snapshot.
func CompactBytes(normal int64) int64 { return normal }
