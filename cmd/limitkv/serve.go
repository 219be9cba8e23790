package main

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"runtime"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/limitkv/limitkv/cluster"
	"github.com/limitkv/limitkv/commands"
	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/internal/background"
	"github.com/limitkv/limitkv/internal/clock"
	"github.com/limitkv/limitkv/internal/memory"
	"github.com/limitkv/limitkv/persistence"
	"github.com/limitkv/limitkv/resp"
	"github.com/limitkv/limitkv/service"
	"github.com/limitkv/limitkv/service/metrics"
	"github.com/limitkv/limitkv/service/region"
	"github.com/limitkv/limitkv/service/standalone"
)

// server is a running limitkv, as it is put together.
type server struct {
	flags *serveCommand
	// ctx ends on a signal or a fatal error, which is then its cause.
	ctx   context.Context
	fatal context.CancelCauseFunc
	// closers run in reverse when the server has stopped.
	closers []func() error
	// background runs the memory gauge and the watchers of files.
	background *background.Group
	// reloading lets one file be reloaded at a time, since the passwords are checked against each other.
	reloading sync.Mutex

	listener  *net.TCPListener
	front     *resp.Server
	config    service.Config
	redis     commands.Config
	gateways  gateways
	home      []region.Upstream
	directory *persistence.Directory
	cluster   *cluster.Node
}

var errSignalled = errors.New("signalled")

// configureLogging applies --log-level and --log-format.
func (c *serveCommand) configureLogging() {
	options := &slog.HandlerOptions{Level: c.LogLevel}
	slog.SetDefault(slog.New(slog.NewTextHandler(os.Stderr, options)))
	if c.LogFormat == "json" {
		slog.SetDefault(slog.New(slog.NewJSONHandler(os.Stderr, options)))
	}
}

// Run serves until SIGTERM or SIGINT.
func (c *serveCommand) Run() error {
	// With one thread to run Go code, every call would wait whenever that waits for the disk.
	// Go keeps to the same minimum of two under a container's CPU limit.
	if runtime.NumCPU() == 1 && os.Getenv("GOMAXPROCS") == "" {
		runtime.GOMAXPROCS(2)
	}
	s := &server{flags: c, background: background.NewGroup()}
	defer s.background.Stop()
	// SIGHUP must not end the process even when no file is being watched.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGHUP)
	s.ctx, s.fatal = context.WithCancelCause(context.Background())
	signalled, restoreSignals := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	context.AfterFunc(signalled, func() {
		restoreSignals() // A second signal ends the process at once.
		s.fatal(errSignalled)
	})

	err := s.run()
	for i := len(s.closers) - 1; i >= 0; i-- {
		err = errors.Join(err, s.closers[i]())
	}
	return err
}

func (s *server) run() error {
	for _, step := range []func() error{s.configure, s.configureGateways, s.configureUpstream, s.openNode} {
		if err := step(); err != nil {
			return err
		}
	}
	latency := metrics.NewLatency()
	if s.flags.HTTPAddr != "" {
		s.config.ObserveLatency = latency.Observe
	}
	collectors := append(s.joinHome(), latency)
	limits := service.New(s.config)
	defer limits.Close()
	s.redis.Service, s.redis.Connections = limits, s.front.Pool
	handlers := commands.NewServer(s.redis)
	s.front.NewSession = handlers.NewSession

	serving := background.NewGroup()
	defer serving.Stop()
	collectors = append(collectors, s.serveGateways(serving, limits)...)
	if s.flags.HTTPAddr != "" {
		stopping := func() bool { return s.ctx.Err() != nil }
		if err := s.serveHTTP(metrics.Handler(limits, s.front.Pool, s.redis.Version, stopping, collectors...)); err != nil {
			return err
		}
	}
	serving.Go(func() { s.front.Serve(serving.Context(), s.listener, s.flags.grace()) })
	if s.cluster != nil {
		serving.Go(func() {
			s.cluster.WatchLeader(serving.Context(), func(id string) {
				slog.Info("the leader is known", "leader", id)
				handlers.LeaderChanged()
			})
		})
	}
	slog.Info("serving", "addr", s.listener.Addr().String(), "mode", s.config.Node.Status().Mode, "version", s.redis.Version)

	<-s.ctx.Done()
	slog.Info("stopping")
	if status := s.config.Node.Status(); s.cluster != nil && status.Leads() {
		s.handOver()
	}
	if cause := context.Cause(s.ctx); !errors.Is(cause, errSignalled) {
		return cause
	}
	return nil
}

