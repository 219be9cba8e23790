package sim

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"

	"github.com/limitkv/limitkv/service"
	"github.com/limitkv/limitkv/tests/workload"
)

const (
	// founders is the default size of the cluster between faults. There is one more machine, as a spare.
	founders = 3
	// patience is how long anything that must happen may take. Time is virtual, so a busy machine
	// does not use it up.
	patience = 30 * time.Second
	// pollEvery is how often the world looks whether it has happened.
	pollEvery = 25 * time.Millisecond
	// meanPause between a client's calls trades the calls that a fault meets for CPU.
	meanPause = 90 * time.Millisecond
)

// The ways in which a world fails, apart from the objections of package workload.
var (
	errLogsDiffer     = errors.New("two disks hold different entries with the same index and term")
	errReplicasDiffer = errors.New("the replicas' digests differ")
	errNoService      = errors.New("no service")
	errStuck          = errors.New("waited in vain")
)

// world is a cluster and its spare machine, or else several shards, and their clients. One goroutine calls its methods, apart
// from fail and checkLogMatching. Once it has failed, they no longer wait for anything.
type world struct {
	random         *rand.Rand
	requestTimeout time.Duration
	network        *network
	machines       []*machine
	// clusterSize is the number of members of each Raft group between faults.
	clusterSize int
	load        *workload.Load
	// shards is empty if there is just one cluster.
	shards []*simShard
	// side is the clients that have checkers of their own (side_test.go).
	side sideClients

	// members are the machines that belong to the cluster, once change has been made. Among
	// shards, they are those of the one that the present round strikes.
	members []*machine
	// change is a change of membership that has been begun, or nil.
	change func(*service.Service) error
	// starts counts the processes that have been started.
	starts int
	// operators are the RL.CLUSTER commands under way, and closing the processes that were killed.
	operators, closing sync.WaitGroup

	failure atomic.Pointer[error]
	// entries has the content of every entry that any disk has held.
	entries sync.Map
}

func newWorld(random *rand.Rand, tally *workload.Tally) *world {
	return newWorldOfSize(random, tally, founders)
}

func newWorldOfSize(random *rand.Rand, tally *workload.Tally, clusterSize int) *world {
	w := &world{
		clusterSize: clusterSize, random: random, network: newNetwork(fork(random)), load: workload.NewLoad(fork(random), tally),
		// The default outlasts most faults. The other makes clients meet NOLEADER and UNCERTAIN often.
		requestTimeout: workload.Pick(random, 2*time.Second, 600*time.Millisecond),
	}
	w.members = w.addFounders("n")
	return w
}

func (w *world) addMachine(id string) *machine {
	m := &machine{world: w, id: id, address: id + ":7000", random: fork(w.random), contents: emptyContents(w.random)}
	w.machines = append(w.machines, m)
	return m
}

// addFounders describes a new cluster.
func (w *world) addFounders(prefix string) (members []*machine) {
	peers := map[string]string{}
	for i := range w.clusterSize {
		m := w.addMachine(fmt.Sprint(prefix, i+1))
		m.peers, peers[m.id], members = peers, m.address, append(members, m)
	}
	return members
}

// begin founds the cluster, or the shards, and starts the clients.
func (w *world) begin(sharded bool) {
	w.heal()
	w.setPolicies()
	pause := meanPause
	if sharded {
		w.addShards()
		pause *= 3
	} else {
		w.addMachine(fmt.Sprint("n", w.clusterSize+1))
	}
	w.load.UsesQuotas()
	for _, m := range w.machines {
		w.load.AddClients(m.id, pause, func() workload.Caller { return m.send })
	}
	w.startSideClients()
}

// clusters returns the members of each Raft group.
func (w *world) clusters() (all [][]*machine) {
	for _, s := range w.shards {
		all = append(all, s.members)
	}
	if len(all) == 0 {
		return [][]*machine{w.members}
	}
	return all
}

// everyMember returns the members of all Raft groups.
func (w *world) everyMember() []*machine { return slices.Concat(w.clusters()...) }

