package cluster

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/cluster/peer"
	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/clock"
	"github.com/limitkv/limitkv/internal/format"
	_ "github.com/limitkv/limitkv/internal/onethread"
)

// The tests of whole nodes run on virtual time, with disks and a network in memory.

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	os.Exit(m.Run())
}

// memoryDisk is a Storage whose writes can be slowed or held up. As on a real one, an append
// syncs once and a write to the stable store twice.
type memoryDisk struct {
	*raft.InmemStore
	snapshots   raft.SnapshotStore
	incarnation string
	seed        *engine.Engine
	format      atomic.Uint32
	syncTime    atomic.Int64
	held        atomic.Pointer[chan struct{}]
	since       atomic.Pointer[time.Time]
}

func newMemoryDisk() *memoryDisk {
	return &memoryDisk{InmemStore: raft.NewInmemStore(), snapshots: raft.NewInmemSnapshotStore(), incarnation: strings.ToLower(rand.Text())}
}

func (d *memoryDisk) write(syncs int64) {
	d.since.Store(new(time.Now()))
	defer d.since.Store(nil)
	time.Sleep(time.Duration(syncs * d.syncTime.Load()))
	if released := d.held.Load(); released != nil {
		<-*released
	}
}

func (d *memoryDisk) hold() (release func()) {
	released := make(chan struct{})
	d.held.Store(&released)
	return sync.OnceFunc(func() { close(released) })
}

func (d *memoryDisk) StoreLogs(entries []*raft.Log) error {
	d.write(1)
	return d.InmemStore.StoreLogs(entries)
}

func (d *memoryDisk) Set(key, value []byte) error {
	d.write(2)
	return d.InmemStore.Set(key, value)
}

func (d *memoryDisk) SetUint64(key []byte, value uint64) error {
	d.write(2)
	return d.InmemStore.SetUint64(key, value)
}

func (d *memoryDisk) Stalled() bool {
	since := d.since.Load()
	return since != nil && time.Since(*since) > time.Second
}

func (d *memoryDisk) RaiseFormat(v format.Version) error {
	d.format.Store(uint32(v))
	return nil
}

func (d *memoryDisk) SnapshotStore() raft.SnapshotStore { return d.snapshots }
func (d *memoryDisk) Incarnation() string               { return d.incarnation }
func (d *memoryDisk) Seed() (*engine.Engine, error)     { return d.seed, nil }
func (*memoryDisk) DropSeed() error                     { return nil }
func (*memoryDisk) Size() int64                         { return 0 }
func (*memoryDisk) Close() error                        { return nil }

// memoryNetwork is one node's end of a peer.Network.
type memoryNetwork struct {
	address string
	// listeners has, by address, a function that takes a connection or refuses it.
	listeners *sync.Map
	// open counts the connections that this node has accepted and not closed.
	open atomic.Int64
	// delay holds back all that this node sends.
	delay atomic.Int64
}

type acceptFunc = func(peer.Route, net.Conn) bool

func (n *memoryNetwork) Address() string { return n.address }

func (n *memoryNetwork) Listen(ctx context.Context, admit func(peer.Route) bool, handle func(peer.Route, net.Conn)) {
	var running sync.WaitGroup
	defer running.Wait()
	arrivals := make(chan func())
	n.listeners.Store(n.address, func(route peer.Route, conn net.Conn) bool {
		if !admit(route) {
			return false
		}
		select {
		case arrivals <- func() { handle(route, n.bufferWrites(conn, &n.open)) }:
			return true
		case <-ctx.Done():
			return false
		}
	})
	for {
		select {
		case serve := <-arrivals:
			running.Go(serve)
		case <-ctx.Done():
			return
		}
	}
}

func (n *memoryNetwork) Dial(_ context.Context, address string, route peer.Route) (net.Conn, error) {
	near, far := net.Pipe()
	if accept, found := n.listeners.Load(address); !found || !accept.(acceptFunc)(route, far) {
		return nil, errors.New("connection refused")
	}
	return n.bufferWrites(near, new(atomic.Int64)), nil
}

type packet struct {
	data []byte
	due  time.Time
}

// bufferedConn is an end of a net.Pipe whose writes do not wait for the reader.
type bufferedConn struct {
	net.Conn
	delay  *atomic.Int64
	queue  chan packet
	closed chan struct{}
	close  func()
}

func (n *memoryNetwork) bufferWrites(conn net.Conn, open *atomic.Int64) net.Conn {
	open.Add(1)
	c := &bufferedConn{Conn: conn, delay: &n.delay, queue: make(chan packet, 256), closed: make(chan struct{})}
	c.close = sync.OnceFunc(func() {
		open.Add(-1)
		close(c.closed)
	})
	go func() {
		for {
			select {
			case p := <-c.queue:
				select {
				case <-time.After(time.Until(p.due)):
					_, _ = conn.Write(p.data) // The reading side notices a broken pipe.
				case <-c.closed:
				}
			case <-c.closed:
				return
			}
		}
	}()
	return c
}

