package persistence

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/clock"
)

// A node that starts with its wall clock far ahead would count the error as downtime, and expire its
// state. Within one boot, the boot anchor prevents that. After a reboot, a backup makes it reversible.

const (
	// bootAnchorName has one line: the quoted boot ID, the boot time and a checksum. The file is optional.
	bootAnchorName = "boot-anchor"
	// maxBootAnchorDrift is how far the stored anchor may be from the clock before it is rewritten.
	maxBootAnchorDrift = clock.Tolerance / 2

	downtimeBackupPrefix = "before-downtime-"
	// maxDowntimeWithoutBackup is the longest downtime that is taken from the wall clock without a backup.
	maxDowntimeWithoutBackup = limiter.Day
	// maxDowntimeBackups bounds the disk space of a node that is often down for days.
	maxDowntimeBackups = 3
)

func encodeBootAnchor(anchor clock.BootAnchor) []byte {
	line := fmt.Appendf(nil, "%q %d", anchor.BootID, anchor.BootTime)
	return fmt.Appendf(line, " %08x\n", Checksum(line))
}

// readBootAnchor returns the zero anchor if the file is missing or corrupt.
func readBootAnchor(dir FS) (anchor clock.BootAnchor) {
	var data bytes.Buffer
	if readFile(dir, bootAnchorName, &data) != nil {
		return clock.BootAnchor{}
	}
	_, err := fmt.Sscanf(data.String(), "%q %d", &anchor.BootID, &anchor.BootTime)
	if err != nil || !bytes.Equal(encodeBootAnchor(anchor), data.Bytes()) {
		return clock.BootAnchor{}
	}
	return anchor
}

// LoadBootAnchor passes the stored boot anchor to c. Call it before c.Resume.
func (d *Directory) LoadBootAnchor(c *clock.Clock) { c.SetBootAnchor(readBootAnchor(d.FS())) }

// SaveBootAnchor stores c's boot anchor, unless the stored one is still accurate. Call it periodically,
// from one goroutine: the next call retries a failed write.
func (d *Directory) SaveBootAnchor(c *clock.Clock) {
	anchor, ok := c.GetBootAnchor()
	if !ok {
		return
	}
	stored := readBootAnchor(d.FS())
	if drift := anchor.BootTime - stored.BootTime; stored.BootID == anchor.BootID && max(drift, -drift) <= maxBootAnchorDrift {
		return
	}
	err := replaceFile(d.FS(), bootAnchorName, func(file File) error {
		_, err := file.Write(encodeBootAnchor(anchor))
		return err
	})
	if err != nil {
		slog.Debug("cannot save the boot anchor", "error", err)
	}
}

// SaveDowntimeBackup saves e in the directory and logs how to restore it, if downtime exceeds
// maxDowntimeWithoutBackup and e has state. Call it before e's time advances by downtime.
func (d *Directory) SaveDowntimeBackup(e *engine.Engine, downtime limiter.Micros) error {
	if downtime <= maxDowntimeWithoutBackup || e.Records() == 0 && e.Policies().Revision() == 0 {
		return nil
	}
	// The name is the steady time, so that the names sort by age however the wall clock has moved.
	name := downtimeBackupPrefix + time.UnixMicro(int64(e.Now())).UTC().Format("20060102T150405Z") + ".backup"
	path := filepath.Join(d.Path, name)
	duration := (time.Duration(downtime) * time.Microsecond).Round(time.Second)
	if err := d.writeDowntimeBackup(name, e); err != nil {
		return fmt.Errorf("the wall clock implies a downtime of %v, and saving the previous state to %s failed: "+
			"correct the clock, or free disk space: %w", duration, path, err)
	}
	slog.Warn("the wall clock implies a downtime of over a day, so the previous state was saved. If the clock is wrong: "+
		"stop the server, correct the clock, run the restore command, and start with the new --data-dir",
		"downtime", duration.String(), "backup", path, "restore_command", "limitkv restore "+path+" --data-dir NEW_DIR")
	if err := d.removeOldDowntimeBackups(name); err != nil {
		slog.Warn("cannot remove old downtime backups", "error", err)
	}
	return nil
}

// writeDowntimeBackup writes a backup file, or a data directory if e is one of several shards, because a
// backup file must cover all slots.
func (d *Directory) writeDowntimeBackup(name string, e *engine.Engine) error {
	if e.Ownership() == nil {
		return replaceFile(d.FS(), name, func(file File) error {
			_, err := WriteSnapshot(file, e.Cut(), nil)
			return err
		})
	}
	path := filepath.Join(d.Path, name)
	if err := os.MkdirAll(path, 0o700); err != nil {
		return err
	}
	if _, err := createDirectory(osFS(path), Restored, e); err != nil {
		return err
	}
	return d.FS().Sync()
}

// removeOldDowntimeBackups keeps the backup called newest, and the latest of the others.
func (d *Directory) removeOldDowntimeBackups(newest string) error {
	names, err := d.FS().List()
	names = slices.DeleteFunc(names, func(name string) bool { return !strings.HasPrefix(name, downtimeBackupPrefix) || name == newest })
	for _, name := range names[:max(0, len(names)+1-maxDowntimeBackups)] {
		err = errors.Join(err, os.RemoveAll(filepath.Join(d.Path, name)))
	}
	return err
}
