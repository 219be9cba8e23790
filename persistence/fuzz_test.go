package persistence

import (
	"bytes"
	"encoding/binary"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine"
)

// seal corrects the checksums of the frames from start on, so that the fuzzer gets past them.
func seal(data []byte, start int) []byte {
	data = bytes.Clone(data)
	for at := start; at+frameHeadBytes <= len(data); {
		end := at + frameHeadBytes + int(binary.LittleEndian.Uint32(data[at:]))
		if end > len(data) {
			break
		}
		binary.LittleEndian.PutUint64(data[at:], frameHead(data[at+frameHeadBytes:end]))
		at = end
	}
	return data
}

// Whatever is read can be written and read again, to the same state.
func requireStorable(t *testing.T, e *engine.Engine) {
	var file bytes.Buffer
	_, err := WriteSnapshot(&file, e.Cut(), nil)
	require.NoError(t, err)
	again, err := ReadSnapshot(&file)
	require.NoError(t, err)
	require.Equal(t, e.Digest(), again.Engine.Digest())
}

func FuzzSnapshot(f *testing.F) {
	f.Add(usedDisk(f).names[snapshotName].data)
	f.Fuzz(func(t *testing.T, data []byte) {
		if snapshot, err := ReadSnapshot(bytes.NewReader(seal(data, preambleBytes))); err == nil {
			requireStorable(t, snapshot.Engine)
		}
	})
}

func FuzzMeta(f *testing.F) {
	f.Add(usedDisk(f).names[metaName].data)
	f.Add([]byte(`{"format":1,"mode":"cluster","node_id":"n1","incarnation":"x"}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		if meta, err := decodeMeta(data); err == nil {
			d := newDisk()
			require.NoError(t, writeMeta(d, meta))
			again, err := readMeta(d)
			require.NoError(t, err)
			require.Equal(t, meta.encode(), again.encode())
		}
	})
}

func FuzzSegment(f *testing.F) {
	f.Add(usedPart(usedDisk(f).names[segmentName(0)].data), true)
	f.Fuzz(func(t *testing.T, data []byte, sealed bool) {
		version, err := readPreamble(data, segmentMagic)
		if err != nil {
			return
		}
		if sealed {
			data = seal(data, segmentHeadBytes)
		}
		player := replayer{engine: engine.NewAt(version)}
		if end, err := scanSegment(data, player.engine.Version(), player.frame); err == nil {
			require.LessOrEqual(t, end, len(data))
			player.engine.Advance(player.latest)
			requireStorable(t, player.engine)
		}
	})
}
