package raftstore

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"

	"github.com/limitkv/limitkv/internal/background"
	"github.com/limitkv/limitkv/internal/wire"
	"github.com/limitkv/limitkv/persistence"
)

const (
	// A log that is half through a segment within busyWithin gets a large one next, to make fewer.
	// A quiet log takes little room.
	smallSegmentBytes = 256 << 10
	largeSegmentBytes = 4 << 20
	busyWithin        = 10 * time.Second
	// keptBufferBytes bounds the buffer that is kept between appends.
	keptBufferBytes = 1 << 20

	// The numbers of the oldest and the newest segment are kept among the votes, so that a lost file
	// is noticed. A file is listed after it is made, and unlisted before it is removed.
	oldestSegmentKey = "LimitkvOldestSegment"
	newestSegmentKey = "LimitkvNewestSegment"
)

// segmentLog is Raft's log in append-only files, with one write and one sync for each change.
// Making the next file and removing old ones happen in the background (upkeep). A file that is
// full before the next is ready just grows.
//
// One goroutine at a time may write. A write that failed must be repeated before any other.
type segmentLog struct {
	path   string
	stable raft.StableStore
	sync   func(*os.File) error

	// These belong to the writer. The file has frames up to used, and was made with size bytes.
	file       *os.File
	used, size int
	since      time.Time
	buffer     []byte

	group *background.Group
	wake  chan struct{}
	// oldest belongs to upkeep.
	oldest uint32

	mu    sync.Mutex
	index entryIndex
	// The segments from oldest to newest exist, and fileNumber is the one being written.
	fileNumber, newest uint32
	// wantedBytes is the size of the segment that upkeep is to make, or 0.
	wantedBytes int
}

func (l *segmentLog) pathOf(number uint32) string {
	return filepath.Join(l.path, fmt.Sprintf("%08x", number))
}

// storedNumber returns 0 for a key that has never been set.
func storedNumber(stable raft.StableStore, key string) (uint64, error) {
	number, err := stable.GetUint64([]byte(key))
	if errors.Is(err, raftboltdb.ErrKeyNotFound) {
		return 0, nil
	}
	return number, err
}

// createLog makes an empty log. It exists once its oldest segment is listed, which comes last.
func createLog(path string, stable raft.StableStore) error {
	if err := os.MkdirAll(path, 0o700); err != nil {
		return err
	}
	if err := persistence.SyncPath(filepath.Dir(path)); err != nil {
		return err
	}
	if err := (&segmentLog{path: path, stable: stable}).addSegment(1, smallSegmentBytes); err != nil {
		return err
	}
	return stable.SetUint64([]byte(oldestSegmentKey), 1)
}

func (l *segmentLog) addSegment(number uint32, size int) error {
	if err := createSegment(l.pathOf(number), size); err != nil {
		return err
	}
	if err := persistence.SyncPath(l.path); err != nil {
		return err
	}
	return l.stable.SetUint64([]byte(newestSegmentKey), uint64(number))
}

// readLog replays the log and changes no file. It returns nil if none has been made.
func readLog(path string, stable raft.StableStore) (*segmentLog, error) {
	oldest, oldestErr := storedNumber(stable, oldestSegmentKey)
	newest, newestErr := storedNumber(stable, newestSegmentKey)
	if err := errors.Join(oldestErr, newestErr); err != nil || oldest == 0 {
		return nil, err
	}
	l := &segmentLog{path: path, stable: stable, sync: syncData, oldest: uint32(oldest), newest: uint32(newest)}
	var afterTear bool
	for number := l.oldest; number <= l.newest; number++ {
		name := logName + "/" + filepath.Base(l.pathOf(number))
		data, err := os.ReadFile(l.pathOf(number))
		if errors.Is(err, fs.ErrNotExist) {
			return nil, lost(name + " is gone")
		}
		if err != nil {
			return nil, err
		}
		end, torn, err := scanSegment(data, func(payload []byte, offset int) error { return l.index.apply(payload, number, offset) })
		switch written := torn || end > segmentHeadBytes; {
		case err != nil:
			return nil, fmt.Errorf("%s: %w", name, err)
		case written && afterTear:
			return nil, lost("the segment before " + name + " has a damaged end")
		case written || number == l.oldest:
			l.fileNumber, l.used, l.size, afterTear = number, end, len(data), torn
		}
	}
	return l, nil
}

