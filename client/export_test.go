package client

import (
	"context"
	"time"
)

// HoldBatches makes the calls for a key's server gather in one batch, until the function that it
// returns has seen so many of them and lets them go.
func (c *Client) HoldBatches(key string) (sendAt func(calls int)) {
	if c.cluster != nil {
		if _, err := c.cluster.MasterForKey(context.Background(), key); err != nil { // Load the slot map.
			panic(err)
		}
	}
	b := c.batcherOf(key)
	b.mu.Lock()
	defer b.mu.Unlock()
	held := &batch{done: make(chan struct{})}
	b.next = held
	b.roundTrips += maxRoundTrips
	gathered := func() int {
		b.mu.Lock()
		defer b.mu.Unlock()
		return len(held.calls)
	}
	return func(calls int) {
		for gathered() < calls {
			time.Sleep(time.Millisecond)
		}
		b.mu.Lock()
		defer b.mu.Unlock()
		b.roundTrips -= maxRoundTrips
		go b.run(b.take())
	}
}
