//go:build clients

package gateways

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

// proxy is how to run one of the examples.
type proxy struct {
	files, command []string
	// edits are pairs of old and new text, which keep the proxy on loopback and within its directory.
	edits func(addr, dir string) []string
	// whenDown is the status that callers get without limitkv.
	whenDown int
	// showsQuota is set if allowed responses have the headers.
	showsQuota bool
	// resolvesAddress is set if the proxy sends only the caller's address, so limitkv needs no --trusted-proxies.
	resolvesAddress bool
}

var (
	nginx = proxy{
		files: []string{"nginx.conf"}, whenDown: http.StatusInternalServerError, showsQuota: true, resolvesAddress: true,
		// Only root's nginx heeds the user, and its default names a group that not every system has.
		command: []string{"nginx", "-p", ".", "-c", "nginx.conf", "-e", "stderr", "-g", "daemon off; master_process off; pid nginx.pid; user root root;"},
		edits: func(addr, dir string) []string {
			paths := "http { access_log off;"
			for _, kind := range []string{"client_body", "proxy", "fastcgi", "scgi", "uwsgi"} {
				paths += kind + "_temp_path " + dir + ";"
			}
			return []string{"listen 8080", "listen " + addr, "CHANGE-ME", password, "/srv/www", dir, "http {", paths}
		},
	}
	caddy = proxy{
		files: []string{"Caddyfile"}, command: []string{"caddy", "run"}, whenDown: http.StatusBadGateway, showsQuota: true,
		edits: func(addr, _ string) []string {
			host, port, _ := net.SplitHostPort(addr)
			return []string{":8080", ":" + port, "admin off", "admin off\ndefault_bind " + host}
		},
	}
	traefik = proxy{
		files: []string{"traefik.yaml", "traefik-routes.yaml"}, command: []string{"traefik", "--configFile", "traefik.yaml"},
		whenDown: http.StatusBadGateway,
		edits:    func(addr, _ string) []string { return []string{":8080", addr, "127.0.0.1:8090", testbed.FreeAddr()} },
	}
)

// site is a proxy with limitkv and a backend.
type site struct {
	t         *testing.T
	limitkv   *node
	addr, dir string
	served    atomic.Int64
}

func runWithEachProxy(t *testing.T, test func(*testing.T, proxy)) {
	for name, p := range map[string]proxy{"nginx": nginx, "Caddy": caddy, "Traefik": traefik} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, p)
		})
	}
}

// startLimitedNode starts a node on which an address may make 20 requests, and an API key 2.
func startLimitedNode(t *testing.T, flags ...string) *node {
	n := withGateways(t, testbed.NewServer(binary, t.TempDir(), flags...), rulesFile(t, 1)).start(t)
	n.do(t, "RL.POLICY SET address daily log 20 1d", "RL.POLICY SET free key log 2 1h",
		"RL.ASSIGN api:ip: address PREFIX", "RL.ASSIGN api: free PREFIX")
	return n
}

// The backend sets each of rateLimitHeaders to backendHeaderValue at /api/own-headers.
var rateLimitHeaders = []string{"RateLimit", "RateLimit-Policy", "X-RateLimit-Limit", "X-RateLimit-Remaining", "X-RateLimit-Reset"}

const backendHeaderValue = "777"

func (s *site) serveBackend(w http.ResponseWriter, r *http.Request) {
	s.served.Add(1)
	assert.NotContains(s.t, fmt.Sprint(r.Header), password)
	w.Header().Set("Access-Control-Allow-Origin", "*")
	switch r.URL.Path {
	case "/forbidden":
		w.WriteHeader(http.StatusForbidden)
	case "/api/own-headers":
		for _, name := range rateLimitHeaders {
			w.Header().Set(name, backendHeaderValue)
		}
	case "/api/upload":
		byteCount, _ := io.Copy(io.Discard, r.Body) // An error shows in the count.
		_, _ = fmt.Fprint(w, byteCount)
		return
	}
	_, _ = fmt.Fprint(w, r.Method, " ", r.FormValue("field"), " ", r.Header.Get("Authorization"))
}

func (p proxy) start(t *testing.T, moreEdits ...string) *site {
	return p.startWithNodes(t, []*node{startLimitedNode(t)}, moreEdits...)
}

// startWithNodes starts the proxy with the example's three node addresses replaced by those of nodes,
// which repeat if there are fewer. moreEdits are pairs of old and new text.
func (p proxy) startWithNodes(t *testing.T, nodes []*node, moreEdits ...string) *site {
	s := &site{t: t, limitkv: nodes[0], addr: testbed.FreeAddr(), dir: t.TempDir()}
	backend := httptest.NewServer(http.HandlerFunc(s.serveBackend))
	t.Cleanup(backend.Close)

	edits := append(p.edits(s.addr, s.dir), "127.0.0.1:9000", backend.Listener.Addr().String())
	for i, addr := range []string{"127.0.0.1:8082", "127.0.0.1:8083", "127.0.0.1:8084"} {
		edits = append(edits, addr, nodes[i%len(nodes)].checkAddr)
	}
	for _, name := range p.files {
		writeFile(t, filepath.Join(s.dir, name), strings.NewReplacer(append(edits, moreEdits...)...).Replace(readExample(t, name)))
	}
	var output strings.Builder
	cmd := exec.CommandContext(t.Context(), p.command[0], p.command[1:]...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = s.dir, &output, &output
	cmd.Env = append(os.Environ(), "LIMITKV_PASSWORD="+password, "HOME="+s.dir, "XDG_CONFIG_HOME="+s.dir, "XDG_DATA_HOME="+s.dir)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		_ = cmd.Wait() // It was killed when the test's context ended.
		if t.Failed() {
			t.Log(output.String())
		}
	})
	require.NoError(t, testbed.Await(func() error {
		// Traefik listens before it has its routes.
		reply, err := fetch(http.MethodGet, "http://"+s.addr, "")
		if err == nil && reply.status != http.StatusOK {
			err = fmt.Errorf("not ready: %v", reply)
		}
		return err
	}))
	s.limitkv.do(t, "FLUSHALL")
	s.served.Store(0)
	return s
}

