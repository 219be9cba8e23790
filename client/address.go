package client

import (
	"net/http"
	"net/netip"

	"github.com/limitkv/limitkv/internal/httplimit"
)

// KeyFunc says who a request is from.
type KeyFunc func(*http.Request) string

// RemoteAddress is the KeyFunc of the connection's address: "192.0.2.1", or for IPv6 its
// network, "2001:db8::/64", since one subscriber has all of that. It reads no header.
// Connections with no IP address, as on a Unix socket, share the key "unknown".
func RemoteAddress(r *http.Request) string { return httplimit.RemoteAddress(r) }

// ForwardedAddress is RemoteAddress behind proxies. header is the one that they write:
// X-Forwarded-For, Forwarded, or one with a single address such as X-Real-IP. It is read
// from its end, for as long as the hop that wrote each entry is in a trusted network, so
// nothing that the caller wrote is believed.
func ForwardedAddress(header string, trusted ...netip.Prefix) KeyFunc {
	return httplimit.ForwardedAddress(header, trusted...)
}

// HeaderKey returns the key that a proxy's check of /check/PREFIX/header/NAME uses for a header's
// value. prefix includes its colon: HeaderKey("api:", "X-Api-Key", "org:7") is "api:org%3A7".
// Use it to assign, ban or inspect such a key. MiddlewareOptions.KeyHeader applies the same encoding.
func HeaderKey(prefix, name, value string) string {
	return string(httplimit.AppendHeaderKey([]byte(prefix), name, value))
}
