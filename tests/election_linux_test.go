package tests

import (
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestALeaderIsElectedOnSlowDisks(t *testing.T) {
	t.Parallel()
	// With -D the server stays the test's own child, and strace ends with it.
	slowly := []string{
		"strace", "-D", "-f", "--seccomp-bpf", "-o", "/dev/null", "-e", "trace=fsync,fdatasync",
		"-e", "inject=fsync,fdatasync:delay_exit=250ms",
	}
	if output, err := exec.Command(slowly[0], append(slowly[1:], "true")...).CombinedOutput(); err != nil {
		t.Skipf("strace cannot delay syncs here: %v: %s", err, output)
	}
	c := startCluster(t)
	c.Kill()
	for _, s := range c {
		s.Wrapper = slowly
	}
	start(t, c...)
	leader, survivors := leaderOf(t, c)
	client := connect(t, survivors[0])
	expect(t, client, "RL.CHECK k log 5 1h", "1 5 4 0 #")
	leader.Kill()
	require.NoError(t, replies(client, "RL.CHECK k log 5 1h", "1 5 3 0 #"))
}
