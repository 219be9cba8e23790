//go:build long

package deploy

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

// start waits for the script to say that the cluster is ready, and returns the nodes' process
// ids and a function that presses Ctrl-C.
func (c *localCluster) start(t *testing.T) (pids []string, interrupt func()) {
	output, err := os.Create(filepath.Join(c.dir, "output"))
	require.NoError(t, err)
	defer output.Close()
	cmd := c.command(t)
	cmd.Stdout, cmd.Stderr = output, output
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // After a failure, the nodes must be gone before their directory.

	var said []byte
	require.NoError(t, testbed.Await(func() (err error) {
		said, err = os.ReadFile(output.Name())
		if pids = find(`pid (\d+)`, string(said)); !strings.Contains(string(said), "Ready") {
			return errors.Join(errors.New(string(said)), err)
		}
		return nil
	}))
	require.Len(t, pids, len(c.nodes))
	assert.NotContains(t, string(said), "not added")
	return pids, func() {
		require.NoError(t, syscall.Kill(-cmd.Process.Pid, syscall.SIGINT))
		require.NoError(t, cmd.Wait())
		requireStopped(t, c.nodes)
	}
}

func TestLocalClusterServesStopsAndResumes(t *testing.T) {
	c := newLocalCluster(t)
	_, interrupt := c.start(t)
	for i, node := range c.nodes {
		assert.EqualValues(t, 99-i, charge(t, node))
	}
	interrupt()
	assert.DirExists(t, filepath.Join(c.dir, "limitkv-cluster", "n1"))

	pids, interrupt := c.start(t)
	info, err := c.nodes[0].Info()
	require.NoError(t, err)
	require.Contains(t, pids, info["process_id"])
	pid, err := strconv.Atoi(info["process_id"])
	require.NoError(t, err)
	require.NoError(t, syscall.Kill(pid, syscall.SIGKILL))
	assert.EqualValues(t, 96, charge(t, c.nodes[1]), "the others go on, with the first run's charges")
	interrupt()
}

func TestLocalClusterGrowsToTwoShardsAndResumesThem(t *testing.T) {
	const password = "sésame ouvre-toi"
	t.Setenv("LIMITKV_PASSWORD", password)
	c := newLocalCluster(t)
	single := *c
	c.nodes[0].Options.Password = password
	_, interrupt := c.start(t)
	assert.EqualValues(t, 99, charge(t, c.nodes[0]))
	interrupt()

	c.addShard()
	last := c.nodes[5]
	last.Options.Password = password
	for run := range 2 {
		_, interrupt = c.start(t)
		rdb := last.Client()
		require.NoError(t, testbed.Await(func() error {
			reply, err := rdb.Do(t.Context(), "RL.SHARD", "STATUS").Result()
			if status := fmt.Sprint(reply); strings.Count(status, "slots:8192") != 2 || strings.Count(status, "moving:0") != 2 {
				return errors.Join(errors.New(status), err)
			}
			return nil
		}))
		rdb.Close()
		assert.EqualValues(t, 98-run, charge(t, last))
		interrupt()
	}

	output, err := single.command(t).CombinedOutput()
	require.Error(t, err)
	assert.Contains(t, string(output), "has more shards than 1")
}

func requireStopped(t *testing.T, nodes testbed.Cluster) {
	for _, node := range nodes {
		_, err := node.Info()
		require.ErrorIs(t, err, syscall.ECONNREFUSED)
	}
}

func TestLocalClusterExplainsATakenPort(t *testing.T) {
	c := newLocalCluster(t)
	taken, err := net.Listen("tcp", c.nodes[2].Addr)
	require.NoError(t, err)
	defer taken.Close()

	output, err := c.command(t).CombinedOutput()
	require.Error(t, err)
	assert.Regexp(t, "n3 did not start: .*already in use", string(output))
	requireStopped(t, c.nodes[:2])
}
