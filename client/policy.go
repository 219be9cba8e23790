package client

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
)

// The calls here and in assignment.go need the admin password, if the server has one.

// Allow is the built-in policy that admits everything.
const Allow = "allow"

// maxPolicyLimits is the server's.
const maxPolicyLimits = 8

// PolicyLimit is one limit of a policy. Its Label is required.
type PolicyLimit struct {
	Limit
	// OwnCost makes every call charge this limit Cost, whatever the call's own cost. Settling and
	// adjusting leave it alone.
	OwnCost bool
	Cost    int64
	// Shadow makes it count what it would have denied, and deny nothing.
	Shadow bool
}

// Labelled returns the limit as part of a policy.
func (l Limit) Labelled(label string) PolicyLimit { return PolicyLimit{Limit: l.WithLabel(label)} }

// WithOwnCost returns the limit with a cost of its own, as for counting requests beside tokens.
func (l PolicyLimit) WithOwnCost(cost int64) PolicyLimit {
	l.OwnCost, l.Cost = true, cost
	return l
}

// AsShadow returns the limit as one that only watches.
func (l PolicyLimit) AsShadow() PolicyLimit {
	l.Shadow = true
	return l
}

// SetPolicy creates or replaces a policy of up to 8 limits. It returns ErrInvalid if that would restart the usage of
// a label whose window is a day or longer.
func (c *Client) SetPolicy(ctx context.Context, name string, limits ...PolicyLimit) error {
	return c.setPolicy(ctx, name, limits)
}

// SetPolicyAndResetUsage is SetPolicy with RESETUSAGE: it permits such a restart. Other limits keep their usage.
func (c *Client) SetPolicyAndResetUsage(ctx context.Context, name string, limits ...PolicyLimit) error {
	return c.setPolicy(ctx, name, limits, "RESETUSAGE")
}

func (c *Client) setPolicy(ctx context.Context, name string, limits []PolicyLimit, options ...any) error {
	if len(limits) == 0 || len(limits) > maxPolicyLimits {
		return invalid(fmt.Sprintf("a policy has 1 to %d limits", maxPolicyLimits))
	}
	args := []any{"rl.policy", "set", name}
	for i, l := range limits {
		if err := l.validate(); err != nil {
			return err
		}
		if i > 0 {
			args = append(args, "AND")
		}
		args = (&limiterArgs{Charge: Charge{limit: l.Limit}}).appendRule(append(args, l.Label))
		if l.OwnCost {
			args = append(args, "COST", l.Cost)
		}
		if l.Shadow {
			args = append(args, "SHADOW")
		}
	}
	_, err := c.configure(ctx, validateName(name), append(args, options...)...)
	return err
}

// DeletePolicy removes a policy that is not assigned, and reports whether it existed.
func (c *Client) DeletePolicy(ctx context.Context, name string) (bool, error) {
	n, err := c.configure(ctx, validateName(name), "rl.policy", "del", name)
	return n == 1, err
}

// Policies returns the names of the policies.
func (c *Client) Policies(ctx context.Context) (names []string, err error) {
	reply, err := c.query(ctx, redis.NewCmd(ctx, "rl.policy", "list"))
	for _, item := range listOf(reply) {
		name, _ := item.(string)
		names = append(names, name)
	}
	return names, err
}

// Policy returns a policy's limits, as SetPolicy takes them. A missing one is ErrNoPolicy.
func (c *Client) Policy(ctx context.Context, name string) (limits []PolicyLimit, err error) {
	if err := validateName(name); err != nil {
		return nil, err
	}
	reply, err := c.query(ctx, redis.NewCmd(ctx, "rl.policy", "get", name))
	for _, item := range listOf(reply) {
		f := fieldsOf(item)
		l := PolicyLimit{
			Limit: Limit{
				Label: f.text("label"), Algorithm: Algorithm(f.text("algorithm")), Count: f.number("limit"), Burst: f.number("burst"),
				Block: f.millis("block_ms"), Zone: f.text("tz"), From: f.text("from"), Global: f.flag("global"),
			},
			OwnCost: f["cost"] != nil, Cost: f.number("cost"), Shadow: f.flag("shadow"),
		}
		if l.Window, l.Period, err = parseWindow(f.text("window")); err != nil {
			return nil, err
		}
		limits = append(limits, l)
	}
	return limits, err
}

// parseWindow reads a window as the server writes it: a period, or a whole number of one unit.
func parseWindow(text string) (time.Duration, Period, error) {
	switch period := Period(text); period {
	case Day, Week, Month, Year:
		return 0, period, nil
	}
	window, err := time.ParseDuration(text)
	if days, ok := strings.CutSuffix(text, "d"); ok {
		var n int64
		n, err = strconv.ParseInt(days, 10, 32)
		window = time.Duration(n) * 24 * time.Hour
	}
	if err != nil {
		return 0, "", errReplyShape
	}
	return window, "", nil
}

// configure makes a change, unless its arguments were found invalid, and returns its reply if
// that is a count. On a Ring it makes it on every server, since each has its own policies and a
// key may move to any of them. A change is never resent, as a copy could undo a later one.
func (c *Client) configure(ctx context.Context, invalidArgs error, args ...any) (int64, error) {
	if invalidArgs != nil {
		return 0, invalidArgs
	}
	if c.ring != nil {
		return c.configureRing(ctx, args)
	}
	cmd := redis.NewCmd(ctx, args...)
	if err := c.sendOnce(ctx, cmd); err != nil {
		return 0, err
	}
	n, _ := cmd.Val().(int64)
	return n, nil
}

func (c *Client) configureRing(ctx context.Context, args []any) (most int64, err error) {
	shards := c.ring.GetShardClients()
	if len(shards) == 0 || len(shards) < len(c.ring.Options().Addrs) {
		return 0, fmt.Errorf("%w: a server of the Ring is down, and would miss the change", ErrUnavailable)
	}
	for i, shard := range shards {
		n, err := New(shard).configure(ctx, nil, args...)
		if err != nil && i > 0 {
			err = errors.Join(fmt.Errorf("%w: only some servers of the Ring have the change", ErrUncertain), err)
		}
		if err != nil {
			return 0, err
		}
		most = max(most, n)
	}
	return most, nil
}
