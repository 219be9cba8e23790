package main

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/limitkv/limitkv/gateway"
	"github.com/limitkv/limitkv/gateway/envoy"
	"github.com/limitkv/limitkv/gateway/envoy/rules"
	"github.com/limitkv/limitkv/gateway/forwardauth"
	"github.com/limitkv/limitkv/internal/background"
	"github.com/limitkv/limitkv/service"
)

type gatewayFlags struct {
	EnvoyAddr      string   `group:"Gateways" placeholder:"HOST:PORT" help:"Serve Envoy's RateLimitService and gRPC health here."`
	EnvoyConfig    string   `group:"Gateways" placeholder:"PATH" help:"Its rules, in envoyproxy/ratelimit's YAML: a file, or a directory of them."`
	CheckAddr      string   `group:"Gateways" placeholder:"HOST:PORT" help:"Serve /check and /auth for nginx, Traefik and Caddy here, and POST /json."`
	TrustedProxies networks `group:"Gateways" placeholder:"CIDR,..." help:"Load balancers in front of those proxies, whose addresses in X-Forwarded-For are skipped."`
}

func (f *gatewayFlags) check() error {
	switch {
	case f.EnvoyAddr != "" && f.EnvoyConfig == "":
		return errors.New("--envoy-addr needs --envoy-config: without rules it would limit nothing")
	case f.EnvoyConfig != "" && f.EnvoyAddr == "" && f.CheckAddr == "":
		return errors.New("--envoy-config needs --envoy-addr, or --check-addr for POST /json")
	case f.TrustedProxies != nil && f.CheckAddr == "":
		return errors.New("--trusted-proxies needs --check-addr")
	}
	return nil
}

// networks is a list of networks and single addresses, with commas or spaces between them.
type networks []netip.Prefix

func (n *networks) UnmarshalText(text []byte) error {
	for item := range strings.FieldsSeq(strings.ReplaceAll(string(text), ",", " ")) {
		network, err := netip.ParsePrefix(item)
		if address, notOne := netip.ParseAddr(item); notOne == nil {
			network, err = address.Prefix(address.BitLen())
		}
		if err != nil {
			return fmt.Errorf("%q must be an address or a network such as 10.0.0.0/8", item)
		}
		*n = append(*n, network)
	}
	return nil
}

// gateways is the front ends for proxies. Those parts are nil that the flags do not ask for.
type gateways struct {
	envoyListener, checkListener *net.TCPListener
	rules                        *envoy.Config
}

// configureGateways loads the rules and takes the ports, before any data is touched.
func (s *server) configureGateways() (err error) {
	c, g := s.flags, &s.gateways
	if err := c.check(); err != nil {
		return err
	}
	if c.EnvoyConfig != "" {
		g.rules = new(envoy.Config)
		if err := s.keepLoaded("the Envoy rules", s.loadEnvoyRules, c.EnvoyConfig); err != nil {
			return named("--envoy-config", err)
		}
	}
	if c.EnvoyAddr != "" {
		if g.envoyListener, err = listen("--envoy-addr", c.EnvoyAddr, s.unprotected()); err != nil {
			return err
		}
	}
	if c.CheckAddr != "" {
		g.checkListener, err = listen("--check-addr", c.CheckAddr, s.unprotected())
	}
	return err
}

// loadEnvoyRules loads the rules within the memory that is free below the threshold at which new keys
// are refused. A small allowance remains when none is free, so that a full node can still load a small file.
// At startup there are no old rules to keep and no data in memory, so a larger file is loaded with a warning.
func (s *server) loadEnvoyRules() error {
	const (
		minShareOfLimit = 64
		// maxStartupBytes exceeds the estimate for any file of the maximum size, and bounds the expansion of aliases.
		maxStartupBytes = 4 << 30
	)
	gauge, config := s.config.Memory, s.gateways.rules
	defer gauge.Freed()
	// A quarter is left for garbage, which the gauge counts as live if it is allocated during a collection.
	err := config.Load(s.flags.EnvoyConfig, max(uint64(gauge.FreeBytes())/4*3, gauge.Limit/minShareOfLimit))
	if config.IsLoaded() || !errors.Is(err, rules.ErrMemoryBudget) {
		return err
	}
	slog.Warn("loading the Envoy rules at startup may exceed --max-memory, and reloading them will be refused", "cause", err)
	return config.Load(s.flags.EnvoyConfig, maxStartupBytes)
}

// serveGateways serves until the group is stopped, and returns the gateways' metrics.
func (s *server) serveGateways(serving *background.Group, limits *service.Service) (collectors []prometheus.Collector) {
	g := &s.gateways
	port := &gateway.Port{Pool: s.front.Pool, TLS: s.front.TLS, Password: s.redis.Password, Grace: s.flags.grace()}
	run := func(flag string, serve func() error) {
		serving.Go(func() {
			if err := serve(); err != nil {
				s.fatal(named(flag, err))
			}
		})
	}
	checks := forwardauth.Config{Limits: limits, Port: port, TrustedProxies: s.flags.TrustedProxies}
	if g.rules != nil {
		rateLimits := envoy.NewService(limits, g.rules)
		checks.JSON, collectors = rateLimits.AnswerJSON, append(collectors, g.rules)
		if g.envoyListener != nil {
			run("--envoy-addr", func() error { return rateLimits.Serve(serving.Context(), g.envoyListener, port) })
		}
	}
	if g.checkListener != nil {
		handler := forwardauth.NewHandler(checks)
		collectors = append(collectors, handler)
		run("--check-addr", func() error { return handler.Serve(serving.Context(), g.checkListener) })
	}
	return collectors
}
