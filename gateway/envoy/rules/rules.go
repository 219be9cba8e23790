// Package rules reads envoyproxy/ratelimit's YAML files (load.go, parse.go), finds the rule for a
// descriptor (match.go), and names the key that counts it (key.go). It decides nothing.
package rules

import (
	"math"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/protobuf/types/known/structpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/limitkv/limitkv/engine/limiter"
)

// Set is the rules of all domains. It is immutable.
type Set struct {
	// Rules has every rule, at its Index.
	Rules []*Rule
	// Warnings names what the files say to no effect, each with its file and line.
	Warnings []string

	domains map[string]*Domain
}

// Domain returns nil for a name that no file has.
func (s *Set) Domain(name []byte) *Domain { return s.domains[string(name)] }

// Domain is the rules of one file.
type Domain struct {
	// Override stands for the limits that descriptors bring themselves, and has none of its own.
	Override *Rule

	root node
	// keyPrefix starts all of the domain's keys.
	keyPrefix string
	file      string
}

// Rule is one rate_limit, with what its descriptor says about it.
type Rule struct {
	Limit
	Index  int
	Domain string
	// Label names the rule in metrics, as in "plan=free:user".
	Label string
	// Replaces has the names of the rules that this one switches off for a request.
	Replaces []string
	Name     string
	// Metadata is nil if the descriptor has none.
	Metadata                 *structpb.Struct
	Unlimited, Shadow, Quota bool
	// Detailed is set if the values of a descriptor go into its metrics; see AppendDetailedLabel.
	Detailed bool

	// path has the node for each of a descriptor's entries.
	path           []*node
	detailedMetric bool
}

// Limit is a rate, as the engine takes it and as a reply shows it.
type Limit struct {
	Engine limiter.Rule
	Reply  *rls.RateLimitResponse_RateLimit
}

// Unit is a unit of time. An override's units have the same numbers.
type Unit = rls.RateLimitResponse_RateLimit_Unit

// lengthOf returns 0 for an unknown unit.
func lengthOf(unit Unit) limiter.Micros {
	switch unit {
	case rls.RateLimitResponse_RateLimit_SECOND:
		return limiter.Second
	case rls.RateLimitResponse_RateLimit_MINUTE:
		return limiter.Minute
	case rls.RateLimitResponse_RateLimit_HOUR:
		return limiter.Hour
	case rls.RateLimitResponse_RateLimit_DAY:
		return limiter.Day
	case rls.RateLimitResponse_RateLimit_WEEK:
		return limiter.Week
	case rls.RateLimitResponse_RateLimit_MONTH:
		return 30 * limiter.Day
	case rls.RateLimitResponse_RateLimit_YEAR:
		return 365 * limiter.Day
	default:
		return 0
	}
}

// maxMultiplier returns how many of a known unit fit in the longest window.
func maxMultiplier(unit Unit) uint32 { return uint32(limiter.MaxWindow / lengthOf(unit)) }

// NewLimit returns a fixed window of so many units, or as near to that as a window can be. ok is
// false if the unit is unknown.
func NewLimit(requests uint32, unit Unit, multiplier uint32) (l Limit, ok bool) {
	if lengthOf(unit) == 0 {
		return Limit{}, false
	}
	multiplier = min(max(multiplier, 1), maxMultiplier(unit))
	l.Engine = limiter.Rule{Window: lengthOf(unit) * limiter.Micros(multiplier), Limit: uint64(requests), Capacity: uint64(requests)}
	l.Reply = &rls.RateLimitResponse_RateLimit{RequestsPerUnit: requests, Unit: unit}
	if multiplier > 1 {
		l.Reply.UnitMultiplier = wrapperspb.UInt32(multiplier)
	}
	return l, true
}

// DescribeLimit returns a policy's limit as a reply shows it. window is the length of its current window.
// The unit is the longest that divides window, or is unknown if window is not a whole number of seconds.
func DescribeLimit(label string, rule *limiter.Rule, window limiter.Micros) Limit {
	l := Limit{
		Engine: limiter.Rule{Algorithm: rule.Algorithm, Window: rule.Window, Limit: rule.Limit, Capacity: rule.Capacity},
		Reply:  &rls.RateLimitResponse_RateLimit{Name: label, RequestsPerUnit: uint32(min(rule.Limit, math.MaxUint32))},
	}
	for _, unit := range [...]Unit{
		rls.RateLimitResponse_RateLimit_YEAR, rls.RateLimitResponse_RateLimit_MONTH, rls.RateLimitResponse_RateLimit_WEEK,
		rls.RateLimitResponse_RateLimit_DAY, rls.RateLimitResponse_RateLimit_HOUR, rls.RateLimitResponse_RateLimit_MINUTE,
		rls.RateLimitResponse_RateLimit_SECOND,
	} {
		length := lengthOf(unit)
		// A calendar period differs from its unit by at most a fifteenth: February, or a day with a change of UTC offset.
		if rule.Calendar != nil && window >= length-length/10 {
			l.Reply.Unit = unit
			break
		}
		if window%length == 0 {
			l.Reply.Unit = unit
			if window > length {
				l.Reply.UnitMultiplier = wrapperspb.UInt32(uint32(window / length))
			}
			break
		}
	}
	return l
}
