// Package wire reads and writes the integers and byte strings that every stored
// and replicated format is made of.
package wire

import (
	"encoding/binary"
	"errors"
)

// ErrMalformed reports bytes that no encoder could have written.
var ErrMalformed = errors.New("malformed data")

// AppendUint appends n as a varint.
func AppendUint[N ~uint64 | ~uint32 | ~int64 | ~int](dst []byte, n N) []byte {
	return binary.AppendUvarint(dst, uint64(n))
}

// AppendBytes appends s after its length.
func AppendBytes[S ~string | ~[]byte](dst []byte, s S) []byte {
	return append(AppendUint(dst, len(s)), s...)
}

// Reader consumes a buffer. After the first fault every read returns zero, so a
// decoder checks Err once, at its end.
type Reader struct {
	buf    []byte
	next   int
	failed bool
}

// NewReader reads buf, which the slices it returns go on pointing into.
func NewReader(buf []byte) Reader { return Reader{buf: buf} }

// Byte reads one byte.
func (r *Reader) Byte() byte {
	if r.next >= len(r.buf) {
		r.failed = true
		return 0
	}
	r.next++
	return r.buf[r.next-1]
}

// Uint reads a varint that may be at most limit.
func (r *Reader) Uint(limit uint64) uint64 {
	if r.next < len(r.buf) {
		if n := uint64(r.buf[r.next]); n < 0x80 && n <= limit {
			r.next++
			return n
		}
	}
	n, size := binary.Uvarint(r.buf[r.next:])
	if size <= 0 || n > limit {
		r.Fail()
		return 0
	}
	r.next += size
	return n
}

// Count reads the length of a list whose items take at least a byte each, so a
// forged count cannot make the caller allocate more than the input's size.
func (r *Reader) Count() int { return int(r.Uint(uint64(r.Len()))) }

// Bytes reads a byte string of at most limit bytes.
func (r *Reader) Bytes(limit int) []byte {
	size := int(r.Uint(uint64(limit)))
	if size > r.Len() {
		r.Fail()
		return nil
	}
	r.next += size
	return r.buf[r.next-size : r.next : r.next]
}

// Rest reads everything that is left.
func (r *Reader) Rest() []byte {
	rest := r.buf[r.next:]
	r.next = len(r.buf)
	return rest
}

// Offset is how many bytes have been read.
func (r *Reader) Offset() int { return r.next }

// Len is how many bytes are left; none, after a fault.
func (r *Reader) Len() int { return len(r.buf) - r.next }

// Fail marks the input as malformed.
func (r *Reader) Fail() { r.failed, r.next = true, len(r.buf) }

// Err is ErrMalformed if any read failed.
func (r *Reader) Err() error {
	if r.failed {
		return ErrMalformed
	}
	return nil
}
