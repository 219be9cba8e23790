package resp

import "github.com/tidwall/redcon"

// Writer collects replies in the protocol version that a connection has chosen.
type Writer struct {
	buf []byte
	// RESP3 is set by HELLO 3.
	RESP3 bool
}

// OK writes +OK.
func (w *Writer) OK() { w.buf = redcon.AppendOK(w.buf) }

// Status writes a simple string.
func (w *Writer) Status(s string) { w.buf = redcon.AppendString(w.buf, s) }

// Error writes an error, whose first word is its kind.
func (w *Writer) Error(s string) { w.buf = redcon.AppendError(w.buf, s) }

// Int writes an integer.
func (w *Writer) Int(n int64) { w.buf = redcon.AppendInt(w.buf, n) }

// Bool writes 1 or 0, as an integer in both protocols.
func (w *Writer) Bool(b bool) {
	if b {
		w.Int(1)
	} else {
		w.Int(0)
	}
}

// Bulk writes a binary-safe string.
func (w *Writer) Bulk(b []byte) { w.buf = redcon.AppendBulk(w.buf, b) }

// Text writes a binary-safe string.
func (w *Writer) Text(s string) { w.buf = redcon.AppendBulkString(w.buf, s) }

// Texts writes an array of strings.
func (w *Writer) Texts(texts ...string) {
	w.Array(len(texts))
	for _, s := range texts {
		w.Text(s)
	}
}

// Verbatim writes text that redis-cli should print as it is.
func (w *Writer) Verbatim(s string) {
	if !w.RESP3 {
		w.Text(s)
		return
	}
	start := len(w.buf)
	w.Text("txt:" + s)
	w.buf[start] = '='
}

// Null writes the absence of a string.
func (w *Writer) Null() {
	if w.RESP3 {
		w.buf = append(w.buf, "_\r\n"...)
	} else {
		w.buf = redcon.AppendNull(w.buf)
	}
}

// NullArray writes the absence of an array.
func (w *Writer) NullArray() {
	if w.RESP3 {
		w.Null()
	} else {
		w.Array(-1)
	}
}

// Array starts an array of n replies.
func (w *Writer) Array(n int) { w.buf = redcon.AppendArray(w.buf, n) }

// Push starts an array that no command asked for.
func (w *Writer) Push(n int) { w.aggregate('>', n, n) }

// Set starts a set of n replies.
func (w *Writer) Set(n int) { w.aggregate('~', n, n) }

// Map starts a map of n pairs, which RESP2 sends as a flat array.
func (w *Writer) Map(n int) { w.aggregate('%', n, 2*n) }

func (w *Writer) aggregate(marker byte, n, flat int) {
	if !w.RESP3 {
		w.Array(flat)
		return
	}
	start := len(w.buf)
	w.Array(n)
	w.buf[start] = marker
}

// TextField writes one pair of a map.
func (w *Writer) TextField(name, value string) {
	w.Text(name)
	w.Text(value)
}

// IntField writes one pair of a map.
func (w *Writer) IntField(name string, value int64) {
	w.Text(name)
	w.Int(value)
}

// TextMap writes a map from names and values that alternate.
func (w *Writer) TextMap(pairs ...string) {
	w.Map(len(pairs) / 2)
	for _, s := range pairs {
		w.Text(s)
	}
}
