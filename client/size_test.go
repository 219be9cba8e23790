package client_test

import (
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/redcon"

	"github.com/limitkv/limitkv/client"
)

func countEncodedBytes(command []string) int {
	encoded := redcon.AppendArray(nil, len(command))
	for _, arg := range command {
		encoded = redcon.AppendBulkString(encoded, arg)
	}
	return len(encoded)
}

func TestReset_SizeLimitIncludesFraming(t *testing.T) {
	const maxCommandBytes = 1 << 20
	p := newProxy(t)
	lk := p.client(t, redis.Options{})
	keys := append(slices.Repeat([]string{strings.Repeat("k", 1024)}, 1015), strings.Repeat("k", 10))
	last := &keys[len(keys)-1]
	*last += strings.Repeat("k", maxCommandBytes-countEncodedBytes(append([]string{"del"}, keys...)))
	require.NoError(t, errorOf(lk.Reset(t.Context(), keys...)))
	require.Equal(t, maxCommandBytes, countEncodedBytes(p.seen()[0]))

	*last += "k"
	requireKinds(t, errorOf(lk.Reset(t.Context(), keys...)), client.ErrInvalid)
	// These keys total 640 KiB without framing.
	requireKinds(t, errorOf(lk.Reset(t.Context(), slices.Repeat([]string{"0123456789"}, 65535)...)), client.ErrInvalid)
	require.Len(t, p.seen(), 1, "oversized commands must not be sent")
}

// The server closes the connection on an oversized command, which would be reported as ErrUnavailable.
func TestClient_RejectsOversizedStringsInEveryCall(t *testing.T) {
	p := newProxy(t)
	lk := p.client(t, redis.Options{})
	ctx := t.Context()
	oversized := strings.Repeat("x", 1<<20)
	valid := client.Log(1, time.Hour)
	charges := []client.Charge{valid.For(oversized), client.ByPolicy(oversized), client.ByPolicy("k").WithDefault(oversized)}
	var errs []error
	for _, limit := range []client.Limit{
		{Algorithm: client.Algorithm(oversized), Window: time.Hour},
		client.Calendar(1, client.Period(oversized), ""), client.Calendar(1, client.Day, oversized),
		valid.WithFrom(oversized), valid.WithLabel(oversized),
	} {
		charges = append(charges, limit.For("k"))
		errs = append(errs, lk.SetPolicy(ctx, "p", client.PolicyLimit{Limit: limit}))
	}
	for _, charge := range charges {
		errs = append(errs,
			errorOf(lk.Check(ctx, charge)), errorOf(lk.CheckAll(ctx, valid.For("k"), charge)), errorOf(lk.CheckPartial(ctx, charge)),
			errorOf(lk.CheckDetails(ctx, charge)), errorOf(lk.Peek(ctx, charge)), errorOf(lk.PeekDetails(ctx, charge)),
			errorOf(lk.Reserve(ctx, charge, time.Hour)), errorOf(lk.Settle(ctx, "id", charge)), errorOf(lk.Adjust(ctx, charge, 1)),
			errorOf(lk.Clear(ctx, charge)), errorOf(lk.ClearLabel(ctx, charge, "label")), lk.Wait(ctx, charge))
	}
	network := netip.MustParsePrefix("192.0.2.0/24")
	for _, scope := range []client.Scope{client.Key(oversized), client.Prefix(oversized), client.CIDR(oversized, network)} {
		errs = append(errs,
			lk.Assign(ctx, client.Assignment{Scope: scope, Policy: "p"}), errorOf(lk.Unassign(ctx, scope)),
			errorOf(lk.UnassignTemporary(ctx, scope)), lk.Ban(ctx, client.Ban{Scope: scope}), errorOf(lk.Unban(ctx, scope)))
	}
	lease := client.Lease{Key: "k", Limit: 1, TTL: time.Hour, Cost: 1, ID: oversized}
	errs = append(errs,
		errorOf(lk.Acquire(ctx, lease)), errorOf(lk.Release(ctx, lease)), errorOf(lk.CheckOnce(ctx, oversized, time.Hour, valid.For("k"))),
		errorOf(lk.ClearLabel(ctx, client.ByPolicy("k"), oversized)), errorOf(lk.AdjustLabel(ctx, client.ByPolicy("k"), oversized, 1)),
		lk.SetPolicy(ctx, oversized, valid.Labelled("label")), errorOf(lk.Policy(ctx, oversized)), errorOf(lk.DeletePolicy(ctx, oversized)),
		lk.Assign(ctx, client.Assignment{Scope: client.Key("k"), Policy: oversized}),
		lk.Assign(ctx, client.Assignment{Scope: client.Key("k"), Policy: "p", From: oversized}),
		lk.Assign(ctx, client.Assignment{Scope: client.Key("k"), Policy: "p", Overrides: []client.Override{{Label: oversized}}}),
		errorOf(lk.Assignments(ctx, oversized, "")), errorOf(lk.Assignments(ctx, "", oversized)))
	for i, err := range errs {
		require.ErrorIs(t, err, client.ErrInvalid, "call %d", i)
	}
	require.Empty(t, p.seen(), "oversized commands must not be sent")
}
