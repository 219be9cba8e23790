package persistence

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/limitkv/limitkv/internal/format"
)

// A segment is one file of the log: the preamble, a mark, and frames, then zeros. It is
// filled with zeros and mapped before use, so appending makes no system call and cannot
// find the disk full.
//
// The mark is an offset up to which the segment has been synced, and that offset's checksum.
// More may have been synced since. Damage before the mark is corruption, never a torn write.
const (
	segmentMagic     = "LKVL"
	markOffset       = preambleBytes
	segmentHeadBytes = markOffset + 8

	// A busy log uses larger segments, to make fewer; a quiet one takes little room.
	minSegmentBytes = 256 << 10
	maxSegmentBytes = 4 << 20

	// sectorBytes is the unit that a disk writes whole or not at all.
	sectorBytes = 512
)

type segment struct {
	number  uint64
	mapping Mapping
	data    []byte
	// used is where the next frame goes. It and all stores to data are guarded by the log's mutex.
	used int
	// synced is how much is durable, and marked what the mark says. Only the syncer uses them.
	synced, marked int
}

func segmentName(number uint64) string { return fmt.Sprintf("%s%016x", segmentPrefix, number) }

func markFor(offset int) uint64 {
	return uint64(Checksum(binary.LittleEndian.AppendUint32(nil, uint32(offset))))<<32 | uint64(offset)
}

// createSegment makes a segment whose head and size are durable, or leaves no file behind.
func createSegment(dir FS, number uint64, size int) (*segment, error) {
	name := segmentName(number)
	file, err := dir.Create(name)
	if err != nil {
		return nil, err
	}
	mapping, err := prepareSegment(dir, name, file, size)
	if err != nil {
		return nil, errors.Join(err, file.Close(), dir.Remove(name))
	}
	return &segment{number, mapping, mapping.Bytes(), segmentHeadBytes, segmentHeadBytes, segmentHeadBytes}, nil
}

var zeros [64 << 10]byte

func prepareSegment(dir FS, name string, file File, size int) (Mapping, error) {
	if _, err := file.Write(binary.LittleEndian.AppendUint64(preamble(segmentMagic, format.Latest), markFor(segmentHeadBytes))); err != nil {
		return nil, err
	}
	if err := dir.Truncate(name, size); err != nil {
		return nil, err
	}
	if err := file.Sync(); err != nil {
		return nil, err
	}
	// The zeros only reserve room. They come after the sync, so most never have to reach the disk.
	for written := segmentHeadBytes; written < size; {
		n, err := file.Write(zeros[written%len(zeros):])
		if err != nil {
			return nil, err
		}
		written += n
	}
	return file.Map(size)
}

func (s *segment) fits(payload []byte) bool { return s.used+frameHeadBytes+len(payload) <= len(s.data) }

// add appends a frame that fits. The head goes last and in one store, so a process that is
// killed leaves either a whole frame or a zero head.
func (s *segment) add(payload []byte) {
	copy(s.data[s.used+frameHeadBytes:], payload)
	binary.LittleEndian.PutUint64(s.data[s.used:], frameHead(payload))
	s.used += frameHeadBytes + len(payload)
}

func (s *segment) syncTo(used int) error {
	if used == s.synced {
		return nil
	}
	if err := s.mapping.Sync(); err != nil {
		return err
	}
	s.synced = used
	return nil
}

func (s *segment) mark() {
	if s.marked != s.synced {
		s.marked = s.synced
		binary.LittleEndian.PutUint64(s.data[markOffset:], markFor(s.marked))
	}
}

// scanSegment passes a segment's frames to visit until one is missing, torn, or refused,
// and returns where the good ones end. It fails if a crash cannot explain that end.
func scanSegment(data []byte, version format.Version, visit func(payload []byte) (ok bool, err error)) (end int, err error) {
	if len(data) <= segmentHeadBytes && isZero(data) {
		return 0, nil // A crash came while a segment of format 1 was being made.
	}
	found, err := readPreamble(data, segmentMagic)
	if err != nil {
		return 0, err
	}
	if found != version {
		return 0, fmt.Errorf("%w: it is in format %d, but the snapshot in format %d", ErrCorrupt, found, version)
	}
	if len(data) < segmentHeadBytes {
		return 0, fmt.Errorf("%w: it is cut short", ErrCorrupt)
	}
	mark := binary.LittleEndian.Uint64(data[markOffset:])
	if mark != markFor(payloadBytes(mark)) {
		return 0, fmt.Errorf("%w: a wrong checksum in its head", ErrCorrupt)
	}

	for end = segmentHeadBytes; end+frameHeadBytes <= len(data); {
		head := binary.LittleEndian.Uint64(data[end:])
		next := min(end+frameHeadBytes+payloadBytes(head), len(data))
		payload := data[end+frameHeadBytes : next]
		if head == 0 || frameHead(payload) != head {
			if !torn(data, end, next) {
				return 0, fmt.Errorf("%w: a wrong checksum at byte %d", ErrCorrupt, end)
			}
			break
		}
		ok, err := visit(payload)
		if err != nil {
			return 0, fmt.Errorf("%w: %w at byte %d", ErrCorrupt, err, end)
		}
		if !ok {
			break
		}
		end = next
	}
	if end < payloadBytes(mark) {
		return 0, fmt.Errorf("%w: it was synced up to byte %d, but is damaged or out of sequence at byte %d", ErrCorrupt, payloadBytes(mark), end)
	}
	return end, nil
}

// torn reports whether the bad frame at data[start:end] looks as a crash leaves one. The disk
// may hold any sector as it was before the frame was copied, or partway through the copy. So a
// torn frame has zeros either in one sector's share of its head, or from somewhere in its
// payload to the end of a sector.
func torn(data []byte, start, end int) bool {
	head := data[start : start+frameHeadBytes]
	if split := min(sectorBytes-start%sectorBytes, len(head)); isZero(head[:split]) || split < len(head) && isZero(head[split:]) {
		return true
	}
	if end-start > frameHeadBytes+maxFrameBytes {
		return false
	}
	for at := start + frameHeadBytes; at < end; {
		at = min(at-at%sectorBytes+sectorBytes, len(data))
		if isZero(data[min(at, end)-1 : at]) {
			return true
		}
	}
	return end == len(data)
}

func isZero(data []byte) bool { return len(bytes.TrimLeft(data, "\x00")) == 0 }
