package node

// FenceState is the reason why a node must not act as a current member of its cluster or set of shards.
type FenceState string

// The fence states.
const (
	// FenceNone means that the node is current.
	FenceNone FenceState = ""
	// FenceVerifying lasts from process start until the node has compared its epoch with the other shards'.
	// Requests wait meanwhile.
	FenceVerifying FenceState = "verifying"
	// FenceStale means that the shard's data predates a change of the slot map.
	FenceStale FenceState = "stale"
	// FenceUnlisted means that running nodes expect another cluster in the role or at the addresses of this one.
	FenceUnlisted FenceState = "unlisted"
	// FenceRecovered means that limitkv restore made this cluster from a survivor, and RL.SHARD ADD has not listed it yet.
	FenceRecovered FenceState = "recovered"
	// FenceRemoved means that RL.SHARD REMOVE has completed. The node still forwards checks.
	FenceRemoved FenceState = "removed"
)

// Fence is a FenceState with its explanation.
type Fence struct {
	State FenceState
	// Detail states the cause and the remedy, for an operator.
	Detail string
}

// RejectsRequests reports whether every request on a key fails.
func (f Fence) RejectsRequests() bool { return f.NeedsOperator() && f.State != FenceRemoved }

// AllowsReadiness reports whether the node may be ready. A recovered cluster is, because a deployment waits for that before RL.SHARD ADD.
func (f Fence) AllowsReadiness() bool { return f.State == FenceNone || f.State == FenceRecovered }

// NeedsOperator reports whether the fence lasts until an operator acts.
func (f Fence) NeedsOperator() bool { return f.State != FenceNone && f.State != FenceVerifying }

func (f Fence) String() string { return string(f.State) + ": " + f.Detail }
