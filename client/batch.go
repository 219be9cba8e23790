package client

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
)

// A round trip costs both ends far more than a check does, so concurrent callers share them.
// While few round trips are under way, a call goes out at once and by itself. Otherwise it joins
// the next batch, which goes out as one pipeline when a round trip ends, when it is full, or
// after maxDelay.
//
// go-redis never resends a batch, since that would include the calls of those who have given up.
// Each call that failed is instead tried again by itself, under its own context and its own ID.
const (
	// maxRoundTrips lets the server work on one batch while the client gathers or reads another.
	maxRoundTrips = 2
	// maxBatchCalls is where a longer pipeline stops being cheaper for each call.
	maxBatchCalls = 256
	// maxDelay bounds what sharing adds to a call when round trips are slow, or stuck.
	maxDelay = time.Millisecond
)

// batcher gathers the calls for one server.
type batcher struct {
	rdb redis.UniversalClient

	mu sync.Mutex
	// roundTrips counts the batches and the lone calls that are under way.
	roundTrips int
	// next is the batch that is gathering, if any. The timer runs for as long as there is one.
	next  *batch
	timer *time.Timer
	// lastSize is how many calls the previous batch had, which is the best guess for the next.
	lastSize int
}

// batch is calls that share a round trip. The batcher's mutex guards it while it gathers.
type batch struct {
	calls []*call
	// done is closed when each call has its reply or its error.
	done chan struct{}

	// ctx is set when the batch stops gathering. It ends when no caller is waiting any more.
	ctx     context.Context
	cancel  context.CancelFunc
	waiting atomic.Int32
}

func newBatcher(rdb redis.UniversalClient) *batcher {
	b := &batcher{rdb: rdb}
	b.timer = time.AfterFunc(time.Hour, b.sendOverdue)
	b.timer.Stop()
	return b
}

// join adds a call to the next batch. It returns nil if the call should go by itself instead,
// and the caller must then call finishAlone afterwards.
func (b *batcher) join(c *call) *batch {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.next == nil {
		if b.roundTrips < maxRoundTrips {
			b.roundTrips++
			return nil
		}
		b.next = &batch{calls: make([]*call, 0, b.lastSize), done: make(chan struct{})}
		b.timer.Reset(maxDelay)
	}
	joined := b.next
	joined.calls = append(joined.calls, c)
	if len(joined.calls) == maxBatchCalls {
		go b.run(b.take())
	}
	return joined
}

// leave withdraws a caller, and reports whether its call may still be sent, or has been.
func (b *batcher) leave(joined *batch, c *call) (mayRun bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if joined == b.next {
		joined.calls = slices.DeleteFunc(joined.calls, func(other *call) bool { return other == c })
		return false
	}
	if joined.waiting.Add(-1) == 0 {
		joined.cancel()
	}
	return true
}

// take ends the gathering of the next batch, and counts its round trip. The caller holds the mutex.
func (b *batcher) take() *batch {
	taken := b.next
	b.next, b.lastSize = nil, len(taken.calls)
	b.roundTrips++
	b.timer.Stop()
	taken.waiting.Store(int32(len(taken.calls)))
	if deadline, ok := lastDeadline(taken.calls); ok {
		taken.ctx, taken.cancel = context.WithDeadline(context.Background(), deadline)
	} else {
		taken.ctx, taken.cancel = context.WithCancel(context.Background())
	}
	return taken
}

// lastDeadline returns the latest of the calls' deadlines, if each has one.
func lastDeadline(calls []*call) (last time.Time, ok bool) {
	for _, c := range calls {
		if c.deadline.IsZero() {
			return last, false
		}
		if c.deadline.After(last) {
			last = c.deadline
		}
	}
	return last, true
}

// finish ends a round trip, and returns the batch that should take its place, if any.
func (b *batcher) finish() *batch {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.roundTrips--
	if b.next == nil || b.roundTrips >= maxRoundTrips {
		return nil
	}
	return b.take()
}

func (b *batcher) finishAlone() {
	if next := b.finish(); next != nil {
		go b.run(next)
	}
}

func (b *batcher) sendOverdue() {
	b.mu.Lock()
	if b.next == nil {
		b.mu.Unlock()
		return
	}
	overdue := b.take()
	b.mu.Unlock()
	b.run(overdue)
}

// run sends a batch, and then the next for as long as one is waiting.
func (b *batcher) run(next *batch) {
	growStack(0)
	for ; next != nil; next = b.finish() {
		b.send(next)
		// Callers that were just answered often call again. This lets them into the next batch.
		runtime.Gosched()
	}
}

func (b *batcher) send(sent *batch) {
	defer close(sent.done)
	defer sent.cancel()
	cmds := make([]redis.Cmder, len(sent.calls))
	for i, c := range sent.calls {
		c.once.Cmder = c.cmd
		cmds[i] = &c.once
	}
	pipeline := b.rdb.Pipeline()
	_ = pipeline.BatchProcess(sent.ctx, cmds...) // It only queues them.
	_, err := pipeline.Exec(sent.ctx)
	// A hook may fail a pipeline without touching its commands.
	if err != nil && !slices.ContainsFunc(cmds, func(cmd redis.Cmder) bool { return cmd.Err() != nil }) {
		for _, cmd := range cmds {
			cmd.SetErr(err)
		}
	}
	var told *pulse
	for _, c := range sent.calls {
		if c.pulse != told && c.cmd.Err() == nil {
			c.pulse.answered(c.id)
			told = c.pulse
		}
	}
}

// share runs a call in a batch if others are under way, and otherwise by itself.
func (c *Client) share(ctx context.Context, call *call) error {
	b := c.batcherOf(call.key)
	if b == nil {
		return c.alone(ctx, call, nil)
	}
	call.deadline, _ = ctx.Deadline()
	joined := b.join(call)
	if joined == nil {
		return c.alone(ctx, call, b)
	}
	select {
	case <-joined.done:
	case <-ctx.Done():
		mayRun := b.leave(joined, call)
		return classify(ctx.Err(), mayRun && call.writes)
	}
	err := call.cmd.Err()
	if err == nil {
		return nil
	}
	kind := kindOf(err)
	call.inDoubt = errors.Is(kind, ErrUncertain) || call.unanswered(isReply(err))
	if errors.Is(kind, ErrUncertain) || isConnectionFailure(kind) && c.timing.resends {
		return c.alone(ctx, call, nil)
	}
	return classify(err, call.inDoubt)
}

// batcherOf returns the batcher of the server that key is routed to. A pipeline completes only when
// every server in it has replied, so a batch must never span the servers of a Ring or a
// ClusterClient. It returns nil if the server is unknown, and the call must then be sent unbatched.
func (c *Client) batcherOf(key string) *batcher {
	if c.ring == nil && c.cluster == nil {
		return c.batcher
	}
	shard := c.shard(key)
	if shard == nil {
		return nil
	}
	address := shard.Options().Addr
	b, ok := c.shardBatchers.Load(address)
	if !ok {
		b, _ = c.shardBatchers.LoadOrStore(address, newBatcher(c.rdb))
	}
	return b.(*batcher)
}
