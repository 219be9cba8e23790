//go:build linux

package main

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"os"
	"path/filepath"
	"time"
)

// identity is a self-signed certificate for the servers, and the settings that trust it.
type identity struct {
	certFile, keyFile string
	client            *tls.Config
}

func newIdentity(dir string) (identity, error) {
	const name = "localhost"
	id := identity{filepath.Join(dir, "cert.pem"), filepath.Join(dir, "key.pem"), &tls.Config{ServerName: name, RootCAs: x509.NewCertPool()}}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return id, err
	}
	template := &x509.Certificate{Subject: pkix.Name{CommonName: name}, DNSNames: []string{name}, NotAfter: time.Now().Add(24 * time.Hour)}
	cert, certErr := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	private, keyErr := x509.MarshalPKCS8PrivateKey(key)
	certPEM := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert})
	id.client.RootCAs.AppendCertsFromPEM(certPEM)
	return id, errors.Join(certErr, keyErr, os.WriteFile(id.certFile, certPEM, 0o600),
		os.WriteFile(id.keyFile, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private}), 0o600))
}
