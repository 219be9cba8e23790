package httplimit

import (
	"net/http"
	"net/netip"
	"slices"
	"strings"
)

// RemoteAddress returns the key of the connection's address: "192.0.2.1", or for IPv6 its
// network, "2001:db8::/64", since one subscriber has all of that. It reads no header.
// Connections with no IP address, as on a Unix socket, share the key "unknown".
func RemoteAddress(r *http.Request) string { return addressKey(parseAddress(r.RemoteAddr)) }

// ForwardedAddress is RemoteAddress behind proxies. header is the one that they write:
// X-Forwarded-For, Forwarded, or one with a single address such as X-Real-IP. It is read
// from its end, for as long as the hop that wrote each entry is in a trusted network, so
// nothing that the caller wrote is believed.
func ForwardedAddress(header string, trusted ...netip.Prefix) func(*http.Request) string {
	header = http.CanonicalHeaderKey(header)
	address := forwardedAddress(header, false, trusted)
	return func(r *http.Request) string { return address(r.RemoteAddr, r.Header[header]) }
}

// AddressFromProxy is ForwardedAddress with X-Forwarded-For, for a server whose callers are all
// proxies. The header's last entry is believed even if the connection is from no trusted network.
// The function takes the connection's address and the header's lines.
func AddressFromProxy(trusted ...netip.Prefix) func(remote string, lines []string) string {
	return forwardedAddress("X-Forwarded-For", true, trusted)
}

func forwardedAddress(header string, callerIsProxy bool, trusted []netip.Prefix) func(remote string, lines []string) string {
	trusted = slices.Clone(trusted)
	isTrusted := func(hop netip.Addr) bool {
		mapped := netip.AddrFrom16(hop.As16())
		return hop.IsValid() && slices.ContainsFunc(trusted, func(p netip.Prefix) bool {
			return p.Contains(hop) || p.Addr().Is4In6() && p.Contains(mapped)
		})
	}
	return func(remote string, lines []string) string {
		hop, isProxy := parseAddress(remote), callerIsProxy
		for _, line := range slices.Backward(lines) {
			for comma := len(line); comma >= 0; {
				if !isProxy && !isTrusted(hop) {
					return addressKey(hop)
				}
				line = line[:comma]
				comma = strings.LastIndexByte(line, ',')
				earlier := parseEntry(header, line[comma+1:])
				if !earlier.IsValid() {
					return addressKey(hop)
				}
				hop, isProxy = earlier, false
			}
		}
		return addressKey(hop)
	}
}

func parseEntry(header, entry string) netip.Addr {
	if header == "Forwarded" {
		entry = forwardedFor(entry)
	}
	return parseAddress(strings.TrimSpace(entry))
}

// forwardedFor returns the "for" parameter of one element of a Forwarded header. It gives
// up on an element in which a quoted value holds a separator: a proxy may quote the
// caller's Host, and a Host may look like more parameters.
func forwardedFor(element string) (address string) {
	for parameter := range strings.SplitSeq(element, ";") {
		if strings.Count(parameter, `"`)%2 != 0 {
			return ""
		}
		if name, value, _ := strings.Cut(strings.TrimSpace(parameter), "="); strings.EqualFold(name, "for") {
			address = strings.Trim(value, `"`)
		}
	}
	return address
}

// parseAddress reads an IP address with or without a port. It returns the zero Addr for anything else.
func parseAddress(text string) netip.Addr {
	if bracketed, ok := strings.CutPrefix(text, "["); ok {
		text, _, _ = strings.Cut(bracketed, "]")
	} else if strings.Count(text, ":") == 1 {
		text, _, _ = strings.Cut(text, ":")
	}
	addr, _ := netip.ParseAddr(text)
	return addr.WithZone("").Unmap()
}

// translated is where NAT64 puts the whole IPv4 internet, which would otherwise share one /64.
var translated = netip.MustParsePrefix("64:ff9b::/96")

func addressKey(addr netip.Addr) string {
	switch bytes := addr.As16(); {
	case !addr.IsValid():
		return "unknown"
	case addr.Is4() || translated.Contains(addr):
		return netip.AddrFrom4([4]byte(bytes[12:])).String()
	default:
		var buf [len("ffff:ffff:ffff:ffff::/64")]byte
		return string(netip.PrefixFrom(addr, 64).Masked().AppendTo(buf[:0]))
	}
}
