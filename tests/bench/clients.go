//go:build linux

package main

import (
	"bytes"
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/limitkv/limitkv/client"
	"github.com/limitkv/limitkv/tests/testbed"
)

type clientKind int

const (
	rawRESP clientKind = iota
	// goRedis gives each caller a client, and so a connection, of its own.
	goRedis
	// In the rest, the callers are goroutines that share one client, as an application's do.
	sharedGoRedis
	autoPipelined
	goClient
	middleware
)

// endpoint is where calls go.
type endpoint struct {
	addr string
	tls  *tls.Config
}

// caller makes calls on one connection.
type caller interface {
	// roundTrip sends n calls together, and counts their replies.
	roundTrip(n int, t *tally) error
	Close() error
}

// connector returns a function that makes each caller of one crowd.
func (kind clientKind) connector(to endpoint) func(*stream) (caller, error) {
	switch kind {
	case rawRESP:
		return to.rawCaller
	case goRedis:
		return func(s *stream) (caller, error) { return sharedGoRedis.connector(to)(s) }
	}
	rdb := to.client()
	lk := client.New(rdb)
	return func(s *stream) (caller, error) {
		switch kind {
		case goClient:
			return &clientCaller{Closer: rdb, client: lk, stream: s}, nil
		case middleware:
			return newMiddlewareCaller(lk, rdb, s)
		case autoPipelined:
			batching, err := rdb.AutoPipeline()
			if err != nil {
				return nil, err
			}
			return &goRedisCaller{Client: rdb, process: batching.Process, stream: s}, nil
		}
		return &goRedisCaller{Client: rdb, process: rdb.Process, stream: s}, nil
	}
}

func (e endpoint) rawCaller(s *stream) (caller, error) {
	conn, err := e.dial()
	if err != nil {
		return nil, err
	}
	return &rawCaller{Conn: conn, stream: s, in: newInbox()}, nil
}

// dial returns a connection that the server has accepted, so that
// thousands of them do not overflow its backlog.
func (e endpoint) dial() (net.Conn, error) {
	conn, err := net.Dial("tcp", e.addr)
	if err != nil {
		return nil, err
	}
	if e.tls != nil {
		conn = tls.Client(conn, e.tls)
	}
	if err = conn.SetDeadline(time.Now().Add(testbed.Patience)); err == nil {
		if _, err = conn.Write([]byte("PING\r\n")); err == nil {
			_, err = conn.Read(make([]byte, 256))
		}
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	return conn, conn.SetDeadline(time.Time{})
}

func (e endpoint) client() *redis.Client {
	return redis.NewClient(&redis.Options{Addr: e.addr, TLSConfig: e.tls, MaxRetries: -1, DialerRetries: 1, ReadTimeout: testbed.Patience})
}

type rawCaller struct {
	net.Conn
	stream *stream
	out    []byte
	in     inbox
}

func (c *rawCaller) roundTrip(n int, t *tally) error {
	c.out = c.out[:0]
	for range n {
		c.out = c.stream.appendCall(c.out)
	}
	_, err := c.Write(c.out)
	for goal := t.calls + n; err == nil && t.calls < goal; {
		var read int
		if read, err = c.Read(c.in.room()); err == nil {
			err = c.in.take(read, c.stream, t)
		}
	}
	return err
}

type goRedisCaller struct {
	*redis.Client
	// process sends a command that has no pipeline of the caller's making.
	process func(context.Context, redis.Cmder) error
	stream  *stream
	out     []byte
}

// nextCommand takes the next request apart again: its words are every other line.
func (c *goRedisCaller) nextCommand() *redis.IntSliceCmd {
	c.out = c.stream.appendCall(c.out[:0])
	args, line := make([]any, 0, 8), 0
	for word := range bytes.SplitSeq(c.out, []byte("\r\n")) {
		if line > 0 && line%2 == 0 {
			args = append(args, string(word))
		}
		line++
	}
	return redis.NewIntSliceCmd(context.Background(), args...)
}

func (c *goRedisCaller) roundTrip(n int, t *tally) (err error) {
	ctx, commands := context.Background(), make([]redis.Cmder, n)
	for i := range commands {
		commands[i] = c.nextCommand()
	}
	if n == 1 {
		err = c.process(ctx, commands[0])
	} else {
		_, err = c.Pipelined(ctx, func(p redis.Pipeliner) error { return p.BatchProcess(ctx, commands...) })
	}
	if err != nil {
		return err
	}
	for _, command := range commands {
		call, reply := c.stream.advance(&c.stream.answered), command.(*redis.IntSliceCmd).Val()
		if len(reply) <= call.verdict {
			return fmt.Errorf("no verdict in the reply %v", reply)
		}
		t.count(call, reply[call.verdict] == int64(call.yes-'0'))
	}
	return nil
}
