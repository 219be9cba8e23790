//go:build linux

package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const (
	beginMarker = "<!-- results: written by go run ./tests/bench -write -->\n"
	endMarker   = "<!-- end of results -->\n"
)

// page is the performance page. Its results are kept beside it as JSON, so that a run of
// some rows can write the table and the chart of all.
type page struct {
	// stem is the path without .md.
	stem          string
	before, after string
	results       []result
}

func openPage(path string) (*page, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	before, rest, _ := strings.Cut(string(text), beginMarker)
	_, after, found := strings.Cut(rest, endMarker)
	if !found {
		return nil, fmt.Errorf("%s needs the lines %q and %q", path, beginMarker, endMarker)
	}
	p := &page{stem: strings.TrimSuffix(path, filepath.Ext(path)), before: before, after: after}
	stored, err := os.ReadFile(p.stem + ".json")
	if errors.Is(err, fs.ErrNotExist) {
		return p, nil
	} else if err != nil {
		return nil, err
	}
	return p, json.Unmarshal(stored, &p.results)
}

// publish replaces the rows that ran. One that failed loses its old figures.
func publish(path string, ran []row, results []result) error {
	p, err := openPage(path)
	if err != nil {
		return err
	}
	others := slices.DeleteFunc(p.results, func(old result) bool {
		return slices.ContainsFunc(ran, func(r row) bool { return r.name == old.Row })
	})
	all := entries(append(others, results...))
	merged := make([]result, len(all))
	for i, e := range all {
		merged[i] = e.result
	}
	stored, err := json.MarshalIndent(merged, "", "  ")
	if err != nil {
		return err
	}
	picture := fmt.Sprintf("![limitkv's advantage in each row of the table](%s.svg)\n", filepath.Base(p.stem))
	text := strings.Join([]string{p.before + beginMarker, table(merged), picture, endMarker + p.after}, "\n")
	return errors.Join(
		os.WriteFile(p.stem+".json", append(stored, '\n'), 0o644),
		os.WriteFile(p.stem+".svg", []byte(chart(all)), 0o644),
		os.WriteFile(path, []byte(text), 0o644))
}
