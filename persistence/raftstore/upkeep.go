package raftstore

import (
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/limitkv/limitkv/internal/fault"
)

// upkeepRetry is the pause after a failure, which is nearly always a full disk.
const upkeepRetry = time.Second

func (l *segmentLog) wakeUpkeep() {
	select {
	case l.wake <- struct{}{}:
	default:
	}
}

// upkeep removes and makes segments, so that no append waits for the syncs that this takes.
func (l *segmentLog) upkeep() {
	for failing := false; ; {
		select {
		case <-l.wake:
		case <-l.group.Context().Done():
			return
		}
		err := errors.Join(l.removeUnused(), l.makeNext())
		if err != nil && !failing {
			slog.Warn("cannot make or remove a file of the Raft log; trying again", "error", err)
		}
		failing = err != nil
		if failing && l.group.Sleep(upkeepRetry) {
			l.wakeUpkeep()
		}
	}
}

// removeUnused removes the segments before the first entry's. Their frames are not needed for a
// replay, because a deletion only concerns entries that were written before it.
func (l *segmentLog) removeUnused() error {
	l.mu.Lock()
	needed := l.fileNumber
	if len(l.index) > 0 {
		needed = l.index[0].segment
	}
	l.mu.Unlock()
	if needed > l.oldest {
		if err := l.stable.SetUint64([]byte(oldestSegmentKey), uint64(needed)); err != nil {
			return err
		}
		l.oldest = needed
	}
	// Going by the folder also finds the files that a crash has left unlisted.
	files, err := os.ReadDir(l.path)
	for _, file := range files {
		if path := filepath.Join(l.path, file.Name()); path < l.pathOf(l.oldest) {
			err = errors.Join(err, os.Remove(path))
		}
	}
	return err
}

func (l *segmentLog) makeNext() error {
	l.mu.Lock()
	number, size := l.newest+1, l.wantedBytes
	l.mu.Unlock()
	if size == 0 {
		return nil
	}
	err := fault.Disk()
	if err == nil {
		err = l.addSegment(number, size)
	}
	if err == nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.newest, l.wantedBytes = number, 0
	}
	return err
}
