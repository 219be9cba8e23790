package client

import (
	"reflect"
	"slices"
	"sync"

	"github.com/redis/go-redis/v9"
)

// On the server a limiter is a key, an algorithm and a window. Two middlewares without a Prefix
// have the same keys, so with the same algorithm and window they would use up each other's quota.
// A prefix made up for the second would differ between processes that build them in another
// order, and a prefix made up for both would reset running quotas. So the second is refused.

// unprefixed has the middlewares without a Prefix, by their go-redis client. It is not part of
// a Client, because a program may call New once for each middleware.
var unprefixed = struct {
	sync.Mutex
	byServer map[redis.UniversalClient][]footprint
}{byServer: map[redis.UniversalClient][]footprint{}}

// footprint is the limiters that a middleware may charge under a request's key.
type footprint struct {
	limits []Limit
	// unknown is set if Charges or a policy chooses limits for each request.
	unknown bool
}

func (f footprint) overlaps(other footprint) bool {
	return f.unknown || other.unknown || slices.ContainsFunc(f.limits, func(l Limit) bool {
		return slices.ContainsFunc(other.limits, l.mayShareWith)
	})
}

// mayShareWith ignores zones and dates, since only the server knows which of them give the same windows.
func (l Limit) mayShareWith(other Limit) bool {
	sameWindow := l.usualLength() == other.usualLength() && (l.usualLength() != 0 || l.Period == other.Period)
	return l.Algorithm == other.Algorithm && sameWindow && l.Global == other.Global
}

// claimLimiters records a new middleware, unless it would share a limiter by accident.
func (c *Client) claimLimiters(options *MiddlewareOptions) error {
	// A wrapper that cannot be a map's key cannot be recognized again either.
	if options.Prefix != "" || !reflect.ValueOf(c.rdb).Comparable() {
		return nil
	}
	wanted := footprint{limits: options.Limits, unknown: options.Charges != nil || options.Policy}
	unprefixed.Lock()
	defer unprefixed.Unlock()
	earlier := unprefixed.byServer[c.rdb]
	switch overlaps := slices.ContainsFunc(earlier, wanted.overlaps); {
	case !overlaps:
		unprefixed.byServer[c.rdb] = append(earlier, wanted)
	case !options.Shared:
		return invalid("another middleware without a Prefix may use the same algorithm and window, and the two would " +
			"share one quota: give this one a Prefix, or set Shared if that is intended")
	}
	return nil
}
