package background

import "sync/atomic"

// Gate makes others wait while one goroutine does something. The zero Gate is open, and an
// open one costs a single load.
type Gate struct{ opened atomic.Pointer[chan struct{}] }

// Shut closes the gate until open is called. Only one goroutine may have it shut.
func (g *Gate) Shut() (open func()) {
	opened := make(chan struct{})
	g.opened.Store(&opened)
	return func() {
		g.opened.Store(nil)
		close(opened)
	}
}

// IsShut reports whether Pass would wait.
func (g *Gate) IsShut() bool { return g.opened.Load() != nil }

// Pass waits until the gate is open.
func (g *Gate) Pass() {
	if opened := g.opened.Load(); opened != nil {
		<-*opened
	}
}
