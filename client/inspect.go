package client

import (
	"context"
	"time"

	"github.com/redis/go-redis/v9"
)

// KeyState is everything that is live under a key.
type KeyState struct {
	// Ban is the one that denies the key, and Assignment the one that gives it its policy, if any.
	Ban        *Ban
	Assignment *Assignment
	// Hidden has the assignments that a temporary Assignment hides, up to the first permanent one.
	Hidden   []Assignment
	Limiters []LimiterState
	// Pool is the usage of all the Leases together.
	Pool   Usage
	Leases []LeaseState
	// MoreLeases counts those that a very large pool has beyond Leases.
	MoreLeases int64
}

// Usage is how much of a limiter or pool is taken.
type Usage struct {
	Limit, Used, Remaining int64
	// Reset is the time until none of it is.
	Reset time.Duration
}

// LimiterState describes one limiter.
type LimiterState struct {
	Usage
	Algorithm Algorithm
	// Window is in the server's words, such as "1m" or "month Europe/Paris".
	Window string
	// Capacity is the burst of a bucket, and otherwise the limit.
	Capacity int64
	// Locked is the time until a lockout ends.
	Locked time.Duration
	// Label is its name in the key's policy, if it has one there.
	Label                   string
	OwnCost, Shadow, Global bool
	// IDs is how many IDs it remembers, and IDsExpire the time until the last is forgotten.
	IDs       int64
	IDsExpire time.Duration
}

// LeaseState describes one lease.
type LeaseState struct {
	ID   string
	Cost int64
	TTL  time.Duration
}

// Inspect returns the ban, policy, limiters, locks and leases of a key.
func (c *Client) Inspect(ctx context.Context, key string) (state KeyState, err error) {
	if err := validateKey(key); err != nil {
		return state, err
	}
	reply, err := c.query(ctx, keyed(redis.NewCmd(ctx, "rl.inspect", key)))
	for _, item := range listOf(reply) {
		f := fieldsOf(item)
		usage := Usage{f.number("limit"), f.number("used"), f.number("remaining"), f.millis("reset_ms")}
		switch f.text("type") {
		case "limiter":
			state.Limiters = append(state.Limiters, LimiterState{
				Usage: usage, Algorithm: Algorithm(f.text("algorithm")), Window: f.text("window"), Capacity: f.number("capacity"),
				Locked: f.millis("locked_ms"), Label: f.text("label"), OwnCost: f.flag("own_cost"), Shadow: f.flag("shadow"),
				Global: f.flag("global"), IDs: f.number("ids"), IDsExpire: f.millis("ids_ms"),
			})
		case "ban":
			state.Ban = new(f.ban())
		case "policy":
			state.Assignment = new(f.assignment())
		case "assignment":
			state.Hidden = append(state.Hidden, f.assignment())
		case "more":
			state.MoreLeases = f.number("leases")
		case "pool":
			state.Pool = usage
		case "lease":
			state.Leases = append(state.Leases, LeaseState{f.text("id"), f.number("cost"), f.millis("ttl_ms")})
		}
	}
	return state, err
}
