package httplimit_test

import (
	"net/http"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/limitkv/limitkv/internal/httplimit"
)

func TestRemoteAddress(t *testing.T) {
	for remote, want := range map[string]string{
		"192.0.2.1:4000":               "192.0.2.1",
		"192.0.2.1":                    "192.0.2.1",
		"[::ffff:192.0.2.1]:4000":      "192.0.2.1",
		"[64:ff9b::192.0.2.1]:4000":    "192.0.2.1",
		"[2001:db8:1:2:3:4:5:6]:4000":  "2001:db8:1:2::/64",
		"2001:DB8:1:2:ffff::":          "2001:db8:1:2::/64",
		"[fe80::1%eth0]:4000":          "fe80::/64",
		"[ffff:ffff:ffff:ffff::1]:400": "ffff:ffff:ffff:ffff::/64",
		"@":                            "unknown",
		"":                             "unknown",
	} {
		r := &http.Request{RemoteAddr: remote, Header: http.Header{"X-Forwarded-For": {"203.0.113.9"}}}
		assert.Equal(t, want, httplimit.RemoteAddress(r), remote)
	}
}

func TestForwardedAddress(t *testing.T) {
	var trusted []netip.Prefix
	for _, network := range []string{"10.0.0.0/8", "fd00::/8", "::ffff:172.16.0.0/112"} {
		trusted = append(trusted, netip.MustParsePrefix(network))
	}
	const xff, proxy = "x-forwarded-for", "10.0.0.1:4000"
	for _, c := range []struct {
		story, remote, header string
		lines                 []string
		want                  string
	}{
		{"an untrusted peer", "192.0.2.1:4000", xff, []string{"203.0.113.9"}, "192.0.2.1"},
		{"a peer with no address", "@", xff, []string{"203.0.113.9"}, "unknown"},
		{"no header", proxy, xff, nil, "10.0.0.1"},
		{"one proxy", proxy, xff, []string{"192.0.2.1"}, "192.0.2.1"},
		{"a forged start", proxy, xff, []string{"203.0.113.9, 10.0.0.7, 192.0.2.1"}, "192.0.2.1"},
		{"a forged line", proxy, xff, []string{"203.0.113.9", "192.0.2.1"}, "192.0.2.1"},
		{"a chain of proxies", proxy, xff, []string{"203.0.113.9,192.0.2.1:555, fd00::2", "10.0.0.2"}, "192.0.2.1"},
		{"a caller inside", proxy, xff, []string{"10.0.0.3, 10.0.0.2"}, "10.0.0.3"},
		{"nonsense is not skipped", proxy, xff, []string{"203.0.113.9, unknown"}, "10.0.0.1"},
		{"nor is a gap", proxy, xff, []string{"203.0.113.9,"}, "10.0.0.1"},
		{"nor an empty line", proxy, xff, []string{"203.0.113.9", ""}, "10.0.0.1"},
		{"a mapped proxy", "[::ffff:10.0.0.1]:4000", xff, []string{"::ffff:192.0.2.1"}, "192.0.2.1"},
		{"a mapped network", "172.16.0.1:4000", xff, []string{"2001:db8::1"}, "2001:db8::/64"},
		{"a single address", proxy, "X-Real-IP", []string{"192.0.2.1"}, "192.0.2.1"},
		{"RFC 7239", proxy, "Forwarded", []string{`for=203.0.113.9, proto=https; For="[2001:db8::1]:80", for=10.0.0.2`}, "2001:db8::/64"},
		{"an unclosed quote", proxy, "Forwarded", []string{`for="203.0.113.9, for=192.0.2.1`}, "192.0.2.1"},
		{"a forged host", proxy, "Forwarded", []string{`for=192.0.2.1;host="x;for=203.0.113.9"`}, "10.0.0.1"},
		{"a forged host with a comma", proxy, "Forwarded", []string{`for=192.0.2.1;host="x,for=203.0.113.9"`}, "10.0.0.1"},
		{"and with a quote's cover", proxy, "Forwarded", []string{`for=192.0.2.1;host="x,for=203.0.113.9;y="`}, "10.0.0.1"},
	} {
		r := &http.Request{RemoteAddr: c.remote, Header: http.Header{http.CanonicalHeaderKey(c.header): c.lines}}
		r.Header.Set("True-Client-IP", "203.0.113.9")
		assert.Equal(t, c.want, httplimit.ForwardedAddress(c.header, trusted...)(r), c.story)
	}
}

func TestAddressFromProxy(t *testing.T) {
	for forwarded, want := range map[string]string{"203.0.113.9, 192.0.2.1": "192.0.2.1", "192.0.2.1, 10.0.0.2": "192.0.2.1", "nonsense": "198.51.100.1"} {
		assert.Equal(t, want, httplimit.AddressFromProxy(netip.MustParsePrefix("10.0.0.0/8"))("198.51.100.1:4000", []string{forwarded}), forwarded)
	}
}
