package persistence

import (
	"bytes"
	"io"
	"io/fs"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
)

// disk is an FS in memory that knows what has been synced.
type disk struct {
	mu sync.Mutex
	// names is the directory, and durable what it was at its last sync.
	names, durable map[string]*diskFile
	// stores is held by whoever stores into mappings, so that the disk sees them between stores.
	stores atomic.Pointer[sync.Mutex]
	// before, if set, runs ahead of every change and sync, with mu held.
	before func()
	// full refuses anything that needs room, and stalled holds up syncs of the log.
	full    atomic.Bool
	stalled atomic.Pointer[chan struct{}]
}

type diskFile struct {
	disk *disk
	// data is what the process sees, and durable what it was at its last sync.
	data, durable []byte
	// offset is where the next Write goes.
	offset int
}

func newDisk() *disk { return &disk{names: map[string]*diskFile{}, durable: map[string]*diskFile{}} }

func (d *disk) do(change func()) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if stores := d.stores.Load(); stores != nil {
		stores.Lock()
		defer stores.Unlock()
	}
	if d.before != nil {
		d.before()
	}
	change()
	return nil
}

// afterKill returns the disk as the next process would find it. The caller holds mu.
func (d *disk) afterKill() *disk {
	next := newDisk()
	copies := map[*diskFile]*diskFile{}
	for from, to := range map[*map[string]*diskFile]map[string]*diskFile{&d.names: next.names, &d.durable: next.durable} {
		for name, f := range *from {
			if copies[f] == nil {
				copies[f] = &diskFile{disk: next, data: bytes.Clone(f.data), durable: f.durable}
			}
			to[name] = copies[f]
		}
	}
	return next
}

// afterPowerCut returns a disk on which each name and each sector that was not synced is
// old or new by chance. The caller holds mu.
func (d *disk) afterPowerCut(r *rand.Rand) *disk {
	next, newShare := newDisk(), []float64{0, 0.5, 0.95}[r.IntN(3)]
	all := maps.Clone(d.names)
	maps.Copy(all, d.durable)
	for _, name := range slices.Sorted(maps.Keys(all)) {
		f := d.durable[name]
		if r.Float64() < newShare {
			f = d.names[name]
		}
		if f == nil {
			continue
		}
		data := make([]byte, len(f.durable))
		if r.Float64() < newShare {
			data = make([]byte, len(f.data))
		}
		copy(data, f.durable)
		for at := 0; at < min(len(data), len(f.data)); at += sectorBytes {
			if r.Float64() < newShare {
				copy(data[at:], f.data[at:min(at+sectorBytes, len(f.data))])
			}
		}
		next.names[name] = &diskFile{disk: next, data: data, durable: bytes.Clone(data)}
	}
	next.durable = maps.Clone(next.names)
	return next
}

func (d *disk) List() ([]string, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Sorted(maps.Keys(d.names)), nil
}

func (d *disk) Open(name string) (io.ReadCloser, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.names[name] == nil {
		return nil, fs.ErrNotExist
	}
	return io.NopCloser(bytes.NewReader(d.names[name].data)), nil
}

func (d *disk) Create(name string) (File, error) {
	f := &diskFile{disk: d}
	return f, d.do(func() { d.names[name] = f })
}

func (d *disk) Truncate(name string, size int) error {
	return d.do(func() {
		f := d.names[name]
		f.data = append(f.data[:min(size, len(f.data))], make([]byte, max(size-len(f.data), 0))...)
	})
}

func (d *disk) SyncFile(name string) error {
	return d.do(func() { d.names[name].durable = bytes.Clone(d.names[name].data) })
}

func (d *disk) Rename(from, to string) error {
	return d.do(func() {
		d.names[to] = d.names[from]
		delete(d.names, from)
	})
}

func (d *disk) Remove(name string) error { return d.do(func() { delete(d.names, name) }) }
func (d *disk) Sync() error              { return d.do(func() { d.durable = maps.Clone(d.names) }) }

func (f *diskFile) Write(p []byte) (int, error) {
	if f.disk.full.Load() {
		return 0, syscall.ENOSPC
	}
	return len(p), f.disk.do(func() {
		overwritten := copy(f.data[f.offset:], p)
		f.data, f.offset = append(f.data, p[overwritten:]...), f.offset+len(p)
	})
}

func (f *diskFile) Sync() error  { return f.disk.do(func() { f.durable = bytes.Clone(f.data) }) }
func (f *diskFile) Close() error { return nil }

func (f *diskFile) Map(int) (Mapping, error) { return diskMapping{f}, nil }

type diskMapping struct{ *diskFile }

func (m diskMapping) Bytes() []byte { return m.data }

func (diskMapping) Evict() {}

func (m diskMapping) Sync() error {
	if resume := m.disk.stalled.Load(); resume != nil {
		<-*resume
	}
	return m.diskFile.Sync()
}
