package scenarios

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/clock/clocktest"
	"github.com/limitkv/limitkv/tests/testbed"
)

// randomCommand has long keys, so that a short test writes enough log to cause snapshots.
func randomCommand(r *rand.Rand) []any {
	key := func() string { return strings.Repeat("k", 900) + fmt.Sprint(r.IntN(300)) }
	limited := func() []any {
		algorithm := []string{"fixed", "sliding", "log", "token", "leaky"}[r.IntN(5)]
		return []any{key(), algorithm, 5 + r.IntN(2), []string{"2s", "1m", "week"}[r.IntN(3)], "COST", r.IntN(3)}
	}
	id := r.IntN(3)
	switch r.IntN(10) {
	case 0:
		return append(append([]any{"RL.CHECK"}, limited()...), "ID", id, "KEEP", "20s")
	case 1:
		return append(append([]any{"RL.SETTLE"}, limited()...), "ID", id)
	case 2:
		return append(append(append([]any{"RL.MCHECK"}, limited()...), "BLOCK", "5s", "AND"), limited()...)
	case 3:
		return []any{"RL.ACQUIRE", key(), 2, "10s", id}
	case 4:
		return [][]any{{"RL.RELEASE", key(), id}, {"RL.RELEASE", key(), id}, {"DEL", key()}}[r.IntN(3)]
	default:
		return append([]any{"RL.CHECK"}, limited()...)
	}
}

func TestReplicasAreIdenticalAfterSnapshotsAndRestarts(t *testing.T) {
	r := rand.New(rand.NewPCG(3, 3))
	var source clocktest.Source
	members := startCluster(t, &source)
	for round := range 4 {
		away, entry := members[round%3], members[(round+1)%3]
		away.stop(t)
		if round == 2 {
			require.NoError(t, os.RemoveAll(away.path))
		}
		client, stop := serve(t, entry.node, entry.config.Clock)
		for range 30 {
			pipeline := client.Pipeline()
			for range 200 {
				pipeline.Do(t.Context(), randomCommand(r)...)
			}
			replies, _ := pipeline.Exec(t.Context())
			for _, reply := range replies {
				if err := reply.Err(); err != nil {
					require.Regexp(t, "unknown ID|different COST|same limiter", err.Error())
				}
			}
			source.Pass(limiter.Micros(r.Int64N(int64(limiter.Second))))
		}
		stop()
		away.start(t)
		awaitReady(t, members)
		requireIdentical(t, members)
	}
	for _, m := range members {
		require.NoError(t, testbed.Await(func() error {
			first, err := filepath.Glob(filepath.Join(m.path, "raft", "snapshots", "1-1-*"))
			if len(first) > 0 {
				return fmt.Errorf("the founding snapshot of %s was never replaced", m.config.ID)
			}
			return err
		}))
	}
}

func requireIdentical(t *testing.T, members []*member) {
	require.NoError(t, testbed.Await(func() error {
		wantApplied, want := members[0].node.Digest()
		for _, m := range members {
			if applied, digest := m.node.Digest(); applied != wantApplied || digest != want || digest == 0 {
				return fmt.Errorf("%s has %x at entry %d, and n1 %x at %d", m.config.ID, digest, applied, want, wantApplied)
			}
		}
		return nil
	}))
}
