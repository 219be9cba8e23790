package raftstore

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"os"

	"github.com/hashicorp/raft"

	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/wire"
	"github.com/limitkv/limitkv/persistence"
)

// A segment is one file of the log. All its fixed-size numbers are little-endian:
//
//	head    "LKVR", four bytes of format version, and eight of the size that the file was made with
//	frames  four bytes of length, four of the payload's CRC-32C, eight of the CRC-32C of those two,
//	        the payload, and zeros up to a multiple of sixteen
//	zeros   written when the file was made, so that a sync has no metadata to write
//
// A frame is one change of the log, and is synced before the next is written. Its payload is
// appendKind and the entries, or deleteKind and the first and last index of a range.
const (
	segmentMagic     = "LKVR"
	segmentHeadBytes = 16
	// segmentVersion is the format that last changed a segment's layout. It is not format.Latest, so that
	// the previous release can open the directory until the cluster raises its active version.
	segmentVersion = format.V2
	// frameHeadBytes is also the alignment of frames, so that no head spans two sectors.
	frameHeadBytes = 16
	// sectorBytes is the unit that a disk writes whole or not at all.
	sectorBytes = 512

	appendKind = 'A'
	deleteKind = 'D'
)

// createSegment makes a durable file of zeros under a head, or leaves no file behind.
func createSegment(path string, size int) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	head := binary.LittleEndian.AppendUint32([]byte(segmentMagic), uint32(segmentVersion))
	_, err = file.Write(binary.LittleEndian.AppendUint64(head, uint64(size)))
	if err == nil {
		err = writeZeros(file, segmentHeadBytes, size)
	}
	if err == nil {
		err = file.Sync()
	}
	if err = errors.Join(err, file.Close()); err != nil {
		return errors.Join(err, os.Remove(path))
	}
	return nil
}

// writeZeros goes page by page. After larger writes Linux may cache the file in larger units, and
// then write a whole one back for each small append.
func writeZeros(file *os.File, from, to int) error {
	var page [4096]byte
	for from < to {
		n, err := file.WriteAt(page[:min(len(page)-from%len(page), to-from)], int64(from))
		if err != nil {
			return err
		}
		from += n
	}
	return nil
}

// startFrame returns a frame with room for its head, to which the payload is appended.
func startFrame(buffer []byte, kind byte) []byte {
	return append(append(buffer[:0], make([]byte, frameHeadBytes)...), kind)
}

// sealFrame fills in the head and pads the frame. It also returns the payload.
func sealFrame(frame []byte) (sealed, payload []byte) {
	payload = frame[frameHeadBytes:]
	binary.LittleEndian.PutUint64(frame, uint64(persistence.Checksum(payload))<<32|uint64(len(payload)))
	binary.LittleEndian.PutUint64(frame[8:], uint64(persistence.Checksum(frame[:8])))
	return append(frame, make([]byte, aligned(len(frame))-len(frame))...), payload
}

func aligned(n int) int { return (n + frameHeadBytes - 1) &^ (frameHeadBytes - 1) }

// frameAt returns the payload of the frame at an offset, or nil if there is no sound one. end is
// where the frame ends, or where its head does if that is not sound.
func frameAt(data []byte, offset int) (payload []byte, end int) {
	if offset+frameHeadBytes > len(data) || binary.LittleEndian.Uint64(data[offset+8:]) != uint64(persistence.Checksum(data[offset:offset+8])) {
		return nil, offset + frameHeadBytes
	}
	head := binary.LittleEndian.Uint64(data[offset:])
	end = offset + frameHeadBytes + int(uint32(head))
	if uint32(head) == 0 || end > len(data) || persistence.Checksum(data[offset+frameHeadBytes:end]) != uint32(head>>32) {
		return nil, end
	}
	return data[offset+frameHeadBytes : end], end
}

// scanSegment passes visit each payload and its offset. It returns where the frames end, and whether
// a crash has left part of another one there. Any other damage is an error.
func scanSegment(data []byte, visit func(payload []byte, offset int) error) (end int, torn bool, err error) {
	if len(data) < segmentHeadBytes || string(data[:len(segmentMagic)]) != segmentMagic {
		return 0, false, lost("it is emptied, or not a segment")
	}
	if err := format.Version(binary.LittleEndian.Uint32(data[len(segmentMagic):])).Check(); err != nil {
		return 0, false, err
	}
	if binary.LittleEndian.Uint64(data[8:]) > uint64(len(data)) {
		return 0, false, lost("it is cut short")
	}
	for end = segmentHeadBytes; ; {
		payload, next := frameAt(data, end)
		switch {
		case payload != nil:
			if err := visit(payload, end+frameHeadBytes); err != nil {
				return 0, false, lost(fmt.Sprintf("%v at byte %d", err, end))
			}
			end = aligned(next)
		case isZero(data[min(end, len(data)):]):
			return end, false, nil
		case looksTorn(data, end, next):
			return end, true, nil
		default:
			return 0, false, lost(fmt.Sprintf("a wrong checksum at byte %d", end))
		}
	}
}

// looksTorn reports whether a crash explains the bad frame at data[start:end]. It must be the last
// frame, and some sector's share of it must be missing or still be zeros.
func looksTorn(data []byte, start, end int) bool {
	for later := start + frameHeadBytes; later < len(data); later += frameHeadBytes {
		if payload, _ := frameAt(data, later); payload != nil {
			return false
		}
	}
	if end > len(data) {
		return true
	}
	for at := start; at < end; {
		next := min(at-at%sectorBytes+sectorBytes, end)
		if isZero(data[at:next]) {
			return true
		}
		at = next
	}
	return false
}

func isZero(data []byte) bool { return len(bytes.TrimLeft(data, "\x00")) == 0 }

// appendEntry leaves out AppendedAt, which Raft uses only for its own metrics.
func appendEntry(dst []byte, entry *raft.Log) []byte {
	dst = append(wire.AppendUint(wire.AppendUint(dst, entry.Index), entry.Term), byte(entry.Type))
	return wire.AppendBytes(wire.AppendBytes(dst, entry.Data), entry.Extensions)
}

// readEntry returns an entry that points into r's buffer.
func readEntry(r *wire.Reader) raft.Log {
	return raft.Log{
		Index: r.Uint(math.MaxInt64), Term: r.Uint(math.MaxUint64), Type: raft.LogType(r.Byte()),
		Data: r.Bytes(math.MaxInt32), Extensions: r.Bytes(math.MaxInt32),
	}
}
