package client

import (
	"context"
	"errors"
	"os"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
)

// pulse tells an outage of one server from a queue for connections to it. Both make checks
// time out, but anyone can cause the queue by sending enough requests, and so it must not fail open.
type pulse struct {
	// prompt is half of the middleware's timeout.
	prompt time.Duration
	// until is the uptime at which the last prompt answer stops being recent.
	until atomic.Int64
}

// answered notes a reply to the check with this ID. A nil pulse notes nothing.
func (p *pulse) answered(id *guardedID) {
	if p != nil && id.age() < p.prompt {
		p.until.Store(int64(uptime() + p.prompt))
	}
}

// queued reports whether a check failed because it spent most of its time unsent, while
// the server was answering others promptly.
func (p *pulse) queued(id *guardedID, err error) bool {
	starved := errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded) ||
		errors.Is(err, redis.ErrPoolTimeout) || errors.Is(err, redis.ErrPoolExhausted)
	return starved && id.age() < p.prompt && uptime() < time.Duration(p.until.Load())
}
