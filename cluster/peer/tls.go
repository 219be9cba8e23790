package peer

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/limitkv/limitkv/internal/fault"
	"github.com/limitkv/limitkv/internal/secret"
)

const (
	// lookupTimeout lets the resolver give up on two dead name servers and ask a third.
	lookupTimeout = 15 * time.Second
	// connectTimeout is short, so that a peer is reached soon after a partition heals.
	connectTimeout = time.Second
	// handshakeTimeout must be enough for a machine that is short of CPU.
	handshakeTimeout = 5 * time.Second
	// maxHandshakes bounds the descriptors that strangers can hold. Beyond it, each new connection
	// ends the oldest handshake, so that idle ones cannot keep a peer out.
	maxHandshakes = 16
	// acceptPause follows a failed accept, as when the process is out of descriptors.
	acceptPause = 100 * time.Millisecond
)

var (
	errWrongSecret = errors.New("the peer has another cluster secret")
	errWrongServer = errors.New("this is not the Raft server that the peer wants")
)

// TLS is the Network of a real cluster: TCP with mutual TLS 1.3. Each side presents the key that
// it derives from the first value of the cluster secret, and accepts the key of any value.
type TLS struct {
	listener net.Listener
	keyring  keyring
	lookup   func(ctx context.Context, host string) ([]string, error)
}

// NewTLS returns a network that listens on listener, which Listen closes when it ends. The
// secrets may change at any time.
func NewTLS(listener net.Listener, secrets *secret.Set) *TLS {
	n := &TLS{listener: listener, keyring: keyring{secrets: secrets}, lookup: net.DefaultResolver.LookupHost}
	// Key derivation is slow, and a starting node waits only briefly for its first peers. A handshake reports any error.
	_, _ = n.keyring.current()
	return n
}

// Address implements Network.
func (n *TLS) Address() string { return n.listener.Addr().String() }

// Listen implements Network.
func (n *TLS) Listen(ctx context.Context, admit func(Route) bool, handle func(Route, net.Conn)) {
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() {
		<-ctx.Done()
		_ = n.listener.Close() // Nothing is lost with a listener.
	})
	var pending []handshake
	for ctx.Err() == nil {
		socket, err := n.listener.Accept()
		if err != nil {
			sleep(ctx, acceptPause)
			continue
		}
		pending = slices.DeleteFunc(pending, func(h handshake) bool { return h.ctx.Err() != nil })
		if len(pending) == maxHandshakes {
			pending[0].end()
		}
		var h handshake
		h.ctx, h.end = context.WithCancel(ctx)
		pending = append(pending, h)
		running.Go(func() {
			conn, err := n.secure(h.ctx, socket, asServer(admit))
			h.end()
			// The dialling side reports a failed handshake.
			if err == nil {
				state := conn.ConnectionState()
				handle(Route{Protocol(state.NegotiatedProtocol), state.ServerName}, conn)
			}
		})
	}
}

// handshake is an accepted connection whose peer has not proved the secret yet.
type handshake struct {
	ctx context.Context
	end context.CancelFunc
}

// Dial implements Network.
func (n *TLS) Dial(ctx context.Context, address string, route Route) (net.Conn, error) {
	socket, err := n.connect(ctx, address)
	if err != nil {
		return nil, err
	}
	conn, err := n.secure(ctx, socket, asClient(route))
	if err != nil {
		return nil, err
	}
	return conn, nil
}

// connect resolves the name first, so that a slow name server does not use up connectTimeout.
func (n *TLS) connect(ctx context.Context, address string) (socket net.Conn, err error) {
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	lookupCtx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	ips, err := n.lookup(lookupCtx, host)
	dialer := net.Dialer{Timeout: connectTimeout}
	fault.Dialer(&dialer)
	for _, ip := range ips {
		if socket, err = dialer.DialContext(ctx, "tcp", net.JoinHostPort(ip, port)); err == nil {
			break
		}
	}
	return socket, err
}

// side completes the settings that both sides share, and starts one side of a connection.
type side func(net.Conn, *tls.Config) *tls.Conn

func asClient(route Route) side {
	return func(socket net.Conn, config *tls.Config) *tls.Conn {
		config.NextProtos, config.ServerName = []string{string(route.Protocol)}, route.Incarnation
		return tls.Client(socket, config)
	}
}

func asServer(admit func(Route) bool) side {
	return func(socket net.Conn, config *tls.Config) *tls.Conn {
		config.NextProtos = []string{string(Raft), string(RPC)}
		config.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			if len(hello.SupportedProtos) != 1 || !admit(Route{Protocol(hello.SupportedProtos[0]), hello.ServerName}) {
				return nil, errWrongServer
			}
			return nil, nil
		}
		return tls.Server(socket, config)
	}
}

// secure runs the handshake, and closes the socket if that fails.
func (n *TLS) secure(ctx context.Context, socket net.Conn, start side) (*tlsConn, error) {
	keys, err := n.keyring.current()
	if err != nil {
		return nil, errors.Join(err, socket.Close())
	}
	conn := &tlsConn{keyring: &n.keyring}
	conn.Conn = start(socket, &tls.Config{
		MinVersion:             tls.VersionTLS13,
		Certificates:           []tls.Certificate{keys[0].certificate},
		ClientAuth:             tls.RequireAnyClientCert,
		SessionTicketsDisabled: true,
		// There is no authority, name or date to check. The key is compared instead.
		InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			match := slices.IndexFunc(keys, func(k key) bool { return k.public.Equal(state.PeerCertificates[0].PublicKey) })
			if match < 0 {
				return errWrongSecret
			}
			conn.secret = keys[match].secret
			return nil
		},
	})
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	if err := conn.HandshakeContext(ctx); err != nil {
		_ = socket.Close() // The handshake's error says it all.
		return nil, err
	}
	return conn, nil
}

// tlsConn is a connection that lasts only while the secret that the peer proved is still accepted.
type tlsConn struct {
	*tls.Conn
	keyring *keyring
	secret  string
}

func (c *tlsConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if !slices.Contains(c.keyring.values(), c.secret) {
		return 0, errWrongSecret
	}
	return n, err
}

// Close skips TLS's closing alert, which could block on a dead peer.
func (c *tlsConn) Close() error { return c.NetConn().Close() }
