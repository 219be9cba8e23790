package rules

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/limitkv/limitkv/engine/limiter"
)

// With aliases, a short file can describe an endless tree. These bound it, and the number of metrics.
const (
	maxDepth = 32
	maxItems = 100_000
)

// loader builds a Set from one file after another.
type loader struct {
	set    *Set
	items  int
	budget budget
}

func newLoader(maxBytes uint64) *loader {
	return &loader{set: &Set{domains: map[string]*Domain{}}, budget: budget{maxBytes: maxBytes}}
}

// add parses one file, which is one domain.
func (l *loader) add(file string, text []byte) error {
	parseBytes := estimateParseBytes(text)
	if err := l.budget.reserve(parseBytes); err != nil {
		return fmt.Errorf("%s: %w", file, err)
	}
	// The rules keep references to the scalars, which take at most the length of the text.
	defer l.budget.release(parseBytes - uint64(len(text)))
	r := &reader{file: file, budget: &l.budget}
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	var document, next yaml.Node
	if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
		return fmt.Errorf("%s: line 1: the file is empty, and needs a domain", file)
	} else if err != nil {
		r.failToParse(text, err)
		return r.err
	}
	if err := decoder.Decode(&next); err == nil && next.Content[0].ShortTag() != "!!null" {
		r.warn(next.Line, "only a file's first document is read: give each domain its own file")
	}

	m := r.mapping(document.Content[0], "the file", fileKeys)
	name := m.text("domain")
	if name == "" {
		r.fail(m.line("domain"), "the file needs a domain")
	} else if other := l.set.domains[name]; other != nil {
		r.fail(m.line("domain"), "the domain %q is also in %s", name, other.file)
	}
	d := &Domain{file: file, keyPrefix: string(appendPart([]byte(KeyPrefix), []byte(name), keyEscaper))}
	d.Override = l.register(&Rule{Domain: name, Label: "(override)"})
	l.addChildren(m, name, &d.root, nil)
	l.set.domains[name], l.set.Warnings = d, append(l.set.Warnings, r.warnings...)
	return r.err
}

func (l *loader) register(rule *Rule) *Rule {
	rule.Index, l.set.Rules = len(l.set.Rules), append(l.set.Rules, rule)
	return rule
}

// addChildren gives parent the items of m's descriptors list. path leads to parent.
func (l *loader) addChildren(m mapping, domain string, parent *node, path []*node) {
	for _, item := range m.list("descriptors") {
		l.items++
		if len(path) == maxDepth || l.items > maxItems {
			m.fail(item.Line, "there may be %d descriptors in all, nested %d deep", maxItems, maxDepth)
		}
		if m.err != nil {
			return
		}
		descriptor := m.mapping(item, "a descriptor", descriptorKeys)
		n := parseNode(descriptor)
		m.reserve(item.Line, descriptorBytes+len(n.key)+len(n.value))
		added := parent.add(n)
		if !added {
			m.fail(item.Line, "this list already has a descriptor with the key %q and the value %q", n.key, n.value)
		}
		path := append(slices.Clip(path), n)
		if descriptor.has("rate_limit") {
			n.rule = l.register(parseRule(descriptor, domain, path))
		}
		l.addChildren(descriptor, domain, n, path)
	}
}

func parseNode(m mapping) *node {
	n := &node{key: m.text("key"), value: m.text("value"), shareThreshold: m.flag("share_threshold"), valueToMetric: m.flag("value_to_metric")}
	n.pieces = splitWildcard(m, n.value)
	if strings.Contains(n.key, "*") {
		n.namePieces = splitWildcard(m, n.joinName())
	}
	switch {
	case n.key == "":
		m.fail(m.line("key"), "a descriptor needs a key")
	case n.shareThreshold && n.pieces == nil:
		m.fail(m.line("share_threshold"), "share_threshold needs a value with a * in it")
	}
	return n
}

// splitWildcard splits pattern at each star. It returns nil if pattern has no star.
func splitWildcard(m mapping, pattern string) [][]byte {
	starCount := strings.Count(pattern, "*")
	if starCount == 0 {
		return nil
	}
	m.reserve(m.node.Line, len(pattern)+(starCount+1)*referenceBytes)
	if m.err != nil {
		return nil
	}
	return bytes.Split([]byte(pattern), []byte("*"))
}

