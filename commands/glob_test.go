package commands

import (
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestGlob_MatchesAsRedis(t *testing.T) {
	for _, test := range []struct {
		pattern, name string
		expected      bool
	}{
		{"a[+-9]b", "a/b", true}, {"a[^+-9]b", "a/b", false}, {"a[/-9]b", "a5b", true}, {"a?b", "a/b", true}, {"*", "a/b", true},
		{"[z-a]", "m", true}, {"[!a]", "!", true}, {"[!a]", "b", false}, {"[]", "]", false}, {"[^]", "x", true},
		{`[\]]`, "]", true}, {"[-a]", "-", true}, {"[a-]", "^", true}, {"[a-]", "-", false}, {"[ab", "b", true}, {"a[", "a[", false},
		{`a\`, `a\`, true}, {`\*`, "*", true}, {`\*`, "a", false}, {"?", "é", false}, {"??", "é", true}, {"[\x80-\xff]", "\xc3", true},
		{"a*b*c", "abxbxc", true}, {"a*b*c", "abxbx", false}, {"a**", "a", true}, {"", "a", false}, {"*", "", true},
		{strings.Repeat("a*", 500) + "b", strings.Repeat("a", 1024), false},
	} {
		assert.Equal(t, test.expected, matchGlob(test.pattern, test.name), "pattern %q, name %q", test.pattern, test.name)
	}
	_, err := compileGlob(strings.Repeat("a", maxPatternBytes+1))
	require.ErrorContains(t, err, "the maximum is 1024")
}

func FuzzGlob(f *testing.F) {
	f.Add("a*b?c*", "axbbxc")
	f.Add(`[^a-\`, "b")
	isSimple := regexp.MustCompile(`^[a-z*?]{0,200}$`)
	f.Fuzz(func(t *testing.T, pattern, name string) {
		matched := matchGlob(pattern, name)
		if isSimple.MatchString(pattern + name) {
			expression := "^" + strings.NewReplacer("*", ".*", "?", ".").Replace(pattern) + "$"
			require.Equal(t, regexp.MustCompile(expression).MatchString(name), matched)
		}
	})
}
