package commands

import (
	"errors"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/service"
)

// keyType is what TYPE calls a key.
const keyType = "limiter"

// waiting runs a read that may have to wait for a quorum, unless an earlier part of the pipeline has done so in vain.
func (s *session) waiting(read func() error) error {
	if s.noQuorum {
		return service.StatusError(limiter.NoLeader)
	}
	err := read()
	s.noQuorum = errors.Is(err, service.StatusError(limiter.NoLeader)) && s.service.Down()
	return err
}

func (s *session) view() (view service.View, _ error) {
	err := s.waiting(func() (err error) {
		view, err = s.service.View(s.revision)
		return err
	})
	return view, err
}

func (s *session) usages(key []byte) (usages []service.Usage, _ error) {
	err := s.waiting(func() (err error) {
		usages, err = s.service.Usages(key)
		return err
	})
	return usages, err
}

func exists(s *session, keys [][]byte) error {
	return s.waiting(func() error {
		live, err := s.service.CountLive(keys)
		if err == nil {
			s.out.Int(int64(live))
		}
		return err
	})
}

func typeOf(s *session, args [][]byte) error {
	usages, err := s.usages(args[0])
	if len(usages) > 0 {
		s.out.Status(keyType)
	} else if err == nil {
		s.out.Status("none")
	}
	return err
}

// timeToLive makes TTL or PTTL.
func timeToLive(unit limiter.Micros) func(*session, [][]byte) error {
	return func(s *session, args [][]byte) error {
		usages, err := s.usages(args[0])
		if err != nil {
			return err
		}
		ttl := int64(-2)
		for i := range usages {
			ttl = max(ttl, usages[i].Expires.Ceil(unit))
		}
		s.out.Int(ttl)
		return nil
	}
}

func databaseSize(s *session, _ [][]byte) error {
	view, err := s.view()
	if err == nil {
		s.out.Int(int64(view.CountKeys()))
	}
	return err
}

// page is the arguments of a command that works as SCAN does.
type page struct {
	cursor, count int
	matches       func(key string) bool
}

func parsePage(args [][]byte, takesType bool) (p page, err error) {
	cursor, err := parseCount("cursor", args[0], 0, limiter.MaxCount)
	if err != nil {
		return p, errors.New("ERR invalid cursor")
	}
	pattern, count, otherType := "*", uint64(10), false
	for args = args[1:]; len(args) > 0; args = args[2:] {
		switch {
		case len(args) < 2:
			return p, errSyntax
		case is(args[0], "MATCH"):
			pattern = string(args[1])
		case is(args[0], "TYPE") && takesType:
			otherType = !is(args[1], keyType)
		case is(args[0], "COUNT"):
			if count, err = parseCount("COUNT", args[1], 1, limiter.MaxCount); err != nil {
				return p, err
			}
		default:
			return p, errSyntax
		}
	}
	matches, err := compileGlob(pattern)
	return page{int(cursor), int(count), func(key string) bool { return !otherType && matches(key) }}, err
}

func scan(s *session, args [][]byte) error {
	// These bound the work and the size of one reply; COUNT is only ever a hint.
	const maxVisited, maxReplyBytes = 100_000, 256 << 10
	p, err := parsePage(args, true)
	if err != nil {
		return err
	}
	view, err := s.view()
	if err != nil {
		return err
	}
	var keys []string
	var visited, bytes int
	next := view.Scan(p.cursor, func(key []byte) {
		visited++
		if p.matches(string(key)) {
			keys, bytes = append(keys, string(key)), bytes+len(key)
		}
	}, func() bool { return visited >= min(p.count, maxVisited) || bytes >= maxReplyBytes })
	s.out.Array(2)
	s.out.Text(itoa(next))
	s.out.Array(len(keys))
	for _, key := range keys {
		s.out.Text(key)
		s.conn.SendIfLarge()
	}
	return nil
}
