package clock

import "github.com/limitkv/limitkv/internal/micros"

// BootSource is a Source whose machine has a clock that continues across restarts of the process.
type BootSource interface {
	// ReadBootClock returns a unique ID of the current boot, or "" if there is none, and the time since that boot.
	ReadBootClock() (bootID string, uptime micros.Micros)
}

// BootAnchor maps the boot clock to steady time. It lets a later process in the same boot measure
// its downtime without the wall clock. The zero value matches no boot.
type BootAnchor struct {
	BootID string
	// BootTime is the steady time at which the boot clock read 0.
	BootTime micros.Micros
}

func (c *Clock) readBootClock() (bootID string, uptime micros.Micros) {
	if source, ok := c.source.(BootSource); ok {
		return source.ReadBootClock()
	}
	return "", 0
}

// GetBootAnchor returns the current anchor. ok is false before Resume or Follow, and without a boot ID.
func (c *Clock) GetBootAnchor() (_ BootAnchor, ok bool) {
	if !c.initialized.Load() {
		return BootAnchor{}, false
	}
	// In this order, a delay between the two readings cannot move the next process's time forward.
	now := c.Now()
	bootID, uptime := c.readBootClock()
	return BootAnchor{BootID: bootID, BootTime: now - uptime}, bootID != ""
}

// SetBootAnchor gives Resume the anchor of a previous process.
func (c *Clock) SetBootAnchor(anchor BootAnchor) { c.bootAnchor.Store(&anchor) }

// extrapolateBootAnchor returns the current steady time according to the argument of SetBootAnchor.
func (c *Clock) extrapolateBootAnchor() (now micros.Micros, sameBoot bool) {
	anchor := c.bootAnchor.Load()
	bootID, uptime := c.readBootClock()
	if anchor == nil || bootID == "" || bootID != anchor.BootID {
		return 0, false
	}
	return anchor.BootTime + uptime, true
}
