//go:build long

package tests

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestNodeThatWasAwayCatchesUp(t *testing.T) {
	t.Parallel()
	const installed = "Installed remote snapshot"
	c := startCluster(t, "--log-level=debug")
	away := c[2]
	away.Kill()
	plant(t, c[0], "brief")
	start(t, away)
	promote(t, away)
	verify(t, away, "brief")

	away.Kill()
	earlier := strings.Count(away.Log(), installed)
	plant(t, c[0], "long")
	for _, s := range c[:2] {
		compact(t, s)
		compact(t, s) // The first snapshot may have left the newer entries in the log.
	}
	plant(t, c[0], "latest")
	start(t, away)
	assert.Greater(t, strings.Count(away.Log(), installed), earlier)
	promote(t, away)
	verify(t, away, "brief", "long", "latest")
}
