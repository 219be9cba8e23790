package tests

import (
	"crypto/tls"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	health "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/limitkv/limitkv/tests/testbed"
)

func TestGatewaysUseTheServersTLS(t *testing.T) {
	t.Parallel()
	authority, envoyAddr, checkAddr := issue(t, "authority", nil), testbed.FreeAddr(), testbed.FreeAddr()
	s := newServer(t, append(issue(t, "server", authority).flags(), "--tls-client-ca", authority.certFile,
		"--envoy-addr", envoyAddr, "--envoy-config", "../deploy/gateways/ratelimit.yaml", "--check-addr", checkAddr)...)
	s.Options.TLSConfig = trusting(authority, issue(t, "friend", authority))
	start(t, s)
	expect(t, connect(t, s), "RL.ASSIGN api: allow PREFIX", "OK")

	served := func(config *tls.Config) (overGRPC, overHTTP bool) {
		conn, err := grpc.NewClient(envoyAddr, grpc.WithTransportCredentials(credentials.NewTLS(config)))
		require.NoError(t, err)
		defer conn.Close()
		_, grpcErr := health.NewHealthClient(conn).Check(t.Context(), &health.HealthCheckRequest{})
		client := http.Client{Transport: &http.Transport{TLSClientConfig: config, DisableKeepAlives: true}}
		response, err := client.Get("https://" + checkAddr + "/check/api/ip")
		if err != nil {
			return grpcErr == nil, false
		}
		defer response.Body.Close()
		return grpcErr == nil, response.StatusCode == http.StatusOK
	}
	for config, want := range map[*tls.Config]bool{s.Options.TLSConfig: true, trusting(authority, nil): false} {
		overGRPC, overHTTP := served(config)
		assert.Equal(t, []bool{want, want}, []bool{overGRPC, overHTTP})
	}
}
