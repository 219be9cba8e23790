// Package gateway holds what the front ends for proxies have in common: authentication, and
// memory accounting for their connections. Package envoy serves Envoy's rate-limit service, and
// package forwardauth serves nginx, Traefik and Caddy.
package gateway

import (
	"crypto/tls"
	"strings"
	"time"

	"github.com/limitkv/limitkv/internal/admission"
	"github.com/limitkv/limitkv/internal/secret"
)

// Port is how a front end treats its connections.
type Port struct {
	Pool *admission.Pool
	// TLS is nil for plain connections.
	TLS *tls.Config
	// Password is empty if callers need none.
	Password *secret.Set
	// Grace is how long the calls in flight may take to finish when the server stops.
	Grace time.Duration
}

const (
	// Patience is how long a caller may take over a handshake, or over sending an HTTP request.
	Patience = 10 * time.Second
	// IdleTime is longer than the proxies keep an idle connection by default, so that they are
	// the ones to close it and never send a request into a closing socket.
	IdleTime = 5 * time.Minute
)

// Authorized reports whether any value of the Authorization header or of X-Limitkv-Password has
// the password. Either will do, since a proxy passes on its own caller's headers too.
func (p *Port) Authorized(authorization, password []string) bool {
	for _, value := range password {
		if p.Password.Accepts([]byte(value)) {
			return true
		}
	}
	for _, value := range authorization {
		scheme, token, _ := strings.Cut(value, " ")
		if strings.EqualFold(scheme, "Bearer") && p.Password.Accepts([]byte(strings.TrimLeft(token, " "))) {
			return true
		}
	}
	return p.Password.Empty()
}
