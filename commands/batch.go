package commands

import (
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
	"github.com/limitkv/limitkv/resp"
	"github.com/limitkv/limitkv/service"
)

// maxBatchOps ends a batch early; the rest of the pipeline goes in the next. Longer
// batches are no cheaper per op, and hold up other connections' replies.
const maxBatchOps = 1024

// batch is the ops of a pipeline that have been parsed and not yet answered. Sessions
// borrow one only while they have such ops, so idle connections hold none.
type batch struct {
	*service.Batch
	// class is the size class of the connections that may borrow it. With a single pool, every
	// batch would in time grow to the longest pipeline's size, and each lone check would hold one.
	class   int
	replies []reply
	// configures is set if the batch changes policies, assignments or bans. It then does nothing
	// else, since a change holds only for later batches.
	configures bool
	memo       ruleMemo
	// keys is room for Repeat.
	keys [128][]byte
}

// reply is one command's share of a batch.
type reply struct {
	shape replyShape
	ops   int32
}

func (s *session) openBatch() *batch {
	if s.batch != nil {
		return s.batch
	}
	class := s.conn.SizeClass()
	s.batch, _ = s.server.batches[class].Get().(*batch)
	if s.batch == nil {
		s.batch = &batch{Batch: s.service.Batch(), class: class}
	}
	return s.batch
}

// closeBatch returns the batch to its pool, unless a transaction or a reset of many keys has
// made it larger than a pipeline of its class can.
func (s *session) closeBatch() {
	const mostOpsInClass0 = 64
	b := s.batch
	b.Reset()
	b.replies, b.memo.text[0], s.batch = b.replies[:0], nil, nil
	if b.Room() <= min(mostOpsInClass0<<b.class, 2*maxBatchOps) {
		s.server.batches[b.class].Put(b)
	}
}

// enqueue adds a command's ops to the batch, or on an error none of them.
func (s *session) enqueue(cmd *command, args [][]byte) error {
	configures := cmd.flags&configures != 0
	if s.batch != nil && s.batch.configures != configures {
		s.runBatch()
	}
	b := s.openBatch()
	b.configures = configures
	shape, err := cmd.parse(s, args)
	ops := len(b.Pending())
	if err == nil {
		err = b.Accept()
	}
	if err != nil {
		b.Discard()
		return err
	}
	b.replies = append(b.replies, reply{shape, int32(ops)})
	s.runIfFull()
	return nil
}

// Repeat implements resp.Session. An open batch ends with the last command: any other with
// arguments ends the batch first, or is queued after a MULTI that did. If that command was
// one op on a limiter, its first argument was the key.
func (s *session) Repeat(repeats *resp.Repeats) {
	const _ = uint(limiter.MaxKeyBytes - resp.MaxRepeatBytes) // Every repeat has a valid key.
	b := s.batch
	if b == nil || b.configures || b.replies[len(b.replies)-1].ops != 1 {
		return
	}
	keys := b.keys[:min(len(b.keys), b.limit()-len(b.Ops))]
	keys = keys[:repeats.Take(keys)]
	s.processed += int64(len(keys))
	b.Repeat(keys)
	last := b.replies[len(b.replies)-1]
	for range keys {
		b.replies = append(b.replies, last)
	}
	s.runIfFull()
}

// limit is how many ops end the batch. One that goes by a policy stands for several.
func (b *batch) limit() int {
	if b.UsesPolicies() {
		return maxBatchOps / policy.MaxLimits
	}
	return maxBatchOps
}

func (s *session) runIfFull() {
	if len(s.batch.Ops) >= s.batch.limit() {
		s.runBatch()
	}
}

// runBatch executes the batch, if there is one, and writes its replies.
func (s *session) runBatch() {
	b := s.batch
	if b == nil {
		return
	}
	if len(b.Ops) > 0 {
		s.execute(b)
	}
	first := 0
	for _, r := range b.replies {
		if result := &b.Results[first]; r.shape == fiveIntegers && result.Status == limiter.OK {
			// Most replies are this one, which needs no loops.
			writeVerdict(s.out, result)
		} else if err := b.Err(first, int(r.ops)); err != nil {
			s.out.Error(errorReply(err))
		} else {
			r.shape.write(s.out, b.Batch, first, int(r.ops))
		}
		first += int(r.ops)
	}
	s.closeBatch()
}

func (s *session) execute(b *batch) {
	if s.noQuorum {
		s.service.Fail(b.Batch, limiter.NoLeader)
		return
	}
	b.Revision = s.revision
	s.service.Execute(b.Batch)
	s.revision = b.Revision
	status := b.Results[0].Status
	s.noQuorum = (status == limiter.NoLeader || status == limiter.Uncertain) && s.service.Down()
}
