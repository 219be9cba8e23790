package envoy

import (
	"math"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/limitkv/limitkv/engine/limiter"
)

const (
	codeOK        = rls.RateLimitResponse_OK
	codeOverLimit = rls.RateLimitResponse_OVER_LIMIT
)

// status is one descriptor's part of a reply, with room for its duration.
type status struct {
	rls.RateLimitResponse_DescriptorStatus
	reset durationpb.Duration
}

// startReply makes the reply to a request that has no limits.
func (c *call) startReply() {
	count := len(c.request.descriptors)
	if cap(c.statuses) < count {
		c.statuses = make([]status, count)
	}
	c.statuses = c.statuses[:count]
	clear(c.statuses)
	c.reply = rls.RateLimitResponse{OverallCode: codeOK, Statuses: c.reply.Statuses[:0]}
	if mode := c.request.mode; mode != modeDefault {
		c.reply.ProtoReflect().SetUnknown(mode.appendField(nil, replyModeField))
	}
	for i := range c.statuses {
		c.statuses[i].Code = codeOK
		c.reply.Statuses = append(c.reply.Statuses, &c.statuses[i].RateLimitResponse_DescriptorStatus)
	}
}

// denyAll answers a request that is too large to be decided.
func (c *call) denyAll() {
	c.reply.OverallCode = codeOverLimit
	for i := range c.statuses {
		c.statuses[i].Code = codeOverLimit
	}
}

// finishReply fills in the reply from the charges' outcomes, and counts each descriptor's hits.
func (s *Service) finishReply(c *call, allowed bool, loaded *loadedRules) {
	if !allowed {
		c.reply.OverallCode = codeOverLimit
	}
	for i := range c.matches {
		m, status := &c.matches[i], &c.statuses[i]
		if m.chargeIndex == noIndex {
			if m.rule != nil {
				status.LimitRemaining = math.MaxUint32
			}
			continue
		}
		charge := &c.charges[m.chargeIndex]
		if charge.hasPolicy() {
			m.limit = charge.policyLimit
		}
		within, remaining := m.splitResult(charge)
		status.LimitRemaining = uint32(min(remaining, math.MaxUint32))
		status.CurrentLimit = m.limit.Reply
		status.reset.Seconds = s.secondsUntilReset(&m.limit.Engine, &charge.result)
		if status.CurrentLimit != nil || status.reset.Seconds > 0 {
			status.DurationUntilReset = &status.reset
		}
		if !within && !charge.isShadow() {
			status.Code = codeOverLimit
		} else if m.rule != nil && m.rule.Metadata != nil && !c.isInExhaustedGroup(m) {
			c.addMetadata(m.rule.Metadata)
		}
		if m.rule != nil && charge.result.Status == limiter.OK {
			c.countersOf(i, loaded).add(m, charge, within, remaining)
		}
	}
}

// splitResult returns one descriptor's part of its charge's result. Descriptors that share a charge
// are answered as if they had been charged in turn.
func (m *match) splitResult(c *charge) (within bool, remaining uint64) {
	op, result := &c.op, &c.result
	switch {
	case op.Refund:
		return true, result.Remaining
	case result.Allowed && op.Kind == limiter.Check && (c.groupAllowed || op.Charging == limiter.Overdraw):
		return true, result.Remaining + op.Cost - m.hitsSoFar
	case result.Allowed, !c.hasPolicy() && op.Charging == limiter.Exact && max(m.hitsSoFar, 1) <= result.Remaining:
		return true, result.Remaining
	default:
		return false, 0
	}
}

// secondsUntilReset rounds up, since Envoy reads only whole seconds. For a denial it is the wait,
// which for a bucket is far less than the time until it is full.
func (s *Service) secondsUntilReset(rule *limiter.Rule, result *limiter.Result) int64 {
	left := result.Reset
	if !result.Allowed && result.Wait > 0 {
		left = result.Wait
	}
	if left <= 0 && rule.Window > 0 && (rule.Algorithm == limiter.Fixed || !result.Allowed) {
		left = rule.Window - s.limits.Time()%rule.Window
	}
	return int64((max(left, 0) + limiter.Second - 1) / limiter.Second)
}

// addMetadata merges a rule's metadata into the reply's, where that of earlier descriptors prevails.
func (c *call) addMetadata(metadata *structpb.Struct) {
	const field = "metadata"
	if c.reply.DynamicMetadata == nil {
		c.reply.DynamicMetadata = &structpb.Struct{Fields: map[string]*structpb.Value{field: structpb.NewStructValue(proto.CloneOf(metadata))}}
		return
	}
	addMissing(c.reply.DynamicMetadata.Fields[field].GetStructValue(), metadata)
}

func addMissing(to, from *structpb.Struct) {
	if to.Fields == nil {
		to.Fields = map[string]*structpb.Value{}
	}
	for name, value := range from.GetFields() {
		if present := to.Fields[name]; present == nil {
			to.Fields[name] = proto.CloneOf(value)
		} else if inner := present.GetStructValue(); inner != nil {
			addMissing(inner, value.GetStructValue())
		}
	}
}
