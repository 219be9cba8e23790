package scenarios

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/clock/clocktest"
)

// A story is a title and lines of "at TIME COMMAND => REPLY", on an empty server that starts
// at 2027-01-01T00:00:00Z. A reply of "ERR words" is an error that has those words. A line
// with no reply is "at TIME step the wall clock by DURATION".
type story struct {
	title string
	lines []string
}

func forEachStory(t *testing.T, run func(*testing.T, story)) {
	files, err := filepath.Glob("testdata/*.txt")
	require.NoError(t, err)
	require.NotEmpty(t, files)
	for _, file := range files {
		text, err := os.ReadFile(file)
		require.NoError(t, err)
		for block := range strings.SplitSeq(strings.TrimSpace(string(text)), "\n\n") {
			lines := strings.Split(block, "\n")
			s := story{strings.TrimPrefix(lines[0], "# "), lines[1:]}
			t.Run(s.title, func(t *testing.T) {
				t.Parallel()
				run(t, s)
			})
		}
	}
}

var daysFirst = regexp.MustCompile(`^(\d+)d`)

func parseTime(t *testing.T, text string) limiter.Micros {
	d, err := time.ParseDuration(daysFirst.ReplaceAllStringFunc(text, func(days string) string {
		n, _ := strconv.Atoi(strings.TrimSuffix(days, "d"))
		return fmt.Sprintf("%dh", 24*n)
	}))
	require.NoError(t, err)
	return limiter.Micros(d.Microseconds())
}

// say sends a command, and returns its reply on one line, with only inner arrays in brackets.
func say(t *testing.T, client *redis.Client, words []string) (string, error) {
	var args []any
	for _, word := range words {
		args = append(args, word)
	}
	reply, err := client.Do(t.Context(), args...).Result()
	text := fmt.Sprint(reply)
	if _, isArray := reply.([]any); isArray {
		text = text[1 : len(text)-1]
	}
	return text, err
}

// play runs a story. Before each command it asks for the client to send it with.
func (s story) play(t *testing.T, source *clocktest.Source, client func() *redis.Client) {
	for _, line := range s.lines {
		call, want, isCommand := strings.Cut(line, " => ")
		words := strings.Fields(call)
		source.Pass(parseTime(t, words[1]) - source.Elapsed())
		if !isCommand {
			source.StepWall(parseTime(t, words[len(words)-1]))
			continue
		}
		got, err := say(t, client(), words[2:])
		if words, isError := strings.CutPrefix(want, "ERR"); isError {
			require.ErrorContains(t, err, strings.TrimSpace(words), line)
			require.True(t, strings.HasPrefix(err.Error(), "ERR "), line)
			continue
		}
		require.NoError(t, err, line)
		require.Equal(t, want, got, line)
	}
}

func TestStoriesInMemory(t *testing.T) {
	forEachStory(t, func(t *testing.T, s story) {
		var source clocktest.Source
		client, stop := startSingle(t, "", &source)
		defer stop()
		s.play(t, &source, func() *redis.Client { return client })
	})
}

// The node restarts before every command, so each reply also shows that the log had all the
// state. Two stories are about what lives only as long as a process, and run without that.
func TestStoriesOnDisk(t *testing.T) {
	forEachStory(t, func(t *testing.T, s story) {
		var source clocktest.Source
		path := t.TempDir()
		client, stop := startSingle(t, path, &source)
		defer func() { stop() }()
		restarts := !strings.Contains(s.title, "wall clock") && !strings.Contains(s.title, "most denied")
		s.play(t, &source, func() *redis.Client {
			if restarts {
				stop()
				client, stop = startSingle(t, path, &source)
			}
			return client
		})
	})
}

// The commands take turns on the three nodes. A change of policy may take a second to reach
// another node, so a command that reads the key first lets that node catch up.
func TestStoriesOnACluster(t *testing.T) {
	if testing.Short() {
		t.Skip("each story founds a cluster")
	}
	forEachStory(t, func(t *testing.T, s story) {
		var source clocktest.Source
		var clients []*redis.Client
		for _, m := range startCluster(t, &source) {
			client, stop := serve(t, m.node, m.config.Clock)
			defer stop()
			clients = append(clients, client)
		}
		turn := 0
		s.play(t, &source, func() *redis.Client {
			turn++
			client := clients[turn%len(clients)]
			require.NoError(t, client.Exists(t.Context(), "any").Err())
			return client
		})
	})
}
