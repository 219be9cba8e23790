//go:build long

package faults

import (
	"bytes"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

func TestHooksAreNotInTheReleaseBinary(t *testing.T) {
	t.Parallel()
	for path, hooked := range map[string]bool{releaseBinary: false, faultyBinary(t): true} {
		program, err := os.ReadFile(path)
		require.NoError(t, err)
		for _, trace := range []string{"LIMITKV_FAULT_DIR", "crashing on purpose", "internal/fault.setting", "(*stateMachine).applyUncommitted"} {
			assert.Equal(t, hooked, bytes.Contains(program, []byte(trace)), "%q in %s", trace, path)
		}

		n := newNode(t, testbed.NewServer(path, t.TempDir()))
		n.set("clock", "24h")
		n.start()
		require.NoError(t, n.AwaitReady())
		c := caller{server: n.Server}
		assert.Equal(t, hooked, time.Until(c.serverTime(t)) > time.Hour, "whether %s obeys a setting", path)
		c.hangUp()
	}
}
