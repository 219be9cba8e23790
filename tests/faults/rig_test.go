//go:build long

package faults

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
	"github.com/limitkv/limitkv/tests/workload"
)

const (
	founders = 3
	// requestTimeout is shorter than a fault lasts, so clients meet NOLEADER and UNCERTAIN.
	requestTimeout = "600ms"
	// compactBytes makes a node take a snapshot about every second.
	compactBytes = "65536"
)

// rig is the servers under test: a single node, or a cluster and a spare for it.
type rig struct {
	t       *testing.T
	random  *rand.Rand
	network *network
	nodes   []*node
	// members are the nodes that belong to the cluster at present.
	members []*node
}

func newRig(t *testing.T, seed uint64, ids ...string) *rig {
	r := &rig{t: t, random: rand.New(rand.NewPCG(seed, 0)), network: newNetwork(t)}
	home := t.ArtifactDir()
	t.Cleanup(r.reviewLogs)
	for _, id := range ids {
		n := newNode(t, testbed.NewServer(faultyBinary(t), filepath.Join(home, id), "--request-timeout", requestTimeout))
		n.ID = id
		n.set("compact", compactBytes)
		r.nodes = append(r.nodes, n)
	}
	return r
}

// newSingleRig describes a persistent single node. heal starts it.
func newSingleRig(t *testing.T, seed uint64, fsync string) *rig {
	r := newRig(t, seed, "single")
	r.members = r.nodes
	r.nodes[0].Flags = append(r.nodes[0].Flags, "--fsync", fsync)
	return r
}

// newClusterRig describes a cluster whose nodes reach each other only by proxy. heal starts it.
func newClusterRig(t *testing.T, seed uint64) *rig {
	if runtime.GOOS != "linux" {
		t.Skip("the proxies tell nodes apart by their addresses in 127.0.0.0/8, which only Linux has by default")
	}
	r := newRig(t, seed, "n1", "n2", "n3", "n4")
	r.members = slices.Clone(r.nodes[:founders])
	var peers []string
	for i, n := range r.nodes {
		n.source, n.PeerAddr = fmt.Sprintf("127.0.0.%d", 11+i), testbed.FreeAddr()
		n.proxy = r.network.proxy(t, n.source, n.PeerAddr)
		n.set("source", n.source)
		n.Flags = append(n.Flags, "--node-id", n.ID, "--raft-addr", n.PeerAddr)
		peers = append(peers, n.ID+"="+n.proxy)
	}
	for _, n := range r.members {
		n.Flags = append(n.Flags, "--peers", strings.Join(peers[:founders], ","))
	}
	return r
}

func (r *rig) clustered() bool { return len(r.nodes) > 1 }

// reviewLogs fails the test if a server has panicked or raced, and shows the logs of a failed one.
func (r *rig) reviewLogs() {
	const tailBytes = 4 << 10
	for _, n := range r.nodes {
		log := n.Log()
		for _, sign := range []string{"panic:", "fatal error:", "DATA RACE"} {
			if at := strings.Index(log, sign); at >= 0 {
				assert.Fail(r.t, n.ID+" has logged a defect", log[at:min(at+tailBytes, len(log))])
			}
		}
		if r.t.Failed() {
			r.t.Logf("the log of %s ends:\n%s", n.ID, log[max(0, len(log)-tailBytes):])
		}
	}
}

// await fails the test unless the condition comes true.
func (r *rig) await(what string, condition func() bool) {
	r.t.Helper()
	require.NoError(r.t, testbed.Await(func() error {
		if condition() {
			return nil
		}
		return errors.New("waited in vain until " + what)
	}))
}

// cast says who is who when a fault strikes. A single node is the leader and nothing else.
type cast struct {
	leader, follower, bystander *node
	// anyone is the leader or the follower.
	anyone *node
}

// cast needs a healthy rig.
func (r *rig) cast() cast {
	if !r.clustered() {
		return cast{leader: r.nodes[0], anyone: r.nodes[0]}
	}
	var at int
	r.await("a node leads", func() bool {
		at = slices.IndexFunc(r.members, func(n *node) bool { return n.says("role", "master") })
		return at >= 0
	})
	first := r.random.IntN(2)
	followers := without(r.members, r.members[at])
	c := cast{leader: r.members[at], follower: followers[first], bystander: followers[1-first]}
	c.anyone = workload.Pick(r.random, c.leader, c.follower)
	return c
}

func without(nodes []*node, unwanted ...*node) []*node {
	return slices.DeleteFunc(slices.Clone(nodes), func(n *node) bool { return slices.Contains(unwanted, n) })
}

// heal ends every fault and restarts what was stopped. The servers must then become ready
// with no other help. Last, a cluster that has grown or shrunk gets back its size.
func (r *rig) heal() {
	r.network.mend()
	for _, n := range r.nodes {
		n.unset("disk", "clock", "crash")
		n.signal(syscall.SIGCONT)
	}
	r.startMembers()
	if r.clustered() && len(r.members) < founders {
		r.addMember()
	} else if len(r.members) > founders {
		r.removeMember(workload.Pick(r.random, r.members...))
	}
	r.startMembers()
	for _, n := range without(r.nodes, r.members...) {
		n.kill()
	}
}

func (r *rig) startMembers() {
	for _, n := range r.members {
		if n.stopped {
			n.start()
		}
	}
	for _, n := range r.members {
		r.await(n.ID+" is ready", func() bool {
			n.requireAlive()
			return n.says("ready", "1")
		})
	}
}

func (r *rig) killMembers() {
	for _, n := range r.members {
		n.signal(syscall.SIGKILL) // All at once, before waiting for any.
	}
	for _, n := range r.members {
		n.Kill()
		n.stopped = true
	}
}

// addMember adds an empty node, and does not wait for it to catch up.
func (r *rig) addMember() {
	n := workload.Pick(r.random, without(r.nodes, r.members...)...)
	n.wipe()
	if at := slices.Index(n.Flags, "--peers"); at >= 0 {
		n.Flags = n.Flags[:at]
	}
	if !slices.Contains(n.Flags, "--join") {
		n.Flags = append(n.Flags, "--join")
	}
	n.start()
	r.operate("ADD", n.ID, n.proxy)
	r.members = append(r.members, n)
}

// removeMember leaves the node running, and its clients connected.
func (r *rig) removeMember(n *node) {
	r.members = without(r.members, n)
	r.operate("REMOVE", n.ID)
}

// operate repeats an RL.CLUSTER command until it has been carried out.
func (r *rig) operate(args ...string) {
	c := caller{server: r.members[0].Server}
	defer c.hangUp()
	require.NoError(r.t, testbed.Await(func() error {
		err := c.call(append(command{"RL.CLUSTER"}, args...)).err
		if err != nil && args[0] == "REMOVE" && strings.Contains(err.Error(), "no member is called") {
			return nil // An attempt that timed out has done it.
		}
		return err
	}), "RL.CLUSTER %s", args)
}

// ballast writes some 64 KiB through a node, on limiters that no checker looks at.
func (r *rig) ballast(n *node) {
	c := caller{server: n.Server}
	defer c.hangUp()
	for i := range 64 {
		if c.call(words("RL.CHECK %01000d fixed 1000000 1s", i)).Outcome != workload.Answered {
			return
		}
	}
}
