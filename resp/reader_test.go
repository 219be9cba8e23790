package resp

import (
	"bytes"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/redcon"
)

// parseAll feeds input to a parser in pieces of the given size, and takes repeats as a
// connection does. In pieces of one byte there are none.
func parseAll(input []byte, piece int, limits Limits) (commands [][]string, err error) {
	var p parser
	var in []byte
	for len(input) > 0 {
		n := min(piece, len(input))
		in, input = append(in, input[:n]...), input[n:]
		for {
			args, size, err := p.next(in, limits)
			if err != nil {
				return commands, err
			}
			if size == 0 {
				break
			}
			var repeats Repeats
			var taken [2][]byte
			if len(args) > 0 {
				commands = append(commands, texts(args))
			}
			if repeats.follow(in, size, args) && limits.Bytes >= strangerLimits.Bytes {
				for _, argument := range taken[:repeats.Take(taken[:])] {
					args[1] = argument
					commands = append(commands, texts(args))
				}
			}
			in = repeats.rest
		}
	}
	return commands, nil
}

func texts(args [][]byte) (all []string) {
	for _, arg := range args {
		all = append(all, string(arg))
	}
	return all
}

func array(args ...string) string {
	var w Writer
	w.Texts(args...)
	return string(w.buf)
}

var parserCases = []struct {
	input string
	want  [][]string
	err   error
}{
	{input: "*2\r\n$4\r\nECHO\r\n$0\r\n\r\n*0\r\n*1\r\n$3\r\na\r\n\r\n", want: [][]string{{"ECHO", ""}, {"a\r\n"}}},
	{input: "\r\nPING\n  a \t b\r\n", want: [][]string{{"PING"}, {"a", "b"}}},
	{input: `x "a b\n\x41\q\"" 'it\'s\n' "" k"e y"` + "\n", want: [][]string{{"x", "a b\nAq\"", `it's\n`, "", "ke y"}}},
	{input: array("a", "k", "x") + array("a", "key", "x") + array("a", "", "x") + array("a", "k", "y") + array("b", "k", "y"),
		want: [][]string{{"a", "k", "x"}, {"a", "key", "x"}, {"a", "", "x"}, {"a", "k", "y"}, {"b", "k", "y"}}},
	{input: array("a", "k") + "*2\r\n$1\r\na\r\n$1\r\nkey\r\n", want: [][]string{{"a", "k"}}, err: errBulkEnd},
	{input: array("a", "k") + "*2\r\n$1\r\na\r\n$:\r\n0123456789\r\n", want: [][]string{{"a", "k"}}, err: errLength},
	{input: "PING\n\"open\n", want: [][]string{{"PING"}}, err: errQuotes},
	{input: "\"a\"b\n", err: errQuotes},
	{input: "*1\r\n$9223372036854775807\r\n", err: errLength},
	{input: "*1\r\n$-2\r\n", err: errLength},
	{input: "*9223372036854775807\r\n", err: errCount},
	{input: "*\r\n", err: errCount},
	{input: "*1\rx", err: errCount},
	{input: "*65537\r\n", err: errTooMany},
	{input: "*1\r\n$1048576\r\n", err: errTooLarge},
	{input: "*1\r\n:1\r\n", err: errNotBulk},
	{input: "*1\r\n$1\r\nabc", err: errBulkEnd},
	{input: strings.Repeat("a", maxInlineBytes), err: errInline},
}

func TestParsesTheSameHoweverInputIsSplit(t *testing.T) {
	for _, c := range parserCases {
		for _, piece := range []int{1, 2, 7, len(c.input)} {
			got, err := parseAll([]byte(c.input), piece, trustedLimits)
			require.Equal(t, c.err, err, "%.40q", c.input)
			require.Equal(t, c.want, got, "%.40q", c.input)
		}
	}
}

func TestRepeatsAreTakenUpToTheFirstOtherCommand(t *testing.T) {
	keys := []string{"a", "\r\n", strings.Repeat("b", 99), strings.Repeat("c", 100), strings.Repeat("d", MaxRepeatBytes)}
	input := array("check", "first", "rule")
	for _, key := range keys {
		input += array("check", key, "rule")
	}
	for _, other := range []string{
		"", array("check", "", "rule"), array("check", strings.Repeat("e", MaxRepeatBytes+1), "rule"), array("CHECK", "k", "rule"),
		array("check", "k", "rulE"), array("check", "k", "rule", "more"), "check k rule\r\n", strings.TrimSuffix(array("check", "k", "rule"), "\n"),
	} {
		in := []byte(input + other)
		args, size, err := new(parser).next(in, trustedLimits)
		require.NoError(t, err)
		var repeats Repeats
		require.True(t, repeats.follow(in, size, args))
		taken := make([][]byte, 10)
		require.Equal(t, keys, texts(taken[:repeats.Take(taken)]))
		require.Equal(t, other, string(repeats.rest))
	}
}

func TestStrangersGetSmallLimits(t *testing.T) {
	for input, want := range map[string]error{
		"*17\r\n": errTooMany, "*1\r\n$5000\r\n": errTooLarge,
		strings.Repeat("a ", 17) + "\n": errTooMany, strings.Repeat("a", 5000): errInline,
	} {
		_, err := parseAll([]byte(input), len(input), strangerLimits)
		require.Equal(t, want, err)
	}
}

func TestAnIncompleteCommandIsNotParsedAgain(t *testing.T) {
	input := []byte("*60000\r\n" + strings.Repeat("$1\r\na\r\n", 60000))
	var p parser
	for n := range len(input) {
		_, size, err := p.next(input[:n], trustedLimits)
		if size != 0 || err != nil || len(p.args) > 1 {
			t.Fatalf("after %d bytes: size %d, error %v, %d arguments parsed", n, size, err, len(p.args))
		}
	}
	args, size, err := p.next(input, trustedLimits)
	require.NoError(t, err)
	require.Equal(t, len(input), size)
	require.Len(t, args, 60000)
}

func FuzzParser(f *testing.F) {
	for _, c := range parserCases[:len(parserCases)-1] {
		f.Add([]byte(c.input), uint8(3))
	}
	f.Fuzz(func(t *testing.T, input []byte, piece uint8) {
		limits := Limits{Args: 8, Bytes: 200 + strangerLimits.Bytes*int(piece%2)}
		want, wantErr := parseAll(bytes.Clone(input), 1, limits)
		for _, size := range []int{int(piece) + 2, len(input)} {
			got, err := parseAll(bytes.Clone(input), size, limits)
			require.Equal(t, wantErr, err)
			require.Equal(t, want, got)
		}

		// redcon is a second opinion on the arrays that were accepted.
		if args, size, _ := new(parser).next(bytes.Clone(input), limits); size > 0 && input[0] == '*' && len(args) > 0 {
			complete, theirs, _, rest, err := redcon.ReadNextCommand(input[:size], nil)
			require.NoError(t, err)
			require.True(t, complete)
			require.Empty(t, rest)
			require.Equal(t, texts(theirs), texts(args))
		}
	})
}
