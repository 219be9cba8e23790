package client

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/redis/go-redis/v9"
)

// Scope is what an assignment or a ban applies to.
type Scope struct {
	Key string
	// Prefix makes it all keys that start with Key. The empty prefix is every key.
	Prefix bool
	// Network, if valid, restricts the scope to the keys that are Key followed by an address in it.
	Network netip.Prefix

	// hasInvalidNetwork stops CIDR with the zero netip.Prefix from covering the whole prefix.
	hasInvalidNetwork bool
}

// Key returns the scope of one key.
func Key(key string) Scope { return Scope{Key: key} }

// Prefix returns the scope of all keys that start with prefix.
func Prefix(prefix string) Scope { return Scope{Key: prefix, Prefix: true} }

// CIDR returns the scope of the keys that are prefix followed by an address in network, or by an IPv6 /64 that
// overlaps it. A call with an invalid network returns ErrInvalid.
func CIDR(prefix string, network netip.Prefix) Scope {
	return Scope{Key: prefix, Prefix: true, Network: network, hasInvalidNetwork: !network.IsValid()}
}

func (s Scope) validate() error {
	if s.hasInvalidNetwork || !s.Network.IsValid() && s.Network != (netip.Prefix{}) {
		return invalid(fmt.Sprintf("the network of prefix %.80q is invalid", s.Key))
	}
	if (s.Prefix || s.Network.IsValid()) && s.Key == "" {
		return nil
	}
	return validateKey(s.Key)
}

// args returns a command about the scope, with more words between the key and PREFIX.
func (s Scope) args(command string, afterKey ...any) []any {
	args := append([]any{command, s.Key}, afterKey...)
	if s.Network.IsValid() {
		return append(args, "CIDR", s.Network.String())
	}
	if s.Prefix {
		args = append(args, "PREFIX")
	}
	return args
}

// Assignment gives a scope a policy. A key's own assignment wins, then its longest network, and then
// its longest prefix.
type Assignment struct {
	Scope
	Policy string
	// Overrides replace the figures of some of the policy's limits. A temporary assignment inherits the
	// other overrides of the assignment that it hides, if that has the same policy.
	Overrides []Override
	// From is a date, as Date writes it, that the policy's months and years are counted from. If it
	// is empty, Assign keeps the billing date of the scope. FromNone removes that date.
	From string
	// For makes the assignment temporary. It then hides the scope's lasting one until it ends.
	// In a reply it is the time left.
	For time.Duration
}

// FromNone is the Assignment.From that removes the billing date.
const FromNone = "none"

// Override replaces the figures of the limit with a label. A Burst of 0 is left out.
type Override struct {
	Label        string
	Count, Burst int64
}

// Ban denies every call in a scope.
type Ban struct {
	Scope
	// For is how long it lasts, or in a reply how much longer. 0 is until it is lifted.
	For time.Duration
}

// Assign makes or replaces a scope's lasting assignment, or its temporary one.
func (c *Client) Assign(ctx context.Context, a Assignment) error {
	if len(a.Overrides) > maxPolicyLimits {
		return invalid(fmt.Sprintf("an assignment overrides at most %d limits", maxPolicyLimits))
	}
	args, err := a.args("rl.assign", a.Policy), errors.Join(a.validate(), validateName(a.Policy), validateName(a.From))
	for _, o := range a.Overrides {
		args, err = append(args, "LIMIT", o.Label, o.Count), errors.Join(err, validateName(o.Label))
		if o.Burst != 0 {
			args = append(args, "BURST", o.Burst)
		}
	}
	if a.From != "" {
		args = append(args, "FROM", a.From)
	}
	_, err = c.configure(ctx, err, appendFor(args, a.For)...)
	return err
}

func appendFor(args []any, d time.Duration) []any {
	if d == 0 {
		return args
	}
	return append(args, "FOR", new(span).set(d))
}

// Unassign removes both of a scope's assignments, and returns how many it had.
func (c *Client) Unassign(ctx context.Context, scope Scope) (int64, error) {
	return c.configure(ctx, scope.validate(), scope.args("rl.unassign")...)
}

// UnassignTemporary removes only the temporary one, and reports whether there was one.
func (c *Client) UnassignTemporary(ctx context.Context, scope Scope) (bool, error) {
	n, err := c.configure(ctx, scope.validate(), scope.args("rl.unassign", "TEMPORARY")...)
	return n == 1, err
}

// Ban starts or replaces a ban. It touches no usage and no assignment.
func (c *Client) Ban(ctx context.Context, ban Ban) error {
	_, err := c.configure(ctx, ban.validate(), appendFor(ban.args("rl.ban"), ban.For)...)
	return err
}

// Unban lifts a ban, and reports whether there was one.
func (c *Client) Unban(ctx context.Context, scope Scope) (bool, error) {
	n, err := c.configure(ctx, scope.validate(), scope.args("rl.unban")...)
	return n == 1, err
}

// Page is some of the assignments and bans. It may be empty without being the last.
type Page struct {
	Assignments []Assignment
	Bans        []Ban
	// Next is the cursor of the next page, and empty after the last.
	Next string
}

// Assignments returns a page of the assignments and bans whose key or prefix matches a pattern, as
// SCAN's do. The first page has the empty cursor, and the empty pattern matches all.
func (c *Client) Assignments(ctx context.Context, cursor, pattern string) (page Page, err error) {
	const first, rowsPerPage = "0", 1000
	if c.ring != nil {
		return page, invalid("a cursor belongs to one server of a Ring; call New on its shard's client")
	}
	if len(cursor)+len(pattern) > maxKeyBytes {
		return page, invalid("the cursor or the pattern is too long")
	}
	if cursor == "" {
		cursor = first
	}
	args := []any{"rl.assignments", cursor, "COUNT", rowsPerPage}
	if pattern != "" {
		args = append(args, "MATCH", pattern)
	}
	reply, err := c.query(ctx, redis.NewCmd(ctx, args...))
	if err != nil {
		return page, err
	}
	parts := listOf(reply)
	if len(parts) != 2 {
		return page, errReplyShape
	}
	if next, _ := parts[0].(string); next != first {
		page.Next = next
	}
	for _, row := range listOf(parts[1]) {
		if f := fieldsOf(row); f.text("type") == "ban" {
			page.Bans = append(page.Bans, f.ban())
		} else {
			page.Assignments = append(page.Assignments, f.assignment())
		}
	}
	return page, nil
}

func (f fields) scope() Scope {
	network, _ := netip.ParsePrefix(f.text("cidr")) // It is the zero Prefix if the field is absent.
	return Scope{Key: f.text("key"), Prefix: f.flag("prefix"), Network: network}
}

func (f fields) ban() Ban { return Ban{f.scope(), max(f.millis("ttl_ms"), 0)} }

func (f fields) assignment() Assignment {
	a := Assignment{Scope: f.scope(), Policy: f.text("policy"), From: f.text("from"), For: max(f.millis("ttl_ms"), 0)}
	for _, item := range listOf(f["overrides"]) {
		o := fieldsOf(item)
		a.Overrides = append(a.Overrides, Override{o.text("label"), o.number("limit"), o.number("burst")})
	}
	return a
}
