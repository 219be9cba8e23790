package commands

import (
	"errors"
	"fmt"

	"github.com/limitkv/limitkv/internal/wire"
)

// A transaction's bounds are well above what clients put in one pipeline.
const (
	maxQueuedCommands = 100_000
	maxQueuedBytes    = 16 << 20
)

// transaction is the commands between MULTI and EXEC.
type transaction struct {
	// queued has, for each command, its number of arguments and then each of them.
	queued   []byte
	commands int
	// reserved is what the connections' shared budget was charged.
	reserved int
	failed   bool
}

func multi(s *session, _ [][]byte) error {
	if s.multi != nil {
		return errors.New("ERR MULTI calls can not be nested")
	}
	s.multi = &transaction{}
	return s.okUnless(nil)
}

func (s *session) queue(args [][]byte) error {
	t := s.multi
	if !t.failed {
		t.queued = wire.AppendUint(t.queued, len(args))
		for _, arg := range args {
			t.queued = wire.AppendBytes(t.queued, arg)
		}
		t.commands++
		needed := len(t.queued)
		if t.commands > maxQueuedCommands || len(t.queued) > maxQueuedBytes || !s.conn.Reserve(needed-t.reserved) {
			t.failed, t.queued = true, nil
			return fmt.Errorf("ERR transaction too large: at most %d commands and %d MiB, as memory allows", maxQueuedCommands, maxQueuedBytes>>20)
		}
		t.reserved = needed
	}
	s.out.Status("QUEUED")
	return nil
}

func exec(s *session, _ [][]byte) error {
	t := s.endMulti()
	switch {
	case t == nil:
		return errors.New("ERR EXEC without MULTI")
	case t.failed:
		return errors.New("EXECABORT Transaction discarded because of previous errors.")
	}
	s.out.Array(t.commands)
	var args [][]byte
	for r := wire.NewReader(t.queued); r.Len() > 0; {
		args = args[:0]
		for range r.Count() {
			args = append(args, r.Bytes(maxQueuedBytes))
		}
		s.Command(args)
		s.conn.SendIfLarge()
	}
	return nil
}

func discard(s *session, _ [][]byte) error {
	if s.endMulti() == nil {
		return errors.New("ERR DISCARD without MULTI")
	}
	return s.okUnless(nil)
}

func (s *session) endMulti() *transaction {
	t := s.multi
	if s.multi = nil; t != nil {
		s.conn.Reserve(-t.reserved)
	}
	return t
}
