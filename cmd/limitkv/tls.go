package main

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"sync/atomic"
)

// certificate returns the pair that --tls-cert and --tls-key name, or nil if they are not given.
func (a *access) certificate() (*tls.Certificate, error) {
	return readCertificate("--tls", a.TLSCert, a.TLSKey)
}

// readCertificate reads the files of the flags that are prefix with -cert and with -key.
func readCertificate(prefix, certFile, keyFile string) (*tls.Certificate, error) {
	both := prefix + "-cert and " + prefix + "-key"
	switch {
	case certFile == "" && keyFile == "":
		return nil, nil
	case certFile == "" || keyFile == "":
		return nil, errors.New(both + " go together")
	}
	chain, err := readText(certFile)
	if err != nil {
		return nil, named(prefix+"-cert", err)
	}
	key, err := readText(keyFile)
	if err != nil {
		return nil, named(prefix+"-key", err)
	}
	pair, err := tls.X509KeyPair(chain, key)
	if err != nil {
		return nil, named(both, err)
	}
	return &pair, nil
}

func readAuthorities(flag, file string) (*x509.CertPool, error) {
	text, err := readText(file)
	if err != nil {
		return nil, named(flag, err)
	}
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM(text) {
		return nil, fmt.Errorf("%s: %s has no certificate in PEM", flag, file)
	}
	return pool, nil
}

// holdsKeyOf reports whether the other end of a connection has the private key of a certificate.
// The handshake fails unless it has the key of the certificate that it presented.
func holdsKeyOf(own *tls.Certificate, state *tls.ConnectionState) bool {
	return own != nil && bytes.Equal(state.PeerCertificates[0].RawSubjectPublicKeyInfo, own.Leaf.RawSubjectPublicKeyInfo)
}

// verifyChain checks the other end's certificate as crypto/tls would.
func verifyChain(state *tls.ConnectionState, options x509.VerifyOptions) error {
	options.Intermediates = x509.NewCertPool()
	for _, certificate := range state.PeerCertificates[1:] {
		options.Intermediates.AddCert(certificate)
	}
	_, err := state.PeerCertificates[0].Verify(options)
	return err
}

// credentials is what a TLS listener presents and whom it trusts, as last loaded.
type credentials struct {
	certificate atomic.Pointer[tls.Certificate]
	// authorities is nil if clients need no certificate.
	authorities atomic.Pointer[x509.CertPool]
}

// serverTLS returns a configuration that follows its files, or nil for plain connections.
func (s *server) serverTLS() (*tls.Config, error) {
	flags, loaded := s.flags, new(credentials)
	err := s.keepLoaded("the certificate", func() error {
		certificate, err := flags.certificate()
		if err == nil {
			loaded.certificate.Store(certificate)
		}
		return err
	}, flags.TLSCert, flags.TLSKey)
	switch {
	case err != nil:
		return nil, err
	case flags.TLSCert == "" && flags.TLSClientCA != "":
		return nil, errors.New("--tls-client-ca needs --tls-cert and --tls-key")
	case flags.TLSCert == "":
		return nil, nil
	case flags.TLSClientCA != "":
		err = s.keepLoaded("the client authorities", func() error {
			authorities, err := readAuthorities("--tls-client-ca", flags.TLSClientCA)
			if err == nil {
				loaded.authorities.Store(authorities)
			}
			return err
		}, flags.TLSClientCA)
	}
	return &tls.Config{MinVersion: tls.VersionTLS12, GetConfigForClient: loaded.configFor}, err
}

// configFor returns the configuration for one handshake. Where clients need a certificate, the
// server's own key also serves from the server's own host. That is all that healthcheck and
// backup have there, and whoever can read that key can pose as the server anyway.
func (c *credentials) configFor(hello *tls.ClientHelloInfo) (*tls.Config, error) {
	own, authorities := c.certificate.Load(), c.authorities.Load()
	config := &tls.Config{MinVersion: tls.VersionTLS12, Certificates: []tls.Certificate{*own}}
	if authorities == nil {
		return config, nil
	}
	sameHost := isSameHost(hello.Conn)
	config.ClientAuth, config.ClientCAs = tls.RequireAnyClientCert, authorities
	// This also runs for a resumed session, which so cannot outlive the removal of its authority.
	config.VerifyConnection = func(state tls.ConnectionState) error {
		if sameHost && holdsKeyOf(own, &state) {
			return nil
		}
		return verifyChain(&state, x509.VerifyOptions{Roots: authorities, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}})
	}
	return config, nil
}

// isSameHost relies on the kernel giving a connection to one of its own addresses that address,
// or the usual loopback one, as its source.
func isSameHost(conn net.Conn) bool {
	local, remote := conn.LocalAddr().(*net.TCPAddr).IP, conn.RemoteAddr().(*net.TCPAddr).IP
	return remote.Equal(local) || remote.Equal(net.IPv4(127, 0, 0, 1))
}
