package tests

import (
	"math/rand/v2"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/redcon"
)

// The server skips work when a pipeline repeats a command on other keys, but never for inline commands.
func TestRepeatedCommandsAreAnsweredAsIfEachWereParsed(t *testing.T) {
	t.Parallel()
	commands := []string{
		"RL.CHECK {} log 3 366d", "RL.CHECK {} log 5 1h COST 2 ID a", "RL.CHECK {} log 5 1h COST 1 ID a", "RL.PEEK {} log 3 366d",
		"RL.CHECK {} log 1 2h BLOCK 1h", "RL.CHECK {} nonsense 1 1h", "RL.MCHECK {} log 9 3h", "RL.MCHECK {} log 9 3h AND a log 9 3h",
		"RL.SETTLE {} log 5 1h ID a COST 0", "RL.ACQUIRE {} 2 1h a", "RL.RELEASE {} a", "DEL {}", "DEL {} b", "ECHO {}", "EXISTS {}",
		"MULTI", "EXEC",
	}
	keys := []string{"a", "b", "a-longer-key", strings.Repeat("c", 1024), strings.Repeat("d", 1025), `""`}
	rng := rand.New(rand.NewPCG(7, 7))
	var inline, arrays []byte
	for range 600 {
		command := commands[rng.IntN(len(commands))]
		for range []int{1, 2, 5, 40}[rng.IntN(4)] {
			line := strings.Replace(command, "{}", keys[min(rng.IntN(len(keys)), rng.IntN(len(keys)))], 1)
			inline, arrays = append(inline, line+"\r\n"...), redcon.AppendArray(arrays, len(strings.Fields(line)))
			for word := range strings.FieldsSeq(line) {
				arrays = redcon.AppendBulkString(arrays, strings.Trim(word, `"`))
			}
		}
	}
	// Waits and resets follow the clock, so only the first three numbers of a verdict are compared.
	times := regexp.MustCompile(`(\*5\r\n(?::\d+\r\n){3})(?::-?\d+\r\n){2}`)
	replies := func(pipeline []byte) []string {
		raw := dial(t, startServer(t).Addr).exchange(string(pipeline) + "DISCARD\r\n")
		return strings.Split(times.ReplaceAllString(raw, "$1"), "\r\n")
	}
	require.Equal(t, replies(inline), replies(arrays))
}
