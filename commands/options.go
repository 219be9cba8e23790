package commands

import (
	"errors"
	"fmt"
	"strings"

	"github.com/limitkv/limitkv/engine/calendar"
	"github.com/limitkv/limitkv/engine/limiter"
)

// option is one of the keywords that may follow a key and its rule.
type option uint8

const (
	optCost option = iota
	optID
	optKeep
	optBurst
	optBlock
	optZone
	optFrom
	optDefault
	optBy
	optLabel
	// The options from here on take no value.
	optDetails
	optPartial
	optShadow
	optGlobal
	optionCount
)

var optionNames = [optionCount]string{
	"COST", "ID", "KEEP", "BURST", "BLOCK", "TZ", "FROM", "DEFAULT", "BY", "LABEL", "DETAILS", "PARTIAL", "SHADOW", "GLOBAL",
}

// optionNamed returns optionCount if there is none of that name.
func optionNamed(name []byte) (o option) {
	for o < optionCount && !is(name, optionNames[o]) {
		o++
	}
	return o
}

// optionSet has a bit for each option.
type optionSet uint16

const (
	// nameOptions are part of a limiter's name.
	nameOptions optionSet = 1<<optZone | 1<<optFrom | 1<<optGlobal
	// ruleOptions need a call that brings its own rule.
	ruleOptions = nameOptions | 1<<optBurst | 1<<optBlock | 1<<optPartial
	// joined is no option: it lets AND end the options, and start another limiter.
	joined optionSet = 1 << (optionCount + 1)

	peekOptions       = nameOptions | 1<<optBurst | 1<<optCost | 1<<optDefault | 1<<optDetails
	multiCheckOptions = peekOptions | 1<<optID | 1<<optKeep | 1<<optBlock | joined
	checkOptions      = multiCheckOptions&^joined | 1<<optPartial
	settleOptions     = nameOptions | 1<<optBurst | 1<<optCost | 1<<optID
	adjustOptions     = nameOptions | 1<<optBurst | 1<<optBy | 1<<optID | 1<<optKeep | 1<<optDefault | 1<<optLabel
	limitOptions      = nameOptions | 1<<optBurst | 1<<optBlock | 1<<optCost | 1<<optShadow | joined
)

func (set optionSet) has(o option) bool { return set&(1<<o) != 0 }

func (set optionSet) String() string {
	var names []string
	for o, name := range optionNames {
		if set.has(option(o)) {
			names = append(names, name)
		}
	}
	return strings.Join(names, ", ")
}

const defaultKeep = 30 * limiter.Second

// options is what a limiter's options say beyond the fields of its op.
type options struct {
	given  optionSet
	window calendar.Window
	// fallback is the value of DEFAULT.
	fallback []byte
	// label is the value of LABEL.
	label []byte
	// more is set if AND follows, and rest is what comes after that.
	more bool
	rest [][]byte
}

// parse reads options into op and o, up to the end of args or an AND.
func (o *options) parse(op *limiter.Op, args [][]byte, accepted optionSet) error {
	for len(args) > 0 && !o.more {
		name, width := optionNamed(args[0]), 1
		switch {
		case accepted&joined != 0 && is(args[0], "AND"):
			o.more = true
		case !accepted.has(name):
			return fmt.Errorf("ERR unknown option %s: this command takes %s", quote(args[0]), accepted)
		case o.given.has(name):
			return fmt.Errorf("ERR option %s is given twice", optionNames[name])
		case name >= optDetails:
			setFlag(op, name)
		case len(args) == 1:
			return fmt.Errorf("ERR option %s needs a value", optionNames[name])
		default:
			if err := o.parseValue(op, name, args[1]); err != nil {
				return err
			}
			width = 2
		}
		o.given, args = o.given|1<<name, args[width:]
	}
	o.rest = args
	switch {
	case o.given.has(optKeep) && !o.given.has(optID):
		return errors.New("ERR KEEP says how long an ID is remembered, and needs one")
	case o.given.has(optID) && !o.given.has(optKeep):
		op.Keep = defaultKeep
	}
	return nil
}

func setFlag(op *limiter.Op, name option) {
	switch name {
	case optPartial:
		op.Charging = limiter.Partial
	case optShadow:
		op.Rule.Variant |= limiter.Shadow
	case optGlobal:
		op.Rule.Variant |= limiter.Global
	}
}

func (o *options) parseValue(op *limiter.Op, name option, value []byte) (err error) {
	switch name {
	case optCost:
		op.Cost, err = parseCount("COST", value, 0, limiter.MaxCount)
	case optBy:
		op.Cost, op.Refund, err = parseSigned("BY", value)
	case optID:
		op.ID = value
	case optKeep:
		op.Keep, err = parseSpan("KEEP", value, limiter.MaxKeep)
	case optBlock:
		op.Block, err = parseSpan("BLOCK", value, limiter.MaxWindow)
	case optBurst:
		op.Rule.Capacity, err = parseCount("BURST", value, 1, limiter.MaxCount)
	case optLabel:
		if len(value) == 0 {
			return errors.New("ERR LABEL must not be empty")
		}
		o.label = value
	case optZone:
		o.window.Zone, err = parseZone(value)
	case optFrom:
		if o.window.FromFirst = is(value, "first"); !o.window.FromFirst {
			o.window.From, err = parseDate(value)
		}
	default:
		o.fallback = value
	}
	return err
}

// checkRule refuses options that do not go with the rule, and completes the window.
func (o *options) checkRule(algorithm limiter.Algorithm) error {
	w := &o.window
	if w.FromFirst && w.Period < calendar.Month {
		w.Period = calendar.None
	}
	switch {
	case o.given.has(optDefault):
		return errors.New("ERR DEFAULT names a policy, and a call that brings its own rule uses none")
	case o.given.has(optLabel):
		return errors.New("ERR LABEL names a limit of the key's policy, and cannot be combined with algo, limit and window")
	case o.given.has(optBurst) && !algorithm.IsBucket():
		return fmt.Errorf("ERR BURST applies to token and leaky, not to %s", algorithm)
	case o.given.has(optFrom) && algorithm != limiter.Fixed:
		return fmt.Errorf("ERR FROM applies to fixed, not to %s", algorithm)
	case w.FromFirst && w.Period != calendar.None:
		return errors.New("ERR FROM first needs a window of constant length, such as 30d")
	case o.given.has(optZone) && w.Period == calendar.None && w.From == 0:
		return errors.New("ERR TZ applies only to the fixed algorithm with the window day, week, month or year, or with FROM and a date")
	}
	return nil
}
