// Package prefetch brings memory into the processor's cache ahead of its use.
package prefetch

// Lines loads each address, as Go has no prefetch instruction. The loads are independent and the
// loop is short, so the processor waits for their cache misses together. Nobody uses the result,
// which is there to keep the loads, so it does not matter what they race with.
//
//go:norace
//go:noinline
func Lines(lines []*byte) (sum byte) {
	for _, p := range lines {
		sum += *p
	}
	return sum
}
