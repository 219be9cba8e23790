//go:build !linux

package clock

import "golang.org/x/sys/unix"

// On macOS this clock goes on during sleep, and the one that Go reads does not.
const bootClock = unix.CLOCK_MONOTONIC

// readBootID returns "" on a system without a boot ID.
func readBootID() string { return "" }
