package persistence

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/internal/format"
)

// recovery is a single node's directory, read and checked.
type recovery struct {
	engine        *engine.Engine
	snapshotBytes int64
	logBytes      int64
	// kept are the segments that have good frames, each up to the end of its last one. What
	// follows must be cut off before the log goes on, since its sequence numbers will be used again.
	kept []listedSegment
	// nextSegment is higher than the number of any segment in the directory.
	nextSegment uint64
}

// Recover returns the state in a single node's directory, at the version in which it was
// written. It changes no file.
func Recover(dir FS) (*engine.Engine, error) {
	r, err := readDirectory(dir)
	return r.engine, err
}

func readDirectory(dir FS) (recovery, error) {
	meta, err := readMeta(dir)
	if err != nil {
		return recovery{}, err
	}
	snapshot, err := readSnapshotFile(dir)
	if err != nil {
		return recovery{}, err
	}
	numbers, err := segmentNumbers(dir)
	if err != nil {
		return recovery{}, err
	}
	r := recovery{engine: snapshot.Engine, snapshotBytes: snapshot.Bytes}
	segments := meta.Segments
	for _, number := range numbers {
		r.nextSegment = number + 1
		// In format 1 the log is whatever segments there are. A snapshot in a later format
		// comes from an interrupted upgrade, and includes them all.
		if meta.Format == format.V1 && r.engine.Version() == format.V1 {
			segments = append(segments, listedSegment{Number: number})
		}
	}

	player := replayer{engine: r.engine, next: r.engine.Sequence(), latest: snapshot.Latest}
	var data bytes.Buffer
	for _, s := range segments {
		end, err := replaySegment(dir, s, &player, &data)
		if err != nil {
			return recovery{}, fmt.Errorf("%s: %w", segmentName(s.Number), err)
		}
		if end > segmentHeadBytes {
			r.kept, r.logBytes = append(r.kept, listedSegment{Number: s.Number, Bytes: end}), r.logBytes+int64(end)
		}
	}
	r.engine.ResumeAt(player.next)
	r.engine.Advance(player.latest)
	return r, nil
}

// replaySegment returns where the segment's good frames end. It reads the file into data.
func replaySegment(dir FS, s listedSegment, player *replayer, data *bytes.Buffer) (end int, err error) {
	switch err := readFile(dir, segmentName(s.Number), data); {
	case errors.Is(err, fs.ErrNotExist):
		return 0, fmt.Errorf("%w: it is missing", ErrCorrupt)
	case err != nil:
		return 0, err
	case data.Len() < s.Bytes:
		return 0, fmt.Errorf("%w: it is cut short, from %d bytes to %d", ErrCorrupt, s.Bytes, data.Len())
	}
	return scanSegment(data.Bytes(), player.engine.Version(), player.frame)
}

// upgrade brings the state to the latest format. The new snapshot is the one step that does so
// on disk: before it the directory is as the earlier release left it, and after it that release
// refuses the directory and the old segments are not needed.
func (r *recovery) upgrade(dir FS) (err error) {
	r.engine.Upgrade(format.Latest)
	r.kept, r.logBytes = nil, 0
	r.snapshotBytes, err = saveSnapshot(dir, r.engine)
	return err
}

// sync makes all that was recovered durable. A process that was killed may not have.
func (r *recovery) sync(dir FS) error {
	for _, s := range r.kept {
		if err := dir.SyncFile(segmentName(s.Number)); err != nil {
			return err
		}
	}
	return dir.Sync()
}
