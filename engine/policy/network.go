package policy

import (
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"unsafe"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/wire"
)

// A CIDR entry covers each key that is the entry's key prefix followed by an address in the entry's network. Its
// name in a keyMap is the key prefix followed by an encodedNetwork.
//
// A lookup parses the end of the key, and probes the map once for each distinct networkShape. Gateways key an IPv6
// caller by its /64, and such a key is also covered by the longer networks within that /64. Their names cannot be
// derived from the key, so keyMap.subnets lists them under the name of the /64.

const (
	// MaxNetworkPrefixBytes is the longest key prefix of a CIDR entry. It lets a lookup build names on the stack.
	MaxNetworkPrefixBytes = 256
	// MaxSubnets is the maximum number of assigned networks, and of banned ones, within one IPv6 /64 under one key
	// prefix. A lookup of the /64's key reads all of them.
	MaxSubnets = 64

	// gatewayIPv6Bits is the length of the network in a gateway's key for an IPv6 caller.
	gatewayIPv6Bits = 64
	// mappedIPv4Bits is the length of ::ffff:0:0/96, which holds the IPv4-mapped addresses.
	mappedIPv4Bits      = 96
	encodedNetworkBytes = 17
)

// encodedNetwork is a network's address in 16 bytes, and then its length. An IPv4 network is IPv4-mapped.
type encodedNetwork [encodedNetworkBytes]byte

func encodeNetwork(network netip.Prefix) (encoded encodedNetwork) {
	*(*[16]byte)(encoded[:]) = network.Addr().As16()
	encoded[16] = byte(network.Bits() + 128 - network.Addr().BitLen())
	return encoded
}

// decode returns the zero Prefix if e is nil or its length is out of range.
func (e *encodedNetwork) decode() netip.Prefix {
	if e == nil || e[16] > 128 {
		return netip.Prefix{}
	}
	return unmapNetwork(netip.PrefixFrom(netip.AddrFrom16([16]byte(e[:])), int(e[16])))
}

func unmapNetwork(network netip.Prefix) netip.Prefix {
	if network.Addr().Is4In6() && network.Bits() >= mappedIPv4Bits {
		return netip.PrefixFrom(network.Addr().Unmap(), network.Bits()-mappedIPv4Bits)
	}
	return network
}

// ParseNetwork parses a network, or an address as the network of that one address. The result is canonical: its host
// bits are zero, and an IPv4-mapped network is IPv4.
func ParseNetwork(text string) (network netip.Prefix, ok bool) {
	if strings.Contains(text, "/") {
		network, _ = netip.ParsePrefix(text) // A failure returns the zero Prefix.
	} else if address, err := netip.ParseAddr(text); err == nil && address.Zone() == "" {
		network = netip.PrefixFrom(address, address.BitLen())
	}
	return unmapNetwork(network).Masked(), network.IsValid()
}

// parseKeyAddress parses the end of a key as an address or an IPv6 /64, and otherwise returns the zero Prefix. It
// ignores the zone of an IPv6 address, as the gateways do.
func parseKeyAddress(suffix []byte) netip.Prefix {
	// A failure in netip allocates, so keys that are clearly not addresses are filtered out first.
	length, separatorCount := scanAddress(suffix)
	text, rest := suffix[:length], suffix[length:]
	isNetwork := string(rest) == "/64"
	// A delimiter after the zone starts another part of the key.
	hasZone := len(rest) > 1 && rest[0] == '%' && !bytes.ContainsAny(rest[1:], zoneDelimiters)
	if separatorCount < 2 || len(rest) > 0 && !isNetwork && !hasZone {
		return netip.Prefix{}
	}
	if bytes.IndexByte(text, '%') >= 0 {
		text = bytes.ReplaceAll(text, []byte(escapedColon), []byte(":")) // Only this spelling allocates.
	}
	// Only the error, which is discarded, retains the string.
	address, err := netip.ParseAddr(unsafe.String(&text[0], len(text)))
	switch {
	case err != nil || hasZone && address.Is4():
		return netip.Prefix{}
	case isNetwork:
		return netip.PrefixFrom(address, gatewayIPv6Bits).Masked()
	}
	return unmapNetwork(netip.PrefixFrom(address, address.BitLen()))
}

const (
	// escapedColon is how Envoy's keys spell the colons of an IPv6 address.
	escapedColon   = "%3A"
	zoneDelimiters = ":/%"
)

