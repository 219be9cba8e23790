package client

import (
	"context"
	"time"

	"github.com/redis/go-redis/v9"
)

// timing is how long a go-redis client can go on with one command.
type timing struct {
	// retrying is the time from sending the first copy to sending the last.
	retrying time.Duration
	// transit is how long after it is sent a copy may still be decided.
	transit time.Duration
	// obeysDeadlines means that no step of a call outlasts its context's deadline.
	obeysDeadlines bool
	// resends is false if the client was told not to send a command again when its connection fails.
	resends bool
}

const (
	// usualTimeout is go-redis's default for dialling and reading. It stands in for one
	// that is unknown or switched off.
	usualTimeout = 5 * time.Second
	// minTransit covers the server's default --request-timeout of 2s, for which it may
	// hold a call that the client has already given up on.
	minTransit = 3 * time.Second
	// maxKeep is the server's.
	maxKeep = 24 * time.Hour
)

// timingOf reads options in which go-redis has already filled in its defaults, except
// for those that a Ring or ClusterClient passes on to the clients of its servers.
func timingOf(rdb redis.UniversalClient) timing {
	switch rdb := rdb.(type) {
	case interface{ Options() *redis.Options }: // Client and FailoverClient.
		o := rdb.Options()
		t := newTiming(1+o.MaxRetries, o.DialTimeout, o.ReadTimeout, o.MaxRetryBackoff)
		t.obeysDeadlines = o.ContextTimeoutEnabled && o.ReadTimeout >= 0 && o.WriteTimeout >= 0
		return t
	case interface{ Options() *redis.RingOptions }:
		o := rdb.Options()
		return newTiming(1+o.MaxRetries, o.DialTimeout, o.ReadTimeout, o.MaxRetryBackoff)
	case interface{ Options() *redis.ClusterOptions }:
		o := rdb.Options()
		return newTiming((1+o.MaxRedirects)*(1+max(o.MaxRetries, 0)), o.DialTimeout, o.ReadTimeout, o.MaxRetryBackoff)
	}
	return newTiming(4, usualTimeout, usualTimeout, time.Second)
}

// newTiming allows for every attempt to time out, and for one slow dial. go-redis can take
// longer still, waiting for its pool or redialling; a guardedID then stops it.
func newTiming(attempts int, dial, read, backoff time.Duration) timing {
	if dial <= 0 {
		dial = usualTimeout
	}
	if read <= 0 {
		read = usualTimeout
	}
	transit := min(max(read, minTransit), maxKeep/2)
	retrying := dial.Seconds() + float64(attempts)*(read.Seconds()+max(backoff, 0).Seconds())
	return timing{retrying: time.Duration(min(retrying, (maxKeep-transit).Seconds()) * float64(time.Second)), transit: transit, resends: attempts > 1}
}

// keep is how long an ID must be remembered for the retries of a call under ctx to charge once.
func (t timing) keep(ctx context.Context) time.Duration {
	if deadline, ok := ctx.Deadline(); ok {
		return t.keepFor(max(time.Until(deadline), 0))
	}
	return t.keepFor(t.retrying)
}

// keepFor is keep for a call that is given up after timeout.
func (t timing) keepFor(timeout time.Duration) time.Duration {
	return (min(t.retrying, timeout) + t.transit).Round(time.Millisecond)
}
