package client_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/client"
	"github.com/limitkv/limitkv/tests/testbed"
)

// must returns a call's value. It panics on an error, which fails the test at that line.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestPoliciesReadBackAsTheyWereSet(t *testing.T) {
	limits := []client.PolicyLimit{
		client.Token(60, 90*time.Second).WithBurst(10).WithBlock(time.Hour).Labelled("burst").WithOwnCost(1),
		client.Calendar(1000, client.Year, "Europe/Paris").WithFrom("2026-03-15").Labelled("yearly"),
		client.Fixed(5, 30*24*time.Hour).WithFrom(client.FirstCharge).AsGlobal().Labelled("trial"),
		client.Log(3, 1500*time.Microsecond).Labelled("stricter").AsShadow(),
	}
	eachKind(t, func(t *testing.T, lk *client.Client, _ *proxy) {
		ctx, name := t.Context(), newKey()
		require.NoError(t, lk.SetPolicy(ctx, name, limits...))
		require.Equal(t, limits, must(lk.Policy(ctx, name)))
		require.Contains(t, must(lk.Policies(ctx)), name)
		require.True(t, must(lk.DeletePolicy(ctx, name)))
		require.False(t, must(lk.DeletePolicy(ctx, name)))
		requireKinds(t, errorOf(lk.Policy(ctx, name)), client.ErrNoPolicy, client.ErrInvalid)
		requireKinds(t, lk.SetPolicy(ctx, name, client.PolicyLimit{Limit: client.Log(1, time.Hour)}), client.ErrInvalid)
	})
}

func TestAssignments_NetworksDatesAndLabels(t *testing.T) {
	eachKind(t, func(t *testing.T, lk *client.Client, _ *proxy) {
		ctx, name := t.Context(), newKey()
		hourly := client.Log(10, time.Hour).Labelled("hourly")
		require.NoError(t, lk.SetPolicy(ctx, name, hourly, client.Log(50, 24*time.Hour).Labelled("quota")))
		quota := client.Log(50, 48*time.Hour).Labelled("quota")
		requireKinds(t, lk.SetPolicy(ctx, name, hourly, quota), client.ErrInvalid)
		require.NoError(t, lk.SetPolicyAndResetUsage(ctx, name, hourly, quota))

		scope := client.CIDR(name+":", netip.MustParsePrefix("198.51.100.0/24"))
		key := name + ":198.51.100.7"
		permanent := client.Assignment{Scope: scope, Policy: name, From: "2026-03-15"}
		require.NoError(t, lk.Assign(ctx, permanent))
		require.NoError(t, lk.Assign(ctx, client.Assignment{Scope: scope, Policy: name, From: client.FromNone, For: time.Hour}))
		require.EqualValues(t, 20, must(lk.AdjustLabel(ctx, client.ByPolicy(key), "quota", 30)).Remaining)
		require.NoError(t, lk.Ban(ctx, client.Ban{Scope: scope}))
		state := must(lk.Inspect(ctx, key))
		require.Equal(t, &client.Ban{Scope: scope}, state.Ban)
		require.Equal(t, client.FromNone, state.Assignment.From)
		require.Equal(t, []client.Assignment{permanent}, state.Hidden)
		require.Len(t, state.Limiters, 1)
		require.True(t, must(lk.Unban(ctx, scope)))
		require.EqualValues(t, 2, must(lk.Unassign(ctx, scope)))
		requireKinds(t, lk.Ban(ctx, client.Ban{Scope: client.CIDR(name, netip.Prefix{})}), client.ErrInvalid)
	})
}

