//go:build linux && clients

package main

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

// A comparison is fair only if Redis does the same work, through to the denial.
func TestScriptsAnswerAsLimitkvDoes(t *testing.T) {
	binary, err := testbed.Build(t.TempDir())
	require.NoError(t, err)
	l := &lab{options: options{binary: binary}}
	l.cores, err = allowedCores()
	require.NoError(t, err)
	ask := func(start func(setup, string) (servers, error)) func(string) []int64 {
		s, err := start(setup{durability: inMemory, nodes: 1, cores: len(l.cores)}, t.TempDir())
		t.Cleanup(s.kill)
		require.NoError(t, err)
		to, err := s.endpoint(false)
		require.NoError(t, err)
		rdb := to.client()
		t.Cleanup(func() { rdb.Close() })
		return func(command string) []int64 {
			var args []any
			for word := range strings.FieldsSeq(command) {
				args = append(args, word)
			}
			reply, err := rdb.Do(t.Context(), args...).Result()
			require.NoError(t, err, command)
			return flatten(reply)
		}
	}
	ours, theirs := ask(l.startLimitkv), ask(l.startRedis)

	const (
		window = windowSeconds * million
		step   = window / 4
		// The two servers are asked at different moments.
		slackMillis = 60_000
	)
	rule, bucket, counter := fmt.Sprint(4, windowSeconds), fmt.Sprint(4, step, 1), fmt.Sprint(4, window, 1)
	for _, c := range [][3]string{
		{"RL.CHECK a token " + rule, gcraLua, "1 a " + bucket},
		{"RL.CHECK b leaky " + rule, leakyLua, "1 b " + bucket},
		{"RL.CHECK c fixed " + rule, fixedLua, "1 c " + counter},
		{"RL.CHECK d sliding " + rule, slidingLua, "1 d " + counter},
		{"RL.CHECK e log " + rule, logLua, "1 e " + counter},
		{"RL.CHECK f token " + rule + " ID x KEEP 1h", idLua, "2 f x " + bucket + " 3600000"},
		{"RL.SETTLE f token " + rule + " ID x COST 2", settleLua, fmt.Sprint("2 f x ", step, 2)},
		{"RL.PEEK f token " + rule, peekLua, "1 f " + bucket},
		{"RL.MCHECK g token " + rule + " AND f token " + rule, multiLua, "2 g f " + bucket + " " + bucket},
		{"RL.ACQUIRE h 4 1h lease#", acquireLua, "1 h 4 3600000 lease#"},
	} {
		for i := range 6 {
			numbered := strings.NewReplacer("#", fmt.Sprint(i))
			want, got := ours(numbered.Replace(c[0])), theirs(numbered.Replace("EVALSHA "+sha(c[1])+" "+c[2]))
			require.Len(t, got, len(want), c[0])
			for field := range want {
				slack := 0.0
				if field%5 >= 3 && want[field] > 0 {
					slack = slackMillis
				}
				assert.InDelta(t, want[field], got[field], slack, "%s, call %d: %v and %v", c[0], i, want, got)
			}
		}
	}
}

func flatten(reply any) (integers []int64) {
	parts, ok := reply.([]any)
	if !ok {
		return []int64{reply.(int64)}
	}
	for _, part := range parts {
		integers = append(integers, flatten(part)...)
	}
	return integers
}
