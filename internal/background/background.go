// Package background runs the work that goes on beside serving, and keeps it from
// getting in the way.
package background

import (
	"context"
	"sync"
	"time"
)

// Group owns some goroutines. Make one with NewGroup.
type Group struct {
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup
}

// NewGroup returns a group with nothing running.
func NewGroup() *Group {
	g := &Group{}
	g.ctx, g.cancel = context.WithCancel(context.Background())
	return g
}

// Context ends when Stop is called.
func (g *Group) Context() context.Context { return g.ctx }

// Go runs work, which returns soon after the group's context ends.
func (g *Group) Go(work func()) { g.running.Go(work) }

// Every runs work over and over, with a pause between runs.
func (g *Group) Every(between time.Duration, work func()) {
	g.Go(func() {
		for g.Sleep(between) {
			work()
		}
	})
}

// Sleep waits for d, and reports whether the group is still running.
func (g *Group) Sleep(d time.Duration) bool {
	select {
	case <-g.ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

// Cancel ends the context, and does not wait.
func (g *Group) Cancel() { g.cancel() }

// Stop ends the context and waits for the goroutines.
func (g *Group) Stop() {
	g.cancel()
	g.running.Wait()
}

// A long job would keep its core for 10 ms at a time, and on a single core nobody would look
// at the network meanwhile. It works in slices instead, and aims at a quarter of the time.
const (
	minSlice, maxSlice = 150 * time.Microsecond, time.Millisecond
	pausePerSlice      = 3
	maxPause           = time.Millisecond
)

// Pacer returns a function for a long job to call between its steps. On a busy server a pause
// lasts longer than asked, and so the next slice does too, or the job would never end.
func Pacer() (rest func()) {
	began, slice := time.Now(), minSlice
	return func() {
		if stopped := time.Now(); stopped.Sub(began) >= slice {
			time.Sleep(min(pausePerSlice*stopped.Sub(began), maxPause))
			began = time.Now()
			slice = max(minSlice, min(began.Sub(stopped)/(2*pausePerSlice), maxSlice))
		}
	}
}
