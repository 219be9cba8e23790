package gateways

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

// readPeakRSS returns the highest resident size that the node has had, in bytes.
func (n *node) readPeakRSS(t *testing.T) int {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", n.PID()))
	require.NoError(t, err)
	_, value, _ := strings.Cut(string(status), "VmHWM:")
	var kibibytes int
	_, err = fmt.Sscan(value, &kibibytes)
	require.NoError(t, err)
	return kibibytes << 10
}

// buildLargeRules returns rulesOf(2), padded with further descriptors to at least fileBytes.
func buildLargeRules(fileBytes int) string {
	text := []byte(rulesOf(2))
	for i := 0; len(text) < fileBytes; i++ {
		text = fmt.Appendf(text, "- key: user\n  value: u%d\n  rate_limit:\n    unit: day\n    requests_per_unit: 5\n", i)
	}
	return string(text)
}

func TestStartup_LoadsRulesBeyondMemoryBudget(t *testing.T) {
	path := writeFile(t, rulesFile(t, 1), buildLargeRules(1<<20))
	n := withGateways(t, testbed.NewServer(binary, t.TempDir(), "--max-memory", "64MiB"), path).start(t)
	assert.Contains(t, n.Log(), "reloading them will be refused")
	assert.Equal(t, []bool{true, true, false}, []bool{n.passes(t, "alice"), n.passes(t, "alice"), n.passes(t, "alice")})
}

func TestReload_StaysWithinMaxMemory(t *testing.T) {
	path := rulesFile(t, 1)
	n := withGateways(t, testbed.NewServer(binary, t.TempDir(), "--max-memory", "128MiB"), path).start(t)
	reload := func(fileBytes int, expectedLog string) {
		require.NoError(t, os.Rename(writeFile(t, path+".new", buildLargeRules(fileBytes)), path))
		require.NoError(t, testbed.Await(func() error {
			if log := n.Log(); !strings.Contains(log, expectedLog) {
				return errors.New(log)
			}
			return nil
		}))
	}
	reload(3700<<10, "raise --max-memory, or split the rules")
	assert.Equal(t, []bool{true, false}, []bool{n.passes(t, "alice"), n.passes(t, "alice")}, "the old rules stay")
	reload(900<<10, "reloaded the Envoy rules")
	assert.True(t, n.passes(t, "alice"))
	assert.Less(t, n.readPeakRSS(t), 128<<20)
	assert.NotContains(t, n.Log(), "memory is short")
}
