// Package policy holds the limits that live in the server: policies, the assignments that give
// them to keys, and bans.
//
// A Catalog changes only by applying an encoded Change, so that the log can repeat it on every
// replica. Changes take turns. Lookups take no lock and allocate nothing, whatever is being
// changed meanwhile (keymap.go).
package policy

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/limitkv/limitkv/engine/calendar"
	"github.com/limitkv/limitkv/engine/limiter"
)

const (
	// MaxLimits lets four policies fit in one atomic group.
	MaxLimits = 8
	// MaxPolicies keeps a change of one, which copies their index, to some microseconds.
	MaxPolicies = 1024
	// MaxNameBytes is the longest name of a policy or label of a limit.
	MaxNameBytes = 64
	// MaxDuration is the longest that a temporary assignment or a ban with an end may last.
	MaxDuration = 3660 * limiter.Day
)

// Allow is the name of the built-in policy that has no limits.
const Allow = "allow"

// Policy is a named list of limits. It is immutable.
type Policy struct {
	Name   string
	Limits []Limit
}

// Limit is one of a policy's limits.
type Limit struct {
	Label     string
	Algorithm limiter.Algorithm
	Count     uint64
	// Burst is a bucket's capacity, or 0 if that is Count.
	Burst  uint64
	Window calendar.Window
	Block  limiter.Micros
	// Variant has limiter.OwnCost if the limit charges Cost, whatever the call's cost.
	Variant limiter.Variant
	Cost    uint64
}

// SetRule makes r the limit's rule, but for what depends on the calendar.
func (l *Limit) SetRule(r *limiter.Rule) {
	*r = limiter.Rule{}
	r.Algorithm, r.Variant, r.Window, r.Limit, r.Capacity = l.Algorithm, l.Variant, l.Window.Length, l.Count, l.Burst
	if l.Burst == 0 {
		r.Capacity = l.Count
	}
}

// Find returns the limit with a label, or nil.
func (p *Policy) Find(label string) *Limit {
	if i := slices.IndexFunc(p.Limits, func(l Limit) bool { return l.Label == label }); i >= 0 {
		return &p.Limits[i]
	}
	return nil
}

// Override replaces the figures of one limit for an assignment.
type Override struct {
	Label string
	Count uint64
	// Burst is 0 to keep the limit's own.
	Burst uint64
}

func (l *Limit) override(count, burst uint64) {
	l.Count = count
	if burst != 0 {
		l.Burst = burst
	}
}

// anchorable reports whether a policy can have an assignment with a date.
func (p *Policy) anchorable() bool {
	first, _ := p.toldApartByDate()
	return first == nil
}

// toldApartByDate returns two limits that an assignment's date would make into one, or nils. That
// date replaces the date of each month and year window.
func (p *Policy) toldApartByDate() (first, second *Limit) {
	for i := range p.Limits {
		for j := range i {
			first, second = &p.Limits[j], &p.Limits[i]
			if w := &second.Window; w.Period >= calendar.Month && w.Period == first.Window.Period && w.Zone == first.Window.Zone && second.Variant == first.Variant {
				return first, second
			}
		}
	}
	return nil, nil
}

// accepts reports why a policy cannot have an assignment with these overrides and this date.
func (p *Policy) accepts(overrides []Override, from calendar.Date) error {
	for _, o := range overrides {
		found := p.Find(o.Label)
		if found == nil {
			return fmt.Errorf("policy '%s' has no limit labelled '%s'", p.Name, o.Label)
		}
		l := *found
		l.override(o.Count, o.Burst)
		if err := l.validateFigures(); err != nil {
			return fmt.Errorf("limit '%s': %w", o.Label, err)
		}
	}
	if from == 0 {
		return nil
	}
	return p.checkAnchorable()
}

// checkAnchorable returns an error if the policy cannot have an assignment with a date.
func (p *Policy) checkAnchorable() error {
	if first, second := p.toldApartByDate(); first != nil {
		return fmt.Errorf("FROM would make limits '%s' and '%s' name the same limiter", first.Label, second.Label)
	}
	return nil
}

func (l *Limit) validateFigures() error {
	var r limiter.Rule
	l.SetRule(&r)
	switch {
	case l.Burst != 0 && !l.Algorithm.IsBucket():
		return fmt.Errorf("BURST applies to token and leaky, not to %s", l.Algorithm)
	case !r.FillsInTime():
		return errors.New("BURST is too large for this rate: the bucket must fill within 100 years")
	}
	return nil
}

// validateName allows only what needs no escaping in a metric label or an HTTP header.
func validateName(what, name string) error {
	unfit := func(c rune) bool {
		return (c < 'a' || c > 'z') && (c < 'A' || c > 'Z') && (c < '0' || c > '9') && !strings.ContainsRune("_.:/-", c)
	}
	if name == "" || len(name) > MaxNameBytes || strings.ContainsFunc(name, unfit) {
		return fmt.Errorf("%s %.80q must be 1 to %d letters, digits or any of _ . : / -", what, name, MaxNameBytes)
	}
	return nil
}
