//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/limitkv/limitkv/tests/testbed"
)

// frontEnd is the gateway that a trial's calls go through.
type frontEnd int

const (
	noGateway frontEnd = iota
	envoyGateway
	httpGateway
)

// emptyServer is the program in ./empty.
const emptyServer product = "empty"

func viaGateway(f frontEnd) change { return func(t *trial) { t.gateway, t.depth = f, 1 } }

// gatewayRows are warmed up over RESP, on the keys that the gateways will use.
func gatewayRows() []row {
	var (
		envoy = base(limitkv, check("envoy:bench:user={key}", "fixed", "")).with(viaGateway(envoyGateway))
		http  = base(limitkv, check(userKey, "token", "")).with(viaGateway(httpGateway))
	)
	againstEmpty := func(against string, t trial) row {
		empty := t.with(holding())
		empty.product = emptyServer
		return versus(against, t, empty).longer(4).sliced(4)
	}
	return []row{
		againstEmpty("an empty grpc-go handler", envoy).as("envoy", "Envoy's `ShouldRateLimit`").wants(goal{cpu, shareOfTheirs, 1.5}),
		againstEmpty("an empty grpc-go handler", envoy.with(func(t *trial) { t.oneThread = true })).as("envoy-one-thread", "`ShouldRateLimit`, `GOMAXPROCS=1`"),
		againstEmpty("an empty net/http handler", http).as("http-check", "`/check` by a policy").wants(goal{cpu, shareOfTheirs, 1.3}),
		versus("", envoy.with(threeNodes, by(openLoop), keys(100_000)), trial{}).
			as("envoy-cluster", "`ShouldRateLimit` on three nodes, at half the top rate").wants(goal{p99, atMost, 0.020}).longer(4),
	}
}

// gatewayServers are limitkv's nodes with a gateway each, or one empty server.
type gatewayServers struct {
	limitkvServers
	// addrs has the gateway of each node, by the node's own address.
	addrs map[string]string
}

func (l *lab) startGateways(s setup, home string) (servers, error) {
	rules := filepath.Join(home, "rules.yaml")
	text := fmt.Sprintf("{domain: bench, descriptors: [{key: user, rate_limit: {unit: second, unit_multiplier: %d, requests_per_unit: %d}}]}", windowSeconds, limit)
	if err := os.WriteFile(rules, []byte(text), 0o600); err != nil {
		return nil, err
	}
	g := gatewayServers{l.describeLimitkv(s, home), map[string]string{}}
	for _, node := range g.Cluster {
		g.addrs[node.Addr] = testbed.FreeAddr()
		flag := map[frontEnd]string{envoyGateway: "--envoy-addr", httpGateway: "--check-addr"}[s.gateway]
		node.Flags = append(node.Flags, "--envoy-config", rules, flag, g.addrs[node.Addr])
	}
	if err := g.Start(); err != nil {
		return g, err
	}
	rdb, ctx := g.Cluster[0].Client(), context.Background()
	defer rdb.Close()
	return g, errors.Join(
		rdb.Do(ctx, "RL.POLICY", "SET", "bench", "usual", "token", limit, windowSeconds).Err(),
		rdb.Do(ctx, "RL.ASSIGN", "user:", "bench", "PREFIX").Err(),
	)
}

// emptyServers has one server, whose own address is the gateway's.
type emptyServers struct{ limitkvServers }

func (s emptyServers) endpoint(bool) (endpoint, error) { return endpoint{addr: s.Cluster[0].Addr}, nil }

func (l *lab) startEmpty(s setup, home string) (servers, error) {
	server := testbed.NewServer(filepath.Join(home, "empty"), home, fmt.Sprint("--grpc=", s.gateway == envoyGateway))
	server.Wrapper = l.cores.taskset(s.cores)
	started := emptyServers{limitkvServers{testbed.Cluster{server}}}
	if output, err := exec.Command("go", "build", "-o", server.Binary, "github.com/limitkv/limitkv/tests/bench/empty").CombinedOutput(); err != nil {
		return started, fmt.Errorf("%w: %s", err, output)
	}
	if err := server.Start(); err != nil {
		return started, err
	}
	return started, testbed.Await(func() error {
		conn, err := net.Dial("tcp", server.Addr)
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

// connectToGateway returns callers for the gateway of the server at an endpoint.
func (s *side) connectToGateway(to endpoint) (crowd, error) {
	addr := to.addr
	if g, ok := s.servers.(gatewayServers); ok {
		addr = g.addrs[addr]
	}
	if s.gateway == envoyGateway {
		return connectAsEnvoy(addr, s.traffic, s.connections)
	}
	return connectAsProxy(addr, s.traffic, s.connections)
}

// gatewayLatency finds the top rate, and then starts calls at half of it, answered or not. A
// call's latency counts from when it was due.
func (s *side) gatewayLatency(length time.Duration) (sample, error) {
	top, err := s.throughput(length / 2)
	if err != nil {
		return nil, err
	}
	perSecond, caller := top[rate]/2, s.callers[0].(*envoyCaller)
	latencies := make([]float64, max(1, int(perSecond*length.Seconds())))
	ctx, cancel := context.WithTimeout(context.Background(), length+testbed.Patience)
	defer cancel()
	var calls errgroup.Group
	began := time.Now()
	for i := range latencies {
		due := began.Add(time.Duration(float64(i) / perSecond * float64(time.Second)))
		time.Sleep(time.Until(due))
		key := caller.stream.pickKey()
		calls.Go(func() error {
			passed, err := caller.ask(ctx, key)
			latencies[i] = time.Since(due).Seconds()
			if err == nil && !passed {
				err = errors.New("a call was denied")
			}
			return err
		})
	}
	err = calls.Wait()
	slices.Sort(latencies)
	log.Printf("%s: at %s/s, p50 %s, p99 %s", s.label, rate.format(perSecond), p99.format(percentile(latencies, 500)), p99.format(percentile(latencies, 990)))
	return sample{p99: percentile(latencies, 990), rate: perSecond}, err
}
