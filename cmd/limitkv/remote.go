package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"

	"github.com/limitkv/limitkv/internal/watch"
)

// reloadTime is longer than the server takes to follow a change to its files. Until it has, a
// command that reads the same files may have a newer password or certificate than the server.
const reloadTime = 6 * watch.Interval

var errOtherCertificate = errors.New("the server's certificate is not --tls-cert: name its authority with --tls-ca")

// remote is the flags of the commands that call a running server.
type remote struct {
	access
	TLSCA string `group:"Security" name:"tls-ca" placeholder:"FILE" help:"Use TLS, and trust this authority. With --tls-cert alone, the server must present that same certificate."`
}

// connect returns a client with one connection, which never sends a command twice.
func (r *remote) connect(password string, timeout time.Duration) (*redis.Client, error) {
	host, port, err := net.SplitHostPort(r.Addr)
	if err != nil {
		return nil, named("--addr", err)
	}
	if host == "" || net.ParseIP(host).IsUnspecified() {
		host = "127.0.0.1"
	}
	secure, err := r.clientTLS(host)
	if err != nil {
		return nil, err
	}
	logging.Disable()
	options := redis.Options{
		Addr: net.JoinHostPort(host, port), Password: password, TLSConfig: secure,
		PoolSize: 1, MaxRetries: -1, DialerRetries: 1, ReadTimeout: timeout,
	}
	if cmp.Or(r.PasswordFile, r.AdminPasswordFile, r.TLSCert) != "" {
		awaitReload(options)
	}
	return redis.NewClient(&options), nil
}

// awaitReload waits, for up to reloadTime, while the server disagrees about the certificate or
// the password. It reports nothing: if the server still disagrees, so will it with the caller.
func awaitReload(options redis.Options) {
	options.DialTimeout, options.ReadTimeout = reloadTime, reloadTime
	for began := time.Now(); time.Since(began) < reloadTime; time.Sleep(watch.Interval) {
		client := redis.NewClient(new(options))
		err := client.Ping(context.Background()).Err()
		_ = client.Close() // It has sent nothing that matters.
		if !errors.Is(err, errOtherCertificate) && !redis.HasErrorPrefix(err, "WRONGPASS") {
			return
		}
	}
}

// clientTLS returns nil for a plain connection.
func (r *remote) clientTLS(host string) (*tls.Config, error) {
	own, err := r.certificate()
	if err != nil || own == nil && r.TLSCA == "" {
		return nil, err
	}
	var authorities *x509.CertPool
	if r.TLSCA != "" {
		if authorities, err = readAuthorities("--tls-ca", r.TLSCA); err != nil {
			return nil, err
		}
	}
	return &tls.Config{
		MinVersion: tls.VersionTLS12, ServerName: host,
		// Beside the server, --tls-cert is the server's own, and need not name the loopback address.
		// So VerifyConnection takes the place of the usual check.
		InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			switch {
			case holdsKeyOf(own, &state):
				return nil
			case authorities == nil:
				return errOtherCertificate
			}
			return verifyChain(&state, x509.VerifyOptions{Roots: authorities, DNSName: host})
		},
		// The server's own certificate is not from an authority that the server asks for.
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			return cmp.Or(own, new(tls.Certificate)), nil
		},
	}, nil
}

type healthcheckCommand struct{ remote }

// Run fails unless the server says that it is ready.
func (c *healthcheckCommand) Run() error {
	password, admin, err := c.passwords()
	if err != nil {
		return err
	}
	client, err := c.connect(cmp.Or(password, admin), 3*time.Second)
	if err != nil {
		return err
	}
	info, err := client.Info(context.Background(), "server").Result()
	if err = errors.Join(err, client.Close()); err != nil {
		return fmt.Errorf("no answer from %s: %w", c.Addr, err)
	}
	if !strings.Contains(info, "\r\nready:1\r\n") {
		return fmt.Errorf("%s is not ready: it has no leader, is catching up, or cannot write", c.Addr)
	}
	fmt.Println("ready")
	return nil
}
