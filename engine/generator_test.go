package engine_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"time"
	_ "time/tzdata"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/format"
)

// profile says what kind of random traffic a generator makes.
type profile struct {
	name       string
	seeds, ops int
	algorithms []limiter.Algorithm
	// Limiters are spread over this many keys, and calls use this many IDs.
	keys, limiters, ids int
	// Figures and windows are drawn from these ranges, evenly by order of magnitude.
	minCount, maxCount   uint64
	minWindow, maxWindow micros
	// maxCost, if set, keeps costs far below the limits.
	maxCost uint64
	// pace is about how many calls fall in one window.
	pace int
	// calm leaves out resets, locks and leaps in time, so that state builds up.
	calm      bool
	calendars bool
	pressure  bool
	// v1 leaves out all that V1 lacks.
	v1 bool
	// tokenRefunds settles token buckets at lower costs from V2 on too, which the model cannot follow.
	tokenRefunds bool
}

func (p *profile) version() format.Version {
	if p.v1 {
		return format.V1
	}
	return format.Latest
}

// generator makes valid ops that keep coming back to the same few limiters.
type generator struct {
	*rand.Rand
	profile
	targets []target
	// remembered holds recent groups with an ID, to repeat and to settle.
	remembered [][]op
}

// target is a limiter, with the figures that it was last called with.
type target struct {
	key  string
	rule rule
	// period, if set, is that of a calendar window in zone.
	period string
	zone   *time.Location
}

func newGenerator(p profile, seed uint64) *generator {
	g := &generator{Rand: rand.New(rand.NewPCG(seed, 0)), profile: p}
	for range p.limiters {
		// Keys that are prefixes of each other, and sometimes the longest there is.
		t := target{key: "k" + strings.Repeat("\x00", g.IntN(p.keys))}
		if len(t.key) == 3 {
			t.key = strings.Repeat("k", limiter.MaxKeyBytes)
		}
		t.rule.Algorithm = pick(g, p.algorithms...)
		switch {
		case t.rule.Algorithm == limiter.Leases:
		case t.rule.Algorithm == limiter.Fixed && p.calendars:
			t.period = pick(g, "day", "week", "month")
			t.zone, _ = time.LoadLocation(pick(g, "UTC", "America/New_York", "Asia/Kathmandu", "Asia/Katmandu", "Australia/Lord_Howe"))
		default:
			t.rule.Window = g.duration()
		}
		g.drawVariant(&t.rule)
		g.drawFigures(&t.rule)
		g.targets = append(g.targets, t)
	}
	return g
}

// reseed keeps the targets and goes on with another stream of calls.
func (g *generator) reseed(seed uint64, stream int) {
	g.Rand = rand.New(rand.NewPCG(seed, uint64(stream)+1))
}

func pick[T any](g *generator, choices ...T) T { return choices[g.IntN(len(choices))] }

func (g *generator) oneIn(n int) bool { return g.IntN(n) == 0 }

// between draws evenly by order of magnitude, and favours both ends and the neighbours of powers of two.
func (g *generator) between(low, high uint64) uint64 {
	n := uint64(float64(low) * math.Pow(float64(high+1)/float64(low), g.Float64()))
	switch g.IntN(12) {
	case 0:
		n = pick(g, low, high)
	case 1:
		n = 1<<int(math.Log2(float64(n))) - g.Uint64N(2)
	}
	return min(max(n, low), high)
}

func (g *generator) duration() micros {
	d := micros(g.between(uint64(g.minWindow), uint64(g.maxWindow)))
	return max(g.minWindow, d-d%pick(g, 1, limiter.Millisecond, limiter.Second))
}

func (g *generator) drawFigures(r *rule) {
	r.Limit = g.between(g.minCount, g.maxCount)
	if r.Capacity = r.Limit; r.Algorithm.IsBucket() && g.oneIn(2) {
		if r.Capacity = g.between(g.minCount, g.maxCount); !r.FillsInTime() {
			r.Limit, r.Capacity = r.Capacity, r.Limit
		}
	}
}

