package client

import (
	"context"
	"time"

	"github.com/redis/go-redis/v9"
)

// Throttle is redis-cell's CL.THROTTLE: a Token limit of count per period, with a burst of
// maxBurst+1, and times rounded up to seconds. A quantity of 0 peeks. The command takes no
// ID, so it is never resent, and a lost reply is ErrUncertain. Prefer Check in new code.
func (c *Client) Throttle(ctx context.Context, key string, maxBurst, count int64, period time.Duration, quantity int64) (Result, error) {
	if err := validateKey(key); err != nil {
		return Result{}, err
	}
	cmd := keyed(redis.NewIntSliceCmd(ctx, "cl.throttle", key, maxBurst, count, new(span).set(period), quantity))
	if err := c.do(ctx, &call{cmd: &sentOnce{cmd}, writes: quantity != 0}); err != nil {
		return Result{}, err
	}
	result, err := resultOf(cmd.Val(), time.Second)
	if err != nil {
		return Result{}, err
	}
	// redis-cell's first field is "limited", and its wait is -1 for an allowed call too.
	result.Allowed = !result.Allowed
	if result.Allowed {
		result.Wait = 0
	}
	return result, nil
}
