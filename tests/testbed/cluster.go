package testbed

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"
)

// Cluster is several servers. A single node is a cluster of one.
type Cluster []*Server

// NewCluster describes three nodes, n1 to n3, under home. It does not start them.
func NewCluster(binary, home string, flags ...string) (c Cluster) {
	var peers []string
	for i := range 3 {
		id := fmt.Sprintf("n%d", i+1)
		s := NewServer(binary, filepath.Join(home, id))
		s.ID, s.PeerAddr = id, FreeAddr()
		c, peers = append(c, s), append(peers, id+"="+s.PeerAddr)
	}
	for _, s := range c {
		s.Flags = append([]string{"--node-id", s.ID, "--peers", strings.Join(peers, ",")}, flags...)
	}
	return c
}

// Launch starts the nodes that are not running, and does not wait for them to serve.
func (c Cluster) Launch() error {
	for _, s := range c {
		if !s.Running() {
			if err := s.Start(); err != nil {
				return err
			}
		}
	}
	return nil
}

// Start starts the nodes that are not running, and waits until all are ready.
func (c Cluster) Start() error {
	if err := c.Launch(); err != nil {
		return err
	}
	for _, s := range c {
		if err := s.AwaitReady(); err != nil {
			return err
		}
	}
	return nil
}

// Kill kills every node.
func (c Cluster) Kill() {
	for _, s := range c {
		s.Kill()
	}
}

// Addrs returns the nodes' client addresses.
func (c Cluster) Addrs() (addrs []string) {
	for _, s := range c {
		addrs = append(addrs, s.Addr)
	}
	return addrs
}

// Leader waits for a running node to say that it leads, and returns it and all the others.
func (c Cluster) Leader() (leader *Server, others Cluster, err error) {
	err = Await(func() error {
		for i, s := range c {
			if !s.Running() {
				continue
			}
			if info, err := s.Info(); err == nil && info["role"] == "master" {
				leader, others = s, append(append(others, c[:i]...), c[i+1:]...)
				return nil
			}
		}
		return errors.New("no node leads")
	})
	return leader, others, err
}
