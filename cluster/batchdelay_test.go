package cluster

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const commitTakes = 2 * time.Millisecond

func sent(calls, queued int, took time.Duration) sentBatch {
	return sentBatch{calls: calls, queued: queued, gathered: 2 * commitTakes, took: took}
}

func TestCallersThatReturnAreWaitedFor(t *testing.T) {
	var d batchDelay
	d.answered(sent(minDelayedCalls-1, 0, commitTakes))
	require.Zero(t, d.expected, "a few callers")
	d.answered(sent(1, 49, commitTakes))
	require.Equal(t, 50, d.expected, "one caller that is ahead of the others")
	require.Equal(t, commitTakes, d.limit)
	d.answered(sent(48, 2, time.Second))
	require.Equal(t, 50, d.expected, "two stragglers")
	require.Equal(t, maxBatchDelay, d.limit)
	d.answered(sent(20, 3, commitTakes))
	require.Equal(t, 50, d.expected, "the others still wait for another shard")
	for range recentBatches {
		d.answered(sent(12, 0, commitTakes))
	}
	require.Equal(t, 12, d.expected, "most callers have gone")
	require.Equal(t, commitTakes, d.limit)
}

func TestCallersOnTheirOwnScheduleAreSeldomDelayed(t *testing.T) {
	const batches = 20_000
	for _, between := range []time.Duration{commitTakes / 5, commitTakes / 40, commitTakes / 400} {
		r := rand.New(rand.NewPCG(uint64(between), 0))
		// arrive returns how many calls come in a time, or the time that the most take.
		arrive := func(within time.Duration, most int) (calls int, took time.Duration) {
			for ; calls < most; calls++ {
				took += time.Duration(r.ExpFloat64() * float64(between))
				if took > within {
					return calls, within
				}
			}
			return calls, took
		}
		var d batchDelay
		var last sentBatch
		var delayed int
		for range batches {
			next := sentBatch{calls: last.queued, gathered: last.took, took: commitTakes}
			if r.IntN(10) == 0 {
				next.took *= 5
			}
			if d.expected > next.calls {
				more, waited := arrive(d.limit, d.expected-next.calls)
				next.calls, next.gathered, delayed = next.calls+more, next.gathered+waited, delayed+1
			}
			next.queued, _ = arrive(next.took, queuedCalls)
			d.answered(next)
			last = next
		}
		require.Less(t, delayed, batches/50, "a call every %s", between)
	}
}

func TestTheDelayReturnsWithCallersThatReturn(t *testing.T) {
	var d batchDelay
	for range 10 * maxSuspension {
		d.answered(sent(40, 40, commitTakes))
	}
	for range maxSuspension {
		d.answered(sent(50, 0, commitTakes))
	}
	require.Equal(t, 50, d.expected)
}
