package commands

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
)

func ping(s *session, args [][]byte) error {
	switch {
	case len(args) > 1:
		return errArity("ping")
	case s.subscriptions != nil && !s.out.RESP3:
		s.out.Texts("pong", string(bytes.Join(args, nil)))
	case len(args) == 1:
		s.out.Bulk(args[0])
	default:
		s.out.Status("PONG")
	}
	return nil
}

func echo(s *session, args [][]byte) error {
	s.out.Bulk(args[0])
	return nil
}

func quit(s *session, _ [][]byte) error {
	s.conn.Quit()
	return s.okUnless(nil)
}

func acknowledge(s *session, _ [][]byte) error { return s.okUnless(nil) }

func resetConnection(s *session, _ [][]byte) error {
	s.endMulti()
	s.endBackup()
	s.guarded(func() { s.name, s.subscriptions = "", nil })
	s.rank, s.out.RESP3 = s.server.initialRank(), false
	s.out.Status("RESET")
	return nil
}

func selectDatabase(s *session, args [][]byte) error {
	if string(args[0]) != "0" {
		return errors.New("ERR DB index is out of range")
	}
	return s.okUnless(nil)
}

func client(s *session, args [][]byte) error {
	switch sub, n := lower(args[0]), len(args)-1; {
	case sub == "id" && n == 0:
		s.out.Int(s.id)
	case sub == "getname" && n == 0 && s.name == "":
		s.out.Null()
	case sub == "getname" && n == 0:
		s.out.Text(s.name)
	case sub == "setname" && n == 1:
		return s.okUnless(s.label(&s.name, args[1]))
	case sub == "setinfo" && n == 2 && is(args[1], "LIB-NAME"):
		return s.okUnless(s.label(&s.libName, args[2]))
	case sub == "setinfo" && n == 2 && is(args[1], "LIB-VER"):
		return s.okUnless(s.label(&s.libVersion, args[2]))
	case sub == "info" && n == 0:
		s.out.Verbatim(s.describe())
	case sub == "list":
		var list strings.Builder
		s.guarded(func() {
			for _, id := range slices.Sorted(maps.Keys(s.server.sessions)) {
				list.WriteString(s.server.sessions[id].describe())
			}
		})
		s.out.Verbatim(list.String())
	case n >= 1 && (sub == "tracking" || sub == "caching" || sub == "no-evict" || sub == "no-touch"):
		// Nothing here can be cached or is ever evicted, so these hold without doing anything.
		s.out.OK()
	default:
		return errSubcommand("client", args)
	}
	return nil
}

// label sets one of the names that CLIENT LIST shows.
func (s *session) label(field *string, value []byte) error {
	const longest = 256
	if len(value) > longest || bytes.ContainsFunc(value, func(c rune) bool { return c <= ' ' || c > '~' }) {
		return fmt.Errorf("ERR Client names cannot contain spaces, newlines or special characters, or be over %d bytes.", longest)
	}
	s.guarded(func() { *field = string(value) })
	return nil
}

func (s *session) describe() string {
	return fmt.Sprintf("id=%d addr=%s laddr=%s name=%s age=%d db=0 lib-name=%s lib-ver=%s\n",
		s.id, s.conn.RemoteAddr(), s.conn.LocalAddr(), s.name, time.Since(s.opened)/time.Second, s.libName, s.libVersion)
}
