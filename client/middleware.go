package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/limitkv/limitkv/internal/httplimit"
)

// FailureMode is what becomes of a request while the server is unavailable.
type FailureMode int

const (
	// FailOpen serves it, unlimited.
	FailOpen FailureMode = iota + 1
	// FailClosed refuses it with 503.
	FailClosed
)

// DefaultTimeout is long enough for a cluster's commit, and too short for its election.
const DefaultTimeout = 250 * time.Millisecond

// MiddlewareOptions needs WhenUnavailable, and at least one of Policy, Limits and Charges.
type MiddlewareOptions struct {
	// Key says who a request is from. The default is RemoteAddress. A request whose key
	// is empty or too long is refused with 400.
	Key KeyFunc
	// KeyHeader, instead of Key, names the request header whose value is the key. The value is encoded
	// by HeaderKey, so the middleware and a proxy with the same prefix share a quota. A request in
	// which the header is missing, empty or repeated is refused with 400.
	KeyHeader string
	// Prefix goes before each key, and so gives the middleware limiters of its own. A second
	// middleware without one is an error if it could share a limiter with the first.
	Prefix string
	// Shared allows that, as when a middleware is rebuilt with new figures to replace another.
	Shared bool
	// Policy charges one unit to the policy that the request's key is assigned. DefaultPolicy is
	// for keys that have none, whose requests are otherwise refused with 500.
	Policy        bool
	DefaultPolicy string
	// Limits are each charged one unit under the request's key.
	Limits []Limit
	// Charges chooses more for each request, given its prefixed key: a tier, a cost, a
	// global limit. All are made or none. A request with no charge at all is served.
	Charges func(r *http.Request, key string) []Charge
	// Counts, if set, says whether a response counts, as only a failed login might. Every request is
	// charged first, and those that do not count are given back. That is not possible for Leaky and
	// Global limits, nor once Keep has passed. The default is DefaultKeep.
	Counts func(r *http.Request, status int) bool
	Keep   time.Duration

	// WhenUnavailable has no default. It applies to ErrUnavailable alone: on every other
	// error the request is refused.
	WhenUnavailable FailureMode
	// Timeout bounds the check, whatever go-redis's options are. The default is DefaultTimeout.
	Timeout time.Duration

	// Refuse writes the status and body of a refusal, whose headers are already set. The
	// default is the status's text.
	Refuse func(w http.ResponseWriter, r *http.Request, status int)
	// OnError is told of each failed check, served or not. The default logs with
	// log/slog, at most once in ten seconds.
	OnError func(r *http.Request, err error)
}

// Middleware returns a function that puts a handler behind limits.
func (c *Client) Middleware(options MiddlewareOptions) (func(http.Handler) http.Handler, error) {
	if err := options.validate(); err != nil {
		return nil, err
	}
	m := &middleware{MiddlewareOptions: options, client: c}
	m.Limits, m.Timeout = slices.Clone(m.Limits), cmp.Or(m.Timeout, DefaultTimeout)
	m.timeouts.length, m.idKeep = m.Timeout, c.timing.keepFor(m.Timeout)
	if m.Counts != nil {
		m.idKeep = max(m.idKeep, cmp.Or(m.Keep, DefaultKeep))
	}
	for i := range m.Limits {
		m.Limits[i].Label = m.Limits[i].label()
	}
	if err := c.claimLimiters(&m.MiddlewareOptions); err != nil {
		return nil, err
	}
	if m.Key == nil {
		m.Key = RemoteAddress
	}
	if m.Refuse == nil {
		m.Refuse = func(w http.ResponseWriter, _ *http.Request, status int) {
			http.Error(w, http.StatusText(status), status)
		}
	}
	if m.OnError == nil {
		m.OnError = m.logError
	}
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			status, paid := m.admit(w.Header(), r)
			switch {
			case status != http.StatusOK:
				m.Refuse(w, r, status)
			case paid.id != "":
				m.serveAndCount(next, w, r, paid)
			default:
				next.ServeHTTP(w, r)
			}
		})
	}, nil
}

func (o *MiddlewareOptions) validate() error {
	switch {
	case o.WhenUnavailable != FailOpen && o.WhenUnavailable != FailClosed:
		return invalid("set WhenUnavailable to FailOpen or FailClosed")
	case len(o.Limits) == 0 && o.Charges == nil && !o.Policy:
		return invalid("set Policy, Limits or Charges")
	case o.DefaultPolicy != "" && !o.Policy:
		return invalid("DefaultPolicy needs Policy")
	case o.Key != nil && o.KeyHeader != "":
		return invalid("set Key or KeyHeader, not both")
	case o.Timeout < 0:
		return invalid("Timeout is negative")
	case o.Keep < 0 || o.Keep > maxKeep:
		return invalid("Keep is negative, or more than a day")
	case len(o.Limits) > maxCharges:
		return invalid(fmt.Sprintf("a request takes at most %d Limits", maxCharges))
	case len(o.Prefix) >= maxKeyBytes:
		return invalid(fmt.Sprintf("Prefix leaves no room for a key, which is at most %d bytes with it", maxKeyBytes))
	}
	for i := range o.Limits {
		if err := o.Limits[i].validate(); err != nil {
			return err
		}
		if err := o.Limits[i].canBeGivenBack(); err != nil && o.Counts != nil {
			return err
		}
	}
	return validateName(o.DefaultPolicy)
}

