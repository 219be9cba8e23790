package sim

import (
	"bytes"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/limitkv/limitkv/cluster"
	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/clock"
	"github.com/limitkv/limitkv/internal/memory"
	"github.com/limitkv/limitkv/internal/node"
	"github.com/limitkv/limitkv/persistence"
	"github.com/limitkv/limitkv/persistence/raftstore"
	"github.com/limitkv/limitkv/service"
	"github.com/limitkv/limitkv/service/enginememory"
	"github.com/limitkv/limitkv/service/shard"
	"github.com/limitkv/limitkv/tests/workload"
)

// snapshotBytes makes a node take a snapshot every few seconds.
const snapshotBytes = 48 << 10

// machine is a disk and two clocks, and at most one live process.
type machine struct {
	world       *world
	id, address string
	// peers is its --peers, or nil for --join.
	peers map[string]string
	// zone is added to its wall clock for good, so that the clocks of shards can differ.
	zone time.Duration
	// skew is how far its wall clock is ahead, and hiccups how long a goroutine may wait for a core.
	skew, hiccups atomic.Int64
	// trap, while it is set, holds every goroutine that reads the clock until it is closed.
	trap atomic.Pointer[chan struct{}]

	mu     sync.Mutex
	random *rand.Rand
	// process is nil while it is down, and contents is then what its disk holds.
	process  *process
	contents contents
	health   health
}

// process is one run of a server.
type process struct {
	machine  *machine
	started  time.Time
	endpoint *endpoint
	disk     *disk
	node     *cluster.Node
	router   *shard.Router
	service  *service.Service
	// users counts the calls under way, for which the node may not be closed.
	users sync.WaitGroup
	dead  atomic.Bool
}

// Wall implements clock.Source.
func (p *process) Wall() limiter.Micros {
	return limiter.Micros(time.Now().Add(p.machine.zone + time.Duration(p.machine.skew.Load())).UnixMicro())
}

// Elapsed implements clock.Source. Code takes no virtual time, so this is where a goroutine is
// made to lose its core: between looking at some state and acting on it.
func (p *process) Elapsed() limiter.Micros {
	if trap := p.machine.trap.Load(); trap != nil {
		<-*trap
	}
	if longest := p.machine.hiccups.Load(); longest > 0 {
		time.Sleep(p.machine.drawHiccup(longest))
	}
	return limiter.Micros(time.Since(p.started).Microseconds())
}

// holdGoroutines stops those that read the clock in the next while, until release is called.
func (m *machine) holdGoroutines(while time.Duration) (release func()) {
	trap := make(chan struct{})
	m.trap.Store(&trap)
	time.Sleep(while)
	m.trap.Store(nil)
	return func() { close(trap) }
}

func (m *machine) drawHiccup(longest int64) time.Duration {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.random.IntN(3) > 0 {
		return 0
	}
	return time.Duration(m.random.Int64N(longest))
}

// start starts a process, unless there is one. Only the world's own goroutine calls it.
func (m *machine) start() {
	if m.up() {
		return
	}
	w := m.world
	p := &process{machine: m, started: time.Now(), endpoint: &endpoint{network: w.network, address: m.address}}
	p.disk = &disk{kill: p.kill, random: fork(w.random), contents: m.contents, health: m.health}
	// The machines of one cluster have the same first letter.
	p.disk.stored = func(entries []*raft.Log) { w.checkLogMatching(m.id[:1], entries) }
	steady, gauge := clock.New(p), &memory.Gauge{}
	var err error
	p.node, err = cluster.Open(cluster.Config{
		ID: m.id, Peers: m.peers, Join: m.peers == nil, RequestTimeout: w.requestTimeout, SnapshotBytes: snapshotBytes,
		Network: p.endpoint, Storage: storage{raftstore.New(p.disk, p.disk), m.contents.incarnation}, Clock: steady,
		Memory: enginememory.Of(gauge), Room: func() int64 { return math.MaxInt64 },
		Fatal: func(err error) {
			if !p.dead.Load() {
				w.fail(fmt.Errorf("%s has given up: %w", m.id, err))
			}
		},
	})
	if err != nil {
		w.fail(fmt.Errorf("%s cannot start: %w", m.id, err))
		return
	}
	p.router = shard.New(shard.Config{
		Member: p.node, Backup: backUpToMemory, Clock: steady, RequestTimeout: w.requestTimeout, MoveRecords: moveRecords, MigrationChunkBytes: migrationChunkBytes,
		Connect: func(clusterID string, peers []string) shard.Remote { return p.node.RemoteOf(clusterID, peers) },
	})
	p.service = service.New(service.Config{Node: p.router, Shards: p.router, Clock: steady, Memory: gauge})
	w.starts++
	m.mu.Lock()
	defer m.mu.Unlock()
	m.process = p
}

func backUpToMemory(e *engine.Engine) (io.ReadCloser, error) {
	var backup bytes.Buffer
	_, err := persistence.WriteSnapshot(&backup, e.Cut(), nil)
	return io.NopCloser(&backup), err
}

