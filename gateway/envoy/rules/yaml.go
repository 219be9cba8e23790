package rules

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"sort"
	"strings"

	"go.yaml.in/yaml/v3"
)

// The keys that each kind of mapping takes.
var (
	fileKeys       = []string{"domain", "descriptors"}
	descriptorKeys = []string{
		"key", "value", "rate_limit", "descriptors", "shadow_mode", "quota_mode", "share_threshold",
		"detailed_metric", "value_to_metric", "metadata",
	}
	theirLimitKeys = []string{"unit", "requests_per_unit", "unlimited", "name", "replaces"}
	limitKeys      = slices.Concat(theirLimitKeys, []string{"algorithm", "burst", "unit_multiplier", "global"})
	replacesKeys   = []string{"name"}
	// envoyproxy/ratelimit accepts any of its keys anywhere, and ignores those that are out of
	// place. So files with that mistake are in use, and must load.
	theirKeys = slices.Concat(fileKeys, descriptorKeys, theirLimitKeys)
)

// reader takes typed values from one file's YAML. It keeps the first error, and goes on with zero values.
type reader struct {
	file     string
	err      error
	warnings []string
	budget   *budget
}

// reserve takes byteCount from the budget for what is built from line, and fails if the budget is exceeded.
func (r *reader) reserve(line, byteCount int) {
	if err := r.budget.reserve(uint64(byteCount)); err != nil {
		r.fail(line, "%w", err)
	}
}

func (r *reader) fail(line int, format string, args ...any) {
	if r.err == nil {
		r.err = fmt.Errorf("%s: line %d: %w", r.file, line, fmt.Errorf(format, args...))
	}
}

// failToParse reports text that is not YAML. The YAML package gives no line for a mistake on the
// first one, a wrong encoding or an unknown alias. It is the first line that brings on the same error.
func (r *reader) failToParse(text []byte, err error) {
	message := strings.TrimPrefix(err.Error(), "yaml: ")
	if strings.HasSuffix(message, "cannot start any token") {
		message += ": indent with spaces, not tabs, and put quotes around text that starts with @, ` or %"
	}
	if strings.HasPrefix(message, "line ") {
		r.err = fmt.Errorf("%s: %s", r.file, message)
		return
	}
	lines := bytes.SplitAfter(text, []byte("\n"))
	r.fail(1+sort.Search(len(lines)-1, func(i int) bool {
		// The blank lines keep a bad byte at the end from looking like a character that was cut short.
		early := yaml.Unmarshal(append(bytes.Join(lines[:i+1], nil), "\n\n\n"...), new(yaml.Node))
		return early != nil && early.Error() == err.Error()
	}), "%s", message)
}

// failToDecode reports a mapping that is not sound. A yaml.TypeError has its own lines.
func (r *reader) failToDecode(n *yaml.Node, err error) {
	if several, ok := errors.AsType[*yaml.TypeError](err); ok && r.err == nil {
		r.err = fmt.Errorf("%s: %s", r.file, several.Errors[0])
	}
	r.fail(n.Line, "%s", strings.TrimPrefix(err.Error(), "yaml: "))
}

func (r *reader) warn(line int, format string, args ...any) {
	warning := fmt.Sprintf("%s: line %d: %s", r.file, line, fmt.Sprintf(format, args...))
	r.reserve(line, len(warning)+referenceBytes)
	r.warnings = append(r.warnings, warning)
}

// mapping is a YAML mapping with its aliases and merge keys resolved. A null value counts as absent.
type mapping struct {
	*reader
	node   *yaml.Node
	values map[string]*yaml.Node
}

func (r *reader) mapping(n *yaml.Node, what string, keys []string) mapping {
	m := mapping{r, resolve(n), map[string]*yaml.Node{}}
	if m.node.Kind != yaml.MappingNode {
		r.fail(n.Line, "%s must be a mapping with keys such as %s", what, keys[0])
		return m
	}
	var all map[string]yaml.Node
	if err := m.node.Decode(&all); err != nil {
		r.failToDecode(n, err)
	}
	for _, key := range slices.Sorted(maps.Keys(all)) {
		value := resolve(new(all[key]))
		switch {
		case !slices.Contains(keys, key) && !slices.Contains(theirKeys, key):
			r.fail(m.line(key), "unknown key %q: %s takes %s", key, what, strings.Join(keys, ", "))
		case !slices.Contains(keys, key):
			r.warn(m.line(key), "%s has no effect in %s", key, what)
		case value.ShortTag() != "!!null":
			m.values[key] = value
		}
	}
	return m
}

func resolve(n *yaml.Node) *yaml.Node {
	if n.Kind == yaml.AliasNode {
		return n.Alias
	}
	return n
}

// line returns that of a key, or of the mapping if the key is not written in it.
func (m mapping) line(key string) int {
	for i := 0; i < len(m.node.Content); i += 2 {
		if m.node.Content[i].Value == key {
			return m.node.Content[i].Line
		}
	}
	return m.node.Line
}

func (m mapping) has(key string) bool { return m.values[key] != nil }

// text returns any scalar as it is written, so that a value such as 404 or true needs no quotes.
func (m mapping) text(key string) string {
	n := m.values[key]
	if n == nil {
		return ""
	}
	if n.Kind != yaml.ScalarNode {
		m.fail(m.line(key), "%s must be text: put it in quotes", key)
	}
	return n.Value
}

func (m mapping) flag(key string) (set bool) {
	if n := m.values[key]; n != nil {
		if err := n.Decode(&set); err != nil {
			m.fail(m.line(key), "%s must be true or false, not %q", key, n.Value)
		}
	}
	return set
}

// number returns 0 for an absent key.
func (m mapping) number(key string, least uint32) (value uint32) {
	if n := m.values[key]; n != nil {
		if err := n.Decode(&value); err != nil || n.ShortTag() != "!!int" || value < least {
			m.fail(m.line(key), "%s must be a whole number from %d to %d without quotes, not %q", key, least, uint32(math.MaxUint32), n.Value)
		}
	}
	return value
}

func (m mapping) list(key string) []*yaml.Node {
	n := m.values[key]
	if n == nil {
		return nil
	}
	if n.Kind != yaml.SequenceNode {
		m.fail(m.line(key), "%s must be a list, with a dash before each item", key)
		return nil
	}
	return n.Content
}
