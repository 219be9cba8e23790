package secret

import (
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"
)

const (
	// maxValueBytes fits in the small commands that are allowed before AUTH.
	maxValueBytes = 1024
	// maxValues is more than a rotation needs, and bounds the work of each attempt to authenticate.
	maxValues = 16
)

// ParseOne returns the single value in a text, without the white space around it.
func ParseOne(text string) ([]string, error) {
	value := strings.TrimSpace(text)
	switch {
	case value == "":
		return nil, errors.New("is empty")
	case len(value) > maxValueBytes:
		return nil, fmt.Errorf("is over %d bytes", maxValueBytes)
	}
	return []string{value}, nil
}

// ParseLines returns a value for each line that is not blank. Bytes that are not text, as from
// /dev/urandom, are one value whatever line breaks they happen to contain.
func ParseLines(text string) (values []string, err error) {
	if !utf8.ValidString(text) || strings.TrimSpace(text) == "" {
		return ParseOne(text)
	}
	for line := range strings.Lines(text) {
		if strings.TrimSpace(line) == "" {
			continue
		}
		value, err := ParseOne(line)
		if err != nil {
			return nil, fmt.Errorf("has a line that %w", err)
		}
		values = append(values, value...)
	}
	if len(values) > maxValues {
		return nil, fmt.Errorf("has more than %d lines", maxValues)
	}
	return values, nil
}
