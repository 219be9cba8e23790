//go:build long

package faults

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
	"github.com/limitkv/limitkv/tests/workload"
)

// replyTimeout outlasts the request timeout, so a client gives up only on a node that is frozen.
const replyTimeout = 3 * time.Second

type command []string

func words(format string, args ...any) command { return strings.Fields(fmt.Sprintf(format, args...)) }

// reply is a call as its client saw it, with go-redis's error.
type reply struct {
	workload.Reply
	err error
}

// caller is one go-redis connection to one node. It never resends.
type caller struct {
	server *testbed.Server
	client *redis.Client
}

func (c *caller) call(cmd command) reply { return c.pipeline([]command{cmd})[0] }

func (c *caller) pipeline(commands []command) []reply {
	if c.client == nil {
		c.client = (&testbed.Server{Addr: c.server.Addr, Options: redis.Options{ReadTimeout: replyTimeout}}).Client()
	}
	pipe, results := c.client.Pipeline(), make([]*redis.Cmd, len(commands))
	for i, cmd := range commands {
		args := make([]any, len(cmd))
		for j, word := range cmd {
			args[j] = word
		}
		results[i] = pipe.Do(context.Background(), args...)
	}
	_, failure := pipe.Exec(context.Background())

	replies := make([]reply, len(commands))
	for i, result := range results {
		r := reply{Reply: workload.Reply{Numbers: flatten(result.Val())}}
		if result.Val() == nil {
			r.err = cmp.Or(result.Err(), failure, errors.New("no reply"))
		}
		r.Outcome, r.Cause = classify(r.err)
		replies[i] = r
	}
	if _, fromServer := errors.AsType[redis.Error](failure); failure != nil && !fromServer {
		c.hangUp() // A new client dials at once, where the old one's pool would back off.
	}
	return replies
}

// insist repeats a call until it is answered.
func (c *caller) insist(t *testing.T, cmd ...string) (numbers []int64) {
	require.NoError(t, testbed.Await(func() error {
		r := c.call(cmd)
		numbers = r.Numbers
		return r.err
	}))
	return numbers
}

func (c *caller) serverTime(t *testing.T) time.Time {
	numbers := c.insist(t, "TIME")
	return time.Unix(numbers[0], numbers[1]*int64(time.Microsecond))
}

func (c *caller) hangUp() {
	if c.client != nil {
		_ = c.client.Close()
		c.client = nil
	}
}

func classify(err error) (_ workload.Outcome, cause string) {
	if err == nil {
		return workload.Answered, ""
	}
	if failed, ok := errors.AsType[*net.OpError](err); ok && failed.Op == "dial" {
		return workload.Refused, workload.NodeDown
	}
	if _, fromServer := errors.AsType[redis.Error](err); !fromServer {
		return workload.Unknown, workload.BrokenConnection
	}
	switch prefix, text, _ := strings.Cut(err.Error(), " "); {
	case prefix == workload.NoLeader, prefix == workload.DiskRefused:
		return workload.Refused, prefix
	case prefix == workload.Uncertain:
		return workload.Unknown, prefix
	case prefix == "ERR" && strings.HasPrefix(text, "unknown ID"):
		return workload.Answered, "" // With no numbers, which only RL.SETTLE may be.
	default:
		return workload.Surprising, err.Error()
	}
}

func flatten(value any) (numbers []int64) {
	switch value := value.(type) {
	case int64:
		return []int64{value}
	case string:
		if number, err := strconv.ParseInt(value, 10, 64); err == nil {
			return []int64{number}
		}
	case []any:
		for _, item := range value {
			numbers = append(numbers, flatten(item)...)
		}
	}
	return numbers
}
