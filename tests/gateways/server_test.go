package gateways

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	common "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	health "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/limitkv/limitkv/tests/testbed"
)

// rulesOf gives each user so many requests, in a log, so that no window ends during a test.
func rulesOf(requests int) string {
	return fmt.Sprintf("domain: d\ndescriptors:\n- key: user\n  rate_limit: {unit: day, algorithm: log, requests_per_unit: %d}\n", requests)
}

func rulesFile(t *testing.T, requests int) string {
	return writeFile(t, filepath.Join(t.TempDir(), "d.yaml"), rulesOf(requests))
}

func (n *node) dial(t *testing.T) *grpc.ClientConn {
	conn, err := grpc.NewClient(n.envoyAddr, grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn
}

func (n *node) call(t *testing.T, domain, key, value string) (*rls.RateLimitResponse, error) {
	conn := n.dial(t)
	defer conn.Close()
	ctx := metadata.AppendToOutgoingContext(t.Context(), "authorization", "Bearer "+password)
	return rls.NewRateLimitServiceClient(conn).ShouldRateLimit(ctx, &rls.RateLimitRequest{
		Domain: domain, Descriptors: []*common.RateLimitDescriptor{{Entries: []*common.RateLimitDescriptor_Entry{{Key: key, Value: value}}}},
	})
}

func (n *node) passes(t *testing.T, user string) bool {
	reply, err := n.call(t, "d", "user", user)
	require.NoError(t, err)
	return reply.OverallCode == rls.RateLimitResponse_OK
}

func (n *node) post(t *testing.T, path, body string) int {
	reply, err := fetch(http.MethodPost, "http://"+n.checkAddr+path, body, "X-Limitkv-Password: "+password)
	require.NoError(t, err)
	return reply.status
}

const aliceAsJSON = `{"domain": "d", "descriptors": [{"entries": [{"key": "user", "value": "alice"}]}]}`

func TestEnvoysKeysAreOrdinaryKeys(t *testing.T) {
	n := withGateways(t, testbed.NewServer(binary, t.TempDir()), rulesFile(t, 2))
	web := n.EnableHTTP()
	n.start(t)
	assert.True(t, n.passes(t, "alice"))
	assert.Equal(t, http.StatusOK, n.post(t, "/json", aliceAsJSON))
	require.NoError(t, n.Stop())
	n.start(t)
	assert.False(t, n.passes(t, "alice"))
	assert.Contains(t, fmt.Sprint(n.do(t, "RL.TOP")), "envoy:d:user=alice")
	assert.Contains(t, fmt.Sprint(n.do(t, "RL.INSPECT envoy:d:user=alice")), "algorithm:log")
	n.do(t, "RL.RESET envoy:d:user=alice", "RL.BAN envoy:d:user=b PREFIX")
	assert.True(t, n.passes(t, "alice"))
	assert.False(t, n.passes(t, "bob"))

	assert.Equal(t, http.StatusInternalServerError, n.post(t, "/check/api/ip", ""))
	_, page, err := web.Get("/metrics")
	require.NoError(t, err)
	assert.Contains(t, page, `limitkv_envoy_hits_total{domain="d",outcome="over_limit",rule="user"} 2`)
	assert.Contains(t, page, `limitkv_http_checks_total{outcome="misconfigured"} 1`)
	assert.NotContains(t, page, "alice")
}

func TestRulesFollowAMountedConfigMap(t *testing.T) {
	dir := t.TempDir()
	// The kubelet writes each version to a hidden directory, and then renames a link to it.
	mount := func(version, text string) {
		writeFile(t, filepath.Join(dir, version, "d.yaml"), text)
		require.NoError(t, os.Symlink(version, filepath.Join(dir, "..data_tmp")))
		require.NoError(t, os.Rename(filepath.Join(dir, "..data_tmp"), filepath.Join(dir, "..data")))
	}
	mount("..1", rulesOf(1))
	require.NoError(t, os.Symlink("..data/d.yaml", filepath.Join(dir, "d.yaml")))
	n := withGateways(t, testbed.NewServer(binary, t.TempDir()), dir).start(t)
	awaitLog := func(text string) {
		require.NoError(t, testbed.Await(func() error {
			if log := n.Log(); !strings.Contains(log, text) {
				return errors.New(log)
			}
			return nil
		}))
	}
	assert.True(t, n.passes(t, "alice"))
	mount("..2", rulesOf(2)+"  shadowmode: true\n")
	awaitLog("d.yaml: line 5: unknown key")
	assert.False(t, n.passes(t, "alice"))
	mount("..3", rulesOf(2))
	awaitLog("reloaded the Envoy rules")
	assert.Equal(t, []bool{true, false}, []bool{n.passes(t, "alice"), n.passes(t, "alice")})
}

func TestBadSettingsStopTheStart(t *testing.T) {
	good, bad := rulesFile(t, 1), rulesFile(t, -1)
	for want, flags := range map[string][]string{
		"--envoy-addr needs --envoy-config":             {"--envoy-addr", testbed.FreeAddr()},
		"--envoy-config needs --envoy-addr":             {"--envoy-config", good},
		"d.yaml: line 4: requests_per_unit":             {"--envoy-addr", testbed.FreeAddr(), "--envoy-config", bad},
		"--envoy-addr 0.0.0.0:0 is beyond loopback":     {"--envoy-addr", "0.0.0.0:0", "--envoy-config", good},
		"--check-addr 0.0.0.0:0 is beyond loopback":     {"--check-addr", "0.0.0.0:0"},
		`"10.0.0.0/33" must be an address or a network`: {"--check-addr", testbed.FreeAddr(), "--trusted-proxies", "::1, 10.0.0.0/33"},
	} {
		s := testbed.NewServer(binary, t.TempDir(), flags...)
		require.NoError(t, s.Start())
		require.Error(t, s.Wait())
		assert.Contains(t, s.Log(), want)
		assert.NoDirExists(t, s.DataDir())
	}
}

func TestEveryNodeOfAClusterServesBothGateways(t *testing.T) {
	cluster, rules := testbed.NewCluster(binary, t.TempDir(), "--request-timeout", "3s"), rulesFile(t, 3)
	var nodes []*node
	for _, s := range cluster {
		nodes = append(nodes, withGateways(t, s, rules))
	}
	require.NoError(t, cluster.Start())
	for _, n := range nodes {
		// A change holds at once only where it was made.
		n.do(t, "RL.POLICY SET free daily log 3 1d", "RL.ASSIGN api: free PREFIX")
		assert.True(t, n.passes(t, "alice"))
		assert.Equal(t, http.StatusOK, n.post(t, "/check/api/ip", ""))
	}
	for _, n := range nodes {
		assert.False(t, n.passes(t, "alice"))
		assert.Equal(t, http.StatusTooManyRequests, n.post(t, "/check/api/ip", ""))
	}

	cluster[1:].Kill()
	require.NoError(t, testbed.Await(func() error {
		reply, err := health.NewHealthClient(nodes[0].dial(t)).Check(t.Context(), &health.HealthCheckRequest{})
		if reply.GetStatus() != health.HealthCheckResponse_NOT_SERVING {
			return fmt.Errorf("health is %v: %w", reply, err)
		}
		return nil
	}))
	_, err := nodes[0].call(t, "d", "user", "bob")
	assert.Equal(t, codes.Unavailable, status.Code(err))
}
