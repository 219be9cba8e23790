package client_test

import (
	"bytes"
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/client"
	"github.com/limitkv/limitkv/tests/testbed"
)

// site is a handler behind the middleware, keyed by a header.
type site struct {
	http.Handler
	served atomic.Int64
}

func newSite(t *testing.T, lk *client.Client, options client.MiddlewareOptions) *site {
	options.Key = func(r *http.Request) string { return r.Header.Get("Api-Key") }
	if options.Timeout == 0 {
		options.Timeout = testbed.Patience
	}
	if options.OnError == nil {
		options.OnError = func(*http.Request, error) {}
	}
	limited, err := lk.Middleware(options)
	require.NoError(t, err)
	s := new(site)
	s.Handler = limited(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { s.served.Add(1) }))
	return s
}

func (s *site) get(key string) *httptest.ResponseRecorder {
	return s.request(context.Background(), "/", key)
}

func (s *site) request(ctx context.Context, target, key string) *httptest.ResponseRecorder {
	w, r := httptest.NewRecorder(), httptest.NewRequestWithContext(ctx, http.MethodGet, target, nil)
	r.Header.Set("Api-Key", key)
	s.ServeHTTP(w, r)
	return w
}

func failingOpen(limits ...client.Limit) client.MiddlewareOptions {
	return client.MiddlewareOptions{Limits: limits, WhenUnavailable: client.FailOpen}
}

func TestMiddlewareHeaders(t *testing.T) {
	eachKind(t, func(t *testing.T, lk *client.Client, _ *proxy) {
		s, key := newSite(t, lk, failingOpen(client.Log(2, time.Hour+time.Millisecond))), newKey()
		w := s.get(key)
		require.Equal(t, http.StatusOK, w.Code)
		require.Equal(t, http.Header{
			"X-Ratelimit-Limit": {"2"}, "X-Ratelimit-Remaining": {"1"}, "X-Ratelimit-Reset": {"3601"},
			"Ratelimit-Policy": {`"3600.001s";q=2;w=3601`}, "Ratelimit": {`"3600.001s";r=1;t=3601;a=1;w=3601`},
		}, w.Header())

		s.get(key)
		w = s.get(key)
		require.Equal(t, http.StatusTooManyRequests, w.Code)
		require.Equal(t, "0", w.Header().Get("X-RateLimit-Remaining"))
		retry, err := strconv.Atoi(w.Header().Get("Retry-After"))
		require.NoError(t, err)
		require.InDelta(t, 3600, retry, testbed.Patience.Seconds())
		require.EqualValues(t, 2, s.served.Load())

		w = newSite(t, lk, failingOpen(client.Log(0, time.Hour))).get(key)
		require.Equal(t, http.StatusTooManyRequests, w.Code)
		require.NotContains(t, w.Header(), "Retry-After", "no wait would help")
	})
}

func TestADenialDescribesTheLimitWithTheLongestWait(t *testing.T) {
	lk, key := direct(t), newKey()
	minute, day := client.Log(5, time.Minute), client.Log(10, 24*time.Hour)
	require.NoError(t, errorOf(lk.CheckAll(t.Context(), minute.For(key).WithCost(5), day.For(key).WithCost(10))))
	w := newSite(t, lk, failingOpen(minute, day)).get(key)
	require.Equal(t, http.StatusTooManyRequests, w.Code)
	require.Equal(t, "10", w.Header().Get("X-RateLimit-Limit"))
	require.Equal(t, w.Header().Get("Retry-After"), w.Header().Get("X-RateLimit-Reset"))
	retry, err := strconv.Atoi(w.Header().Get("Retry-After"))
	require.NoError(t, err)
	require.InDelta(t, 86400, retry, testbed.Patience.Seconds())
}

func TestMiddlewareLayersAndTiers(t *testing.T) {
	prefix := newKey() + ":"
	s := newSite(t, direct(t), client.MiddlewareOptions{
		Prefix: prefix, WhenUnavailable: client.FailClosed,
		Charges: func(r *http.Request, key string) []client.Charge {
			if r.URL.Path == "/health" {
				return nil
			}
			tier := map[string]int64{prefix + "free": 1, prefix + "paid": 10}[key]
			return []client.Charge{client.Log(tier, time.Hour).For(key), client.Log(3, time.Hour).For(prefix + "all")}
		},
		Refuse: func(w http.ResponseWriter, _ *http.Request, status int) { w.WriteHeader(status + 1) },
	})
	var codes []int
	for _, key := range []string{"free", "free", "paid", "paid", "paid"} {
		codes = append(codes, s.get(key).Code)
	}
	require.Equal(t, []int{200, 430, 200, 200, 430}, codes)
	require.EqualValues(t, 2, used(t, prefix+"paid"))

	w := s.request(t.Context(), "/health", "free")
	require.Equal(t, http.StatusOK, w.Code)
	require.Empty(t, w.Header())
}

