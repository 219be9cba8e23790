//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/limitkv/limitkv/internal/slots"
	"github.com/limitkv/limitkv/tests/testbed"
)

// route says where a connection's keys live.
type route int

const (
	// anyKey sends all keys to the first shard, as a plain client does.
	anyKey route = iota
	// toOwner gives each connection the keys of one shard, and that shard's leader, as a cluster client does.
	toOwner
	// toAnother gives it the next shard's leader instead, which must forward every call.
	toAnother
)

func sharded(n int) change  { return func(t *trial) { t.shards, t.cores = n, n*t.nodes } }
func routed(r route) change { return func(t *trial) { t.route = r } }

// shardRows compares four shards with one, and moves keys from one shard to a second.
func shardRows(token trial) []row {
	// Four shards divide 48 connections evenly.
	one := token.with(threeNodes, connections(48))
	four := one.with(sharded(4))
	direct := four.with(routed(toOwner))
	// With as many connections for each shard as one alone has, their Raft entries are as large.
	full := direct.with(connections(4 * one.connections))
	separate := full.with(func(t *trial) { t.separate = true })
	perCall := func(name, against string, theirs trial) row {
		return versus(against, full, theirs).as(name, "Four shards, a cluster client").
			wants(goal{cpu, shareOfTheirs, 1.2}, goal{metric: batched}).longer(16).sliced(3).averaged()
	}
	forwarded := func(name, work string, r route) row {
		return versus("limitkv, a cluster client", four.with(routed(r)), direct).as(name, work).wants(goal{rate, timesBetter, 0.7}).longer(8).sliced(3)
	}
	return []row{
		perCall("shards", "limitkv, one shard, four such at once", separate),
		perCall("shards-alone", "limitkv, one shard with the machine to itself", one),
		versus("", four.with(by(census)), trial{}).as("shards-share", "Four shards' keys").wants(goal{unevenness, atMost, 0.05}),
		forwarded("shards-forward", "Four shards, every call forwarded", toAnother),
		forwarded("shards-plain", "Four shards, a plain client at one node", anyKey),
		versus("", one.with(sharded(2), keys(2*million), connections(10), by(move), spoiling), trial{}).
			as("shards-move", "1M of 2M keys to a second shard").wants(goal{moveTime, atMost, 10}, goal{pause, atMost, 0.1}),
	}
}

// shardedServers are several clusters. The embedded servers are the nodes of all.
type shardedServers struct {
	limitkvServers
	shards []limitkvServers
}

// startShards starts clusters that do not know of each other yet.
func (l *lab) startShards(s setup, home string) (servers, error) {
	var all shardedServers
	for i := range s.shards {
		nodes := l.describeLimitkv(s, filepath.Join(home, strconv.Itoa(i)))
		all.Cluster, all.shards = append(all.Cluster, nodes.Cluster...), append(all.shards, nodes)
	}
	return all, all.Start()
}

func (s shardedServers) endpoint(follower bool) (endpoint, error) {
	return s.shards[0].endpoint(follower)
}

// add makes a shard of a cluster, and waits until it has its share of the slots.
func (s shardedServers) add(shard int) error {
	rdb := s.Cluster[0].Client()
	defer rdb.Close()
	if err := rdb.Do(context.Background(), "RL.SHARD", "ADD", fmt.Sprint("s", shard), s.shards[shard].Cluster[0].PeerAddr).Err(); err != nil {
		return err
	}
	// RL.SHARD STATUS would count the keys each time, and so slow down the move that it watches.
	return testbed.Await(func() error {
		owners, err := s.owners()
		owned := make([]int, len(s.shards))
		for _, owner := range owners {
			owned[owner]++
		}
		if err == nil && slices.Max(owned)-slices.Min(owned[:shard+1]) > 1 {
			err = fmt.Errorf("the shards have %v slots", owned)
		}
		return err
	})
}

// owners returns the index of each slot's shard, from CLUSTER SLOTS.
func (s shardedServers) owners() ([]int, error) {
	rdb := s.Cluster[0].Client()
	defer rdb.Close()
	ranges, err := rdb.ClusterSlots(context.Background()).Result() //nolint:staticcheck // It is what go-redis's own cluster client sends.
	if err != nil {
		return nil, err
	}
	owners := make([]int, slots.Count)
	for _, r := range ranges {
		owner := slices.IndexFunc(s.shards, func(shard limitkvServers) bool { return slices.Contains(shard.Addrs(), r.Nodes[0].Addr) })
		if owner < 0 {
			return nil, fmt.Errorf("slot %d is at %s, which is in no shard", r.Start, r.Nodes[0].Addr)
		}
		for slot := r.Start; slot <= r.End; slot++ {
			owners[slot] = owner
		}
	}
	return owners, nil
}

