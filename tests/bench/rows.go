//go:build linux

package main

import (
	"fmt"
	"slices"
	"time"
)

const (
	million = 1_000_000
	// The rule is generous and slow, so that no key runs out or expires during a run.
	limit         = 10_000
	windowSeconds = 100 * 24 * 60 * 60
	userKey       = "user:{key}"
)

// check is RL.CHECK under the usual rule.
func check(key, algorithm, options string) call {
	return allowed("RL.CHECK %s %s %d %d %s", key, algorithm, limit, windowSeconds, options)
}

// onBucket calls a script that is built on bucketLua, under the usual rule.
func onBucket(script, key string, cost int) call {
	return allowed("EVALSHA %s 1 %s %d %d %d", sha(script), key, limit, windowSeconds*million/limit, cost)
}

// bucketsFullAt is a day after the benchmark's start, in microseconds.
var bucketsFullAt = time.Now().Add(24 * time.Hour).UnixMicro()

// onWarmBuckets is the base trial for a call of gcraLua. The warm-up stores what the script would
// for a partly used bucket, which takes a fraction of the time.
func onWarmBuckets(c call, key string) trial {
	return base(redisServer, c).with(holding(allowed("SET %s %d PXAT %d", key, bucketsFullAt, bucketsFullAt/1000)))
}

// onWindow calls the script of a window algorithm, under the usual rule.
func onWindow(script string) call {
	return allowed("EVALSHA %s 1 %s %d %d 1", sha(script), userKey, limit, windowSeconds*million)
}

// base is the trial that all others vary: a default server, warmed up by the call it will get.
func base(p product, c call) trial {
	return trial{
		setup{product: p, nodes: 1, cores: 1},
		data{fill: []call{c}, keys: million, passes: 1},
		load{method: closedLoop, calls: []call{c}, connections: 50, depth: 64},
	}
}

// change varies a trial.
type change func(*trial)

func (t trial) with(changes ...change) trial {
	for _, apply := range changes {
		apply(&t)
	}
	return t
}

func depth(n int) change             { return func(t *trial) { t.depth = n } }
func connections(n int) change       { return func(t *trial) { t.connections = n } }
func keys(n int) change              { return func(t *trial) { t.keys = n } }
func passes(n int) change            { return func(t *trial) { t.passes = n } }
func kept(d durability) change       { return func(t *trial) { t.durability = d } }
func by(m method) change             { return func(t *trial) { t.method = m } }
func picking(d distribution) change  { return func(t *trial) { t.pick = d } }
func through(kind clientKind) change { return func(t *trial) { t.client = kind } }
func calling(calls ...call) change   { return func(t *trial) { t.calls = calls } }
func having(given ...call) change    { return func(t *trial) { t.given = given } }
func holding(fill ...call) change    { return func(t *trial) { t.fill = fill } }

func overTLS(t *trial)      { t.tls = true }
func threeNodes(t *trial)   { t.nodes, t.cores, t.durability = 3, 3, always }
func atFollower(t *trial)   { t.atFollower = true }
func snapshotting(t *trial) { t.snapshots = true }
func spoiling(t *trial)     { t.spoils = true }

// versus starts a row, which shows CPU per call unless it is given goals.
func versus(against string, ours, theirs trial) row {
	return row{against: against, ours: ours, theirs: theirs, goals: []goal{{metric: cpu}}}
}

// as names a row, and changes both of its sides.
func (r row) as(name, work string, changes ...change) row {
	r.name, r.work, r.ours, r.theirs = name, work, r.ours.with(changes...), r.theirs.with(changes...)
	return r
}

func (r row) wants(goals ...goal) row { r.goals = goals; return r }
func (r row) longer(times int) row    { r.stretch = times; return r }
func (r row) averaged() row           { r.averages = true; return r }
func (r row) sliced(n int) row        { r.slices = n; return r }

// rows returns every row.
func rows() []row {
	own := ownRows()
	return append(own, baselineRows(own)...)
}