// longestCall allows a request timeout for each step that a call can take: waiting for the policies,
// a trial, a frozen slot and the charge. The rest is for a node that is short of CPU.
func (w *world) longestCall() time.Duration { return 4*w.requestTimeout + 8*longestHiccup }

// fail keeps the first failure.
func (w *world) fail(err error) {
	if err != nil {
		w.failure.CompareAndSwap(nil, &err)
	}
}

func (w *world) err() error {
	if err := w.failure.Load(); err != nil {
		return *err
	}
	return nil
}

// checkLogMatching holds the disks to Raft's Log Matching property.
func (w *world) checkLogMatching(cluster string, entries []*raft.Log) {
	type position struct {
		cluster     string
		index, term uint64
	}
	for _, entry := range entries {
		content := append([]byte{byte(entry.Type)}, entry.Data...)
		if earlier, _ := w.entries.LoadOrStore(position{cluster, entry.Index, entry.Term}, content); !bytes.Equal(earlier.([]byte), content) {
			w.fail(fmt.Errorf("%w: index %d, term %d", errLogsDiffer, entry.Index, entry.Term))
		}
	}
}

// resetLogHistory clears the entries that checkLogMatching has recorded. A cluster whose majority was wiped or
// restored from older copies reuses indexes and terms.
func (w *world) resetLogHistory() { w.entries.Clear() }

// insist repeats an attempt until it succeeds, and returns its last error if it never does.
func (w *world) insist(attempt func() error) error {
	for deadline := time.Now().Add(patience); ; time.Sleep(pollEvery) {
		if err := attempt(); err == nil || w.err() != nil || time.Now().After(deadline) {
			return err
		}
	}
}

// require fails the world with complaint unless the condition comes true.
func (w *world) require(complaint error, condition func() bool) {
	w.fail(w.insist(func() error {
		if condition() {
			return nil
		}
		return complaint
	}))
}

func (w *world) await(what string, condition func() bool) {
	w.require(fmt.Errorf("%w until %s", errStuck, what), condition)
}

// requireService requires that one of the machines grants a charge that was sent after a time.
func (w *world) requireService(since time.Time, when string, machines ...*machine) {
	var ids []string
	for _, m := range machines {
		ids = append(ids, m.id)
	}
	w.require(fmt.Errorf("%w from %v %s", errNoService, ids, when), func() bool { return w.load.ChargedSince(since, ids...) })
}

func (w *world) upTo(longest time.Duration) time.Duration {
	return time.Duration(w.random.Int64N(int64(longest)))
}

// cast says who is who when a round begins.
type cast struct {
	leader, follower, bystander *machine
	// anyone is the leader or the follower.
	anyone *machine
}

// cast needs a healthy world.
func (w *world) cast() cast {
	leader := w.members[0]
	w.await("a node leads", func() bool {
		at := slices.IndexFunc(w.members, func(m *machine) bool { return m.status().Leader == m.id })
		leader = w.members[max(at, 0)]
		return at >= 0
	})
	followers := without(w.members, leader)
	order := w.random.Perm(len(followers))
	c := cast{leader: leader, follower: followers[order[0]], bystander: followers[order[1]]}
	c.anyone = workload.Pick(w.random, c.leader, c.follower)
	return c
}

func without(machines []*machine, unwanted ...*machine) []*machine {
	return slices.DeleteFunc(slices.Clone(machines), func(m *machine) bool { return slices.Contains(unwanted, m) })
}

// operate starts one attempt at an RL.CLUSTER command, which other faults may then disturb.
func (w *world) operate(m *machine, command func(*service.Service) error) {
	w.operators.Go(func() { m.use(func(p *process) { _ = command(p.service) }) })
}

// operateUntilDone repeats an RL.CLUSTER command until it has been carried out.
func (w *world) operateUntilDone(command func(*service.Service) error) {
	err := w.insist(func() (err error) {
		w.members[0].use(func(p *process) { err = command(p.service) })
		return err
	})
	if err != nil {
		w.fail(fmt.Errorf("%w for an RL.CLUSTER command to succeed: %w", errStuck, err))
	}
}

