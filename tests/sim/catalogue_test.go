package sim

import (
	"bytes"
	"time"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
	"github.com/limitkv/limitkv/internal/fault"
	"github.com/limitkv/limitkv/service"
	"github.com/limitkv/limitkv/tests/workload"
)

// kind is a way to fail. strike brings it about, and the end of the round ends it.
type kind struct {
	name   string
	traits workload.Traits
	strike func(*world, cast)
}

// These are the faults that bring out the deliberate bugs.
var (
	slowAllDisks    = kind{"disks are slow", workload.Sudden, slowDisks}
	killLeader      = kind{"kill leader", workload.Sudden, kill(theLeader)}
	loseReplies     = kind{"lose replies to forwarded calls", 0, loseForwardedReplies}
	deposeUnawares  = kind{"leader is deposed unawares", 0, deposeLeaderUnawares}
	electOnSlowDisk = kind{"disks are slow and the leader dies", 0, both(slowDisks, kill(theLeader))}
	transferToStall = kind{"transfers to a follower whose disk has stalled", 0, transferToStalledFollower}
)

// memberChanges need the spare machine, which a world of shards lacks.
var memberChanges = []kind{
	{"add member", 0, func(w *world, _ cast) { w.beginAdding() }},
	{"remove member", 0, func(w *world, c cast) { w.beginRemoving(c.anyone) }},
}

// shardFaults are for a world of shards alone.
var shardFaults = []kind{
	{"shard is down", workload.Outage, takeShardDown},
	{"shard is cut off from the others", workload.Sudden | workload.Outage, func(w *world, _ cast) {
		w.network.impair(cut, links(w.members, without(w.machines, w.members...))...)
	}},
	{"kill every shard", workload.Sudden | workload.Outage, kill(func(w *world, _ cast) []*machine { return w.machines })},
	{"lose replies between shards", 0, loseRepliesBetweenShards},
	{"backup during moves", 0, backUpDuringMoves},
}

// catalogue is for both sorts of world. Among shards, "all" is the members of one of them.
var catalogue = []kind{
	killLeader,
	{"kill follower", workload.Sudden, kill(theFollower)},
	{"kill all", workload.Sudden | workload.Outage, kill(everyone)},
	{"leader loses power", workload.Sudden, both(isolate(theLeader), kill(theLeader))},
	{"leader is short of CPU", workload.Sudden, starve(theLeader)},
	{"all are short of CPU", workload.Sudden | workload.Outage, starve(everyone)},

	{"partition leader", workload.Sudden, isolate(theLeader)},
	{"partition follower", workload.Sudden, isolate(theFollower)},
	{"partition all", workload.Sudden | workload.Outage, isolate(everyone)},
	{"partition one link", workload.Sudden, func(w *world, c cast) { w.network.impair(cut, links(theLeader(w, c), theFollower(w, c))...) }},
	{"partition one way, from leader", workload.Sudden, cutOneWay(theLeader, everyone)},
	{"partition one way, to leader", workload.Sudden, cutOneWay(everyone, theLeader)},
	{"partition one way, from follower", workload.Sudden, cutOneWay(theFollower, everyone)},
	{"partition one way, to follower", workload.Sudden, cutOneWay(everyone, theFollower)},
	{"network is slow", workload.Sudden | workload.Outage, slowNetwork},
	{"some connections hang", workload.Sudden | workload.Outage, hangSomeConnections},
	loseReplies,
	deposeUnawares,

	{"clock of leader jumps", workload.Sudden, skew(theLeader)},
	{"clocks differ", 0, leadWithDifferentClocks},
	{"clocks of all are wrong for long", 0, wrongClocksForLong},

	{"disk of leader stalls", workload.Sudden, harm(theLeader, health{stalled: true})},
	{"disk of follower stalls", workload.Sudden, harm(theFollower, health{stalled: true})},
	{"disks of all stall", workload.Sudden | workload.Outage, harm(everyone, health{stalled: true})},
	{"disk of leader is full", workload.Sudden, harm(theLeader, health{full: true})},
	{"disk of follower is full", workload.Sudden, harm(theFollower, health{full: true})},
	{"disks of all are full", workload.Sudden | workload.Outage, harm(everyone, health{full: true})},
	slowAllDisks,
	{"disks are slow and all restart", 0, both(both(kill(everyone), slowDisks), startAll)},
	electOnSlowDisk,

	{"wipe", 0, func(_ *world, c cast) { c.anyone.wipe(); c.anyone.start() }},
	{"crash during snapshot", 0, func(w *world, c cast) { w.crash(c.anyone, fault.DuringSnapshot) }},
	{"crash during install", 0, crashDuringInstall},

	{"transfers from all sides", 0, transferFromAllSides},
	transferToStall,
	{"rolling restart", 0, restartInTurn},
}

