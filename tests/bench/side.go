//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"slices"
	"time"
)

// side is a trial that is ready for its rounds.
type side struct {
	trial
	*subject
	label   string
	traffic *traffic
	samples []sample
	// callers stay connected to one endpoint from round to round.
	callers crowd
	to      endpoint
}

// percentile returns the least of the sorted values that perMille thousandths do not exceed.
func percentile(sorted []float64, perMille int) float64 {
	return sorted[(len(sorted)*perMille+999)/1000-1]
}

// dialIn connects if need be, and gives each new connection one round trip, so that no round
// pays for handshakes and buffers.
func (s *side) dialIn() error {
	to, err := s.endpoint(s.atFollower)
	if err != nil || s.callers != nil && to == s.to {
		return err
	}
	s.hangUp()
	switch {
	case s.route != anyKey:
		s.callers, err = s.connectByShard()
	case s.gateway != noGateway:
		s.callers, err = s.connectToGateway(to)
	default:
		s.callers, err = connect(s.client, to, s.traffic, s.connections)
	}
	if err != nil {
		return err
	}
	s.to = to
	if err := s.callers.runCalls(s.connections*s.depth, s.depth); err != nil {
		return err
	}
	_, err = s.settle()
	return err
}

func (s *side) hangUp() {
	s.callers.close()
	s.callers = nil
}

func (s *side) takeTurn(length time.Duration) (tally, time.Duration, error) {
	if s.method != counted {
		return s.callers.runFor(length, s.depth)
	}
	calls, began := int(s.traffic.keys)*countedPasses/countedTurns, time.Now()
	err := s.callers.runCalls(calls, s.depth)
	return tally{calls: calls}, time.Since(began), err
}

func (s *side) throughput(length time.Duration) (sample, error) {
	if err := s.dialIn(); err != nil {
		return nil, err
	}
	entriesBefore, err := s.raftEntries()
	if err != nil {
		return nil, err
	}
	before, serverErr := usageOf(s.pids()...)
	loadBefore, loadErr := usageOf(os.Getpid())
	if err := errors.Join(serverErr, loadErr); err != nil {
		return nil, err
	}
	t, took, err := s.takeTurn(length)
	if err != nil {
		return nil, err
	}
	loadAfter, loadErr := usageOf(os.Getpid())
	after, serverErr := s.settle()
	calls, spent := float64(t.calls), (after.cpu - before.cpu).Seconds()
	found := sample{answered: calls, cpu: spent / calls, rate: calls / took.Seconds(), written: after.written - before.written}
	entriesAfter, entriesErr := s.raftEntries()
	if entries := entriesAfter - entriesBefore; entries > 0 {
		found[batched] = calls / entries
	}
	log.Printf("%s: %s a call, %s/s, server %.0f%% busy, load %.0f%% busy, %.0f B a call to disk", s.label, cpu.format(found[cpu]), rate.format(found[rate]),
		100*spent/took.Seconds(), 100*(loadAfter.cpu-loadBefore.cpu).Seconds()/took.Seconds(), found[written]/calls)
	return found, errors.Join(serverErr, loadErr, entriesErr)
}

func (s *side) latency(perSecond float64, length time.Duration) (sample, error) {
	to, err := s.endpoint(s.atFollower)
	if err != nil {
		return nil, err
	}
	p, err := newPacer(to, s.traffic, s.connections)
	if err != nil {
		return nil, err
	}
	defer p.close()
	aside := "PING"
	if s.snapshots {
		aside = s.snapshotCommand()
	}
	latencies, err := p.run(perSecond, length, aside)
	if err != nil {
		return nil, err
	}
	slices.Sort(latencies)
	found := sample{p99: percentile(latencies, 990), p999: percentile(latencies, 999), rate: perSecond}
	log.Printf("%s: at %s/s, p50 %s, p99 %s, p99.9 %s, worst %s", s.label, rate.format(perSecond),
		p99.format(percentile(latencies, 500)), p99.format(found[p99]), p99.format(found[p999]), p99.format(percentile(latencies, 1000)))
	_, err = s.settle()
	return found, err
}

func (s *side) memory() (sample, error) {
	full, err := s.rest()
	found := sample{resident: (full.resident-s.empty.resident)/float64(int(s.traffic.keys)*s.passes) - float64(s.keyBytes)}
	log.Printf("%s: %s each, %.1f MiB empty, %.1f MiB full", s.label, resident.format(found[resident]), s.empty.resident/(1<<20), full.resident/(1<<20))
	return found, err
}

// downtime kills a server in the middle of its log, as a crash would.
func (s *side) downtime() (sample, error) {
	nodes := s.servers.(limitkvServers)
	if _, err := s.throughput(time.Second); err != nil {
		return nil, err
	}
	s.hangUp()
	nodes.Kill()
	began := time.Now()
	if err := nodes.Start(); err != nil {
		return nil, err
	}
	found := sample{downtime: time.Since(began).Seconds()}
	log.Printf("%s: ready after %s", s.label, downtime.format(found[downtime]))
	rdb := nodes.Cluster[0].Client()
	defer rdb.Close()
	keys, err := rdb.DBSize(context.Background()).Uint64()
	if err == nil && keys != s.traffic.keys {
		err = fmt.Errorf("%d of %d keys came back", keys, s.traffic.keys)
	}
	return found, err
}
