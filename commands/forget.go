package commands

import (
	"errors"
	"fmt"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/service"
)

// The commands here forget usage: of one limiter, of whole keys, or all of it.

func clearLimiter(s *session, args [][]byte) (_ replyShape, err error) {
	s.nameCaller()
	op := s.batch.Add(limiter.Clear)
	op.Key = args[0]
	var o options
	if len(args) == 2 || is(args[2], "DEFAULT") {
		err = o.parse(op, args[2:], 1<<optDefault)
		s.batch.UsePolicy(op, service.PolicyRequest{Label: args[1], Default: o.fallback})
		return countAllowed, err
	}
	if op.Rule.Algorithm, err = parseAlgorithm(args[1]); err != nil {
		return 0, err
	}
	if len(args) == 4 && optionNamed(args[3]) == optionCount {
		return 0, errors.New("ERR RL.CLEAR takes no limit: use RL.CLEAR key algo window, or RL.CLEAR key label")
	}
	if o.window.Length, o.window.Period, err = parseWindow(op.Rule.Algorithm, args[2]); err != nil {
		return 0, err
	}
	if err = o.parse(op, args[3:], nameOptions); err == nil {
		err = o.checkRule(op.Rule.Algorithm)
	}
	if err == nil {
		s.service.SetWindow(&op.Rule, &o.window)
	}
	return countAllowed, err
}

// resetKeys is DEL, but refuses what looks like an attempt to reset only one of a key's limiters.
func resetKeys(s *session, keys [][]byte) (replyShape, error) {
	if err := refuseRule(keys); err != nil {
		return 0, err
	}
	return deleteKeys(s, keys)
}

func resetManyKeys(s *session, keys [][]byte) error {
	if err := refuseRule(keys); err != nil {
		return err
	}
	return deleteManyKeys(s, keys)
}

// refuseRule refuses keys that look like a rule, or like the options of RL.BAN that select several keys.
func refuseRule(keys [][]byte) error {
	for _, key := range keys[1:] {
		if is(key, "PREFIX") || is(key, "CIDR") {
			return fmt.Errorf("ERR RL.RESET takes only whole keys, and has no option %s: "+
				"find the keys with SCAN MATCH, or use DEL for a key with that name", quote(key))
		}
	}
	for i := 2; i < len(keys); i++ {
		if _, isAlgorithm := algorithmNamed(keys[i-1]); isAlgorithm && isDuration(keys[i]) {
			return errors.New("ERR RL.RESET takes only keys, and forgets everything under them: " +
				"for one limiter use RL.CLEAR key algo window, and for keys with such names DEL")
		}
	}
	return nil
}

func isDuration(text []byte) bool {
	_, _, err := parseDuration(text, limiter.MaxTime)
	return !errors.Is(err, errNotDuration)
}

func deleteKeys(s *session, keys [][]byte) (replyShape, error) {
	s.nameCaller()
	for _, key := range keys {
		s.batch.Add(limiter.Reset).Key = key
	}
	return countAllowed, nil
}

// manyKeys reports whether a batch of the keys' ops would be many times the size of their command.
func manyKeys(keys [][]byte) bool { return len(keys) > maxBatchOps }

func deleteManyKeys(s *session, keys [][]byte) error {
	return s.waiting(func() error {
		existed, err := s.service.Reset(s.conn.RemoteAddr(), keys, maxBatchOps)
		if err == nil {
			s.out.Int(int64(existed))
		}
		return err
	})
}

func flushAll(s *session, args [][]byte) error {
	if len(args) > 1 || len(args) == 1 && !is(args[0], "SYNC") && !is(args[0], "ASYNC") {
		return errSyntax
	}
	return s.okUnless(s.service.Flush(s.conn.RemoteAddr()))
}
