//go:build linux

package main

import (
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/limitkv/limitkv/tests/testbed"
)

// crowd is the connections of a closed loop.
type crowd []caller

func connect(kind clientKind, to endpoint, t *traffic, connections int) (c crowd, err error) {
	newCaller := kind.connector(to)
	for range connections {
		next, err := newCaller(t.stream())
		if err != nil {
			c.close()
			return nil, err
		}
		c = append(c, next)
	}
	return c, nil
}

func (c crowd) close() {
	for _, caller := range c {
		caller.Close()
	}
}

// run has each connection make round trips of next() calls until that is 0.
func (c crowd) run(next func() int, patience time.Duration) (total tally, err error) {
	// One timer bounds a hang; a deadline on each round trip would slow the load.
	defer time.AfterFunc(patience, c.close).Stop()
	var group errgroup.Group
	tallies := make([]tally, len(c))
	for i, caller := range c {
		group.Go(func() error {
			for n := next(); n > 0; n = next() {
				if err := caller.roundTrip(n, &tallies[i]); err != nil {
					return err
				}
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return total, err
	}
	for _, t := range tallies {
		total.add(t)
	}
	return total, total.verify()
}

// runFor returns how long it really took, with the last replies.
func (c crowd) runFor(length time.Duration, depth int) (tally, time.Duration, error) {
	var batch atomic.Int64
	batch.Store(int64(depth))
	began := time.Now()
	defer time.AfterFunc(length, func() { batch.Store(0) }).Stop()
	t, err := c.run(func() int { return int(batch.Load()) }, length+testbed.Patience)
	return t, time.Since(began), err
}

// runCalls makes exactly that many calls.
func (c crowd) runCalls(calls, depth int) error {
	const slowestCall = 100 * time.Microsecond
	var taken atomic.Int64
	_, err := c.run(func() int { return min(depth, calls+depth-int(taken.Add(int64(depth)))) },
		time.Duration(calls)*slowestCall+testbed.Patience)
	return err
}