func (g *generator) drawVariant(r *rule) {
	if g.v1 || r.Algorithm == limiter.Leases {
		return
	}
	r.Variant = pick(g, 0, 0, 0, 0, limiter.OwnCost, limiter.Shadow, limiter.Global|limiter.OwnCost)
	switch {
	case r.Algorithm != limiter.Fixed || r.Window == 0 || g.oneIn(3):
	case g.oneIn(2):
		r.Variant |= limiter.FromFirst
	default:
		r.Phase = micros(g.Int64N(int64(r.Window)))
	}
}

// vary turns some plain checks into what V2 adds.
func (g *generator) vary(ops []op) {
	adjusting, unusual, dryRun := g.oneIn(8), g.oneIn(3), g.oneIn(20)
	for i := range ops {
		o := &ops[i]
		switch {
		case adjusting:
			o.Kind, o.Refund, o.Block, o.Standalone = limiter.Adjust, g.oneIn(2), 0, false
		case unusual && len(ops) == 1:
			o.Charging = pick(g, limiter.Partial, limiter.Partial, limiter.Overdraw, limiter.Probe)
		case unusual:
			o.Charging, o.AnyOf = pick(g, limiter.Exact, limiter.Exact, limiter.Overdraw, limiter.Probe), g.oneIn(2)
		}
		o.DryRun = dryRun && !adjusting
		if g.pressure && g.oneIn(4) {
			o.Pressure = pick(g, limiter.NoNewKeys, limiter.NoGrowth)
		}
	}
}

func (g *generator) cost(capacity uint64) uint64 {
	switch {
	case g.maxCost > 0 && !g.oneIn(200):
		return g.between(1, g.maxCost)
	case g.oneIn(5):
		return min(pick(g, 0, 1, capacity, capacity+1), limiter.MaxCount)
	default:
		return 1 + g.Uint64N(capacity/pick[uint64](g, 1, 3, 10)+1)%limiter.MaxCount
	}
}

// span is the length of time over which a target's state changes.
func (g *generator) span(t *target) micros {
	if t.rule.Window == 0 {
		return g.duration()
	}
	return t.rule.Window
}

// calendarAt returns the calendar windows around now.
func (t *target) calendarAt(now micros) *limiter.Calendar {
	if t.period == "" {
		return nil
	}
	local := time.UnixMicro(int64(now)).In(t.zone)
	year, month, day := local.Date()
	c := limiter.NewCalendar(t.period+" "+t.zone.String(), [4]micros{})
	for i := range c.Bounds {
		start := time.Date(year, month, day+i-1, 0, 0, 0, 0, t.zone)
		switch t.period {
		case "week":
			start = time.Date(year, month, day-(int(local.Weekday())+6)%7+7*(i-1), 0, 0, 0, 0, t.zone)
		case "month":
			start = time.Date(year, month+time.Month(i-1), 1, 0, 0, 0, 0, t.zone)
		}
		c.Bounds[i] = micros(start.UnixMicro())
	}
	return c
}

// call returns a check or an acquire of one target.
func (g *generator) call(t *target, now micros) op {
	if g.oneIn(15) {
		g.drawFigures(&t.rule)
	}
	o := check(t.key, t.rule, g.cost(t.rule.Capacity))
	if o.Rule.Calendar = t.calendarAt(now); g.oneIn(60) {
		o.Rule.Limit, o.Rule.Capacity = 0, 0
	}
	if t.rule.Algorithm == limiter.Leases {
		o.Kind = limiter.Acquire
		return withID(o, g.id(), g.duration())
	}
	o.Standalone = o.Rule.Variant&limiter.Shadow != 0
	if !g.calm && g.oneIn(12) {
		o.Block = g.lasting(t, limiter.MaxWindow)
	}
	return o
}

func (g *generator) lasting(t *target, longest micros) micros {
	return min(limiter.Millisecond+micros(g.Int64N(int64(2*g.span(t)))), longest)
}