// victims picks the machines that a fault strikes.
type victims func(*world, cast) []*machine

func theLeader(_ *world, c cast) []*machine   { return []*machine{c.leader} }
func theFollower(_ *world, c cast) []*machine { return []*machine{c.follower} }
func everyone(w *world, _ cast) []*machine    { return w.members }

func each(who victims, strike func(*world, *machine)) func(*world, cast) {
	return func(w *world, c cast) {
		for _, m := range who(w, c) {
			strike(w, m)
		}
	}
}

func both(first, second func(*world, cast)) func(*world, cast) {
	return func(w *world, c cast) {
		first(w, c)
		second(w, c)
	}
}

func kill(who victims) func(*world, cast) { return each(who, func(_ *world, m *machine) { m.kill() }) }

var startAll = each(everyone, func(_ *world, m *machine) { m.start() })

// longestHiccup outlasts an election.
const longestHiccup = 700 * time.Millisecond

func starve(who victims) func(*world, cast) {
	return each(who, func(_ *world, m *machine) { m.hiccups.Store(int64(longestHiccup)) })
}

func restartInTurn(w *world, _ cast) {
	for _, i := range w.random.Perm(len(w.members)) {
		m := w.members[i]
		m.stop()
		m.start()
		w.await(m.id+" is ready", func() bool { return m.status().Ready || isRemovedAndCaughtUp(m) })
	}
}

// streams returns the requests of the callers to the callees, or the replies to those.
func streams(callers, callees []*machine, replies bool) (all []stream) {
	for _, caller := range callers {
		for _, callee := range callees {
			all = append(all, stream{caller.address, callee.address, replies})
		}
	}
	return all
}

// links returns all streams between two sets of machines.
func links(these, those []*machine) (all []stream) {
	for _, replies := range []bool{false, true} {
		all = append(append(all, streams(these, those, replies)...), streams(those, these, replies)...)
	}
	return all
}

func isolate(who victims) func(*world, cast) {
	return func(w *world, c cast) { w.network.impair(cut, links(who(w, c), w.machines)...) }
}

// cutOneWay stops the senders' requests to the receivers, as a firewall would. Half of the time it
// stops their replies too, as a broken route would.
func cutOneWay(senders, receivers victims) func(*world, cast) {
	return func(w *world, c cast) {
		w.network.impair(cut, streams(senders(w, c), receivers(w, c), false)...)
		if workload.Pick(w.random, false, true) {
			w.network.impair(cut, streams(receivers(w, c), senders(w, c), true)...)
		}
	}
}

func slowNetwork(w *world, _ cast) {
	w.network.impair(condition{delay: w.upTo(300 * time.Millisecond)}, links(w.machines, w.machines)...)
}

// hangSomeConnections is the loss of one of several paths between the machines.
func hangSomeConnections(w *world, _ cast) {
	w.network.impair(condition{stuck: 0.4}, links(w.machines, w.machines)...)
}

// loseForwardedReplies lets the leader commit the followers' batches, and breaks the connections
// before the answers arrive. It leaves the followers time to send them again.
func loseForwardedReplies(w *world, c cast) {
	w.loseReplies([]*machine{c.follower, c.bystander}, theLeader(w, c))
}

func loseRepliesBetweenShards(w *world, _ cast) {
	w.loseReplies(without(w.machines, w.members...), w.members)
}

func (w *world) loseReplies(callers, callees []*machine) {
	const gap = 80 * time.Millisecond
	for range 6 {
		w.network.impair(cut, streams(callers, callees, true)...)
		time.Sleep(gap)
		w.network.sever()
		w.network.mend()
		time.Sleep(gap)
	}
}

