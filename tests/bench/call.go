//go:build linux

package main

import (
	"encoding/binary"
	"fmt"
	"regexp"
	"strings"
)

// call is a command, encoded once with room for the numbers that vary, and the answer it should get.
type call struct {
	// text is words between spaces. {key} stands for the number of a newly picked key and
	// {id} for a number never used before; {=key} and {=id} repeat the connection's last.
	text string
	// The reply's integer at index verdict equals yes if the call was allowed.
	verdict int
	yes     byte
	denies  bool
	// apart keeps the call's keys from being the same.
	apart bool
	// awaits says that waitAOF follows, with a reply of its own.
	awaits bool

	encoded []byte
	slots   []slot
}

// slot is where in an encoded call a number goes.
type slot struct {
	at         int
	id, repeat bool
}

const digits = 12

var placeholder = regexp.MustCompile(`\{(=?)(key|id)\}`)

// allowed is a call whose reply should start with the integer 1.
func allowed(format string, args ...any) call {
	c := call{text: fmt.Sprintf(format, args...), yes: '1'}
	words := strings.Fields(c.text)
	c.encoded = fmt.Appendf(nil, "*%d\r\n", len(words))
	for _, word := range words {
		blank := placeholder.ReplaceAllString(word, strings.Repeat("0", digits))
		c.encoded = fmt.Appendf(c.encoded, "$%d\r\n", len(blank))
		if at := placeholder.FindStringIndex(word); at != nil {
			found := word[at[0]:at[1]]
			c.slots = append(c.slots, slot{len(c.encoded) + at[0], strings.Contains(found, "id"), strings.Contains(found, "=")})
		}
		c.encoded = append(c.encoded, blank+"\r\n"...)
	}
	return c
}

func (c call) denied() call         { c.denies = true; return c }
func (c call) inverted() call       { c.yes = '0'; return c }
func (c call) distinct() call       { c.apart = true; return c }
func (c call) verdictAt(i int) call { c.verdict = i; return c }

// threeDigits has 000 to 999, padded to a word. A wider table would not stay in the cache.
var threeDigits = func() (table [1000]uint32) {
	for i := range table {
		table[i] = binary.LittleEndian.Uint32(fmt.Appendf(nil, "%03d\x00", i))
	}
	return table
}()

func putDigits(to []byte, n uint64) {
	group := func(n uint64) uint64 { return uint64(threeDigits[n%1000]) }
	third := group(n / 1e3)
	binary.LittleEndian.PutUint64(to, group(n/1e9)|group(n/1e6)<<24|third<<48)
	binary.LittleEndian.PutUint32(to[8:], uint32(third>>16|group(n)<<8))
}

// tally counts answered calls.
type tally struct{ calls, allowed, expected int }

func (t *tally) count(c *call, allowed bool) {
	t.calls++
	if allowed {
		t.allowed++
	}
	if !c.denies {
		t.expected++
	}
}

func (t *tally) add(other tally) {
	t.calls, t.allowed, t.expected = t.calls+other.calls, t.allowed+other.allowed, t.expected+other.expected
}

// verify fails if the server did other work than the row says.
func (t tally) verify() error {
	if t.calls == 0 || t.allowed != t.expected {
		return fmt.Errorf("%d of %d calls were allowed, and the row expects %d", t.allowed, t.calls, t.expected)
	}
	return nil
}
