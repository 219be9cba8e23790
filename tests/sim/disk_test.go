package sim

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"sync"
	"syscall"
	"time"

	"github.com/hashicorp/raft"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/internal/fault"
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/persistence/raftstore"
)

const (
	// usualWriteTime is the longest that a healthy disk takes to write and sync.
	usualWriteTime = 2 * time.Millisecond
	// stallPoll is how often a stalled write looks whether it may go on.
	stallPoll = 20 * time.Millisecond
)

// contents is what has been synced to a disk.
type contents struct {
	incarnation string
	entries     map[uint64]*raft.Log
	first, last uint64
	values      map[string][]byte
	numbers     map[string]uint64
	snapshot    *draft
}

func emptyContents(random *rand.Rand) contents {
	return contents{
		incarnation: fmt.Sprintf("%016x", random.Uint64()),
		entries:     map[uint64]*raft.Log{}, values: map[string][]byte{}, numbers: map[string]uint64{},
	}
}

// health is what is wrong with a disk.
type health struct {
	stalled, full bool
	// slow is added to every write.
	slow time.Duration
	// crashAt kills the process when it gets there.
	crashAt fault.Point
}

// disk is one process's view of its machine's disk. It is a raftstore.Database and a
// raft.SnapshotStore. A write takes time and becomes durable at some moment within that time, so
// a crash may lose it or keep it, but only whole.
type disk struct {
	// stored is told of the entries that become durable, and kill ends the process.
	stored func([]*raft.Log)
	kill   func()

	mu     sync.Mutex
	random *rand.Rand
	contents
	health health
	// detached is set once the process is dead. What it writes then reaches no other process.
	detached bool
}

func (d *disk) lock() *sync.Mutex {
	d.mu.Lock()
	return &d.mu
}

// detach returns what the next process will find.
func (d *disk) detach() contents {
	defer d.lock().Unlock()
	d.detached, d.health = true, health{}
	return d.clone()
}

// clone returns a copy of c that later writes do not modify. Log entries and snapshots are immutable and shared.
func (c *contents) clone() contents {
	copied := *c
	copied.entries = maps.Clone(c.entries)
	copied.values = maps.Clone(c.values)
	copied.numbers = maps.Clone(c.numbers)
	return copied
}

func (d *disk) setHealth(h health) {
	defer d.lock().Unlock()
	if !d.detached {
		d.health = h
	}
}

func (d *disk) currentHealth() health {
	defer d.lock().Unlock()
	return d.health
}

func (d *disk) write(change func()) error {
	d.mu.Lock()
	total := d.health.slow + time.Duration(d.random.Int64N(int64(usualWriteTime)))
	untilDurable := time.Duration(d.random.Int64N(int64(total) + 1))
	d.mu.Unlock()

	time.Sleep(untilDurable)
	for d.currentHealth().stalled {
		time.Sleep(stallPoll)
	}
	if d.currentHealth().full {
		return syscall.ENOSPC
	}
	d.mu.Lock()
	change()
	d.mu.Unlock()
	time.Sleep(total - untilDurable)
	return nil
}

func (d *disk) pass(point fault.Point) {
	if d.currentHealth().crashAt == point {
		d.kill()
	}
}

func (d *disk) FirstIndex() (uint64, error) {
	defer d.lock().Unlock()
	return d.first, nil
}

func (d *disk) LastIndex() (uint64, error) {
	defer d.lock().Unlock()
	return d.last, nil
}

func (d *disk) GetLog(index uint64, entry *raft.Log) error {
	defer d.lock().Unlock()
	if d.entries[index] == nil {
		return raft.ErrLogNotFound
	}
	*entry = *d.entries[index]
	return nil
}

func (d *disk) StoreLog(entry *raft.Log) error { return d.StoreLogs([]*raft.Log{entry}) }