// deposeLeaderUnawares stops some calls on the leader just after they have found that it leads. A
// successor is then elected, whose requests reach the old leader in any order or not at all. The
// calls go on as soon as it has heard of the new term.
func deposeLeaderUnawares(w *world, c cast) {
	leader, others, term := theLeader(w, c), without(w.members, c.leader), c.leader.status().Term
	release := c.leader.holdGoroutines(100 * time.Millisecond)
	defer release()
	w.operate(c.leader, transferTo(c.follower))
	time.Sleep(2 * usualDelay)
	w.network.impair(condition{delay: 150 * time.Millisecond}, streams(leader, others, true)...)
	w.network.impair(condition{delay: 200 * time.Millisecond}, streams(others, leader, false)...)
	for began := time.Now(); c.leader.status().Term == term && time.Since(began) < shortestFault; {
		time.Sleep(usualDelay)
	}
}

// drawSkew has the errors of a wrong time zone, and of a clock that has lost its time server.
func (w *world) drawSkew() int64 {
	return int64(workload.Pick(w.random, time.Hour, -time.Hour, 3*time.Second, -3*time.Second))
}

func skew(who victims) func(*world, cast) {
	return each(who, func(w *world, m *machine) { m.skew.Store(w.drawSkew()) })
}

// leadWithDifferentClocks puts the followers to either side of the leader, and has each lead in
// turn. The first has never known another wall clock.
func leadWithDifferentClocks(w *world, c cast) {
	by := w.drawSkew()
	c.follower.skew.Store(by)
	c.bystander.skew.Store(-by)
	c.follower.stop()
	c.follower.start()
	for _, next := range []*machine{c.follower, c.bystander} {
		w.operateUntilDone(transferTo(next))
		time.Sleep(shortestFault / 2)
	}
}

// wrongClocksForLong requires that the cluster's wall time comes to follow its clocks. It finds its
// way back during the next rounds.
func wrongClocksForLong(w *world, c cast) {
	by := w.drawSkew()
	for _, m := range w.members {
		m.skew.Store(by)
	}
	w.await("TIME agrees with the clocks", func() (agrees bool) {
		c.follower.use(func(p *process) {
			agrees = (time.Duration(p.service.Skew()) * time.Microsecond).Abs() < 2*workload.ClockSlack
		})
		return agrees
	})
}

func harm(who victims, h health) func(*world, cast) {
	return each(who, func(_ *world, m *machine) { m.setHealth(h) })
}

// slowDisks makes a vote outlast the shortest election timeout. A call may wait for the batch ahead of
// it and then its own, each of which may wait for a write under way, so four writes must fit in its timeout.
func slowDisks(w *world, c cast) {
	const least = 100 * time.Millisecond
	harm(everyone, health{slow: least + w.upTo(w.requestTimeout/5-least)})(w, c)
}

// crash has a machine's process killed at a point, and waits until it has been.
func (w *world) crash(m *machine, point fault.Point) {
	m.setHealth(health{crashAt: point})
	m.start()
	w.await(m.id+" crashes during "+string(point), func() bool {
		// A shard without slots logs only the policies, and would take long to need a snapshot.
		if len(w.shards) > 0 {
			_, _ = w.machines[0].change(&policy.Change{Verb: policy.Ban, Key: bytes.Repeat([]byte("x"), limiter.MaxKeyBytes)})
		}
		return !m.up()
	})
}

// crashDuringInstall strikes when the leader's snapshot is on the disk, but not yet in use.
func crashDuringInstall(w *world, c cast) {
	c.anyone.wipe()
	w.crash(c.anyone, fault.DuringInstall)
}

func transferTo(m *machine) func(*service.Service) error {
	return func(s *service.Service) error { return s.TransferLeadership(m.id) }
}

func transferFromAllSides(w *world, _ cast) {
	for range 4 {
		w.operate(workload.Pick(w.random, w.members...), transferTo(workload.Pick(w.random, w.members...)))
		time.Sleep(w.upTo(100 * time.Millisecond))
	}
}

// transferToStalledFollower asks again and again, while the follower does not yet know that it has
// stalled. Then the leader loses its place for a while, and must serve when it has it back.
func transferToStalledFollower(w *world, c cast) {
	c.follower.setHealth(health{stalled: true})
	for range 3 {
		time.Sleep(w.upTo(100 * time.Millisecond))
		w.operate(c.leader, transferTo(c.follower))
		w.operators.Wait()
	}
	isolate(theLeader)(w, c)
	time.Sleep(shortestFault / 2)
	w.endFaults()
	w.operateUntilDone(transferTo(c.leader))
}
