//go:build long

package tests

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestOldAndNewNodesReadEachOthersSnapshotsAndDirectories(t *testing.T) {
	t.Parallel()
	c := newCluster(t, "--log-level=debug")
	old := c[2]
	runOld(t, old)
	start(t, c...)
	awaitLog(t, c[0], "founded the cluster")
	plantWithPolicies(t, c[0], "a")

	wipe(t, old)
	for _, s := range c[:2] {
		compact(t, s)
		compact(t, s) // The first snapshot may have left the newer entries in the log.
	}
	earlier := len(old.Log())
	start(t, c...)
	assert.Contains(t, old.Log()[earlier:], "Installed remote snapshot")
	promote(t, old)
	verifyWithPolicies(t, old, "a")

	wipe(t, c[1])
	start(t, c...)
	promote(t, c[1])
	verifyWithPolicies(t, c[1], "a")

	// Until the version rises, the upgrade can be taken back.
	c.Kill()
	runOld(t, c...)
	start(t, c...)
	for _, s := range c[:2] {
		promote(t, s)
		verifyWithPolicies(t, s, "a")
	}
}