func (c *bufferedConn) Write(p []byte) (int, error) {
	select {
	case c.queue <- packet{slices.Clone(p), time.Now().Add(time.Duration(c.delay.Load()))}:
		return len(p), nil
	case <-c.closed:
		return 0, net.ErrClosed
	}
}

func (c *bufferedConn) SetDeadline(t time.Time) error { return c.SetReadDeadline(t) }

func (c *bufferedConn) Close() error {
	c.close()
	return c.Conn.Close()
}

// testNode is a node that can be stopped and started again. It is its own clock source and gauge.
type testNode struct {
	*Node
	t        *testing.T
	settings Config
	disk     *memoryDisk
	network  *memoryNetwork
	skew     atomic.Int64
	pressure atomic.Uint32
	drains   atomic.Int32
}

func (n *testNode) Elapsed() limiter.Micros    { return limiter.Micros(time.Now().UnixMicro()) }
func (n *testNode) Wall() limiter.Micros       { return n.Elapsed() + limiter.Micros(n.skew.Load()) }
func (n *testNode) Pressure() limiter.Pressure { return limiter.Pressure(n.pressure.Load()) }
func (*testNode) Sweep(*engine.Engine)         {}

func (n *testNode) start() {
	config := n.settings
	config.Storage, config.Network, config.Clock, config.Memory = n.disk, n.network, clock.New(n), n
	config.Drain = func() func() { return func() { n.drains.Add(1) } }
	var err error
	n.Node, err = Open(config)
	require.NoError(n.t, err)
	synctest.Wait() // It now listens.
}

func (n *testNode) stop() {
	if n.Node != nil {
		require.NoError(n.t, n.Close())
		n.Node = nil
	}
}

const testLimit = 1000

func checkOp(key string) limiter.Op {
	rule := limiter.Rule{Algorithm: limiter.Fixed, Window: limiter.Day, Limit: testLimit, Capacity: testLimit}
	return limiter.Op{Kind: limiter.Check, Key: []byte(key), Rule: rule, Cost: 1}
}

// needsV2 returns a check that V1 cannot hold.
func needsV2(key string) limiter.Op {
	op := checkOp(key)
	op.Pressure = limiter.NoNewKeys
	return op
}

func encodeOps(ops ...limiter.Op) []byte { return new(limiter.Encoder).Append(nil, ops) }

func (n *testNode) execute(ops ...limiter.Op) []limiter.Result {
	b := engine.Batch{Ops: ops}
	n.Execute(&b)
	return b.Results
}

func (n *testNode) check(key string) limiter.Result { return n.execute(checkOp(key))[0] }

type testCluster struct {
	t         *testing.T
	nodes     []*testNode
	listeners sync.Map
}

// add describes a node, and does not start it.
func (c *testCluster) add(peers map[string]string) *testNode {
	id := fmt.Sprintf("n%d", len(c.nodes)+1)
	n := &testNode{
		t: c.t, disk: newMemoryDisk(), network: &memoryNetwork{address: id + ":1", listeners: &c.listeners},
		settings: Config{ID: id, Peers: peers, Join: peers == nil, RequestTimeout: 3 * time.Second, Fatal: func(err error) { c.t.Error(err) }},
	}
	c.nodes = append(c.nodes, n)
	return n
}

// runEmpty runs a test on a cluster that has no nodes yet.
func runEmpty(t *testing.T, test func(*testing.T, *testCluster)) {
	synctest.Test(t, func(t *testing.T) {
		c := &testCluster{t: t}
		defer c.stop()
		test(t, c)
	})
}

func (c *testCluster) addFounders() {
	peers := map[string]string{"n1": "n1:1", "n2": "n2:1", "n3": "n3:1"}
	for range peers {
		c.add(peers)
	}
}

// runCluster runs a test on three nodes that are ready.
func runCluster(t *testing.T, test func(*testing.T, *testCluster)) {
	runEmpty(t, func(t *testing.T, c *testCluster) {
		c.addFounders()
		c.start()
		test(t, c)
	})
}

// start starts the nodes that are down, and waits until all are ready.
func (c *testCluster) start() {
	c.t.Helper()
	for _, n := range c.nodes {
		if n.Node == nil {
			n.start()
		}
	}
	c.await("all are ready", func() bool {
		return !slices.ContainsFunc(c.nodes, func(n *testNode) bool { return !n.Status().Ready })
	})
}

func (c *testCluster) stop() {
	for _, n := range c.nodes {
		n.stop()
	}
}

func (c *testCluster) await(what string, condition func() bool) {
	c.t.Helper()
	began := time.Now()
	for ; !condition(); time.Sleep(10 * time.Millisecond) {
		require.Less(c.t, time.Since(began), 2*time.Minute, "waiting until "+what)
	}
}

func (c *testCluster) leader() (leader *testNode, others []*testNode) {
	c.t.Helper()
	at := -1
	c.await("a node leads", func() bool {
		at = slices.IndexFunc(c.nodes, func(n *testNode) bool { return n.Node != nil && n.leadership.leading() != 0 })
		return at >= 0
	})
	return c.nodes[at], slices.Delete(slices.Clone(c.nodes), at, at+1)
}
