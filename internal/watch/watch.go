// Package watch tells when configuration files should be read again: when their content has
// changed, or the process got SIGHUP.
//
// It polls and compares content. Notifications from the kernel would miss a symbolic link that
// is swapped further up the path, which is how Kubernetes updates a volume, and any change on a
// network file system.
package watch

import (
	"context"
	"crypto/sha256"
	"fmt"
	"hash"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

const (
	// Interval is the time between polls. A change is reported within two of them.
	Interval = 250 * time.Millisecond
	// maxFileBytes is more than any configuration file has, and bounds the work of a poll.
	maxFileBytes = 16 << 20
)

// Watcher watches some paths. A path is a file, or a directory whose files are watched, apart
// from hidden ones and those in subdirectories. A path need not exist.
type Watcher struct {
	paths []string
	// reported is the content that the caller is taken to have read.
	reported digest
}

type digest [sha256.Size]byte

// New notes the present content. Call it before reading the files, so that no change is missed.
func New(paths ...string) *Watcher {
	w := &Watcher{paths: paths}
	w.reported = w.digest()
	return w
}

// Run calls reload after each change and each SIGHUP, until ctx ends. A change counts once two
// polls in a row agree, so that a file is not read while it is being written.
func (w *Watcher) Run(ctx context.Context, reload func()) {
	hangUps := make(chan os.Signal, 1)
	signal.Notify(hangUps, syscall.SIGHUP)
	defer signal.Stop(hangUps)
	w.run(ctx, hangUps, reload)
}

func (w *Watcher) run(ctx context.Context, hangUps <-chan os.Signal, reload func()) {
	for previous := w.reported; ; {
		forced := false
		select {
		case <-ctx.Done():
			return
		case <-hangUps:
			forced = true
		case <-time.After(Interval):
		}
		current := w.digest()
		if forced || current == previous && current != w.reported {
			w.reported = current
			reload()
		}
		previous = current
	}
}

func (w *Watcher) digest() digest {
	sum := sha256.New()
	for _, path := range w.paths {
		addFile(sum, path)
		if info, err := os.Stat(path); err != nil || !info.IsDir() {
			continue
		}
		entries, _ := os.ReadDir(path) // One that cannot be listed counts as empty.
		for _, entry := range entries {
			if !strings.HasPrefix(entry.Name(), ".") {
				addFile(sum, filepath.Join(path, entry.Name()))
			}
		}
	}
	return digest(sum.Sum(nil))
}

// addFile hashes a file's name and content. A failure to read is part of the content, since
// the caller will want to report it, and to hear when it has been mended.
func addFile(sum hash.Hash, path string) {
	size, err := copyFile(sum, path)
	_, _ = fmt.Fprintf(sum, "%q %d %v\n", path, size, err) // Writing to a hash cannot fail.
}

func copyFile(to io.Writer, path string) (int64, error) {
	// Reading a pipe would take its content away from the caller.
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return 0, err
	}
	file, err := os.Open(path)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	const bufferBytes = 1 << 10 // Most files are this small, and an idle server should make little garbage.
	return io.CopyBuffer(to, io.LimitReader(file, maxFileBytes), make([]byte, bufferBytes))
}
