package tests

import (
	"bytes"
	"sync/atomic"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

func TestIDChargesOnceWhenRepliesAreDropped(t *testing.T) {
	t.Parallel()
	inBothModes(t, func(t *testing.T, c testbed.Cluster) {
		start(t, c...)
		s := c[len(c)-1]
		var toDrop atomic.Int64
		proxy := startProxy(t, s.Addr, func(fromServer bool, data []byte) bool {
			return !fromServer || !bytes.Contains(data, []byte("*5\r\n:")) || toDrop.Add(-1) < 0
		})
		// By default go-redis sends a call up to four times.
		const drops = 3
		lossy, direct := closing(t, redis.NewClient(&redis.Options{Addr: proxy, ReadTimeout: testbed.Patience})), connect(t, s)
		for _, call := range []struct {
			step
			charges map[string]int64
		}{
			{step{"RL.CHECK bare log 10 1h", "1 10 6 0 #"}, map[string]int64{"bare": drops + 1}},
			{step{"RL.CHECK one log 10 1h ID a KEEP 1h", "1 10 9 0 #"}, map[string]int64{"one": 1}},
			{step{"RL.CHECK all log 10 1h COST 10 ID a KEEP 1h", "1 10 0 0 #"}, map[string]int64{"all": 10}},
			{step{"RL.MCHECK x log 10 1h AND y log 10 1h COST 2 ID a KEEP 1h", "[1 10 8 0 #] ..."}, map[string]int64{"x": 1, "y": 2}},
		} {
			toDrop.Store(drops)
			expect(t, lossy, call.command, call.reply)
			require.Negative(t, toDrop.Load())
			for key, want := range call.charges {
				assert.Equal(t, want, used(t, direct, key+" log 10 1h"), call.command)
			}
		}

		toDrop.Store(drops)
		pipe := lossy.Pipeline()
		for id := range 5 {
			pipe.Do(t.Context(), "RL.CHECK", "piped", "log", 10, "1h", "ID", id, "KEEP", "1h")
		}
		_, err := pipe.Exec(t.Context())
		require.NoError(t, err)
		require.Negative(t, toDrop.Load())
		assert.EqualValues(t, 5, used(t, direct, "piped log 10 1h"))
	})
}
