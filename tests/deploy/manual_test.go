package deploy

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// filesEndingIn returns the repository's files with a suffix, by their paths from its top.
func filesEndingIn(t *testing.T, suffix string) map[string]string {
	files := map[string]string{}
	require.NoError(t, fs.WalkDir(os.DirFS("../.."), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && (entry.Name() == "node_modules" || entry.Name() == ".git") {
			return fs.SkipDir
		}
		if err == nil && strings.HasSuffix(name, suffix) {
			files[name] = read(t, name)
		}
		return err
	}))
	return files
}

func TestTheManualNamesOnlyTestsThatExist(t *testing.T) {
	var tests, named []string
	for _, code := range filesEndingIn(t, "_test.go") {
		tests = append(tests, find(`(?m)^func ((?:Test|Fuzz)\w+)`, code)...)
	}
	for _, page := range filesEndingIn(t, ".md") {
		named = append(named, find("`((?:Test|Fuzz)[A-Z]\\w+)`", page)...)
	}
	require.NotEmpty(t, named)
	for _, name := range named {
		assert.True(t, slices.Contains(tests, name), name)
	}
}

func TestTheManualsLinksLeadSomewhere(t *testing.T) {
	pages, dropped := filesEndingIn(t, ".md"), regexp.MustCompile(`[^\w -]`)
	for name, page := range pages {
		for _, link := range find(`\]\(([^):]+)\)`, page) {
			file, anchor, _ := strings.Cut(link, "#")
			target := name
			if file != "" {
				target = path.Join(path.Dir(name), file)
			}
			_, err := os.Stat(path.Join("../..", target))
			require.NoError(t, err, "%s links to %s", name, link)
			anchors := []string{""}
			for _, heading := range find(`(?m)^#+ (.*)`, pages[target]) {
				anchors = append(anchors, strings.ReplaceAll(strings.ToLower(dropped.ReplaceAllString(heading, "")), " ", "-"))
			}
			assert.Contains(t, anchors, anchor, "%s links to %s", name, link)
		}
	}
}
