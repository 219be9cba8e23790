package client

import (
	"context"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"
)

// Check makes a charge if it fits.
func (c *Client) Check(ctx context.Context, charge Charge) (Result, error) {
	return c.verdict(ctx, c.newCheck("", c.timing.keep(ctx)), []Charge{charge})
}

// CheckAll makes up to 32 charges, all or none.
func (c *Client) CheckAll(ctx context.Context, charges ...Charge) (MultiResult, error) {
	return c.verdicts(ctx, c.newCheck("", c.timing.keep(ctx)), charges)
}

// CheckOnce is CheckAll under the application's own ID. For the time keep, a call with
// the same ID gets the first allowed reply again and is not charged, so the ID must never
// come from the caller who is being limited.
func (c *Client) CheckOnce(ctx context.Context, id string, keep time.Duration, charges ...Charge) (MultiResult, error) {
	if err := validateID(id); err != nil {
		return MultiResult{}, err
	}
	return c.verdicts(ctx, c.newCheck(id, keep), charges)
}

// Peek says whether a charge would pass, and changes nothing.
func (c *Client) Peek(ctx context.Context, charge Charge) (Result, error) {
	if err := charge.validate(); err != nil {
		return Result{}, err
	}
	return c.decide(ctx, &call{key: charge.key}, charge.argsWithoutBlock("rl.peek")...)
}

// Reset forgets everything under the keys, and returns how many of them existed. It is never
// resent, since a second copy would also forget the charges made after the first. So a lost
// reply is ErrUncertain.
func (c *Client) Reset(ctx context.Context, keys ...string) (int64, error) {
	if len(keys) == 0 {
		return 0, nil
	}
	for _, key := range keys {
		if err := validateKey(key); err != nil {
			return 0, err
		}
		if err := c.together(keys[0], key); err != nil {
			return 0, err
		}
	}
	if err := validateCommandSize("del", keys); err != nil {
		return 0, err
	}
	args := append(make([]any, 0, 1+len(keys)), "del")
	for _, key := range keys {
		args = append(args, key)
	}
	cmd := keyed(redis.NewIntCmd(ctx, args...))
	if err := c.sendOnce(ctx, cmd); err != nil {
		return 0, err
	}
	return cmd.Val(), nil
}

// check is an RL.CHECK or RL.MCHECK. The usual one takes this one allocation.
type check struct {
	call
	guard  guardedID
	idText [autoIDBytes]byte
	keep   span
	first  [1]limiterArgs
	args   [usualLimiterArgs + idArgs]any
}

// idArgs is ID and KEEP with their values.
const idArgs = 4

// newCheck makes up an ID if id is empty.
func (c *Client) newCheck(id string, keep time.Duration) *check {
	k := new(check)
	k.writes, k.id = true, &k.guard
	if id == "" {
		k.guard.text = randomize(k.idText[:])
	} else {
		k.guard.text = append(k.idText[:0], id...)
	}
	k.guard.retrying = keep - c.timing.transit
	k.keep.set(keep)
	return k
}

func (k *check) arguments(charges []Charge) []any {
	k.key = charges[0].key
	limiters, args := k.first[:], append(k.args[:0], "rl.check")
	if n := len(charges); n > 1 {
		limiters, args = make([]limiterArgs, n), append(make([]any, 0, n*usualLimiterArgs+idArgs), "rl.mcheck")
	}
	for i := range charges {
		if i > 0 {
			args = append(args, "AND")
		}
		limiters[i].Charge = charges[i]
		args = limiters[i].appendTo(args)
	}
	return k.appendID(args)
}

func (k *check) appendID(args []any) []any { return append(args, "ID", &k.guard, "KEEP", &k.keep) }

func (c *Client) validate(charges []Charge) error {
	if len(charges) == 0 || len(charges) > maxCharges {
		return invalid(fmt.Sprintf("a call takes 1 to %d charges", maxCharges))
	}
	for i := range charges {
		if err := charges[i].validate(); err != nil {
			return err
		}
		if err := c.together(charges[0].key, charges[i].key); err != nil {
			return err
		}
	}
	return nil
}

// verdict is verdicts for a caller that needs only the overall one.
func (c *Client) verdict(ctx context.Context, k *check, charges []Charge) (Result, error) {
	if len(charges) != 1 {
		results, err := c.verdicts(ctx, k, charges)
		return results.Result, err
	}
	if err := charges[0].validate(); err != nil {
		return Result{}, err
	}
	return c.decide(ctx, &k.call, k.arguments(charges)...)
}

func (c *Client) verdicts(ctx context.Context, k *check, charges []Charge) (MultiResult, error) {
	if len(charges) == 1 {
		result, err := c.verdict(ctx, k, charges)
		if err != nil {
			return MultiResult{}, err
		}
		return MultiResult{result, []Result{result}}, nil
	}
	if err := c.validate(charges); err != nil {
		return MultiResult{}, err
	}
	cmd := keyed(redis.NewSliceCmd(ctx, k.arguments(charges)...))
	k.cmd = cmd
	if err := c.do(ctx, &k.call); err != nil {
		return MultiResult{}, err
	}
	return multiResultOf(cmd.Val(), len(charges))
}