func (d *disk) StoreLogs(entries []*raft.Log) error {
	return d.write(func() {
		for _, entry := range entries {
			d.entries[entry.Index] = new(*entry)
			d.include(entry.Index)
		}
		if !d.detached {
			d.stored(entries)
		}
	})
}

func (c *contents) include(index uint64) {
	if c.first == 0 || index < c.first {
		c.first = index
	}
	c.last = max(c.last, index)
}

func (d *disk) DeleteRange(from, to uint64) error {
	return d.write(func() {
		maps.DeleteFunc(d.entries, func(index uint64, _ *raft.Log) bool { return from <= index && index <= to })
		d.first, d.last = 0, 0
		for index := range d.entries {
			d.include(index)
		}
	})
}

func (d *disk) Set(key, value []byte) error {
	return d.write(func() { d.values[string(key)] = bytes.Clone(value) })
}

func (d *disk) Get(key []byte) ([]byte, error) {
	defer d.lock().Unlock()
	return d.values[string(key)], nil
}

func (d *disk) SetUint64(key []byte, value uint64) error {
	return d.write(func() { d.numbers[string(key)] = value })
}

func (d *disk) GetUint64(key []byte) (uint64, error) {
	defer d.lock().Unlock()
	return d.numbers[string(key)], nil
}

func (*disk) Close() error { return nil }

// draft is a snapshot, which is lost in a crash unless Close has made it the disk's.
type draft struct {
	disk  *disk
	meta  raft.SnapshotMeta
	state []byte
	ended bool
}

func (d *disk) Create(
	version raft.SnapshotVersion, index, term uint64, members raft.Configuration, membersIndex uint64, _ raft.Transport,
) (raft.SnapshotSink, error) {
	return &draft{disk: d, meta: raft.SnapshotMeta{
		Version: version, ID: fmt.Sprint(term, "-", index), Index: index, Term: term, Configuration: members, ConfigurationIndex: membersIndex,
	}}, nil
}

func (d *disk) List() ([]*raft.SnapshotMeta, error) {
	defer d.lock().Unlock()
	if d.snapshot == nil {
		return nil, nil
	}
	return []*raft.SnapshotMeta{new(d.snapshot.meta)}, nil
}

func (d *disk) Open(id string) (*raft.SnapshotMeta, io.ReadCloser, error) {
	d.pass(fault.DuringInstall)
	defer d.lock().Unlock()
	if d.snapshot == nil || d.snapshot.meta.ID != id {
		return nil, nil, errors.New("a later snapshot has replaced it")
	}
	return new(d.snapshot.meta), io.NopCloser(bytes.NewReader(d.snapshot.state)), nil
}

func (s *draft) ID() string { return s.meta.ID }

// Write takes no time. The engine holds a mutex while it is scanned, and virtual time stands
// still while anyone waits for a mutex.
func (s *draft) Write(p []byte) (int, error) {
	s.disk.pass(fault.DuringSnapshot)
	if s.disk.currentHealth().full {
		return 0, syscall.ENOSPC
	}
	s.state = append(s.state, p...)
	return len(p), nil
}

func (s *draft) Cancel() error {
	s.ended = true
	return nil
}

func (s *draft) Close() error {
	if s.ended {
		return nil
	}
	s.ended, s.meta.Size = true, int64(len(s.state))
	return s.disk.write(func() {
		if old := s.disk.snapshot; old == nil || old.meta.Index <= s.meta.Index {
			s.disk.snapshot = s
		}
	})
}

// storage is a cluster.Storage: the real raftstore.Store on a simulated disk.
type storage struct {
	*raftstore.Store
	incarnation string
}

func (s storage) SnapshotStore() raft.SnapshotStore { return s.Snapshots() }
func (s storage) Incarnation() string               { return s.incarnation }
func (storage) Seed() (*engine.Engine, error)       { return nil, nil }
func (storage) DropSeed() error                     { return nil }
func (storage) RaiseFormat(format.Version) error    { return nil }
func (storage) Size() int64                         { return 0 }
