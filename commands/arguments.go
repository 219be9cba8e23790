package commands

import (
	"bytes"
	"errors"
	"fmt"
	"strconv"

	"github.com/limitkv/limitkv/engine/calendar"
	"github.com/limitkv/limitkv/engine/limiter"
)

// maxWordBytes is longer than any command, option, algorithm, unit or zone name.
const maxWordBytes = 40

// toLower returns word in lower case, in buf; or nothing if it is too long to be a name.
func toLower(buf *[maxWordBytes]byte, word []byte) []byte {
	if len(word) > len(buf) {
		return nil
	}
	for i, c := range word {
		if c-'A' <= 'Z'-'A' {
			c += 'a' - 'A'
		}
		buf[i] = c
	}
	return buf[:len(word)]
}

// lower is toLower for where an allocation does not matter.
func lower(word []byte) string { return string(toLower(new([maxWordBytes]byte), word)) }

func itoa[N ~int | ~int64 | ~uint64](n N) string { return strconv.FormatInt(int64(n), 10) }

// quote makes a caller's text safe and short enough for an error message.
func quote(text []byte) string {
	const longest = 64
	quoted := strconv.Quote(string(text[:min(len(text), longest)]))
	if quoted = quoted[1 : len(quoted)-1]; len(text) > longest {
		quoted += "..."
	}
	return "'" + quoted + "'"
}

// parseCount reads the whole number called name. It may be written as 100.0, which is
// how some clients send one that was computed.
func parseCount(name string, text []byte, least, most uint64) (uint64, error) {
	n, rest := readDecimal(text)
	if len(rest) > 0 || n.digits == 0 || n.fraction != 0 || n.whole < least || n.whole > most {
		return 0, fmt.Errorf("ERR %s must be a whole number from %d to %d, not %s", name, least, most, quote(text))
	}
	return n.whole, nil
}

// parseSigned is parseCount for a number that may have a sign.
func parseSigned(name string, text []byte) (size uint64, negative bool, err error) {
	digits, negative := bytes.CutPrefix(text, []byte("-"))
	if !negative {
		digits = bytes.TrimPrefix(text, []byte("+"))
	}
	if size, err = parseCount(name, digits, 0, limiter.MaxCount); err != nil {
		return 0, false, fmt.Errorf("ERR %s must be a whole number from -%d to %[2]d, not %s", name, limiter.MaxCount, quote(text))
	}
	return size, negative && size > 0, nil
}

func parseZone(name []byte) (string, error) {
	zone, ok := calendar.ZoneNamed(name)
	if !ok {
		return "", errors.New("ERR TZ " + quote(name) + " is not a known time zone: use an IANA name such as Europe/Paris")
	}
	return zone, nil
}

func parseDate(text []byte) (calendar.Date, error) {
	date, ok := calendar.ParseDate(string(text))
	if !ok {
		return 0, errors.New("ERR FROM " + quote(text) + " is not a date such as 2026-03-15, from 1970 on")
	}
	return date, nil
}

// parseSpan reads the duration called name, which cannot follow the calendar.
func parseSpan(name string, text []byte, longest limiter.Micros) (limiter.Micros, error) {
	d, p, err := parseDuration(text, longest)
	if p >= calendar.Month {
		err = errMonths
	}
	if err != nil {
		return 0, fmt.Errorf("ERR %s %s %w", name, quote(text), err)
	}
	return d, nil
}

func parseAlgorithm(text []byte) (limiter.Algorithm, error) {
	algorithm, ok := algorithmNamed(text)
	if !ok {
		return 0, errors.New("ERR unknown algorithm " + quote(text) + ": use fixed, sliding, log, token or leaky")
	}
	return algorithm, nil
}

func algorithmNamed(text []byte) (limiter.Algorithm, bool) {
	var buf [maxWordBytes]byte
	name := toLower(&buf, text)
	word := name[:0]
	for i, c := range name {
		if c != '-' && c != '_' || i == 0 || i == len(name)-1 {
			word = append(word, c)
		}
	}
	switch string(word) {
	case "token", "tokenbucket", "gcra":
		return limiter.Token, true
	case "fixed", "fixedwindow":
		return limiter.Fixed, true
	case "sliding", "slidingwindow", "slidingwindowcounter", "slidingcounter":
		return limiter.Sliding, true
	case "log", "slidinglog", "slidingwindowlog":
		return limiter.Log, true
	case "leaky", "leakybucket":
		return limiter.Leaky, true
	}
	return 0, false
}

// is reports whether arg is the keyword, in any letter case.
func is(arg []byte, keyword string) bool {
	return len(arg) == len(keyword) && bytes.EqualFold(arg, []byte(keyword))
}

var errSyntax = errors.New("ERR syntax error")
