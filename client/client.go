// Package client calls limitkv from Go, through any go-redis client, and limits net/http
// handlers with it. It adds types to the commands, gives each charge an ID so that a call which
// is resent is charged once, and lets concurrent callers share round trips.
package client

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
)

// Client is safe for concurrent use. Its calls return by their context's deadline, which
// go-redis's own by default do not.
type Client struct {
	rdb redis.UniversalClient
	// ring is set if rdb spreads keys over independent servers.
	ring ring
	// cluster is set if rdb routes each key to the primary of its slot.
	cluster slotRouter
	timing  timing
	// batcher collects the calls for a single server. On a Ring or a ClusterClient, shardBatchers
	// maps each server's address to its *batcher instead.
	batcher       *batcher
	shardBatchers sync.Map
}

// New returns a client that sends its commands through rdb, which the caller still owns.
// Pass the go-redis client itself: a wrapper that hides its Options method is taken for
// one server with default options.
func New(rdb redis.UniversalClient) *Client {
	c := &Client{rdb: rdb, timing: timingOf(rdb), batcher: newBatcher(rdb)}
	c.ring, _ = rdb.(ring)
	c.cluster, _ = rdb.(slotRouter)
	return c
}

// call is one command on its way.
type call struct {
	cmd redis.Cmder
	// key is set if the call is safe to send again, and so may share a round trip.
	key string
	// writes means that a failure may leave the server changed.
	writes bool
	// id is set if the command has one. Only then are the copies that go-redis sends counted.
	id *guardedID
	// pulse, if set, is told when the server answers, even after the caller has left.
	pulse *pulse
	// inDoubt is set once a copy may have run.
	inDoubt bool

	// These are for a batch: the caller's deadline, if any, and room for the command as it is sent.
	deadline time.Time
	once     sentOnce
}

// sentOnce is a command that go-redis will not resend.
type sentOnce struct{ redis.Cmder }

// NoRetry implements redis.Cmder.
func (*sentOnce) NoRetry() bool { return true }

// do runs a call until it is answered or ctx ends. After an error, the caller must not
// touch the command: go-redis may still have it.
func (c *Client) do(ctx context.Context, call *call) error {
	if err := ctx.Err(); err != nil {
		return classify(err, false)
	}
	if call.key != "" {
		return c.share(ctx, call)
	}
	return c.alone(ctx, call, nil)
}

// alone runs a call with a round trip to itself, which counted is counting unless it is nil.
func (c *Client) alone(ctx context.Context, call *call, counted *batcher) error {
	if _, timed := ctx.Deadline(); ctx.Done() == nil || timed && c.timing.obeysDeadlines {
		return c.repeat(ctx, call, counted)
	}
	// go-redis starts no attempt once ctx has ended, so each goroutine that is left behind
	// holds a connection, and the size of the pool bounds them.
	done := make(chan error, 1)
	go func() {
		growStack(0)
		done <- c.repeat(ctx, call, counted)
	}()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return classify(ctx.Err(), call.writes)
	}
}

// growStack gives a new goroutine the stack that go-redis needs, while there is nothing on it
// to copy. Growing step by step was a sixth of the middleware's time.
//
//go:noinline
func growStack(i int) byte {
	var frame [6 << 10]byte
	return frame[i]
}

const (
	// maxRepeats outlasts several elections, as the server holds each try for its request timeout.
	maxRepeats = 3
	// repeatPause spares a server that says UNCERTAIN at once, as one with a full disk does.
	repeatPause = 10 * time.Millisecond
)

// repeat sends a call again for as long as the server cannot say what became of it.
func (c *Client) repeat(ctx context.Context, call *call, counted *batcher) error {
	if counted != nil {
		defer counted.finishAlone()
	}
	inDoubt := call.inDoubt
	for repeats := 0; ; repeats++ {
		err := c.rdb.Process(ctx, call.cmd)
		if err == nil {
			call.pulse.answered(call.id)
			return nil
		}
		kind := kindOf(err)
		inDoubt = inDoubt || errors.Is(kind, ErrUncertain) || call.unanswered(isReply(err))
		mayClear := errors.Is(kind, ErrUncertain) || errors.Is(kind, ErrNoLeader)
		if !inDoubt || !mayClear || repeats == maxRepeats || call.cmd.NoRetry() {
			return classify(err, inDoubt)
		}
		if err := sleep(ctx, repeatPause<<repeats); err != nil {
			return classify(err, true)
		}
	}
}

// unanswered reports whether a copy of a failed call may have run without its reply being seen.
func (call *call) unanswered(lastGotReply bool) bool {
	switch {
	case call.id == nil:
		return call.writes && !lastGotReply
	case lastGotReply && call.id.sends.Load() == 1:
		return false
	default:
		return call.id.sends.Load() > 0
	}
}

func sleep(ctx context.Context, d time.Duration) error {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// keyed tells a ClusterClient or Ring, which may know nothing of the command, where its key is.
func keyed[C redis.Cmder](cmd C) C {
	cmd.SetFirstKeyPos(1)
	return cmd
}

// query runs a command that changes nothing, and returns its reply as go-redis reads it.
func (c *Client) query(ctx context.Context, cmd *redis.Cmd) (any, error) {
	if err := c.do(ctx, &call{cmd: cmd}); err != nil {
		return nil, err
	}
	return cmd.Val(), nil
}

// sendOnce runs a change that must not be repeated, so that a lost reply is ErrUncertain.
func (c *Client) sendOnce(ctx context.Context, cmd redis.Cmder) error {
	return c.do(ctx, &call{cmd: &sentOnce{cmd}, writes: true})
}

// count runs a command that changes a key and replies with an integer. id is the one among args.
func (c *Client) count(ctx context.Context, key string, id *guardedID, args ...any) (int64, error) {
	cmd := keyed(redis.NewIntCmd(ctx, args...))
	if err := c.do(ctx, &call{cmd: cmd, key: key, writes: true, id: id}); err != nil {
		return 0, err
	}
	return cmd.Val(), nil
}

// decide runs a command that replies with the five integers.
func (c *Client) decide(ctx context.Context, call *call, args ...any) (Result, error) {
	cmd := keyed(redis.NewIntSliceCmd(ctx, args...))
	call.cmd = cmd
	if err := c.do(ctx, call); err != nil {
		return Result{}, err
	}
	return resultOf(cmd.Val(), time.Millisecond)
}
