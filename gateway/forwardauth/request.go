package forwardauth

import (
	"fmt"

	"github.com/valyala/fasthttp"

	"github.com/limitkv/limitkv/internal/httplimit"
)

// headers has the values, line by line, of those of a request's headers that decide its answer.
type headers struct {
	authorization, password []string
	// key has the values of the route's header, or of X-Forwarded-For.
	key []string
}

// readHeaders goes by the lines as they were sent. fasthttp's lookups hide that some are repeated.
func readHeaders(r *fasthttp.RequestCtx, route route) (h headers) {
	keyHeader := route.header
	if keyHeader == "" {
		keyHeader = "X-Forwarded-For"
	}
	for name, value := range r.Request.Header.AllInOrder() {
		switch string(name) {
		case "Authorization":
			h.authorization = append(h.authorization, string(value))
		case "X-Limitkv-Password":
			h.password = append(h.password, string(value))
		}
		if string(name) == keyHeader {
			h.key = append(h.key, string(value))
		}
	}
	return h
}

func (h *Handler) appendKey(key []byte, r *fasthttp.RequestCtx, route route, values []string) ([]byte, error) {
	key = append(append(key, route.prefix...), ':')
	if route.header == "" {
		return append(append(key, "ip:"...), h.address(r.RemoteAddr().String(), values)...), nil
	}
	if len(values) != 1 || values[0] == "" {
		return nil, fmt.Errorf("the request needs exactly one %s header", route.header)
	}
	return httplimit.AppendHeaderKey(key, route.header, values[0]), nil
}
