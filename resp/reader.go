package resp

import "bytes"

// Limits bounds one command.
type Limits struct{ Args, Bytes int }

var (
	// trustedLimits leave room for a DEL of many thousand keys.
	trustedLimits = Limits{Args: 1 << 16, Bytes: 1 << 20}
	// strangerLimits apply before AUTH, and leave room for HELLO with a long password.
	strangerLimits = Limits{Args: 16, Bytes: 4 << 10}
)

const (
	// maxInlineBytes is the same as Redis's.
	maxInlineBytes = 64 << 10
	// maxDigits is more than any length within the limits has, and too few to overflow.
	maxDigits = 9
)

// ProtocolError is input that cannot be followed any further.
type ProtocolError string

func (e ProtocolError) Error() string { return "Protocol error: " + string(e) }

const (
	errCount    ProtocolError = "invalid multibulk length"
	errLength   ProtocolError = "invalid bulk length"
	errNotBulk  ProtocolError = "expected '$' before each argument"
	errBulkEnd  ProtocolError = "expected CRLF after an argument"
	errTooMany  ProtocolError = "too many arguments (at most 65536, or 16 before AUTH)"
	errTooLarge ProtocolError = "command too large (at most 1 MiB, or 4 KiB before AUTH)"
	errInline   ProtocolError = "too big inline request"
	errQuotes   ProtocolError = "unbalanced quotes in request"
	errNoRoom   ProtocolError = "the server has no room for a command this large now"
)

// parser splits input into commands. It remembers how far it got in an incomplete one,
// so input that arrives a byte at a time is still parsed in linear time.
type parser struct {
	args [][]byte
	// checked is how much of the incomplete command is known to be well formed, and left how
	// many of its arguments are still to come.
	checked, left int
}

// next parses the command at the start of in and returns its size, or 0 if it is not all
// there yet. There are no arguments for an empty command. They point into in and keep
// its capacity, which Repeats relies on.
func (p *parser) next(in []byte, limits Limits) (args [][]byte, size int, err error) {
	if len(in) == 0 {
		return nil, 0, nil
	}
	if in[0] != '*' {
		return p.inline(in, limits)
	}
	if p.checked > 0 {
		size, err = p.bulks(in, p.checked, p.left, limits)
		if size == 0 {
			return nil, 0, err
		}
	}
	count, pos := length(in, 1)
	switch {
	case pos == incomplete:
		return nil, 0, nil
	case pos == invalid:
		return nil, 0, errCount
	case count > limits.Args:
		return nil, 0, errTooMany
	}
	size, err = p.bulks(in, pos, count, limits)
	return p.args, size, err
}

// bulks parses left arguments from pos on, and returns where they end.
func (p *parser) bulks(in []byte, pos, left int, limits Limits) (end int, err error) {
	args := p.args[:0]
	for ; left > 0 && pos < len(in); left-- {
		if in[pos] != '$' {
			return 0, errNotBulk
		}
		size, start := length(in, pos+1)
		end := start + size
		if start == invalid {
			return 0, errLength
		}
		if start != incomplete && end+2 > limits.Bytes {
			return 0, errTooLarge
		}
		if start == incomplete || end+2 > len(in) {
			break
		}
		if in[end] != '\r' || in[end+1] != '\n' {
			return 0, errBulkEnd
		}
		args, pos = append(args, in[start:end]), end+2
	}
	p.args = args
	if left > 0 {
		p.checked, p.left = pos, left
		return 0, nil
	}
	p.checked = 0
	return pos, nil
}

// What length returns in place of a position.
const (
	incomplete = -1
	invalid    = -2
)

// length reads digits and CRLF at pos, and returns their value and the position after them.
func length(in []byte, pos int) (n, next int) {
	for i := pos; i < len(in); i++ {
		switch digit := in[i] - '0'; {
		case digit <= 9 && i-pos < maxDigits:
			n = 10*n + int(digit)
		case in[i] != '\r' || i == pos:
			return 0, invalid
		case i+1 == len(in):
			return 0, incomplete
		case in[i+1] != '\n':
			return 0, invalid
		default:
			return n, i + 2
		}
	}
	return 0, incomplete
}

// inline parses a command typed as one line.
func (p *parser) inline(in []byte, limits Limits) (args [][]byte, size int, err error) {
	room := min(maxInlineBytes, limits.Bytes)
	end := bytes.IndexByte(in[p.checked:min(len(in), room)], '\n')
	if end < 0 {
		p.checked = len(in)
		if len(in) >= room {
			return nil, 0, errInline
		}
		return nil, 0, nil
	}
	end, p.checked = end+p.checked, 0
	p.args, err = splitWords(p.args[:0], in[:end])
	if err == nil && len(p.args) > limits.Args {
		err = errTooMany
	}
	return p.args, end + 1, err
}
