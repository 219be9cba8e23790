package limiter

import (
	"encoding/binary"

	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/wire"
)

// A header is the immutable part of a record, in memory and in snapshots:
//
//	name     key, tag byte, then a window or a calendar's name, any variant and phase, a receipt's ID
//	limits   varint(limit<<1 | burst), then the capacity if burst is set
//
// No name is a prefix of another, so comparing bytes identifies a record.
// A 17-byte key with an everyday rule takes 24 bytes or fewer.
const (
	tagAlgorithm = 1<<3 - 1
	tagCalendar  = 1 << 3
	tagReceipt   = 1 << 4
	// The window is in microseconds unless one of these makes it shorter to write.
	tagSeconds = 1 << 5
	tagHours   = 1 << 6
	tagVariant = 1 << 7
)

// AppendName appends the name of a limiter or, if id is given, of one of its receipts.
func AppendName(dst, key []byte, r *Rule, id []byte, version format.Version) []byte {
	dst = wire.AppendBytes(dst, key)
	if len(id) == 0 {
		return appendWindow(dst, r, 0, version)
	}
	return wire.AppendBytes(appendWindow(dst, r, tagReceipt, version), id)
}

// AppendTail appends what follows the key in the header of a limiter with the rule r.
func AppendTail(dst []byte, r *Rule, version format.Version) []byte {
	return AppendLimits(appendWindow(dst, r, 0, version), r.Limit, r.Capacity)
}

func appendWindow(dst []byte, r *Rule, tag byte, version format.Version) []byte {
	if r.hasVariant() {
		return appendVariant(appendPeriod(dst, r, tag|tagVariant, version), r)
	}
	return appendPeriod(dst, r, tag, version)
}

func appendVariant(dst []byte, r *Rule) []byte {
	return appendUints(dst, uint64(r.Variant), uint64(r.Phase))
}

func readVariant(r *wire.Reader) (Variant, Micros) {
	return Variant(r.Uint(allVariants)), Micros(r.Uint(uint64(MaxWindow)))
}

func appendPeriod(dst []byte, r *Rule, tag byte, version format.Version) []byte {
	switch tag |= byte(r.Algorithm); {
	case r.Calendar != nil:
		return wire.AppendBytes(append(dst, tag|tagCalendar), r.Calendar.NameAt(version))
	case r.Window%Hour == 0:
		return wire.AppendUint(append(dst, tag|tagHours), r.Window/Hour)
	case r.Window%Second == 0:
		return wire.AppendUint(append(dst, tag|tagSeconds), r.Window/Second)
	default:
		return wire.AppendUint(append(dst, tag), r.Window)
	}
}

// SplitKey returns the key that a header or a name starts with, and what follows it.
func SplitKey(header []byte) (key, tail []byte) {
	start, size := 1, int(header[0])
	if size >= 0x80 {
		start, size = 2, size&0x7f|int(header[1])<<7
	}
	return header[start : start+size], header[start+size:]
}

// SplitID returns the key, the ID and the size of a receipt's header that is known to be well
// formed. It takes a fraction of the time of Header.Read.
func SplitID(header []byte) (key, id []byte, size int) {
	key, tail := SplitKey(header)
	var at int
	if tail[0]&tagCalendar != 0 {
		at = 2 + int(tail[1])
	} else {
		at = skipUint(tail, 1)
	}
	if tail[0]&tagVariant != 0 {
		at = skipUint(tail, skipUint(tail, at))
	}
	id, limits := SplitKey(tail[at:]) // An ID is written as a key is.
	at = skipUint(limits, 0)
	if limits[0]&1 != 0 {
		at = skipUint(limits, at)
	}
	return key, id, len(header) - len(limits) + at
}

// skipUint returns where the varint at an index of data ends.
func skipUint(data []byte, at int) int {
	for data[at] >= 0x80 {
		at++
	}
	return at + 1
}

// StartsWith reports whether a header has this key and goes on with tail. It stops at the
// first difference, and so reads nothing of the next record, which may be changing.
func StartsWith(header, key, tail []byte) bool {
	its, rest := SplitKey(header)
	if len(rest) < len(tail) || string(its) != string(key) {
		return false
	}
	for i, b := range tail {
		if rest[i] != b {
			return false
		}
	}
	return true
}

// AppendLimits appends the part of a header that follows the name.
func AppendLimits(dst []byte, limit, capacity uint64) []byte {
	if limit == capacity {
		return wire.AppendUint(dst, limit<<1)
	}
	return wire.AppendUint(wire.AppendUint(dst, limit<<1|1), capacity)
}

// Limits decodes what AppendLimits wrote at the start of data.
func Limits(data []byte) (limit, capacity uint64) {
	head, size := binary.Uvarint(data)
	if head&1 == 0 {
		return head >> 1, head >> 1
	}
	capacity, _ = binary.Uvarint(data[size:])
	return head >> 1, capacity
}

// Header is a decoded header. Its slices point into the encoded one.
type Header struct {
	// ID is nil unless the record is a receipt.
	Name, Key, Calendar, ID []byte
	// Rule has no Calendar: only charging needs the bounds.
	Rule Rule
	// Size is the length of the encoded header.
	Size int
}

// AppendLimiterName appends the name of the limiter that the record is, or is a receipt of.
func (h *Header) AppendLimiterName(dst []byte) []byte {
	if h.ID == nil {
		return append(dst, h.Name...)
	}
	var room [binary.MaxVarintLen64]byte
	_, tail := SplitKey(h.Name)
	tag := len(dst) + len(h.Name) - len(tail)
	dst = append(dst, h.Name[:len(h.Name)-len(h.ID)-len(wire.AppendUint(room[:0], len(h.ID)))]...)
	dst[tag] &^= tagReceipt
	return dst
}

// Read decodes the header at the start of data, and leaves r just after it.
func (h *Header) Read(r *wire.Reader, data []byte) {
	start := r.Offset()
	h.Key, h.Calendar, h.ID = r.Bytes(MaxKeyBytes), nil, nil
	tag := r.Byte()
	h.Rule.Algorithm, h.Rule.Window = Algorithm(tag&tagAlgorithm), 0
	switch {
	case tag&tagCalendar != 0:
		h.Calendar = r.Bytes(maxCalendarBytes)
	case tag&tagHours != 0:
		h.Rule.Window = Micros(r.Uint(uint64(MaxWindow/Hour))) * Hour
	case tag&tagSeconds != 0:
		h.Rule.Window = Micros(r.Uint(uint64(MaxWindow/Second))) * Second
	default:
		h.Rule.Window = Micros(r.Uint(uint64(MaxWindow)))
	}
	h.Rule.Variant, h.Rule.Phase = 0, 0
	if tag&tagVariant != 0 {
		h.Rule.Variant, h.Rule.Phase = readVariant(r)
	}
	if tag&tagReceipt != 0 {
		h.ID = r.Bytes(MaxIDBytes)
	}
	h.Name = data[start:r.Offset()]
	h.Rule.Limit, h.Rule.Capacity = readLimits(r)
	h.Size = r.Offset() - start
}

func readLimits(r *wire.Reader) (limit, capacity uint64) {
	head := r.Uint(MaxCount<<1 | 1)
	if head&1 == 0 {
		return head >> 1, head >> 1
	}
	return head >> 1, r.Uint(MaxCount)
}
