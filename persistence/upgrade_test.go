package persistence

import (
	"archive/zip"
	"bufio"
	"bytes"
	"io/fs"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/node"
	"github.com/limitkv/limitkv/internal/wire"
)

const format1Fixtures = "../tests/testdata/format-1/"

// format1Disk is a directory that the release of format 1 wrote.
func format1Disk(t *testing.T) *disk {
	archive, err := zip.OpenReader(format1Fixtures + "single.zip")
	require.NoError(t, err)
	defer archive.Close()
	d := newDisk()
	for _, file := range archive.File {
		data, err := fs.ReadFile(archive, file.Name)
		require.NoError(t, err)
		// Most of each segment is zeros, which would only slow the test down.
		data = data[:min(len(data), len(bytes.TrimRight(data, "\x00"))+sectorBytes)]
		d.names[file.Name] = &diskFile{disk: d, data: data, durable: bytes.Clone(data)}
	}
	d.durable = maps.Clone(d.names)
	return d
}

// crashesDuring returns what a kill or a power cut may leave before each write and sync of work.
func crashesDuring(d *disk, work func()) (crashes []*disk) {
	r := rand.New(rand.NewPCG(7, 7))
	d.before = func() { crashes = append(crashes, d.afterKill(), d.afterPowerCut(r), d.afterPowerCut(r)) }
	work()
	d.before = nil
	return crashes
}

func TestAnUpgradeSurvivesACrashAtEveryStep(t *testing.T) {
	d, old := format1Disk(t), format1Disk(t)
	want, err := Recover(d)
	require.NoError(t, err)
	require.Equal(t, format.V1, want.Version())
	want.Upgrade(format.Latest)

	crashes := crashesDuring(d, func() { require.NoError(t, open(t, d, false).Close()) })
	versions := map[format.Version]int{}
	for i, crashed := range append(crashes, d) {
		if testing.Short() && i%5 > 0 {
			continue
		}
		// The earlier release finds either all its files as it left them, or a snapshot that it refuses.
		version, err := readPreamble(crashed.names[snapshotName].data, snapshotMagic)
		require.NoError(t, err)
		versions[version]++
		for name, file := range old.names {
			require.True(t, version > format.V1 || bytes.Equal(file.data, crashed.names[name].data), name)
		}

		s := open(t, crashed, false)
		require.Equal(t, want.Digest(), s.engine.Digest())
		require.NoError(t, s.Close())
		meta, err := readMeta(crashed)
		require.NoError(t, err)
		require.Equal(t, format.Latest, meta.Format)
		numbers, err := segmentNumbers(crashed)
		require.NoError(t, err)
		require.Len(t, numbers, 1+spareSegments)
	}
	require.Len(t, versions, 2)
}

func TestAnInterruptedFirstStartLeavesAnUnusedDirectory(t *testing.T) {
	d := newDisk()
	crashes := crashesDuring(d, func() {
		_, err := createDirectory(d, node.Persistent, engine.New())
		require.NoError(t, err)
	})
	for _, crashed := range crashes {
		if crashed.names[metaName] == nil {
			require.NoError(t, checkUnused(crashed))
		} else {
			require.Zero(t, recovered(t, crashed))
		}
	}
	delete(d.names, metaName)
	require.ErrorIs(t, checkUnused(d), ErrCorrupt, "a snapshot alone is not an unused directory")
}

// framing returns a snapshot's preamble and start. The engine's tests hold its records to their format.
func framing(t *testing.T, snapshot []byte) (frames [][]byte) {
	in := snapshotReader{Reader: bufio.NewReader(bytes.NewReader(snapshot[preambleBytes:]))}
	frames = append(frames, snapshot[:preambleBytes])
	payload, _, err := in.frame()
	require.NoError(t, err)
	start := wire.NewReader(payload)
	start.Uint(math.MaxUint64)
	start.Uint(math.MaxUint64)
	frames = append(frames, payload[:start.Offset()])
	start.Uint(math.MaxUint64) // The count of records is an estimate, which depends on what has been swept.
	return append(frames, start.Rest())
}

func TestASnapshotAtFormat1IsFramedAsThatReleaseDid(t *testing.T) {
	old, err := os.ReadFile(format1Fixtures + "backup.lkv")
	require.NoError(t, err)
	snapshot, err := ReadSnapshot(bytes.NewReader(old))
	require.NoError(t, err)
	var again bytes.Buffer
	_, err = WriteSnapshot(&again, snapshot.Engine.Cut(), nil)
	require.NoError(t, err)

	require.Equal(t, framing(t, old), framing(t, again.Bytes()))
}
