package commands

import (
	"errors"

	"github.com/limitkv/limitkv/service"
)

var rankings = map[string]service.Ranking{"denied": service.MostDenied, "used": service.MostUsed, "shadow": service.MostShadowDenied}

func top(s *session, args [][]byte) (err error) {
	n, ranking := uint64(10), service.MostDenied
	if len(args) > 0 {
		if named, ok := rankings[lower(args[len(args)-1])]; ok {
			ranking, args = named, args[:len(args)-1]
		}
	}
	if len(args) > 1 {
		return errors.New("ERR use RL.TOP [n] [DENIED | USED | SHADOW]")
	}
	if len(args) == 1 {
		if n, err = parseCount("n", args[0], 1, service.MaxTop); err != nil {
			return err
		}
	}
	found := s.service.Top(ranking, int(n))
	s.out.Array(len(found))
	for _, f := range found {
		s.out.Array(2)
		s.out.IntField(f.Key, f.Count)
		s.conn.SendIfLarge()
	}
	return nil
}
