package envoy

import (
	"fmt"
	"strings"
	"testing"

	common "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	units "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/limitkv/limitkv/engine/calendar"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
)

// newAssignedRig returns a rig with the policy "pro", and with assignments of the form "KEY POLICY".
// A KEY that ends in a star is a prefix.
func newAssignedRig(t *testing.T, assignments ...string) *rig {
	r := newRig(t)
	r.Change(policy.Change{Verb: policy.Set, Policy: policy.Policy{Name: "pro", Limits: []policy.Limit{
		{Label: "monthly", Count: 4, Window: calendar.Window{Period: calendar.Month}},
		{Label: "burst", Count: 3, Window: calendar.Window{Length: 2 * limiter.Minute}},
		{Label: "trial", Count: 1, Window: calendar.Window{Length: limiter.Hour}, Variant: limiter.Shadow},
	}}})
	for _, assignment := range assignments {
		pattern, name, _ := strings.Cut(assignment, " ")
		key, isPrefix := strings.CutSuffix(pattern, "*")
		r.Change(policy.Change{Verb: policy.Assign, Key: []byte(key), Prefix: isPrefix, Policy: policy.Policy{Name: name}})
	}
	return r
}

func TestAssignment_ReplacesRule(t *testing.T) {
	for assignment, lines := range map[string][]string{
		"envoy:d:one=a allow": {"one=a -> OK 4294967295", "one=a trial=a -> OK 4294967295 1", "one=a ten=a -> OK 4294967295 9", "one=b -> OK 0"},
		"envoy:d:one=* pro": {
			"one=a one=a -> OK 2 1", "one=a none=a -> OVER_LIMIT 1 over", "one=a+0 -> OK 1", "one=a trial=a -> OK 0 1",
			"one=a ten=a trial=a -> OVER_LIMIT over 10 1", "one=a-2 -> OK 2", "one=a+3 -> OVER_LIMIT over",
		},
		"envoy:* pro":         {"free=a -> OK 2", "trial=a+4 -> OVER_LIMIT over", "other=a -> OK -", "ten=a vip=a -> OK - 2"},
		"envoy:d:quota=a pro": {"quota=a+3 -> OK 0", "quota=a quota=b -> OK over 0", "quota=a quota=b -> OVER_LIMIT over over"},
		"envoy* allow":        {"one=a -> OK 0", "one=a -> OVER_LIMIT over"},
	} {
		t.Run(assignment, func(t *testing.T) { newAssignedRig(t, assignment).expect(lines...) })
	}
}

func TestAssignment_StatusShowsTightestLimit(t *testing.T) {
	r := newAssignedRig(t, "envoy:d:one=a pro")
	assert.JSONEq(t, `{"name": "burst", "requestsPerUnit": 3, "unit": "MINUTE", "unitMultiplier": 2}`,
		protojson.Format(r.send(requestFor("one=a+3")).Statuses[0].CurrentLimit))
	r.Clock.Pass(2 * limiter.Minute)
	assert.JSONEq(t, `{"name": "monthly", "requestsPerUnit": 4, "unit": "MONTH"}`,
		protojson.Format(r.send(requestFor("one=a")).Statuses[0].CurrentLimit))
}

func TestAssignment_WithOverrideModeAndBan(t *testing.T) {
	r := newAssignedRig(t, "envoy:d:one=* pro", "envoy:d:free=* allow")
	request := requestFor("one=a")
	request.Descriptors[0].Limit = &common.RateLimitDescriptor_RateLimitOverride{RequestsPerUnit: 50, Unit: units.RateLimitUnit_HOUR}
	assert.Equal(t, "OK 2", summary(r.send(request)))
	assert.Equal(t, "OK 2", summary(r.send(buildModeRequest(modeCheck, "one=a"))))
	assert.Equal(t, "OVER_LIMIT 1 over", summary(r.send(buildModeRequest(modeConsume, "one=a none=a"))))
	for _, key := range []string{"one=a", "free=a"} {
		r.Change(policy.Change{Verb: policy.Ban, Key: []byte("envoy:d:" + key)})
		r.expect(key + " ten=a -> OVER_LIMIT over 10")
	}
}

func TestAssignment_TooManyLimitsIsDenial(t *testing.T) {
	r := newAssignedRig(t, "envoy:d:one=* pro")
	var descriptors []string
	for i := range limiter.MaxGroup {
		descriptors = append(descriptors, fmt.Sprint("one=", i))
	}
	assert.Equal(t, codeOverLimit, r.send(requestFor(strings.Join(descriptors, " "))).OverallCode)
}

func TestAssignment_RemovedBetweenLookupAndExecution(t *testing.T) {
	for _, hasBroaderPrefix := range []bool{false, true} {
		t.Run(fmt.Sprint("hasBroaderPrefix=", hasBroaderPrefix), func(t *testing.T) {
			r := newAssignedRig(t, "envoy:d:one=a pro")
			r.Change(policy.Change{Verb: policy.Set, Policy: policy.Policy{Name: "plain", Limits: []policy.Limit{
				{Label: "hourly", Count: 5, Window: calendar.Window{Length: limiter.Hour}},
			}}})
			if hasBroaderPrefix {
				r.Change(policy.Change{Verb: policy.Assign, Key: []byte("envo"), Prefix: true, Policy: policy.Policy{Name: "plain"}})
			}
			r.expect("one=a+3 -> OK 0")
			c := r.service.newCall()
			require.NoError(t, c.request.decode(encode(t, "one=a")))
			domain := r.service.config.loaded.Load().Domain(c.request.domain)
			require.True(t, c.matchRules(&c.request, domain))
			require.True(t, c.buildCharges(&c.request, domain, r.Limits.LocalAssignments()))

			r.Change(policy.Change{Verb: policy.Unassign, Key: []byte("envoy:d:one=a")})
			allowed, err := r.service.executePlan(&c.plan, limiter.OK)
			require.NoError(t, err)
			assert.False(t, allowed)
			r.expect("one=a -> OK 0")
		})
	}
}
