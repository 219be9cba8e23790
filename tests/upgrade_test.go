package tests

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/tests/testbed"
)

// The previous release, from which a cluster must upgrade one node at a time.
const (
	previousCommit = "4319acb"
	previousFormat = format.V2
)

const versionRaised = "raised its format version"

// buildOldBinary builds that release once, beside the current binary.
var buildOldBinary = sync.OnceValues(func() (string, error) {
	dir := filepath.Dir(binary)
	archive, old := filepath.Join(dir, "old.tar"), filepath.Join(dir, "limitkv-old")
	for _, step := range [][]string{
		{"git", "-C", "..", "archive", "--prefix=old/", "-o", archive, previousCommit},
		{"tar", "-xf", archive, "-C", dir},
		// With -trimpath, the build cache serves every later run, whatever its directory.
		{"go", "build", "-C", filepath.Join(dir, "old"), "-trimpath", "-pgo=off", "-buildvcs=false", "-o", old, "./cmd/limitkv"},
	} {
		if output, err := exec.Command(step[0], step[1:]...).CombinedOutput(); err != nil {
			return "", fmt.Errorf("%s: %w: %s", step, err, output)
		}
	}
	return old, nil
})

// runOld makes servers run the old release from their next start.
func runOld(t *testing.T, servers ...*testbed.Server) {
	if exec.Command("git", "cat-file", "-e", previousCommit+"^{commit}").Run() != nil {
		t.Skipf("commit %s is not available, as in a shallow clone or a source archive", previousCommit)
	}
	old, err := buildOldBinary()
	require.NoError(t, err)
	for _, s := range servers {
		s.Binary = old
	}
}

func storedFormat(t *testing.T, s *testbed.Server, version format.Version) error {
	meta := string(readFile(t, filepath.Join(s.DataDir(), "limitkv.json")))
	return unless(strings.Contains(meta, fmt.Sprintf(`"format":%d`, version)), meta)
}

// plantWithPolicies creates, under prefix, every kind of state that the previous release supports.
func plantWithPolicies(t *testing.T, s *testbed.Server, prefix string) {
	t.Helper()
	play(t, connect(t, s), prefixed(planting+plantingPolicies, prefix))
}

// verifyWithPolicies checks the state that plantWithPolicies created under each of prefixes.
func verifyWithPolicies(t *testing.T, s *testbed.Server, prefixes ...string) {
	t.Helper()
	for _, prefix := range prefixes {
		play(t, connect(t, s), prefixed(inspection+inspectionOfPolicies, prefix))
	}
}

func TestRollingUpgradeUnderLoad(t *testing.T) {
	t.Parallel()
	for _, stopped := range []string{"leader", "follower"} {
		t.Run("each is stopped as the "+stopped, func(t *testing.T) {
			t.Parallel()
			c := newCluster(t)
			runOld(t, c...)
			start(t, c...)
			plantWithPolicies(t, c[0], "old")
			prefixes, total := []string{"old"}, int64(0)
			for i, s := range c {
				others := slices.Delete(slices.Clone(c), i, i+1)
				l := startLoad(t, connect(t, others[0]), connect(t, others[1]))
				promote(t, map[string]*testbed.Server{"leader": s, "follower": others[0]}[stopped])
				for _, member := range c {
					require.NoError(t, storedFormat(t, member, previousFormat))
				}
				require.NoError(t, s.Stop())
				l.progress(t)
				s.Binary = binary
				require.NoError(t, s.Start())
				// Every node leads in every mix of releases, and answers from its own state.
				for _, leader := range c {
					require.NoError(t, leader.AwaitReady())
					promote(t, leader)
					l.progress(t)
					verifyWithPolicies(t, leader, prefixes...)
				}
				plantWithPolicies(t, s, s.ID)
				prefixes, total = append(prefixes, s.ID), total+l.finish()
				require.Empty(t, l.failures())
				require.Equal(t, total, charged(t, s))
			}
			for _, s := range c {
				awaitLog(t, s, versionRaised)
				eventually(t, func() error { return storedFormat(t, s, format.Latest) })
				require.True(t, s.Running())
			}

			// The logs now hold entries of both versions.
			c.Kill()
			start(t, c...)
			verifyWithPolicies(t, c[0], prefixes...)
			require.Equal(t, total, charged(t, c[0]))
		})
	}
}

func TestAnOldReleaseCannotJoinAfterTheUpgrade(t *testing.T) {
	t.Parallel()
	c, joiner := newCluster(t), newJoiner(t, "n4")
	runOld(t, joiner)
	start(t, c...)
	launch(t, joiner)
	expect(t, connect(t, c[0]), "RL.CLUSTER ADD n4 "+joiner.PeerAddr, "(error) ERR ...supports format version 2...upgrade...")

	member := c[2]
	eventually(t, func() error { return storedFormat(t, member, format.Latest) })
	member.Kill()
	runOld(t, member)
	assert.Contains(t, refusal(t, member), "format version 3 is newer")

	wipe(t, member)
	launch(t, member)
	eventually(t, func() error { return unless(strings.Contains(c[0].Log()+c[1].Log(), "cannot rejoin"), "no refusal") })
	assert.Equal(t, "0", infoField(t, member, "ready"))
}
