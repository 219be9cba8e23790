package service

import (
	"iter"
	"math"

	"github.com/limitkv/limitkv/engine/limiter"
)

// Detail is the verdict of one limit in a call that was decided.
type Detail struct {
	Key []byte
	// Policy and Label are empty for a rule that the call brought itself.
	Policy, Label string
	Rule          *limiter.Rule
	Result        limiter.Result
}

// Details yields the verdict of each limit that the op at index i was decided by, shadow limits
// last. A banned or unlimited key has none.
func (b *Batch) Details(i int) iter.Seq[Detail] {
	return func(yield func(Detail) bool) {
		x := &b.expansion
		if len(x.parts) == 0 {
			d := Detail{Key: b.Ops[i].Key, Rule: &b.Ops[i].Rule, Result: b.Results[i]}
			if stats := b.plainPolicy(i); stats != nil {
				d.Policy, d.Label = stats.policy.Name, stats.policy.Limits[0].Label
			}
			yield(d)
			return
		}
		p := &x.parts[i]
		for _, span := range [...]span{p.real, p.shadows} {
			for j := span.from; j < span.to; j++ {
				d := Detail{Key: x.Ops[j].Key, Rule: &x.Ops[j].Rule, Result: x.Results[j]}
				if p.stats != nil {
					d.Policy, d.Label = p.stats.policy.Name, p.stats.policy.Limits[x.limitOf[j]].Label
				}
				if d.Result.Status == limiter.OK && !yield(d) {
					return
				}
			}
		}
	}
}

// Banned reports whether the op at index i was denied by a ban.
func (b *Batch) Banned(i int) bool {
	return len(b.expansion.parts) > 0 && b.expansion.parts[i].banned != 0
}

// Shadow reports whether the limit only watches.
func (d *Detail) Shadow() bool { return d.Rule.Variant&limiter.Shadow != 0 }

// WindowName returns the window as RL.INSPECT shows it.
func (d *Detail) WindowName() string {
	return LimiterWindow(d.Rule.Window, d.Rule.Phase, calendarOf(d.Rule), d.Rule.Variant)
}

// WindowLength returns the length of the current window.
func (d *Detail) WindowLength() limiter.Micros {
	if c := d.Rule.Calendar; c != nil {
		return c.Bounds[2] - c.Bounds[1]
	}
	return d.Rule.Window
}

// Next returns a time after which there is more quota, if no more calls come. For a denial that
// is its wait. A bucket gains its next token long before it is full, and for the other algorithms
// it is their reset, which for a log or a sliding counter may be later than the first gain.
func (d *Detail) Next() limiter.Micros {
	r := &d.Result
	switch {
	case !r.Allowed:
		return r.Wait
	case !d.Rule.Algorithm.IsBucket() || r.Remaining == r.Limit:
		return r.Reset
	}
	// The bucket is full again that many tokens after the next. The estimate only feeds a header.
	later := float64(r.Limit-r.Remaining-1) * float64(d.Rule.Window) / float64(d.Rule.Limit)
	return max(1, r.Reset-limiter.Micros(math.Floor(later)))
}
