// Package gateways tests the Envoy and HTTP front ends of the real server, and the examples in
// deploy/gateways. The tests with real proxies need the tag "clients", and the programs that
// .ci/run installs.
package gateways

import (
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

const (
	examples = "../../deploy/gateways"
	password = "open sesame"
)

// binary is the server that TestMain built.
var binary string

func TestMain(m *testing.M) { testbed.Main(&binary, m.Run) }

// node is a server with both gateways.
type node struct {
	*testbed.Server
	envoyAddr, checkAddr string
}

// withGateways gives a server that has not started both gateways and the password.
func withGateways(t *testing.T, s *testbed.Server, rules string) *node {
	n := &node{s, testbed.FreeAddr(), testbed.FreeAddr()}
	s.Flags = append(s.Flags, "--envoy-addr", n.envoyAddr, "--envoy-config", rules, "--check-addr", n.checkAddr)
	s.Env, s.Options.Password = []string{"LIMITKV_PASSWORD=" + password}, password
	t.Cleanup(s.Kill)
	return n
}

func (n *node) start(t *testing.T) *node {
	require.NoError(t, testbed.Cluster{n.Server}.Start())
	return n
}

// do runs commands that must succeed, and returns the last reply.
func (n *node) do(t *testing.T, commands ...string) (reply any) {
	t.Helper()
	rdb := n.Client()
	defer rdb.Close()
	for _, command := range commands {
		var args []any
		for word := range strings.FieldsSeq(command) {
			args = append(args, word)
		}
		var err error
		reply, err = rdb.Do(t.Context(), args...).Result()
		require.NoError(t, err, command)
	}
	return reply
}

func writeFile(t *testing.T, path, text string) string {
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(t, os.WriteFile(path, []byte(text), 0o644))
	return path
}

func readExample(t *testing.T, name string) string {
	text, err := os.ReadFile(filepath.Join(examples, name))
	require.NoError(t, err)
	return string(text)
}

// response is an HTTP response that has been read.
type response struct {
	status int
	header http.Header
	body   string
}

// fetch makes a request with headers such as "Name: value", on a new connection.
func fetch(method, url, body string, headers ...string) (response, error) {
	request, err := http.NewRequest(method, url, strings.NewReader(body))
	if err != nil {
		return response{}, err
	}
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		request.Header.Add(name, value)
	}
	return sendRequest(request, &http.Transport{DisableKeepAlives: true})
}

func sendRequest(request *http.Request, transport *http.Transport) (response, error) {
	client := http.Client{Timeout: testbed.Patience, Transport: transport}
	reply, err := client.Do(request)
	if err != nil {
		return response{}, err
	}
	defer reply.Body.Close()
	text, err := io.ReadAll(reply.Body)
	return response{reply.StatusCode, reply.Header, string(text)}, err
}
