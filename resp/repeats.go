package resp

import "bytes"

// A pipeline mostly repeats one command on different keys, and comparing bytes is far
// cheaper than parsing them again.

// MaxRepeatBytes bounds both the command that is repeated and the argument that a repeat
// changes, so that a repeat is within any Limits without being checked.
const MaxRepeatBytes = 1 << 10

// Repeats are the commands that follow one and differ from it only in their first argument.
type Repeats struct {
	// before ends with the argument's '$', and after starts with its CRLF.
	before, after []byte
	// rest is the input that has not been taken.
	rest []byte
}

// follow takes input that starts with a command of this size, and that command's arguments.
// It reports whether the next command may be a repeat.
func (r *Repeats) follow(in []byte, size int, args [][]byte) bool {
	r.rest = in[size:]
	if len(args) < 2 || in[0] != '*' || size > MaxRepeatBytes || len(r.rest) == 0 {
		return false
	}
	// The arguments are slices of the input, so their capacities say where they start.
	end := func(arg []byte) int { return cap(in) - cap(arg) + len(arg) }
	r.before, r.after = in[:end(args[0])+len("\r\n$")], in[end(args[1]):size]
	return true
}

// Take passes over repeats until it has filled arguments with their first arguments, or the
// next command is not a whole repeat. It returns how many it took. No argument is empty.
func (r *Repeats) Take(arguments [][]byte) (taken int) {
	in := r.rest
	for ; taken < len(arguments) && bytes.HasPrefix(in, r.before); taken++ {
		size, start := length(in, len(r.before))
		end := start + size
		if size == 0 || size > MaxRepeatBytes || end > len(in) || !bytes.HasPrefix(in[end:], r.after) {
			break
		}
		arguments[taken], in = in[start:end], in[end+len(r.after):]
	}
	r.rest = in
	return taken
}
