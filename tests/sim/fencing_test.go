package sim

import (
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/node"
	"github.com/limitkv/limitkv/internal/slots"
	"github.com/limitkv/limitkv/service"
	"github.com/limitkv/limitkv/tests/workload"
)

var (
	errAdmittedTwice = errors.New("a key with limit 1 was admitted twice")
	errNotFenced     = errors.New("a stale or wiped node is not fenced")
)

// directoryFault rolls back or wipes every data directory of one shard. That loses acknowledged charges, so it
// cannot run under the linearizability checker. Instead no node may admit an exhausted key until the operator's
// recovery, and afterwards only the keys of that shard may have lost their charges.
type directoryFault struct {
	name       string
	shardIndex int
	// additionCount is the number of RL.SHARD ADD commands that the restored copy has seen, or wipedDirectory.
	additionCount int
}

const wipedDirectory = -1

var rollBackMain = directoryFault{"main rolled back by one addition", 0, 1}

func TestSimulatedStaleMain(t *testing.T) {
	if testing.Short() || detectingRaces() {
		t.Skip("it simulates nine nodes, which is slow under the race detector")
	}
	require.NoError(t, rollBackMain.simulate(t, *firstSeed))
}

func (f directoryFault) simulate(t *testing.T, seed uint64) error {
	var r run
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(&r.log))
	var w *world
	var state string
	leak := inBubble(t, func() {
		w = newWorld(rand.New(rand.NewPCG(seed, 0)), workload.NewTally(nil))
		copies := f.createShards(w)
		w.chargeMarkers()
		keptCount := countMarkersOutside(w.shards[f.shardIndex])
		f.inject(w, copies)
		if w.err() == nil {
			f.recoverShard(w, keptCount)
		}
		state = r.describe(w)
		w.end()
	})
	if err := errors.Join(w.err(), leak); err != nil {
		return fmt.Errorf("seed %d: %w\n\n%s", seed, err, state)
	}
	return nil
}

// createShards starts three shards, and returns the copies of the target's disks.
func (f directoryFault) createShards(w *world) (copies []contents) {
	w.shards = []*simShard{{name: node.KeeperName, members: w.members, listed: true}}
	for additionCount, name := range []string{"a", "b"} {
		s := &simShard{name: name, members: w.addFounders(name)}
		w.shards = append(w.shards, s)
		w.heal()
		if additionCount == f.additionCount {
			for _, m := range w.shards[f.shardIndex].members {
				copies = append(copies, m.copyDisk())
			}
		}
		w.toggle(s)
		w.heal()
	}
	return copies
}

func countMarkersOutside(s *simShard) (count int64) {
	s.members[0].use(func(p *process) {
		for _, call := range markerCalls(limiter.Peek) {
			if !p.node.Local().Ownership().Owns(slots.Of(call.Ops[0].Key)) {
				count++
			}
		}
	})
	return count
}

// inject restarts the target on the copies, or wiped, and checks every node from its first request on.
func (f directoryFault) inject(w *world, copies []contents) {
	target := w.shards[f.shardIndex]
	for index, m := range target.members {
		if f.additionCount == wipedDirectory {
			m.wipe()
		} else {
			m.restoreDisk(copies[index])
		}
	}
	w.resetLogHistory()
	time.Sleep(w.upTo(2 * time.Second))
	for _, m := range target.members {
		m.start()
	}
	for _, m := range slices.Concat(target.members, w.machines) {
		if slices.ContainsFunc(m.send(markerCalls(limiter.Check)), isAdmitted) {
			w.fail(fmt.Errorf("%w, through %s", errAdmittedTwice, m.id))
		}
	}
	for _, m := range target.members {
		w.require(fmt.Errorf("%w: %s", errNotFenced, m.id), func() bool {
			status := m.status()
			return !status.Ready && status.Fence.RejectsRequests()
		})
	}
}

func isAdmitted(reply workload.Reply) bool {
	return reply.Outcome == workload.Answered && reply.Numbers[0] == 1
}

func (f directoryFault) recoverShard(w *world, keptCount int64) {
	target := w.shards[f.shardIndex]
	w.operateUntilDone(func(s *service.Service) error {
		if f.additionCount == wipedDirectory {
			return s.Shards().ReplaceShard(target.name, target.members[0].address)
		}
		return s.Shards().AddShard(target.name, target.members[0].address)
	})
	w.heal()
	if lostCount := w.countAllowed(markerCalls(limiter.Peek)); lostCount != markers-keptCount {
		w.fail(fmt.Errorf("%d markers have lost their charge, expected %d", lostCount, markers-keptCount))
	}
	w.chargeMarkers()
	for _, m := range w.machines {
		if slices.ContainsFunc(m.send(markerCalls(limiter.Check)), isAdmitted) {
			w.fail(fmt.Errorf("%w after the recovery, through %s", errAdmittedTwice, m.id))
		}
	}
	backUpDuringMoves(w, cast{anyone: target.members[0]})
	w.operators.Wait()
}
