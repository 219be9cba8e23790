//go:build linux

package main

import (
	"slices"
	"time"
)

// row compares two trials.
type row struct {
	// name is for -rows. work and against are the table's words for ours and theirs.
	name, work, against string
	ours, theirs        trial
	goals               []goal
	// stretch multiplies the length of a round, where background work must show in each.
	stretch int
	// slices cuts each round in so many. The sides then take turns faster than a shared
	// machine changes its speed. A slice must still take in the row's background work.
	slices int
	// averages takes the mean of the slices and not their median, so that background work counts
	// though only some slices have it.
	averages bool
}

// headlines are the rows that sum up the benchmark. They get the most time.
var headlines = []string{"base", "depth-1", "increx", "cluster", "cluster-depth-1", "rss"}

// schedule returns how many turns each side gets, and how long one is.
func (r row) schedule(o options) (turns int, length time.Duration) {
	rounds, unit := o.rounds, o.duration
	if !slices.Contains(headlines, r.name) {
		rounds, unit = (rounds+1)/2, unit/2
	}
	perRound := max(r.slices, 1)
	switch r.ours.method {
	case weigh, census, move:
		return 1, 0
	case counted:
		return countedTurns, 0
	}
	return rounds * perRound, unit * time.Duration(max(r.stretch, 1)) / time.Duration(perRound)
}

// trial is one side of a row: servers, what they hold, and what is asked of them.
type trial struct {
	setup
	data
	load
}

// setup says which servers run. The zero value is no server: the row has one side.
type setup struct {
	product    product
	durability durability
	nodes      int
	// shards is how many clusters of that many nodes run. It is 0 for a single one.
	shards int
	// separate leaves them as clusters that know nothing of each other, each with its share of the keys.
	separate bool
	// cores is for all the nodes together.
	cores int
	// oneThread keeps limitkv from running Go code on two threads, as it does even on one core.
	oneThread bool
	tls       bool
	gateway   frontEnd
}

type product string

const (
	limitkv     product = "limitkv"
	redisServer product = "Redis"
	// baseline is the other limitkv that -baseline names.
	baseline product = "baseline"
)

type durability int

const (
	everySecond durability = iota
	inMemory
	always
)

// data is the warm-up: each of fill is called passes times for each of keys.
type data struct {
	fill         []call
	keys, passes int
	// Before that, each of once is called once and each of given for each key. What they store is not weighed.
	once, given []call
}

// load is what happens in a round.
type load struct {
	method method
	// calls are made in turn by each connection, depth of them in a round trip.
	calls              []call
	connections, depth int
	pick               distribution
	client             clientKind
	atFollower         bool
	route              route
	// keyBytes is taken off the memory that each key is found to take.
	keyBytes int
	// snapshots asks the server for a snapshot in each round.
	snapshots bool
	// spoils says that the data is not fit for another row afterwards.
	spoils bool
}

type method int

const (
	// closedLoop sends a batch as soon as the last is answered.
	closedLoop method = iota
	// openLoop sends calls on a schedule, answered or not.
	openLoop
	// weigh reads the memory that the data takes.
	weigh
	// restart kills the server, and times its return.
	restart
	// counted is a closed loop that gives both sides the same number of calls.
	counted
	// census counts each shard's keys.
	census
	// move adds a shard, and times the keys' move to it.
	move
)

// A counted trial makes countedPasses calls for each key, in countedTurns equal turns.
const countedPasses, countedTurns = 4, 16
