//go:build long

package faults

import (
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"

	"github.com/google/renameio/v2"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

// node is a server that can be told to misbehave, through the settings of internal/fault.
type node struct {
	*testbed.Server
	t *testing.T
	// source is the IP address that it calls from, and proxy where its peers call it.
	source, proxy string
	// stopped is set while it is down on purpose. Any other exit fails the test.
	stopped bool
}

func newNode(t *testing.T, server *testbed.Server) *node {
	n := &node{Server: server, t: t, stopped: true}
	require.NoError(t, os.MkdirAll(n.settings(), 0o700))
	n.Env = []string{"LIMITKV_FAULT_DIR=" + n.settings()}
	t.Cleanup(n.Kill)
	return n
}

func (n *node) settings() string { return filepath.Join(n.Home, "faults") }

func (n *node) set(name, value string) {
	require.NoError(n.t, renameio.WriteFile(filepath.Join(n.settings(), name), []byte(value), 0o600))
}

func (n *node) unset(names ...string) {
	for _, name := range names {
		require.NoError(n.t, os.RemoveAll(filepath.Join(n.settings(), name)))
	}
}

func (n *node) requireAlive() {
	require.True(n.t, n.stopped || n.Running(), "%s exited by itself", n.ID)
}

func (n *node) start() {
	require.NoError(n.t, n.Start())
	n.stopped = false
}

func (n *node) kill() {
	n.requireAlive()
	n.Kill()
	n.stopped = true
}

// restart stops the node as an operator would, and waits until it is back.
func (n *node) restart() {
	require.NoError(n.t, n.Stop(), "%s did not stop cleanly", n.ID)
	n.start()
	require.NoError(n.t, n.AwaitReady())
}

func (n *node) wipe() {
	n.kill()
	require.NoError(n.t, os.RemoveAll(n.DataDir()))
}

// signal does nothing to a node that is down.
func (n *node) signal(signal syscall.Signal) {
	if !n.stopped {
		require.NoError(n.t, n.Signal(signal), "%s exited by itself", n.ID)
	}
}

// applied returns the last entry that the node has applied, or 0 if it does not answer.
func (n *node) applied() int {
	info, _ := n.Info()
	index, _ := strconv.Atoi(info["raft_applied"])
	return index
}

// says reports whether the node answers INFO with that value in a field.
func (n *node) says(field, value string) bool {
	info, err := n.Info()
	return err == nil && info[field] == value
}
