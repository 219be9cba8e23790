package rules

import (
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/limitkv/limitkv/engine/limiter"
)

func parse(text string) (*Set, error) {
	l := newLoader(math.MaxUint64)
	return l.set, l.add("f.yaml", []byte(text))
}

func domainOf(t testing.TB, text string) *Domain {
	set, err := parse(text)
	require.NoError(t, err)
	return set.Domain([]byte("d"))
}

func entries(keysAndValues ...string) (all []Entry) {
	for i := 0; i < len(keysAndValues); i += 2 {
		all = append(all, Entry{[]byte(keysAndValues[i]), []byte(keysAndValues[i+1])})
	}
	return all
}

const tree = `
domain: d
descriptors:
  - {key: path, rate_limit: &one {unit: second, requests_per_unit: 1}}
  - {key: path, value: "/a*", rate_limit: *one}
  - {key: path, value: "/ab*", rate_limit: *one}
  - {key: path, value: /abc, rate_limit: *one}
  - {key: path, value: "*.x*.x", rate_limit: *one}
  - key: path
    value: "/files/*"
    share_threshold: true
    descriptors:
      - {key: user, rate_limit: *one, detailed_metric: true}
  - key: plan
    value_to_metric: true
    descriptors:
      - {key: user, rate_limit: *one}
  - key: plan
    value: pro
    descriptors:
      - {key: team, rate_limit: *one}
  - {key: a_b, rate_limit: *one}
  - {key: a, value: b, rate_limit: {<<: *one, unit: DAY}}
  - {key: tier, rate_limit: *one}
  - {key: tier_gold, rate_limit: *one}
  - {key: "tier_trial*", rate_limit: *one}
  - {key: "x-*", rate_limit: *one}
  - {key: "y-*", value: "on", rate_limit: *one}
  - {key: code, value: 404, rate_limit: *one}
  - {key: code, value: 1.50, rate_limit: *one}
`

func TestMatching(t *testing.T) {
	d := domainOf(t, tree)
	for _, c := range []struct{ descriptor, label, key, detailed string }{
		{"path /abc", "path=/abc", "path=/abc", ""},
		{"path /abd", "path=/a*", "path=/abd", ""},
		{"path /a", "path=/a*", "path=/a", ""},
		{"path /a*", "path=/a*", "path=/a%2A", ""},
		{"path 1.x2.x", "path=*.x*.x", "path=1.x2.x", ""},
		{"path 1.x", "path", "path=1.x", ""},
		{"path ", "path", "path=", ""},
		{"path {a}:b=c%", "path", "path=%7Ba%7D%3Ab%3Dc%25", ""},
		{"path /files/1 user é", "path=/files/*:user", "path=/files/*:user=é", "path=/files/*:user=%C3%A9"},
		{"plan free user u", "plan:user", "plan=free:user=u", "plan=free:user"},
		{"a b", "a=b", "a=b", ""},
		{"a_b ", "a_b", "a_b=", ""},
		{"tier gold", "tier_gold", "tier=gold", ""},
		{"tier_gold v", "tier_gold", "tier_gold=v", ""},
		{"tier trial7", "tier_trial%2A", "tier=trial7", ""},
		{"tier silver", "tier", "tier=silver", ""},
		{"x-user u", "x-%2A", "x-user=u", ""},
		{"y-flag on", "y-%2A=on", "y-flag=on", ""},
		{descriptor: "y-flag off"},
		{"code 404", "code=404", "code=404", ""},
		{"code 1.50", "code=1.50", "code=1.50", ""},
		{descriptor: "path /files/1"},
		{descriptor: "path /abc user u"},
		{descriptor: "plan pro user u"},
		{descriptor: "user u"},
		{descriptor: "a c"},
	} {
		descriptor := entries(strings.Split(c.descriptor, " ")...)
		rule := d.Match(descriptor)
		if c.label == "" {
			assert.Nil(t, rule, c.descriptor)
			continue
		}
		require.NotNil(t, rule, c.descriptor)
		assert.Equal(t, c.label, rule.Label)
		assert.Equal(t, "envoy:d:"+c.key, string(d.AppendKey(nil, rule, descriptor)))
		if assert.Equal(t, c.detailed != "", rule.Detailed, c.descriptor) && rule.Detailed {
			assert.Equal(t, c.detailed, string(rule.AppendDetailedLabel(nil, descriptor)))
		}
	}
	assert.Nil(t, d.Match(nil))
}

