package commands

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/limitkv/limitkv/engine/calendar"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/service"
)

// ruleArgs is algo, limit and window.
const ruleArgs = 3

// ruleMemo is the last algo, limit and window that a batch parsed. Most of a pipeline
// repeats them. Its slices are valid as long as the batch's keys are.
type ruleMemo struct {
	text   [ruleArgs][]byte
	rule   limiter.Rule
	period calendar.Period
}

func (m *ruleMemo) has(args [][]byte) bool {
	return m.text[0] != nil && len(args) >= ruleArgs &&
		bytes.Equal(args[0], m.text[0]) && bytes.Equal(args[1], m.text[1]) && bytes.Equal(args[2], m.text[2])
}

func (m *ruleMemo) parse(args [][]byte) (err error) {
	m.text[0] = nil
	r := &m.rule
	if r.Algorithm, err = parseAlgorithm(args[0]); err != nil {
		return err
	}
	if len(args) < ruleArgs {
		return errors.New("ERR wrong number of arguments: a rule is algo, limit and window")
	}
	if r.Limit, err = parseCount("limit", args[1], 0, limiter.MaxCount); err != nil {
		return err
	}
	if r.Window, m.period, err = parseWindow(r.Algorithm, args[2]); err != nil {
		return err
	}
	r.Capacity, m.text = r.Limit, [ruleArgs][]byte(args)
	return nil
}

// parseWindow reads a window. Only a fixed one has a period.
func parseWindow(algorithm limiter.Algorithm, text []byte) (limiter.Micros, calendar.Period, error) {
	length, period, err := parseDuration(text, limiter.MaxWindow)
	if algorithm != limiter.Fixed {
		if period >= calendar.Month {
			err = errMonths
		}
		period = calendar.None
	}
	if err != nil {
		return 0, calendar.None, fmt.Errorf("ERR window %s %w", quote(text), err)
	}
	return length, period, nil
}

// parseRule reads "algo limit window [options]" into op and o. It leaves the window in o.
func (m *ruleMemo) parseRule(op *limiter.Op, o *options, args [][]byte, accepted optionSet) error {
	if !m.has(args) {
		if err := m.parse(args); err != nil {
			return err
		}
	}
	op.Rule, o.window.Length, o.window.Period = m.rule, m.rule.Window, m.period
	if len(args) == ruleArgs {
		return nil
	}
	if err := o.parse(op, args[ruleArgs:], accepted); err != nil {
		return err
	}
	return o.checkRule(op.Rule.Algorithm)
}

// bringsRule reports whether what follows a key starts with a rule, or with anything else but an option.
func bringsRule(afterKey [][]byte) bool {
	return len(afterKey) > 0 && optionNamed(afterKey[0]) == optionCount && !is(afterKey[0], "AND")
}

// parseLimiter adds an op for "key [algo limit window] [options]". Without a rule, it goes by the key's policy.
func (s *session) parseLimiter(kind limiter.Kind, o *options, args [][]byte, accepted optionSet) (*limiter.Op, error) {
	b := s.batch
	op := b.Add(kind)
	op.Key, op.Cost, args = args[0], 1, args[1:]
	if b.memo.has(args) || bringsRule(args) {
		if err := b.memo.parseRule(op, o, args, accepted); err != nil {
			return nil, err
		}
		if !o.window.Plain() {
			s.service.SetWindow(&op.Rule, &o.window)
		}
		return op, nil
	}
	if err := o.parse(op, args, accepted); err != nil {
		return nil, err
	}
	if misplaced := o.given & ruleOptions; misplaced != 0 {
		return nil, fmt.Errorf("ERR %s needs a rule in the call: put algo, limit and window after the key", misplaced)
	}
	b.UsePolicy(op, service.PolicyRequest{Default: o.fallback, Label: o.label})
	return op, nil
}
