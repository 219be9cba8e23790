package tests

import (
	"context"
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

// connect returns a RESP2 client, whose maps keep their order, and which never resends.
func connect(t *testing.T, s *testbed.Server) *redis.Client {
	twin := testbed.Server{Addr: s.Addr, Options: s.Options}
	twin.Options.Protocol = 2
	return closing(t, twin.Client())
}

func closing(t *testing.T, client *redis.Client) *redis.Client {
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// words splits a command for go-redis.
func words(command string) (args []any) {
	for word := range strings.FieldsSeq(command) {
		args = append(args, word)
	}
	return args
}

// say sends a command, and returns its reply on one line: an array's items apart by spaces,
// inner arrays in brackets, and an error after "(error)".
func say(client *redis.Client, command string) string {
	return render(client.Do(context.Background(), words(command)...))
}

func render(cmd *redis.Cmd) string {
	if err := cmd.Err(); err != nil {
		return "(error) " + err.Error()
	}
	text := fmt.Sprint(cmd.Val())
	if _, err := cmd.Slice(); err == nil {
		return text[1 : len(text)-1]
	}
	return text
}

// matches compares a reply with a pattern, in which # is any whole number and ... any text.
func matches(reply, pattern string) bool {
	expression := strings.NewReplacer("#", `\d+`, `\.\.\.`, ".*").Replace(regexp.QuoteMeta(pattern))
	return regexp.MustCompile("(?s)^" + expression + "$").MatchString(reply)
}

// replies sends a command, and returns an error unless the reply matches the pattern.
func replies(client *redis.Client, command, pattern string) error {
	if reply := say(client, command); !matches(reply, pattern) {
		return fmt.Errorf("%.200s\nreplied %s\n    not %s", command, reply, pattern)
	}
	return nil
}

func expect(t *testing.T, client *redis.Client, command, pattern string) {
	t.Helper()
	require.NoError(t, replies(client, command, pattern))
}

// used returns what has been charged to a limiter, given as "key algo limit window".
func used(t *testing.T, client *redis.Client, limiter string) int64 {
	t.Helper()
	reply, err := client.Do(t.Context(), words("RL.PEEK "+limiter)...).Int64Slice()
	require.NoError(t, err)
	return reply[1] - reply[2]
}

// step is a command and the pattern of its reply.
type step struct{ command, reply string }

// parseTranscript reads lines of "> command", each followed by its reply.
func parseTranscript(text string) (steps []step) {
	for _, part := range strings.Split("\n"+text, "\n> ")[1:] {
		command, reply, _ := strings.Cut(part, "\n")
		reply, _, _ = strings.Cut(reply, "\n")
		steps = append(steps, step{command, reply})
	}
	return steps
}

func play(t *testing.T, client *redis.Client, transcript string) {
	t.Helper()
	steps := parseTranscript(transcript)
	require.NotEmpty(t, steps)
	for _, s := range steps {
		expect(t, client, s.command, s.reply)
	}
}