type middleware struct {
	MiddlewareOptions
	client   *Client
	timeouts timeouts
	// idKeep is the KEEP of each check.
	idKeep time.Duration
	// pulses has a *pulse for each result of client.shard.
	pulses sync.Map
	// quietUntil is the uptime before which logError says nothing.
	quietUntil atomic.Int64
}

// usualCharges is how many charges of a request stay on the stack.
const usualCharges = 2

// admit sets the headers of a response, and returns the status of its refusal, or 200. The receipt
// is set if the request's charges may have to be given back.
func (m *middleware) admit(header http.Header, r *http.Request) (status int, paid receipt) {
	charges, err := m.appendCharges(make([]Charge, 0, usualCharges), r)
	if err != nil {
		return m.fail(header, r, err), paid
	}
	if len(charges) == 0 {
		return http.StatusOK, paid
	}
	k := m.client.newCheck("", m.idKeep)
	k.pulse = m.pulseOf(charges[0].key)
	result, err := m.check(m.timeouts.start(r.Context()), header, k, charges)
	switch {
	case err != nil && k.pulse.queued(k.id, err):
		return m.fail(header, r, ErrOverloaded), paid
	case err != nil:
		return m.fail(header, r, err), paid
	case !result.Allowed:
		return http.StatusTooManyRequests, paid
	case m.Counts != nil:
		paid = newReceipt(k, charges)
	}
	if result.Wait > 0 {
		if err := sleep(r.Context(), result.Wait); err != nil {
			return http.StatusServiceUnavailable, paid // Hanging up is no way to jump a leaky bucket's queue.
		}
	}
	return http.StatusOK, paid
}

// buildKey returns the request's key with the prefix, or ErrInvalidKey if the request has no key.
func (m *middleware) buildKey(r *http.Request) (string, error) {
	if m.KeyHeader == "" {
		key := m.Key(r)
		if key == "" {
			return "", ErrInvalidKey
		}
		return m.Prefix + key, nil
	}
	values := r.Header.Values(m.KeyHeader)
	if strings.EqualFold(m.KeyHeader, "Host") {
		values = []string{r.Host} // net/http removes Host from r.Header.
	}
	if len(values) != 1 || values[0] == "" {
		return "", ErrInvalidKey
	}
	return HeaderKey(m.Prefix, m.KeyHeader, values[0]), nil
}

func (m *middleware) appendCharges(charges []Charge, r *http.Request) ([]Charge, error) {
	key, err := m.buildKey(r)
	if err != nil {
		return nil, err
	}
	if m.Policy {
		charges = append(charges, ByPolicy(key).WithDefault(m.DefaultPolicy))
	}
	for i := range m.Limits {
		charges = append(charges, m.Limits[i].For(key))
	}
	if m.Charges != nil {
		charges = append(charges, m.Charges(r, key)...)
	}
	if m.Counts != nil {
		for i := range charges {
			if err := charges[i].limit.canBeGivenBack(); err != nil {
				return nil, err
			}
		}
	}
	return charges, nil
}

// check makes the charges, and sets the headers if they were decided.
func (m *middleware) check(ctx context.Context, header http.Header, k *check, charges []Charge) (result Result, err error) {
	reports := make([]httplimit.Limit, 0, usualCharges)
	switch {
	case slices.ContainsFunc(charges, func(c Charge) bool { return c.byPolicy }):
		var details Details
		details, err = m.client.details(ctx, k, charges)
		result, reports = details.Result, appendDetailedReports(reports, details.Limits, charges)
	case len(charges) == 1:
		result, err = m.client.verdict(ctx, k, charges)
		reports = appendReport(reports, &charges[0].limit, result)
	default:
		var results MultiResult
		results, err = m.client.verdicts(ctx, k, charges)
		result = results.Result
		for i, each := range results.Each {
			reports = appendReport(reports, &charges[i].limit, each)
		}
	}
	if err == nil {
		httplimit.SetHeaders(header, httplimit.Verdict(result), reports)
	}
	return result, err
}

func (m *middleware) pulseOf(key string) *pulse {
	shard := m.client.shard(key)
	p, ok := m.pulses.Load(shard)
	if !ok {
		p, _ = m.pulses.LoadOrStore(shard, &pulse{prompt: m.Timeout / 2})
	}
	return p.(*pulse)
}

func (m *middleware) fail(header http.Header, r *http.Request, err error) int {
	m.OnError(r, err)
	switch unavailable := errors.Is(err, ErrUnavailable); {
	case unavailable && m.WhenUnavailable == FailOpen:
		return http.StatusOK
	case unavailable, errors.Is(err, ErrOutOfMemory), errors.Is(err, ErrOverloaded):
		header.Set("Retry-After", "1")
		return http.StatusServiceUnavailable
	case errors.Is(err, ErrInvalidKey):
		return http.StatusBadRequest
	}
	return http.StatusInternalServerError
}

func (m *middleware) logError(r *http.Request, err error) {
	if errors.Is(err, ErrInvalidKey) {
		return // It is the caller's mistake, and would crowd out the news of an outage.
	}
	now, quiet := uptime(), m.quietUntil.Load()
	if int64(now) >= quiet && m.quietUntil.CompareAndSwap(quiet, int64(now+10*time.Second)) {
		slog.WarnContext(r.Context(), "rate limit check failed", "error", err)
	}
}
