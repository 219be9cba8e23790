package persistence

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/background"
	"github.com/limitkv/limitkv/internal/fault"
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/wire"
)

// A snapshot is written in the format of its cut's version. Its frames are:
//
//	start  the cut's time and sequence number, about how many records follow, the wall offset
//	       (not in format 1), and Extra
//	body   any number of frames, each of a kind that loadFrame knows
//	end    the latest time that any record knows of, and the count of body frames
const snapshotMagic = "LKVS"

// A frame's payload ends with its kind, so that records need not be copied to be framed.
const (
	startFrame   = 'S'
	recordsFrame = 'R'
	endFrame     = 'E'
)

// SnapshotBufferBytes is how much of a snapshot is read or written at once. ReadSnapshot reads
// nothing past a snapshot's end from a bufio.Reader of this size, so several can follow each other.
const SnapshotBufferBytes = 256 << 10

// Snapshot is one that has been read.
type Snapshot struct {
	// Engine stands at the time of the cut, and at its sequence number.
	Engine *engine.Engine
	// Latest is a time before which the clock must not restart.
	Latest limiter.Micros
	// Extra is the cluster's own state.
	Extra []byte
	// Bytes is the encoded size.
	Bytes int64
}

// WriteSnapshot scans a cut into w, and returns the bytes written.
func WriteSnapshot(w io.Writer, cut *engine.Cut, extra []byte) (size int64, err error) {
	out := bufio.NewWriterSize(w, SnapshotBufferBytes)
	// A bufio.Writer keeps its first error, so checking the last write of each frame is enough.
	_, _ = out.Write(preamble(snapshotMagic, cut.Version))
	size = preambleBytes
	writeFrame := func(payload []byte, kind byte) error {
		payload = append(payload, kind)
		size += int64(frameHeadBytes + len(payload))
		_, _ = out.Write(binary.LittleEndian.AppendUint64(out.AvailableBuffer(), frameHead(payload)))
		_, err := out.Write(payload)
		return err
	}

	start := wire.AppendUint(wire.AppendUint(wire.AppendUint(nil, cut.At), cut.Sequence), cut.Records())
	if cut.Version >= format.V2 {
		start = appendOffset(start, cut.WallOffset)
	}
	_ = writeFrame(append(start, extra...), startFrame)
	frames, rest := 0, background.Pacer()
	err = cut.Scan(func(records []byte) error {
		frames++
		rest()
		return writeFrame(records, recordsFrame)
	})
	fault.Crash(fault.DuringSnapshot)
	_ = writeFrame(wire.AppendUint(wire.AppendUint(nil, cut.Latest()), frames), endFrame)
	if err != nil {
		return size, err
	}
	return size, out.Flush()
}

// ReadSnapshot reads a whole snapshot into a new engine.
func ReadSnapshot(r io.Reader) (Snapshot, error) {
	in := snapshotReader{Reader: bufio.NewReaderSize(r, SnapshotBufferBytes)}
	if err := in.fill(preambleBytes); err != nil {
		return Snapshot{}, err
	}
	version, err := readPreamble(in.buf.Bytes(), snapshotMagic)
	if err != nil {
		return Snapshot{}, err
	}
	payload, kind, err := in.frame()
	if err != nil {
		return Snapshot{}, err
	}
	start := wire.NewReader(payload)
	at, sequence, records := limiter.ReadTime(&start), start.Uint(math.MaxInt64>>2), start.Uint(math.MaxInt32)
	var offset limiter.Micros
	if version >= format.V2 {
		offset = readOffset(&start)
	}
	if kind != startFrame || start.Err() != nil {
		return Snapshot{}, in.corrupt("no start")
	}
	snapshot := Snapshot{Extra: bytes.Clone(start.Rest())}

	loader := engine.NewLoader(version, at, offset, int(records))
	for frames := uint64(0); ; frames++ {
		if payload, kind, err = in.frame(); err != nil {
			return Snapshot{}, err
		}
		if kind != endFrame {
			if err := loadFrame(loader, kind, payload); err != nil {
				return Snapshot{}, in.corrupt(err.Error())
			}
			continue
		}
		end := wire.NewReader(payload)
		snapshot.Latest = limiter.ReadTime(&end)
		if end.Uint(frames) != frames || end.Err() != nil {
			return Snapshot{}, in.corrupt("a bad end")
		}
		snapshot.Engine, snapshot.Bytes = loader.Engine(), in.offset
		snapshot.Engine.ResumeAt(sequence)
		return snapshot, nil
	}
}

// loadFrame takes one frame of a snapshot's body. State other than records gets a kind of its own here.
func loadFrame(loader *engine.Loader, kind byte, payload []byte) error {
	switch kind {
	case recordsFrame:
		if loader.Load(payload) != nil {
			return errors.New("a bad record")
		}
		return nil
	default:
		return fmt.Errorf("a frame of unknown kind %q", kind)
	}
}

type snapshotReader struct {
	*bufio.Reader
	buf    bytes.Buffer
	offset int64
}

func (r *snapshotReader) corrupt(what string) error {
	return fmt.Errorf("%w: %s before byte %d", ErrCorrupt, what, r.offset)
}

// fill reads n bytes into buf, which grows with what arrives and not with what is claimed.
func (r *snapshotReader) fill(n int) error {
	r.buf.Reset()
	read, err := io.CopyN(&r.buf, r.Reader, int64(n))
	r.offset += read
	if errors.Is(err, io.EOF) {
		return r.corrupt("it is cut short")
	}
	return err
}

func (r *snapshotReader) frame() (payload []byte, kind byte, err error) {
	if err := r.fill(frameHeadBytes); err != nil {
		return nil, 0, err
	}
	head := binary.LittleEndian.Uint64(r.buf.Bytes())
	if err := r.fill(payloadBytes(head)); err != nil {
		return nil, 0, err
	}
	payload = r.buf.Bytes()
	if len(payload) == 0 || frameHead(payload) != head {
		return nil, 0, r.corrupt("a wrong checksum")
	}
	return payload[:len(payload)-1], payload[len(payload)-1], nil
}
