package client

import (
	"context"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"
)

// Grant is the decision on a charge that may be made in part.
type Grant struct {
	Result
	// Granted is the units that were charged. It is 0 only in a denial.
	Granted int64
}

// CheckPartial charges as much of the cost as fits, and is denied only if not one unit does.
// The charge must bring its own limit.
func (c *Client) CheckPartial(ctx context.Context, charge Charge) (Grant, error) {
	if err := charge.validate(); err != nil {
		return Grant{}, err
	}
	if charge.cost < 1 {
		return Grant{}, invalid("a partial charge asks for at least 1")
	}
	k := c.newCheck("", c.timing.keep(ctx))
	cmd := keyed(redis.NewIntSliceCmd(ctx, append(k.arguments([]Charge{charge}), "PARTIAL")...))
	k.cmd = cmd
	if err := c.do(ctx, &k.call); err != nil {
		return Grant{}, err
	}
	result, err := resultOf(cmd.Val(), time.Millisecond)
	if err != nil {
		return Grant{}, err
	}
	return Grant{result, cmd.Val()[0]}, nil
}

// Adjust changes the usage of the limiter, or the policy, that a charge names, without a verdict.
// The charge's own cost is ignored. Above 0, by is charged, even into debt; below 0 it is given
// back. The result is that of a peek afterwards.
func (c *Client) Adjust(ctx context.Context, limiter Charge, by int64) (Result, error) {
	return c.adjust(ctx, limiter, "BY", by)
}

// AdjustLabel is Adjust for only the limit with this label in the policy of a ByPolicy charge.
func (c *Client) AdjustLabel(ctx context.Context, policy Charge, label string, by int64) (Result, error) {
	if !policy.byPolicy || label == "" || len(label) > maxNameBytes {
		return Result{}, invalid(fmt.Sprintf("AdjustLabel takes a ByPolicy charge, and a label of 1 to %d bytes", maxNameBytes))
	}
	return c.adjust(ctx, policy, "BY", by, "LABEL", label)
}

func (c *Client) adjust(ctx context.Context, limiter Charge, options ...any) (Result, error) {
	if err := limiter.validate(); err != nil {
		return Result{}, err
	}
	k := c.newCheck("", c.timing.keep(ctx))
	k.key = limiter.key
	args := append(limiter.WithCost(1).argsWithoutBlock("rl.adjust"), options...)
	return c.decide(ctx, &k.call, k.appendID(args)...)
}

// Clear forgets the usage and the lock of the limiter that a charge names, and nothing else under
// its key. It reports whether there was anything to forget. Like Reset, it is never resent.
func (c *Client) Clear(ctx context.Context, limiter Charge) (bool, error) {
	if err := limiter.validate(); err != nil {
		return false, err
	}
	if limiter.byPolicy {
		return false, invalid("a policy has several limiters: name one with ClearLabel")
	}
	a := &limiterArgs{Charge: limiter}
	return c.clear(ctx, a.appendWindow([]any{"rl.clear", a.key, string(a.limit.Algorithm)}))
}

// ClearLabel is Clear for the limit with this label in the policy of a ByPolicy charge.
func (c *Client) ClearLabel(ctx context.Context, policy Charge, label string) (bool, error) {
	if err := policy.validate(); err != nil {
		return false, err
	}
	if !policy.byPolicy || len(label) > maxNameBytes {
		return false, invalid("ClearLabel takes a ByPolicy charge, and a label of its policy")
	}
	return c.clear(ctx, (&limiterArgs{Charge: policy}).appendDefault([]any{"rl.clear", policy.key, label}))
}

func (c *Client) clear(ctx context.Context, args []any) (bool, error) {
	cmd := keyed(redis.NewIntCmd(ctx, args...))
	if err := c.sendOnce(ctx, cmd); err != nil {
		return false, err
	}
	return cmd.Val() == 1, nil
}
