package persistence

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"

	"github.com/limitkv/limitkv/internal/format"
)

// Snapshots and log segments start with a preamble: four bytes of magic and four of format
// version. They go on in frames: four bytes of length, four of CRC-32C, and that many of payload.
// All are little-endian. No frame is empty, so eight zero bytes are never a frame's head.
const (
	preambleBytes  = 8
	frameHeadBytes = 8
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Checksum is the one that all stored formats use.
func Checksum(data []byte) uint32 { return crc32.Checksum(data, castagnoli) }

func preamble(magic string, version format.Version) []byte {
	return binary.LittleEndian.AppendUint32([]byte(magic), uint32(version))
}

func readPreamble(data []byte, magic string) (format.Version, error) {
	if len(data) < preambleBytes || string(data[:len(magic)]) != magic {
		return 0, fmt.Errorf("%w, or not a limitkv file", ErrCorrupt)
	}
	version := format.Version(binary.LittleEndian.Uint32(data[len(magic):]))
	return version, version.Check()
}

// frameHead returns a payload's length and checksum as one little-endian word.
func frameHead(payload []byte) uint64 { return uint64(Checksum(payload))<<32 | uint64(len(payload)) }

func payloadBytes(head uint64) int { return int(uint32(head)) }
