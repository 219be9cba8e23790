package persistence

import (
	"bytes"
	"encoding/json"
	"fmt"

	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/node"
)

// Restored is the mode of a directory that holds a snapshot and has not been started yet.
// It becomes either of the others.
const Restored node.Mode = "restored"

// Meta is the content of limitkv.json. It says whose directory this is and which files it
// must have, so that a lost one is noticed.
type Meta struct {
	// Format is the lowest version that a release must support to use the directory.
	Format format.Version `json:"format"`
	// Mode is empty in a new directory.
	Mode   node.Mode `json:"mode"`
	NodeID string    `json:"node_id,omitempty"`
	// Incarnation is drawn when a cluster node's directory is first used, so a node that
	// was wiped is a stranger to Raft and cannot vote as if it remembered. It is stored
	// only once the Raft stores exist.
	Incarnation string `json:"incarnation,omitempty"`
	// Seeded is set while a cluster node has restored state that its cluster does not have yet.
	Seeded bool `json:"seeded,omitempty"`
	// Segments are the files of a single node's log, in order. Format 1 does not list them.
	Segments []listedSegment `json:"segments,omitempty"`
	// Checksum covers the other fields. Format 1 has none.
	Checksum uint32 `json:"checksum,omitempty"`
}

// listedSegment is a segment that must exist, and be at least this long.
type listedSegment struct {
	Number uint64 `json:"number"`
	Bytes  int    `json:"bytes"`
}

func (m Meta) encode() []byte {
	data, _ := json.Marshal(m) // It has only strings and numbers.
	return append(data, '\n')
}

func (m Meta) checksum() uint32 {
	if m.Format == format.V1 {
		return 0
	}
	m.Checksum = 0
	return Checksum(m.encode())
}

func decodeMeta(data []byte) (m Meta, err error) {
	if err := json.Unmarshal(data, &m); err != nil {
		return Meta{}, fmt.Errorf("%w: %w", ErrCorrupt, err)
	}
	if err := m.Format.Check(); err != nil {
		return Meta{}, err
	}
	// A field whose name is damaged reads as zero, which the checksum alone may not show.
	if m.Checksum != m.checksum() || m.Format > format.V1 && !bytes.Equal(bytes.TrimSpace(m.encode()), bytes.TrimSpace(data)) {
		return Meta{}, fmt.Errorf("%w: a wrong checksum", ErrCorrupt)
	}
	if m.Mode != Restored && m.Mode != node.Persistent && m.Mode != node.Cluster {
		return Meta{}, fmt.Errorf("%w: mode %q", ErrCorrupt, m.Mode)
	}
	return m, nil
}

func readMeta(dir FS) (Meta, error) {
	var data bytes.Buffer
	if err := readFile(dir, metaName, &data); err != nil {
		return Meta{}, err
	}
	meta, err := decodeMeta(data.Bytes())
	if err != nil {
		return Meta{}, fmt.Errorf("%s: %w", metaName, err)
	}
	return meta, nil
}

func (m Meta) writeTo(file File) error {
	m.Checksum = m.checksum()
	_, err := file.Write(m.encode())
	return err
}

func writeMeta(dir FS, meta Meta) error { return replaceFile(dir, metaName, meta.writeTo) }
