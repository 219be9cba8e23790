package tests

import (
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

func TestGoRedisSpeaksBothProtocols(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	for protocol, hello := range map[int]string{2: "server redis ... proto 2 ...", 3: "map[...proto:3 ...]"} {
		client := closing(t, redis.NewClient(&redis.Options{Addr: s.Addr, Protocol: protocol, ReadTimeout: testbed.Patience}))
		expect(t, client, "HELLO", hello)
		binaryKey := fmt.Sprint("user\x00\r\n \xff", protocol)
		reply, err := client.Do(t.Context(), "RL.CHECK", binaryKey, "token", 100, 60).Int64Slice()
		require.NoError(t, err)
		assert.Equal(t, []int64{1, 100, 99, 0, 600}, reply)
		play(t, client, prefixed(planting, fmt.Sprint(protocol)))
	}
}

func TestPipelinesKeepTheirOrder(t *testing.T) {
	t.Parallel()
	inBothModes(t, func(t *testing.T, c testbed.Cluster) {
		start(t, c...)
		for _, s := range c {
			client := connect(t, s)
			for name, pipe := range map[string]redis.Pipeliner{"plain": client.Pipeline(), "multi": client.TxPipeline()} {
				// Writes, reads and errors are mixed here, and each depends on those before it.
				steps := parseTranscript(prefixed(planting+inspection, s.ID+name))
				var results []*redis.Cmd
				for _, step := range steps {
					results = append(results, pipe.Do(t.Context(), words(step.command)...))
				}
				_, err := pipe.Exec(t.Context())
				require.ErrorContains(t, err, "different COST")
				for i, step := range steps {
					assert.True(t, matches(render(results[i]), step.reply), "%s pipeline: %v", name, results[i])
				}
			}
		}
	})
}

func TestDiscardedAndAbortedTransactionsChargeNothing(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	conn := dial(t, s.Addr)
	const opening = "MULTI\r\nRL.CHECK k log 5 1h\r\n"
	assert.Equal(t, "+OK\r\n+QUEUED\r\n+OK\r\n", conn.exchange(opening+"DISCARD\r\n"))
	assert.Contains(t, conn.exchange(opening+"INCR k\r\nEXEC\r\n"), "-EXECABORT")
	tooLong := conn.exchange(opening + strings.Repeat("PING\r\n", 100_000) + "EXEC\r\n")
	assert.Regexp(t, `-ERR transaction too large.*\r\n-EXECABORT`, tooLong[len(tooLong)-300:])
	assert.Equal(t, "+OK\r\n+QUEUED\r\n+OK\r\n", conn.lastWords(opening+"QUIT\r\n"))
	expect(t, connect(t, s), "EXISTS k", "0")
}

func TestHugePipelineSentBeforeAnyReplyIsRead(t *testing.T) {
	t.Parallel()
	// Calls and replies are each far more than the kernel's buffers hold.
	const calls, limit = 600_000, 500_000
	conn := dial(t, startServer(t).Addr)
	got := conn.exchange(strings.Repeat(fmt.Sprintf("RL.CHECK a-key-of-some-length fixed %d 366d\r\n", limit), calls))
	assert.Equal(t, calls, strings.Count(got, "*"))
	firstDenial := strings.Index(got, "*5\r\n:0\r\n")
	require.Positive(t, firstDenial)
	assert.Equal(t, limit, allowed(got[:firstDenial]))
	assert.Zero(t, allowed(got[firstDenial:]))
}

func TestConcurrentClientsGetExactlyTheLimit(t *testing.T) {
	t.Parallel()
	inBothModes(t, func(t *testing.T, c testbed.Cluster) {
		start(t, c...)
		const callers, calls, limit = 12, 25, 100
		for _, algorithm := range []string{"fixed", "sliding", "log", "token", "leaky"} {
			var running sync.WaitGroup
			var admitted atomic.Int64
			for i := range callers {
				client := connect(t, c[i%len(c)])
				running.Go(func() {
					for range calls {
						if reply, err := client.Do(t.Context(), "RL.CHECK", "hot", algorithm, limit, "366d").Int64Slice(); assert.NoError(t, err) {
							admitted.Add(reply[0])
						}
					}
				})
			}
			running.Wait()
			assert.EqualValues(t, limit, admitted.Load(), algorithm)
		}
	})
}

func TestInlineCommands(t *testing.T) {
	t.Parallel()
	conn := dial(t, startServer(t).Addr)
	assert.Equal(t, "*5\r\n:1\r\n:100\r\n:99\r\n:0\r\n:600\r\n", conn.exchange("rl.check user:1 token 100 60\r\n"))
	assert.Equal(t, "+PONG\r\n+PONG\r\n", conn.exchange("\r\n  PING  \n\n*1\r\n$4\r\nPING\r\n"))
	assert.Equal(t, "$4\r\na b\x01\r\n$4\r\nit's\r\n", conn.exchange(`ECHO "a b\x01"`+"\n"+`ECHO 'it\'s'`+"\n"))
}

func TestCommandThatTricklesIn(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	conn, other := dial(t, s.Addr), dial(t, s.Addr)
	for _, c := range "*5\r\n$8\r\nRL.CHECK\r\n$1\r\nk\r\n$5\r\ntoken\r\n$3\r\n100\r\n$2\r\n60\r\n" {
		conn.send(string(c))
		require.Equal(t, "+PONG\r\n", other.exchange("PING\r\n"))
	}
	assert.Equal(t, "*5\r\n:1\r\n:100\r\n:99\r\n:0\r\n:600\r\n", conn.exchange(""))
}

func TestMalformedFrameClosesOnlyItsConnection(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	bystander, client := dial(t, s.Addr), connect(t, s)
	for name, frame := range map[string]string{
		"endless-bulk":     "*1\r\n$9223372036854775807\r\n",
		"endless-array":    "*9223372036854775807\r\n",
		"negative-bulk":    "*1\r\n$-2\r\n",
		"wordy-count":      "*x\r\n",
		"not-a-bulk":       "*1\r\n:1\r\n",
		"overlong-bulk":    "*1\r\n$4\r\nPINGPONG\r\n",
		"oversized-bulk":   "*2\r\n$4\r\nECHO\r\n$2000000\r\n",
		"too-many":         "*70000\r\n",
		"oversized-inline": strings.Repeat("x", 70_000),
		"open-quote":       "ECHO \"abc\r\n",
	} {
		check := "RL.CHECK " + name + " log 5 1h\r\n"
		assert.Regexp(t, `^\*5\r\n:1\r\n:5\r\n:4\r\n:0\r\n:\d+\r\n\+PONG\r\n-ERR Protocol error: .*\r\n$`,
			dial(t, s.Addr).lastWords(check+"PING\r\n"+frame+check), name)
		assert.EqualValues(t, 1, used(t, client, name+" log 5 1h"), name)
		assert.Equal(t, "+PONG\r\n", bystander.exchange("PING\r\n"), name)
	}
}

func TestRedisHousekeeping(t *testing.T) {
	t.Parallel()
	play(t, connect(t, startServer(t)), `
> RL.CHECK a log 1 1h
1 1 0 0 3600000
> RL.CHECK a log 1 1h
0 1 0 # #
> RL.CHECK b token 1 1h
1 1 0 0 3600000
> RL.TOP
[a 1]
> DBSIZE
2
> TYPE a
limiter
> TTL a
#
> PTTL absent
-2
> SCAN 0 MATCH a* COUNT 1000
0 [a]
> DEL a absent
1
> EXISTS a b
1
> FLUSHALL
OK
> DBSIZE
0
> SELECT 1
(error) ERR ...
> INCR a
(error) ERR ...RL.CHECK...
> COMMAND DOCS rl.check
rl.check [...arguments...]
> CONFIG GET appendonly
appendonly yes
> ROLE
master 0 []
`)
}
