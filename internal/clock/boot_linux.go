package clock

import (
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

const bootClock = unix.CLOCK_BOOTTIME

// readBootID returns "" if the ID is unavailable.
func readBootID() string {
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return ""
	}
	// A time namespace shifts the boot clock. Kernels without time namespaces lack the file.
	offsets, _ := os.ReadFile("/proc/self/timens_offsets")
	return strings.Join(strings.Fields(string(id)+" "+string(offsets)), " ")
}