func (g *generator) id() string {
	if n := g.IntN(g.ids); n > 0 {
		return strconv.Itoa(n)
	}
	return strings.Repeat("i", limiter.MaxIDBytes)
}

func (g *generator) target() *target { return &g.targets[g.IntN(len(g.targets))] }

// next returns an op or a group for the time now.
func (g *generator) next(now micros) []op {
	t := g.target()
	o := g.call(t, now)
	switch roll := g.IntN(100); {
	case roll < 2 && !g.calm:
		if g.oneIn(8) {
			return []op{{Kind: limiter.Flush}}
		}
		return []op{reset(t.key)}
	case roll == 99 && !g.v1:
		// Calendars leave a day of slack on either side, less an hour of daylight saving.
		return []op{{Kind: limiter.SetWallOffset, Offset: micros(g.Int64N(72_000_000)-36_000_000) * limiter.Millisecond}}
	case o.Kind == limiter.Acquire && roll < 25:
		return []op{release(t.key, g.id())}
	case o.Kind == limiter.Acquire:
		return []op{o}
	case roll == 98 && !g.v1 && !g.calm:
		o.Rule.Limit, o.Rule.Capacity = 0, 0
		return []op{{Kind: limiter.Clear, Key: o.Key, Rule: o.Rule}}
	case roll < 10:
		o.Kind, o.Block = limiter.Peek, 0
		return []op{o}
	case roll < 28 && len(g.remembered) > 0:
		return g.followUp(now)
	}
	ops := []op{o}
	for more := g.oneIn(5) && !o.Standalone; more; more = len(ops) < limiter.MaxGroup && !g.oneIn(1+g.limiters/2) {
		if other := g.call(g.target(), now); other.Kind == limiter.Check && !other.Standalone && !slices.ContainsFunc(ops, func(o op) bool { return o.SameLimiter(&other) }) {
			ops = append(ops, other)
		}
	}
	if !g.v1 {
		g.vary(ops)
	}
	if g.oneIn(4) {
		id, keep := g.id(), g.lasting(t, limiter.MaxKeep)
		for i := range ops {
			ops[i] = withID(ops[i], id, keep)
		}
		g.remembered = append(g.remembered[max(0, len(g.remembered)-g.ids):], ops)
	}
	return group(ops...)
}

// followUp repeats a call that had an ID, or settles one of its limiters.
func (g *generator) followUp(now micros) []op {
	ops := g.again(pick(g, g.remembered...), now)
	if g.oneIn(3) {
		return ops
	}
	o := pick(g, ops...)
	actual := pick(g, 0, o.Cost/2, o.Cost, min(o.Cost+g.cost(o.Rule.Capacity), limiter.MaxCount))
	if o.Rule.Algorithm == limiter.Token && !g.v1 && !g.tokenRefunds {
		// The ID may since have been used again, for any cost that a limiter can take.
		actual = min(2*g.maxCount+g.Uint64N(3), limiter.MaxCount)
	}
	return []op{settle(string(o.Key), o.Rule, string(o.ID), actual)}
}

// again returns the same call as it would be made at the time now.
func (g *generator) again(ops []op, now micros) []op {
	ops = slices.Clone(ops)
	for i := range ops {
		for _, t := range g.targets {
			if c := ops[i].Rule.Calendar; c != nil && t.period != "" && c.Name == t.period+" "+t.zone.String() {
				ops[i].Rule.Calendar = t.calendarAt(now)
			}
		}
	}
	return ops
}

// later returns the time of the next call. It is often on, or just before, a moment at
// which the last result or a window says that something changes.
func (g *generator) later(now micros, last result) micros {
	span := g.span(g.target())
	switch roll := g.IntN(20 * g.pace); {
	case roll < 16 && !g.calm && now < epoch+20*limiter.MaxWait:
		return now + max(0, pick(g, last.Wait, last.Reset, span, span-now%span, 2*span, 15*limiter.Second)-micros(g.IntN(2)))
	case roll%4 == 0:
		return now
	default:
		return now + micros(g.Int64N(2*int64(span)/int64(g.pace)+2))
	}
}
