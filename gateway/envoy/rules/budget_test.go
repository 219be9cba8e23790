package rules

import (
	"fmt"
	"math"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"
)

// buildFile returns a file with count descriptors. itemFormat takes a descriptor's index.
func buildFile(count int, itemFormat string) []byte {
	text := []byte("domain: d\ndescriptors:\n")
	for i := range count {
		text = fmt.Appendf(text, itemFormat+"\n", i)
	}
	return text
}

// measureHeap returns the number of bytes that the result of build keeps live.
func measureHeap(build func() any) uint64 {
	var before, after runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&before)
	result := build()
	runtime.GC()
	runtime.ReadMemStats(&after)
	runtime.KeepAlive(result)
	return after.HeapAlloc - min(before.HeapAlloc, after.HeapAlloc)
}

func TestBudget_CoversMeasuredHeap(t *testing.T) {
	for name, itemFormat := range map[string]string{
		"block":    "- key: user\n  value: u%d\n  rate_limit:\n    unit: day\n    requests_per_unit: 5",
		"flow":     "- {key: k%d, rate_limit: {unit: day, requests_per_unit: 5}}",
		"nested":   "- {key: k%d, descriptors: [{key: \"*a*\", value: \"*b*\"}]}",
		"metadata": "- {key: k%d, metadata: {a: {b: [1, 2, {c: d}]}}, rate_limit: {unlimited: true}}",
	} {
		text := buildFile(2000, itemFormat)
		treeBytes := measureHeap(func() any {
			var document yaml.Node
			require.NoError(t, yaml.Unmarshal(text, &document))
			return &document
		})
		assert.LessOrEqual(t, treeBytes, estimateParseBytes(text), name)
		l := newLoader(math.MaxUint64)
		setBytes := measureHeap(func() any {
			require.NoError(t, l.add("f.yaml", text))
			return l
		})
		assert.LessOrEqual(t, setBytes, l.budget.usedBytes, name)
		t.Logf("%s: tree %d of %d, set %d of %d", name, treeBytes, estimateParseBytes(text), setBytes, l.budget.usedBytes)
	}
}

func TestBudget_RejectsLargeFilesAndAliasExpansion(t *testing.T) {
	aliases := func(anchored, alias string) []byte {
		aliasItems := buildFile(200, "- {key: k%d, "+alias+"}")[len("domain: d\ndescriptors:\n"):]
		return append(buildFile(1, "- {key: first%d, "+anchored+"}"), aliasItems...)
	}
	for name, text := range map[string][]byte{
		"large":    buildFile(5000, "- {key: k%d}"),
		"metadata": aliases("metadata: &m {a: ["+strings.Repeat("1, ", 200)+"]}", "metadata: *m, rate_limit: {unlimited: true}"),
		"wildcard": aliases(`value: &v "`+strings.Repeat("*", 1000)+`"`, "value: *v"),
	} {
		err := newLoader(1<<20).add("f.yaml", text)
		require.ErrorIs(t, err, ErrMemoryBudget, name)
		assert.Regexp(t, `^f.yaml: .*needs at least .* and 1.0 MiB is available: raise --max-memory`, err, name)
	}
	cyclic := buildFile(1, "- {key: k%d, metadata: &m {a: *m}, rate_limit: {unlimited: true}}")
	assert.ErrorContains(t, newLoader(math.MaxUint64).add("f.yaml", cyclic), "line 3: metadata is nested")
}
