// Package forwardauth answers the requests with which a reverse proxy asks whether to let its
// caller through: nginx's auth_request, Traefik's ForwardAuth and Caddy's forward_auth. The path
// says how to make a key from the request (path.go, request.go), and that key's policy decides.
package forwardauth

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/valyala/fasthttp"
	"golang.org/x/time/rate"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
	"github.com/limitkv/limitkv/gateway"
	"github.com/limitkv/limitkv/internal/httplimit"
	"github.com/limitkv/limitkv/service"
)

// maxOriginBytes holds a scheme, the longest DNS name and a port. Echoing a longer Origin could overflow
// nginx's buffer for response headers, and nginx would treat the rejection as an upstream failure.
const maxOriginBytes = 300

// Config is what a Handler needs.
type Config struct {
	Limits *service.Service
	Port   *gateway.Port
	// TrustedProxies are the networks whose addresses in X-Forwarded-For are not the caller's.
	TrustedProxies []netip.Prefix
	// JSON answers POST /json. It is nil if there are no Envoy rules. With an error it gives no reply.
	JSON func(request io.Reader) (status int, reply []byte, err error)
}

// Handler is safe for concurrent use. It is also the prometheus.Collector of its counts.
type Handler struct {
	prometheus.Collector
	config  Config
	address func(remote string, forwardedFor []string) string
	keys    sync.Pool
	// logging keeps a wrong configuration from being logged for every request.
	logging rate.Sometimes

	allowed, denied, invalid, misconfigured, undecided prometheus.Counter
}

// NewHandler returns a handler for all of the port's paths.
func NewHandler(config Config) *Handler {
	checks := prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "limitkv_http_checks_total", Help: "Requests to /check and /auth, and any that are malformed or have a wrong password or path.",
	}, []string{"outcome"})
	return &Handler{
		Collector: checks, config: config, address: httplimit.AddressFromProxy(config.TrustedProxies...),
		keys:    sync.Pool{New: func() any { return new([limiter.MaxKeyBytes]byte) }},
		logging: rate.Sometimes{Interval: time.Minute},
		allowed: checks.WithLabelValues("allowed"), denied: checks.WithLabelValues("denied"), invalid: checks.WithLabelValues("invalid"),
		misconfigured: checks.WithLabelValues("misconfigured"), undecided: checks.WithLabelValues("undecided"),
	}
}

var (
	errPassword = errors.New("the proxy must send limitkv's password, as Authorization: Bearer or as X-Limitkv-Password")
	errPath     = errors.New("the paths are /check/PREFIX/ip and /check/PREFIX/header/NAME, the same under /auth, and with --envoy-config POST /json")
)

func (h *Handler) answer(r *fasthttp.RequestCtx) {
	// r.Path would resolve any "..", and so let a header's name lead to another prefix.
	path, _ := url.PathUnescape(string(r.URI().PathOriginal())) // A bad escape gives no path.
	route, isCheck := parseRoute(path)
	switch headers := readHeaders(r, route); {
	case !h.config.Port.Authorized(headers.authorization, headers.password):
		// A proxy would pass a 401 or a 403 on, as if its caller were at fault.
		h.failForOperator(r, http.StatusInternalServerError, errPassword)
	case isCheck:
		h.check(r, route, headers.key)
	case path == "/json" && r.IsPost() && h.config.JSON != nil:
		h.answerJSON(r)
	default:
		h.failForOperator(r, http.StatusNotFound, errPath)
	}
	if isCheck && isRejection(r.Response.StatusCode(), route) {
		setCORSHeaders(r)
	}
}

// isRejection reports whether status stops the request at the proxy. A 503 may not under /auth:
// an nginx that fails open adds the check's headers to the backend's response.
func isRejection(status int, route route) bool {
	if route.forNginx {
		return status == http.StatusForbidden
	}
	return status == http.StatusBadRequest || status == http.StatusTooManyRequests || status == http.StatusServiceUnavailable
}

// setCORSHeaders lets a script at the request's Origin read a rejection, which the backend never
// sees and so cannot add CORS headers to. A rejection contains no data of the backend.
func setCORSHeaders(r *fasthttp.RequestCtx) {
	origin := r.Request.Header.Peek("Origin")
	if len(origin) == 0 || len(origin) > maxOriginBytes {
		return
	}
	header := &r.Response.Header
	header.SetBytesV("Access-Control-Allow-Origin", origin)
	header.Set("Access-Control-Allow-Credentials", "true")
	header.Set("Access-Control-Expose-Headers",
		"Retry-After, RateLimit, RateLimit-Policy, X-RateLimit-Limit, X-RateLimit-Remaining, X-RateLimit-Reset")
	header.Set("Vary", "Origin")
}

