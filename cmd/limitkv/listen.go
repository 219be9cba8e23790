package main

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"syscall"

	"github.com/limitkv/limitkv/internal/admission"
)

// newPool returns the pool that all listeners for clients share.
func newPool(maxClients int, maxMemory uint64) (*admission.Pool, error) {
	// Go has already raised the soft limit as far as the hard one.
	var files syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files); err != nil {
		return nil, fmt.Errorf("cannot read the limit on open files: %w", err)
	}
	pool, err := admission.NewPool(admission.Limits{Clients: maxClients, Memory: maxMemory, Descriptors: files.Cur})
	if err == nil && pool.MaxClients() < int64(maxClients) {
		slog.Warn("the limit on open files allows fewer clients than --max-clients: raise it with ulimit -n",
			"open_files", files.Cur, "max_clients", pool.MaxClients())
	}
	return pool, err
}

// listen opens the port that a flag names. Unless exposed is nil, an address beyond loopback
// gives that error instead.
func listen(flag, address string, exposed error) (*net.TCPListener, error) {
	resolved, err := net.ResolveTCPAddr("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("%s must be host:port: %w", flag, err)
	}
	if exposed != nil && !resolved.IP.IsLoopback() {
		return nil, fmt.Errorf("%s %s is beyond loopback: %w", flag, address, exposed)
	}
	listener, err := net.ListenTCP("tcp", resolved)
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil, fmt.Errorf("%s is already in use: stop what listens there (a Redis, or another limitkv?), or choose another port with %s", address, flag)
	}
	return listener, named(flag, err)
}
