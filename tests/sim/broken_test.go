//go:build faults

package sim

import (
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/cluster"
	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/internal/fault"
	"github.com/limitkv/limitkv/tests/workload"
)

// Each of these takes a fix out, and strikes with a fault that the sound cluster endures in
// TestSimulatedClusters, until the simulation objects in the expected way.

func TestCatchesEntriesStoredInTheSuccessorsTerm(t *testing.T) {
	hunt{bug: fault.HeartbeatFastPath, trigger: deposeUnawares}.require(t, errLogsDiffer)
}

func TestCatchesAnElectionTimeoutTooShortForTheDisks(t *testing.T) {
	hunt{bug: fault.FixedElectionTimeout, trigger: electOnSlowDisk}.require(t, errNoService)
}

func TestCatchesALeaderWedgedByTransfers(t *testing.T) {
	hunt{bug: fault.LibraryTransfer, trigger: transferToStall}.require(t, errNoService)
}

func TestCatchesAcknowledgingBeforeCommit(t *testing.T) {
	hunt{bug: fault.AckBeforeCommit, trigger: killLeader, late: true}.require(t,
		workload.ErrNotLinearizable, workload.ErrOverLimit, errChangeUnseen, errReplicasDiffer)
}

func TestCatchesResendingWithoutDeduplication(t *testing.T) {
	hunt{bug: fault.NoDeduplication, trigger: loseReplies}.require(t, workload.ErrNotLinearizable, workload.ErrLockedOut)
}

func TestCatchesAMoveThatDropsItsLastWrites(t *testing.T) {
	hunt{bug: engine.MoveDropsLateKeys, trigger: slowAllDisks, sharded: true}.require(t, workload.ErrNotLinearizable)
}

func TestCatchesASnapshotResendLoop(t *testing.T) {
	hunt{bug: cluster.PrevLogEntryNotInSnapshot, trigger: leadAfterSnapshot}.require(t, errNoCatchUp)
}

func TestCatchesAnElectionByARolledBackVoter(t *testing.T) {
	hunt{bug: cluster.NoCommitWatermark, trigger: restoreWithLaggingVoters}.require(t, errIncompleteLeader)
}

// hunt is a search for one bug.
type hunt struct {
	bug     fault.Bug
	trigger kind
	sharded bool
	// late lets each world set its policies before the bug appears.
	late bool
}

// require runs worlds with the bug until each of the objections has been raised.
func (h hunt) require(t *testing.T, objections ...error) {
	const worlds, faults = 100, 10
	total := workload.NewTally(nil)
	for seed := *firstSeed; seed < *firstSeed+worlds && len(objections) > 0; seed++ {
		r := run{seed: seed, kinds: []kind{h.trigger}, faults: faults, sharded: h.sharded, tally: workload.NewTally(total)}
		var repair func()
		if !h.late {
			repair = fault.Inject(h.bug)
		}
		r.begun = func(w *world) {
			repair = fault.Inject(h.bug)
			if seed%2 == 0 {
				w.side.stop() // Their objection would end every world before its first healing.
			}
		}
		err := r.do(t)
		repair()
		objections = slices.DeleteFunc(objections, func(objection error) bool { return errors.Is(err, objection) })
	}
	require.Empty(t, objections, "never raised in %d faults", total.Total(workload.FaultsHeading))
	t.Logf("caught within %d faults", total.Total(workload.FaultsHeading))
}
