package commands

import (
	"bytes"
	"errors"
	"math"

	"github.com/limitkv/limitkv/engine/calendar"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/service"
)

type unit struct {
	length limiter.Micros
	period calendar.Period
}

// unitNamed takes a name in lower case.
func unitNamed(name []byte) (unit, bool) {
	switch string(name) {
	case "us", "µs":
		return unit{length: 1}, true
	case "ms", "msec", "millisecond", "milliseconds":
		return unit{length: limiter.Millisecond}, true
	case "s", "sec", "secs", "second", "seconds":
		return unit{length: limiter.Second}, true
	case "m", "min", "mins", "minute", "minutes":
		return unit{length: limiter.Minute}, true
	case "h", "hr", "hrs", "hour", "hours":
		return unit{length: limiter.Hour}, true
	case "d", "day", "days":
		return unit{limiter.Day, calendar.Day}, true
	case "w", "week", "weeks":
		return unit{limiter.Week, calendar.Week}, true
	case "mo", "month", "months":
		return unit{period: calendar.Month}, true
	case "y", "yr", "year", "years":
		return unit{period: calendar.Year}, true
	}
	return unit{}, false
}

// isPeriodWord reports whether a unit's name can stand alone, for one of it.
func isPeriodWord(name []byte) bool {
	switch string(name) {
	case "second", "minute", "hour", "day", "week", "month", "year":
		return true
	}
	return false
}

var (
	errNotDuration = errors.New("is not a duration: use seconds (60, 0.5), units (500ms, 10s, 1h30m, 1d) or a word (minute)")
	errCapitalM    = errors.New("has a capital M, which could be minutes or months: write m or month")
	errNanoseconds = errors.New("looks like nanoseconds, which is how go-redis sends a time.Duration: send d.String(), or add a unit")
	errMonths      = errors.New("counts months or years, which works only as the window 'month' or 'year' of the fixed algorithm")
)

// parseDuration reads a duration. If it is exactly one day, week, month or year, it also
// returns that period; the last two have no length. The error completes a sentence about text.
func parseDuration(text []byte, longest limiter.Micros) (limiter.Micros, calendar.Period, error) {
	var total limiter.Micros
	only := calendar.None
	for rest, first := text, true; first || len(rest) > 0; first = false {
		var n decimal
		var name []byte
		n, rest = readDecimal(rest)
		name, rest = readUnitName(rest)
		alone := first && len(rest) == 0
		if len(name) == 0 && alone && n.digits > 0 {
			return bareSeconds(n, longest)
		}
		var lower [maxWordBytes]byte
		u, known := unitNamed(toLower(&lower, name))
		if n.digits == 0 && alone && isPeriodWord(toLower(&lower, name)) {
			n = decimal{whole: 1, digits: 1}
		}
		isOne := alone && n.whole == 1 && n.fraction == 0
		switch {
		case !known || n.digits == 0:
			return 0, calendar.None, errNotDuration
		case string(name) == "M":
			return 0, calendar.None, errCapitalM
		case isOne:
			only = u.period
		case u.period >= calendar.Month:
			return 0, calendar.None, errMonths
		}
		total = min(total+n.times(u.length), limiter.MaxTime)
	}
	if only < calendar.Month && (total < limiter.MinWindow || total > longest) {
		return 0, calendar.None, errRange(longest)
	}
	return total, only, nil
}

func bareSeconds(n decimal, longest limiter.Micros) (limiter.Micros, calendar.Period, error) {
	switch total := n.times(limiter.Second); {
	case total > longest:
		return 0, calendar.None, errors.New(errRange(longest).Error() + ", and " + errNanoseconds.Error())
	case total < limiter.MinWindow:
		return 0, calendar.None, errRange(longest)
	case n.whole%1_000_000 == 0 && n.whole > 0 && n.fraction == 0:
		return 0, calendar.None, errNanoseconds
	default:
		return total, calendar.None, nil
	}
}

func errRange(longest limiter.Micros) error {
	return errors.New("is out of range: it must be from 1ms to " + service.FormatDuration(longest))
}

// decimal is whole + fraction / fractionScale.
type decimal struct {
	whole, fraction uint64
	digits          int
}

// fractionScale resolves a microsecond in a week.
const fractionScale = 1e12

// readDecimal reads digits with at most one point. A huge number saturates.
func readDecimal(text []byte) (n decimal, rest []byte) {
	for ; len(text) > 0 && isDigit(text[0]); text = text[1:] {
		n.whole, n.digits = min(10*n.whole+uint64(text[0]-'0'), uint64(limiter.MaxTime)), n.digits+1
	}
	if len(text) > 1 && text[0] == '.' && isDigit(text[1]) {
		text = text[1:]
		for place := uint64(fractionScale / 10); len(text) > 0 && isDigit(text[0]); text, place = text[1:], place/10 {
			n.fraction, n.digits = n.fraction+place*uint64(text[0]-'0'), n.digits+1
		}
	}
	return n, text
}

// times multiplies to the nearest microsecond, and saturates.
func (n decimal) times(length limiter.Micros) limiter.Micros {
	if float64(n.whole)*float64(length) >= float64(limiter.MaxTime) {
		return limiter.MaxTime
	}
	return limiter.Micros(n.whole)*length + limiter.Micros(math.Round(float64(n.fraction)/fractionScale*float64(length)))
}

// readUnitName reads up to the next number, without the spaces on either side.
func readUnitName(text []byte) (name, rest []byte) {
	end := 0
	for end < len(text) && !isDigit(text[end]) {
		end++
	}
	if end == 0 {
		return nil, text
	}
	return bytes.Trim(text[:end], " "), text[end:]
}

func isDigit(c byte) bool { return c-'0' <= 9 }
