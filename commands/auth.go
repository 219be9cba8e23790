package commands

import (
	"errors"
)

// rank is what a session may do.
type rank uint8

const (
	stranger rank = iota
	user
	admin
)

var (
	errNoAuth    = errors.New("NOAUTH Authentication required.")
	errWrongPass = errors.New("WRONGPASS invalid username-password pair or user is disabled.")
	errNotAdmin  = errors.New("NOPERM this command needs the admin password")
)

// userRank is what the ordinary password gives: everything, unless there is an admin password.
func (s *Server) userRank() rank {
	if s.AdminPassword.Empty() {
		return admin
	}
	return user
}

func (s *Server) initialRank() rank {
	if s.Password.Empty() {
		return s.userRank()
	}
	return stranger
}

func (s *Server) hasNoPassword() bool { return s.Password.Empty() && s.AdminPassword.Empty() }

func (s *session) authenticate(username, password []byte) error {
	isAdmin, isUser := s.server.AdminPassword.Accepts(password), s.server.Password.Accepts(password)
	switch {
	case string(username) != "default":
		return errWrongPass
	case isAdmin:
		s.rank = admin
	case isUser || s.server.hasNoPassword():
		s.rank = s.server.userRank()
	default:
		return errWrongPass
	}
	return nil
}

func auth(s *session, args [][]byte) error {
	switch {
	case len(args) > 2:
		return errSyntax
	case len(args) == 1 && s.server.hasNoPassword():
		return errors.New("ERR AUTH <password> called without any password configured for the default user. Are you sure your configuration is correct?")
	case len(args) == 1:
		args = [][]byte{[]byte("default"), args[0]}
	}
	return s.okUnless(s.authenticate(args[0], args[1]))
}

// okUnless writes OK if there is no error.
func (s *session) okUnless(err error) error {
	if err == nil {
		s.out.OK()
	}
	return err
}

func hello(s *session, args [][]byte) error {
	resp3 := s.out.RESP3
	if len(args) > 0 {
		if resp3 = string(args[0]) == "3"; !resp3 && string(args[0]) != "2" {
			return errors.New("NOPROTO unsupported protocol version")
		}
		args = args[1:]
	}
	var name []byte
	for len(args) > 0 {
		switch {
		case is(args[0], "AUTH") && len(args) >= 3:
			if err := s.authenticate(args[1], args[2]); err != nil {
				return err
			}
			args = args[3:]
		case is(args[0], "SETNAME") && len(args) >= 2:
			name, args = args[1], args[2:]
		default:
			return errors.New("ERR Syntax error in HELLO option " + quote(args[0]))
		}
	}
	if s.rank == stranger {
		return errors.New("NOAUTH HELLO must be called with the client already authenticated, " +
			"otherwise the HELLO <proto> AUTH <user> <pass> option can be used")
	}
	if name != nil {
		if err := s.label(&s.name, name); err != nil {
			return err
		}
	}

	s.out.RESP3 = resp3
	protocol, role := int64(2), "replica"
	if resp3 {
		protocol = 3
	}
	if status := s.service.Status(); status.Leads() {
		role = "master"
	}
	s.out.Map(7)
	s.out.TextField("server", "redis")
	s.out.TextField("version", redisVersion)
	s.out.IntField("proto", protocol)
	s.out.IntField("id", s.id)
	s.out.TextField("mode", "standalone")
	s.out.TextField("role", role)
	s.out.Text("modules")
	s.out.Array(0)
	return nil
}