// scanAddress returns the length of the run of hexadecimal digits, dots and colons that text starts with, and the
// number of dots and colons in it. It stops at a length that no address has.
func scanAddress(text []byte) (length, separatorCount int) {
	const maxLength = 2 * len("ffff:ffff:ffff:ffff:ffff:ffff:255.255.255.255")
	for ; length < min(len(text), maxLength); length++ {
		switch c := text[length]; {
		case c == '.' || c == ':' || c == '%' && bytes.HasPrefix(text[length:], []byte(escapedColon)):
			separatorCount++
		case c-'0' > 9 && (c|0x20)-'a' > 5:
			return length, separatorCount
		}
	}
	return length, separatorCount
}

// networkNameBuffer holds the name of a CIDR entry.
type networkNameBuffer [MaxNetworkPrefixBytes + encodedNetworkBytes]byte

// buildName returns a name that is valid until the next call.
func (b *networkNameBuffer) buildName(keyPrefix []byte, network encodedNetwork) name {
	length := copy(b[:], keyPrefix)
	length += copy(b[length:], network[:])
	return name{key: b[:length], prefix: true, network: true}
}

// split returns the key or key prefix of n, and its network or nil. Both point into n.
func (n name) split() (key []byte, network *encodedNetwork) {
	if !n.network {
		return n.key, nil
	}
	length := len(n.key) - encodedNetworkBytes
	return n.key[:length:length], (*encodedNetwork)(n.key[length:])
}

// networkShape is what a lookup needs to derive the name of a CIDR entry from a key.
type networkShape struct {
	keyPrefixBytes, bits int
	isIPv4               bool
	// lastByte ends the key prefix. It stops a lookup from parsing a key at the offset of an unrelated key prefix.
	lastByte byte
}

func getNetworkShape(keyPrefix []byte, network netip.Prefix) networkShape {
	return networkShape{len(keyPrefix), network.Bits(), network.Addr().Is4(), getLastByte(keyPrefix)}
}

// getLastByte returns 0 for an empty keyPrefix.
func getLastByte(keyPrefix []byte) byte {
	if len(keyPrefix) == 0 {
		return 0
	}
	return keyPrefix[len(keyPrefix)-1]
}

// countNetwork records that the CIDR entry n has gained (delta 1) or lost (delta -1) a value.
func (m *keyMap) countNetwork(n name, delta int32) {
	keyPrefix, encoded := n.split()
	shape := getNetworkShape(keyPrefix, encoded.decode())
	shapeCount := len(m.networksByShape)
	m.networksByShape[shape] += delta
	if m.networksByShape[shape] == 0 {
		delete(m.networksByShape, shape)
	}
	switch len(m.networksByShape) {
	case shapeCount:
	case 0:
		m.networkShapes.Store(nil)
	default:
		m.networkShapes.Store(new(slices.SortedFunc(maps.Keys(m.networksByShape), func(a, b networkShape) int {
			return cmp.Or(b.bits-a.bits, b.keyPrefixBytes-a.keyPrefixBytes)
		})))
	}
}

// entry is a name and its value. Both point into a table's arena, and are immutable.
type entry struct {
	name  name
	value []byte
}

// typicalNetworkMatches is the capacity of a lookup's stack buffer. A key that more networks cover allocates.
const typicalNetworkMatches = 4

// appendEntry appends the entry of n, if n has a value.
func (m *keyMap) appendEntry(dst []entry, n name) []entry {
	hash := m.hash(n)
	t := m.shard(hash).Load()
	if _, offset := t.find(hash, n); offset != 0 {
		if stored, value := t.record(offset); len(value) > 0 {
			return append(dst, entry{stored, value})
		}
	}
	return dst
}

// appendNetworks appends the CIDR entries that cover key: the longest network first, then the longest key prefix,
// then the lowest address.
func (m *keyMap) appendNetworks(dst []entry, key []byte) []entry {
	shapes := m.networkShapes.Load()
	if shapes == nil {
		return dst
	}
	var buffer networkNameBuffer
	// parsed caches parseKeyAddress by the length of the suffix.
	var parsed [4]struct {
		suffixBytes int
		address     netip.Prefix
	}
	for _, shape := range *shapes {
		if shape.keyPrefixBytes >= len(key) || getLastByte(key[:shape.keyPrefixBytes]) != shape.lastByte {
			continue
		}
		keyPrefix, suffix := key[:shape.keyPrefixBytes], key[shape.keyPrefixBytes:]
		cached := &parsed[len(suffix)%len(parsed)]
		if cached.suffixBytes != len(suffix) {
			cached.suffixBytes = len(suffix)
			cached.address = parseKeyAddress(suffix)
		}
		switch address := cached.address; {
		case !address.IsValid() || address.Addr().Is4() != shape.isIPv4:
		case shape.bits <= address.Bits():
			network := netip.PrefixFrom(address.Addr(), shape.bits).Masked()
			dst = m.appendEntry(dst, buffer.buildName(keyPrefix, encodeNetwork(network)))
		default:
			list := readSubnets(m.subnets.get(buffer.buildName(keyPrefix, encodeNetwork(address))))
			for ; len(list) > 0; list = list[encodedNetworkBytes:] {
				if subnet := encodedNetwork(list); int(subnet[16]) == shape.bits {
					dst = m.appendEntry(dst, buffer.buildName(keyPrefix, subnet))
				}
			}
		}
	}
	return dst
}

