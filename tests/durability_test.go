package tests

import (
	"bytes"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

// inEveryDurableMode is inBothModes, and a single node that syncs each write.
func inEveryDurableMode(t *testing.T, test func(*testing.T, testbed.Cluster)) {
	inBothModes(t, test)
	t.Run("fsync always", func(t *testing.T) {
		t.Parallel()
		test(t, testbed.Cluster{newServer(t, "--fsync=always")})
	})
}

// killUnderLoad kills every node at once, some times over. A call that got no reply may have been charged.
func killUnderLoad(t *testing.T, c testbed.Cluster) {
	start(t, c...)
	var before int64
	for range 4 {
		l := startLoad(t, connect(t, c[0]), connect(t, c[len(c)-1]))
		l.progress(t)
		c.Kill()
		acknowledged := l.finish()
		start(t, c...)
		after := charged(t, c[0])
		require.GreaterOrEqual(t, after-before, acknowledged)
		require.LessOrEqual(t, after-before, acknowledged+int64(len(l.failures())))
		before = after
	}
}

func TestKillLosesNoAcknowledgedCharge(t *testing.T) {
	t.Parallel()
	inEveryDurableMode(t, killUnderLoad)
}

func everyKindSurvives(t *testing.T, c testbed.Cluster) {
	start(t, c...)
	plant(t, c[0], "snapshot")
	compact(t, c[0])
	plant(t, c[0], "log")
	expect(t, connect(t, c[0]), "RL.CHECK open log 100 1d COST 60 ID call KEEP 1h", "1 100 40 0 #")
	c.Kill()

	start(t, c...)
	for _, s := range c {
		verify(t, s, "snapshot", "log")
	}
	expect(t, connect(t, c[0]), "RL.SETTLE open log 100 1d ID call COST 10", "1")
	assert.EqualValues(t, 10, used(t, connect(t, c[0]), "open log 100 1d"))

	expect(t, connect(t, c[0]), "FLUSHALL", "OK")
	c.Kill()
	start(t, c...)
	expect(t, connect(t, c[0]), "DBSIZE", "0")
}

func TestEveryKindOfStateSurvivesKill(t *testing.T) {
	t.Parallel()
	inEveryDurableMode(t, everyKindSurvives)
}

func TestTimeSpentDownCounts(t *testing.T) {
	t.Parallel()
	inBothModes(t, func(t *testing.T, c testbed.Cluster) {
		const down = 3 * time.Second
		start(t, c...)
		play(t, connect(t, c[0]), `
> RL.CHECK quick token 10 2s COST 10
1 10 0 0 2000
> RL.CHECK slow token 1 1h
1 1 0 0 3600000
> RL.ACQUIRE pool 1 2s worker
1 1 0 0 2000
`)
		c.Kill()
		time.Sleep(down) // The binary's clock cannot be injected.
		start(t, c...)
		client := connect(t, c[0])
		expect(t, client, "RL.PEEK quick token 10 2s", "1 10 10 0 0")
		expect(t, client, "RL.ACQUIRE pool 1 2s another", "1 1 0 0 2000")
		reply, err := client.Do(t.Context(), words("RL.PEEK slow token 1 1h")...).Int64Slice()
		require.NoError(t, err)
		wait := time.Duration(reply[3]) * time.Millisecond
		assert.LessOrEqual(t, wait, time.Hour-down+10*time.Millisecond)
		assert.Greater(t, wait, time.Hour-down-2*testbed.Patience)
	})
}

func TestTornTailIsRecovered(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	plant(t, s, "whole")
	segment := dataFiles(t, s, logFiles)[0]
	torn, key := readFile(t, segment), longKey(0)
	expect(t, connect(t, s), "RL.CHECK "+key+" log 1 1h", "1 1 0 0 #")
	s.Kill()

	// As after a power cut, the disk has the file as it was, and half of the last write.
	full := readFile(t, segment)
	require.Contains(t, string(full), key)
	from, to := len(bytes.TrimRight(torn, "\x00")), bytes.Index(full, []byte(key))+len(key)/2
	copy(torn[from:], full[from:to])

	// No crash makes a segment shorter, so the same bytes without the zeros after them are a loss.
	require.NoError(t, os.WriteFile(segment, torn[:to], 0o600))
	require.Contains(t, refusal(t, s), "cut short")

	require.NoError(t, os.WriteFile(segment, torn, 0o600))
	start(t, s)
	expect(t, connect(t, s), "EXISTS "+key, "0")
	plant(t, s, "later")
	s.Kill()
	start(t, s)
	verify(t, s, "whole", "later")
}