// beginAdding starts a spare machine empty, and asks for it to be added.
func (w *world) beginAdding() {
	m := workload.Pick(w.random, without(w.machines, w.members...)...)
	m.wipe()
	m.peers = nil
	m.start()
	w.members = append(w.members, m)
	w.change = func(s *service.Service) error { return s.AddMember(m.id, m.address) }
	w.operate(w.members[0], w.change)
}

// beginRemoving leaves the machine running, and its clients connected.
func (w *world) beginRemoving(m *machine) {
	w.members = without(w.members, m)
	w.change = func(s *service.Service) error {
		if err := s.RemoveMember(m.id); err != nil && err.Error() != fmt.Sprintf("no member is called %q", m.id) {
			return err
		}
		return nil // Perhaps an attempt that timed out has done it.
	}
	w.operate(w.members[0], w.change)
}

func (w *world) finishChange() {
	w.operators.Wait()
	if w.change != nil {
		w.operateUntilDone(w.change)
		w.change = nil
	}
	for _, members := range w.clusters() {
		for _, m := range members {
			w.await(m.id+" is ready, and knows just the members", func() bool {
				status := m.status()
				return (status.Ready || isRemovedAndCaughtUp(m)) && len(status.Members) == len(members)
			})
		}
	}
}

// heal ends every fault and restarts what was killed. The nodes must then become ready with no
// other help. Last, a cluster that has grown or shrunk gets back its size.
func (w *world) heal() {
	w.endFaults()
	for _, m := range w.everyMember() {
		m.start()
	}
	w.finishChange()
	if len(w.members) < w.clusterSize {
		w.beginAdding()
	} else if len(w.members) > w.clusterSize {
		w.beginRemoving(workload.Pick(w.random, w.members...))
	}
	w.finishChange()
	for _, m := range without(w.machines, w.everyMember()...) {
		m.kill()
	}
	w.awaitMoves()
}

func (w *world) endFaults() {
	w.network.mend()
	for _, m := range w.machines {
		m.setHealth(health{})
		m.hiccups.Store(0)
	}
}

// clocksAreWrong reports whether any wall clock, or the cluster's wall offset, is not the truth.
func (w *world) clocksAreWrong() (wrong bool) {
	for _, m := range w.machines {
		wrong = wrong || m.skew.Load() != 0
		m.use(func(p *process) {
			offset := time.Duration(p.service.WallOffset()) * time.Microsecond
			wrong = wrong || offset.Abs() > workload.ClockSlack/2
		})
	}
	return wrong
}

// compareReplicas compares the digests within each Raft group, and the policies of all groups.
func (w *world) compareReplicas() {
	defer w.pauseClients()()
	for _, members := range w.clusters() {
		w.compareDigests(members)
	}
	w.comparePolicies()
}

// compareDigests first waits until the members have applied the same entries.
func (w *world) compareDigests(members []*machine) {
	w.await("all members have applied the same entries", func() bool {
		synctest.Wait() // From here on nothing is being applied, until this goroutine waits again.
		applied := members[0].status().Self.Applied
		return !slices.ContainsFunc(members, func(m *machine) bool { return m.status().Self.Applied != applied })
	})
	digests := map[uint64][]string{}
	for _, m := range members {
		m.use(func(p *process) {
			_, digest := p.node.Digest()
			digests[digest] = append(digests[digest], m.id)
		})
	}
	if len(digests) != 1 {
		w.fail(fmt.Errorf("%w: %v", errReplicasDiffer, digests))
	}
}

// audit kills every node at once, and reads all keys back.
func (w *world) audit() {
	w.load.Stop()
	w.side.stop()
	for _, m := range w.machines {
		m.kill()
	}
	w.heal()
	w.fail(w.load.Audit(w.members[0].send, w.insist))
	w.auditPairs()
	if len(w.shards) > 0 {
		w.flushDuringMoves()
	}
}

// end leaves nothing running.
func (w *world) end() {
	w.endFaults()
	for _, m := range w.machines {
		m.kill()
	}
	w.load.Stop()
	w.side.stop()
	w.operators.Wait()
	w.closing.Wait()
	// Some of Raft's goroutines notice a shutdown only when their timeouts end.
	time.Sleep(patience)
}