// baselineRows sets limitkv's side of each headline row against the same trial of another limitkv.
// A small difference shows only if the sides take short turns.
func baselineRows(own []row) (compared []row) {
	const mostLoss = 0.03
	for _, r := range own {
		if slices.Contains(headlines, r.name) {
			other := r.ours
			other.product = baseline
			compared = append(compared, versus("limitkv, the baseline", r.ours, other).as("baseline-"+r.name, r.work).
				wants(goal{r.goals[0].metric, timesBetter, 1 - mostLoss}).longer(6).sliced(8).averaged())
		}
	}
	return compared
}

// ownRows returns the rows that need no baseline. Neighbours with the same setup and data share their
// servers, so the order saves warm-ups.
func ownRows() []row {
	var (
		tokenCall, gcraCall = check(userKey, "token", ""), onBucket(gcraLua, userKey, 1)
		token, gcra         = base(limitkv, tokenCall), onWarmBuckets(gcraCall, userKey)
		fixed               = base(limitkv, check(userKey, "fixed", ""))
		increxCall          = allowed("INCREX %s UBOUND %d EX %d ENX", userKey, limit, windowSeconds).verdictAt(1)

		// Asking a warm key for its whole limit is an ordinary denial: it would pass later.
		tokenDenied = check(userKey, "token", fmt.Sprint("COST ", limit)).denied()
		gcraDenied  = onBucket(gcraLua, userKey, limit).denied()

		lua       = versus("Lua", token, gcra)
		increx    = versus("INCREX", fixed, base(redisServer, increxCall))
		sortedSet = versus("Lua, sorted set", base(limitkv, check(userKey, "log", "")), base(redisServer, onWindow(logLua)))
		follower  = versus("limitkv, at the leader", token.with(threeNodes, atFollower), token.with(threeNodes))

		perSecond  = goal{metric: rate}
		lowerTails = []goal{{p99, timesBetter, 1}, {p999, timesBetter, 1}}
	)
	sameData := func(ours, theirs []call) row {
		return versus("Lua", token.with(calling(ours...)), gcra.with(calling(theirs...)))
	}
	ownData := func(ours, theirs call) row {
		return versus("Lua", base(limitkv, ours), base(redisServer, theirs))
	}
	withBurst := func(limit, seconds, burst int) row {
		return versus("Lua",
			base(limitkv, allowed("RL.CHECK %s token %d %d BURST %d", userKey, limit, seconds, burst)),
			onWarmBuckets(allowed("EVALSHA %s 1 %s %d %d 1", sha(gcraLua), userKey, burst, seconds*million/limit), userKey))
	}
	// crowded compares calls on one key with and without 100,000 of something already there.
	crowded := func(against string, fill call, calls ...call) row {
		t := token.with(holding(fill), calling(calls...))
		return versus(against, t.with(keys(100_000)), t.with(keys(1)))
	}
	// application compares goroutines that each make one call at a time through a shared client.
	application := func(name, work string, kind clientKind, goroutines int, times float64) row {
		return versus("Lua, go-redis", token.with(through(kind), spoiling), gcra.with(through(sharedGoRedis))).
			as(fmt.Sprint(name, "-", goroutines), fmt.Sprintf("%s, %d at once", work, goroutines), depth(1), connections(goroutines)).
			wants(goal{rate, timesBetter, times})
	}
	// fromEmpty starts both sides of a row without data, and charges them for all that they do.
	fromEmpty := func(r row, name, work string, times float64) row {
		return r.as(name, work+", from an empty server", holding(), by(counted), spoiling).wants(goal{cpu, timesBetter, times}).averaged()
	}
	// logMemory gives Redis a quarter of the logs, since it is slow to fill and its cost for each does not depend on how many there are.
	logMemory := func(name, work string, logs, entries int) row {
		return versus(sortedSet.against, sortedSet.ours.with(keys(logs)), sortedSet.theirs.with(keys(logs/4))).
			as(name, work, by(weigh), passes(entries)).wants(goal{resident, shareOfTheirs, 0.15})
	}
	longKey := fmt.Sprintf("%0183d%s", 0, userKey)
	withID := allowed("EVALSHA %s 2 %s id:{id} %d %d 1 30000", sha(idLua), userKey, limit, windowSeconds*million/limit)
	acquire := func(key, id string) call { return allowed("RL.ACQUIRE %s %d 1h %s", key, million, id) }

	return slices.Concat([]row{
		lua.as("base", "Base: `token`, 64 per round trip").wants(goal{cpu, timesBetter, 15}, perSecond).longer(8),
		lua.as("depth-16", "16 per round trip", depth(16)),
		lua.as("depth-1", "No pipelining", depth(1)).wants(goal{cpu, timesBetter, 1.5}).longer(3).sliced(6),
		lua.as("conns-1", "1 connection", connections(1)),
		lua.as("conns-1-depth-1", "1 connection, no pipelining", connections(1), depth(1)),
		lua.as("conns-5000", "5,000 connections", connections(5000)),
		lua.as("conns-5000-depth-1", "5,000 connections, no pipelining", connections(5000), depth(1)),
		lua.as("go-redis", "go-redis, pipelines of 64", through(goRedis)).wants(goal{metric: cpu}, perSecond),
		sameData(append(slices.Repeat([]call{tokenDenied}, 9), tokenCall), append(slices.Repeat([]call{gcraDenied}, 9), gcraCall)).
			as("denied", "90% denied"),
		sameData([]call{allowed("RL.PEEK %s token %d %d", userKey, limit, windowSeconds)}, []call{onBucket(peekLua, userKey, 1)}).
			as("peek", "`RL.PEEK`"),
		sameData([]call{allowed("CL.THROTTLE %s %d %d %d", userKey, limit-1, limit, windowSeconds).inverted()}, gcra.calls).
			as("throttle", "`CL.THROTTLE`"),
		lua.as("latency", "Fixed rate", by(openLoop)).wants(lowerTails...).longer(6).sliced(2),
		application("client", "The Go client", goClient, 1, 1),
		application("client", "The Go client", goClient, 50, 3),
		application("client", "The Go client", goClient, 500, 5),
		application("middleware", "The middleware", middleware, 1, 1),
		application("middleware", "The middleware", middleware, 50, 3),
		application("middleware", "The middleware", middleware, 500, 5),
		versus("Lua, go-redis's `AutoPipeline`", token.with(through(goClient), spoiling), gcra.with(through(autoPipelined))).
			as("client-500-batched", "The Go client, 500 at once, both batching", depth(1), connections(500)).wants(perSecond),
		sameData(
			[]call{allowed("RL.MCHECK %[1]s token %[2]d %[3]d AND %[1]s token %[2]d %[3]d AND %[1]s token %[2]d %[3]d", userKey, limit, windowSeconds).distinct()},
			[]call{allowed("EVALSHA %[1]s 3 %[2]s %[2]s %[2]s %[3]s %[3]s %[3]s", sha(multiLua), userKey, fmt.Sprint(limit, windowSeconds*million/limit, 1)).distinct()}).
			as("mcheck", "`RL.MCHECK` of three limiters", spoiling).wants(goal{cpu, timesBetter, 14}).longer(4),
		sameData([]call{check(userKey, "token", "ID {id}")}, []call{withID}).
			as("id", "`RL.CHECK` with `ID`", spoiling).wants(goal{cpu, timesBetter, 10}).longer(4),
		lua.as("latency-growth", "Fixed rate, snapshotting and growing", by(openLoop), snapshotting, holding(), picking(fresh), spoiling).
			wants(lowerTails...).longer(2),
		sameData(
			[]call{check(userKey, "token", "ID {id}"), allowed("RL.SETTLE user:{=key} token %d %d ID {=id} COST 2", limit, windowSeconds)},
			[]call{withID, allowed("EVALSHA %s 2 user:{=key} id:{=id} %d 2", sha(settleLua), windowSeconds*million/limit)}).
			as("settle", "`RL.CHECK` with `ID`, then `RL.SETTLE`", spoiling),
		sameData([]call{tokenCall, allowed("RL.RESET user:{=key}")}, []call{gcraCall, allowed("DEL user:{=key}")}).
			as("reset", "`RL.CHECK` of a new key, then `RL.RESET`", holding(), picking(fresh), spoiling),
		sameData(
			[]call{acquire(userKey, "{id}"), allowed("RL.RELEASE user:{=key} {=id}")},
			[]call{allowed("EVALSHA %s 1 %s %d 3600000 {id}", sha(acquireLua), userKey, million), allowed("ZREM user:{=key} {=id}")}).
			as("lease", "`RL.ACQUIRE`, then `RL.RELEASE`", holding(), spoiling),
		crowded("limitkv, no other leases", acquire("pool", "held:{key}"), acquire("pool", "{id}"), allowed("RL.RELEASE pool {=id}")).
			as("lease-100k", "Acquire and release in a pool of 100,000").wants(goal{cpu, shareOfTheirs, 2}).longer(2).sliced(4),
		crowded("limitkv, no long-lived IDs", allowed("RL.CHECK hot fixed 1000000000 366d ID kept:{key} KEEP 1h"), allowed("RL.CHECK hot fixed 1000000000 366d ID {id} KEEP 1ms")).
			as("id-100k", "`ID` on one limiter that keeps 100,000"),

		fromEmpty(lua, "empty", "`token`", 15),
		fromEmpty(increx, "empty-increx", "`fixed`", 5),
	}, policyRows(token), []row{
		increx.as("increx", "`fixed`").wants(goal{cpu, timesBetter, 5}).longer(6),
		increx.as("increx-depth-1", "`fixed`, no pipelining", depth(1)).wants(goal{cpu, timesBetter, 1}).longer(3).sliced(4),
		ownData(check(userKey, "sliding", ""), onWindow(slidingLua)).as("sliding", "`sliding`"),
		sortedSet.as("log", "`log`").wants(goal{cpu, timesBetter, 10}).longer(6),

		withBurst(100_000, 1, 10_000*million).as("hot-key", "One hot key", keys(1)),
		withBurst(1000, 24*60*60, 30*million).as("zipf", "Zipf over 1M keys", picking(zipf)),
		versus("Lua", base(limitkv, check(longKey, "token", "")), onWarmBuckets(onBucket(gcraLua, longKey, 1), longKey)).
			as("long-keys", "200-byte keys"),
		versus("limitkv, 1M keys", token.with(keys(10*million)), token).as("keys-10m", "10M keys").wants(goal{cpu, shareOfTheirs, 1.5}).longer(6),
		versus("", token.with(keys(10*million), by(restart)), trial{}).as("restart-10m", "10M keys, after `kill -9`").wants(goal{downtime, atMost, 5}),

		lua.as("in-memory", "In memory", kept(inMemory)).wants(goal{cpu, timesBetter, 10}).longer(2).sliced(6),
		increx.as("in-memory-increx", "In memory, `fixed`", kept(inMemory)).wants(goal{cpu, timesBetter, 3}).longer(2).sliced(6),
		lua.as("always", "`--fsync always`", kept(always)).wants(perSecond),
		lua.as("always-depth-1", "`--fsync always`, no pipelining", kept(always), depth(1)).wants(perSecond),
		lua.as("tls", "TLS", overTLS),
		lua.as("tls-depth-1", "TLS, no pipelining", overTLS, depth(1)),
	}, clusterRows(token, gcra), []row{
		follower.as("follower", "Three nodes, at a follower").wants(goal{rate, timesBetter, 0.7}).longer(2),
		follower.as("follower-depth-1", "Three nodes, at a follower, no pipelining", depth(1)).wants(goal{rate, timesBetter, 0.7}).longer(2),
		versus("limitkv, one node", token.with(threeNodes), token).as("cluster-flood", "Three nodes, all denied", calling(tokenDenied)).
			wants(goal{rate, timesBetter, 0.5}, goal{written, atMost, 0}).longer(2).sliced(4),
	}, shardRows(token), []row{
		increx.as("rss", "Per key, 2M keys", by(weigh), keys(2*million)).wants(goal{resident, shareOfTheirs, 0.6}),
		versus("INCREX", token, increx.theirs).as("rss-in-memory", "Per `token` key, 2M keys, in memory", by(weigh), keys(2*million), kept(inMemory)).
			wants(goal{resident, shareOfTheirs, 0.75}),
		versus("", token.with(having(tokenCall), holding(check(userKey, "token", "ID {id} KEEP 1h")), passes(2), by(weigh)), trial{}).
			as("rss-ids", "Per remembered ID, 2M on 1M keys").wants(goal{resident, atMost, 64}),
		logMemory("rss-short-logs", "Per entry, 200,000 logs of 10", 200_000, 10),
		logMemory("rss-long-logs", "Per entry, 2,000 logs of 1,000", 2000, 1000),
	}, gatewayRows())
}
