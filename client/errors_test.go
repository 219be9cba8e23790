package client_test

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/client"
	"github.com/limitkv/limitkv/tests/testbed"
)

// requireKinds checks which of the package's errors err is, and that it is no other.
func requireKinds(t *testing.T, err error, want ...error) {
	t.Helper()
	var got []error
	for _, kind := range []error{
		client.ErrInvalid, client.ErrInvalidKey, client.ErrCrossShard, client.ErrUnknownID, client.ErrNoPolicy, client.ErrAuth, client.ErrOutOfMemory,
		client.ErrUnavailable, client.ErrNoLeader, client.ErrDisk, client.ErrUncertain, client.ErrNever, client.ErrOverloaded,
	} {
		if errors.Is(err, kind) {
			got = append(got, kind)
		}
	}
	require.Error(t, err)
	require.ElementsMatch(t, want, got, "kinds of %q", err)
}

func errorOf[T any](_ T, err error) error { return err }

func TestBadCallsAreRefusedUnsent(t *testing.T) {
	p := newProxy(t)
	ctx, lk, limit, huge := t.Context(), p.client(t, redis.Options{}), client.Log(1, time.Hour), strings.Repeat("x", 1<<20)
	for _, key := range []string{"", huge[:1025]} {
		for _, err := range []error{
			errorOf(lk.Check(ctx, limit.For(key))),
			errorOf(lk.CheckAll(ctx, limit.For("k"), limit.For(key))),
			errorOf(lk.Peek(ctx, limit.For(key))),
			errorOf(lk.Settle(ctx, "id", limit.For(key))),
			errorOf(lk.Reset(ctx, "k", key)),
			errorOf(lk.Acquire(ctx, client.NewLease(key, 1, time.Hour))),
			errorOf(lk.Release(ctx, client.NewLease(key, 1, time.Hour))),
			errorOf(lk.Throttle(ctx, key, 1, 1, time.Hour, 1)),
			errorOf(lk.Inspect(ctx, key)),
		} {
			requireKinds(t, err, client.ErrInvalidKey, client.ErrInvalid)
		}
	}
	for _, err := range []error{
		errorOf(lk.CheckAll(ctx)),
		errorOf(lk.CheckAll(ctx, make([]client.Charge, 33)...)),
		errorOf(lk.Check(ctx, client.Limit{}.For("k"))),
		errorOf(lk.Check(ctx, client.Token(1, 0).For("k"))),
		errorOf(lk.Check(ctx, client.Calendar(1, client.Day, huge).For("k"))),
		errorOf(lk.CheckOnce(ctx, "", time.Hour, limit.For("k"))),
		errorOf(lk.Settle(ctx, huge, limit.For("k"))),
		errorOf(lk.Reserve(ctx, limit.For("k"), 0)),
		errorOf(lk.Reset(ctx, slices.Repeat([]string{"k"}, 65536)...)),
		errorOf(lk.Reset(ctx, slices.Repeat([]string{huge[:1024]}, 1025)...)),
		errorOf(lk.Acquire(ctx, client.Lease{Key: "k", Limit: 1, TTL: time.Hour, ID: "no cost"})),
	} {
		requireKinds(t, err, client.ErrInvalid)
	}
	require.Empty(t, p.seen())
}

func TestResetTakesAsManyKeysAsACommandHolds(t *testing.T) {
	lk, key := newProxy(t).client(t, redis.Options{}), newKey()
	require.NoError(t, errorOf(lk.Check(t.Context(), client.Log(1, time.Hour).For(key))))
	existed, err := lk.Reset(t.Context(), append(slices.Repeat([]string{"absent"}, 65534), key)...)
	require.NoError(t, err)
	require.EqualValues(t, 1, existed)
}

func TestServerErrorsAreTyped(t *testing.T) {
	p := newProxy(t)
	lk, charge := p.client(t, redis.Options{MaxRetries: -1}), client.Log(1, time.Hour).For(newKey())
	for reply, kinds := range map[string][]error{
		"OOM no room":                       {client.ErrOutOfMemory},
		"NOLEADER no quorum":                {client.ErrNoLeader, client.ErrUnavailable},
		"IOERR the disk refuses writes":     {client.ErrDisk, client.ErrUnavailable},
		"ERR max number of clients reached": {client.ErrUnavailable},
	} {
		p.inject(fault{refuse: reply})
		requireKinds(t, errorOf(lk.Check(t.Context(), charge)), kinds...)
		require.Len(t, p.seen(), 1)
	}

	_, err := lk.Check(t.Context(), client.Calendar(1, client.Day, "max number of clients").For("k"))
	requireKinds(t, err, client.ErrInvalid)
	require.ErrorContains(t, err, "not a known time zone")

	nobody := over(t, redis.NewClient(&redis.Options{Addr: testbed.FreeAddr(), DialerRetries: 1}))
	requireKinds(t, errorOf(nobody.Check(t.Context(), charge)), client.ErrUnavailable)
}

func TestPasswordErrorsAreNotOutages(t *testing.T) {
	server := testbed.NewServer(binary, t.TempDir())
	server.Options.Password = "the user's password"
	for flag, password := range map[string]string{"--password-file": server.Options.Password, "--admin-password-file": "the admin's password"} {
		file := filepath.Join(t.TempDir(), "password")
		require.NoError(t, os.WriteFile(file, []byte(password), 0o600))
		server.Flags = append(server.Flags, flag, file)
	}
	t.Cleanup(server.Kill)
	require.NoError(t, testbed.Cluster{server}.Start())

	for _, password := range []string{"", "wrong"} {
		lk := over(t, redis.NewClient(&redis.Options{Addr: server.Addr, Password: password}))
		for _, key := range []string{"k", strings.Repeat("k", 1024)} {
			requireKinds(t, errorOf(lk.Check(t.Context(), client.Log(1, time.Hour).For(key))), client.ErrAuth)
		}
	}
	requireKinds(t, errorOf(over(t, server.Client()).Top(t.Context(), 1)), client.ErrAuth)
}
