package commands

import (
	"errors"
	"fmt"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
	"github.com/limitkv/limitkv/service"
)

var errPolicyUsage = errors.New("ERR use RL.POLICY SET name label algo limit window [options] [AND label ...] [RESETUSAGE], " +
	"GET name, LIST or DEL name")

func readsPolicies(args [][]byte) bool { return !is(args[0], "SET") && !is(args[0], "DEL") }

// changePolicy is RL.POLICY SET and DEL.
func changePolicy(s *session, args [][]byte) (_ replyShape, err error) {
	switch {
	case is(args[0], "DEL") && len(args) == 2:
		return changeCount, s.addChange(&policy.Change{Verb: policy.Delete, Policy: policy.Policy{Name: string(args[1])}})
	case is(args[0], "DEL") || len(args) < 2:
		return 0, errPolicyUsage
	}
	change := policy.Change{Verb: policy.Set, Policy: policy.Policy{Name: string(args[1])}}
	limitArgs := args[2:]
	change.KeepUsage = len(limitArgs) == 0 || !is(limitArgs[len(limitArgs)-1], "RESETUSAGE")
	if !change.KeepUsage {
		limitArgs = limitArgs[:len(limitArgs)-1]
	}
	if change.Policy.Limits, err = parseLimits(limitArgs); err != nil {
		return 0, err
	}
	return plainOK, s.addChange(&change)
}

// parseLimits reads "label algo limit window [options]", joined by AND. It stops one past the
// most that a policy may have.
func parseLimits(args [][]byte) (limits []policy.Limit, err error) {
	for more := true; more && len(limits) <= policy.MaxLimits; {
		if len(args) < 1+ruleArgs {
			return nil, errors.New("ERR each limit of a policy needs label, algo, limit and window")
		}
		var op limiter.Op
		var o options
		if err := new(ruleMemo).parseRule(&op, &o, args[1:], limitOptions); err != nil {
			return nil, fmt.Errorf("%w, in limit %s", err, quote(args[0]))
		}
		l := policy.Limit{
			Label: string(args[0]), Algorithm: op.Rule.Algorithm, Count: op.Rule.Limit, Window: o.window,
			Block: op.Block, Variant: op.Rule.Variant, Cost: op.Cost,
		}
		if o.given.has(optBurst) {
			l.Burst = op.Rule.Capacity
		}
		if o.given.has(optCost) {
			l.Variant |= limiter.OwnCost
		}
		limits, args, more = append(limits, l), o.rest, o.more
	}
	return limits, nil
}

// nameCaller gives the batch the address that its changes are logged with.
func (s *session) nameCaller() {
	if s.batch.Caller == "" {
		s.batch.Caller = s.conn.RemoteAddr()
	}
}

func (s *session) addChange(change *policy.Change) error {
	s.nameCaller()
	return s.service.AddChange(s.batch.Batch, change)
}

// readPolicies is RL.POLICY GET and LIST.
func readPolicies(s *session, args [][]byte) error {
	list := is(args[0], "LIST") && len(args) == 1
	if !list && (!is(args[0], "GET") || len(args) != 2) {
		return errPolicyUsage
	}
	view, err := s.view()
	if err != nil {
		return err
	}
	if list {
		s.out.Texts(view.Policies().Names()...)
		return nil
	}
	p := view.Policies().Policy(args[1])
	if p == nil {
		return policy.UnknownError(args[1])
	}
	s.out.Array(len(p.Limits))
	for i := range p.Limits {
		limitFields(&p.Limits[i]).write(s.out)
	}
	return nil
}

// limitFields describes a limit, with only the options that it has.
func limitFields(l *policy.Limit) (f fields) {
	f.text("label", l.Label)
	f.text("algorithm", l.Algorithm.String())
	f.number("limit", int64(l.Count))
	f.text("window", service.FormatWindow(&l.Window))
	f.numberIfSet("burst", int64(l.Burst))
	f.numberIfSet("block_ms", millis(l.Block))
	f.textIfSet("tz", l.Window.Zone)
	f.textIfSet("from", service.FormatFrom(&l.Window))
	if l.Variant&limiter.OwnCost != 0 {
		f.number("cost", int64(l.Cost))
	}
	f.variant(l.Variant &^ limiter.OwnCost)
	return f
}
