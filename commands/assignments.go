package commands

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
)

func assign(s *session, args [][]byte) (replyShape, error) {
	change := policy.Change{Verb: policy.Assign, Key: args[0], Policy: policy.Policy{Name: string(args[1])}, KeepFrom: true}
	return plainOK, s.parseChange(&change, args[2:], "PREFIX", "CIDR", "LIMIT", "FROM", "FOR")
}

func unassign(s *session, args [][]byte) (replyShape, error) {
	return changeCount, s.parseChange(&policy.Change{Verb: policy.Unassign, Key: args[0]}, args[1:], "PREFIX", "CIDR", "TEMPORARY")
}

func ban(s *session, args [][]byte) (replyShape, error) {
	return plainOK, s.parseChange(&policy.Change{Verb: policy.Ban, Key: args[0]}, args[1:], "PREFIX", "CIDR", "FOR")
}

func unban(s *session, args [][]byte) (replyShape, error) {
	return changeCount, s.parseChange(&policy.Change{Verb: policy.Unban, Key: args[0]}, args[1:], "PREFIX", "CIDR")
}

// parseChange reads the options of a change about a key, and adds the change to the batch.
func (s *session) parseChange(c *policy.Change, args [][]byte, accepted ...string) (err error) {
	var given [5]bool
	for len(args) > 0 && len(c.Overrides) <= policy.MaxLimits {
		at := slices.IndexFunc(accepted, func(name string) bool { return is(args[0], name) })
		if at < 0 {
			return fmt.Errorf("ERR unknown option %s: this command takes %s", quote(args[0]), strings.Join(accepted, ", "))
		}
		if given[at] && accepted[at] != "LIMIT" {
			return fmt.Errorf("ERR option %s is given twice", accepted[at])
		}
		given[at] = true
		if args, err = parseChangeOption(c, accepted[at], args[1:]); err != nil {
			return err
		}
	}
	c.InheritOverrides = c.Verb == policy.Assign && c.For != 0
	c.NoFrom = c.NoFrom && c.For != 0 // A permanent assignment never inherits a date.
	return s.addChange(c)
}

// parseChangeOption reads what follows an option's name, and returns the rest.
func parseChangeOption(c *policy.Change, name string, args [][]byte) (rest [][]byte, err error) {
	switch {
	case name == "PREFIX":
		c.Prefix = true
		return args, nil
	case name == "TEMPORARY":
		c.Temporary = true
		return args, nil
	case name == "LIMIT":
		return parseOverride(c, args)
	case len(args) == 0:
		return nil, fmt.Errorf("ERR option %s needs a value", name)
	case name == "CIDR":
		c.Prefix = true
		c.Network, err = parseNetwork(args[0])
	case name == "FROM" && is(args[0], "none"):
		c.KeepFrom = false
		c.NoFrom = true
	case name == "FROM":
		c.KeepFrom = false
		c.From, err = parseDate(args[0])
	default:
		c.For, err = parseSpan("FOR", args[0], policy.MaxDuration)
	}
	return args[1:], err
}

func parseNetwork(text []byte) (netip.Prefix, error) {
	network, ok := policy.ParseNetwork(string(text))
	if !ok {
		return netip.Prefix{}, fmt.Errorf("ERR CIDR %s is not a network such as 198.51.100.0/24 or 2001:db8::/32, or an IP address", quote(text))
	}
	return network, nil
}

func parseOverride(c *policy.Change, args [][]byte) (rest [][]byte, err error) {
	hasBurst := len(args) > 2 && is(args[2], "BURST")
	if len(args) < 2 || hasBurst && len(args) < 4 {
		return nil, errors.New("ERR an override is LIMIT label n, or LIMIT label n BURST n")
	}
	o := policy.Override{Label: string(args[0])}
	if o.Count, err = parseCount("LIMIT", args[1], 0, limiter.MaxCount); err != nil {
		return nil, err
	}
	if rest = args[2:]; hasBurst {
		o.Burst, err = parseCount("BURST", args[3], 1, limiter.MaxCount)
		rest = args[4:]
	}
	c.Overrides = append(c.Overrides, o)
	return rest, err
}

// listAssignments is RL.ASSIGNMENTS.
func listAssignments(s *session, args [][]byte) error {
	p, err := parsePage(args, false)
	if err != nil {
		return err
	}
	view, err := s.view()
	if err != nil {
		return err
	}
	// maxRows bounds a page by roughly the same bytes as one of SCAN.
	const maxRows = 1000
	var rows []fields
	next := view.ScanAssignments(p.cursor, min(p.count, maxRows), func(c *policy.Change) {
		switch {
		case !p.matches(string(c.Key)):
		case c.Verb == policy.Ban:
			rows = append(rows, scopeFields("ban", c, cmp.Or(c.For, limiter.Never)))
		default:
			rows = append(rows, assignmentFields("assignment", c))
		}
	})
	s.out.Array(2)
	s.out.Text(itoa(next))
	s.out.Array(len(rows))
	for _, row := range rows {
		row.write(s.out)
		s.conn.SendIfLarge()
	}
	return nil
}

func assignmentFields(kind string, c *policy.Change) fields {
	f := scopeFields(kind, c, cmp.Or(c.For, limiter.Never))
	f.text("policy", c.Policy.Name)
	if c.From != 0 {
		f.text("from", c.From.String())
	} else if c.NoFrom {
		f.text("from", "none")
	}
	f.overrides(c.Overrides)
	return f
}

// scopeFields says what an assignment or a ban applies to, and for how much longer.
func scopeFields(kind string, scope *policy.Change, left limiter.Micros) (f fields) {
	f.text("type", kind)
	f.text("key", string(scope.Key))
	f.flag("prefix", scope.Prefix)
	if scope.Network.IsValid() {
		f.text("cidr", scope.Network.String())
	}
	f.number("ttl_ms", millis(left))
	return f
}

func (f *fields) overrides(overrides []policy.Override) {
	var rows []fields
	for _, o := range overrides {
		var row fields
		row.text("label", o.Label)
		row.number("limit", int64(o.Count))
		row.numberIfSet("burst", int64(o.Burst))
		rows = append(rows, row)
	}
	f.listIfSet("overrides", rows)
}