func (h *Handler) answerJSON(r *fasthttp.RequestCtx) {
	status, reply, err := h.config.JSON(cmp.Or(r.RequestBodyStream(), io.Reader(http.NoBody)))
	if err != nil {
		fail(r, status, err.Error())
		return
	}
	r.Success("application/json", reply)
	r.SetStatusCode(status)
}

// refuseUnreadable answers what is not a whole, well-formed request. Its path is not known.
func (h *Handler) refuseUnreadable(r *fasthttp.RequestCtx, err error) {
	status := http.StatusBadRequest
	if _, tooLarge := errors.AsType[*fasthttp.ErrSmallBuffer](err); tooLarge {
		status = http.StatusRequestHeaderFieldsTooLarge
	} else if errors.Is(err, os.ErrDeadlineExceeded) {
		status = http.StatusRequestTimeout
	}
	h.invalid.Inc()
	fail(r, status, http.StatusText(status))
}

// fail replies with a text that no browser takes for anything else. It keeps the headers that are set.
func fail(r *fasthttp.RequestCtx, status int, text string) {
	r.SuccessString("text/plain; charset=utf-8", text+"\n")
	r.Response.Header.Set("X-Content-Type-Options", "nosniff")
	r.SetStatusCode(status)
}

// failForOperator reports a mistake in the configuration. It also logs it, since nginx drops the body.
func (h *Handler) failForOperator(r *fasthttp.RequestCtx, status int, cause error) {
	h.misconfigured.Inc()
	h.logging.Do(func() { slog.Warn("cannot answer a request to --check-addr", "error", cause) })
	fail(r, status, cause.Error())
}

func (h *Handler) check(r *fasthttp.RequestCtx, route route, values []string) {
	room := h.keys.Get().(*[limiter.MaxKeyBytes]byte)
	defer h.keys.Put(room)
	key, err := h.appendKey(room[:0], r, route, values)
	if err != nil {
		h.invalid.Inc()
		fail(r, route.refusal(http.StatusBadRequest), err.Error())
		return
	}
	b := h.config.Limits.Batch()
	defer h.config.Limits.Release(b)
	err = h.execute(b, key)
	status, undecided := errors.AsType[service.StatusError](err)
	switch header := &r.Response.Header; {
	case err == nil && b.Results[0].Allowed:
		h.allowed.Inc()
		setHeaders(header, b)
	case err == nil:
		setHeaders(header, b)
		h.deny(r, route)
	case limiter.Status(status) == limiter.OutOfMemory:
		// As an error, a flood of keys would switch off the limits of a proxy that fails open.
		header.Set("Retry-After", "1")
		h.deny(r, route)
	case undecided && limiter.Status(status) != limiter.TooManyLimiters:
		h.undecided.Inc()
		header.Set("Retry-After", "1")
		fail(r, http.StatusServiceUnavailable, err.Error())
	case errors.Is(err, service.ErrNoPolicy):
		h.failForOperator(r, http.StatusInternalServerError,
			fmt.Errorf("the key has no policy: give it one with RL.ASSIGN %q policy PREFIX", route.prefix+":"))
	default:
		h.failForOperator(r, http.StatusInternalServerError, err)
	}
}

func (h *Handler) deny(r *fasthttp.RequestCtx, route route) {
	h.denied.Inc()
	fail(r, route.refusal(http.StatusTooManyRequests), http.StatusText(http.StatusTooManyRequests))
}

func (h *Handler) execute(b *service.Batch, key []byte) error {
	op := b.Add(limiter.Check)
	op.Key, op.Cost = key, 1
	b.UsePolicy(op, service.PolicyRequest{})
	if err := b.Accept(); err != nil {
		return err
	}
	h.config.Limits.Execute(b)
	return b.Err(0, 1)
}

// setHeaders reports the decision on the batch's one op.
func setHeaders(header *fasthttp.ResponseHeader, b *service.Batch) {
	limits := make([]httplimit.Limit, 0, policy.MaxLimits)
	for d := range b.Details(0) {
		if !d.Shadow() {
			limits = httplimit.AppendDistinct(limits, httplimit.Limit{
				Label: d.Label, Allowed: d.Result.Allowed, Quota: int64(d.Rule.Limit), Window: duration(d.WindowLength()),
				Remaining: int64(d.Result.Remaining), Next: duration(d.Next()),
			})
		}
	}
	r := &b.Results[0]
	verdict := httplimit.Verdict{
		Allowed: r.Allowed, Limit: int64(r.Limit), Remaining: int64(r.Remaining), Wait: duration(r.Wait), Reset: duration(r.Reset),
	}
	for name, value := range httplimit.Headers(verdict, limits) {
		header.Add(name, value)
	}
}

// duration keeps limiter.Never negative, which is how httplimit takes it.
func duration(d limiter.Micros) time.Duration { return time.Duration(d) * time.Microsecond }
