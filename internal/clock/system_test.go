package clock

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/internal/micros"
)

func TestTimeSpentSuspendedCounts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		boot := time.Now()
		var slept time.Duration
		source := newSystem(func() time.Duration { return time.Since(boot) + slept })
		time.Sleep(time.Second)
		require.Equal(t, micros.Second, source.Elapsed())
		slept = 8 * time.Hour
		time.Sleep(time.Second)
		require.Equal(t, 8*micros.Hour+2*micros.Second, source.Elapsed())
	})
}
