//go:build linux

package main

import (
	"bytes"
	"fmt"
)

// scanReply reads one reply made of integers and arrays. It returns its size, which is 0 if
// more must arrive first, and the first character of the integer at index verdict. A status
// such as OK counts as 1.
func scanReply(in []byte, verdict int) (size int, first byte, err error) {
	for pending := 1; pending > 0; pending-- {
		// The shortest line is a type, a digit and CRLF.
		end := size + 3
		for end < len(in) && in[end] != '\n' {
			end++
		}
		if end >= len(in) {
			return 0, 0, nil
		}
		switch in[size] {
		case ':':
			if verdict == 0 {
				first = in[size+1]
			}
			verdict--
		case '+':
			first = '1'
		case '*':
			length := 0
			for _, digit := range in[size+1 : end-1] {
				length = length*10 + int(digit-'0')
			}
			pending += length
		default:
			return 0, 0, fmt.Errorf("the server replied %q", bytes.TrimSpace(in[size:end]))
		}
		size = end + 1
	}
	if first != '0' && first != '1' {
		return 0, 0, fmt.Errorf("no verdict in the reply %q", in[:size])
	}
	return size, first, nil
}

// includeNextReply returns the size of a reply and the one after it, or 0 if more must arrive first.
func includeNextReply(in []byte, size int) (int, error) {
	next, _, err := scanReply(in[size:], 0)
	if next == 0 {
		return 0, err
	}
	return size + next, nil
}

// inbox holds the bytes that a connection has read and not yet scanned.
type inbox struct {
	buffer []byte
	held   int
}

// newInbox has room for a usual batch of replies in one read.
func newInbox() inbox { return inbox{buffer: make([]byte, 16<<10)} }

// room is where the next read goes.
func (b *inbox) room() []byte { return b.buffer[b.held:] }

// take notes that n bytes were read, and counts the replies that are now complete.
func (b *inbox) take(n int, s *stream, t *tally) error {
	in := b.buffer[:b.held+n]
	for {
		size, first, err := scanReply(in, s.calls[s.answered].verdict)
		if size > 0 && s.calls[s.answered].awaits {
			size, err = includeNextReply(in, size)
		}
		if size == 0 {
			b.held = copy(b.buffer, in)
			return err
		}
		c := s.advance(&s.answered)
		t.count(c, first == c.yes)
		in = in[size:]
	}
}
