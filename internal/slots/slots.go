// Package slots maps keys to the hash slots of Redis Cluster, as its clients do.
package slots

import "bytes"

// Count is how many slots there are.
const Count = 16384

// Slot is one of them.
type Slot uint16

// Range is the slots from From up to, but without, To.
type Range struct{ From, To Slot }

// All is every slot.
var All = Range{0, Count}

// Has reports whether the range holds a slot.
func (r Range) Has(s Slot) bool { return r.From <= s && s < r.To }

// Len is how many slots the range holds.
func (r Range) Len() int { return int(r.To - r.From) }

// Total is how many slots some ranges hold.
func Total(ranges []Range) (n int) {
	for _, r := range ranges {
		n += r.Len()
	}
	return n
}

// Part returns the i-th of so many ranges of nearly equal size, counting from 0.
func Part(i, parts int) Range { return Range{Slot(i * Count / parts), Slot((i + 1) * Count / parts)} }

// Of returns a key's slot. If the key has a hash tag, as in "{user:1}:search", only that counts.
func Of(key []byte) Slot {
	if open := bytes.IndexByte(key, '{'); open >= 0 {
		if length := bytes.IndexByte(key[open+1:], '}'); length > 0 {
			key = key[open+1 : open+1+length]
		}
	}
	var crc uint16
	for ; len(key) >= 4; key = key[4:] {
		crc = crcTables[3][byte(crc>>8)^key[0]] ^ crcTables[2][byte(crc)^key[1]] ^ crcTables[1][key[2]] ^ crcTables[0][key[3]]
	}
	for _, b := range key {
		crc = crc<<8 ^ crcTables[0][byte(crc>>8)^b]
	}
	return Slot(crc % Count)
}

// crcTables is for CRC-16/XMODEM, which the standard library lacks. Table n has the checksum of
// each byte followed by n zeros, so that four bytes can be taken at once.
var crcTables = func() (tables [4][256]uint16) {
	const polynomial = 0x1021
	for i := range 256 {
		crc := uint16(i) << 8
		for n := range tables {
			for range 8 {
				crc = crc<<1 ^ polynomial*(crc>>15)
			}
			tables[n][i] = crc
		}
	}
	return tables
}()
