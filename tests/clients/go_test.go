package clients

import (
	"context"
	"errors"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/rueidis"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

// The code in this file is worded as the snippets of docs/clients.md are, needless variables
// included. TestGoSnippetsAreTheTestedCode compares the two.

func newClient(addrs []string, password string) redis.UniversalClient {
	rdb := redis.NewClient(&redis.Options{
		Addr: addrs[0], Password: password,
		ReadTimeout: 3 * time.Second, ContextTimeoutEnabled: true,
	})
	return rdb
}

func newFailoverClient(addrs []string, password string) redis.UniversalClient {
	rdb := redis.NewFailoverClient(&redis.FailoverOptions{
		MasterName: "limitkv", SentinelAddrs: addrs,
		Password: password, SentinelPassword: password,
		// Only the sentinel connections keep this ReadTimeout. WithTimeout replaces it for calls.
		ReadTimeout: 300 * time.Millisecond, ContextTimeoutEnabled: true,
	}).WithTimeout(3 * time.Second)
	return rdb
}

func newDefaultClusterClient(addrs []string, password string) redis.UniversalClient {
	return redis.NewClusterClient(&redis.ClusterOptions{Addrs: addrs, Password: password})
}

func newClusterClient(addrs []string, password string) redis.UniversalClient {
	rdb := redis.NewClusterClient(&redis.ClusterOptions{
		Addrs: addrs, Password: password, MaxRedirects: 8,
		ReadTimeout: 3 * time.Second, ContextTimeoutEnabled: true,
	})
	// go-redis checks the age of its slot map only when a call starts. ForEachMaster reloads the map,
	// and the short timeout keeps a frozen node from blocking the reload.
	go func() {
		ping := func(ctx context.Context, master *redis.Client) error { return master.Ping(ctx).Err() }
		for range time.Tick(500 * time.Millisecond) {
			ctx, cancel := context.WithTimeout(context.Background(), 500*time.Millisecond)
			err := rdb.ForEachMaster(ctx, ping)
			cancel()
			if errors.Is(err, redis.ErrClosed) {
				return
			}
		}
	}()
	return rdb
}

func newUniversalClient(addrs []string, password string) redis.UniversalClient {
	return redis.NewUniversalClient(&redis.UniversalOptions{Addrs: addrs, Password: password})
}

func newRing(addrs []string, password string) redis.UniversalClient {
	rdb := redis.NewRing(&redis.RingOptions{
		Addrs:    map[string]string{"a": addrs[0], "b": addrs[1]},
		Password: password, ReadTimeout: 3 * time.Second, ContextTimeoutEnabled: true,
		HeartbeatFn: func(context.Context, *redis.Client) bool { return true },
	})
	return rdb
}

func goRedis(open func([]string, string) redis.UniversalClient) func(*testing.T, []string, string) check {
	return func(t *testing.T, addrs []string, password string) check {
		rdb := open(addrs, password)
		t.Cleanup(func() { assert.NoError(t, rdb.Close()) })
		return func(args ...string) ([]int64, error) {
			ctx, cancel := context.WithTimeout(t.Context(), callTimeout)
			defer cancel()
			return rdb.Do(ctx, command("RL.CHECK", args)...).Int64Slice()
		}
	}
}

func newRueidis(addrs []string, password string) (rueidis.Client, error) {
	client, err := rueidis.NewClient(rueidis.ClientOption{
		InitAddress: addrs, Password: password,
		Dialer: net.Dialer{Timeout: time.Second}, ConnWriteTimeout: 3 * time.Second,
		ClusterOption: rueidis.ClusterOption{ShardsRefreshInterval: 2 * time.Second},
	})
	return client, err
}

func newRueidisSentinel(addrs []string, password string) (rueidis.Client, error) {
	client, err := rueidis.NewClient(rueidis.ClientOption{
		InitAddress: addrs, Password: password,
		Dialer: net.Dialer{Timeout: time.Second}, ConnWriteTimeout: 3 * time.Second,
		Sentinel: rueidis.SentinelOption{
			MasterSet: "limitkv", Password: password, TopologyRefreshInterval: 5 * time.Second,
			// Without KeepAlive, rueidis sends its sentinel no PING and never detects that it is frozen.
			Dialer: net.Dialer{Timeout: 500 * time.Millisecond, KeepAlive: 300 * time.Millisecond},
		},
	})
	return client, err
}

func newRueidisPlain(addrs []string, password string) (rueidis.Client, error) {
	return rueidis.NewClient(rueidis.ClientOption{InitAddress: addrs[:1], Password: password, ForceSingleClient: true})
}

func viaRueidis(open func([]string, string) (rueidis.Client, error)) func(*testing.T, []string, string) check {
	return func(t *testing.T, addrs []string, password string) check {
		var client rueidis.Client
		// On a busy machine the documented dial timeout can expire.
		require.NoError(t, testbed.Await(func() (err error) {
			client, err = open(addrs, password)
			return err
		}))
		t.Cleanup(client.Close)
		return func(args ...string) ([]int64, error) {
			ctx := t.Context()
			key, args := args[0], args[1:]
			ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
			defer cancel()
			call := client.B().Arbitrary("RL.CHECK").Keys(key).Args(args...).Build()
			reply, err := client.Do(ctx, call).AsIntSlice()
			return reply, err
		}
	}
}

// callTimeout is the timeout of one call in the snippets.
const callTimeout = 5 * time.Second

// goSnippetClients are configured as in docs/clients.md.
var goSnippetClients = []client{
	{name: "go-redis-plain", plain: true, connect: goRedis(newClient)},
	{name: "go-redis-sentinel", rides: true, connect: goRedis(newFailoverClient)},
	{name: "go-redis-cluster", rides: true, connect: goRedis(newClusterClient)},
	{name: "rueidis-sentinel", connect: viaRueidis(newRueidisSentinel)},
	{name: "rueidis-cluster", connect: viaRueidis(newRueidis)},
}

// goClients adds clients with the libraries' default settings.
var goClients = append([]client{
	{name: "go-redis-cluster-default", connect: goRedis(newDefaultClusterClient)},
	{name: "go-redis-universal", connect: goRedis(newUniversalClient)},
	{name: "rueidis-plain", plain: true, connect: viaRueidis(newRueidisPlain)},
}, goSnippetClients...)

func TestGoClients_SingleNode(t *testing.T) { runSingleNodeScenarios(t, goClients) }

func TestGoRedisReadsTheDocumentedReply(t *testing.T) {
	ctx, rdb := t.Context(), newClient(oneNode(t, "").Addrs(), "")
	defer rdb.Close()
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	reply, err := rdb.Do(ctx, "RL.CHECK", "user:1", "token", 100, 60).Int64Slice()
	require.NoError(t, err)
	assert.Equal(t, []int64{1, 100, 99, 0, 600}, reply)
}

// Go snippets cannot be run from the page as the others are, so they stand in this file.
func TestGoSnippetsAreTheTestedCode(t *testing.T) {
	source, err := os.ReadFile("go_test.go")
	require.NoError(t, err)
	words := func(code string) string { return strings.Join(strings.Fields(code), " ") }
	for name, snippet := range snippets(t, "go") {
		for part := range strings.SplitSeq(snippet, "\n\n") {
			_, _, found := strings.Cut(words(string(source)), words(part))
			assert.True(t, found, "%s:\n%s", name, part)
		}
	}
}
