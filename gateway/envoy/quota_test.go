package envoy

import (
	"net/http"
	"strings"
	"testing"

	common "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	units "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"
)

const (
	backendA = "backend_name=a backend_name=a,tenant=t "
	backendB = "backend_name=b backend_name=b,tenant=t "
)

func TestQuotaGroups(t *testing.T) {
	for name, lines := range map[string][]string{
		"one member exhausts its group": {backendA + "-> OK 999 0", backendA + "-> OVER_LIMIT 999 over"},
		"only available groups are charged": {
			backendA + "-> OK 999 0",
			backendA + backendB + "ten=a trial=a -> OK 999 over 999 0 9 1",
			backendA + backendB + "ten=a trial=a -> OVER_LIMIT 999 over 999 over 9 1",
		},
		"reports and refunds apply once": {
			backendA + "ten=b+5 -> OK 999 0 5", backendA + backendB + "ten=a+3 ten=b-1 -> OK 999 over 999 0 7 6", "ten=a+0 ten=b+0 -> OK 7 6",
		},
		"a required limit denies": {backendA + "-> OK 999 0", backendA + backendB + "none=a -> OVER_LIMIT 999 over 1000 1 over"},
		"zero hits":               {backendA + "-> OK 999 0", "backend_name=a+0 backend_name=a,tenant=t+0 -> OVER_LIMIT 999 over"},
	} {
		t.Run(name, func(t *testing.T) { newRig(t).expect(lines...) })
	}
}

func TestQuotaGroups_ExhaustedGroupHasNoMetadata(t *testing.T) {
	r := newRig(t)
	assert.NotNil(t, r.send(requestFor(backendA)).DynamicMetadata)
	assert.Nil(t, r.send(requestFor(backendA+"quota=a")).DynamicMetadata)
}

func TestQuotaGroups_OverrideKeepsQuotaMode(t *testing.T) {
	r := newRig(t)
	request := requestFor("quota=a backend_name=a")
	request.Descriptors[0].Limit = &common.RateLimitDescriptor_RateLimitOverride{RequestsPerUnit: 1, Unit: units.RateLimitUnit_HOUR}
	assert.Equal(t, "OK 0 999", summary(r.send(request)))
	assert.Equal(t, "OK over 998", summary(r.send(request)))
}

// buildModeRequest returns a request whose field 4 is the varint mode.
func buildModeRequest(mode quotaMode, descriptors string) *rls.RateLimitRequest {
	request := requestFor(descriptors)
	request.ProtoReflect().SetUnknown([]byte{4 << 3, byte(mode)})
	return request
}

func TestRequestMode_GRPC(t *testing.T) {
	r := newRig(t)
	for _, step := range []struct {
		mode                  quotaMode
		descriptors, expected string
	}{
		{modeCheck, "one=a ten=a+10 trial=a", "OK 1 10 2"},
		{modeCheck, "one=a ten=a+11 trial=a+2", "OVER_LIMIT 1 over 2"},
		{modeConsume, "none=a one=a ten=a trial=a", "OVER_LIMIT over 0 9 1"},
		{modeCheck, "ten=a-1 one=a-1", "OK 9 0"},
		{modeCheck, "ten=a one=a+0", "OVER_LIMIT 9 over"},
		{modeConsume, backendA, "OK 999 0"},
		{modeConsume, backendA, "OVER_LIMIT 998 over"},
		{modeCheck, backendA + backendB, "OK 998 over 1000 1"},
		{modeCheck, "other=a", "OK -"},
		{modeCheck, "trial=b", "OK 2"},
		{modeConsume, "quota=a", "OK 0"},
		{modeCheck, "quota=a quota=b", "OK over 1"},
	} {
		reply := r.send(buildModeRequest(step.mode, step.descriptors))
		assert.Equal(t, step.expected, summary(reply), step)
		assert.EqualValues(t, []byte{8 << 3, byte(step.mode)}, reply.ProtoReflect().GetUnknown(), step)
	}
	_, err := r.client.ShouldRateLimit(t.Context(), buildModeRequest(3, "ten=a"))
	assert.Equal(t, codes.InvalidArgument, grpcstatus.Code(err))
	reply := r.send(requestFor("ten=a"))
	assert.Equal(t, "OK 8", summary(reply))
	assert.Empty(t, reply.ProtoReflect().GetUnknown())
}

func TestRequestMode_JSON(t *testing.T) {
	r := newRig(t)
	post := func(member string) (status int, reply string) {
		request := `{"domain": "d", "descriptors": [{"entries": [{"key": "one", "value": "a"}]}], ` + member + "}"
		status, body, _ := r.service.AnswerJSON(strings.NewReader(request))
		return status, string(body)
	}
	for _, member := range []string{`"quotaMode": "CHECK"`, `"quota_mode": 1`} {
		status, reply := post(member)
		require.Equal(t, http.StatusOK, status, member)
		assert.JSONEq(t, `{"quotaMode": "CHECK", "overallCode": "OK", "statuses": [
			{"code": "OK", "currentLimit": {"requestsPerUnit": 1, "unit": "MINUTE"}, "limitRemaining": 1, "durationUntilReset": "60s"}]}`, reply)
	}
	for _, member := range []string{
		`"quotaMode": "OTHER"`, `"quotaMode": 3`, `"quotaMode": -1`, `"quotaMode": 1, "quota_mode": 1`, `"quotaMode"`,
	} {
		status, _ := post(member)
		assert.Equal(t, http.StatusBadRequest, status, member)
	}
	status, reply := post(`"quotaMode": "CONSUME"`)
	assert.Equal(t, http.StatusOK, status)
	assert.Contains(t, reply, `"quotaMode":"CONSUME"`)
	status, reply = post(`"quotaMode": null`)
	assert.Equal(t, http.StatusTooManyRequests, status)
	assert.NotContains(t, reply, "quotaMode")
}
