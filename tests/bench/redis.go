//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/redis/go-redis/v9"

	"github.com/limitkv/limitkv/tests/testbed"
)

// redisServers has the primary first.
type redisServers []*redisNode

type redisNode struct {
	endpoint
	process *exec.Cmd
	admin   *redis.Client
}

func (l *lab) startRedis(s setup, home string) (servers, error) {
	var nodes redisServers
	for i := range s.nodes {
		var flags []string
		if i > 0 {
			host, port, _ := net.SplitHostPort(nodes[0].addr)
			flags = []string{"--replicaof", host, port}
		}
		node, err := l.startRedisNode(s, filepath.Join(home, strconv.Itoa(i)), flags)
		if node != nil {
			nodes = append(nodes, node)
		}
		if err != nil {
			return nodes, err
		}
	}
	for _, script := range scripts {
		if err := nodes[0].admin.ScriptLoad(context.Background(), script).Err(); err != nil {
			return nodes, err
		}
	}
	return nodes, nil
}

func (l *lab) startRedisNode(s setup, dir string, flags []string) (*redisNode, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	node := &redisNode{endpoint: endpoint{addr: testbed.FreeAddr()}}
	host, port, _ := net.SplitHostPort(node.addr)
	listen := []string{"--port", port}
	if s.tls {
		node.tls = l.identity.client
		listen = []string{"--port", "0", "--tls-port", port, "--tls-auth-clients", "no", "--tls-cert-file", l.identity.certFile, "--tls-key-file", l.identity.keyFile}
	}
	persist := map[durability][]string{
		everySecond: {"--appendonly", "yes", "--appendfsync", "everysec"},
		always:      {"--appendonly", "yes", "--appendfsync", "always"},
	}[s.durability]
	logFile := filepath.Join(dir, "log")
	args := slices.Concat(l.cores.taskset(s.cores), []string{
		"redis-server", "--bind", host, "--dir", dir, "--logfile", logFile, "--save", "", "--repl-diskless-sync-delay", "0",
	}, listen, persist, flags)
	node.process = exec.Command(args[0], args[1:]...)
	node.process.Stderr = os.Stderr
	// The group lets kill reach a child that is rewriting the append-only file.
	node.process.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	if err := node.process.Start(); err != nil {
		return nil, err
	}
	node.admin = node.client()
	if err := testbed.Await(func() error { return node.lacks("replication", "master_link_status:down") }); err != nil {
		printed, _ := os.ReadFile(logFile) // No file is no output.
		return node, fmt.Errorf("redis-server: %w; its log:\n%s", err, printed)
	}
	return node, nil
}

// lacks returns an error if a section of INFO has one of the lines.
func (n *redisNode) lacks(section string, lines ...string) error {
	info, err := n.admin.Info(context.Background(), section).Result()
	for _, line := range lines {
		if strings.Contains(info, line) {
			return errors.New(line)
		}
	}
	return err
}

func (s redisServers) endpoint(bool) (endpoint, error) { return s[0].endpoint, nil }
func (redisServers) snapshotCommand() string           { return "BGREWRITEAOF" }

func (s redisServers) pids() (pids []int) {
	for _, node := range s {
		pids = append(pids, node.process.Process.Pid)
	}
	return pids
}

func (s redisServers) childrenDone() (err error) {
	for _, node := range s {
		err = errors.Join(err, node.lacks("persistence", "aof_rewrite_in_progress:1", "aof_rewrite_scheduled:1", "rdb_bgsave_in_progress:1"))
	}
	return err
}

func (s redisServers) kill() {
	for _, node := range s {
		node.admin.Close()
		_ = syscall.Kill(-node.process.Process.Pid, syscall.SIGKILL) // It may have exited.
		_ = node.process.Wait()                                      // It reports the signal.
	}
}
