package limiter

import (
	"bytes"

	"github.com/limitkv/limitkv/internal/format"
)

// InvalidError says why an op or a group cannot be executed. Each cause is one constant.
type InvalidError string

func (e InvalidError) Error() string { return string(e) }

// The causes.
const (
	ErrKind       InvalidError = "unknown kind of op"
	ErrAlgorithm  InvalidError = "the algorithm is unknown, or does not suit the op"
	ErrKeySize    InvalidError = "a key must have 1 to 1024 bytes"
	ErrIDSize     InvalidError = "an ID must have 1 to 128 bytes"
	ErrLimit      InvalidError = "a limit must be at most 10^15"
	ErrCost       InvalidError = "a cost must be at most 10^15"
	ErrWindow     InvalidError = "a window must be from 1 ms to 366 days"
	ErrCalendar   InvalidError = "a calendar window needs the fixed algorithm, a name and its bounds"
	ErrBurst      InvalidError = "a burst must be from 1 to 10^15"
	ErrNotBucket  InvalidError = "a burst applies only to token and leaky"
	ErrFillTime   InvalidError = "the burst is too large for this rate: the bucket must fill within 100 years"
	ErrKeep       InvalidError = "an ID can be remembered for at most a day"
	ErrLeaseTime  InvalidError = "a lease must last for more than 0 and at most 366 days"
	ErrBlock      InvalidError = "a lockout can last for at most 366 days"
	ErrVariant    InvalidError = "unknown variant of a limiter, or one that a lease pool cannot have"
	ErrPhase      InvalidError = "only a fixed window with a duration can start at its first charge, or else at a phase within it"
	ErrOption     InvalidError = "the op has an option that does not apply to its kind"
	ErrChangeSize InvalidError = "a change of policies or slots is empty, too large, or in the wrong kind of op"
	ErrPressure   InvalidError = "unknown level of memory pressure"
	ErrWallOffset InvalidError = "a wall offset must be whole milliseconds within 9,000 years, in an op that sets it"

	ErrGroupSize   InvalidError = "a group must have 1 to 32 limiters"
	ErrGroupShape  InvalidError = "a group must be all checks or all adjustments, each but the last joined to the next"
	ErrGroupAlone  InvalidError = "a partial check, or that of a shadow limit, cannot be in a group"
	ErrGroupIDs    InvalidError = "the ops of a group must share their ID"
	ErrSameLimiter InvalidError = "a group names the same limiter twice"
)

func within(d, longest Micros) bool { return 0 <= d && d <= longest }

// Validate returns an InvalidError unless the op can be encoded and executed. It allocates nothing.
func (op *Op) Validate() error {
	switch {
	case op.Kind > lastKind:
		return ErrKind
	case len(op.Key) > MaxKeyBytes:
		return ErrKeySize
	case len(op.ID) > MaxIDBytes:
		return ErrIDSize
	case op.Cost > MaxCount:
		return ErrCost
	case !within(op.Block, MaxWindow):
		return ErrBlock
	case op.Pressure > NoGrowth:
		return ErrPressure
	case op.Offset != 0 && (op.Kind != SetWallOffset || op.Offset%Millisecond != 0 || !within(op.Offset+MaxWallOffset, 2*MaxWallOffset)):
		return ErrWallOffset
	case op.Kind == Acquire && (op.Keep == 0 || !within(op.Keep, MaxWindow)):
		return ErrLeaseTime
	case op.Kind != Acquire && !within(op.Keep, MaxKeep):
		return ErrKeep
	case len(op.Change) > op.Kind.maxChange() || len(op.Change) == 0 && op.Kind.maxChange() > 0:
		return ErrChangeSize
	case op.Charging > Probe || op.Refund && op.Kind != Adjust || op.DryRun && op.Kind != Check:
		return ErrOption
	case (op.Charging != Exact || op.AnyOf || op.Standalone) && op.Kind != Check && op.Kind != Peek:
		return ErrOption
	case op.Kind == Reset || op.Kind == Flush || op.Kind == SetWallOffset || op.Kind == Configure || op.Kind == Reshard:
		return nil
	case len(op.Key) == 0:
		return ErrKeySize
	case len(op.ID) == 0 && (op.Kind == Settle || op.Kind == Acquire):
		return ErrIDSize
	case (op.Rule.Algorithm == Leases) != (op.Kind == Acquire || op.Kind == Release):
		return ErrAlgorithm
	default:
		return op.Rule.Validate()
	}
}

