package commands

import (
	"errors"
	"fmt"
	"log/slog"

	"github.com/limitkv/limitkv/internal/slots"
)

// shard is RL.SHARD.
func shard(s *session, args [][]byte) (err error) {
	switch sub, n := lower(args[0]), len(args)-1; {
	case sub == "status" && n == 0:
		return s.writeShardStatus()
	case s.rank != admin:
		return errNotAdmin
	case sub == "add" && n == 2:
		err = s.service.Shards().AddShard(string(args[1]), string(args[2]))
	case sub == "replace" && n == 2:
		err = s.service.Shards().ReplaceShard(string(args[1]), string(args[2]))
	case sub == "remove" && n == 1:
		err = s.service.Shards().RemoveShard(string(args[1]))
	default:
		return errors.New("ERR use RL.SHARD STATUS, ADD name peer-address, REPLACE name peer-address or REMOVE name")
	}
	s.audit("shard "+lower(args[0]), err, slog.String("shard", fmt.Sprintf("%.64s", args[1])))
	return s.okUnless(err)
}

func (s *session) writeShardStatus() error {
	if err := s.service.Shards().AwaitMap(); err != nil {
		return err
	}
	keys, shards := s.service.Shards().CountKeys(), s.service.Shards().List()
	s.out.Array(len(shards))
	for _, shard := range shards {
		count, known := keys[shard.Name]
		if !known {
			count = -1
		}
		fence := shard.Status.Fence
		s.out.Map(5 + int(oneIf(fence.NeedsOperator())))
		s.out.TextField("name", shard.Name)
		s.out.IntField("slots", int64(slots.Total(shard.Slots)))
		s.out.IntField("moving", int64(shard.Moving))
		s.out.IntField("keys", int64(count))
		s.out.TextField("leader", shard.Status.Leader)
		if fence.NeedsOperator() {
			s.out.TextField("fenced", fence.String())
		}
	}
	return nil
}
