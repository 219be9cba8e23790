//go:build clients

package clients

import (
	"bufio"
	"context"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	limitkv "github.com/limitkv/limitkv/client"
	"github.com/limitkv/limitkv/tests/testbed"
)

const expressApp = `
const app = require("express")();
app.use(rateLimit((req) => "express:" + req.path.slice(1)));
app.use((req, res) => res.end());
const server = app.listen(0, "127.0.0.1", () => console.log(server.address().port));`

// startExpress runs the page's middleware on ioredis, with the batching that the page advises, and returns its URL.
func startExpress(t *testing.T, s *testbed.Server) string {
	found := snippets(t, javaScript.fence)
	connection := strings.Replace(found["ioredis-plain"], "{ host:", "{ enableAutoPipelining: true, host:", 1)
	require.NotEqual(t, found["ioredis-plain"], connection)
	ctx, kill := context.WithCancel(t.Context())
	cmd := javaScript.script(ctx, connection+found[expressSnippet]+expressApp, []string{s.Addr}, "")
	cmd.Stderr = t.Output()
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { kill(); _ = cmd.Wait() }) // It was killed.
	port, err := bufio.NewReader(out).ReadString('\n')
	require.NoError(t, err)
	return "http://127.0.0.1:" + strings.TrimSpace(port)
}

func TestExpressAnswersAsTheGoMiddlewareDoes(t *testing.T) {
	ctx, server := t.Context(), oneNode(t, "")[0]
	rdb := server.Client()
	defer rdb.Close()
	lk := limitkv.New(rdb)
	limited, err := lk.Middleware(limitkv.MiddlewareOptions{
		Prefix: "go:", Key: func(r *http.Request) string { return r.URL.Path[1:] }, Policy: true, DefaultPolicy: "free",
		WhenUnavailable: limitkv.FailClosed, Timeout: testbed.Patience,
	})
	require.NoError(t, err)
	goSite := httptest.NewServer(limited(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})))
	defer goSite.Close()
	expressSite := startExpress(t, server)

	require.NoError(t, lk.SetPolicy(ctx, "free",
		limitkv.Token(2, time.Hour).WithBlock(3*time.Hour).Labelled("burst"), limitkv.Log(100, 24*time.Hour).Labelled("daily"),
		limitkv.Log(1, time.Hour).Labelled("next").AsShadow()))
	require.NoError(t, lk.SetPolicy(ctx, "closed", limitkv.Log(0, time.Hour).Labelled("none")))
	require.NoError(t, lk.SetPolicy(ctx, "paced", limitkv.Leaky(10, time.Hour).Labelled("pace")))
	for _, prefix := range []string{"go:", "express:"} {
		for key, policy := range map[string]string{"friend": limitkv.Allow, "closed": "closed", "paced": "paced"} {
			require.NoError(t, lk.Assign(ctx, limitkv.Assignment{Scope: limitkv.Key(prefix + key), Policy: policy}))
		}
		require.NoError(t, lk.Ban(ctx, limitkv.Ban{Scope: limitkv.Key(prefix + "banned")}))
		_, err := lk.Adjust(ctx, limitkv.ByPolicy(prefix+"spent").WithDefault("free"), 2)
		require.NoError(t, err)
	}

	get := func(url string) (status int, headers []string) {
		response, err := http.Get(url)
		require.NoError(t, err)
		defer response.Body.Close()
		for _, name := range []string{"RateLimit", "RateLimit-Policy", "Retry-After", "X-RateLimit-Limit", "X-RateLimit-Remaining", "X-RateLimit-Reset"} {
			headers = append(headers, response.Header.Get(name))
		}
		return response.StatusCode, headers
	}
	// Each key is asked once, so that no header depends on the time between two requests.
	for key, want := range map[string]struct {
		status int
		state  string
	}{
		"new":   {200, `"burst";r=1;t=1800;a=1;w=1800,"daily";r=99;t=86400;a=99;w=86400`},
		"spent": {429, `"burst";r=0;t=10800;a=0;w=10800`}, "paced": {200, `"pace";r=9;t=360;a=9;w=360`},
		"closed": {429, `"none";r=0;a=0`}, "friend": {200, ""}, "banned": {429, ""},
	} {
		status, headers := get(expressSite + "/" + key)
		goStatus, goHeaders := get(goSite.URL + "/" + key)
		require.Equal(t, []int{want.status, want.status}, []int{status, goStatus}, key)
		require.Equal(t, want.state, headers[0], key)
		require.Equal(t, goHeaders, headers, key)
	}
}