func TestAKeyGoesByItsPolicy(t *testing.T) {
	eachKind(t, func(t *testing.T, lk *client.Client, _ *proxy) {
		ctx, plan := t.Context(), newKey()
		key := plan + ":acme"
		charge := client.ByPolicy(key)
		require.NoError(t, lk.SetPolicy(ctx, plan, client.Log(10, time.Hour).Labelled("hourly"), client.Log(1, 2*time.Hour).Labelled("trial").AsShadow()))
		requireKinds(t, errorOf(lk.Check(ctx, charge)), client.ErrNoPolicy, client.ErrInvalid)
		require.EqualValues(t, 9, must(lk.Check(ctx, charge.WithDefault(plan))).Remaining)

		lasting := client.Assignment{Scope: client.Prefix(plan + ":"), Policy: plan, Overrides: []client.Override{{Label: "hourly", Count: 20}}}
		require.NoError(t, lk.Assign(ctx, lasting))
		details := must(lk.CheckDetails(ctx, charge.WithCost(2)))
		require.Equal(t, client.LimitResult{
			Result: details.Result, Key: key, Policy: plan, Label: "hourly", Algorithm: client.SlidingLog,
			Window: "1h", WindowLength: time.Hour, Quota: 20, Next: time.Hour,
		}, details.Limits[0])
		require.EqualValues(t, 17, details.Remaining)
		require.True(t, details.Limits[1].Shadow && !details.Limits[1].Allowed)

		reservation := must(lk.Reserve(ctx, charge.WithDefault(plan).WithCost(10), time.Hour))
		require.NoError(t, reservation.Settle(ctx, 4))
		require.EqualValues(t, 14, must(lk.Adjust(ctx, charge, -1)).Remaining)
		state := must(lk.Inspect(ctx, key))
		require.Equal(t, &lasting, state.Assignment)
		require.Equal(t, "hourly", state.Limiters[0].Label)
		require.Positive(t, state.Limiters[0].IDs)
		require.True(t, must(lk.ClearLabel(ctx, charge, "hourly")))
		require.EqualValues(t, 20, must(lk.Peek(ctx, charge)).Remaining)

		require.NoError(t, lk.Assign(ctx, client.Assignment{Scope: client.Key(key), Policy: client.Allow, For: time.Hour}))
		require.Empty(t, must(lk.CheckDetails(ctx, charge)).Limits)
		require.InDelta(t, time.Hour, must(lk.Inspect(ctx, key)).Assignment.For, slack)
		require.True(t, must(lk.UnassignTemporary(ctx, client.Key(key))))

		require.NoError(t, lk.Ban(ctx, client.Ban{Scope: client.Key(key)}))
		require.Equal(t, client.Details{Result: client.Result{Wait: client.Never}, Banned: true}, must(lk.PeekDetails(ctx, charge)))
		require.Equal(t, &client.Ban{Scope: client.Key(key)}, must(lk.Inspect(ctx, key)).Ban)
		require.True(t, must(lk.Unban(ctx, client.Key(key))))
		require.EqualValues(t, 1, must(lk.Unassign(ctx, lasting.Scope)))
	})
}

func TestAssignmentsArePaged(t *testing.T) {
	ctx, lk, prefix := t.Context(), direct(t), newKey()+":"
	var want, got client.Page
	for i := range 2500 {
		want.Assignments = append(want.Assignments, client.Assignment{Scope: client.Key(fmt.Sprint(prefix, i)), Policy: client.Allow})
		require.NoError(t, lk.Assign(ctx, want.Assignments[i]))
	}
	require.NoError(t, lk.Ban(ctx, client.Ban{Scope: client.Prefix(prefix + "bad")}))
	pages := 0
	for ; pages == 0 || got.Next != ""; pages++ {
		page := must(lk.Assignments(ctx, got.Next, prefix+"*"))
		got = client.Page{Assignments: append(got.Assignments, page.Assignments...), Bans: append(got.Bans, page.Bans...), Next: page.Next}
	}
	require.Greater(t, pages, 1)
	require.ElementsMatch(t, want.Assignments, got.Assignments)
	require.Equal(t, []client.Ban{{Scope: client.Prefix(prefix + "bad")}}, got.Bans)
}

func TestQuotaCallsSurviveLostReplies(t *testing.T) {
	ctx, p, key := t.Context(), newProxy(t), newKey()
	lk := p.client(t, redis.Options{})
	billed := client.Calendar(100, client.Year, "Asia/Tokyo").WithFrom(client.Date(time.Now().AddDate(0, -6, 0))).For(key)
	p.inject(dropped, uncertain)
	require.EqualValues(t, 30, must(lk.Adjust(ctx, billed, 70)).Remaining)
	p.inject(dropped, uncertain)
	grant := must(lk.CheckPartial(ctx, billed.WithCost(50)))
	require.True(t, grant.Allowed)
	require.EqualValues(t, 30, grant.Granted)
	grant = must(lk.CheckPartial(ctx, billed))
	require.False(t, grant.Allowed)
	require.Zero(t, grant.Granted)

	other := client.Log(5, time.Hour).For(key)
	must(lk.Check(ctx, other))
	p.inject(dropped)
	requireKinds(t, errorOf(lk.Clear(ctx, billed)), client.ErrUncertain, client.ErrUnavailable)
	require.Len(t, p.seen(), 1)
	require.EqualValues(t, 100, must(lk.Peek(ctx, billed)).Remaining)
	require.EqualValues(t, 4, must(lk.Peek(ctx, other)).Remaining)
}