// configure checks the flags and takes the client port, before any data is touched.
func (s *server) configure() (err error) {
	c := s.flags
	s.redis.Version, s.config.Memory, s.config.Clock = version(), &memory.Gauge{}, clock.New(clock.System())
	if s.config.Memory.Limit, err = c.MaxMemory.orDefault(); err != nil {
		return err
	}
	if err := s.loadPasswords(); err != nil {
		return err
	}
	s.front = &resp.Server{}
	if s.front.Pool, err = newPool(c.MaxClients, s.config.Memory.Limit); err != nil {
		return err
	}
	if s.front.TLS, err = s.serverTLS(); err != nil {
		return err
	}
	if s.listener, err = listen("--addr", c.Addr, s.unprotected()); err != nil {
		return err
	}

	s.redis.Settings = map[string]string{
		"save": "", "appendonly": "yes", "appendfsync": string(c.Fsync), "databases": "1", "timeout": "0",
		"maxmemory": strconv.FormatUint(s.config.Memory.Limit, 10), "maxmemory-policy": "noeviction",
		"maxclients": strconv.FormatInt(s.front.Pool.MaxClients(), 10), "request-timeout": time.Duration(c.RequestTimeout).String(),
	}
	if c.InMemory {
		s.redis.Settings["appendonly"] = "no"
	} else if c.clustered() {
		s.redis.Settings["appendfsync"] = "always"
	}
	return nil
}

// unprotected returns why a port for clients may not be open beyond loopback, or nil if it may.
func (s *server) unprotected() error {
	if s.redis.Password.Empty() && s.flags.TLSClientCA == "" && !s.flags.NoAuth {
		return errors.New("set a password with --password-file or LIMITKV_PASSWORD, require certificates with --tls-client-ca, " +
			"or pass --no-auth if the network is trusted")
	}
	return nil
}

func (s *server) openNode() (err error) {
	c := s.flags
	scratch := ""
	if !c.InMemory {
		if s.directory, err = persistence.OpenDirectory(c.DataDir); err != nil {
			return err
		}
		scratch, s.closers = c.DataDir, append(s.closers, s.directory.Close)
	}
	s.config.Backup = func(e *engine.Engine) (io.ReadCloser, error) { return persistence.Backup(scratch, e) }
	s.background.Go(func() { s.config.Memory.Run(s.background.Context(), s.front.Pool) })
	if c.clustered() {
		s.directory.LoadBootAnchor(s.config.Clock)
		anchorWriter := background.NewGroup()
		anchorWriter.Every(time.Second, func() { s.directory.SaveBootAnchor(s.config.Clock) })
		s.closers = append(s.closers, func() error {
			anchorWriter.Cancel() // A stalled disk must not delay the exit.
			return nil
		})
		return s.openCluster()
	}

	node, err := standalone.Open(standalone.Config{
		Directory: s.directory, Clock: s.config.Clock, Memory: s.config.Memory, ClientAddress: c.AdvertiseAddr,
		Options: persistence.Options{SyncAlways: c.Fsync == "always", Timeout: time.Duration(c.RequestTimeout), Fatal: s.fatal},
	})
	if err == nil {
		s.config.Node, s.closers = node, append(s.closers, node.Close)
	}
	return err
}

func (s *server) serveHTTP(handler http.Handler) error {
	listener, err := listen("--http-addr", s.flags.HTTPAddr, nil)
	if err != nil {
		return err
	}
	const patience = 10 * time.Second
	web := &http.Server{
		Handler: handler, ReadTimeout: patience, WriteTimeout: patience, IdleTimeout: 2 * time.Minute,
		MaxHeaderBytes: 16 << 10, ErrorLog: slog.NewLogLogger(slog.Default().Handler(), slog.LevelDebug),
	}
	s.closers = append(s.closers, web.Close)
	go func() { s.fatal(named("--http-addr", web.Serve(s.front.Pool.ListenForProbes(listener)))) }()
	return nil
}
