package scenarios

import (
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/clock/clocktest"
)

func TestRecipesShowWhatTheServerReplies(t *testing.T) {
	t.Parallel()
	later := regexp.MustCompile(`^# (\S+) later\b`)
	recipes, err := os.ReadFile("../../docs/recipes.md")
	require.NoError(t, err)
	movingIn, err := os.ReadFile("../../docs/moving-in.md")
	require.NoError(t, err)
	page := strings.Split(string(recipes)+string(movingIn), "```")
	require.Greater(t, len(page), 1)
	for block := 1; block < len(page); block += 2 {
		var source clocktest.Source
		client, stop := startSingle(t, "", &source)
		t.Cleanup(stop)
		for lines := strings.Split(strings.TrimSpace(page[block]), "\n"); len(lines) > 0; lines = lines[1:] {
			if command, ok := strings.CutPrefix(lines[0], "> "); ok && len(lines) > 1 {
				lines = lines[1:]
				reply, err := say(t, client, strings.Fields(command))
				if err != nil {
					reply = "(error) " + err.Error()
				}
				assert.Equal(t, lines[0], reply, command)
			} else if found := later.FindStringSubmatch(lines[0]); found != nil {
				passed, err := time.ParseDuration(found[1])
				require.NoError(t, err)
				source.Pass(limiter.Micros(passed.Microseconds()))
			} else {
				require.Regexp(t, "^# ", lines[0], "neither a command, its reply, nor a comment")
			}
		}
	}
}
