package client

import (
	"fmt"
	"strconv"
	"time"
)

// Sizes are checked here, and everything else by the server. It hangs up on a frame that
// is far too large, which would look like an outage and could make a caller fail open.
const (
	maxKeyBytes = 1024
	maxIDBytes  = 128
	maxCharges  = 32
	// maxNameBytes is longer than any algorithm, period, zone, label or policy's name.
	maxNameBytes = 128
	// maxCommandArgs and maxCommandBytes are the server's limits on one command, including its name
	// and its RESP framing. Only Reset can exceed them: the limits above keep every other command
	// under 64 KiB.
	maxCommandArgs  = 1 << 16
	maxCommandBytes = 1 << 20
)

// countHeaderBytes returns the size of the RESP header of an array or a bulk string of this length.
func countHeaderBytes(length int) int {
	size := len("$0\r\n")
	for ; length >= 10; length /= 10 {
		size++
	}
	return size
}

// validateCommandSize returns ErrInvalid if the server would close the connection on this command.
func validateCommandSize(name string, args []string) error {
	countBulkBytes := func(arg string) int { return countHeaderBytes(len(arg)) + len(arg) + len("\r\n") }
	argCount := 1 + len(args)
	size := countHeaderBytes(argCount) + countBulkBytes(name)
	for _, arg := range args {
		size += countBulkBytes(arg)
	}
	if argCount > maxCommandArgs || size > maxCommandBytes {
		return invalid(fmt.Sprintf("%s has %d arguments and %d bytes in RESP; the maximum is %d arguments and %d bytes",
			name, len(args), size, maxCommandArgs-1, maxCommandBytes))
	}
	return nil
}

func validateKey(key string) error {
	if len(key) == 0 || len(key) > maxKeyBytes {
		return ErrInvalidKey
	}
	return nil
}

func validateID(id string) error {
	if len(id) == 0 || len(id) > maxIDBytes {
		return invalid("an ID is 1 to 128 bytes")
	}
	return nil
}

func (l *Limit) validate() error {
	switch {
	case l.Algorithm == "":
		return invalid("the limit has no algorithm")
	case (l.Window == 0) == (l.Period == ""):
		return invalid("a limit has either a window or a period")
	case max(len(l.Algorithm), len(l.Period), len(l.Zone), len(l.From), len(l.Label)) > maxNameBytes:
		return invalid("the algorithm, period, zone, start or label is too long")
	}
	return nil
}

func (c *Charge) validate() error {
	if err := validateKey(c.key); err != nil {
		return err
	}
	switch {
	case c.byPolicy:
		return validateName(c.defaultPolicy)
	case c.defaultPolicy != "":
		return invalid("WithDefault is for a ByPolicy charge")
	}
	return c.limit.validate()
}

func validateName(name string) error {
	if len(name) > maxNameBytes {
		return invalid("a name, label or date is too long")
	}
	return nil
}

// span is a duration as an argument. go-redis would send a time.Duration as nanoseconds.
type span struct {
	length uint8
	text   [23]byte
}

func (s *span) set(d time.Duration) *span {
	n, unit := d.Milliseconds(), "ms"
	if d%time.Millisecond != 0 {
		n, unit = d.Microseconds(), "us"
	}
	s.length = uint8(len(append(strconv.AppendInt(s.text[:0], n, 10), unit...)))
	return s
}

// MarshalBinary implements encoding.BinaryMarshaler.
func (s *span) MarshalBinary() ([]byte, error) { return s.text[:s.length], nil }

// String is for hooks that log commands.
func (s *span) String() string { return string(s.text[:s.length]) }

// limiterArgs is the storage that the arguments of one charge point into. go-redis takes
// arguments as interfaces, and only a pointer fits in one without an allocation.
type limiterArgs struct {
	Charge
	window, block span
}

// usualLimiterArgs is key, algo, limit, window, one option with its value, and AND.
const usualLimiterArgs = 7

func (a *limiterArgs) appendTo(args []any) []any {
	args = append(args, &a.key)
	if a.byPolicy {
		args = a.appendDefault(args)
	} else {
		args = a.appendRule(args)
	}
	if a.cost != 1 {
		args = append(args, "COST", &a.cost)
	}
	return args
}

func (a *limiterArgs) appendDefault(args []any) []any {
	if a.defaultPolicy == "" {
		return args
	}
	return append(args, "DEFAULT", &a.defaultPolicy)
}

func (a *limiterArgs) appendRule(args []any) []any {
	l := &a.limit
	args = a.appendWindow(append(args, (*string)(&l.Algorithm), &l.Count))
	if l.Burst != 0 {
		args = append(args, "BURST", &l.Burst)
	}
	if l.Block != 0 {
		args = append(args, "BLOCK", a.block.set(l.Block))
	}
	return args
}

// appendWindow adds the window, and the options that are part of a limiter's name.
func (a *limiterArgs) appendWindow(args []any) []any {
	l := &a.limit
	if l.Period != "" {
		args = append(args, (*string)(&l.Period))
	} else {
		args = append(args, a.window.set(l.Window))
	}
	if l.Zone != "" {
		args = append(args, "TZ", &l.Zone)
	}
	if l.From != "" {
		args = append(args, "FROM", &l.From)
	}
	if l.Global {
		args = append(args, "GLOBAL")
	}
	return args
}

// argsWithoutBlock is for the commands that start no lock.
func (c Charge) argsWithoutBlock(command string) []any {
	c.limit.Block = 0
	return (&limiterArgs{Charge: c}).appendTo(append(make([]any, 0, 1+usualLimiterArgs), command))
}
