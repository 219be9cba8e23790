package resp

import (
	"encoding/binary"
	"slices"
)

// threeDigits has 000 to 999 as text, padded to a word. A wider table would not stay in the cache.
var threeDigits = func() (table [1000]uint32) {
	for n := range uint32(len(table)) {
		table[n] = '0' + n/100 | ('0'+n/10%10)<<8 | ('0'+n%10)<<16
	}
	return table
}()

// room is where a reply is put together. It is indexed by a uint8 and is a word longer than
// that can reach, so no store needs a bounds check.
type room [1<<8 + 4]byte

func (r *room) put(at uint8, text uint32) { binary.LittleEndian.PutUint32(r[at:int(at)+4], text) }

// Ints writes an array of five integers, as the reply to every check is. Through redcon that
// would be a quarter of a check's instructions, so they are written three digits at a time.
func (w *Writer) Ints(numbers *[5]int64) {
	const crlf = '\r' | '\n'<<8
	const lineStart = crlf | ':'<<16
	if cap(w.buf)-len(w.buf) < len(room{}) {
		w.buf = slices.Grow(w.buf, len(room{}))
	}
	r, at := (*room)(w.buf[len(w.buf):cap(w.buf)]), uint8(len("*5"))
	r.put(0, '*'|'5'<<8)
	var groups [8]uint32
	for i := range numbers {
		n, count := uint64(numbers[i]), 0
		if n < 10 {
			r.put(at, lineStart|('0'+uint32(n))<<24)
			at += 4
			continue
		}
		r.put(at, lineStart|'-'<<24)
		at += 3
		if int64(n) < 0 {
			n, at = -n, at+1
		}
		for ; n >= 1000; count++ {
			rest := n / 1000
			n, groups[count&7] = rest, threeDigits[n-1000*rest]
		}
		// Branches, which are predicted, let the next number start before this one is worked out.
		switch {
		case n < 10:
			r.put(at, '0'+uint32(n))
			at++
		case n < 100:
			r.put(at, threeDigits[n]>>8)
			at += 2
		default:
			r.put(at, threeDigits[n])
			at += 3
		}
		for ; count > 0; at += 3 {
			count--
			r.put(at, groups[count&7])
		}
	}
	r.put(at, crlf)
	w.buf = w.buf[:len(w.buf)+int(at)+len("\r\n")]
}
