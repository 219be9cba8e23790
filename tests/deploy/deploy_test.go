// Package deploy checks the files in deploy/, the Dockerfile and docs/operations.md against
// the real server.
package deploy

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

// root is the top of the checkout.
const root = "../.."

// binary is the server that TestMain built.
var binary string

func TestMain(m *testing.M) { testbed.Main(&binary, m.Run) }

// read returns a file of the checkout.
func read(t *testing.T, name string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(root, name))
	require.NoError(t, err)
	return string(data)
}

// run runs a program that must succeed, with more variables, and returns its output.
func run(t *testing.T, dir string, env []string, name string, args ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), name, args...)
	var complaints strings.Builder
	cmd.Dir, cmd.Env, cmd.Stderr = dir, append(os.Environ(), env...), &complaints
	output, err := cmd.Output()
	require.NoError(t, err, "%s %v: %s", name, args, &complaints)
	return strings.TrimSpace(string(output))
}

// find returns what the pattern's last group matches in text, sorted and without repeats.
func find(pattern, text string) (found []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[len(match)-1])
	}
	slices.Sort(found)
	return slices.Compact(found)
}

// charge uses one of the hundred units of a limiter on a server, and returns how many remain.
func charge(t *testing.T, s *testbed.Server) int64 {
	t.Helper()
	rdb := s.Client()
	defer rdb.Close()
	reply, err := rdb.Do(t.Context(), "RL.CHECK", "user:1", "log", 100, "1d").Int64Slice()
	require.NoError(t, err)
	return reply[2]
}
