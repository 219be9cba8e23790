package envoy

import (
	"context"
	"fmt"
	"log/slog"
	"math"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	common "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	units "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	grpcstatus "google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
	"github.com/limitkv/limitkv/gateway/gatewaytest"
)

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	os.Exit(m.Run())
}

const testRules = `
domain: d
descriptors:
  - {key: one, rate_limit: {unit: minute, requests_per_unit: 1}}
  - {key: ten, rate_limit: {unit: minute, requests_per_unit: 10, name: usual}}
  - {key: none, rate_limit: {unit: minute, requests_per_unit: 0}}
  - {key: free, rate_limit: {unlimited: true}}
  - {key: vip, rate_limit: {unit: minute, requests_per_unit: 100, replaces: [{name: usual}]}}
  - {key: trial, shadow_mode: true, rate_limit: {unit: minute, requests_per_unit: 2}}
  - {key: quota, quota_mode: true, rate_limit: {unit: minute, requests_per_unit: 1}}
  - {key: trialquota, quota_mode: true, shadow_mode: true, rate_limit: {unit: minute, requests_per_unit: 1}}
  - {key: file, value: "img/*", share_threshold: true, rate_limit: {unit: minute, requests_per_unit: 10}}
  - {key: bucket, rate_limit: {unit: minute, unit_multiplier: 2, requests_per_unit: 12, algorithm: token, burst: 2}}
  - {key: seen, detailed_metric: true, rate_limit: {unit: minute, requests_per_unit: 10}}
  - key: backend_name
    quota_mode: true
    metadata: {available: true}
    rate_limit: {unit: minute, requests_per_unit: 1000}
    descriptors:
      - {key: tenant, quota_mode: true, rate_limit: {unit: minute, requests_per_unit: 1}}
  - {key: model, value: a, metadata: {name: a, tags: {x: 1}}, rate_limit: {unit: minute, requests_per_unit: 1}, quota_mode: true}
  - {key: model, value: b, metadata: {name: b, tags: {y: 2}}, rate_limit: {unit: minute, requests_per_unit: 9}, quota_mode: true}
`

// rig is a service with testRules, and the generated client connected to it.
type rig struct {
	*gatewaytest.Server
	t       testing.TB
	service *Service
	file    string
	conn    *grpc.ClientConn
	client  rls.RateLimitServiceClient
}