// startWriting clears away what a crash has left, and makes all that was read durable.
func (l *segmentLog) startWriting() (err error) {
	if l.file, err = os.OpenFile(l.pathOf(l.fileNumber), os.O_WRONLY, 0); err != nil {
		return err
	}
	if err := l.clearTail(); err != nil {
		return errors.Join(err, l.file.Close())
	}
	l.group, l.wake = background.NewGroup(), make(chan struct{}, 1)
	l.wakeUpkeep()
	l.group.Go(l.upkeep)
	return nil
}

func (l *segmentLog) clearTail() error {
	data, err := os.ReadFile(l.pathOf(l.fileNumber))
	if err != nil {
		return err
	}
	if tail := data[min(l.used, len(data)):]; !isZero(tail) {
		// The frame's head goes last, so that a crash meanwhile leaves a frame that still looks torn.
		if err := writeZeros(l.file, l.used+frameHeadBytes, len(data)); err != nil {
			return err
		}
		if err := l.sync(l.file); err != nil {
			return err
		}
		if err := writeZeros(l.file, l.used, l.used+frameHeadBytes); err != nil {
			return err
		}
	}
	return l.sync(l.file)
}

// bounds returns the first and the last index, or zeros.
func (l *segmentLog) bounds() (first, last uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.index) == 0 {
		return 0, 0
	}
	return l.index[0].index, l.index[len(l.index)-1].index
}

func (l *segmentLog) locate(index uint64) (location, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if at, found := l.index.search(index); found {
		return l.index[at], true
	}
	return location{}, false
}

// get opens the file anew, so a long log needs no more descriptors than a short one. Raft caches
// the entries that it reads most.
func (l *segmentLog) get(index uint64, entry *raft.Log) error {
	at, found := l.locate(index)
	if !found {
		return raft.ErrLogNotFound
	}
	file, err := os.Open(l.pathOf(at.segment))
	if errors.Is(err, fs.ErrNotExist) {
		return raft.ErrLogNotFound // It has just been trimmed.
	}
	if err != nil {
		return err
	}
	data := make([]byte, at.size)
	_, err = file.ReadAt(data, int64(at.offset))
	r := wire.NewReader(data)
	*entry = readEntry(&r)
	return errors.Join(err, r.Err(), file.Close())
}

func (l *segmentLog) append(entries []*raft.Log) error {
	frame := startFrame(l.buffer, appendKind)
	for _, entry := range entries {
		frame = appendEntry(frame, entry)
	}
	return l.write(frame)
}

func (l *segmentLog) delete(from, to uint64) error {
	defer l.wakeUpkeep()
	return l.write(wire.AppendUint(wire.AppendUint(startFrame(l.buffer, deleteKind), from), min(to, math.MaxInt64)))
}

// write leaves the log as it was if it fails, and the repeated write goes to the same place.
func (l *segmentLog) write(frame []byte) error {
	frame, payload := sealFrame(frame)
	if cap(frame) <= keptBufferBytes {
		l.buffer = frame
	}
	if _, err := l.file.WriteAt(frame, int64(l.used)); err != nil {
		return err
	}
	if err := l.sync(l.file); err != nil {
		return err
	}
	l.mu.Lock()
	err := l.index.apply(payload, l.fileNumber, l.used+frameHeadBytes)
	l.mu.Unlock()
	l.used += len(frame)
	l.advance(len(frame))
	return err
}

// advance orders the next segment when this one is half full, and moves on to it when another
// frame like the last would not fit.
func (l *segmentLog) advance(frameBytes int) {
	if l.used < l.size/2 {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case l.newest == l.fileNumber && l.wantedBytes == 0:
		l.wantedBytes = smallSegmentBytes
		if time.Since(l.since) < busyWithin {
			l.wantedBytes = largeSegmentBytes
		}
		l.wakeUpkeep()
	case l.newest > l.fileNumber && l.used+frameBytes > l.size:
		next, size, err := openSegment(l.pathOf(l.fileNumber + 1))
		if err != nil {
			return // This file grows, and the next write tries again.
		}
		_ = l.file.Close() // All of it has been synced.
		l.file, l.fileNumber, l.used, l.size, l.since = next, l.fileNumber+1, segmentHeadBytes, size, time.Now()
	}
}

func openSegment(path string) (_ *os.File, size int, _ error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, 0, err
	}
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	return file, int(info.Size()), err
}

func (l *segmentLog) close() error {
	if l.group == nil {
		return nil
	}
	l.group.Stop()
	return l.file.Close()
}
