package limiter

import (
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/micros"
)

// Micros is a duration, or a time since the Unix epoch, in microseconds.
type Micros = micros.Micros

// Units of time, and the wait of a call that can never pass.
const (
	Millisecond = micros.Millisecond
	Second      = micros.Second
	Minute      = micros.Minute
	Hour        = micros.Hour
	Day         = micros.Day
	Week        = micros.Week
	Never       = micros.Never
)

// The ranges of the public contract. Together they keep every product of a count
// and a duration within 128 bits.
const (
	MaxKeyBytes = 1024
	MaxIDBytes  = 128
	MaxCount    = 1_000_000_000_000_000
	MinWindow   = Millisecond
	MaxWindow   = 366 * Day
	MaxKeep     = Day
	// MaxWait is 100 years: the longest a bucket may take to fill, and where waits saturate.
	MaxWait = 36525 * Day
	// MaxEntries bounds the memory of one log or one lease pool.
	MaxEntries = 1_000_000
	// MaxLimitersPerKey stops a caller whose window varies per call, and so limits nothing.
	// A key may have as many Shadow limiters again.
	MaxLimitersPerKey = 16
	// MaxGroup is how many limiters one atomic check may name.
	MaxGroup = 32

	// MaxChangeBytes bounds one change of the policies.
	MaxChangeBytes = 4 << 10
	// MaxReshardBytes lets one Reshard carry the largest pool there can be.
	MaxReshardBytes = 256 << 20

	// maxDebtEntries bounds a log that is charged without a verdict.
	maxDebtEntries = 2 * MaxEntries
	// maxUsage is where debt from settling saturates, far above any limit and below overflow.
	maxUsage = 1 << 62
	// MaxTime is some 36,000 years after the epoch; decoders refuse later times so that sums of times cannot overflow.
	MaxTime Micros = 1 << 60
	// MaxWallOffset is some 9,000 years, more than any clock is wrong by.
	MaxWallOffset = MaxTime / 4
	// maxCalendarBytes is twice the longest period and IANA zone name.
	maxCalendarBytes = 80
)

// Algorithm is how a limiter counts. The values are part of the stored formats.
type Algorithm uint8

// The algorithms.
const (
	Fixed Algorithm = iota
	Sliding
	Log
	Token
	Leaky
	// Leases is a key's pool of concurrency leases.
	Leases

	// Algorithms is how many there are.
	Algorithms = int(Leases) + 1
)

func (a Algorithm) String() string {
	return [Algorithms]string{"fixed", "sliding", "log", "token", "leaky", "leases"}[a]
}

// IsBucket reports whether the algorithm has a burst that may differ from its limit.
func (a Algorithm) IsBucket() bool { return a == Token || a == Leaky }

// Variant is flags that tell apart limiters with the same algorithm and window. The values are
// part of the stored formats.
type Variant uint8

// The variants.
const (
	// OwnCost marks a policy's limit that has a cost of its own.
	OwnCost Variant = 1 << iota
	// Shadow marks a limit that is only being tried out. It never locks, and a Check of it is
	// charged only if the last group before it that is not Shadow was allowed.
	Shadow
	// Global marks a limit that is shared between regions.
	Global
	// FromFirst makes a fixed window start at the millisecond of its first charge.
	FromFirst

	allVariants = 1<<iota - 1
)

// Rule is what a call asks of a limiter. Algorithm, Variant, Window, Phase and the calendar's name
// say which of a key's limiters is meant; Limit and Capacity may change from call to call.
type Rule struct {
	Algorithm Algorithm
	Variant   Variant
	// Window is 0 for a calendar window and for Leases.
	Window Micros
	Limit  uint64
	// Capacity is a bucket's burst, and otherwise equals Limit.
	Capacity uint64
	Calendar *Calendar
	// Phase makes fixed windows start at the wall times that leave this remainder when divided by Window.
	Phase Micros
}

// hasVariant reports whether there is more to the limiter's name than V1 can hold.
func (r *Rule) hasVariant() bool { return r.Variant != 0 || r.Phase != 0 }

func (r *Rule) minVersion() format.Version {
	if r.hasVariant() {
		return format.V2
	}
	return format.V1
}

// Covers reports whether the rule knows the window that holds the present.
func (r *Rule) Covers(env *Env) bool {
	return r.Calendar == nil || r.Calendar.endOf(env.Now+env.WallOffset) != 0
}

// Equal is ==, written out so that the compiler inlines it.
func (r *Rule) Equal(other *Rule) bool {
	return r.Algorithm == other.Algorithm && r.Window == other.Window && r.Limit == other.Limit &&
		r.Capacity == other.Capacity && r.Calendar == other.Calendar && r.Variant == other.Variant && r.Phase == other.Phase
}

func (r *Rule) calendarName(version format.Version) string {
	if r.Calendar == nil {
		return ""
	}
	return r.Calendar.NameAt(version)
}

// FillsInTime reports whether an empty bucket is full again within MaxWait.
func (r *Rule) FillsInTime() bool {
	return r.Limit == 0 || !mul(r.Limit, uint64(MaxWait)).less(mul(r.Capacity, uint64(r.Window)))
}

// windowEnd returns the end of the window that holds now. Fixed windows are aligned to wall time,
// and sliding ones to steady time.
func (r *Rule) windowEnd(now, offset Micros) Micros {
	if r.Calendar != nil {
		return r.Calendar.endOf(now+offset) - offset
	}
	if r.Variant&FromFirst != 0 {
		return now - now%Millisecond + r.Window
	}
	if r.Algorithm != Fixed {
		offset = 0
	}
	elapsed := (now + offset - r.Phase) % r.Window
	if elapsed < 0 {
		elapsed += r.Window
	}
	return now - elapsed + r.Window
}
