package tests

import (
	"bufio"
	"fmt"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"
)

// mounted runs mount(8) on a new folder, in a mount namespace that lasts as long as the test,
// and returns a path by which other processes reach that folder.
func mounted(t *testing.T, args ...string) string {
	t.Helper()
	dir := t.TempDir()
	holder := exec.Command("unshare", append([]string{"-Urm", "sh", "-c", `mount "$@" && echo mounted && exec cat`, "sh"}, append(args, dir)...)...)
	input, err := holder.StdinPipe()
	require.NoError(t, err)
	output, err := holder.StdoutPipe()
	require.NoError(t, err)
	holder.Stderr = holder.Stdout
	if err := holder.Start(); err != nil {
		t.Skipf("this machine cannot make a mount namespace: %v", err)
	}
	t.Cleanup(func() { _, _ = input.Close(), holder.Wait() })
	if said, _ := bufio.NewReader(output).ReadString('\n'); said != "mounted\n" {
		t.Skipf("this machine cannot mount in a namespace: %s", said)
	}
	return fmt.Sprintf("/proc/%d/root%s", holder.Process.Pid, dir)
}
