package deploy

import (
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

// localCluster is a directory and ports for deploy/local-cluster.sh.
type localCluster struct {
	dir       string
	args, env []string
	// nodes are only addresses: the script runs them.
	nodes testbed.Cluster
}

func newLocalCluster(t *testing.T) *localCluster {
	c := &localCluster{dir: t.TempDir()}
	c.addShard()
	return c
}

// addShard makes the next run one of three more nodes.
func (c *localCluster) addShard() {
	if c.nodes = append(c.nodes, testbed.NewCluster("", "")...); len(c.nodes) > 3 {
		c.args = []string{strconv.Itoa(len(c.nodes) / 3)}
	}
	var clientPorts, peerPorts string
	for _, node := range c.nodes {
		clientPorts += strings.Replace(node.Addr, "127.0.0.1:", " ", 1)
		peerPorts += strings.Replace(node.PeerAddr, "127.0.0.1:", " ", 1)
	}
	c.env = append(os.Environ(), "CLIENT_PORTS="+clientPorts, "PEER_PORTS="+peerPorts)
}

// command returns the script as a shell would start it, in a process group of its own.
func (c *localCluster) command(t *testing.T) *exec.Cmd {
	script, err := filepath.Abs(root + "/deploy/local-cluster.sh")
	require.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), script, c.args...)
	cmd.Dir, cmd.Env, cmd.SysProcAttr = c.dir, c.env, &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	return cmd
}

func TestLocalClusterExplainsBadArguments(t *testing.T) {
	for argument, want := range map[string]string{"0": "usage", "two": "usage", "2": "take 6 ports each"} {
		c := newLocalCluster(t)
		c.args = []string{argument}
		output, err := c.command(t).CombinedOutput()
		require.Error(t, err)
		assert.Contains(t, string(output), want)
	}
}
