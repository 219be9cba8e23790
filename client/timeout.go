package client

import (
	"context"
	"sync/atomic"
	"time"
)

// timeoutSteps is how finely checks are timed: one gets at least 255/256 of its timeout.
const timeoutSteps = 256

// timeouts ends the middleware's checks. Those that start at nearly the same time share a timer,
// since one each would be a fifth of the cost of a request.
type timeouts struct {
	length time.Duration
	latest atomic.Pointer[expiry]
}

// expiry is a channel that is closed one timeout after the uptime began.
type expiry struct {
	began time.Duration
	done  chan struct{}
}

// start returns the context of a check. It has the request's values, but does not end with the
// request: the caller can end that at will, and must not be able to stop being charged.
func (t *timeouts) start(request context.Context) context.Context {
	now, e := uptime(), t.latest.Load()
	if e == nil || now-e.began > t.length/timeoutSteps {
		done := make(chan struct{})
		time.AfterFunc(t.length, func() { close(done) })
		e = &expiry{now, done}
		t.latest.Store(e)
	}
	return &checkContext{context.WithoutCancel(request), e.done}
}

// checkContext times out without having a Deadline, which go-redis might put on a socket. Under a
// flood every check gets its connection at the last moment. Cutting those short would close the
// connections, and a healthy server would then seem to be down.
type checkContext struct {
	context.Context
	done chan struct{}
}

func (c *checkContext) Done() <-chan struct{} { return c.done }

func (c *checkContext) Err() error {
	select {
	case <-c.done:
		return context.DeadlineExceeded
	default:
		return nil
	}
}