func (s *site) get(path string, headers ...string) response {
	reply, err := fetch(http.MethodGet, "http://"+s.addr+path, "", headers...)
	require.NoError(s.t, err)
	return reply
}

// charged returns how many requests the test's own address has been charged for.
func (s *site) charged() int {
	return 20 - int(s.limitkv.do(s.t, "RL.PEEK api:ip:127.0.0.1").([]any)[2].(int64))
}

func TestProxies(t *testing.T) {
	runWithEachProxy(t, func(t *testing.T, p proxy) {
		s := p.start(t)
		s.checkKeys(p)
		s.checkAddresses()

		s.limitkv.do(t, "RL.ASSIGN api:ip:127.0.0.1 allow")
		reply := s.get("/")
		assert.Equal(t, http.StatusOK, reply.status)
		assert.NotContains(t, strings.ToLower(fmt.Sprint(reply.header)), "ratelimit")

		s.limitkv.Kill()
		s.served.Store(0)
		assert.Equal(t, p.whenDown, s.get("/").status)
		assert.Zero(t, s.served.Load())
	})
}

func (s *site) checkKeys(p proxy) {
	t := s.t
	reply, err := fetch(http.MethodPost, "http://"+s.addr+"/api/x", "field=kept",
		"X-Api-Key: acme", "Authorization: Bearer theirs", "X-Limitkv-Password: guess", "Content-Type: application/x-www-form-urlencoded")
	require.NoError(t, err)
	assert.Equal(t, "POST kept Bearer theirs", reply.body)
	if p.showsQuota {
		assert.Subset(t, reply.header, http.Header{
			"Ratelimit": {`"key";r=1;t=3600;a=1;w=3600`}, "Ratelimit-Policy": {`"key";q=2;w=3600`},
			"X-Ratelimit-Limit": {"2"}, "X-Ratelimit-Remaining": {"1"}, "X-Ratelimit-Reset": {"3600"},
		})
	}
	assert.Equal(t, http.StatusOK, s.get("/api/x", "X-Api-Key: acme").status)
	reply = s.get("/api/x?X-Api-Key=other&cost=0", "X-Api-Key: acme")
	assert.Equal(t, http.StatusTooManyRequests, reply.status)
	assert.Regexp(t, `^3[56]\d\d$`, reply.header.Get("Retry-After"))
	assert.Equal(t, []string{`"key";q=2;w=3600`}, reply.header["Ratelimit-Policy"])

	assert.Equal(t, http.StatusBadRequest, s.get("/api/x").status)
	assert.Equal(t, http.StatusBadRequest, s.get("/api/x", "X-Api-Key: acme", "X-Api-Key: other").status)
	assert.Equal(t, http.StatusOK, s.get("/api/x", "X-Api-Key: ip:127.0.0.1").status)
	assert.Equal(t, http.StatusForbidden, s.get("/forbidden").status)
	assert.Equal(t, http.StatusOK, s.get("/", "Content-Type: text/plain", "Content-Type: text/html", "Trailer: Content-Type").status)
	assert.Equal(t, 8, s.charged(), "each request is charged once")
	assert.EqualValues(t, 5, s.served.Load())
}

func (s *site) checkAddresses() {
	for i := s.charged(); i < 22; i++ {
		forged := fmt.Sprint("198.51.100.", i)
		reply := s.get("/?ip="+forged, "X-Forwarded-For: "+forged, "X-Real-Ip: "+forged, "Forwarded: for="+forged)
		if i < 20 {
			assert.Equal(s.t, http.StatusOK, reply.status)
		} else {
			assert.Equal(s.t, http.StatusTooManyRequests, reply.status)
			assert.NotEmpty(s.t, reply.header.Get("Retry-After"))
		}
	}
	assert.Equal(s.t, http.StatusTooManyRequests, s.get("/api/x", "X-Api-Key: invented").status)
	assert.EqualValues(s.t, 0, s.limitkv.do(s.t, "EXISTS api:invented"), "the address is checked first")
}

func TestNginxChargesAFallbackOnceAndCanFailOpen(t *testing.T) {
	s := nginx.start(t, "# proxy_intercept_errors", "proxy_intercept_errors")
	writeFile(t, filepath.Join(s.dir, "app", "index.html"), "the app")
	assert.Equal(t, "the app", s.get("/app/some/page").body)
	assert.Equal(t, 1, s.charged())
	assert.Equal(t, http.StatusNotFound, s.get("/_limitkv/api/ip").status)
	s.limitkv.do(t, "RL.BAN api:abuser")
	assert.Equal(t, http.StatusTooManyRequests, s.get("/api/x", "X-Api-Key: abuser").status)
	s.limitkv.Kill()
	assert.Equal(t, http.StatusOK, s.get("/api/x", "X-Api-Key: abuser").status)
}
