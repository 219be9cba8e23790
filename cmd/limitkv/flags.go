package main

import (
	"errors"
	"fmt"
	"log/slog"
	"strconv"
	"strings"
	"time"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"github.com/dustin/go-humanize"

	"github.com/limitkv/limitkv/cluster"
	"github.com/limitkv/limitkv/engine"
)

// access is how a server is reached. The server and the commands that call it share these
// flags, so that the latter work unchanged in the server's environment.
type access struct {
	Addr              string `default:"127.0.0.1:6379" placeholder:"HOST:PORT" help:"Address for clients (default: ${default}). Beyond loopback it needs a password, client certificates, or --no-auth."`
	PasswordFile      string `group:"Security" placeholder:"FILE" help:"File with the clients' password; or set LIMITKV_PASSWORD."`
	AdminPasswordFile string `group:"Security" placeholder:"FILE" help:"File with a second password, which alone may change or list policies, assignments and bans, flush, scan, see RL.TOP, back up, and change members and shards; or set LIMITKV_ADMIN_PASSWORD."`
	TLSCert           string `group:"Security" placeholder:"FILE" help:"Certificate for TLS with clients, in PEM."`
	TLSKey            string `group:"Security" placeholder:"FILE" help:"Its private key, in PEM."`
}

type serveCommand struct {
	access

	DataDir  string    `default:"limitkv-data" placeholder:"DIR" help:"Where state is kept (default: ${default})."`
	InMemory bool      `help:"Keep nothing on disk. Single node only."`
	Fsync    fsyncMode `default:"everysec" placeholder:"everysec|always" help:"What a power cut may forget on a single node: a second (default) or nothing. A cluster always syncs."`
	HTTPAddr string    `name:"http-addr" placeholder:"HOST:PORT" help:"Serve /metrics, /healthz and /readyz here."`

	gatewayFlags
	upstreamFlags

	NodeID        string `group:"Cluster" placeholder:"ID" help:"This node's name. Turns on cluster mode."`
	Peers         string `group:"Cluster" placeholder:"ID=HOST:PORT,..." help:"The founding members, the same list on every node."`
	Join          bool   `group:"Cluster" help:"Start empty and wait for RL.CLUSTER ADD."`
	RaftAddr      string `group:"Cluster" placeholder:"HOST:PORT" help:"Where to listen for peers (default: this node's entry in --peers)."`
	AdvertiseAddr string `group:"Cluster" placeholder:"HOST:PORT" help:"The address that clients are told (default: derived from --addr)."`

	NoAuth            bool   `group:"Security" help:"Listen beyond loopback without a password."`
	TLSClientCA       string `group:"Security" name:"tls-client-ca" placeholder:"FILE" help:"Require client certificates signed by this authority."`
	ClusterSecretFile string `group:"Security" placeholder:"FILE" help:"File with the secret that authenticates and encrypts peer traffic; or set LIMITKV_CLUSTER_SECRET. Required beyond loopback."`

	MaxMemory      byteSize `group:"Limits" placeholder:"SIZE" help:"Such as 512MiB or 2GB (default: 75% of the container's or host's memory)."`
	MaxClients     int      `group:"Limits" default:"10000" placeholder:"N" help:"Most client connections (default: ${default})."`
	RequestTimeout timeout  `group:"Limits" default:"2s" placeholder:"DURATION" help:"How long a call waits for a quorum or the disk (default: ${default})."`

	LogLevel  slog.Level `group:"Logging" default:"info" placeholder:"LEVEL" help:"debug, info (default), warn or error."`
	LogFormat string     `group:"Logging" default:"text" enum:"text,json" placeholder:"text|json" help:"Default: ${default}."`
}

// minMemory leaves something for keys beside the program itself.
const minMemory = 32 << 20

func (c *serveCommand) clustered() bool { return c.NodeID != "" }

// grace is how long the calls in flight may take when the server stops.
func (c *serveCommand) grace() time.Duration { return time.Duration(c.RequestTimeout) + time.Second }

// Validate is called by kong.
func (c *serveCommand) Validate() error {
	switch {
	case !c.clustered() && (c.Peers != "" || c.Join || c.RaftAddr != ""):
		return errors.New("--peers, --join and --raft-addr are for a cluster node, and need --node-id")
	case c.clustered() && c.InMemory:
		return errors.New("--in-memory is for a single node: a cluster node must remember its votes")
	case c.MaxClients < 1:
		return errors.New("--max-clients must be at least 1")
	case c.AdvertiseAddr != "":
		return named("--advertise-addr", cluster.CheckAddress(c.AdvertiseAddr))
	}
	return nil
}

func named(flag string, err error) error {
	if err != nil {
		return fmt.Errorf("%s: %w", flag, err)
	}
	return nil
}

type fsyncMode string

func (m *fsyncMode) UnmarshalText(text []byte) error {
	*m = fsyncMode(strings.ToLower(string(text)))
	if *m != "always" && *m != "everysec" {
		return fmt.Errorf("%q must be everysec or always", text)
	}
	return nil
}

type byteSize uint64

func (s *byteSize) UnmarshalText(text []byte) error {
	n, err := humanize.ParseBytes(string(text))
	*s = byteSize(n)
	if err != nil || n < minMemory || n > engine.MaxMemory {
		return fmt.Errorf("%q must be a size from %s to %s", text, humanize.IBytes(minMemory), humanize.IBytes(engine.MaxMemory))
	}
	return nil
}

func (s byteSize) orDefault() (uint64, error) {
	if s != 0 {
		return uint64(s), nil
	}
	available, err := memlimit.FromSystem()
	if container, err := memlimit.FromCgroup(); err == nil {
		available = min(available, container)
	}
	return min(available/4*3, engine.MaxMemory), named("--max-memory has no default here", err)
}

// timeout is a duration with a unit, or seconds.
type timeout time.Duration

func (t *timeout) UnmarshalText(text []byte) error {
	const longest = time.Duration(cluster.MaxRequestTimeout) * time.Microsecond
	spelled := strings.ToLower(string(text))
	if _, err := strconv.ParseFloat(spelled, 64); err == nil {
		spelled += "s"
	}
	d, err := time.ParseDuration(spelled)
	*t = timeout(d)
	if err != nil || d < time.Millisecond || d > longest {
		return fmt.Errorf("%q must be a duration from 1ms to %s, such as 2s", text, longest)
	}
	return nil
}
