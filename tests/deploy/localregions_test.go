//go:build long

package deploy

import (
	"errors"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

// localRegions returns deploy/local-regions.sh as a shell would start it, and the addresses of its servers.
func localRegions(t *testing.T) (*exec.Cmd, testbed.Cluster) {
	script, err := filepath.Abs(root + "/deploy/local-regions.sh")
	require.NoError(t, err)
	regions := testbed.Cluster{testbed.NewServer("", ""), testbed.NewServer("", "")}
	for _, s := range regions {
		s.Options.Password = "sesame"
	}
	ports := strings.ReplaceAll(strings.Join(regions.Addrs(), " "), "127.0.0.1:", "")
	cmd := exec.CommandContext(t.Context(), script)
	cmd.Dir, cmd.SysProcAttr = t.TempDir(), &syscall.SysProcAttr{Setpgid: true}
	cmd.Env = append(os.Environ(), "CLIENT_PORTS="+ports, "LIMITKV_PASSWORD=sesame")
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	return cmd, regions
}

func TestLocalRegionsShareAQuotaAndStop(t *testing.T) {
	cmd, regions := localRegions(t)
	output, err := os.Create(filepath.Join(cmd.Dir, "output"))
	require.NoError(t, err)
	defer output.Close()
	cmd.Stdout, cmd.Stderr = output, output
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // After a failure, the servers must be gone before their directory.
	require.NoError(t, testbed.Await(func() error {
		said, err := os.ReadFile(output.Name())
		if !strings.Contains(string(said), "Ready") {
			return errors.Join(errors.New(string(said)), err)
		}
		return nil
	}))

	for i, s := range regions {
		assert.EqualValues(t, 99, charge(t, s), "a limit is regional by default")
		rdb := s.Client()
		reply, err := rdb.Do(t.Context(), "RL.CHECK", "user:1", "log", 100, "1d", "GLOBAL").Int64Slice()
		require.NoError(t, errors.Join(err, rdb.Close()))
		assert.EqualValues(t, 99-i, reply[2])
	}
	require.NoError(t, syscall.Kill(-cmd.Process.Pid, syscall.SIGINT))
	require.NoError(t, cmd.Wait())
	requireStopped(t, regions)
}

func TestLocalRegionsExplainsATakenPort(t *testing.T) {
	cmd, regions := localRegions(t)
	taken, err := net.Listen("tcp", regions[1].Addr)
	require.NoError(t, err)
	defer taken.Close()

	output, err := cmd.CombinedOutput()
	require.Error(t, err)
	assert.Regexp(t, "far did not start: .*already in use", string(output))
	requireStopped(t, regions[:1])
}
