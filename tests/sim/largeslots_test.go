//go:build long || faults

package sim

import (
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/slots"
	"github.com/limitkv/limitkv/tests/workload"
)

const (
	// largeSlotPreload is the number of steps that fill a large slot before the first fault.
	largeSlotPreload = 150
	largeSlotLimit   = 100_000
	// largeSlotInterval is the pause between the steps of a large slot's writer.
	largeSlotInterval = 50 * time.Millisecond
)

var errLargeSlotDiffers = errors.New("a large slot does not hold exactly the acknowledged writes")

// largeSlot is a hash tag with many keys, one large pool, and one large log with many IDs. All of
// its writes are idempotent and are retried until acknowledged, so its exact state is known.
type largeSlot struct {
	tag       string
	stepCount int
}

// newLargeSlot returns a hash tag in a range of slots.
func newLargeSlot(within slots.Range) *largeSlot {
	for index := 0; ; index++ {
		if tag := fmt.Sprintf("{large%d}", index); within.Has(slots.Of([]byte(tag))) {
			return &largeSlot{tag: tag}
		}
	}
}

func (s *largeSlot) buildCall(kind limiter.Kind, algorithm limiter.Algorithm, key string, id any, cost uint64) workload.Call {
	rule := limiter.Rule{Algorithm: algorithm, Limit: largeSlotLimit, Capacity: largeSlotLimit}
	op := limiter.Op{Kind: kind, Key: []byte(s.tag + key), Cost: cost, Rule: rule}
	if algorithm != limiter.Leases {
		op.Rule.Window = 300 * limiter.Day
	}
	if id != nil {
		op.ID = fmt.Append(nil, id)
		op.Keep = limiter.Day
	}
	return workload.Call{Verb: workload.Check, Ops: []limiter.Op{op}}
}

// buildStep charges a new key and the log, acquires two leases, and releases an earlier one.
func (s *largeSlot) buildStep(step int) []workload.Call {
	return []workload.Call{
		s.buildCall(limiter.Check, limiter.Log, fmt.Sprint("key", step), step, 1),
		s.buildCall(limiter.Check, limiter.Log, "log", step, 1),
		s.buildCall(limiter.Acquire, limiter.Leases, "pool", 2*step, 1),
		s.buildCall(limiter.Acquire, limiter.Leases, "pool", 2*step+1, 1),
		s.buildCall(limiter.Release, limiter.Leases, "pool", step, 1),
	}
}

// sendUntilAnswered retries the calls through each machine in turn.
func (w *world) sendUntilAnswered(calls []workload.Call) (replies []workload.Reply) {
	attemptCount := 0
	w.fail(w.insist(func() error {
		attemptCount++
		replies = w.machines[attemptCount%len(w.machines)].send(calls)
		if index := slices.IndexFunc(replies, func(r workload.Reply) bool { return r.Outcome != workload.Answered }); index >= 0 {
			return fmt.Errorf("%w for a large slot: %s", errNoService, replies[index].Cause)
		}
		return nil
	}))
	return replies
}

func (s *largeSlot) writeSteps(w *world, count int) {
	var calls []workload.Call
	for range count {
		calls = append(calls, s.buildStep(s.stepCount)...)
		s.stepCount++
	}
	w.sendUntilAnswered(calls)
}

// verifyState reads every limiter, then repeats every ID of the log, which must charge nothing.
func (s *largeSlot) verifyState(w *world) {
	requireUsage := func(expected int, calls ...workload.Call) {
		for index, reply := range w.sendUntilAnswered(calls) {
			if w.err() == nil && reply.Numbers[2] != int64(largeSlotLimit-expected) {
				actual := largeSlotLimit - reply.Numbers[2]
				w.fail(fmt.Errorf("%w: %s has used %d, expected %d", errLargeSlotDiffers, calls[index].Ops[0].Key, actual, expected))
			}
		}
	}
	var keyReads, repeats []workload.Call
	for step := range s.stepCount {
		keyReads = append(keyReads, s.buildCall(limiter.Peek, limiter.Log, fmt.Sprint("key", step), nil, 1))
		repeats = append(repeats, s.buildCall(limiter.Check, limiter.Log, "log", step, 1))
	}
	logRead := s.buildCall(limiter.Peek, limiter.Log, "log", nil, 1)
	requireUsage(1, keyReads...)
	requireUsage(s.stepCount, logRead, s.buildCall(limiter.Acquire, limiter.Leases, "pool", "probe", 0))
	w.sendUntilAnswered(repeats)
	requireUsage(s.stepCount, logRead)
}

// simulateLargeSlots adds or removes a shard in every round, and injects a fault while a large slot is being staged.
func simulateLargeSlots(t *testing.T, seed uint64, faults []kind) error {
	r := run{seed: seed, sharded: true, tally: workload.NewTally(nil)}
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(&r.log))
	var w *world
	leak := inBubble(t, func() {
		w = newWorld(rand.New(rand.NewPCG(seed, 0)), r.tally)
		defer w.end()
		w.begin(true)
		var largeSlots []*largeSlot
		for part := 1; part < 3; part++ {
			// The first migrations take these ranges to the second and the third shard.
			largeSlots = append(largeSlots, newLargeSlot(slots.Part(2*part+1, 6)))
			largeSlots[part-1].writeSteps(w, largeSlotPreload)
		}
		for ; len(faults) > 0 && w.err() == nil; faults = faults[1:] {
			var stopped atomic.Bool
			var writers sync.WaitGroup
			for _, slot := range largeSlots {
				writers.Go(func() {
					for ; !stopped.Load() && w.err() == nil; time.Sleep(largeSlotInterval) {
						// compareReplicas needs the logs to stop growing.
						if !w.side.paused.Load() {
							slot.writeSteps(w, 1)
						}
					}
				})
			}
			r.play(w, []kind{{faults[0].name, faults[0].traits, both(waitForLargeImport, faults[0].strike)}})
			stopped.Store(true)
			writers.Wait()
			for _, slot := range largeSlots {
				slot.verifyState(w)
			}
		}
	})
	if err := errors.Join(w.err(), leak); err != nil {
		return fmt.Errorf("seed %d: %w\n%s\n%s", seed, err, strings.Join(r.schedule, "\n"), r.log.String())
	}
	return nil
}

// waitForLargeImport returns once a shard has staged several chunks of one migration, or after a timeout.
func waitForLargeImport(w *world, _ cast) {
	const timeout = 2 * time.Second
	minChunkCount := 4 + w.random.Uint64N(20)
	for began, found := time.Now(), false; !found && time.Since(began) < timeout; time.Sleep(time.Millisecond) {
		for _, s := range w.shards {
			s.members[0].use(func(p *process) { found = found || p.node.Local().Ownership().CountStagedChunks() >= minChunkCount })
		}
	}
}

func selectFaults(names ...string) []kind {
	return slices.DeleteFunc(slices.Concat(catalogue, shardFaults), func(k kind) bool { return !slices.Contains(names, k.name) })
}

func TestSimulatedLargeSlots(t *testing.T) {
	faults := selectFaults("kill leader", "kill every shard", "lose replies between shards", "backup during moves")
	if *faultCount > 0 {
		faults = append(faults, selectFaults("partition leader", "leader is deposed unawares", "leader is short of CPU", "wipe",
			"shard is cut off from the others", "rolling restart")...)
	}
	for count, seed := 0, *firstSeed; count < max(1, *faultCount); count, seed = count+len(faults), seed+1 {
		require.NoError(t, simulateLargeSlots(t, seed, faults))
	}
}
