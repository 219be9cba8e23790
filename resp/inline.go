package resp

import (
	"bytes"
	"encoding/hex"
	"strings"
)

const spaces = " \t\r"

// splitWords appends the words of an inline command to args, with Redis's quoting:
// backslash escapes within double quotes, and only \' within single ones. It unquotes
// in place.
func splitWords(args [][]byte, line []byte) ([][]byte, error) {
	for {
		line = bytes.TrimLeft(line, spaces)
		if len(line) == 0 {
			return args, nil
		}
		end := bytes.IndexAny(line, spaces+`"'`)
		if end < 0 {
			end = len(line)
		}
		word, rest := line[:end], line[end:]
		if len(rest) > 0 && !isSpace(rest[0]) {
			var closed bool
			word, rest, closed = unquote(word, rest)
			if !closed || len(rest) > 0 && !isSpace(rest[0]) {
				return args, errQuotes
			}
		}
		args, line = append(args, word), rest
	}
}

func isSpace(c byte) bool { return strings.IndexByte(spaces, c) >= 0 }

// unquote appends the quoted text at the start of in to word, and returns what follows it.
func unquote(word, in []byte) (_, rest []byte, closed bool) {
	quote := in[0]
	for in = in[1:]; len(in) > 0; {
		c, size := in[0], 1
		switch {
		case c == quote:
			return word, in[1:], true
		case c == '\\' && len(in) > 1 && (quote == '"' || in[1] == '\''):
			c, size = unescape(in)
		}
		word, in = append(word, c), in[size:]
	}
	return word, nil, false
}

func unescape(in []byte) (c byte, size int) {
	var decoded [1]byte
	if in[1] == 'x' && len(in) >= 4 {
		if _, err := hex.Decode(decoded[:], in[2:4]); err == nil {
			return decoded[0], 4
		}
	}
	if i := strings.IndexByte("nrtba", in[1]); i >= 0 {
		return "\n\r\t\b\a"[i], 2
	}
	return in[1], 2
}