// kill cuts the process off from its disk and the network in one instant. Goroutines cannot be
// killed, so it is then closed, where nobody sees what it does.
func (p *process) kill() {
	m := p.machine
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.process != p {
		return
	}
	p.dead.Store(true)
	p.endpoint.die()
	m.process, m.contents = nil, p.disk.detach()
	m.world.closing.Go(func() {
		p.users.Wait()
		p.service.Close()
		p.router.Stop()
		defer p.router.Wait()
		if err := p.node.Close(); err != nil {
			m.world.fail(fmt.Errorf("%s cannot close: %w", m.id, err))
		}
	})
}

// use calls work with the live process, and reports whether there was one.
func (m *machine) use(work func(*process)) bool {
	m.mu.Lock()
	p := m.process
	if p != nil {
		p.users.Add(1)
		defer p.users.Done()
	}
	m.mu.Unlock()
	if p != nil {
		work(p)
	}
	return p != nil
}

func (m *machine) up() bool { return m.use(func(*process) {}) }
func (m *machine) kill()    { m.use((*process).kill) }

// stop is SIGTERM.
func (m *machine) stop() {
	m.use(func(p *process) { p.node.HandOver() })
	m.kill()
}

func (m *machine) wipe() {
	m.kill()
	m.contents = emptyContents(m.world.random)
}

// copyDisk returns a crash-consistent copy of the data directory, as a volume snapshot would. The process may be running.
func (m *machine) copyDisk() (copied contents) {
	running := m.use(func(p *process) {
		defer p.disk.lock().Unlock()
		copied = p.disk.clone()
	})
	if !running {
		return m.contents.clone()
	}
	return copied
}

// restoreDisk kills the process and replaces the data directory with a result of copyDisk. It does not restart the process.
// After restoring a majority of a cluster, call world.resetLogHistory.
func (m *machine) restoreDisk(copied contents) {
	m.kill()
	m.contents = copied.clone()
}

func (m *machine) setHealth(h health) {
	m.health = h
	m.use(func(p *process) { p.disk.setHealth(h) })
}

// status is empty for a machine that is down.
func (m *machine) status() (status node.Status) {
	m.use(func(p *process) { status = p.service.Status() })
	return status
}

// send is a workload.Caller.
func (m *machine) send(calls []workload.Call) []workload.Reply {
	replies := make([]workload.Reply, len(calls))
	for i := range replies {
		replies[i] = workload.Reply{Outcome: workload.Refused, Cause: workload.NodeDown}
	}
	m.use(func(p *process) {
		b := p.service.Batch()
		defer p.service.Release(b)
		for _, call := range calls {
			for _, op := range call.Ops {
				added := b.Add(op.Kind)
				*added = op
				if call.Policy != "" {
					b.UsePolicy(added, service.PolicyRequest{Default: []byte(call.Policy)})
				}
			}
			if err := b.Accept(); err != nil {
				m.world.fail(fmt.Errorf("%+v is invalid: %w", call, err))
				return
			}
		}
		began := time.Now()
		p.service.Execute(b)
		if took := time.Since(began); took > m.world.longestCall() && !p.dead.Load() {
			m.world.fail(fmt.Errorf("%s has held a call for %v", m.id, took))
		}
		results, dead := b.Results, p.dead.Load()
		for i, call := range calls {
			replies[i], results = replyTo(call, results[:len(call.Ops)]), results[len(call.Ops):]
			if dead {
				replies[i] = workload.Reply{Outcome: workload.Unknown, Cause: workload.BrokenConnection}
			}
		}
	})
	return replies
}

// replyTo returns what a client of the Redis protocol would make of a call's results.
func replyTo(call workload.Call, results []limiter.Result) workload.Reply {
	switch status := results[0].Status; {
	case status == limiter.NoLeader:
		return workload.Reply{Outcome: workload.Refused, Cause: workload.NoLeader}
	case status == limiter.DiskRefused:
		return workload.Reply{Outcome: workload.Refused, Cause: workload.DiskRefused}
	case status == limiter.Uncertain:
		return workload.Reply{Outcome: workload.Unknown, Cause: workload.Uncertain}
	case status == limiter.UnknownID:
		return workload.Reply{Outcome: workload.Answered}
	case status != limiter.OK:
		return workload.Reply{Outcome: workload.Surprising, Cause: service.StatusError(status).Error()}
	case call.Verb == workload.MultiCheck:
		results = append([]limiter.Result{limiter.Overall(results)}, results...)
	}
	var numbers []int64
	for _, r := range results {
		five := []int64{0, int64(r.Limit), int64(r.Remaining), r.Wait.Ceil(limiter.Millisecond), r.Reset.Ceil(limiter.Millisecond)}
		if r.Allowed {
			five[0] = 1
		}
		numbers = append(numbers, five...)
	}
	if slices.Contains([]workload.Verb{workload.Settle, workload.Reset, workload.Release, workload.Clear}, call.Verb) {
		numbers = numbers[:1]
	}
	return workload.Reply{Outcome: workload.Answered, Numbers: numbers}
}

// fork returns a source of its own for another goroutine.
func fork(random *rand.Rand) *rand.Rand { return rand.New(rand.NewPCG(random.Uint64(), 0)) }
