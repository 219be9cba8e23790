package cluster

import (
	"errors"

	"github.com/hashicorp/raft"

	"github.com/limitkv/limitkv/internal/background"
	"github.com/limitkv/limitkv/persistence"
)

// compact takes snapshots as the log grows. It keeps the newer half of the entries since the
// last one, so that a follower which is a little behind needs no snapshot.
func compact(group *background.Group, server *raftServer, machine *stateMachine, everyBytes int64) {
	plan := persistence.Compaction{EveryBytes: everyBytes}
	plan.Done(0, machine.snapshotBytes.Load(), machine.engine().Records())
	lastIndex := machine.applied.Load()
	for group.Sleep(pollEvery) {
		logBytes, records, index := machine.logBytes.Load(), machine.engine().Records(), machine.applied.Load()
		if !plan.Due(logBytes, records) || machine.digests.scanning.Load() {
			continue
		}
		err := server.reconfigure(func(c *raft.ReloadableConfig) { c.TrailingLogs = (index-min(lastIndex, index))/2 + cachedEntries })
		if err == nil {
			err = server.raft.Load().Snapshot().Error() // Raft logs a failure.
		}
		if err != nil && !errors.Is(err, raft.ErrNothingNewToSnapshot) {
			plan.Failed()
			continue
		}
		plan.Done(logBytes, machine.snapshotBytes.Load(), records)
		lastIndex = index
	}
}
