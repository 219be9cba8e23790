package client

import (
	"context"
	"time"

	"github.com/redis/go-redis/v9"
)

// Details is a decision with the verdict of each limit behind it.
type Details struct {
	Result
	// Banned is set if a ban denied the call.
	Banned bool
	// Limits has none for a key that is banned, or has the policy Allow.
	Limits []LimitResult
}

// LimitResult is the verdict of one limit. Allowed says whether it alone would have passed.
type LimitResult struct {
	Result
	// Policy and Label are empty for a limit that the call brought itself.
	Key, Policy, Label string
	Algorithm          Algorithm
	// Window is in the server's words, and WindowLength is how long the current one is.
	Window       string
	WindowLength time.Duration
	// Quota is the units allowed in each window. For a bucket, Limit is its burst instead.
	Quota int64
	// Shadow is set for a limit that only watches.
	Shadow bool
	// Next is a time after which there is more quota.
	Next time.Duration
}

// CheckDetails is CheckAll with the verdict of each limit, including those of a policy.
func (c *Client) CheckDetails(ctx context.Context, charges ...Charge) (Details, error) {
	return c.details(ctx, c.newCheck("", c.timing.keep(ctx)), charges)
}

// PeekDetails is Peek with the verdict of each limit.
func (c *Client) PeekDetails(ctx context.Context, charge Charge) (Details, error) {
	if err := charge.validate(); err != nil {
		return Details{}, err
	}
	return c.askDetails(ctx, &call{key: charge.key}, charge.argsWithoutBlock("rl.peek"))
}

func (c *Client) details(ctx context.Context, k *check, charges []Charge) (Details, error) {
	if err := c.validate(charges); err != nil {
		return Details{}, err
	}
	return c.askDetails(ctx, &k.call, k.arguments(charges))
}

func (c *Client) askDetails(ctx context.Context, call *call, args []any) (Details, error) {
	cmd := keyed(redis.NewSliceCmd(ctx, append(args, "DETAILS")...))
	call.cmd = cmd
	if err := c.do(ctx, call); err != nil {
		return Details{}, err
	}
	rows := cmd.Val()
	if len(rows) == 0 {
		return Details{}, errReplyShape
	}
	overall := fieldsOf(rows[0])
	details := Details{Result: overall.result(), Banned: overall.flag("banned")}
	for _, row := range rows[1:] {
		f := fieldsOf(row)
		details.Limits = append(details.Limits, LimitResult{
			Result: f.result(), Key: f.text("key"), Policy: f.text("policy"), Label: f.text("label"),
			Algorithm: Algorithm(f.text("algorithm")), Window: f.text("window"), WindowLength: f.millis("window_ms"),
			Quota: f.number("quota"), Shadow: f.flag("shadow"), Next: f.millis("next_ms"),
		})
	}
	return details, nil
}

func (f fields) result() Result {
	return Result{f.flag("allowed"), f.number("limit"), f.number("remaining"), f.millis("wait_ms"), f.millis("reset_ms")}
}
