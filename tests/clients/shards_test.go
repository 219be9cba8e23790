//go:build clients

package clients

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

// twoShards returns two clusters of three nodes, once every node knows that each has half the slots.
func twoShards(t *testing.T, password string) (first, second testbed.Cluster) {
	t.Helper()
	// On a busy machine an election can outlast the default timeout.
	first = testbed.NewCluster(binary, t.TempDir(), "--request-timeout", "10s")
	second = testbed.NewCluster(binary, t.TempDir(), "--request-timeout", "10s")
	all := start(t, slices.Concat(first, second), password)
	require.Equal(t, "OK\n", tool(t, first[0], "", "redis-cli", "RL.SHARD", "ADD", "second", second[0].PeerAddr))
	for _, s := range all {
		require.NoError(t, testbed.Await(func() error {
			status := tool(t, s, "", "redis-cli", "RL.SHARD", "STATUS")
			members := tool(t, s, "", "redis-cli", "CLUSTER", "NODES")
			if strings.Count(status, "slots\n8192\nmoving\n0\n") != 2 || strings.Count(members, "connected") != len(all) {
				return fmt.Errorf("%s says %q and %q", s.Addr, status, members)
			}
			return nil
		}))
	}
	return first, second
}

func TestClientsWorkThroughEitherShard(t *testing.T) {
	const password = "open sesame"
	first, second := twoShards(t, password)
	for name, s := range map[string]*testbed.Server{"first": first[1], "second": second[1]} {
		t.Run("redis-cli --cluster check at the "+name, func(t *testing.T) {
			report := tool(t, s, "", "redis-cli", "--cluster", "check", s.Addr)
			assert.Contains(t, report, "All nodes agree about slots configuration")
			assert.Contains(t, report, "All 16384 slots covered")
			assert.Equal(t, 2, strings.Count(report, "8192 slots | 2 "), report)
		})

		t.Run("a Sentinel client at the "+name, func(t *testing.T) {
			rdb := newFailoverClient([]string{s.Addr}, password)
			defer rdb.Close()
			// The slots of these two are in different halves.
			for _, tag := range []string{"{a}", "{b}"} {
				limiter := meter(tag + name)
				require.NoError(t, rdb.Do(t.Context(), command("RL.CHECK", limiter)...).Err())
				assert.EqualValues(t, 1, charged(t, first[0], limiter))
				assert.EqualValues(t, 1, charged(t, second[0], limiter))
			}
		})
	}
	for _, s := range []*testbed.Server{first[0], second[0]} {
		assert.Equal(t, "2\n", tool(t, s, "", "redis-cli", "DBSIZE"), "each shard holds one key of each client")
	}
}

func TestThePoliciesFileLoadsAsItSays(t *testing.T) {
	example, err := os.ReadFile("../../deploy/policies.txt")
	require.NoError(t, err)
	documented := regexp.MustCompile(`(?m)^# +(grep .*)`).FindSubmatch(example)
	require.NotNil(t, documented)
	s := oneNode(t, "open sesame")[0]
	host, port, _ := net.SplitHostPort(s.Addr)
	load := func(text string) (string, error) {
		checkout := t.TempDir()
		require.NoError(t, os.Mkdir(filepath.Join(checkout, "deploy"), 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(checkout, "deploy", "policies.txt"), []byte(text), 0o600))
		cmd := exec.CommandContext(t.Context(), "sh", "-c", fmt.Sprintf("%s -h %s -p %s", documented[1], host, port))
		cmd.Dir, cmd.Env = checkout, append(os.Environ(), "REDISCLI_AUTH="+s.Options.Password)
		output, err := cmd.CombinedOutput()
		return string(output), err
	}

	for loads := range 2 {
		output, err := load(string(example))
		require.NoError(t, err, output)
		assert.Contains(t, output, fmt.Sprint("errors: 0, replies: ", strings.Count(string(example), "\nRL.")))
		assert.Regexp(t, fmt.Sprintf(`^1\n5\n%d\n`, 4-loads), tool(t, s, "", "redis-cli", "RL.CHECK", "login:ann"), "loading keeps usage")
	}

	output, err := load(string(example) + "RL.POLICY SET free burst token many 1m\n")
	require.Error(t, err, output)
	assert.Regexp(t, `(?s)ERR .*many.*errors: 1,`, output)
	assert.Contains(t, tool(t, s, "", "redis-cli", "RL.POLICY", "GET", "free"), "monthly", "the bad line changed nothing")
}
