package client

import "time"

// Algorithm is a way of counting.
type Algorithm string

// The algorithms, as the server names them.
const (
	FixedWindow   Algorithm = "fixed"
	SlidingWindow Algorithm = "sliding"
	SlidingLog    Algorithm = "log"
	TokenBucket   Algorithm = "token"
	LeakyBucket   Algorithm = "leaky"
)

// Period is a window that follows the calendar.
type Period string

// The periods. A week starts on Monday.
const (
	Day   Period = "day"
	Week  Period = "week"
	Month Period = "month"
	Year  Period = "year"
)

// Limit is a rule, to be applied to any number of keys. On the server a limiter is a key,
// an algorithm and a window: the other fields may change from call to call.
type Limit struct {
	Algorithm Algorithm
	// Count is the units allowed in each window. 0 allows nothing.
	Count int64
	// Window is replaced by Period and Zone in a calendar limit.
	Window time.Duration
	Period Period
	Zone   string
	// Burst is the capacity of a bucket. 0 means Count.
	Burst int64
	// Block, if not 0, is how long the first denial locks the limiter.
	Block time.Duration
	// From says where fixed windows are counted from: a date, as Date writes it, or FirstCharge.
	// Like the window, it is part of what names a limiter.
	From string
	// Global has the limit counted in the home region. It is also part of a limiter's name.
	Global bool
	// Label names the limit in a policy, and in the middleware's RateLimit headers.
	Label string
}

// FirstCharge is the From of a window that starts at its first charge, as with INCR and EXPIRE.
const FirstCharge = "first"

// Date returns the From of windows that are counted from midnight on t's date, in the limit's zone.
func Date(t time.Time) string { return t.Format(time.DateOnly) }

// Fixed allows count in each window. Windows are aligned to the Unix epoch.
func Fixed(count int64, window time.Duration) Limit {
	return Limit{Algorithm: FixedWindow, Count: count, Window: window}
}

// Sliding allows about count in any window, as estimated from two counters.
func Sliding(count int64, window time.Duration) Limit {
	return Limit{Algorithm: SlidingWindow, Count: count, Window: window}
}

// Log allows exactly count in any window.
func Log(count int64, window time.Duration) Limit {
	return Limit{Algorithm: SlidingLog, Count: count, Window: window}
}

// Token is a bucket that starts full and refills at count per window.
func Token(count int64, window time.Duration) Limit {
	return Limit{Algorithm: TokenBucket, Count: count, Window: window}
}

// Leaky admits as Token does, and gives each call a turn, so that calls leave evenly spaced.
func Leaky(count int64, window time.Duration) Limit {
	return Limit{Algorithm: LeakyBucket, Count: count, Window: window}
}

// Calendar allows count in each day, week, month or year of an IANA zone. An empty zone is UTC.
func Calendar(count int64, period Period, zone string) Limit {
	return Limit{Algorithm: FixedWindow, Count: count, Period: period, Zone: zone}
}

// WithBurst returns the limit with another capacity. It is for Token and Leaky.
func (l Limit) WithBurst(burst int64) Limit {
	l.Burst = burst
	return l
}

// WithBlock returns the limit with a lockout that starts at the first denial.
func (l Limit) WithBlock(block time.Duration) Limit {
	l.Block = block
	return l
}

// WithFrom returns a Fixed or Calendar limit whose windows are counted from a Date or FirstCharge.
func (l Limit) WithFrom(from string) Limit {
	l.From = from
	return l
}

// WithLabel returns the limit with a name.
func (l Limit) WithLabel(label string) Limit {
	l.Label = label
	return l
}

// AsGlobal returns the limit as one that all regions share.
func (l Limit) AsGlobal() Limit {
	l.Global = true
	return l
}

// For returns a charge of one unit to key.
func (l Limit) For(key string) Charge { return Charge{key: key, limit: l, cost: 1} }

// ByPolicy returns a charge of one unit to all the limits of the policy that key is assigned.
func ByPolicy(key string) Charge { return Charge{key: key, byPolicy: true, cost: 1} }

// Charge is a cost to one limiter, or to a key's policy. Only Limit.For and ByPolicy make one, so
// that a cost is never 0, which always passes, by omission.
type Charge struct {
	key   string
	limit Limit
	cost  int64
	// byPolicy takes the place of limit. defaultPolicy is for a key that has no assignment.
	byPolicy      bool
	defaultPolicy string
}

// WithDefault returns a ByPolicy charge that uses this policy if its key has no assignment.
func (c Charge) WithDefault(policy string) Charge {
	c.defaultPolicy = policy
	return c
}

// WithCost returns the charge with another cost.
func (c Charge) WithCost(cost int64) Charge {
	c.cost = cost
	return c
}
