package testbed

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/redis/go-redis/v9"
)

// Server is one limitkv process, which can be stopped and started again. Its fields may be
// changed while it is down. Its methods are for one goroutine at a time.
type Server struct {
	Binary string
	// Home holds the data directory and the log.
	Home string
	Addr string
	// ID and PeerAddr are set for a cluster node.
	ID, PeerAddr string
	// Flags follow --addr and --data-dir, and Env is added to this process's environment.
	Flags, Env []string
	// Wrapper, such as taskset and its arguments, goes before the binary. It must exec it.
	Wrapper []string
	// Options is the template for Client, for a password or TLS.
	Options redis.Options

	process *os.Process
	exited  chan struct{}
	exitErr error
}

// NewServer describes a single node in home, on a free port. It does not start it.
func NewServer(binary, home string, flags ...string) *Server {
	return &Server{Binary: binary, Home: home, Addr: FreeAddr(), Flags: flags}
}

// DataDir is the server's data directory.
func (s *Server) DataDir() string { return filepath.Join(s.Home, "data") }

func (s *Server) logPath() string { return filepath.Join(s.Home, "log") }

// Log returns everything that the server has printed, over all its runs.
func (s *Server) Log() string {
	data, _ := os.ReadFile(s.logPath()) // No file is no output.
	return string(data)
}

// Start launches the process, and does not wait for it to serve.
func (s *Server) Start() error {
	if err := os.MkdirAll(s.Home, 0o700); err != nil {
		return err
	}
	log, err := os.OpenFile(s.logPath(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	args := slices.Concat(s.Wrapper, []string{s.Binary, "--addr", s.Addr, "--data-dir", s.DataDir()}, s.Flags)
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Stdout, cmd.Stderr, cmd.Env, cmd.SysProcAttr = log, log, append(os.Environ(), s.Env...), dieWithParent()
	if err := errors.Join(cmd.Start(), log.Close()); err != nil {
		return err
	}
	exited := make(chan struct{})
	s.process, s.exited = cmd.Process, exited
	go func() {
		s.exitErr = cmd.Wait()
		close(exited)
	}()
	return nil
}

// PID is the id of the process that was started last.
func (s *Server) PID() int { return s.process.Pid }

// Running reports whether the process has been started and has not exited.
func (s *Server) Running() bool {
	select {
	case <-s.exited:
		return false
	default:
		return s.process != nil
	}
}

// Signal sends a signal, such as SIGSTOP, to the process.
func (s *Server) Signal(signal syscall.Signal) error { return s.process.Signal(signal) }

// Wait waits for the process to exit, and returns an error unless its status was 0.
func (s *Server) Wait() error {
	select {
	case <-s.exited:
		return s.exitErr
	case <-time.After(Patience):
		s.Kill()
		return errors.New("the server did not exit")
	}
}

// Stop sends SIGTERM and waits for a clean exit.
func (s *Server) Stop() error { return errors.Join(s.Signal(syscall.SIGTERM), s.Wait()) }

// Kill is kill -9. It does nothing to a server that is not running.
func (s *Server) Kill() {
	if s.Running() {
		_ = s.process.Kill() // It may have just exited.
		<-s.exited
	}
}

// Client returns a new go-redis client that never resends a command. The caller closes it.
func (s *Server) Client() *redis.Client {
	options := s.Options
	options.Addr, options.MaxRetries, options.DialerRetries = s.Addr, -1, 1
	if options.ReadTimeout == 0 {
		options.ReadTimeout = Patience
	}
	return redis.NewClient(&options)
}

// Info returns the fields of INFO. It gives up quickly on a server that is paused.
func (s *Server) Info() (map[string]string, error) {
	probe := Server{Addr: s.Addr, Options: s.Options}
	probe.Options.ReadTimeout = 2 * time.Second
	client := probe.Client()
	text, err := client.Info(context.Background()).Result()
	fields := map[string]string{}
	for line := range strings.Lines(text) {
		if name, value, ok := strings.Cut(strings.TrimSpace(line), ":"); ok {
			fields[name] = value
		}
	}
	return fields, errors.Join(err, client.Close())
}

// AwaitReady waits until the server is caught up and able to serve, or has exited.
func (s *Server) AwaitReady() error {
	err := Await(func() error {
		info, err := s.Info()
		if err == nil && info["ready"] != "1" {
			err = errors.New("not ready")
		}
		if !s.Running() {
			return nil
		}
		return err
	})
	if !s.Running() {
		err = errors.New("exited")
	}
	if err != nil {
		return fmt.Errorf("%s: %w; its log:\n%s", s.Addr, err, s.Log())
	}
	return nil
}