func TestRankings(t *testing.T) {
	ctx, lk := t.Context(), over(t, startServer(t, "--in-memory").Client())
	require.NoError(t, lk.SetPolicy(ctx, "p", client.Log(1000, time.Hour).Labelled("real"), client.Log(1, time.Minute).Labelled("next").AsShadow()))
	for range 300 {
		must(lk.Check(ctx, client.ByPolicy("watched").WithDefault("p")))
		must(lk.Check(ctx, client.Log(1_000_000, time.Hour).For("large").WithCost(1000)))
	}
	require.Equal(t, "large", must(lk.TopUsed(ctx, 1))[0].Key)
	require.Equal(t, "watched", must(lk.TopShadowDenied(ctx, 1))[0].Key)
	require.Empty(t, must(lk.Top(ctx, 1)))
	status := must(lk.ClusterStatus(ctx))
	require.Positive(t, status.Format)
	require.Equal(t, status.Format, status.Members[0].SupportsFormat)
}

func TestARingChangesPoliciesOnEveryServerOrSaysSo(t *testing.T) {
	ctx, a, b := t.Context(), startServer(t, "--in-memory"), startServer(t, "--in-memory")
	ring := redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"a": a.Addr, "b": b.Addr}, HeartbeatFrequency: 10 * time.Millisecond, DialerRetries: 1})
	lk := over(t, ring)
	require.NoError(t, lk.SetPolicy(ctx, "p", client.Log(5, time.Hour).Labelled("hourly")))
	require.NoError(t, lk.Assign(ctx, client.Assignment{Scope: client.Prefix(""), Policy: "p"}))
	for range 20 {
		require.EqualValues(t, 4, must(lk.Check(ctx, client.ByPolicy(newKey()))).Remaining)
	}
	b.Kill()
	require.Eventually(t, func() bool { return ring.Len() == 1 }, testbed.Patience, time.Millisecond)
	requireKinds(t, lk.Ban(ctx, client.Ban{Scope: client.Prefix("")}), client.ErrUnavailable)
	require.True(t, must(lk.Check(ctx, client.ByPolicy(newKey()))).Allowed)
}

func TestMiddlewareByPolicy(t *testing.T) {
	ctx, lk, plan := t.Context(), direct(t), newKey()
	require.NoError(t, lk.SetPolicy(ctx, plan,
		client.Token(2, time.Hour).Labelled("burst"), client.Log(100, 24*time.Hour).Labelled("daily"), client.Log(1, time.Hour).Labelled("next").AsShadow()))
	options := client.MiddlewareOptions{Prefix: plan + ":", Policy: true, WhenUnavailable: client.FailOpen}
	require.Equal(t, http.StatusInternalServerError, newSite(t, lk, options).get("acme").Code, "never unlimited by accident")

	options.DefaultPolicy, options.Limits = plan, []client.Limit{client.Log(50, time.Minute).WithLabel("daily")}
	s := newSite(t, lk, options)
	header := s.get("acme").Header()
	require.Equal(t, `"burst";q=2;w=3600,"daily";q=100;w=86400,"daily#3";q=50;w=60`, header.Get("RateLimit-Policy"))
	require.Equal(t, `"burst";r=1;t=1800;a=1;w=1800,"daily";r=99;t=86400;a=99;w=86400,"daily#3";r=49;t=60;a=49;w=60`, header.Get("RateLimit"))
	s.get("acme")
	denied := s.get("acme")
	require.Equal(t, http.StatusTooManyRequests, denied.Code)
	retryAfter := denied.Header().Get("Retry-After")
	require.Equal(t, `"burst";r=0;t=`+retryAfter+";a=0;w="+retryAfter, denied.Header().Get("RateLimit"))

	options.Limits = nil
	s = newSite(t, lk, options)
	require.NoError(t, lk.Assign(ctx, client.Assignment{Scope: client.Key(plan + ":acme"), Policy: client.Allow}))
	require.Empty(t, s.get("acme").Header())
	require.NoError(t, lk.Ban(ctx, client.Ban{Scope: client.Key(plan + ":acme"), For: time.Hour}))
	denied = s.get("acme")
	require.Equal(t, http.StatusTooManyRequests, denied.Code)
	require.NotEmpty(t, denied.Header().Get("Retry-After"))
}

