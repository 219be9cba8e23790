package envoy

import (
	"bytes"
	"math"
	"net/http"
	"strings"
	"testing"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	health "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	grpcstatus "google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/limitkv/limitkv/engine/limiter"
)

func encode(t testing.TB, descriptors string) []byte {
	message, err := proto.Marshal(requestFor(descriptors))
	require.NoError(t, err)
	return message
}

func TestAValueThatIsNotUTF8IsLimitedLikeAnyOther(t *testing.T) {
	r := newRig(t)
	// The generated client would refuse to send it, except as unknown fields.
	var request emptypb.Empty
	request.ProtoReflect().SetUnknown(bytes.Replace(encode(t, "one=#"), []byte("#"), []byte{0xff}, 1))
	for _, want := range []string{"OK 0", "OVER_LIMIT over"} {
		var reply rls.RateLimitResponse
		require.NoError(t, r.conn.Invoke(t.Context(), rls.RateLimitService_ShouldRateLimit_FullMethodName, &request, &reply))
		assert.Equal(t, want, summary(&reply))
	}
}

func TestAllButHealthNeedsThePassword(t *testing.T) {
	r := newRig(t)
	r.Port.Password.Replace([]string{"open sesame"})
	for _, c := range []struct {
		headers []string
		want    codes.Code
	}{
		{nil, codes.Unauthenticated},
		{[]string{"authorization", "open sesame"}, codes.Unauthenticated},
		{[]string{"authorization", "Bearer open"}, codes.Unauthenticated},
		{[]string{"authorization", "bearer open sesame"}, codes.OK},
		{[]string{"authorization", "Bearer theirs", "x-limitkv-password", "open sesame"}, codes.OK},
	} {
		_, err := r.client.ShouldRateLimit(metadata.AppendToOutgoingContext(t.Context(), c.headers...), requestFor("ten=a"))
		assert.Equal(t, c.want, grpcstatus.Code(err), c.headers)
	}
	for name, want := range map[string]codes.Code{"": codes.OK, "ratelimit": codes.OK, "other": codes.NotFound} {
		reply, err := health.NewHealthClient(r.conn).Check(t.Context(), &health.HealthCheckRequest{Service: name})
		assert.Equal(t, want, grpcstatus.Code(err))
		assert.Equal(t, want == codes.OK, reply.GetStatus() == health.HealthCheckResponse_SERVING)
	}
}

func TestCallsCountTowardTheLimitsOfTheServer(t *testing.T) {
	r := newRig(t)
	r.expect("ten=a -> OK 9")
	assert.EqualValues(t, 1, r.Port.Pool.Clients())

	budget := &r.Port.Pool.Buffers
	budget.Add(2 * int(budget.Size()))
	r.expect("ten=a -> OVER_LIMIT")
	budget.Add(-int(budget.Size()))
	r.expect("ten=a -> OK 8")
	_, err := r.client.ShouldRateLimit(t.Context(), requestFor("ten="+strings.Repeat("x", 3<<20)))
	assert.Equal(t, codes.Unavailable, grpcstatus.Code(err), "a message that there is no memory for ends its connection")
}

func TestJSON(t *testing.T) {
	r := newRig(t)
	post := func(body string) (status int) {
		status, reply, err := r.service.AnswerJSON(strings.NewReader(body))
		assert.Equal(t, err == nil, len(reply) > 0)
		return status
	}
	const request = `{"domain": "d", "descriptors": [{"entries": [{"key": "one", "value": "a"}]}], "hits_addend": 1}`
	status, reply, err := r.service.AnswerJSON(strings.NewReader(request))
	require.NoError(t, err)
	assert.Equal(t, http.StatusOK, status)
	assert.JSONEq(t, `{"overallCode": "OK", "statuses": [{"code": "OK", "currentLimit": {"requestsPerUnit": 1, "unit": "MINUTE"}, "durationUntilReset": "60s"}]}`, string(reply))
	assert.Equal(t, http.StatusTooManyRequests, post(request))
	for _, body := range []string{"", "{}", `{"domain": "d"}`, `{"domian": "d"}`, request + strings.Repeat(" ", maxJSONBytes)} {
		assert.Equal(t, http.StatusBadRequest, post(body))
	}
	r.Fail(limiter.NoLeader)
	assert.Equal(t, http.StatusServiceUnavailable, post(request))
}

func TestAnOrdinaryCallAllocatesNothing(t *testing.T) {
	r := newRig(t)
	c := &call{message: encode(t, "vip=a+0 ten=a other=a")}
	require.NoError(t, r.service.answer(c))
	// Under the race detector a sync.Pool drops some of what it is given, so only the best run counts.
	fewest := math.Inf(1)
	for range 50 {
		fewest = min(fewest, testing.AllocsPerRun(1, func() { _ = r.service.answer(c) }))
	}
	assert.Zero(t, fewest)
}
