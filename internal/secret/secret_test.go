package secret

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestParseLines(t *testing.T) {
	for text, want := range map[string][]string{
		"one":                              {"one"},
		"\r\n new one \r\n\t\r\nold\r\n\n": {"new one", "old"},
		"\xff\x00\nb\n":                    {"\xff\x00\nb"},
	} {
		got, err := ParseLines(text)
		require.NoError(t, err)
		require.Equal(t, want, got)
	}
	for want, text := range map[string]string{
		"is empty": " \r\n", "over 1024 bytes": "a\n" + strings.Repeat("b", 1025), "more than 16": strings.Repeat("a\n", 17),
	} {
		_, err := ParseLines(text)
		require.ErrorContains(t, err, want)
	}
}

func FuzzParseLines(f *testing.F) {
	f.Add("new\r\n\r\nold\r\n")
	f.Add("\xff\n")
	f.Fuzz(func(t *testing.T, text string) {
		values, err := ParseLines(text)
		set := NewSet(values...)
		require.Equal(t, err != nil, set.Empty())
		require.False(t, set.Accepts(nil))
		for _, value := range values {
			require.True(t, set.Accepts([]byte(value)))
			require.Contains(t, text, value)
		}
	})
}
