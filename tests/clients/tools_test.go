//go:build clients

package clients

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

// tool runs redis-cli or redis-benchmark against a server, and returns what it printed.
// It must succeed and have nothing to complain of.
func tool(t *testing.T, s *testbed.Server, input, name string, args ...string) string {
	t.Helper()
	host, port, _ := net.SplitHostPort(s.Addr)
	cmd := exec.CommandContext(t.Context(), name, append([]string{"-h", host, "-p", port}, args...)...)
	var complaints strings.Builder
	cmd.Env, cmd.Stdin, cmd.Stderr = append(os.Environ(), "REDISCLI_AUTH="+s.Options.Password), strings.NewReader(input), &complaints
	output, err := cmd.Output()
	require.NoError(t, err, "%s%s", output, &complaints)
	require.Empty(t, complaints.String())
	return string(output)
}

func TestRedisCLI(t *testing.T) {
	leader, followers := threeNodes(t, "open sesame")
	node := oneNode(t, "open sesame")[0]
	each := func(t *testing.T, s *testbed.Server) {
		for _, mode := range []string{"-2", "-3", "-c"} {
			assert.Equal(t, "1\n100\n99\n0\n600\n", tool(t, s, "", "redis-cli", mode, "RL.CHECK", t.Name()+mode, "token", "100", "60"))
		}
		calls := strings.Repeat("RL.CHECK "+strings.Join(meter(t.Name()), " ")+"\r\n", 5000)
		assert.Contains(t, tool(t, s, calls, "redis-cli", "--pipe"), "errors: 0, replies: 5000")
		assert.EqualValues(t, 5000, charged(t, s, meter(t.Name())))
	}
	t.Run("one node", func(t *testing.T) { each(t, node) })
	t.Run("follower", func(t *testing.T) { each(t, followers[0]) })
	leader.Kill()
	t.Run("leader killed", func(t *testing.T) { each(t, followers[0]) })
}

func TestRedisCLIShowsArgumentHints(t *testing.T) {
	// Each line is what has been typed, and the hint that must follow it.
	const hints = `"RL.CHECK " "key [algo] [limit] [window] [COST n] [BURST n] [ID id] [KEEP duration] [BLOCK duration] [TZ zone] [FROM start] [GLOBAL] [PARTIAL] [DEFAULT policy] [DETAILS]"
"RL.CHECK user:1 token " "[limit] [window] [COST n] [BURST n] [ID id] [KEEP duration] [BLOCK duration] [TZ zone] [FROM start] [GLOBAL] [PARTIAL] [DEFAULT policy] [DETAILS]"
"RL.PEEK user:1 token 100 60 COST 2 " "[BURST n] [TZ zone] [FROM start] [GLOBAL] [DEFAULT policy] [DETAILS]"
"RL.RESET " "key [key ...]"
`
	file := filepath.Join(t.TempDir(), "hints")
	require.NoError(t, os.WriteFile(file, []byte(hints), 0o600))
	assert.Contains(t, tool(t, oneNode(t, "open sesame")[0], "", "redis-cli", "--test_hint_file", file), "4/4 passed")
}

func TestRedisBenchmark(t *testing.T) {
	leader, followers := threeNodes(t, "open sesame")
	const calls = 3200
	each := func(t *testing.T, s *testbed.Server) {
		for name, options := range map[string][]string{"plain": {"-P", "1"}, "pipelined": {"-P", "16", "-3"}} {
			limiter := meter(t.Name() + name)
			options = append(options, "-a", s.Options.Password, "--csv", "-n", fmt.Sprint(calls), "RL.CHECK")
			tool(t, s, "", "redis-benchmark", append(options, limiter...)...)
			assert.EqualValues(t, calls, charged(t, s, limiter), name)
		}
	}
	t.Run("one node", func(t *testing.T) { each(t, oneNode(t, "open sesame")[0]) })
	leader.Kill()
	t.Run("leader killed", func(t *testing.T) { each(t, followers[0]) })
}