func newRig(t testing.TB) *rig {
	r := &rig{Server: gatewaytest.New(t), t: t, file: filepath.Join(t.TempDir(), "d.yaml")}
	r.service = NewService(r.Limits, new(Config))
	require.NoError(t, r.load(testRules))
	addr := r.Serve(func(ctx context.Context, l net.Listener) error { return r.service.Serve(ctx, l, r.Port) })
	var err error
	r.conn, err = grpc.NewClient(addr, grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(t, err)
	t.Cleanup(func() { r.conn.Close() })
	r.client = rls.NewRateLimitServiceClient(r.conn)
	return r
}

func (r *rig) load(text string) error {
	require.NoError(r.t, os.WriteFile(r.file, []byte(text), 0o600))
	return r.service.config.Load(r.file, math.MaxUint64)
}

// requestFor reads descriptors such as "ten=a ten=b+5 ten=c-2 plan=a,user=b". The number is its own hits.
func requestFor(text string) *rls.RateLimitRequest {
	request := &rls.RateLimitRequest{Domain: "d"}
	for word := range strings.FieldsSeq(text) {
		d := &common.RateLimitDescriptor{}
		if sign := strings.IndexAny(word, "+-"); sign >= 0 {
			d.HitsAddend, d.IsNegativeHits = wrapperspb.UInt64(0), word[sign] == '-'
			_, _ = fmt.Sscan(word[sign+1:], &d.HitsAddend.Value)
			word = word[:sign]
		}
		for entry := range strings.SplitSeq(word, ",") {
			key, value, _ := strings.Cut(entry, "=")
			d.Entries = append(d.Entries, &common.RateLimitDescriptor_Entry{Key: key, Value: value})
		}
		request.Descriptors = append(request.Descriptors, d)
	}
	return request
}

func (r *rig) send(request *rls.RateLimitRequest) *rls.RateLimitResponse {
	r.t.Helper()
	reply, err := r.client.ShouldRateLimit(r.t.Context(), request)
	require.NoError(r.t, err)
	return reply
}

// summary gives the overall code and then each descriptor's remaining hits, "over", or "-" for no limit.
func summary(reply *rls.RateLimitResponse) string {
	words := []string{reply.OverallCode.String()}
	for _, s := range reply.Statuses {
		switch {
		case s.Code == codeOverLimit && s.LimitRemaining == 0:
			words = append(words, "over")
		case s.Code != codeOK:
			words = append(words, s.String())
		case s.CurrentLimit == nil && s.LimitRemaining == 0:
			words = append(words, "-")
		default:
			words = append(words, fmt.Sprint(s.LimitRemaining))
		}
	}
	return strings.Join(words, " ")
}

// expect runs lines of the form "descriptors -> summary".
func (r *rig) expect(lines ...string) {
	r.t.Helper()
	for i, line := range lines {
		descriptors, want, _ := strings.Cut(line, " -> ")
		assert.Equal(r.t, want, summary(r.send(requestFor(descriptors))), "step %d: %s", i+1, descriptors)
	}
}

func TestAnswers(t *testing.T) {
	for story, lines := range map[string][]string{
		"each value has a counter":  {"one=a -> OK 0", "one=a -> OVER_LIMIT over", "one=b -> OK 0"},
		"unless it is shared":       {"file=img/1 -> OK 9", "file=img/2 file=img/3 -> OK 8 7"},
		"no limit":                  {"other=a free=a ten=a -> OK - 4294967295 9"},
		"a limit of 0":              {"none=a -> OVER_LIMIT over", "none=a+0 -> OVER_LIMIT over", "none=a+5 -> OVER_LIMIT over"},
		"a denial drains nothing":   {"one=a ten=a -> OK 0 9", "one=a ten=a -> OVER_LIMIT over 9", "ten=a -> OK 8"},
		"a repeat is charged twice": {"ten=a ten=a -> OK 9 8", "one=a one=a -> OVER_LIMIT 1 over", "one=a -> OK 0", "ten=a+0 ten=a ten=a+3 -> OK 8 7 4"},
		"replaces":                  {"ten=a vip=a -> OK - 99", "ten=a -> OK 9"},
		"a report is recorded":      {"none=a ten=a+4 -> OVER_LIMIT over 6", "ten=a+7 -> OVER_LIMIT over", "ten=a+0 -> OVER_LIMIT over", "ten=a-3 -> OK 2"},
		"debt is one capacity":      {"ten=a+18446744073709551615 -> OVER_LIMIT over", "ten=a-10 -> OK 0", "ten=a-1 -> OK 1"},
		"0 hits only looks":         {"one=a+0 -> OK 1", "one=a -> OK 0", "one=a+0 -> OVER_LIMIT over"},
		"refunds":                   {"ten=a-5 -> OK 10", "ten=a+10 -> OK 0", "ten=a ten=a-2 -> OK 1 2", "none=a-1 -> OK 0"},
		"shadow_mode": {
			"trial=a -> OK 1", "trial=a none=a -> OVER_LIMIT 1 over", "trial=a ten=a -> OK 0 9", "trial=a ten=a -> OK 0 8",
			"trial=b+2 none=a -> OVER_LIMIT 0 over", "trial=b+0 -> OK 0",
		},
		"quota_mode": {
			"quota=a -> OK 0", "quota=a quota=b ten=a -> OK over 0 9", "quota=a quota=b ten=a -> OVER_LIMIT over over 9",
			"quota=c none=a -> OVER_LIMIT 1 over", "quota=a trialquota=a ten=a -> OK over 0 8",
		},
	} {
		t.Run(story, func(t *testing.T) { newRig(t).expect(lines...) })
	}
}

func TestStatusesHaveTheLimitAndTheReset(t *testing.T) {
	r := newRig(t)
	r.Clock.Pass(20*limiter.Second + limiter.Millisecond)
	request := requestFor("ten=a ten=b+0 none=a")
	request.HitsAddend = 3
	assert.JSONEq(t, `{"overallCode": "OVER_LIMIT", "statuses": [
		{"code": "OK", "currentLimit": {"name": "usual", "requestsPerUnit": 10, "unit": "MINUTE"}, "limitRemaining": 7, "durationUntilReset": "40s"},
		{"code": "OK", "currentLimit": {"name": "usual", "requestsPerUnit": 10, "unit": "MINUTE"}, "limitRemaining": 10, "durationUntilReset": "40s"},
		{"code": "OVER_LIMIT", "currentLimit": {"unit": "MINUTE"}, "durationUntilReset": "40s"}]}`, protojson.Format(r.send(request)))
	r.Clock.Pass(40 * limiter.Second)
	r.expect("ten=a -> OK 9", "bucket=a+2 -> OK 0")
	assert.JSONEq(t, `{"code": "OVER_LIMIT", "currentLimit": {"requestsPerUnit": 12, "unit": "MINUTE", "unitMultiplier": 2}, "durationUntilReset": "10s"}`,
		protojson.Format(r.send(requestFor("bucket=a")).Statuses[0]))
}

func TestOverrides(t *testing.T) {
	r := newRig(t)
	with := func(descriptors string, requests uint32, unit units.RateLimitUnit, multiplier uint32) *rls.RateLimitRequest {
		request := requestFor(descriptors)
		request.Descriptors[0].Limit = &common.RateLimitDescriptor_RateLimitOverride{
			RequestsPerUnit: requests, Unit: unit, UnitMultiplier: wrapperspb.UInt32(multiplier),
		}
		return request
	}
	assert.Equal(t, "OK 4", summary(r.send(with("other=a", 5, units.RateLimitUnit_HOUR, 0))))
	assert.Equal(t, "OK 4", summary(r.send(with("none=a", 5, units.RateLimitUnit_YEAR, math.MaxUint32))))
	assert.Equal(t, "OK 9", summary(r.send(with("ten=a", 5, units.RateLimitUnit_UNKNOWN, 1))), "the rule applies instead")
	assert.Equal(t, codeOverLimit, r.send(with("one=a one=a", 5, units.RateLimitUnit_MINUTE, 1)).OverallCode, "the lower limit prevails")
	for multiplier := range uint32(limiter.MaxLimitersPerKey) {
		assert.Equal(t, "OK 4", summary(r.send(with("other=b", 5, units.RateLimitUnit_HOUR, multiplier+1))))
	}
	assert.Equal(t, "OVER_LIMIT over", summary(r.send(with("other=b", 5, units.RateLimitUnit_DAY, 9))))

	unknown := with("other=a", 0, units.RateLimitUnit_HOUR, 1)
	unknown.Domain = "unknown"
	assert.Equal(t, "OK -", summary(r.send(unknown)))
}

func TestMetadataOfTheDescriptorsThatPassIsMerged(t *testing.T) {
	r := newRig(t)
	for _, want := range []string{`{"name": "a", "tags": {"x": 1, "y": 2}}`, `{"name": "b", "tags": {"y": 2}}`} {
		assert.JSONEq(t, `{"metadata": `+want+`}`, protojson.Format(r.send(requestFor("model=a model=b")).DynamicMetadata))
	}
	assert.Nil(t, r.send(requestFor("ten=a")).DynamicMetadata)
}

func TestBans(t *testing.T) {
	r := newRig(t)
	for _, key := range []string{"ten=bad", "quota=bad", "trial=bad", "free=bad", "other=bad"} {
		r.Change(policy.Change{Verb: policy.Ban, Key: []byte("envoy:d:" + key), For: limiter.Hour})
	}
	r.expect(
		"ten=bad one=a trial=a -> OVER_LIMIT over 1 2", "quota=bad quota=a -> OVER_LIMIT over 1", "ten=bad+5 ten=a+5 -> OVER_LIMIT over 5",
		"trial=bad one=a -> OVER_LIMIT over 1", "trial=a -> OK 1",
		"free=bad one=a -> OVER_LIMIT over 1", "other=bad other=bad -> OVER_LIMIT over over", "ten=bad vip=a -> OVER_LIMIT over 100",
		"other=bad+0 -> OVER_LIMIT over", "other=bad+5 ten=b+5 -> OVER_LIMIT over 5", "other=bad-1 -> OK -",
		"other=a free=a one=a -> OK - 4294967295 0",
	)
	assert.EqualValues(t, 3600, r.send(requestFor("ten=bad")).Statuses[0].DurationUntilReset.Seconds)
}

func TestOnlyNoDecisionAndAnEmptyRequestAreErrors(t *testing.T) {
	r := newRig(t)
	codeFor := func(request *rls.RateLimitRequest) codes.Code {
		_, err := r.client.ShouldRateLimit(t.Context(), request)
		return grpcstatus.Code(err)
	}
	assert.Equal(t, codes.InvalidArgument, codeFor(requestFor("")))
	assert.Equal(t, codes.InvalidArgument, codeFor(&rls.RateLimitRequest{Descriptors: requestFor("ten=a").Descriptors}))
	for _, status := range []limiter.Status{limiter.NoLeader, limiter.Uncertain, limiter.DiskRefused, limiter.UpgradeNeeded} {
		r.Fail(status)
		assert.Equal(t, codes.Unavailable, codeFor(requestFor("ten=a")))
		r.expect("trial=a -> OK 0")
	}
	r.Fail(limiter.OutOfMemory)
	r.expect("ten=a other=a -> OVER_LIMIT over -")
	r.Fail(limiter.OK)

	long := "ten=" + strings.Repeat("x", 1<<20)
	r.expect(long+"1 -> OK 9", long+"1 -> OK 8", long+"2 -> OK 9")
	var many []string
	for i := range maxDescriptors + 1 {
		many = append(many, fmt.Sprint("ten=", i))
	}
	for count, want := range map[int]string{limiter.MaxGroup: "9", limiter.MaxGroup + 1: "over", maxDescriptors + 1: "over"} {
		got := strings.Fields(summary(r.send(requestFor(strings.Join(many[:count], " ")))))
		assert.Equal(t, slices.Repeat([]string{want}, min(count, maxDescriptors)), got[1:])
		assert.Equal(t, want == "over", got[0] == "OVER_LIMIT")
	}
	assert.Equal(t, codeOK, r.send(requestFor(strings.Repeat("vip=a other=a ", 100))).OverallCode)
}
