//go:build linux

package main

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
)

// result is the medians of one metric of one row.
type result struct {
	Row    string   `json:"row"`
	Metric metric   `json:"metric"`
	Ours   float64  `json:"ours"`
	Theirs *float64 `json:"theirs,omitempty"`
	// Offered is an open loop's calls per second.
	Offered    float64 `json:"offered,omitempty"`
	Conditions string  `json:"conditions"`
}

// entry is a result beside its declaration.
type entry struct {
	result
	row  row
	goal goal
}

// entries puts results in the order of the rows, and drops those that are no longer declared.
func entries(results []result) (all []entry) {
	for _, r := range rows() {
		for _, g := range r.goals {
			if i := slices.IndexFunc(results, func(x result) bool { return x.Row == r.name && x.Metric == g.metric }); i >= 0 {
				all = append(all, entry{results[i], r, g})
			}
		}
	}
	return all
}

// advantage is how many times better our figure is, if the two can be compared.
func (e entry) advantage() (float64, bool) {
	switch {
	case e.Theirs == nil || e.goal.bound == atMost || e.Ours <= 0 || *e.Theirs <= 0:
		return 0, false
	case e.Metric == rate || e.Metric == batched:
		return e.Ours / *e.Theirs, true
	}
	return *e.Theirs / e.Ours, true
}

// needed is the advantage that meets the target, or 0.
func (g goal) needed() float64 {
	switch g.bound {
	case timesBetter:
		return g.value
	case shareOfTheirs:
		return 1 / g.value
	}
	return 0
}

// verdict is empty if there is no target, or nothing to judge it by.
func (e entry) verdict() string {
	advantage, compared := e.advantage()
	switch {
	case e.goal.bound == atMost && e.Ours <= e.goal.value, compared && e.goal.bound != unbounded && advantage >= e.goal.needed():
		return "met"
	case e.goal.bound == atMost, compared && e.goal.bound != unbounded:
		return "missed"
	}
	return ""
}

func (e entry) target() string {
	switch e.goal.bound {
	case timesBetter:
		return times(e.goal.value)
	case shareOfTheirs:
		return fmt.Sprintf("%s (cost ≤ %s)", times(e.goal.needed()), times(e.goal.value))
	case atMost:
		return "≤ " + e.Metric.format(e.goal.value)
	}
	return ""
}

// times rounds down, so that a near miss never reads as its target.
func times(ratio float64) string {
	scale := 100.0
	if ratio >= 10 {
		scale = 10
	}
	return strconv.FormatFloat(math.Floor(ratio*scale+1e-9)/scale, 'f', -1, 64) + "x"
}

func (e entry) work() string {
	if e.Offered > 0 {
		return fmt.Sprintf("%s (%s/s)", e.row.work, rate.format(e.Offered))
	}
	return e.row.work
}

// table is Markdown that also lines up in a terminal.
func table(results []result) string {
	var text strings.Builder
	var conditions []string
	rowsUnder := map[string][]string{}
	columns := tabwriter.NewWriter(&text, 0, 0, 1, ' ', 0)
	line := func(cells ...string) { fmt.Fprintf(columns, "| %s\t|\n", strings.Join(cells, "\t| ")) }
	line("row", "work", "figure", "limitkv", "against", "theirs", "advantage", "target", "")
	line("---", "---", "---", "---:", "---", "---:", "---:", "---", "---")
	for _, e := range entries(results) {
		var against, theirs, ratio string
		if e.Theirs != nil {
			against, theirs = e.row.against, e.Metric.format(*e.Theirs)
		}
		if advantage, ok := e.advantage(); ok {
			ratio = times(advantage)
		}
		line(e.Row, e.work(), string(e.Metric), e.Metric.format(e.Ours), against, theirs, ratio, e.target(), e.verdict())
		if rowsUnder[e.Conditions] == nil {
			conditions = append(conditions, e.Conditions)
		}
		rowsUnder[e.Conditions] = append(rowsUnder[e.Conditions], e.Row)
	}
	_ = columns.Flush() // A strings.Builder takes everything.

	slices.SortStableFunc(conditions, func(a, b string) int { return len(rowsUnder[b]) - len(rowsUnder[a]) })
	for i, c := range conditions {
		if i == 0 {
			fmt.Fprintf(&text, "\nMeasured on %s.\n", c)
		} else {
			fmt.Fprintf(&text, "\nExcept %s: %s.\n", strings.Join(slices.Compact(rowsUnder[c]), ", "), c)
		}
	}
	return text.String()
}
