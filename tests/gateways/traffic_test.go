//go:build clients

package gateways

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/client"
	"github.com/limitkv/limitkv/tests/testbed"
)

const origin = "https://app.example"

var preflightHeaders = []string{"Origin: " + origin, "Access-Control-Request-Method: PUT", "Access-Control-Request-Headers: x-api-key"}

func (s *site) sendOptions(path string, headers ...string) response {
	reply, err := fetch(http.MethodOptions, "http://"+s.addr+path, "", headers...)
	require.NoError(s.t, err)
	return reply
}

func TestProxies_CORS(t *testing.T) {
	runWithEachProxy(t, func(t *testing.T, p proxy) {
		s := p.start(t)
		for _, path := range []string{"/api/x", "/"} {
			reply := s.sendOptions(path, preflightHeaders...)
			assert.Equal(t, "OPTIONS  ", reply.body, path)
			assert.Equal(t, []string{"*"}, reply.header["Access-Control-Allow-Origin"], "only the backend's value")
		}
		assert.Zero(t, s.charged())

		assert.Equal(t, http.StatusBadRequest, s.get("/api/x", preflightHeaders...).status)
		assert.Equal(t, http.StatusBadRequest, s.sendOptions("/api/x").status)
		reply := s.sendOptions("/api/x", "Origin: "+origin)
		assert.Equal(t, http.StatusBadRequest, reply.status)
		assert.Equal(t, origin, reply.header.Get("Access-Control-Allow-Origin"))
		assert.Equal(t, http.StatusOK, s.sendOptions("/api/x", "X-Api-Key: acme").status)
		withKey := append([]string{"X-Api-Key: acme"}, preflightHeaders...)
		assert.Equal(t, http.StatusOK, s.sendOptions("/api/x", withKey...).status)
		assert.Equal(t, http.StatusTooManyRequests, s.sendOptions("/api/x", withKey...).status)
		assert.Equal(t, 6, s.charged())

		// A browser needs a successful preflight to see the 429 of an exhausted address.
		s.limitkv.do(t, "RL.CHECK api:ip:127.0.0.1 COST 14")
		for _, path := range []string{"/api/x", "/"} {
			assert.Equal(t, http.StatusOK, s.sendOptions(path, preflightHeaders...).status)
			reply := s.get(path, "X-Api-Key: other", "Origin: "+origin)
			assert.Equal(t, http.StatusTooManyRequests, reply.status)
			assert.Equal(t, []string{origin}, reply.header["Access-Control-Allow-Origin"])
			assert.Equal(t, "true", reply.header.Get("Access-Control-Allow-Credentials"))
			assert.Contains(t, reply.header.Get("Access-Control-Expose-Headers"), "Retry-After")
		}

		s.limitkv.do(t, "RL.CHECK api:ip:preflight:ip:127.0.0.1 COST 16")
		assert.Equal(t, http.StatusTooManyRequests, s.sendOptions("/api/x", preflightHeaders...).status, "preflights have their own limit")
	})
}

func TestProxies_Uploads(t *testing.T) {
	runWithEachProxy(t, func(t *testing.T, p proxy) {
		const allowLargeBodies = " client_max_body_size 50m;"
		s := p.start(t, "location /api/ {", "location /api/ {"+allowLargeBodies, "location @api {", "location @api {"+allowLargeBodies)
		body := strings.Repeat("x", 2<<20)
		for name, contentLength := range map[string]int64{"sized": int64(len(body)), "chunked": -1} {
			request, err := http.NewRequest(http.MethodPost, "http://"+s.addr+"/api/upload", strings.NewReader(body))
			require.NoError(t, err)
			request.ContentLength = contentLength
			request.Header = http.Header{"X-Api-Key": {"acme"}, "Expect": {"100-continue"}}
			reply, err := sendRequest(request, &http.Transport{DisableKeepAlives: true})
			require.NoError(t, err, name)
			assert.Equal(t, fmt.Sprint(len(body)), reply.body, name)
		}
		assert.Equal(t, 2, s.charged())
	})
}

// newTransportFrom returns a transport whose connections have the given loopback source address.
func newTransportFrom(source string) *http.Transport {
	dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(source)}}
	return &http.Transport{DialContext: dialer.DialContext, DisableKeepAlives: true}
}

func TestProxies_BehindLoadBalancer(t *testing.T) {
	runWithEachProxy(t, func(t *testing.T, p proxy) {
		const balancerAddress = "127.0.0.2"
		flags := []string{"--trusted-proxies", balancerAddress}
		if p.resolvesAddress {
			flags = nil
		}
		s := p.startWithNodes(t, []*node{startLimitedNode(t, flags...)},
			"# set_real_ip_from 10.0.0.0/8", "set_real_ip_from "+balancerAddress, "# real_ip_", "real_ip_",
			"# trusted_proxies static 10.0.0.0/8", "trusted_proxies static "+balancerAddress,
			"# forwardedHeaders: {trustedIPs: [10.0.0.0/8]}", "forwardedHeaders: {trustedIPs: ["+balancerAddress+"]}")
		reverseProxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: s.addr})
		reverseProxy.Transport = newTransportFrom(balancerAddress)
		balancer := httptest.NewServer(reverseProxy)
		defer balancer.Close()

		for caller, target := range map[string]string{"127.0.0.3": balancer.URL, "127.0.0.4": balancer.URL, "127.0.0.5": "http://" + s.addr} {
			request, err := http.NewRequest(http.MethodGet, target, http.NoBody)
			require.NoError(t, err)
			request.Header.Set("X-Forwarded-For", "198.51.100.1") // A caller's own value is never trusted.
			reply, err := sendRequest(request, newTransportFrom(caller))
			require.NoError(t, err)
			assert.Equal(t, http.StatusOK, reply.status, caller)
			assert.EqualValues(t, 1, s.limitkv.do(t, "EXISTS api:ip:"+caller), caller)
		}
		assert.EqualValues(t, 3, s.limitkv.do(t, "DBSIZE"))
	})
}

