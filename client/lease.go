package client

import (
	"context"
	"time"
)

// Lease is one holder's share of a key's pool. It ends by itself after TTL.
type Lease struct {
	Key string
	// Limit is the size of the pool.
	Limit int64
	TTL   time.Duration
	// ID names the holder.
	ID   string
	Cost int64
}

// NewLease describes a lease of cost 1 with a random ID. It does not acquire it.
func NewLease(key string, limit int64, ttl time.Duration) Lease {
	return Lease{Key: key, Limit: limit, TTL: ttl, ID: NewID(), Cost: 1}
}

func (l *Lease) validate() error {
	if err := validateKey(l.Key); err != nil {
		return err
	}
	return validateID(l.ID)
}

// Acquire takes a lease if the pool has room, or renews it if it is held.
func (c *Client) Acquire(ctx context.Context, lease Lease) (Result, error) {
	if err := lease.validate(); err != nil {
		return Result{}, err
	}
	if lease.Cost < 1 {
		return Result{}, invalid("a lease costs at least 1; NewLease sets that")
	}
	id := countedID(lease.ID) // A copy only renews the lease.
	return c.decide(ctx, &call{key: lease.Key, writes: true, id: id},
		"rl.acquire", lease.Key, lease.Limit, new(span).set(lease.TTL), id, "COST", lease.Cost)
}

// Release ends a lease. It returns false if it had already ended, perhaps by a copy of
// this call whose reply was lost.
func (c *Client) Release(ctx context.Context, lease Lease) (bool, error) {
	if err := lease.validate(); err != nil {
		return false, err
	}
	id := countedID(lease.ID)
	n, err := c.count(ctx, lease.Key, id, "rl.release", lease.Key, id)
	return n == 1, err
}
