package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"

	"github.com/limitkv/limitkv/cluster"
	"github.com/limitkv/limitkv/internal/secret"
	"github.com/limitkv/limitkv/service/region"
)

const (
	// maxUpstreams is more addresses than a call has time to try.
	maxUpstreams = 64
	// upstreamConnections to each address leave room for the requests of regions further down.
	upstreamConnections = 32
	// regionMemoryDivisor says what fraction of --max-memory is for blocks and their IDs.
	regionMemoryDivisor = 8
)

// upstreamFlags make a server a region.
type upstreamFlags struct {
	Upstream             string `group:"Regions" placeholder:"HOST:PORT,..." help:"The client addresses of home, which counts the GLOBAL limits. Without it, this server is its own home."`
	UpstreamPasswordFile string `group:"Regions" placeholder:"FILE" help:"File with the password of home's clients; or set LIMITKV_UPSTREAM_PASSWORD."`
	UpstreamTLS          bool   `group:"Regions" name:"upstream-tls" help:"Reach home with TLS, and trust the system's authorities. The next three flags imply it."`
	UpstreamTLSCA        string `group:"Regions" name:"upstream-tls-ca" placeholder:"FILE" help:"Trust only this authority for home's certificate."`
	UpstreamTLSCert      string `group:"Regions" name:"upstream-tls-cert" placeholder:"FILE" help:"Client certificate to present to home, in PEM."`
	UpstreamTLSKey       string `group:"Regions" name:"upstream-tls-key" placeholder:"FILE" help:"Its private key, in PEM."`
}

func (f *upstreamFlags) addresses() ([]string, error) {
	addresses := strings.Split(f.Upstream, ",")
	if len(addresses) > maxUpstreams {
		return nil, fmt.Errorf("--upstream takes at most %d addresses", maxUpstreams)
	}
	for i := range addresses {
		addresses[i] = strings.TrimSpace(addresses[i])
		if err := cluster.CheckAddress(addresses[i]); err != nil {
			return nil, named("--upstream", err)
		}
	}
	return addresses, nil
}

// tlsConfig returns nil for plain connections.
func (f *upstreamFlags) tlsConfig() (config *tls.Config, err error) {
	if !f.UpstreamTLS && f.UpstreamTLSCA+f.UpstreamTLSCert+f.UpstreamTLSKey == "" {
		return nil, nil
	}
	config = &tls.Config{MinVersion: tls.VersionTLS12}
	if f.UpstreamTLSCA != "" {
		if config.RootCAs, err = readAuthorities("--upstream-tls-ca", f.UpstreamTLSCA); err != nil {
			return nil, err
		}
	}
	own, err := readCertificate("--upstream-tls", f.UpstreamTLSCert, f.UpstreamTLSKey)
	if own != nil {
		config.Certificates = []tls.Certificate{*own}
	}
	return config, err
}

// configureUpstream checks the flags of a region, and makes its clients. It dials nothing.
func (s *server) configureUpstream() error {
	f := &s.flags.upstreamFlags
	if f.Upstream == "" {
		if *f != (upstreamFlags{}) {
			return errors.New("--upstream-password-file and the --upstream-tls flags need --upstream")
		}
		return nil
	}
	addresses, err := f.addresses()
	if err != nil {
		return err
	}
	password, source := new(secret.Set), secretSource{"--upstream-password-file", f.UpstreamPasswordFile, "LIMITKV_UPSTREAM_PASSWORD"}
	if err := s.loadSecret("home's password", password, source, func(string) error { return nil }); err != nil {
		return err
	}
	secure := new(atomic.Pointer[tls.Config])
	err = s.keepLoaded("the certificates for home", func() error {
		config, err := f.tlsConfig()
		if err == nil {
			secure.Store(config)
		}
		return err
	}, f.UpstreamTLSCA, f.UpstreamTLSCert, f.UpstreamTLSKey)
	if err != nil {
		return err
	}
	logging.Disable()
	for _, address := range addresses {
		u := newUpstream(address, password, secure, time.Duration(s.flags.RequestTimeout))
		s.home, s.closers = append(s.home, u), append(s.closers, u.client.Close)
	}
	return nil
}

// joinHome wraps the node of a server that has an upstream, and returns the metrics that this adds.
func (s *server) joinHome() []prometheus.Collector {
	if len(s.home) == 0 {
		return nil
	}
	node := region.New(region.Config{
		Node: s.config.Node, Home: s.home, Clock: s.config.Clock, Timeout: time.Duration(s.flags.RequestTimeout),
		MaxBytes: s.config.Memory.Limit / regionMemoryDivisor,
	})
	s.config.Node, s.closers = node, append(s.closers, func() error { node.Close(); return nil })
	return []prometheus.Collector{node.Collector()}
}

// upstream implements region.Upstream with RL.UPSTREAM.
type upstream struct{ client *redis.Client }

func newUpstream(address string, password *secret.Set, secure *atomic.Pointer[tls.Config], timeout time.Duration) upstream {
	return upstream{redis.NewClient(&redis.Options{
		Addr: address, Protocol: 2, DisableIdentity: true, PoolSize: upstreamConnections,
		// Only the caller knows what is safe to send again.
		MaxRetries: -1, DialerRetries: 1,
		DialTimeout: timeout, ReadTimeout: timeout, ContextTimeoutEnabled: true,
		CredentialsProvider: func() (user, first string) {
			if values := password.Values(); len(values) > 0 {
				first = values[0]
			}
			return "", first
		},
		Dialer: func(ctx context.Context, network, address string) (net.Conn, error) {
			dial := new(net.Dialer).DialContext
			if config := secure.Load(); config != nil {
				dial = (&tls.Dialer{Config: config}).DialContext
			}
			conn, err := dial(ctx, network, address)
			if err != nil {
				return nil, fmt.Errorf("%w (%w)", err, region.ErrNotExecuted)
			}
			return conn, nil
		},
	})}
}

func (u upstream) Call(ctx context.Context, chain, ops []byte) ([]byte, error) {
	results, err := u.client.Do(ctx, "RL.UPSTREAM", chain, ops).Text()
	if redis.IsAuthError(err) {
		err = fmt.Errorf("%w: %w", region.ErrWrongPassword, err)
	}
	if _, refused := errors.AsType[redis.Error](err); refused {
		err = fmt.Errorf("%w (%w)", err, region.ErrNotExecuted)
	}
	return []byte(results), named(u.client.Options().Addr, err)
}