func TestOwnLimitsGetTheHeadersThatDetailsWouldGive(t *testing.T) {
	lk := direct(t)
	for _, limit := range []client.Limit{
		client.Token(7, time.Hour).WithBurst(20), client.Leaky(60, time.Hour), client.Log(9, time.Hour), client.Fixed(9, time.Hour).WithFrom(client.FirstCharge),
	} {
		plan := newKey()
		require.NoError(t, lk.SetPolicy(t.Context(), plan, limit.Labelled("l")))
		headers := func(charge client.Charge) http.Header {
			return newSite(t, lk, client.MiddlewareOptions{
				Prefix: "p", WhenUnavailable: client.FailOpen,
				Charges: func(*http.Request, string) []client.Charge { return []client.Charge{charge.WithCost(5)} },
			}).get("any").Header()
		}
		own := headers(limit.WithLabel("l").For(newKey()))
		require.Contains(t, own, "Ratelimit")
		require.Equal(t, headers(client.ByPolicy(newKey()).WithDefault(plan)), own, limit.Algorithm)
	}
}

// login is a handler behind a middleware that counts only failures. The path says what it does.
func login(t *testing.T, lk *client.Client, options client.MiddlewareOptions, handle func(path string)) func(ctx context.Context, path string) int {
	options.WhenUnavailable, options.Timeout = client.FailClosed, testbed.Patience
	options.Counts = func(_ *http.Request, status int) bool { return status == http.StatusUnauthorized }
	options.OnError = func(_ *http.Request, err error) { t.Error(err) }
	handler := must(lk.Middleware(options))(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		handle(r.URL.Path)
		assert.Implements(t, (*http.Flusher)(nil), w)
		if r.URL.Path != "/right" {
			w.WriteHeader(http.StatusUnauthorized)
		}
	}))
	return func(ctx context.Context, path string) int {
		w := httptest.NewRecorder()
		handler.ServeHTTP(w, httptest.NewRequestWithContext(ctx, http.MethodPost, path, nil))
		return w.Code
	}
}

func TestMiddlewareCountsOnlyFailedLogins(t *testing.T) {
	const long = 366 * 24 * time.Hour
	ctx, lk, plan := t.Context(), direct(t), newKey()
	require.NoError(t, lk.SetPolicy(ctx, plan, client.Log(3, long).Labelled("failures")))
	for name, options := range map[string]client.MiddlewareOptions{
		"fixed": {Limits: []client.Limit{client.Fixed(3, long)}}, "sliding": {Limits: []client.Limit{client.Sliding(3, long)}},
		"log": {Limits: []client.Limit{client.Log(3, long).WithBlock(time.Hour)}}, "token": {Limits: []client.Limit{client.Token(3, long)}},
		"a policy and more": {Policy: true, DefaultPolicy: plan, Limits: []client.Limit{client.Token(3, long)}},
	} {
		options.Prefix = newKey()
		try := login(t, lk, options, func(string) {})
		var statuses []int
		for _, path := range []string{"/wrong", "/right", "/right", "/right", "/wrong", "/right"} {
			statuses = append(statuses, try(ctx, path))
		}
		gone, hangUp := context.WithCancel(ctx)
		hangUp()
		try(gone, "/right") // Hanging up is no way to guess for free.
		require.Equal(t, []int{401, 200, 200, 200, 401, 200, 429}, append(statuses, try(ctx, "/right")), name)
	}

	try := login(t, lk, client.MiddlewareOptions{Prefix: newKey(), Policy: true, DefaultPolicy: client.Allow}, func(string) {})
	require.Equal(t, http.StatusOK, try(ctx, "/right"))
}

func TestConcurrentGuessesCannotPassTheLimit(t *testing.T) {
	entered, proceed := make(chan string), make(chan struct{})
	try := login(t, direct(t), client.MiddlewareOptions{Prefix: newKey(), Limits: []client.Limit{client.Log(3, time.Hour)}}, func(path string) {
		entered <- path
		<-proceed
	})
	var guessers sync.WaitGroup
	for range 3 {
		guessers.Go(func() { try(t.Context(), "/wrong") })
		<-entered
	}
	require.Equal(t, http.StatusTooManyRequests, try(t.Context(), "/wrong"))
	close(proceed)
	guessers.Wait()
}

func TestCountsRefusesWhatCannotBeGivenBack(t *testing.T) {
	for _, limit := range []client.Limit{client.Leaky(1, time.Hour), client.Log(1, time.Hour).AsGlobal()} {
		options := failingOpen(limit)
		options.Counts = func(*http.Request, int) bool { return false }
		require.ErrorContains(t, errorOf(direct(t).Middleware(options)), "cannot give back")

		options.Limits, options.Charges = nil, func(_ *http.Request, key string) []client.Charge { return []client.Charge{limit.For(key)} }
		require.Equal(t, http.StatusInternalServerError, newSite(t, direct(t), options).get(newKey()).Code)
	}
}
