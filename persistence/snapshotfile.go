package persistence

import (
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/limitkv/limitkv/engine"
)

func readSnapshotFile(dir FS) (Snapshot, error) {
	file, err := dir.Open(snapshotName)
	if err != nil {
		return Snapshot{}, err
	}
	snapshot, err := ReadSnapshot(file)
	if err = errors.Join(err, file.Close()); err != nil {
		return Snapshot{}, fmt.Errorf("%s: %w", snapshotName, err)
	}
	return snapshot, nil
}

// saveSnapshot replaces the directory's snapshot with one of e, durably or not at all.
func saveSnapshot(dir FS, e *engine.Engine) (size int64, err error) {
	err = replaceFile(dir, snapshotName, func(file File) (err error) {
		size, err = WriteSnapshot(&steadyWriter{file: file}, e.Cut(), nil)
		return err
	})
	return size, err
}

// steadyWriter syncs as it goes, so that the log's syncs never queue behind one huge flush.
type steadyWriter struct {
	file     File
	unsynced int
}

func (w *steadyWriter) Write(p []byte) (int, error) {
	const syncEvery = 16 << 20
	n, err := w.file.Write(p)
	w.unsynced += n
	if err == nil && w.unsynced >= syncEvery {
		w.unsynced, err = 0, w.file.Sync()
	}
	return n, err
}

// Backup writes a snapshot of e to a nameless file in dir (the system's temporary
// directory if empty) and returns it, rewound. A slow reader then holds up nothing.
func Backup(dir string, e *engine.Engine) (io.ReadCloser, error) {
	file, err := os.CreateTemp(dir, "backup-*.tmp")
	if err != nil {
		return nil, err
	}
	if err = os.Remove(file.Name()); err == nil {
		_, err = WriteSnapshot(file, e.Cut(), nil)
	}
	if err == nil {
		_, err = file.Seek(0, io.SeekStart)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}
