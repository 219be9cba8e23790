package scenarios

import (
	"fmt"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/clock/clocktest"
	"github.com/limitkv/limitkv/tests/testbed"
)

func expect(t *testing.T, client *redis.Client, command, want string) {
	t.Helper()
	got, err := say(t, client, strings.Fields(command))
	require.NoError(t, err, command)
	require.Equal(t, want, got, command)
}

func wallTime(source *clocktest.Source) string {
	return fmt.Sprint(int64(source.Wall()/limiter.Second), " 0")
}

// A server starts a year and seven hours ahead, and its wall clock is then put right.
func TestAWallClockThatWasWrongOnceIsNotWrongForGood(t *testing.T) {
	t.Parallel()
	const wrongBy = 365*limiter.Day + 7*limiter.Hour
	for _, restart := range []bool{false, true} {
		var source clocktest.Source
		path := t.TempDir()
		source.StepWall(wrongBy)
		client, stop := startSingle(t, path, &source)
		expect(t, client, "RL.CHECK bucket token 1 1d", "1 1 0 0 86400000")
		expect(t, client, "RL.CHECK day fixed 1 day", "1 1 0 0 61200000")

		source.StepWall(-wrongBy)
		if restart {
			stop()
			client, stop = startSingle(t, path, &source)
		}
		// The server looks at the wall clock once a real second, and believes it on a second look.
		require.NoError(t, testbed.Await(func() error {
			if got, _ := say(t, client, []string{"TIME"}); got != wallTime(&source) {
				source.Pass(limiter.Second)
				return fmt.Errorf("TIME is %s", got)
			}
			return nil
		}))
		// Time spent down still counts, and nothing that was running has gained or lost.
		stop()
		source.Pass(limiter.Hour - source.Elapsed())
		client, stop = startSingle(t, path, &source)
		expect(t, client, "TIME", wallTime(&source))
		expect(t, client, "RL.PEEK bucket token 1 1d", "0 1 0 82800000 82800000")
		expect(t, client, "RL.PEEK day fixed 1 day", "0 1 0 57600000 57600000")
		expect(t, client, "RL.CHECK new fixed 1 day", "1 1 0 0 82800000")
		expect(t, client, "RL.CHECK new fixed 1 month", "1 1 0 0 2674800000")
		stop()
	}
}