func TestLimits(t *testing.T) {
	fixed := func(window limiter.Micros) limiter.Rule { return limiter.Rule{Window: window, Limit: 7, Capacity: 7} }
	for text, want := range map[string]limiter.Rule{
		"unit: Second":                      fixed(limiter.Second),
		"unit: minute, unit_multiplier: 10": fixed(10 * limiter.Minute),
		"unit: hour":                        fixed(limiter.Hour),
		"unit: week":                        fixed(7 * limiter.Day),
		"unit: month":                       fixed(30 * limiter.Day),
		"unit: YEAR":                        fixed(365 * limiter.Day),
		"unit: day, algorithm: Token, burst: 2, global: yes": {
			Algorithm: limiter.Token, Variant: limiter.Global, Window: limiter.Day, Limit: 7, Capacity: 2,
		},
	} {
		d := domainOf(t, "{domain: d, descriptors: [{key: k, rate_limit: {requests_per_unit: 7, "+text+"}}]}")
		assert.Equal(t, want, d.Match(entries("k", "v")).Engine, text)
	}
}

func TestErrorsNameTheFileAndTheLine(t *testing.T) {
	const item, limit = "domain: d\ndescriptors:\n- key: k\n", "domain: d\ndescriptors:\n- key: k\n  rate_limit:\n    unit: day\n"
	for text, want := range map[string]string{
		"# nothing":                           "1: the file is empty",
		"descriptors: []":                     "1: the file needs a domain",
		"```yaml\n" + item:                    "1: found character that cannot start any token: indent",
		item + "# caf\xe9\n\n":                "4: invalid",
		item + "  value: *.png\n":             "4: did not find",
		item + "  value: *png\n\n":            "4: unknown anchor",
		"- domain: d":                         "1: the file must be a mapping",
		"domain: d\ndomain: e":                `2: mapping key "domain" already defined`,
		"domain: d\ndescriptors:\n\t- key: k": "3: found character that cannot start",
		"domain: d\ndescriptors:\n  key: k":   "2: descriptors must be a list",
		item + "- value: v":                   "4: a descriptor needs a key",
		item + "- key: k":                     "4: this list already has",
		item + "  value: [v]":                 "4: value must be text",
		item + "  ratelimit:\n    unit: day":  `4: unknown key "ratelimit"`,
		item + "  burst: 3":                   `4: unknown key "burst"`,
		item + "  share_threshold: true":      "4: share_threshold needs",
		item + "  rate_limit: {unit: days}":   "4: unit must be",
		limit + "  shadow_mode: maybe":        "6: shadow_mode must be true or false",
		limit + "  metadata: [1]":             "6: metadata must be",
		limit + "    unlimited: true":         "5: an unlimited rate_limit",
		limit + "    requests_per_unit: -1":   "6: requests_per_unit must be",
		limit + "    requests_per_unit: 1.5":  "6: requests_per_unit must be",
		limit + "    unit_multiplier: 367":    "6: unit_multiplier makes",
		limit + "    algorithm: leases":       "6: algorithm must be",
		limit + "    burst: 5":                "6: burst needs",

		limit + "    burst: 999999\n    algorithm: token\n    requests_per_unit: 1": "6: the burst is too large",
		limit + "    name: a\n    replaces: [{name: a}]":                            "7: an item of replaces",
		"domain: d\ndescriptors: &again\n- {key: k, descriptors: *again}":           "3: there may be",
	} {
		_, err := parse(text)
		assert.ErrorContains(t, err, "f.yaml: line "+want, text)
	}
}

func TestWhatTheOtherServiceIgnoresIsAWarning(t *testing.T) {
	set, err := parse("domain: d\ndescriptors:\n- key: k\n  rate_limit:\n    unit: day\n    shadow_mode: true\n---\ndomain: e\n")
	require.NoError(t, err)
	assert.False(t, set.Domain([]byte("d")).Match(entries("k", "v")).Shadow)
	assert.ElementsMatch(t, []string{
		"f.yaml: line 5: a rate_limit without requests_per_unit denies every request",
		"f.yaml: line 6: shadow_mode has no effect in a rate_limit",
		"f.yaml: line 7: only a file's first document is read: give each domain its own file",
	}, set.Warnings)
}

func TestFilesLoadAsEditorsSaveThem(t *testing.T) {
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(tree)
	require.NoError(t, err)
	for _, text := range []string{wide, "\ufeff" + tree, strings.ReplaceAll(tree, "\n", " \r\n"), "---" + tree + "---\n"} {
		set, err := parse(text)
		require.NoError(t, err)
		assert.Empty(t, set.Warnings)
		assert.Equal(t, "plan:user", set.Domain([]byte("d")).Match(entries("plan", "free", "user", "u")).Label)
	}
}