func TestMiddlewareNeedsAChoiceAndALimit(t *testing.T) {
	limits := []client.Limit{client.Token(1, time.Second)}
	for want, options := range map[string]client.MiddlewareOptions{
		"WhenUnavailable":   {Limits: limits},
		"Limits or Charges": {WhenUnavailable: client.FailOpen},
		"Timeout":           {Limits: limits, WhenUnavailable: client.FailOpen, Timeout: -1},
		"needs Policy":      {Limits: limits, WhenUnavailable: client.FailOpen, DefaultPolicy: "free"},
		"Keep":              {Limits: limits, WhenUnavailable: client.FailOpen, Keep: 25 * time.Hour},
		"32 Limits":         failingOpen(slices.Repeat(limits, 33)...),
		"Prefix":            {Limits: limits, WhenUnavailable: client.FailOpen, Prefix: strings.Repeat("p", 1024)},
		"algorithm":         failingOpen(client.Limit{}),
	} {
		require.ErrorContains(t, errorOf(direct(t).Middleware(options)), want)
	}
}

func TestMiddlewaresDoNotShareALimiterByAccident(t *testing.T) {
	rdb, key := redis.NewClient(&redis.Options{Addr: addr}), newKey()
	pages, logins := failingOpen(client.Token(100, time.Hour), client.Fixed(500, 24*time.Hour)), failingOpen(client.Token(6, time.Hour))
	outer := newSite(t, over(t, rdb), pages)
	for name, options := range map[string]client.MiddlewareOptions{
		"other figures":   logins,
		"the same limits": pages,
		"a calendar day":  failingOpen(client.Calendar(5, client.Day, "")),
		"chosen later":    {WhenUnavailable: client.FailOpen, Charges: func(*http.Request, string) []client.Charge { return nil }},
	} {
		err := errorOf(client.New(rdb).Middleware(options))
		require.ErrorIs(t, err, client.ErrInvalid, name)
		require.ErrorContains(t, err, "Prefix", name)
	}

	logins.Prefix = "login:"
	inner := newSite(t, client.New(rdb), logins)
	for range 10 {
		outer.get(key)
		inner.get(key)
	}
	require.EqualValues(t, 6, inner.served.Load())

	// The first keeps the bare key, and its replacement goes on from what it has charged.
	pages.Shared = true
	require.Equal(t, "89", newSite(t, client.New(rdb), pages).get(key).Header().Get("X-RateLimit-Remaining"))
	newSite(t, client.New(rdb), failingOpen(client.Token(6, time.Minute), client.Log(6, time.Hour)))
}

func TestMiddlewareWhenUnavailable(t *testing.T) {
	for name, f := range map[string]fault{
		"silence": silence(t), "hang-ups": dropped, "no leader": noLeader, "doubt": uncertain, "full disk": {refuse: "IOERR no room"},
	} {
		p := newProxy(t)
		p.always(f)
		lk := p.client(t, redis.Options{ReadTimeout: -1}) // So only the middleware's timeout can end a silence.
		for mode, want := range map[client.FailureMode]int{client.FailOpen: http.StatusOK, client.FailClosed: http.StatusServiceUnavailable} {
			var reported error
			s := newSite(t, lk, client.MiddlewareOptions{
				Prefix: name, Limits: []client.Limit{client.Log(1, time.Hour)}, WhenUnavailable: mode, Timeout: 50 * time.Millisecond,
				OnError: func(_ *http.Request, err error) { reported = err },
			})
			w := s.get(newKey())
			require.Equal(t, want, w.Code, name)
			require.Equal(t, mode == client.FailOpen, s.served.Load() == 1, name)
			require.Equal(t, mode == client.FailClosed, w.Header().Get("Retry-After") == "1", name)
			require.ErrorIs(t, reported, client.ErrUnavailable, name)
		}
	}
}

func TestMiddlewareLogsAnOutageOnce(t *testing.T) {
	var logged bytes.Buffer
	defer log.SetOutput(log.Writer())
	log.SetOutput(&logged)
	p := newProxy(t)
	p.always(noLeader)
	limited, err := p.client(t, redis.Options{}).Middleware(failingOpen(client.Log(1, time.Hour)))
	require.NoError(t, err)
	s := site{Handler: limited(http.NotFoundHandler())}
	for range 3 {
		require.Equal(t, http.StatusNotFound, s.get("").Code)
	}
	require.Equal(t, 1, strings.Count(logged.String(), "rate limit check failed"))
}

