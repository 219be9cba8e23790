package limiter

import "github.com/limitkv/limitkv/internal/format"

// Kind is what an op does. The values are part of the stored formats.
type Kind uint8

// The kinds of op.
const (
	// Check charges Cost if it fits.
	Check Kind = iota
	// Peek answers as Check would, and changes nothing.
	Peek
	// Settle corrects the charge remembered under ID to Cost.
	Settle
	// Acquire takes or renews the lease ID for Keep.
	Acquire
	// Release ends the lease ID.
	Release
	// Reset forgets everything under Key.
	Reset
	// Flush forgets everything.
	Flush
	// SetWallOffset makes Offset the difference between wall time and engine time.
	SetWallOffset
	// Configure applies Change to the policies and assignments.
	Configure
	// Clear forgets the usage, the lock and the IDs of the one limiter that Key and Rule name.
	Clear
	// Adjust charges Cost even into debt or, with Refund, gives it back. It answers as a Peek of
	// cost 1 would afterwards. Its ID only makes a repeat harmless, and counts as settled.
	Adjust
	// Reshard applies Change to the hash slots that the engine serves.
	Reshard

	lastKind = Reshard
)

// Charging is how a Check is judged and charged. The values are part of the stored formats.
type Charging uint8

// The ways of charging.
const (
	// Exact charges Cost if the group is allowed.
	Exact Charging = iota
	// Partial charges as much of Cost as fits, and is denied only if not even 1 does. It joins no group.
	Partial
	// Overdraw is judged as Exact is, but is charged whatever the verdict, up to a usage of twice the capacity.
	Overdraw
	// Probe is judged as a cost of 1, and never charged.
	Probe
)

// Op is one command on one limiter. Whoever makes one calls Validate or
// ValidateGroup before it is encoded or executed, as Decoder does. Key and ID are borrowed for the
// length of a call; the engine copies what it keeps.
type Op struct {
	Kind Kind
	// More joins this Check or Adjust to the next in a group that is charged all or not at all.
	// The ops of a group name different limiters and share their ID.
	More bool
	// Pressure applies to this op where it is higher than that of the batch.
	Pressure Pressure
	// Charging is for a Check, or for a Peek that asks about one.
	Charging Charging
	// AnyOf checks deny their group only if they all deny. In an allowed group, those that fit are charged.
	AnyOf bool
	// Standalone lets a Check with a Shadow rule run whatever comes before it in the batch.
	Standalone bool
	// DryRun, on all checks of a group, answers as if a further member had denied, and changes nothing.
	DryRun bool
	// Refund is for Adjust.
	Refund bool
	Rule   Rule
	Key    []byte
	ID     []byte
	Cost   uint64
	// Keep is how long the ID is remembered, or how long the lease lasts.
	Keep Micros
	// Block is how long a denial locks the limiter.
	Block Micros
	// Offset is for SetWallOffset, in whole milliseconds.
	Offset Micros
	// Change is for Configure and Reshard. Packages policy and engine give it its meaning.
	Change []byte
}

// MinV3ChangeByte is the lowest first byte of a Configure's Change that needs format 3.
const MinV3ChangeByte = 0x40

// MinVersion returns the first format that can hold the op.
func (op *Op) MinVersion() format.Version {
	if op.Kind == Configure && len(op.Change) > 0 && op.Change[0] >= MinV3ChangeByte {
		return format.V3
	}
	if op.Kind > Flush || op.extended() {
		return format.V2
	}
	return op.Rule.minVersion()
}

// HasReceipt reports whether the op's ID names a remembered charge.
func (op *Op) HasReceipt() bool {
	return len(op.ID) > 0 && (op.Kind == Check || op.Kind == Settle || op.Kind == Adjust)
}

// GroupLen returns how many ops the group at the start of ops has.
func GroupLen(ops []Op) int {
	n := 1
	for ops[n-1].More {
		n++
	}
	return n
}

// Pressure is how short memory is. It is an input, so that replicas refuse the same ops.
type Pressure uint8

// The levels of pressure.
const (
	Roomy Pressure = iota
	// NoNewKeys refuses keys that have nothing live, and leaves the rest to those that do.
	NoNewKeys
	// NoGrowth also refuses new limiters, log entries, IDs and leases.
	NoGrowth
)