func TestDirectories(t *testing.T) {
	dir := t.TempDir()
	_, err := Load(dir, math.MaxUint64)
	require.ErrorContains(t, err, "has no file of rules")
	for name, text := range map[string]string{"a.yaml": "domain: a", "b": "domain: b", "a.yaml~": "domain: a", ".a.yaml.swp": "\x00"} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	set, err := Load(dir, math.MaxUint64)
	require.NoError(t, err)
	assert.Len(t, set.domains, 2)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "c.yml"), []byte("\ndomain: a"), 0o600))
	_, err = Load(dir, math.MaxUint64)
	assert.Regexp(t, `c.yml: line 2: the domain "a" is also in .*a.yaml`, err)
}

func FuzzParse(f *testing.F) {
	f.Add(tree)
	f.Add("domain: d\ndescriptors:\n- {key: k, metadata: {a: [1, {b: c}]}, rate_limit: {unlimited: true, name: n, replaces: [{name: m}]}}\n---\n")
	f.Add("domain: d\ndescriptors:\n- {key: k, rate_limit: {unit: day, requests_per_unit: 1, algorithm: leaky, burst: 9, unit_multiplier: 3}}")
	f.Fuzz(checkParse)
}

func TestDamagedFilesLoadOrNameALine(t *testing.T) {
	const marks = "*&:-{}[],<!#\"\t\n 0a\xff"
	random := rand.New(rand.NewPCG(1, 1))
	for range 500 {
		text := []byte(tree)
		text[random.IntN(len(text))] = marks[random.IntN(len(marks))]
		checkParse(t, string(text))
	}
}

func checkParse(t *testing.T, text string) {
	set, err := parse(text)
	if err != nil {
		require.ErrorContains(t, err, "f.yaml: line ")
		return
	}
	for i, rule := range set.Rules[1:] {
		require.Equal(t, i+1, rule.Index)
		require.True(t, utf8.ValidString(rule.Domain+rule.Label+rule.Name))
		if !rule.Unlimited {
			require.NoError(t, rule.Engine.Validate())
		}
	}
}

// Each text is one descriptor, with a space between its keys and values. A tilde stands for a long run of letters.
func FuzzKeysAreOneToOne(f *testing.F) {
	for _, pair := range [][2]string{
		{"a b_c", "a_b c"}, {"a b:c=d", "a b c d"}, {"a=b c", "a b=c"}, {"a :", "a %3A"}, {"a ~~~1", "a ~~~2"},
		{"a ~~ b ~~ c ~~ d ~~ e ~~ f 1", "a ~~ b ~~ c ~~ d ~~ e ~~ f 2"}, {"a {b}", "a {b}"},
	} {
		f.Add(pair[0], pair[1])
	}
	d := domainOf(f, "domain: d")
	f.Fuzz(func(t *testing.T, first, second string) {
		var descriptors, keys [2]string
		for i, text := range []string{first, second} {
			words := strings.Split(strings.ReplaceAll(text, "~", strings.Repeat("x", 120)), " ")
			words = words[:len(words)/2*2]
			descriptors[i], keys[i] = fmt.Sprintf("%q", words), string(d.AppendKey(nil, d.Override, entries(words...)))
			require.LessOrEqual(t, len(keys[i]), limiter.MaxKeyBytes)
			require.False(t, strings.ContainsAny(keys[i], "{}*"))
		}
		require.Equal(t, descriptors[0] == descriptors[1], keys[0] == keys[1], keys)
	})
}

func FuzzWildcardsAgreeWithRegexp(f *testing.F) {
	f.Add("a*a", "a")
	f.Add("*ab*b", "abab")
	f.Add("a**b*", "acbc")
	f.Fuzz(func(t *testing.T, pattern, value string) {
		if !strings.Contains(pattern, "*") || !utf8.ValidString(pattern) || !utf8.ValidString(value) {
			return
		}
		var pieces [][]byte
		for piece := range strings.SplitSeq(pattern, "*") {
			pieces = append(pieces, []byte(piece))
		}
		expression := regexp.MustCompile("(?s)^" + strings.ReplaceAll(regexp.QuoteMeta(pattern), `\*`, ".*") + "$")
		require.Equal(t, expression.MatchString(value), fits([]byte(value), pieces))
	})
}
