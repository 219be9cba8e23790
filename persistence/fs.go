package persistence

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/limitkv/limitkv/internal/fault"
)

// FS is one directory. It is an interface so that a test can drop what was not synced.
type FS interface {
	// List returns the files' names in order.
	List() ([]string, error)
	Open(name string) (io.ReadCloser, error)
	// Create makes an empty file, replacing any of that name.
	Create(name string) (File, error)
	// Truncate sets a file's size. What it adds is zeros, and has no room reserved for it.
	Truncate(name string, size int) error
	// SyncFile makes a file's size and content durable.
	SyncFile(name string) error
	Rename(from, to string) error
	Remove(name string) error
	// Sync makes creations, renames and removals durable.
	Sync() error
}

// File is a file being written.
type File interface {
	io.WriteCloser
	Sync() error
	// Map maps the first size bytes, which have been written. If it succeeds, the mapping
	// takes the file over and closes it.
	Map(size int) (Mapping, error)
}

// Mapping is a file in memory. What is stored there survives a crash of the process at once,
// and a power cut after Sync.
type Mapping interface {
	Bytes() []byte
	Sync() error
	// Evict takes the pages out of the process's resident memory. They stay in the kernel's cache,
	// synced or not. It may be called at any time, and does nothing after Close.
	Evict()
	Close() error
}

func readFile(dir FS, name string, into *bytes.Buffer) error {
	file, err := dir.Open(name)
	if err != nil {
		return err
	}
	into.Reset()
	_, err = into.ReadFrom(file)
	return errors.Join(err, file.Close())
}

// writeFile makes a file with what write puts in it and syncs it, or leaves no file behind.
func writeFile(dir FS, name string, write func(File) error) error {
	file, err := dir.Create(name)
	if err != nil {
		return err
	}
	if err = write(file); err == nil {
		err = file.Sync()
	}
	if err = errors.Join(err, file.Close()); err != nil {
		return errors.Join(err, dir.Remove(name))
	}
	return nil
}

// replaceFile is writeFile for a file that may exist. A crash leaves the old one or the new one.
func replaceFile(dir FS, name string, write func(File) error) error {
	draft := name + ".tmp"
	if err := writeFile(dir, draft, write); err != nil {
		return err
	}
	if err := dir.Rename(draft, name); err != nil {
		return errors.Join(err, dir.Remove(draft))
	}
	return dir.Sync()
}

type osFS string

func (dir osFS) path(name string) string { return filepath.Join(string(dir), name) }

func (dir osFS) List() (names []string, err error) {
	entries, err := os.ReadDir(string(dir))
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names, err
}

func (dir osFS) Open(name string) (io.ReadCloser, error) { return os.Open(dir.path(name)) }

func (dir osFS) Create(name string) (File, error) {
	if err := fault.Disk(); err != nil {
		return nil, err
	}
	file, err := os.OpenFile(dir.path(name), os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o600)
	return osFile{file}, err
}

func (dir osFS) Truncate(name string, size int) error {
	return os.Truncate(dir.path(name), int64(size))
}

func (dir osFS) SyncFile(name string) error   { return SyncPath(dir.path(name)) }
func (dir osFS) Rename(from, to string) error { return os.Rename(dir.path(from), dir.path(to)) }
func (dir osFS) Remove(name string) error     { return os.Remove(dir.path(name)) }
func (dir osFS) Sync() error                  { return SyncPath(string(dir)) }

// SyncPath makes a file or a folder durable.
func SyncPath(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}

type osFile struct{ *os.File }

func (f osFile) Map(size int) (Mapping, error) {
	data, err := unix.Mmap(int(f.Fd()), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, err
	}
	return &osMapping{data: data, file: f.File, msyncFlushesDrive: runtime.GOOS == "linux"}, nil
}

type osMapping struct {
	// mu keeps Evict from running during Close, after which the addresses may be anyone's.
	mu   sync.Mutex
	data []byte
	file *os.File
	// msyncFlushesDrive is true on Linux. On macOS msync only hands the pages to the drive, and
	// it takes the F_FULLFSYNC of os.File.Sync to get them out of the drive's cache.
	msyncFlushesDrive bool
}

func (m *osMapping) Bytes() []byte { return m.data }

func (m *osMapping) Evict() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.data != nil {
		_ = unix.Madvise(m.data, unix.MADV_DONTNEED) // It is only advice.
	}
}

func (m *osMapping) Close() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	err := errors.Join(unix.Munmap(m.data), m.file.Close())
	m.data = nil
	return err
}

func (m *osMapping) Sync() error {
	_ = fault.Disk() // A sync can stall, but does not need room.
	if err := unix.Msync(m.data, unix.MS_SYNC); err != nil || m.msyncFlushesDrive {
		return err
	}
	return m.file.Sync()
}
