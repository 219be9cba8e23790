package memory

import "github.com/limitkv/limitkv/internal/admission"

// connectionUsage is the memory attributed to connections during one poll interval.
type connectionUsage struct {
	// peakBytes is the most that open connections had reserved, for heap and stacks together.
	peakBytes uint64
	// retainedBytes is the heap that closed connections have left behind.
	retainedBytes uint64
}

func readConnectionUsage(pool *admission.Pool) connectionUsage {
	return connectionUsage{peakBytes: uint64(pool.TakePeak()), retainedBytes: uint64(pool.RetainedBytes())}
}

// measurement is the result of one collection.
type measurement struct {
	// dataBytes excludes all memory that connections have caused. It decides refusals.
	dataBytes uint64
	// unavailableBytes excludes only what connections have reserved. It decides evictions, so
	// connections pay for the memory that they cause beyond their reservations.
	unavailableBytes uint64
}

// dataMeter separates the data's share of the heap from the connections'. It belongs to Gauge.Run.
type dataMeter struct {
	cycles uint64
	// latest and previous are from the last two collections that were observed.
	latest, previous measurement
	// pendingPeakBytes is the connections' peak since the earliest time at which the next collection
	// can have started. latestPeakBytes is the peak that was subtracted from latest.
	pendingPeakBytes, latestPeakBytes uint64
}

// getRecentConnectionBytes returns the most that connections may have on the heap now, garbage included.
func (m *dataMeter) getRecentConnectionBytes() uint64 {
	return max(m.pendingPeakBytes, m.latestPeakBytes)
}

// update takes one poll's readings, of which connections must be the later. It reports whether a
// collection has ended since the previous poll.
func (m *dataMeter) update(now *heap, connections connectionUsage) (isNewCycle bool) {
	m.pendingPeakBytes = max(m.pendingPeakBytes, connections.peakBytes)
	if now.cycles == m.cycles && now.cycles > 0 {
		return false
	}
	// Under two thirds of an idle connection's reservation is stack. Stacks beyond that share and the
	// server's own have grown while running commands, and take several collections to shrink.
	const serverStackBytes = 1 << 20
	reservedBytes := m.pendingPeakBytes
	expectedStackBytes := min(now.stacks, reservedBytes/3*2+serverStackBytes)
	m.previous = m.latest
	m.latest = measurement{
		dataBytes:        subtractClamped(now.live+expectedStackBytes, reservedBytes+connections.retainedBytes),
		unavailableBytes: subtractClamped(now.used(), reservedBytes),
	}
	m.cycles = now.cycles
	m.latestPeakBytes = reservedBytes
	// The next collection may have started during this poll interval, and then counts as live the
	// connections that have closed since.
	m.pendingPeakBytes = connections.peakBytes
	return true
}

// getConfirmed returns the minimum of the last two measurements. Garbage that is allocated during a
// collection counts as live, so one measurement is not enough to refuse live keys or evict connections.
func (m *dataMeter) getConfirmed() measurement {
	return measurement{
		dataBytes:        min(m.latest.dataBytes, m.previous.dataBytes),
		unavailableBytes: min(m.latest.unavailableBytes, m.previous.unavailableBytes),
	}
}

func subtractClamped(a, b uint64) uint64 { return a - min(a, b) }