func parseRule(descriptor mapping, domain string, path []*node) *Rule {
	m := descriptor.mapping(descriptor.values["rate_limit"], "a rate_limit", limitKeys)
	rule := &Rule{
		Domain: domain, Name: m.text("name"), Unlimited: m.flag("unlimited"), Metadata: parseMetadata(descriptor),
		Shadow: descriptor.flag("shadow_mode"), Quota: descriptor.flag("quota_mode"),
		path: path, detailedMetric: descriptor.flag("detailed_metric"),
	}
	rule.Label = string(rule.AppendDetailedLabel(nil, nil))
	rule.Detailed = rule.detailedMetric || slices.ContainsFunc(path, func(n *node) bool { return n.valueToMetric })
	m.reserve(m.node.Line, ruleBytes+len(rule.Label)+(len(path)+len(m.list("replaces")))*referenceBytes)
	for _, item := range m.list("replaces") {
		name := m.mapping(item, "an item of replaces", replacesKeys).text("name")
		if name == "" || name == rule.Name {
			m.fail(item.Line, "an item of replaces needs the name of another rate_limit")
		}
		rule.Replaces = append(rule.Replaces, name)
	}

	unit := Unit(rls.RateLimitResponse_RateLimit_Unit_value[strings.ToUpper(m.text("unit"))])
	switch known := lengthOf(unit) != 0; {
	case rule.Unlimited && known:
		m.fail(m.line("unit"), "an unlimited rate_limit cannot have a unit")
	case known:
		rule.Limit = parseLimit(m, unit)
		rule.Reply.Name = rule.Name
	case !rule.Unlimited:
		m.fail(m.line("unit"), "unit must be second, minute, hour, day, week, month or year, not %q", m.text("unit"))
	}
	if rule.Shadow {
		rule.Engine.Variant |= limiter.Shadow
	}
	return rule
}

func parseLimit(m mapping, unit Unit) Limit {
	if !m.has("requests_per_unit") {
		m.warn(m.node.Line, "a rate_limit without requests_per_unit denies every request")
	}
	multiplier := m.number("unit_multiplier", 1)
	if multiplier > maxMultiplier(unit) {
		m.fail(m.line("unit_multiplier"), "unit_multiplier makes the window longer than 366 days")
	}
	l, _ := NewLimit(m.number("requests_per_unit", 0), unit, multiplier) // The caller has checked the unit.
	if m.has("algorithm") {
		l.Engine.Algorithm = parseAlgorithm(m)
	}
	if m.flag("global") {
		l.Engine.Variant |= limiter.Global
	}
	if m.has("burst") {
		l.Engine.Capacity = uint64(m.number("burst", 1))
		if !l.Engine.Algorithm.IsBucket() {
			m.fail(m.line("burst"), "burst needs the algorithm token or leaky")
		}
	}
	if err := l.Engine.Validate(); err != nil {
		m.fail(m.line("burst"), "%v", err)
	}
	return l
}

func parseAlgorithm(m mapping) limiter.Algorithm {
	for a := range limiter.Leases {
		if strings.EqualFold(a.String(), m.text("algorithm")) {
			return a
		}
	}
	m.fail(m.line("algorithm"), "algorithm must be fixed, sliding, log, token or leaky, not %q", m.text("algorithm"))
	return limiter.Fixed
}

func parseMetadata(m mapping) (metadata *structpb.Struct) {
	if !m.has("metadata") {
		return nil
	}
	if err := m.budget.reserveMetadata(m.values["metadata"], 0); err != nil {
		m.fail(m.line("metadata"), "%w", err)
		return nil
	}
	var fields map[string]any
	err := m.values["metadata"].Decode(&fields)
	if err == nil {
		metadata, err = structpb.NewStruct(fields)
	}
	if err != nil {
		m.fail(m.line("metadata"), "metadata must be a mapping that JSON could hold: put dates, and keys that are numbers, in quotes")
	}
	return metadata
}
