package tests

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

// identity is a certificate for 127.0.0.1 and its key, in memory and in files.
type identity struct {
	tls.Certificate
	certFile, keyFile string
}

// issue makes an identity, which is an authority if it has no issuer.
func issue(t *testing.T, name string, issuer *identity, usages ...x509.ExtKeyUsage) *identity {
	t.Helper()
	public, key, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour),
		IsCA: issuer == nil, BasicConstraintsValid: true, ExtKeyUsage: usages,
	}
	if issuer == nil {
		issuer = &identity{Certificate: tls.Certificate{Leaf: template, PrivateKey: key}}
	}
	certificate, err := x509.CreateCertificate(rand.Reader, template, issuer.Leaf, public, issuer.PrivateKey)
	require.NoError(t, err)
	private, err := x509.MarshalPKCS8PrivateKey(key)
	require.NoError(t, err)
	made := &identity{
		certFile: tempFile(t, string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate}))),
		keyFile:  tempFile(t, string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private}))),
	}
	made.Certificate, err = tls.LoadX509KeyPair(made.certFile, made.keyFile)
	require.NoError(t, err)
	return made
}

func (id *identity) flags() []string {
	return []string{"--tls-cert", id.certFile, "--tls-key", id.keyFile}
}

// trusting returns a client's settings. It presents own, if given, whichever authority the server asks for.
func trusting(authority, own *identity) *tls.Config {
	config := &tls.Config{RootCAs: x509.NewCertPool(), ServerName: "127.0.0.1"}
	config.RootCAs.AddCert(authority.Leaf)
	if own != nil {
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &own.Certificate, nil }
	}
	return config
}

func connectOver(t *testing.T, s *testbed.Server, config *tls.Config) *redis.Client {
	return connect(t, &testbed.Server{Addr: s.Addr, Options: redis.Options{TLSConfig: config}})
}

func TestTLS(t *testing.T) {
	t.Parallel()
	authority := issue(t, "authority", nil)
	own := issue(t, "server", authority)
	s := newServer(t, own.flags()...)
	s.Options.TLSConfig = trusting(authority, nil)
	start(t, s)
	silent := dial(t, s.Addr)
	plant(t, s, "a")

	const calls = 200_000
	secured := socket{tls.Client(dial(t, s.Addr), s.Options.TLSConfig), t}
	assert.Equal(t, calls, allowed(secured.exchange(pipeline(0, calls, func(int) string { return "RL.CHECK " + loadCounter }))))

	expect(t, connectOver(t, s, nil), "PING", "(error) ...")
	outdated := trusting(authority, nil)
	outdated.MinVersion, outdated.MaxVersion = tls.VersionTLS10, tls.VersionTLS11
	expect(t, connectOver(t, s, outdated), "PING", "(error) ...protocol version...")

	healthcheck := []string{"healthcheck", "--addr", s.Addr}
	succeeds(t, append(healthcheck, "--tls-ca", authority.certFile)...)
	succeeds(t, append(healthcheck, own.flags()...)...)
	fails(t, append(healthcheck, issue(t, "another", authority).flags()...)...)
	fails(t, healthcheck...)

	assert.Empty(t, silent.lastWords(""), "a handshake that never starts is given up")
}

func TestClientCertificates(t *testing.T) {
	t.Parallel()
	authority := issue(t, "authority", nil)
	friend, stranger := issue(t, "friend", authority), issue(t, "stranger", issue(t, "another authority", nil))
	s := newServer(t, append(issue(t, "server", authority).flags(), "--tls-client-ca", authority.certFile)...)
	s.Options.TLSConfig = trusting(authority, friend)
	start(t, s)

	expect(t, connectOver(t, s, trusting(authority, nil)), "RL.CHECK k log 5 1h", "(error) ...")
	expect(t, connectOver(t, s, trusting(authority, stranger)), "RL.CHECK k log 5 1h", "(error) ...")
	expect(t, connect(t, s), "RL.CHECK k log 5 1h", "1 5 4 0 #")
	backUp(t, s, append(friend.flags(), "--tls-ca", authority.certFile)...)
}

func (id *identity) files(t *testing.T) map[string]string {
	return map[string]string{"tls.crt": string(readFile(t, id.certFile)), "tls.key": string(readFile(t, id.keyFile))}
}