// findSupernets returns the entries with keyPrefix whose network is or contains network, the longest first.
func (m *keyMap) findSupernets(keyPrefix []byte, network netip.Prefix) (entries []entry) {
	var buffer networkNameBuffer
	for bits := network.Bits(); bits >= 0; bits-- {
		supernet := netip.PrefixFrom(network.Addr(), bits).Masked()
		if m.networksByShape[getNetworkShape(keyPrefix, supernet)] > 0 {
			entries = m.appendEntry(entries, buffer.buildName(keyPrefix, encodeNetwork(supernet)))
		}
	}
	return entries
}

// A value in keyMap.subnets is the time at which its last subnet expires, or 0 if one is permanent, and then each
// encodedNetwork in ascending order. It may still list subnets that have expired.

func readSubnets(value []byte) (list []byte) {
	r := wire.NewReader(value)
	r.Uint(uint64(neverExpires))
	return r.Rest()
}

// isSubnet reports whether network is a part of an IPv6 /64.
func isSubnet(network netip.Prefix) bool { return network.Bits() > gatewayIPv6Bits }

func getEnclosing64(subnet netip.Prefix) netip.Prefix {
	return netip.PrefixFrom(subnet.Addr(), gatewayIPv6Bits).Masked()
}

// findSiblings returns the other subnets in the /64 of subnet that have not expired at now, and their last expiry.
func (m *keyMap) findSiblings(
	keyPrefix []byte, subnet netip.Prefix, now limiter.Micros,
) (siblings []encodedNetwork, lastExpiry limiter.Micros) {
	var buffer networkNameBuffer
	list := readSubnets(m.subnets.get(buffer.buildName(keyPrefix, encodeNetwork(getEnclosing64(subnet)))))
	for ; len(list) > 0; list = list[encodedNetworkBytes:] {
		sibling := encodedNetwork(list)
		if expiry := m.getExpiry(m.get(buffer.buildName(keyPrefix, sibling))); expiry > now && sibling != encodeNetwork(subnet) {
			siblings = append(siblings, sibling)
			lastExpiry = max(lastExpiry, expiry)
		}
	}
	return siblings, lastExpiry
}

// checkSubnetCount returns an error if change would exceed MaxSubnets.
func (m *keyMap) checkSubnetCount(change *Change, now limiter.Micros) error {
	if !isSubnet(change.Network) {
		return nil
	}
	if siblings, _ := m.findSiblings(change.Key, change.Network, now); len(siblings) >= MaxSubnets {
		return fmt.Errorf("%s already has the maximum of %d longer networks: use CIDR %[1]s instead", getEnclosing64(change.Network), MaxSubnets)
	}
	return nil
}

// store sets the value of the scope of change, or deletes it if value is empty, and updates m.subnets.
func (m *keyMap) store(change *Change, value []byte, now limiter.Micros) {
	m.put(change.getName(), value, now-grace)
	if !isSubnet(change.Network) {
		return
	}
	subnets, lastExpiry := m.findSiblings(change.Key, change.Network, now)
	if len(value) > 0 {
		subnets = append(subnets, encodeNetwork(change.Network))
		lastExpiry = max(lastExpiry, m.getExpiry(value))
	}
	if lastExpiry == neverExpires {
		lastExpiry = 0
	}
	var list []byte
	if len(subnets) > 0 {
		list = wire.AppendUint(list, lastExpiry)
	}
	slices.SortFunc(subnets, func(a, b encodedNetwork) int { return bytes.Compare(a[:], b[:]) })
	for _, subnet := range subnets {
		list = append(list, subnet[:]...)
	}
	var buffer networkNameBuffer
	m.subnets.put(buffer.buildName(change.Key, encodeNetwork(getEnclosing64(change.Network))), list, now-grace)
}
