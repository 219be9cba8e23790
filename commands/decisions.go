package commands

import (
	"errors"

	"github.com/limitkv/limitkv/engine/limiter"
)

// The commands here turn their arguments into ops, and say how the results will be written.

func check(s *session, args [][]byte) (replyShape, error) {
	var o options
	_, err := s.parseLimiter(limiter.Check, &o, args, checkOptions)
	if o.given.has(optPartial) {
		return o.shape(grant), err
	}
	return o.shape(fiveIntegers), err
}

func peek(s *session, args [][]byte) (replyShape, error) {
	var o options
	_, err := s.parseLimiter(limiter.Peek, &o, args, peekOptions)
	return o.shape(fiveIntegers), err
}

// shape returns a command's usual shape, unless DETAILS was given.
func (o *options) shape(usual replyShape) replyShape {
	if o.given.has(optDetails) {
		return details
	}
	return usual
}

func multiCheck(s *session, args [][]byte) (replyShape, error) {
	for shape := verdictList; ; {
		var o options
		op, err := s.parseLimiter(limiter.Check, &o, args, multiCheckOptions)
		if err != nil {
			return 0, err
		}
		shape, args, op.More = o.shape(shape), o.rest, o.more
		switch group := s.batch.Pending(); {
		case !o.more:
			for i := range group {
				group[i].ID, group[i].Keep = op.ID, op.Keep
			}
			return shape, nil
		case len(group) == limiter.MaxGroup:
			return 0, limiter.ErrGroupSize
		case o.given.has(optID):
			return 0, errors.New("ERR ID covers the whole of RL.MCHECK, and comes after its last limiter")
		case len(args) == 0:
			return 0, errors.New("ERR each AND of RL.MCHECK needs a key after it")
		}
	}
}

var errSettleOptions = errors.New("ERR RL.SETTLE needs the charge's ID and its actual COST")

func settle(s *session, args [][]byte) (replyShape, error) {
	var o options
	_, err := s.parseLimiter(limiter.Settle, &o, args, settleOptions)
	if err == nil && (!o.given.has(optID) || !o.given.has(optCost)) {
		err = errSettleOptions
	}
	return countAllowed, err
}

// settlesWholeKey reports whether RL.SETTLE has no rule. It must then see the key as the calls
// before it have left it, and so cannot share their batch.
func settlesWholeKey(args [][]byte) bool { return !bringsRule(args[1:]) }

func settleWholeKey(s *session, args [][]byte) error {
	var op limiter.Op
	var o options
	const accepted = 1<<optID | 1<<optCost
	if err := o.parse(&op, args[1:], accepted); err != nil {
		return err
	}
	if o.given != accepted {
		return errSettleOptions
	}
	return s.waiting(func() error {
		settled, err := s.service.Settle(args[0], op.ID, op.Cost, s.revision)
		if err == nil {
			s.out.Bool(settled)
		}
		return err
	})
}

func adjust(s *session, args [][]byte) (replyShape, error) {
	s.nameCaller()
	var o options
	_, err := s.parseLimiter(limiter.Adjust, &o, args, adjustOptions)
	if err == nil && !o.given.has(optBy) {
		err = errors.New("ERR RL.ADJUST needs BY n: above 0 to charge, below 0 to give back")
	}
	return fiveIntegers, err
}

func acquire(s *session, args [][]byte) (_ replyShape, err error) {
	op := addLease(s, limiter.Acquire, args[0], args[3])
	if op.Rule.Limit, err = parseCount("limit", args[1], 0, limiter.MaxCount); err != nil {
		return 0, err
	}
	op.Rule.Capacity = op.Rule.Limit
	if op.Keep, err = parseSpan("ttl", args[2], limiter.MaxWindow); err != nil {
		return 0, err
	}
	return fiveIntegers, new(options).parse(op, args[4:], 1<<optCost)
}

func release(s *session, args [][]byte) (replyShape, error) {
	addLease(s, limiter.Release, args[0], args[1])
	return countAllowed, nil
}

func addLease(s *session, kind limiter.Kind, key, id []byte) *limiter.Op {
	op := s.batch.Add(kind)
	op.Key, op.ID, op.Rule.Algorithm, op.Cost = key, id, limiter.Leases, 1
	return op
}

func throttle(s *session, args [][]byte) (_ replyShape, err error) {
	op := s.batch.Add(limiter.Check)
	r := &op.Rule
	op.Key, r.Algorithm, op.Cost = args[0], limiter.Token, 1
	if len(args) > 5 {
		return 0, errArity("cl.throttle")
	}
	if r.Capacity, err = parseCount("max_burst", args[1], 0, limiter.MaxCount-1); err != nil {
		return 0, err
	}
	r.Capacity++
	if r.Limit, err = parseCount("count", args[2], 0, limiter.MaxCount); err != nil {
		return 0, err
	}
	if r.Window, err = parseSpan("period", args[3], limiter.MaxWindow); err != nil {
		return 0, err
	}
	if len(args) == 5 {
		op.Cost, err = parseCount("quantity", args[4], 0, limiter.MaxCount)
	}
	if op.Cost == 0 {
		op.Kind = limiter.Peek
	}
	return redisCell, err
}
