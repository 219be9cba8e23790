// Package httplimit is the HTTP side of a rate limit, which the Go middleware and the HTTP
// gateway share: a request's address, the key of a header's value, and the headers that report a decision.
package httplimit

import (
	"iter"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	// unlimited is the limit that the policy "allow" replies with.
	unlimited = 1_000_000_000_000_000
	// maxInteger is the largest that a Structured Field can hold.
	maxInteger = 999_999_999_999_999
)

// Verdict is the overall decision on a request.
type Verdict struct {
	Allowed          bool
	Limit, Remaining int64
	// Wait is negative in a denial that no wait would end.
	Wait, Reset time.Duration
}

// Limit is one of the limits behind a verdict. Shadow limits are not to be reported.
type Limit struct {
	Label string
	// Allowed says whether this limit alone would have let the request pass.
	Allowed bool
	// Quota is the units allowed in each Window. A Window of 0 is left out of the headers.
	Quota  int64
	Window time.Duration
	// Next is the time until Remaining rises. It is left out if it is negative, which means never.
	Remaining int64
	Next      time.Duration
}

// AppendDistinct appends limit to limits. If its label equals an earlier one, ignoring case, it gets a
// numeric suffix: clients match the two IETF headers by label, and labels may not differ only in case.
func AppendDistinct(limits []Limit, limit Limit) []Limit {
	for slices.ContainsFunc(limits, func(other Limit) bool { return strings.EqualFold(other.Label, limit.Label) }) {
		limit.Label += "#" + strconv.Itoa(len(limits)+1)
	}
	return append(limits, limit)
}

// The names are in net/http's canonical form.
const policyHeader, stateHeader = "Ratelimit-Policy", "Ratelimit"

var headerNames = [...]string{"X-Ratelimit-Limit", "X-Ratelimit-Remaining", "X-Ratelimit-Reset", "Retry-After", policyHeader, stateHeader}

// Headers yields the names and values that report a decision: X-RateLimit-Limit, -Remaining and -Reset,
// Retry-After if it is a denial that a wait would end, and the IETF's RateLimit-Policy and RateLimit
// if there are limits. An unlimited key gets none of them. In a denial, RateLimit has only the limits
// that denied, so that Retry-After is never earlier than a time in it.
func Headers(verdict Verdict, limits []Limit) iter.Seq2[string, string] {
	return func(yield func(name, value string) bool) {
		for i, value := range headerValues(verdict, limits) {
			if value != "" && !yield(headerNames[i], value) {
				return
			}
		}
	}
}

// SetHeaders puts Headers in a response. The IETF's are lists, and keep what an outer limiter
// has put there, but for RateLimit in a denial.
func SetHeaders(header http.Header, verdict Verdict, limits []Limit) {
	if !verdict.Allowed {
		delete(header, stateHeader)
	}
	// One array holds every header's list of one value.
	values := make([]string, 0, len(headerNames))
	for name, value := range Headers(verdict, limits) {
		if (name == policyHeader || name == stateHeader) && len(header[name]) > 0 {
			header[name] = append(header[name], value)
			continue
		}
		values = append(values, value)
		header[name] = slices.Clip(values[len(values)-1:])
	}
}

// headerValues has a value for each of headerNames, which is empty if that is left out. All are cut from one string.
func headerValues(verdict Verdict, limits []Limit) (values [len(headerNames)]string) {
	if verdict.Allowed && verdict.Limit == unlimited && len(limits) == 0 {
		return values
	}
	var ends [len(headerNames) + 1]int
	text := make([]byte, 0, 512)
	for i, n := range [...]int64{verdict.Limit, verdict.Remaining, seconds(verdict.Reset)} {
		text = strconv.AppendInt(text, n, 10)
		ends[i+1] = len(text)
	}
	if !verdict.Allowed && verdict.Wait >= 0 {
		text = strconv.AppendInt(text, seconds(verdict.Wait), 10)
	}
	ends[4] = len(text)
	text = appendPolicies(text, limits)
	ends[5] = len(text)
	text = appendStates(text, verdict, limits)
	ends[6] = len(text)
	all := string(text)
	for i := range values {
		values[i] = all[ends[i]:ends[i+1]]
	}
	return values
}

func appendPolicies(text []byte, limits []Limit) []byte {
	start := len(text)
	for i := range limits {
		limit := &limits[i]
		text = appendParameter(appendItem(text, start, limit.Label), ";q=", limit.Quota)
		if limit.Window > 0 {
			text = appendParameter(text, ";w=", seconds(limit.Window))
		}
	}
	return text
}

// stateParameters names RateLimit's parameters in the IETF's drafts up to 11, and from 12.
// Both pairs are sent, the older first, for clients that parse by position.
var stateParameters = [...]struct{ available, window string }{{";r=", ";t="}, {";a=", ";w="}}

func appendStates(text []byte, verdict Verdict, limits []Limit) []byte {
	start := len(text)
	for i := range limits {
		limit, next := &limits[i], limits[i].Next
		if !verdict.Allowed && limit.Allowed {
			continue
		}
		if !verdict.Allowed && verdict.Wait >= 0 {
			next = min(next, verdict.Wait)
		}
		text = appendItem(text, start, limit.Label)
		for _, names := range stateParameters {
			text = appendParameter(text, names.available, limit.Remaining)
			if next >= 0 {
				text = appendParameter(text, names.window, seconds(next))
			}
		}
	}
	return text
}

// appendItem adds a label to the Structured Field list that begins at start. Such a string holds
// only printable ASCII, so any other byte becomes a question mark.
func appendItem(text []byte, start int, label string) []byte {
	if len(text) > start {
		text = append(text, ',')
	}
	text = append(text, '"')
	for i := range len(label) {
		switch c := label[i]; {
		case c == '"' || c == '\\':
			text = append(text, '\\', c)
		case c < ' ' || c > '~':
			text = append(text, '?')
		default:
			text = append(text, c)
		}
	}
	return append(text, '"')
}

func appendParameter(text []byte, name string, n int64) []byte {
	return strconv.AppendInt(append(text, name...), min(n, maxInteger), 10)
}

// seconds rounds up, so that a caller who waits that long passes.
func seconds(d time.Duration) int64 {
	if d%time.Second > 0 {
		return int64(d/time.Second) + 1
	}
	return int64(d / time.Second)
}
