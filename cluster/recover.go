package cluster

import (
	"errors"
	"fmt"
	"io"

	"github.com/hashicorp/raft"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/persistence"
	"github.com/limitkv/limitkv/persistence/raftstore"
)

// Recover returns the state in a stopped node's directory. The node cannot know which of its
// last entries were committed, so all are applied: a doubtful charge is kept.
func Recover(dir *persistence.Directory) (*engine.Engine, error) {
	machine := newStateMachine(nil)
	err := readStored(dir, machine.load, func(e *entry) error {
		_, err := machine.apply(e)
		return err
	})
	if err == nil && machine.cluster() == "" {
		err = errors.New("this node never joined a cluster, and has no data")
	}
	return machine.engine(), err
}

// checkStored reads all that a start will use, so that damage stops the start before any
// file is changed, instead of stopping the running node.
func checkStored(dir *persistence.Directory) error {
	return readStored(dir, func(io.Reader) error { return nil }, func(*entry) error { return nil })
}

// readStored passes on the latest snapshot, whose checksum is right, and the entries after it.
func readStored(dir *persistence.Directory, restore func(io.Reader) error, visit func(*entry) error) error {
	return raftstore.Read(dir, func(store *raftstore.Store, latest *raft.SnapshotMeta) error {
		if latest == nil {
			return readLog(store, 1, visit)
		}
		_, file, err := store.Snapshots().Open(latest.ID)
		if err != nil {
			return fmt.Errorf("snapshot %s is %w: %w", latest.ID, persistence.ErrCorrupt, err)
		}
		if err := errors.Join(restore(file), file.Close()); err != nil {
			return err
		}
		return readLog(store, latest.Index+1, visit)
	})
}

func readLog(store raft.LogStore, from uint64, visit func(*entry) error) error {
	last, err := store.LastIndex()
	if err != nil {
		return err
	}
	for index := from; index <= last; index++ {
		var log raft.Log
		var e entry
		if err = store.GetLog(index, &log); err == nil && log.Type == raft.LogCommand {
			if e, err = decodeEntry(log.Data); err == nil {
				err = visit(&e)
			}
		}
		if err != nil {
			return fmt.Errorf("log entry %d: %w", index, err)
		}
	}
	return nil
}
