//go:build linux

package main

import "fmt"

// metric is what a figure measures, in the table's words.
type metric string

const (
	cpu        metric = "CPU per call"
	rate       metric = "calls per second"
	written    metric = "written to disk"
	resident   metric = "resident memory"
	p99        metric = "p99 latency"
	p999       metric = "p99.9 latency"
	downtime   metric = "time until ready"
	answered   metric = "calls answered"
	batched    metric = "calls per Raft entry"
	unevenness metric = "furthest from an equal share"
	moveTime   metric = "time to move"
	pause      metric = "longest round trip"
)

// sample is what one round found. Times are in seconds and sizes in bytes.
type sample map[metric]float64

func (m metric) format(value float64) string {
	switch {
	case m == rate && value >= 1e6:
		return fmt.Sprintf("%.2fM", value/1e6)
	case m == rate:
		return fmt.Sprintf("%.1fK", value/1e3)
	case m == batched:
		return fmt.Sprintf("%.0f", value)
	case m == unevenness:
		return fmt.Sprintf("%.2f%%", 100*value)
	case m == written:
		return fmt.Sprintf("%.0f B", value)
	case m == resident:
		return fmt.Sprintf("%.1f B", value)
	case value >= 0.9995:
		return fmt.Sprintf("%.2f s", value)
	case value >= 0.9995e-3:
		return fmt.Sprintf("%.3g ms", value*1e3)
	}
	return fmt.Sprintf("%.3g µs", value*1e6)
}

// goal is one line of the table: a metric, and its target if it has one.
type goal struct {
	metric metric
	bound  bound
	value  float64
}

type bound int

const (
	unbounded bound = iota
	// timesBetter is met by value times their rate, or by their cost divided by value.
	timesBetter
	// shareOfTheirs is met by at most value times their cost.
	shareOfTheirs
	// atMost is met by our own figure.
	atMost
)