func (k Kind) maxChange() int {
	switch k {
	case Configure:
		return MaxChangeBytes
	case Reshard:
		return MaxReshardBytes
	default:
		return 0
	}
}

// Validate returns an InvalidError unless the rule is within the public ranges.
func (r *Rule) Validate() error {
	if err := r.validateName(r.Calendar != nil); err != nil {
		return err
	}
	switch {
	case r.Calendar != nil && !r.Calendar.valid():
		return ErrCalendar
	case r.Limit > MaxCount:
		return ErrLimit
	case r.Capacity == r.Limit:
		return nil
	case !r.Algorithm.IsBucket():
		return ErrNotBucket
	case r.Capacity == 0 || r.Capacity > MaxCount:
		return ErrBurst
	case !r.FillsInTime():
		return ErrFillTime
	default:
		return nil
	}
}

func (r *Rule) validateName(hasCalendar bool) error {
	switch {
	case r.Algorithm > Leases:
		return ErrAlgorithm
	case r.Variant > allVariants || r.Variant != 0 && r.Algorithm == Leases:
		return ErrVariant
	case r.Phase != 0 && (r.Variant&FromFirst != 0 || !within(r.Phase, r.Window-1)):
		return ErrPhase
	case (r.Phase != 0 || r.Variant&FromFirst != 0) && (r.Algorithm != Fixed || hasCalendar):
		return ErrPhase
	case hasCalendar && r.Algorithm != Fixed:
		return ErrCalendar
	case hasCalendar || r.Algorithm == Leases:
		if r.Window != 0 {
			return ErrWindow
		}
	case r.Window < MinWindow || r.Window > MaxWindow:
		return ErrWindow
	}
	return nil
}

func (c *Calendar) valid() bool {
	for _, bound := range c.Bounds {
		if !within(bound, MaxTime) {
			return false
		}
	}
	return c.Name != "" && len(c.Name) <= maxCalendarBytes
}

// ValidateGroup validates one op, or the checks of one group, each alone and all together.
func ValidateGroup(ops []Op) error { return validateGroup(ops, format.Latest) }

func validateGroup(ops []Op, version format.Version) error {
	if len(ops) == 0 || len(ops) > MaxGroup {
		return ErrGroupSize
	}
	for i := range ops {
		op := &ops[i]
		if err := op.Validate(); err != nil {
			return err
		}
		switch {
		case op.More != (i < len(ops)-1) || op.Kind != ops[0].Kind || op.DryRun != ops[0].DryRun || len(ops) > 1 && op.Kind != Check && op.Kind != Adjust:
			return ErrGroupShape
		case len(ops) > 1 && op.Kind == Check && (op.Charging == Partial || op.Rule.Variant&Shadow != 0):
			return ErrGroupAlone
		case i > 0 && !bytes.Equal(op.ID, ops[0].ID):
			return ErrGroupIDs
		case op.repeats(ops[:i], version):
			return ErrSameLimiter
		}
	}
	return nil
}

// repeats reports whether op names the limiter of one of the others.
func (op *Op) repeats(others []Op, version format.Version) bool {
	for i := range others {
		if op.sameLimiter(&others[i], version) {
			return true
		}
	}
	return false
}

// SameLimiter reports whether two ops name the same limiter.
func (op *Op) SameLimiter(other *Op) bool { return op.sameLimiter(other, format.Latest) }

func (op *Op) sameLimiter(other *Op, version format.Version) bool {
	return op.Rule.Algorithm == other.Rule.Algorithm && op.Rule.Window == other.Rule.Window && bytes.Equal(op.Key, other.Key) &&
		op.Rule.Variant == other.Rule.Variant && op.Rule.Phase == other.Rule.Phase &&
		op.Rule.calendarName(version) == other.Rule.calendarName(version)
}
