package main

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"github.com/limitkv/limitkv/cluster"
	"github.com/limitkv/limitkv/cluster/peer"
	"github.com/limitkv/limitkv/service/enginememory"
	"github.com/limitkv/limitkv/service/shard"
)

func (s *server) openCluster() (err error) {
	c := s.flags
	config := cluster.Config{
		ID: c.NodeID, Join: c.Join, Clock: s.config.Clock,
		Memory: enginememory.Of(s.config.Memory), RequestTimeout: time.Duration(c.RequestTimeout), Fatal: s.fatal,
		Room:  s.config.Memory.FreeBytes,
		Drain: func() (resume func()) { return s.front.Drain(time.Duration(c.RequestTimeout)) },
	}
	if err := cluster.CheckID(c.NodeID); err != nil {
		return named("--node-id", err)
	}
	if config.Peers, err = cluster.ParsePeers(c.Peers); err != nil {
		return named("--peers", err)
	}
	own := config.Peers[c.NodeID]
	if own == "" && c.RaftAddr == "" {
		return fmt.Errorf("--peers has no entry for %s: add one, or give --raft-addr", c.NodeID)
	}
	secret, err := s.clusterSecret()
	if err != nil {
		return err
	}
	var exposed error
	if secret.Empty() {
		exposed = errors.New("give all nodes the same secret with --cluster-secret-file or LIMITKV_CLUSTER_SECRET")
	}
	if config.ClientAddress, err = s.advertised(cmp.Or(own, c.RaftAddr)); err != nil {
		return err
	}
	listener, err := listen("--raft-addr", cmp.Or(c.RaftAddr, own), exposed)
	if err != nil {
		return err
	}
	config.Network = peer.NewTLS(listener, secret)
	if config.Storage, err = cluster.OpenStorage(s.directory, c.NodeID); err != nil {
		return err
	}
	if s.cluster, err = cluster.Open(config); err != nil {
		return fmt.Errorf("data directory %s: %w", s.directory.Path, err)
	}
	router := shard.New(shard.Config{
		Member: s.cluster, Backup: s.config.Backup, Clock: config.Clock, RequestTimeout: config.RequestTimeout,
		Connect: func(clusterID string, peers []string) shard.Remote { return s.cluster.RemoteOf(clusterID, peers) },
	})
	s.config.Node, s.config.Shards = router, router
	s.closers = append(s.closers, func() error {
		router.Stop()
		defer router.Wait()
		return s.cluster.Close()
	})
	return nil
}

// handOver passes leadership on, and lets clients hear of it before their connections close.
func (s *server) handOver() {
	s.cluster.HandOver()
	s.front.AwaitResume()
}

// advertised returns the address that clients are told: the client port, at the first host
// that is not a wildcard among --addr, the peer address and this machine's name.
func (s *server) advertised(peerAddress string) (string, error) {
	if s.flags.AdvertiseAddr != "" {
		return s.flags.AdvertiseAddr, nil
	}
	_, port, _ := net.SplitHostPort(s.listener.Addr().String())
	for _, address := range []string{s.flags.Addr, peerAddress} {
		if host, _, _ := net.SplitHostPort(address); host != "" && !net.ParseIP(host).IsUnspecified() {
			return net.JoinHostPort(host, port), nil
		}
	}
	host, err := os.Hostname()
	return net.JoinHostPort(host, port), named("--advertise-addr has no default here", err)
}
