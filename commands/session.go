package commands

import (
	"errors"
	"io"
	"time"

	"github.com/limitkv/limitkv/resp"
	"github.com/limitkv/limitkv/service"
)

// session is one connection's state. Only the connection's goroutine uses it, apart from
// the fields marked as guarded by the server's mutex.
type session struct {
	server  *Server
	service *service.Service
	conn    *resp.Conn
	out     *resp.Writer
	rank    rank

	batch *batch
	// revision has the changes of policies, assignments and bans that this session has made.
	revision uint64
	// noQuorum is set once part of a pipeline has waited in vain, so that the rest does not wait again.
	noQuorum bool
	// processed counts the commands since the last Flush.
	processed int64

	multi         *transaction
	subscriptions *subscriptions // set and cleared under the mutex
	backup        io.ReadCloser

	id                        int64
	opened                    time.Time
	name, libName, libVersion string // guarded
}

// Command implements resp.Session.
func (s *session) Command(args [][]byte) {
	s.processed++
	cmd, err := s.admit(args)
	switch {
	case err != nil:
		if s.multi != nil {
			s.multi.failed = true
		}
	case s.multi != nil && cmd.flags&inMulti == 0:
		err = s.queue(args)
	case cmd.batches(args[1:]):
		err = s.enqueue(cmd, args[1:])
	default:
		s.runBatch()
		err = cmd.run(s, args[1:])
	}
	if err != nil {
		s.runBatch()
		s.out.Error(errorReply(err))
	}
}

// admit finds a command, and checks that this session may run it with so many arguments.
func (s *session) admit(args [][]byte) (*command, error) {
	var buf [maxWordBytes]byte
	cmd := s.server.commands[string(toLower(&buf, args[0]))]
	switch {
	case cmd == nil:
		return nil, s.unknown(args[0])
	case s.rank == stranger && cmd.flags&noAuth == 0:
		return nil, errNoAuth
	case s.rank != admin && cmd.flags&adminOnly != 0:
		return nil, errNotAdmin
	case len(args) != cmd.arity && (cmd.arity > 0 || len(args) < -cmd.arity):
		return nil, errArity(cmd.name)
	case s.subscriptions != nil && !s.out.RESP3 && cmd.flags&whileSubscribed == 0:
		return nil, errors.New("ERR Can't execute '" + cmd.name + "': only (P)SUBSCRIBE / (P)UNSUBSCRIBE / PING / QUIT / RESET are allowed in this context")
	}
	if cmd.flags&adminOnly != 0 {
		if err := s.service.Shards().CheckFence(); err != nil {
			return nil, err
		}
	}
	return cmd, nil
}

func (s *session) unknown(name []byte) error {
	// A web page can make a browser post commands to a local port. Redis hangs up too.
	if is(name, "POST") || is(name, "Host:") {
		s.conn.Quit()
		return errors.New("ERR this port speaks the Redis protocol, not HTTP")
	}
	return errors.New("ERR unknown command " + quote(name) +
		": limitkv is a rate limiter, not a general store; use RL.CHECK key algo limit window")
}

func errArity(name string) error {
	return errors.New("ERR wrong number of arguments for '" + name + "' command")
}

func errSubcommand(name string, args [][]byte) error {
	return errors.New("ERR unknown subcommand or wrong number of arguments for " + quote(args[0]) + " of '" + name + "'")
}

// Flush implements resp.Session.
func (s *session) Flush(more bool) {
	s.runBatch()
	s.noQuorum = s.noQuorum && more
	s.server.processed.Add(s.processed)
	s.processed = 0
	if s.subscriptions != nil {
		s.announcePrimary()
	}
}

// Trusted implements resp.Session.
func (s *session) Trusted() bool { return s.rank != stranger }

// Close implements resp.Session.
func (s *session) Close() {
	s.endMulti()
	s.endBackup()
	s.server.mu.Lock()
	defer s.server.mu.Unlock()
	delete(s.server.sessions, s.id)
}

// guarded runs a change to the fields that other goroutines read.
func (s *session) guarded(change func()) {
	s.server.mu.Lock()
	defer s.server.mu.Unlock()
	change()
}
