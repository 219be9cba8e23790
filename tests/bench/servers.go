//go:build linux

package main

import "github.com/limitkv/limitkv/tests/testbed"

// servers are the running processes of a setup.
type servers interface {
	// endpoint is the leader's, or a follower's.
	endpoint(follower bool) (endpoint, error)
	pids() []int
	// snapshotCommand has the server write all of its state to disk.
	snapshotCommand() string
	// childrenDone returns an error while a child process is at work.
	childrenDone() error
	kill()
}

type limitkvServers struct {
	testbed.Cluster
}

func (l *lab) startLimitkv(s setup, home string) (servers, error) {
	nodes := l.describeLimitkv(s, home)
	return nodes, nodes.Start()
}

// describeLimitkv returns nodes that have not been started.
func (l *lab) describeLimitkv(s setup, home string) limitkvServers {
	binary := l.binary
	if s.product == baseline {
		binary = l.baseline
	}
	flags := map[durability][]string{inMemory: {"--in-memory"}, always: {"--fsync", "always"}}[s.durability]
	nodes := testbed.Cluster{testbed.NewServer(binary, home, flags...)}
	if s.nodes > 1 {
		nodes = testbed.NewCluster(binary, home)
	}
	for _, node := range nodes {
		node.Wrapper = l.cores.taskset(s.cores)
		if s.oneThread {
			node.Wrapper = append(node.Wrapper, "env", "GOMAXPROCS=1")
		}
		if s.tls {
			node.Flags = append(node.Flags, "--tls-cert", l.identity.certFile, "--tls-key", l.identity.keyFile)
			node.Options.TLSConfig = l.identity.client
		}
	}
	return limitkvServers{nodes}
}

func (s limitkvServers) endpoint(follower bool) (endpoint, error) {
	node, others, err := s.Leader()
	if err != nil {
		return endpoint{}, err
	}
	if follower {
		node = others[0]
	}
	return endpoint{node.Addr, node.Options.TLSConfig}, nil
}

func (s limitkvServers) pids() (pids []int) {
	for _, node := range s.Cluster {
		pids = append(pids, node.PID())
	}
	return pids
}

// snapshotCommand starts a backup, which is the snapshot that compaction also writes.
func (limitkvServers) snapshotCommand() string { return "RL.BACKUP" }

func (limitkvServers) childrenDone() error { return nil }
func (s limitkvServers) kill()             { s.Kill() }
