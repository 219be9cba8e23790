//go:build linux

package main

import (
	"encoding/xml"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestPercentilesAreByNearestRank(t *testing.T) {
	sorted := make([]float64, 2000)
	for i := range sorted {
		sorted[i] = float64(i + 1)
	}
	assert.InDelta(t, 1980, percentile(sorted, 990), 0)
	assert.InDelta(t, 1998, percentile(sorted, 999), 0)
	assert.InDelta(t, 10, percentile(sorted[:10], 990), 0)
	assert.InDelta(t, 1, percentile(sorted[:1], 500), 0)
}

func TestMedian(t *testing.T) {
	s := side{samples: []sample{{cpu: 9}, {cpu: 1}, {cpu: 2}}}
	assert.InDelta(t, 2, s.median(cpu), 0)
	s.samples = append(s.samples, sample{cpu: 4})
	assert.InDelta(t, 3, s.median(cpu), 0)
}

func TestMeanCPUIsAllTimeOverAllCalls(t *testing.T) {
	s := side{samples: []sample{{cpu: 9, answered: 1, rate: 1}, {cpu: 1, answered: 3, rate: 3}}}
	assert.InDelta(t, 3, s.mean(cpu), 0)
	assert.InDelta(t, 2, s.mean(rate), 0)
}

func TestEachHeadlineIsComparedWithABaselineOnlyIfThereIsOne(t *testing.T) {
	_, err := options{rows: "^baseline-", rounds: 1, duration: 1, scale: 1}.selected()
	require.ErrorContains(t, err, "matches nothing")
	compared, err := options{rows: "^baseline-", baseline: "other", rounds: 1, duration: 1, scale: 1}.selected()
	require.NoError(t, err)
	require.Len(t, compared, len(headlines))
	for _, r := range compared {
		assert.Equal(t, baseline, r.theirs.product)
		assert.Equal(t, r.ours.load, r.theirs.load)
	}
}

func TestVerdicts(t *testing.T) {
	for _, c := range []struct {
		goal   goal
		ours   float64
		theirs *float64
		want   string
	}{
		{goal{cpu, timesBetter, 15}, 1, new(15.0), "met"},
		{goal{cpu, timesBetter, 15}, 1, new(14.9), "missed"},
		{goal{cpu, timesBetter, 15}, 1, nil, ""},
		{goal{rate, timesBetter, 0.7}, 71, new(100.0), "met"},
		{goal{rate, timesBetter, 0.7}, 69, new(100.0), "missed"},
		{goal{resident, shareOfTheirs, 0.6}, 59, new(100.0), "met"},
		{goal{resident, shareOfTheirs, 0.6}, 61, new(100.0), "missed"},
		{goal{written, atMost, 0}, 0, new(0.0), "met"},
		{goal{written, atMost, 0}, 4096, nil, "missed"},
		{goal{metric: cpu}, 2, new(1.0), ""},
	} {
		e := entry{result: result{Metric: c.goal.metric, Ours: c.ours, Theirs: c.theirs}, goal: c.goal}
		assert.Equal(t, c.want, e.verdict(), "%v with %v", c.goal, c.ours)
	}
}

func TestARunReplacesOnlyItsOwnRows(t *testing.T) {
	path := filepath.Join(t.TempDir(), "page.md")
	require.NoError(t, os.WriteFile(path, []byte("above\n"+beginMarker+endMarker+"below\n"), 0o600))
	measured := func(row string, ours float64, conditions string) result {
		return result{Row: row, Metric: cpu, Ours: ours, Theirs: new(8e-6), Conditions: conditions}
	}
	require.NoError(t, publish(path, rows(), []result{
		measured("base", 1e-6, "old box"), measured("peek", 16e-6, "old box"), measured("zipf", 3e-6, "old box"), measured("tls", 5e-6, "old box"),
	}))
	require.NoError(t, publish(path, []row{{name: "base"}, {name: "tls"}}, []result{measured("base", 2e-6, "new box")}))

	stored, err := os.ReadFile(path)
	require.NoError(t, err)
	text := strings.Join(strings.Fields(string(stored)), " ")
	assert.Regexp(t, `^above .* 2 µs \| Lua \| 8 µs \| 4x \| 15x \| missed .* 16 µs .* 0.5x .* Measured on old box. Except base: new box. .* below$`, text)
	assert.NotContains(t, text, "tls", "a row that failed has no figure")

	picture, err := os.ReadFile(strings.TrimSuffix(path, "md") + "svg")
	require.NoError(t, err)
	var drawn struct {
		Texts []string `xml:"text"`
	}
	require.NoError(t, xml.Unmarshal(picture, &drawn))
	assert.Contains(t, drawn.Texts, "RL.PEEK: CPU per call, against Lua", "a loss is drawn too")
}

func TestThePerformancePageHasItsMarkers(t *testing.T) {
	_, err := openPage("../../docs/performance.md")
	assert.NoError(t, err)
}
