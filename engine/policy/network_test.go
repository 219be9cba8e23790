package policy

import (
	"bytes"
	"fmt"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine/limiter"
)

func newNetworkBan(network string, duration limiter.Micros) *Change {
	return &Change{Verb: Ban, Key: []byte("ip:"), Prefix: true, Network: netip.MustParsePrefix(network), For: duration}
}

func TestNetwork_MaxSubnetsCountsUnexpiredEntries(t *testing.T) {
	c := NewCatalog()
	for i := range MaxSubnets {
		apply(t, c, newNetworkBan(fmt.Sprintf("2001:db8::%x/128", i), limiter.Hour+limiter.Micros(i)))
	}
	extra := newNetworkBan("2001:db8::ffff/128", 0)
	require.ErrorContains(t, c.Check(extra, start), "use CIDR 2001:db8::/64")
	require.NoError(t, c.Check(extra, start+limiter.Hour), "the first ban has expired")
	require.NoError(t, c.Check(newNetworkBan("2001:db8::1/128", 0), start), "a ban is replaced")
	require.NoError(t, c.Check(newNetworkBan("2001:db8:0:1::1/128", 0), start), "the ban is in another /64")
	require.Equal(t, limiter.Hour+MaxSubnets-1, c.Ban([]byte("ip:2001:db8::/64"), start).Left)

	c.Sweep(start + 2*limiter.Hour)
	require.Zero(t, c.bans.subnets.size.Load())
	require.Nil(t, c.bans.networkShapes.Load())
}

func TestNetwork_AddressSpellings(t *testing.T) {
	c := NewCatalog()
	apply(t, c, newNetworkBan("fe80::1/128", 0))
	apply(t, c, newNetworkBan("192.0.2.0/24", 0))
	for suffix, expectedBanned := range map[string]bool{
		"FE80:0::1": true, "fe80::1%eth0": true, "fe80%3A%3A1": true, "fe80::/64": true, "fe80::2/64": true,
		"fe80::2%eth0": false, "fe80::1%": false, "fe80::/63": false, "fe80::/640": false, "fe80::1%eth0:login": false,
		"::ffff:192.0.2.1": true, "::ffff:c000:201": true, "192.0.2.1%eth0": false, "192.0.2.1/64": false, "192.0.2.1:80": false,
	} {
		require.Equal(t, expectedBanned, c.Ban([]byte("ip:"+suffix), start).Left != 0, "suffix %s", suffix)
	}
}

func TestNetwork_LookupsDoNotAllocate(t *testing.T) {
	c := NewCatalog()
	for _, network := range []string{"198.51.100.0/24", "2001:db8::/32", "2001:db8::1/128"} {
		change := newNetworkBan(network, 0)
		apply(t, c, change)
		change.Verb = Assign
		change.Policy.Name = Allow
		apply(t, c, change)
	}
	// This key prefix ends within the addresses of the keys below.
	apply(t, c, &Change{Verb: Ban, Key: []byte("a:ip:"), Prefix: true, Network: netip.MustParsePrefix("10.0.0.0/8")})
	keys := bytes.Fields([]byte("ip:198.51.100.7 ip:2001:db8::/64 ip:192.0.2.1 ip:10.0.0.1 ip:fe80::1%eth0 ip:unknown id:12345 id:org%3A7"))
	var plan Plan
	policies := make([]*Policy, len(keys))
	require.Zero(t, testing.AllocsPerRun(10, func() {
		for _, key := range keys {
			c.Ban(key, start)
			c.Plan(key, start, &plan)
		}
		c.PlainPolicies(keys, start, policies, nil)
	}))
}
