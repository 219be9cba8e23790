//go:build long

package faults

import (
	"strings"
	"syscall"
	"time"

	"github.com/limitkv/limitkv/internal/fault"
	"github.com/limitkv/limitkv/tests/workload"
)

// kind is a way to fail. strike brings it about, and rig.heal ends it.
type kind struct {
	name   string
	traits workload.Traits
	strike func(*rig, cast)
	// felt, if set, waits for proof that the fault has had an effect, when it strikes alone.
	felt func(*rig, cast)
	// refusal, if set, is an error that some client must get before it ends, when it strikes alone.
	refusal string
}

func (k kind) giving(refusal string) kind {
	k.refusal = refusal
	return k
}

// clusterFaults has each sort of fault that meets real signals, sockets or files. The many shapes of
// partition, and most of what a clock can do to a cluster, are left to the simulation.
var clusterFaults = []kind{
	{name: "kill leader", traits: workload.Sudden, strike: func(_ *rig, c cast) { c.leader.kill() }},
	{name: "kill follower", traits: workload.Sudden, strike: func(_ *rig, c cast) { c.follower.kill() }},
	{name: "kill all", traits: workload.Sudden | workload.Outage, strike: killAll},
	{name: "pause leader", traits: workload.Sudden, strike: pauseLeader},
	{name: "pause follower", traits: workload.Sudden, strike: func(_ *rig, c cast) { c.follower.signal(syscall.SIGSTOP) }},

	partition("partition leader", func(r *rig, c cast) { r.cutBothWays(c.leader, r.nodes...) }).giving("NOLEADER"),
	partition("partition follower", func(r *rig, c cast) { r.cutBothWays(c.follower, r.nodes...) }),
	{name: "lose replies to forwarded calls", strike: loseForwardedReplies},
	{name: "clocks differ", strike: skewClocks},

	disk("disk of leader stalls", "stalled", 0, theLeader),
	disk("disk of follower stalls", "stalled", 0, theFollower),
	disk("disk of leader is full", "full", 0, theLeader),
	disk("disks of all are full", "full", workload.Outage, everyone).giving("IOERR"),

	{name: "wipe", strike: func(_ *rig, c cast) { c.anyone.wipe(); c.anyone.start() }},
	{name: "crash during snapshot", strike: crashDuringSnapshot},
	{name: "crash during install", strike: crashDuringInstall},
	{name: "crash during install after wipe", strike: crashDuringFirstInstall},

	{name: "add member", strike: func(r *rig, _ cast) { r.addMember() }},
	{name: "remove member", strike: func(r *rig, c cast) { r.removeMember(c.anyone) }},
	{name: "rolling restart", strike: restartAll},
}

var singleFaults = []kind{
	{name: "kill", traits: workload.Sudden | workload.Outage, strike: killAll},
	{name: "pause", traits: workload.Sudden | workload.Outage, strike: pauseLeader},
	{name: "clock jumps ahead", traits: workload.Sudden, strike: setClock("1h")},
	{name: "clock jumps back", traits: workload.Sudden, strike: setClock("-1h")},
	disk("disk stalls", "stalled", workload.Outage, everyone).giving("IOERR"),
	disk("disk is full", "full", workload.Outage, everyone).giving("IOERR"),
	{name: "crash during snapshot", traits: workload.Outage, strike: crashDuringSnapshot},
	{name: "restart", strike: restartAll},
}

func killAll(r *rig, _ cast)     { r.killMembers() }
func pauseLeader(_ *rig, c cast) { c.leader.signal(syscall.SIGSTOP) }

func restartAll(r *rig, _ cast) {
	for _, i := range r.random.Perm(len(r.members)) {
		r.members[i].restart()
	}
}

func partition(name string, cut func(*rig, cast)) kind {
	felt := func(r *rig, _ cast) { r.await("the partition holds traffic back", r.network.bites) }
	return kind{name: name, traits: workload.Sudden, strike: cut, felt: felt}
}

func (r *rig) cutBothWays(n *node, others ...*node) {
	for _, other := range others {
		for _, replies := range []bool{false, true} {
			r.network.cut(stream{n.source, other.source, replies}, stream{other.source, n.source, replies})
		}
	}
}

// loseForwardedReplies lets the leader commit the followers' batches, and breaks the
// connections before the answers arrive. It leaves the followers time to send them again.
func loseForwardedReplies(r *rig, c cast) {
	const gap = 80 * time.Millisecond
	for range 6 {
		r.network.cut(stream{c.follower.source, c.leader.source, true}, stream{c.bystander.source, c.leader.source, true})
		time.Sleep(gap)
		r.network.sever()
		r.network.mend()
		time.Sleep(gap)
	}
}

func setClock(offset string) func(*rig, cast) {
	return func(_ *rig, c cast) { c.leader.set("clock", offset) }
}

// skewClocks puts the followers an hour to either side, and has each lead in turn. The first
// has never known another wall clock.
func skewClocks(r *rig, c cast) {
	offsets := workload.Pick(r.random, []string{"1h", "-1h"}, []string{"-1h", "1h"})
	c.follower.set("clock", offsets[0])
	c.bystander.set("clock", offsets[1])
	c.follower.restart()
	for _, next := range []*node{c.follower, c.bystander} {
		r.operate("TRANSFER", next.ID)
		time.Sleep(shortestFault / 2)
	}
}

func theLeader(_ *rig, c cast) []*node   { return []*node{c.leader} }
func theFollower(_ *rig, c cast) []*node { return []*node{c.follower} }
func everyone(r *rig, _ cast) []*node    { return r.members }

func disk(name, condition string, traits workload.Traits, victims func(*rig, cast) []*node) kind {
	strike := func(r *rig, c cast) {
		for _, n := range victims(r, c) {
			n.set("disk", condition)
		}
	}
	felt := func(r *rig, c cast) {
		r.await("a node finds its disk "+condition, func() bool {
			for _, n := range victims(r, c) {
				if n.says("disk_failing", "1") {
					return true
				}
			}
			if !r.clustered() {
				r.ballast(c.leader) // It has set room aside, and has to use some up first.
			}
			return false
		})
	}
	return kind{name: name, traits: traits | workload.Sudden, strike: strike, felt: felt}
}

// crash has a node crash at a point, and calls provoke until it has.
func (r *rig) crash(n *node, point fault.Point, provoke func()) {
	crashes := func() int { return strings.Count(n.Log(), "crashing on purpose during "+string(point)) }
	before := crashes()
	n.set("crash", string(point))
	if n.stopped {
		n.start()
	}
	r.await(n.ID+" crashes during "+string(point), func() bool {
		provoke()
		return crashes() > before
	})
	n.Kill()
	n.stopped = true
}

func crashDuringSnapshot(r *rig, c cast) {
	r.crash(c.anyone, fault.DuringSnapshot, func() { r.ballast(c.leader) })
}

// crashDuringInstall keeps a follower away until the log has left it behind.
func crashDuringInstall(r *rig, c cast) {
	r.crash(c.follower, fault.DuringInstall, func() {
		if !c.follower.Running() {
			return
		}
		r.cutBothWays(c.follower, r.nodes...)
		for range 4 {
			r.ballast(c.leader)
		}
		r.network.mend()
		goal := c.leader.applied()
		r.await(c.follower.ID+" crashes or catches up", func() bool { return !c.follower.Running() || c.follower.applied() >= goal })
	})
}

func crashDuringFirstInstall(r *rig, c cast) {
	c.anyone.wipe()
	r.crash(c.anyone, fault.DuringInstall, func() {})
}
