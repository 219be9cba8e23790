package service

import "github.com/limitkv/limitkv/engine/limiter"

// Every error of this package says in plain words what went wrong, and is one of two kinds. A
// StatusError is the server's state. Any other, such as a limiter.InvalidError, is a bad call.

// The bad calls that only the service can recognise.
const (
	ErrNoPolicy limiter.InvalidError = "this key has no policy: give it one with RL.ASSIGN key policy, " +
		"or add DEFAULT policy, or algo limit window, to the call"
	ErrSettleGlobal limiter.InvalidError = "a GLOBAL limit cannot be settled: correct it with RL.ADJUST"
	ErrNoSuchLabel  limiter.InvalidError = "the key's policy has no limit with this label"
)

// StatusError is the reason why a valid call was not decided.
type StatusError limiter.Status

func (e StatusError) Error() string {
	return [limiter.Statuses]string{
		limiter.TooManyLimiters: "this key already has 16 live limiters: the window probably varies per call, " +
			"and each window is a limiter of its own",
		limiter.CostDiffers:         "this ID was already used on this limiter with a different COST",
		limiter.UnknownID:           "unknown ID: no allowed call on this limiter had it, or its KEEP time has passed",
		limiter.OutOfMemory:         "no room for this under --max-memory; nothing was charged",
		limiter.CalendarOutOfBounds: "this node's clock is over a day from the cluster's, or home does not know this GLOBAL limit's time zone; nothing was charged",
		limiter.ReadOnly:            "this node cannot write; nothing was charged",
		limiter.DiskRefused:         "the disk refuses writes; nothing was charged",
		limiter.NoLeader:            "no quorum within --request-timeout, or for a GLOBAL limit no answer from home; nothing was charged",
		limiter.UpstreamLoop:        "the servers' --upstream flags form a loop, or a chain of over 8: home must have none; nothing was charged",
		limiter.UpstreamRefused:     "home refuses this server's password: see --upstream-password-file; nothing was charged",
		limiter.Uncertain:           "the call may or may not have been charged; repeat it with its ID",
		limiter.UpgradeNeeded:       "this needs a newer limitkv on every member of the cluster: finish the upgrade",
		limiter.Moved:               "the data directory is one shard's, and this belongs to another; nothing was changed",
		limiter.Rejected:            "the change did not suit the policies as they were at that moment; nothing was changed",
	}[e]
}
