package httplimit

import (
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestHeaders(t *testing.T) {
	const ms = time.Millisecond
	burst := Limit{Label: "burst", Allowed: true, Quota: 100, Window: time.Minute, Remaining: 50, Next: 29_001 * ms}
	odd := Limit{Label: "a\"b\\c\né", Quota: unlimited, Window: ms, Next: 9 * time.Second}
	never := Limit{Label: "none", Next: -1}
	const oddLabel = `"a\"b\\c???"`

	header := http.Header{}
	SetHeaders(header, Verdict{Allowed: true, Limit: 100, Remaining: 50, Wait: ms, Reset: 1500 * ms}, []Limit{burst, burst})
	require.Equal(t, http.Header{
		"X-Ratelimit-Limit": {"100"}, "X-Ratelimit-Remaining": {"50"}, "X-Ratelimit-Reset": {"2"},
		"Ratelimit-Policy": {`"burst";q=100;w=60,"burst";q=100;w=60`}, "Ratelimit": {`"burst";r=50;t=30;a=50;w=30,"burst";r=50;t=30;a=50;w=30`},
	}, header)

	// An inner limiter denies the same request.
	SetHeaders(header, Verdict{Limit: 5, Wait: 7001 * ms, Reset: 9 * time.Second}, []Limit{burst, odd})
	require.Equal(t, []string{oddLabel + ";r=0;t=8;a=0;w=8"}, header["Ratelimit"])
	require.Equal(t, []string{"8"}, header["Retry-After"])
	require.Equal(t, []string{`"burst";q=100;w=60,` + oddLabel + ";q=999999999999999;w=1"}, header["Ratelimit-Policy"][1:])

	header = http.Header{}
	SetHeaders(header, Verdict{Wait: -1}, []Limit{never})
	require.NotContains(t, header, "Retry-After")
	require.Equal(t, []string{`"none";q=0`, `"none";r=0;a=0`}, []string{header.Get("RateLimit-Policy"), header.Get("RateLimit")})

	clear(header)
	SetHeaders(header, Verdict{Wait: time.Hour}, nil) // A ban has no limits.
	require.Equal(t, http.Header{"X-Ratelimit-Limit": {"0"}, "X-Ratelimit-Remaining": {"0"}, "X-Ratelimit-Reset": {"0"}, "Retry-After": {"3600"}}, header)

	clear(header)
	SetHeaders(header, Verdict{Allowed: true, Limit: unlimited, Remaining: unlimited}, nil)
	require.Empty(t, header)

	require.InDelta(t, 2, testing.AllocsPerRun(10, func() {
		clear(header)
		SetHeaders(header, Verdict{Allowed: true}, []Limit{burst, odd})
	}), 0)
}