// countKeys returns how many keys each shard holds. Together they must hold the warm-up's.
func (s *side) countKeys() (counts []float64, err error) {
	var total uint64
	for _, shard := range s.servers.(shardedServers).shards {
		rdb := shard.Cluster[0].Client()
		count, err := rdb.DBSize(context.Background()).Uint64()
		if err := errors.Join(err, rdb.Close()); err != nil {
			return nil, err
		}
		counts, total = append(counts, float64(count)), total+count
	}
	log.Printf("%s: the shards hold %.0f keys", s.label, counts)
	if total != s.traffic.keys {
		return nil, fmt.Errorf("the shards hold %d keys, and should hold %d", total, s.traffic.keys)
	}
	return counts, nil
}

// raftEntries returns how many entries the leaders of limitkv's clusters have applied. It is 0 for other servers.
func (s *side) raftEntries() (total float64, err error) {
	if s.product != limitkv || s.nodes < 2 || s.gateway != noGateway {
		return 0, nil
	}
	clusters := []servers{s.servers}
	if sharded, ok := s.servers.(shardedServers); ok {
		clusters = clusters[:0]
		for _, shard := range sharded.shards {
			clusters = append(clusters, shard)
		}
	}
	for _, cluster := range clusters {
		leader, _, err := cluster.(limitkvServers).Leader()
		if err != nil {
			return 0, err
		}
		info, err := leader.Info()
		applied, parseErr := strconv.ParseFloat(info["raft_applied"], 64)
		if err := errors.Join(err, parseErr); err != nil {
			return 0, err
		}
		total += applied
	}
	return total, nil
}

func (s *side) countShares() (sample, error) {
	counts, err := s.countKeys()
	found := sample{}
	for _, count := range counts {
		found[unevenness] = max(found[unevenness], math.Abs(count*float64(len(counts))/float64(s.traffic.keys)-1))
	}
	return found, err
}

// keysByShard returns the numbers of each shard's keys. Separate clusters all have the first few.
func (s *side) keysByShard() ([][]uint32, error) {
	keysOf := make([][]uint32, s.shards)
	if s.separate {
		for number := range s.traffic.keys / uint64(s.shards) {
			keysOf[0] = append(keysOf[0], uint32(number))
		}
		return slices.Repeat(keysOf[:1], s.shards), nil
	}
	owners, err := s.servers.(shardedServers).owners()
	if err != nil {
		return nil, err
	}
	key := fmt.Appendf(nil, "%s%0*d", userPrefix, digits, 0)
	for number := range s.traffic.keys {
		putDigits(key[len(userPrefix):], number)
		owner := owners[slots.Of(key)]
		keysOf[owner] = append(keysOf[owner], uint32(number))
	}
	return keysOf, nil
}

// connectByShard deals the connections out among the shards.
func (s *side) connectByShard() (callers crowd, err error) {
	all := s.servers.(shardedServers)
	keysOf, err := s.keysByShard()
	if err != nil {
		return nil, err
	}
	for i := range s.connections {
		shard, calls := i%len(all.shards), s.traffic.stream()
		calls.among = keysOf[shard]
		if s.route == toAnother {
			shard = (shard + 1) % len(all.shards)
		}
		to, err := all.shards[shard].endpoint(false)
		if err != nil {
			return callers, err
		}
		next, err := to.rawCaller(calls)
		if err != nil {
			return callers, err
		}
		callers = append(callers, next)
	}
	return callers, nil
}

// watchfulCaller rests before each round trip, and notes the longest.
type watchfulCaller struct {
	caller
	longest time.Duration
}

func (c *watchfulCaller) roundTrip(n int, t *tally) error {
	// Ten connections that send 64 calls then make up to 32,000 a second, about what the latency rows offer.
	time.Sleep(20 * time.Millisecond)
	began := time.Now()
	err := c.caller.roundTrip(n, t)
	c.longest = max(c.longest, time.Since(began))
	return err
}

// timeMove adds the second shard while the callers go on.
func (s *side) timeMove() (sample, error) {
	if err := s.dialIn(); err != nil {
		return nil, err
	}
	var watchers crowd
	for _, c := range s.callers {
		watchers = append(watchers, &watchfulCaller{caller: c})
	}
	moving, moved := context.WithCancel(context.Background())
	var calling errgroup.Group
	calling.Go(func() error {
		_, err := watchers.run(func() int {
			if moving.Err() != nil {
				return 0
			}
			return s.depth
		}, 2*testbed.Patience)
		return err
	})
	began := time.Now()
	err := s.servers.(shardedServers).add(1)
	found := sample{moveTime: time.Since(began).Seconds()}
	moved()
	if err := errors.Join(err, calling.Wait()); err != nil {
		return nil, err
	}
	for _, c := range watchers {
		found[pause] = max(found[pause], c.(*watchfulCaller).longest.Seconds())
	}
	log.Printf("%s: moved in %s, longest round trip %s", s.label, moveTime.format(found[moveTime]), pause.format(found[pause]))
	_, err = s.countKeys()
	return found, err
}
