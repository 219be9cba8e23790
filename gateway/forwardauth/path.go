package forwardauth

import (
	"net/http"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// maxPrefixBytes leaves most of a key for a header's value.
const maxPrefixBytes = 256

// route is what a path asks for.
type route struct {
	// forNginx is set under /auth. nginx takes only 401 and 403 as refusals, and turns the rest into 500.
	forNginx bool
	prefix   string
	// header is the canonical name of the header that has the key, or empty for the caller's address.
	header string
}

// parseRoute reads /check/PREFIX/ip or /check/PREFIX/header/NAME, or the same under /auth.
func parseRoute(path string) (r route, ok bool) {
	rest, found := strings.CutPrefix(path, "/check/")
	if !found {
		rest, r.forNginx = strings.CutPrefix(path, "/auth/")
	}
	r.prefix, rest, _ = strings.Cut(rest, "/")
	if !found && !r.forNginx || r.prefix == "" || len(r.prefix) > maxPrefixBytes {
		return route{}, false
	}
	if rest == "ip" {
		return r, true
	}
	name, found := strings.CutPrefix(rest, "header/")
	if !found || !httpguts.ValidHeaderFieldName(name) {
		return route{}, false
	}
	r.header = http.CanonicalHeaderKey(name)
	return r, true
}

// refusal returns the status that makes the route's proxy turn its caller away.
func (r route) refusal(status int) int {
	if r.forNginx {
		return http.StatusForbidden
	}
	return status
}
