//go:build faults

// Package fault is built here with hooks that inject the failures a test asks for.
package fault

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"sync/atomic"
	"syscall"
	"time"
)

// stallPoll is how often a stalled write looks whether it may go on.
const stallPoll = 10 * time.Millisecond

// setting returns the content of a file in the directory that LIMITKV_FAULT_DIR names, or
// nothing if there is none. Every hook reads afresh, so a fault holds from the moment that
// the test has written it, and from the first instruction of a new process.
func setting(name string) string {
	dir := os.Getenv("LIMITKV_FAULT_DIR")
	if dir == "" {
		return ""
	}
	value, _ := os.ReadFile(filepath.Join(dir, name))
	return string(value)
}

// Disk blocks while the setting "disk" is "stalled", and fails while it is "full".
func Disk() error {
	for ; ; time.Sleep(stallPoll) {
		switch setting("disk") {
		case "stalled":
		case "full":
			return syscall.ENOSPC
		default:
			return nil
		}
	}
}

// WallOffset is the setting "clock", such as -1h.
func WallOffset() time.Duration {
	offset, _ := time.ParseDuration(setting("clock")) // No setting is no offset.
	return offset
}

// Crash is kill -9 if the setting "crash" names the point.
func Crash(point Point) {
	if setting("crash") == string(point) {
		fmt.Fprintln(os.Stderr, "crashing on purpose during", point)
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL) // A process may always signal itself.
		select {}
	}
}

// injected is the bug of a test that runs its servers in its own process, or nil.
var injected atomic.Pointer[Bug]

// Inject makes every server in this process have a bug, until repair is called.
func Inject(bug Bug) (repair func()) {
	injected.Store(&bug)
	return func() { injected.Store(nil) }
}

// Broken reports whether the bug has been injected, or else whether the setting "bug" names it.
func Broken(bug Bug) bool {
	if active := injected.Load(); active != nil {
		return *active == bug
	}
	return setting("bug") == string(bug)
}

// Dialer makes calls come from the IP address in the setting "source".
func Dialer(dialer *net.Dialer) {
	if ip := net.ParseIP(setting("source")); ip != nil {
		dialer.LocalAddr = &net.TCPAddr{IP: ip}
	}
}

// CompactBytes is the setting "compact", if there is one.
func CompactBytes(normal int64) int64 {
	if bytes, err := strconv.ParseInt(setting("compact"), 10, 64); err == nil {
		return bytes
	}
	return normal
}
