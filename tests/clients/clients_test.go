// Package clients runs unmodified Redis clients, set up as docs/clients.md shows, against
// real servers. Those that need more than Go are behind the build tag "clients": they need
// redis-cli, redis-benchmark, node and a python3 with redis-py on PATH, and "npm ci" run here.
package clients

import (
	"fmt"
	"os"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

// binary is the server that TestMain built.
var binary string

func TestMain(m *testing.M) { testbed.Main(&binary, m.Run) }

// start runs servers, with a password unless it is empty, until the test ends.
func start(t *testing.T, servers testbed.Cluster, password string) testbed.Cluster {
	t.Helper()
	for _, s := range servers {
		s.Env, s.Options.Password = []string{"LIMITKV_PASSWORD=" + password}, password
	}
	t.Cleanup(servers.Kill)
	require.NoError(t, servers.Start())
	return servers
}

func oneNode(t *testing.T, password string) testbed.Cluster {
	t.Helper()
	return start(t, testbed.Cluster{testbed.NewServer(binary, t.TempDir())}, password)
}

func threeNodes(t *testing.T, password string) (leader *testbed.Server, followers testbed.Cluster) {
	t.Helper()
	// On a busy machine an election can outlast the default timeout.
	nodes := start(t, testbed.NewCluster(binary, t.TempDir(), "--request-timeout", "10s"), password)
	leader, followers, err := nodes.Leader()
	require.NoError(t, err)
	return leader, followers
}

// meterLimit is the limit of a meter: a limiter that is never reached and gives nothing
// back during a test, so that what remains tells exactly what was charged.
const meterLimit = 1_000_000

// meter returns the arguments of RL.CHECK for a key's meter.
func meter(key string, options ...string) []string {
	return append([]string{key, "log", fmt.Sprint(meterLimit), "1d"}, options...)
}

// charged asks a server, over a connection of its own, how much of a limiter has been used.
func charged(t *testing.T, s *testbed.Server, limiter []string) int64 {
	t.Helper()
	rdb := s.Client()
	defer rdb.Close()
	reply, err := rdb.Do(t.Context(), command("RL.PEEK", limiter)...).Int64Slice()
	require.NoError(t, err)
	return reply[1] - reply[2]
}

// command returns a command in the form that go-redis takes.
func command(name string, args []string) []any {
	words := []any{name}
	for _, arg := range args {
		words = append(words, arg)
	}
	return words
}

// snippets returns the code blocks of docs/clients.md in a language, by the name that
// follows the language on the opening fence.
func snippets(t *testing.T, language string) map[string]string {
	t.Helper()
	page, err := os.ReadFile("../../docs/clients.md")
	require.NoError(t, err)
	found := map[string]string{}
	for _, block := range regexp.MustCompile("(?s)```"+language+` (\S+)\n(.*?)`+"```").FindAllStringSubmatch(string(page), -1) {
		found[block[1]] = block[2]
	}
	require.NotEmpty(t, found)
	return found
}