func TestBadInputDoesNotFailOpen(t *testing.T) {
	s := newSite(t, direct(t), client.MiddlewareOptions{
		Prefix: "api:", WhenUnavailable: client.FailOpen,
		Charges: func(r *http.Request, key string) []client.Charge {
			cost, _ := strconv.ParseInt(r.FormValue("cost"), 10, 64)
			return []client.Charge{client.Calendar(10, client.Day, r.FormValue("zone")).For(key).WithCost(cost)}
		},
	})
	huge := strings.Repeat("x", 1<<20)
	for _, key := range []string{"", huge[:1021], huge} {
		require.Equal(t, http.StatusBadRequest, s.get(key).Code)
	}
	for _, query := range []string{"cost=-1", "cost=9000000000000000000", "zone=Nowhere", "zone=%0D%0A-NOLEADER", "zone=" + huge} {
		require.Equal(t, http.StatusInternalServerError, s.request(t.Context(), "/?"+query, newKey()).Code)
	}
	require.Zero(t, s.served.Load())
}

func TestHangingUpDoesNotFailOpen(t *testing.T) {
	gone, cancel := context.WithCancel(t.Context())
	cancel()
	for want, limit := range map[int]client.Limit{
		http.StatusTooManyRequests:    client.Log(1, time.Hour),
		http.StatusServiceUnavailable: client.Leaky(1, time.Hour).WithBurst(5),
	} {
		s, key := newSite(t, direct(t), failingOpen(limit)), newKey()
		require.Equal(t, http.StatusOK, s.request(gone, "/", key).Code)
		require.Equal(t, want, s.request(gone, "/", key).Code)
		require.EqualValues(t, 1, s.served.Load())
	}
}

func TestAFloodOfKeysDoesNotFailOpen(t *testing.T) {
	server := startServer(t, "--in-memory", "--max-memory", "32MiB")
	rdb, padding := server.Client(), strings.Repeat("x", 1000)
	var reported error
	options := failingOpen(client.Log(1, time.Hour))
	options.OnError = func(_ *http.Request, err error) { reported = err }
	s := newSite(t, over(t, rdb), options)

	var w *httptest.ResponseRecorder
	for round := 0; reported == nil; round++ {
		require.Less(t, round, 1000, "the server took far more than its memory")
		flood := rdb.Pipeline() // It has the middleware's rule, since only the rule that fills memory is refused.
		for i := range 500 {
			flood.Do(t.Context(), "RL.CHECK", fmt.Sprint(round, padding, i), "log", 1, "1h")
		}
		_, _ = flood.Exec(t.Context()) // Some will be OOM.
		s.served.Store(0)
		w = s.get(newKey())
	}
	requireKinds(t, reported, client.ErrOutOfMemory)
	require.Equal(t, http.StatusServiceUnavailable, w.Code)
	require.Zero(t, s.served.Load())
}

func TestMiddleware_KeyHeaderRejectsAmbiguousRequests(t *testing.T) {
	require.Equal(t, "api:org%3A7", client.HeaderKey("api:", "X-Api-Key", "org:7"))
	options := failingOpen()
	options.Prefix = "api:"
	options.KeyHeader = "x-api-key"
	options.Charges = func(*http.Request, string) []client.Charge { return nil }
	lk := direct(t)
	limit, err := lk.Middleware(options)
	require.NoError(t, err)
	for _, c := range []struct {
		values   []string
		expected int
	}{{nil, 400}, {[]string{""}, 400}, {[]string{"a", "b"}, 400}, {[]string{"a"}, 404}} {
		w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil)
		r.Header["X-Api-Key"] = c.values
		limit(http.NotFoundHandler()).ServeHTTP(w, r)
		require.Equal(t, c.expected, w.Code, c.values)
	}
	options.Key = client.RemoteAddress
	_, err = lk.Middleware(options)
	require.ErrorContains(t, err, "Key or KeyHeader")
}

func TestMiddleware_KeyHeaderHost(t *testing.T) {
	options := failingOpen()
	options.KeyHeader = "host"
	var keys []string
	options.Charges = func(_ *http.Request, key string) []client.Charge {
		keys = append(keys, key)
		return nil
	}
	limit, err := direct(t).Middleware(options)
	require.NoError(t, err)
	limit(http.NotFoundHandler()).ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "http://app.example:8080/", nil))
	require.Equal(t, []string{"app.example%3A8080"}, keys)
}