func TestProxies_RollingRestart(t *testing.T) {
	runWithEachProxy(t, func(t *testing.T, p proxy) {
		cluster, rules := testbed.NewCluster(binary, t.TempDir()), rulesFile(t, 1)
		var nodes []*node
		for _, server := range cluster {
			nodes = append(nodes, withGateways(t, server, rules))
		}
		require.NoError(t, cluster.Start())
		for _, n := range nodes {
			n.do(t, "RL.POLICY SET large daily fixed 1000000000 1d", "RL.ASSIGN api: large PREFIX")
		}
		s := p.startWithNodes(t, nodes)

		var stop atomic.Bool
		var callers sync.WaitGroup
		defer callers.Wait()
		defer stop.Store(true)
		for _, method := range []string{http.MethodGet, http.MethodPost} {
			callers.Go(func() {
				for !stop.Load() {
					reply, err := fetch(method, "http://"+s.addr+"/api/x", "field=kept", "X-Api-Key: acme")
					if err != nil || reply.status != http.StatusOK {
						t.Errorf("%s during the restart: status %d, body %q, error %v", method, reply.status, reply.body, err)
						return
					}
				}
			})
		}
		waitForTraffic := func() {
			target := s.served.Load() + 20
			require.NoError(t, testbed.Await(func() error {
				if served := s.served.Load(); served < target && !t.Failed() {
					return fmt.Errorf("%d requests served, expected %d", served, target)
				}
				return nil
			}))
		}
		for _, n := range nodes {
			require.NoError(t, n.Stop())
			waitForTraffic()
			n.start(t)
			waitForTraffic()
		}
	})
}

func TestProxies_BackendRateLimitHeaders(t *testing.T) {
	runWithEachProxy(t, func(t *testing.T, p proxy) {
		expected := backendHeaderValue
		if p.showsQuota {
			expected = "2"
		}
		header := p.start(t).get("/api/own-headers", "X-Api-Key: acme").header
		assert.Equal(t, []string{expected}, header["X-Ratelimit-Limit"])
		for _, name := range rateLimitHeaders {
			assert.Len(t, header.Values(name), 1, name)
		}
	})
}

func TestProxies_ShareKeysWithGoMiddleware(t *testing.T) {
	runWithEachProxy(t, func(t *testing.T, p proxy) {
		s := p.start(t, "X-Api-Key", "Authorization", "x_api_key", "authorization")
		rdb := s.limitkv.Client()
		defer rdb.Close()
		limit, err := client.New(rdb).Middleware(client.MiddlewareOptions{
			Prefix: "api:", KeyHeader: "Authorization", Policy: true, WhenUnavailable: client.FailClosed, Timeout: testbed.Patience,
		})
		require.NoError(t, err)
		application := httptest.NewServer(limit(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})))
		defer application.Close()

		for _, token := range []string{"org:7", strings.Repeat("x", 3000)} {
			assert.Equal(t, http.StatusOK, s.get("/api/x", "Authorization: Bearer "+token).status)
			reply, err := fetch(http.MethodGet, application.URL, "", "Authorization: BEARER "+token)
			require.NoError(t, err)
			assert.Equal(t, "0", reply.header.Get("X-RateLimit-Remaining"))
			assert.Equal(t, http.StatusTooManyRequests, s.get("/api/x", "Authorization: bearer  "+token).status)
		}
	})
}

func TestProxies_ExamplePolicies(t *testing.T) {
	text, err := os.ReadFile("../../deploy/policies.txt")
	require.NoError(t, err)
	n := withGateways(t, testbed.NewServer(binary, t.TempDir()), rulesFile(t, 1)).start(t)
	for line := range strings.Lines(string(text)) {
		if strings.HasPrefix(line, "RL.") {
			n.do(t, line)
		}
	}
	s := nginx.startWithNodes(t, []*node{n})
	assert.Equal(t, `"minute";q=600;w=60`, s.get("/").header.Get("RateLimit-Policy"))
	assert.Equal(t, `"minute";q=600;w=60`, s.sendOptions("/", preflightHeaders...).header.Get("RateLimit-Policy"))
	assert.Contains(t, s.get("/api/x", "X-Api-Key: acme").header.Get("RateLimit-Policy"), `"monthly";q=1000;`)
}

func TestNginx_OwnForbiddenStatus(t *testing.T) {
	s := nginx.start(t, "location / {", "location /private/ { deny all; }\nlocation / {", "location @api {", "location @api { deny all;")
	assert.Equal(t, http.StatusForbidden, s.get("/private/x").status)
	assert.Equal(t, http.StatusForbidden, s.get("/api/x", "X-Api-Key: acme").status, "after an allowed check")
}
