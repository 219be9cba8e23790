// Package commands is the Redis front end's syntax and replies. It parses each command, collects
// a pipeline's limiter commands into one batch for the service, and writes the results as
// replies. table.go declares every command.
package commands

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/limitkv/limitkv/internal/admission"
	"github.com/limitkv/limitkv/internal/secret"
	"github.com/limitkv/limitkv/resp"
	"github.com/limitkv/limitkv/service"
)

// Config is what a Server needs.
type Config struct {
	Service *service.Service
	// Connections counts the clients of all front ends.
	Connections *admission.Pool
	Version     string
	// Password and AdminPassword are empty if not set.
	Password, AdminPassword *secret.Set
	// Settings are the answers to CONFIG GET.
	Settings map[string]string
}

// Server is what all connections share.
type Server struct {
	Config

	commands map[string]*command
	started  time.Time
	// batches has a pool for each size class of connection.
	batches [resp.SizeClasses]sync.Pool
	// processed counts the commands of all sessions, each up to its last Flush.
	processed atomic.Int64

	lastID   atomic.Int64
	mu       sync.Mutex
	sessions map[int64]*session
}

// NewServer returns a server whose NewSession can be given to a resp.Server.
func NewServer(config Config) *Server {
	s := &Server{
		Config: config, commands: map[string]*command{},
		started: time.Now(), sessions: map[int64]*session{},
	}
	for _, cmd := range table() {
		s.commands[cmd.name] = &cmd
	}
	return s
}

// NewSession starts serving a connection.
func (s *Server) NewSession(conn *resp.Conn) resp.Session {
	session := &session{server: s, service: s.Service, conn: conn, out: &conn.Out, id: s.lastID.Add(1), opened: time.Now()}
	session.rank = s.initialRank()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sessions[session.id] = session
	return session
}