func TestCertificatesAndAuthoritiesAreReloaded(t *testing.T) {
	t.Parallel()
	oldCA, newCA := issue(t, "old", nil), issue(t, "new", nil)
	oldFriend, newFriend := issue(t, "old friend", oldCA), issue(t, "new friend", newCA)
	oldPEM, newPEM := string(readFile(t, oldCA.certFile)), string(readFile(t, newCA.certFile))
	pair, trusted := newVolume(t, issue(t, "server", oldCA).files(t)), newVolume(t, map[string]string{"ca.crt": oldPEM})
	s := newServer(t, "--tls-cert", pair.path("tls.crt"), "--tls-key", pair.path("tls.key"), "--tls-client-ca", trusted.path("ca.crt"))
	s.Options.TLSConfig = trusting(oldCA, oldFriend)
	s.Options.TLSConfig.ClientSessionCache = tls.NewLRUClientSessionCache(1)
	start(t, s)
	established := connect(t, s)
	expect(t, established, "PING", "PONG")
	awaitReply := func(config *tls.Config, pattern string) {
		t.Helper()
		eventually(t, func() error { return replies(connectOver(t, s, config), "PING", pattern) })
	}

	trusted.update(map[string]string{"ca.crt": asNotepadSaves(newPEM + oldPEM)})
	awaitReply(trusting(oldCA, newFriend), "PONG")
	trusted.update(map[string]string{"ca.crt": "not PEM"})
	awaitLog(t, s, "cannot reload the client authorities")
	expect(t, connect(t, s), "PING", "PONG")
	trusted.update(map[string]string{"ca.crt": newPEM})
	awaitReply(s.Options.TLSConfig, "(error) ...") // Not even by resuming its session.

	renewed := issue(t, "server", newCA).files(t)
	pair.update(map[string]string{"tls.crt": renewed["tls.crt"], "tls.key": oldFriend.files(t)["tls.key"]})
	awaitLog(t, s, "private key does not match")
	expect(t, connectOver(t, s, trusting(oldCA, newFriend)), "PING", "PONG")
	pair.update(map[string]string{"tls.crt": asNotepadSaves(renewed["tls.crt"]), "tls.key": asNotepadSaves(renewed["tls.key"])})
	awaitReply(trusting(newCA, newFriend), "PONG")
	expect(t, established, "PING", "PONG")
}

func TestHealthcheckAndBackupWorkInTheServersEnvironment(t *testing.T) {
	t.Parallel()
	serversCA, clientsCA := issue(t, "servers", nil), issue(t, "clients", nil)
	own := issue(t, "server", serversCA, x509.ExtKeyUsageServerAuth)
	pair, secrets := newVolume(t, own.files(t)), newVolume(t, map[string]string{"password": password})
	s := newServer(t)
	s.Env = []string{
		"LIMITKV_ADDR=" + s.Addr, "LIMITKV_TLS_CERT=" + pair.path("tls.crt"), "LIMITKV_TLS_KEY=" + pair.path("tls.key"),
		"LIMITKV_TLS_CLIENT_CA=" + clientsCA.certFile, "LIMITKV_PASSWORD_FILE=" + secrets.path("password"),
	}
	s.Options = redis.Options{Password: password, TLSConfig: trusting(serversCA, issue(t, "friend", clientsCA))}
	start(t, s)
	beside := func(args ...string) {
		t.Helper()
		cmd := exec.CommandContext(t.Context(), binary, args...)
		cmd.Env = append(os.Environ(), s.Env...)
		output, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", output)
	}
	beside("healthcheck")
	beside("healthcheck", "--tls-ca", serversCA.certFile)
	beside("backup", filepath.Join(t.TempDir(), "backup"))

	// Nobody else gets past the handshake, which would show as a demand for the password.
	expect(t, connectOver(t, s, trusting(serversCA, own)), "PING", "(error) NOAUTH ...")
	forged := &identity{Certificate: tls.Certificate{Certificate: own.Certificate.Certificate, PrivateKey: clientsCA.PrivateKey}}
	for name, other := range map[string]*identity{
		"no certificate": nil, "another server": issue(t, "server", serversCA), "the certificate without its key": forged,
		"not for clients": issue(t, "friend", clientsCA, x509.ExtKeyUsageServerAuth),
	} {
		assert.NotRegexp(t, "NOAUTH|PONG", say(connectOver(t, s, trusting(serversCA, other)), "PING"), name)
	}
	if elsewhere, err := (&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 2)}}).Dial("tcp", s.Addr); err == nil {
		defer elsewhere.Close()
		_, err = tls.Client(elsewhere, trusting(serversCA, own)).Read(make([]byte, 1))
		assert.ErrorContains(t, err, "bad certificate", "the server's key from another address")
	}

	// These start before the server has noticed the change.
	pair.update(issue(t, "renewed", serversCA, x509.ExtKeyUsageServerAuth).files(t))
	beside("healthcheck")
	secrets.update(map[string]string{"password": "the-next-password\n" + password})
	beside("backup", filepath.Join(t.TempDir(), "backup"))
}
