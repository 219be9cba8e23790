package forwardauth

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/valyala/fasthttp"

	"github.com/limitkv/limitkv/engine/calendar"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
	"github.com/limitkv/limitkv/gateway"
	"github.com/limitkv/limitkv/gateway/gatewaytest"
)

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	os.Exit(m.Run())
}

// rig is a handler whose prefix "api" has a burst of 2, a daily quota and a shadow limit.
type rig struct {
	*gatewaytest.Server
	handler *Handler
	server  *fasthttp.Server
	t       testing.TB
}

func newRig(t testing.TB) *rig {
	r := &rig{Server: gatewaytest.New(t), t: t}
	r.handler = NewHandler(Config{Limits: r.Limits, Port: r.Port, TrustedProxies: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")}})
	r.server = r.handler.newServer(nil)
	r.Change(policy.Change{Verb: policy.Set, Policy: policy.Policy{Name: "free", Limits: []policy.Limit{
		{Label: "burst", Algorithm: limiter.Token, Count: 6, Burst: 2, Window: calendar.Window{Length: limiter.Minute}},
		{Label: "daily", Count: 1000, Window: calendar.Window{Length: limiter.Day}},
		{Label: "trial", Count: 1, Window: calendar.Window{Length: limiter.Hour}, Variant: limiter.Shadow},
	}}})
	r.Change(policy.Change{Verb: policy.Assign, Key: []byte("api:"), Prefix: true, Policy: policy.Policy{Name: "free"}})
	return r
}

// recording is a connection from 192.0.2.1 that has sent all it will.
type recording struct {
	net.Conn
	sent     io.Reader
	received bytes.Buffer
}

func (c *recording) Read(into []byte) (int, error)  { return c.sent.Read(into) }
func (c *recording) Write(data []byte) (int, error) { return c.received.Write(data) }
func (*recording) Close() error                     { return nil }
func (*recording) SetReadDeadline(time.Time) error  { return nil }
func (*recording) SetWriteDeadline(time.Time) error { return nil }
func (*recording) RemoteAddr() net.Addr             { return &net.TCPAddr{IP: net.IPv4(192, 0, 2, 1), Port: 1234} }

// reply is a response without the headers that every response has.
type reply struct {
	Code   int
	Header http.Header
	Body   string
	Closes bool
}

// send returns the final replies to all that a connection sends.
func (r *rig) send(requests string) (replies []reply) {
	conn := &recording{sent: strings.NewReader(requests)}
	_ = r.server.ServeConn(conn) // A bad request shows in its reply.
	for received := bufio.NewReader(&conn.received); ; {
		response, err := http.ReadResponse(received, nil)
		if err != nil {
			return replies
		}
		body, err := io.ReadAll(response.Body)
		require.NoError(r.t, errors.Join(err, response.Body.Close()))
		response.Header.Del("Date")
		response.Header.Del("Content-Length")
		if response.StatusCode != http.StatusContinue {
			replies = append(replies, reply{response.StatusCode, response.Header, string(body), response.Close})
		}
	}
}

// request has headers such as "Name: value".
func request(method, path string, headers ...string) string {
	return strings.Join(slices.Concat([]string{method + " " + path + " HTTP/1.1", "Host: example.com"}, headers, []string{"\r\n"}), "\r\n")
}

func (r *rig) get(path string, headers ...string) reply {
	replies := r.send(request(http.MethodGet, path, headers...))
	require.Len(r.t, replies, 1)
	return replies[0]
}

func codes(replies []reply) (all []int) {
	for _, r := range replies {
		all = append(all, r.Code)
	}
	return all
}

func TestHeadersAndStatuses(t *testing.T) {
	r := newRig(t)
	const policies = `"burst";q=6;w=60,"daily";q=1000;w=86400`
	assert.Equal(t, http.StatusOK, r.get("/auth/api/ip").Code)
	w := r.get("/check/api/ip?cost=0")
	assert.Equal(t, http.StatusOK, w.Code)
	assert.Equal(t, http.Header{
		"X-Ratelimit-Limit": {"2"}, "X-Ratelimit-Remaining": {"0"}, "X-Ratelimit-Reset": {"20"},
		"Ratelimit-Policy": {policies}, "Ratelimit": {`"burst";r=0;t=10;a=0;w=10,"daily";r=998;t=86400;a=998;w=86400`},
	}, w.Header)
	for path, status := range map[string]int{"/check/api/ip": http.StatusTooManyRequests, "/auth/api/ip": http.StatusForbidden} {
		w = r.get(path)
		assert.Equal(t, status, w.Code)
		assert.Subset(t, w.Header, http.Header{"Retry-After": {"10"}, "Ratelimit-Policy": {policies}, "Ratelimit": {`"burst";r=0;t=10;a=0;w=10`}})
	}
	r.Clock.Pass(10 * limiter.Second)
	assert.Equal(t, http.StatusOK, r.get("/check/api/ip").Code)

	r.Change(policy.Change{Verb: policy.Assign, Key: []byte("api:ip:192.0.2.1"), Policy: policy.Policy{Name: policy.Allow}})
	w = r.get("/check/api/ip")
	assert.Equal(t, http.StatusOK, w.Code)
	assert.Empty(t, w.Header)
}

func TestHeaders_LabelsDifferingInCase(t *testing.T) {
	r := newRig(t)
	r.Change(policy.Change{Verb: policy.Set, Policy: policy.Policy{Name: "mixed", Limits: []policy.Limit{
		{Label: "rate", Count: 1, Window: calendar.Window{Length: limiter.Minute}},
		{Label: "Rate", Count: 2, Window: calendar.Window{Length: limiter.Hour}},
	}}})
	r.Change(policy.Change{Verb: policy.Assign, Key: []byte("mixed:"), Prefix: true, Policy: policy.Policy{Name: "mixed"}})
	assert.Equal(t, `"rate";q=1;w=60,"Rate#2";q=2;w=3600`, r.get("/check/mixed/ip").Header.Get("RateLimit-Policy"))
}

func TestHeaders_CORSOnRejectionsOnly(t *testing.T) {
	r := newRig(t)
	const origin = "https://app.example"
	for _, expected := range []string{"", "", origin} {
		assert.Equal(t, expected, r.get("/check/api/ip", "Origin: "+origin).Header.Get("Access-Control-Allow-Origin"))
	}
	assert.Equal(t, origin, r.get("/auth/api/header/K", "Origin: "+origin).Header.Get("Access-Control-Allow-Origin"))
	assert.NotContains(t, r.get("/check/api/ip").Header, "Access-Control-Allow-Origin")
	assert.NotContains(t, r.get("/check/api/ip", "Origin: "+strings.Repeat("x", maxOriginBytes+1)).Header, "Access-Control-Allow-Origin")
}

// An nginx that fails open would add the headers of a 503 to the backend's response, and so expose it to any origin.
func TestHeaders_NoCORSWhenNginxMayFailOpen(t *testing.T) {
	r := newRig(t)
	r.Fail(limiter.NoLeader)
	const origin = "https://app.example"
	for path, expected := range map[string]string{"/auth/api/ip": "", "/check/api/ip": origin} {
		w := r.get(path, "Origin: "+origin)
		assert.Equal(t, http.StatusServiceUnavailable, w.Code, path)
		assert.Equal(t, expected, w.Header.Get("Access-Control-Allow-Origin"), path)
	}
}

// A ban shows which key a request is checked under.
func TestKeys(t *testing.T) {
	for key, asked := range map[string][]string{
		"api:ip:192.0.2.1":       {"/check/api/ip"},
		"api:ip:198.51.100.7":    {"/check/api/ip", "X-Forwarded-For: 203.0.113.9, 198.51.100.7, 10.1.1.1"},
		"api:ip:2001:db8::/64":   {"/check/api/ip", "X-Forwarded-For: 203.0.113.9", "X-Forwarded-For: 2001:db8::1"},
		"api:acme":               {"/check/api/header/x-api-key?X-Api-Key=other", "X-Api-Key: acme"},
		"api:ip%3A%7Ba%7D%25 é=": {"/check/api/header/X-Api-Key", "X-Api-Key: ip:{a}% é="},
		"api:Bearer aB":          {"/check/api/header/authorization", "Authorization: bearer  aB"},
		"api:v1:example.com":     {"/check/api:v1/header/host"},
	} {
		r := newRig(t)
		r.Change(policy.Change{Verb: policy.Ban, Key: []byte(key), For: limiter.Hour})
		w := r.get(asked[0], asked[1:]...)
		assert.Equal(t, http.StatusTooManyRequests, w.Code, key)
		assert.Equal(t, "3600", w.Header.Get("Retry-After"), key)
	}
}

func TestFailures(t *testing.T) {
	r := newRig(t)
	expect := func(check, auth int, path string, headers ...string) {
		t.Helper()
		assert.Equal(t, []int{check, auth}, []int{r.get("/check"+path, headers...).Code, r.get("/auth"+path, headers...).Code}, headers)
	}
	expect(400, 403, "/api/header/K")
	expect(400, 403, "/api/header/K", "K: ")
	expect(400, 403, "/api/header/K", "K: a", "K: a")
	expect(400, 403, "/api/header/User-Agent", "User-Agent: a", "user-agent: b")
	expect(400, 403, "/api/header/Cookie", "Cookie: a=1", "Cookie: b=2")
	expect(200, 200, "/api/header/K", "K: "+strings.Repeat("x", limiter.MaxKeyBytes-len("api:")))
	expect(200, 200, "/api/header/K", "K: "+strings.Repeat(":", limiter.MaxKeyBytes/3))
	expect(404, 404, "/api/ip/more")
	expect(404, 404, "/other/header/../../api/ip")
	expect(200, 200, "/%61pi/header/K", "K: escaped")
	expect(500, 500, "/other/ip")
	assert.Contains(t, r.get("/check/other/ip").Body, `RL.ASSIGN "other:" policy PREFIX`)
	r.Fail(limiter.NoLeader)
	expect(503, 503, "/api/ip")
	r.Fail(limiter.OutOfMemory)
	expect(429, 403, "/api/ip")
	r.Fail(limiter.OK)

	r.Port.Password.Replace([]string{"open sesame"})
	expect(500, 500, "/api/ip")
	expect(500, 500, "/api/ip", "X-Limitkv-Password: open", "Authorization: Basic open sesame")
	expect(200, 200, "/api/header/K", "K: a", "X-Limitkv-Password: open sesame", "Authorization: Bearer theirs")
	expect(200, 200, "/api/header/K", "K: b", "X-Limitkv-Password: theirs", "Authorization: Bearer open sesame")
}

func TestEachRequestOfAConnectionIsChargedOnceWhateverItsBody(t *testing.T) {
	check := request(http.MethodGet, "/check/api/ip")
	for name, first := range map[string]string{
		"none":    check,
		"a check": request(http.MethodPost, "/check/api/ip", fmt.Sprint("Content-Length: ", len(check))) + check,
		"large":   request(http.MethodPost, "/check/api/ip", "Content-Length: 100000") + strings.Repeat("x", 100_000),
		"form":    request(http.MethodPost, "/check/api/ip", "Content-Type: multipart/form-data; boundary=x", "Content-Length: 3") + "bad",
		"awaited": request(http.MethodPost, "/check/api/ip", "Expect: 100-continue", "Content-Length: 1") + "x",
	} {
		assert.Equal(t, []int{200, 200, 429}, codes(newRig(t).send(first+check+check)), name)
	}
}

func TestAChunkedRequestIsChargedOnceAndEndsItsConnection(t *testing.T) {
	check := request(http.MethodGet, "/check/api/ip")
	chunked := request(http.MethodPut, "/check/api/ip", "Transfer-Encoding: chunked") + fmt.Sprintf("%x\r\n%s\r\n0\r\n\r\n", len(check), check)
	replies := newRig(t).send(chunked + check)
	require.Equal(t, []int{200}, codes(replies))
	assert.True(t, replies[0].Closes)
	assert.Equal(t, "1", replies[0].Header.Get("X-RateLimit-Remaining"))
}

func liveHeap() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // The second empties the pools.
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestAnIdleConnectionHoldsNoMoreThanItPaysFor(t *testing.T) {
	const long = 12 << 10
	var movingLongLine []string
	for i := range 100 {
		movingLongLine = append(movingLongLine, request(http.MethodGet, "/check/api/ip", strings.Repeat("a:\r\n", i)+"b: "+strings.Repeat("x", long)))
	}
	for name, requests := range map[string][]string{
		"a long line, each time further down": movingLongLine,
		"many lines":                          {request(http.MethodGet, "/check/api/ip", strings.Repeat("a:\r\n", long/4)+"b:")},
		"a long path":                         {request(http.MethodGet, "/"+strings.Repeat("x", 4*long))},
		"a long method":                       {request(strings.Repeat("X", 4*long), "/check/api/ip")},
	} {
		r := newRig(t)
		r.get("/check/api/ip")
		var idle int64
		sent := []io.Reader{}
		for _, request := range requests {
			sent = append(sent, strings.NewReader(request))
		}
		conn := &recording{sent: io.MultiReader(append(sent, onRead(func() { idle = liveHeap() }))...)}
		conn.received.Grow(len(requests) << 10)
		before := liveHeap()
		require.NoError(t, r.server.ServeConn(conn))
		require.NotZero(t, idle, name)
		assert.Less(t, idle-before, int64(connectionBytes+16<<10), name)
		runtime.KeepAlive(requests)
	}
}

// onRead is an empty stream that tells when it is reached.
type onRead func()

func (reached onRead) Read([]byte) (int, error) {
	reached()
	return 0, io.EOF
}

// overPipe runs a test on virtual time, with a connection that has had one answer.
func overPipe(t *testing.T, test func(t *testing.T, ask func(request string) (status int))) {
	r := newRig(t)
	r.get("/check/api/ip") // This starts fasthttp's clock, which never stops, outside the test's time.
	synctest.Test(t, func(t *testing.T) {
		ours, theirs := net.Pipe()
		defer ours.Close()
		go func() { _ = r.server.ServeConn(theirs) }() // A bad request shows in its reply.
		replies := bufio.NewReader(ours)
		ask := func(request string) int {
			go func() { _, _ = io.WriteString(ours, request) }() // The server need not read it all.
			response, err := http.ReadResponse(replies, nil)
			require.NoError(t, err)
			require.NoError(t, response.Body.Close())
			return response.StatusCode
		}
		require.Equal(t, http.StatusNotFound, ask(request(http.MethodGet, "/")))
		test(t, ask)
	})
}

func TestEveryKindOfReplyIsSentAfterALongSilence(t *testing.T) {
	for status, sent := range map[int]string{
		100: request(http.MethodPost, "/json", "Expect: 100-continue", "Content-Length: 1"),
		400: request(http.MethodGet, "/", "no colon"),
		404: request(http.MethodGet, "/"),
		408: "GET / HTTP/1.1\r\n",
		431: request(http.MethodGet, "/", "Padding: "+strings.Repeat("x", maxHeaderBytes)),
	} {
		overPipe(t, func(t *testing.T, ask func(string) int) {
			time.Sleep(2 * gateway.Patience)
			assert.Equal(t, status, ask(sent))
		})
	}
}

func TestARequestOfManyLinesDoesNotWaitForItsBody(t *testing.T) {
	overPipe(t, func(t *testing.T, ask func(string) int) {
		began, lines := time.Now(), slices.Repeat([]string{"a: b"}, manyHeaderLines)
		assert.Equal(t, http.StatusNotFound, ask(request(http.MethodGet, "/", lines...)))
		assert.Equal(t, http.StatusRequestTimeout, ask(request(http.MethodPost, "/", append(lines, "Content-Length: 1")...)))
		assert.Less(t, time.Since(began), time.Second)
	})
}

func TestAMalformedRequestIsCountedAndNotQuotedInTheLog(t *testing.T) {
	var logged bytes.Buffer
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.NewTextHandler(&logged, &slog.HandlerOptions{Level: slog.LevelDebug})))
	r := newRig(t)
	malformed := []string{
		"GET /check/api/ip\r\nX-Limitkv-Password: sesame\r\n\r\n",
		request(http.MethodGet, "/check/api/ip", "X-Api-Key: sesame\x01"),
		request(http.MethodGet, "/check/api/ip", "X-Api-Key sesame"),
	}
	for _, sent := range malformed {
		conn := &recording{sent: strings.NewReader(sent)}
		r.server.Logger.Printf("%v", r.server.ServeConn(conn))
		assert.Contains(t, conn.received.String(), "400 Bad Request")
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(r.handler.invalid)
	counted, err := registry.Gather()
	require.NoError(t, err)
	assert.InDelta(t, len(malformed), counted[0].GetMetric()[0].GetCounter().GetValue(), 0)
	assert.Contains(t, logged.String(), "invalid header value")
	assert.NotContains(t, logged.String(), "sesame")
}

func TestJSONGetsTheBodyOfAPost(t *testing.T) {
	r := newRig(t)
	r.handler.config.JSON = func(request io.Reader) (int, []byte, error) {
		body, err := io.ReadAll(request)
		if len(body) == 0 {
			return http.StatusBadRequest, nil, errors.Join(err, errors.New("<empty>"))
		}
		return http.StatusTooManyRequests, body, err
	}
	long := strings.Repeat("1", 20_000)
	assert.Equal(t, []reply{
		{Code: 429, Header: http.Header{"Content-Type": {"application/json"}}, Body: long},
		{Code: 400, Header: http.Header{"Content-Type": {"text/plain; charset=utf-8"}, "X-Content-Type-Options": {"nosniff"}}, Body: "<empty>\n"},
	}, r.send(request(http.MethodPost, "/json", "Content-Length: 20000")+long+request(http.MethodPost, "/json")))
	assert.Equal(t, http.StatusNotFound, r.get("/json").Code)
}

func TestStoppingEndsConnectionsThatAreIdleOrSlow(t *testing.T) {
	r := newRig(t)
	r.Port.Grace = time.Millisecond
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	ctx, stop := context.WithCancel(t.Context())
	stopped := make(chan error)
	go func() { stopped <- r.handler.Serve(ctx, listener) }()
	for _, after := range []string{"", "GET /check/api/ip HTTP/1.1\r\nHo"} {
		conn, err := net.Dial("tcp", listener.Addr().String())
		require.NoError(t, err)
		t.Cleanup(func() { conn.Close() })
		_, err = io.WriteString(conn, request(http.MethodGet, "/check/api/ip")+after)
		require.NoError(t, err)
		_, err = conn.Read(make([]byte, 1))
		require.NoError(t, err)
	}
	stop()
	require.NoError(t, <-stopped)
	require.Zero(t, r.Port.Pool.Bytes())
}

func TestThePortBoundsWhatItTakes(t *testing.T) {
	r := newRig(t)
	addr := r.Serve(r.handler.Serve)
	ask := func(padding int) (status int) {
		conn, err := net.Dial("tcp", addr)
		require.NoError(t, err)
		t.Cleanup(func() { conn.Close() })
		_, _ = fmt.Fprintf(conn, "PUT /check/api/ip HTTP/1.1\r\nHost: h\r\nPadding: %s\r\n\r\n", strings.Repeat("x", padding))
		response, err := http.ReadResponse(bufio.NewReader(conn), nil)
		if err != nil {
			return 0
		}
		_, _ = io.Copy(io.Discard, response.Body)
		require.NoError(t, response.Body.Close())
		return response.StatusCode
	}
	pool := r.Port.Pool
	pool.Buffers.Add(int(pool.Buffers.Size()))
	assert.NotEqual(t, http.StatusOK, ask(32<<10), "a large request needs memory")
	assert.Equal(t, http.StatusOK, ask(100), "a small one does not")
	pool.Buffers.Add(-int(pool.Buffers.Size()))
	assert.Equal(t, http.StatusOK, ask(12<<10))
	assert.Equal(t, http.StatusRequestHeaderFieldsTooLarge, ask(2*maxHeaderBytes))
	require.Eventually(t, func() bool { return pool.Bytes() < 3*connectionBytes }, time.Minute, time.Millisecond, "only the two open connections are paid for")

	assert.Equal(t, []int{429, 429, 0}, []int{ask(0), ask(0), ask(0)}, "there are four places")
}

func FuzzParseRoute(f *testing.F) {
	for _, path := range []string{"/check/a/ip", "/auth/a:b/header/x-key", "/check//ip", "/check/a/header/", "/check/auth/a/ip", "a/ip", "/check/a/header/b/c"} {
		f.Add(path)
	}
	f.Fuzz(func(t *testing.T, path string) {
		r, ok := parseRoute(path)
		if !ok {
			require.Zero(t, r)
			return
		}
		want := []string{"", map[bool]string{false: "check", true: "auth"}[r.forNginx], r.prefix, "ip"}
		got := strings.Split(path, "/")
		if r.header != "" {
			want = append(want[:3], "header", r.header)
			got[len(got)-1] = http.CanonicalHeaderKey(got[len(got)-1])
		}
		require.Equal(t, want, got)
		require.NotEmpty(t, r.prefix)
	})
}

// A proxy written in Go reads its caller's headers with net/http, so the two must find the same key.
func FuzzKeysAgreeWithNetHTTP(f *testing.F) {
	for _, lines := range []string{"K: a", "k:\t a b\t", "K: a\r\nK: b", "K: a\r\n b", "K : a", "Other: K: a", "K: a\nK: b", "K: \x80:{", "Trailer: K\r\nK: a"} {
		f.Add(lines)
	}
	f.Fuzz(func(t *testing.T, lines string) {
		text := request(http.MethodGet, "/check/fuzz/header/K", lines)
		theirs, err := http.ReadRequest(bufio.NewReader(strings.NewReader(text)))
		var ours fasthttp.RequestCtx
		if err != nil || ours.Request.Header.Read(bufio.NewReaderSize(strings.NewReader(text), maxHeaderBytes)) != nil {
			return
		}
		require.Equal(t, theirs.Header["K"], readHeaders(&ours, route{header: "K"}).key)
	})
}
