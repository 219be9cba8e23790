//go:build linux

package main

import (
	"fmt"
	"math"
	"os"
	"os/exec"
	"slices"
	"time"
)

// measure runs a row's sides in alternating rounds, and returns a result for each of its goals.
func (l *lab) measure(r row) ([]result, error) {
	trials := []trial{r.ours}
	if r.theirs.product != "" && (r.theirs.product != redisServer || !l.noRedis) {
		trials = append(trials, r.theirs)
	}
	if r.ours.method == openLoop && r.ours.gateway == noGateway && l.offered == 0 {
		if err := l.findOfferedRate(); err != nil {
			return nil, err
		}
	}
	l.keepOnly(trials...)
	defer l.keepOnly(slices.DeleteFunc(slices.Clone(trials), func(t trial) bool { return t.spoils })...)
	var sides []*side
	for i, t := range trials {
		s, err := l.side(t, r.name+" "+[]string{"ours", "theirs"}[i])
		if err != nil {
			return nil, err
		}
		defer s.hangUp()
		sides = append(sides, s)
	}
	if l.perf != "" {
		stop, err := l.profile(sides[0].pids())
		if err != nil {
			return nil, err
		}
		defer stop()
	}
	turns, length := r.schedule(l.options)
	for range turns {
		for _, s := range sides {
			found, err := l.round(s, length)
			if err != nil {
				return nil, fmt.Errorf("%s: %w", s.product, err)
			}
			s.samples = append(s.samples, found)
		}
	}
	return l.results(r, sides), nil
}

func (l *lab) side(t trial, label string) (*side, error) {
	s, err := l.subject(t)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", t.product, err)
	}
	label = fmt.Sprintf("%s (%s, pid %s)", label, t.product, commaList(s.pids()))
	return &side{trial: t, subject: s, label: label, traffic: newTraffic(t.calls, l.scaled(t.keys), t.pick, &l.ids)}, nil
}

func (l *lab) results(r row, sides []*side) (results []result) {
	figure := (*side).median
	if r.averages {
		figure = (*side).mean
	}
	for _, g := range r.goals {
		found := result{Row: r.name, Metric: g.metric, Ours: figure(sides[0], g.metric), Conditions: l.conditions}
		if len(sides) > 1 {
			found.Theirs = new(figure(sides[1], g.metric))
		}
		if r.ours.method == openLoop {
			found.Offered = math.Round(sides[0].median(rate))
		}
		results = append(results, found)
	}
	return results
}

func (s *side) median(m metric) float64 {
	var values []float64
	for _, found := range s.samples {
		values = append(values, found[m])
	}
	slices.Sort(values)
	return (values[(len(values)-1)/2] + values[len(values)/2]) / 2
}

// mean gives CPU per call as all the time over all the calls. Other figures have turns of equal weight.
func (s *side) mean(m metric) float64 {
	var sum, weights float64
	for _, found := range s.samples {
		weight := 1.0
		if m == cpu {
			weight = found[answered]
		}
		sum, weights = sum+weight*found[m], weights+weight
	}
	return sum / weights
}

func (l *lab) round(s *side, length time.Duration) (sample, error) {
	switch s.method {
	case openLoop:
		if s.gateway != noGateway {
			return s.gatewayLatency(length)
		}
		return s.latency(l.offered, length)
	case weigh:
		return s.memory()
	case restart:
		return s.downtime()
	case census:
		return s.countShares()
	case move:
		return s.timeMove()
	}
	return s.throughput(length)
}

// findOfferedRate takes half of the most that Redis answers with Lua and no pipelining.
func (l *lab) findOfferedRate() error {
	if l.noRedis {
		l.offered = offeredWithoutRedis
		return nil
	}
	all := rows()
	top := all[slices.IndexFunc(all, func(r row) bool { return r.name == "depth-1" })]
	l.keepOnly(top.ours, top.theirs)
	s, err := l.side(top.theirs, "top rate")
	if err != nil {
		return err
	}
	defer s.hangUp()
	_, length := top.schedule(l.options)
	found, err := s.throughput(length)
	l.offered = math.Round(found[rate] / 2)
	return err
}

// offeredWithoutRedis is about what findOfferedRate finds on a small machine.
const offeredWithoutRedis = 30_000

// profile runs perf record on the processes until stop is called.
func (l *lab) profile(pids []int) (stop func(), err error) {
	perf := exec.Command("perf", "record", "-g", "-o", l.perf, "-p", commaList(pids))
	perf.Stderr = os.Stderr
	return func() {
		_ = perf.Process.Signal(os.Interrupt) // If it has exited, it has said why.
		_ = perf.Wait()                       // It reports the signal.
	}, perf.Start()
}
