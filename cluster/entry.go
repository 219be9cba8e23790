package cluster

import (
	"encoding/binary"
	"fmt"
	"math"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/wire"
	"github.com/limitkv/limitkv/persistence"
)

// entry is a batch in the Raft log, with all that could differ between replicas settled by
// the leader. It is stored as: version, time, pressure, proposer, number, the count of calls,
// each call, and a CRC-32C of all that.
type entry struct {
	// version is the format of the entry. The first entry of a higher format raises the active version.
	version  format.Version
	at       limiter.Micros
	pressure limiter.Pressure
	Batch
}

func totalBytes(items [][]byte) (n int) {
	for _, item := range items {
		n += len(item)
	}
	return n
}

func (e *entry) encode() []byte {
	const headBytes, usualLengthBytes = 64, 2
	data := wire.AppendUint(make([]byte, 0, headBytes+usualLengthBytes*len(e.Calls)+totalBytes(e.Calls)), e.version)
	data = append(wire.AppendUint(data, e.at), byte(e.pressure))
	data = appendList(wire.AppendUint(wire.AppendUint(data, e.Lane), e.Number), e.Calls)
	return binary.LittleEndian.AppendUint32(data, persistence.Checksum(data))
}

func decodeEntry(data []byte) (e entry, err error) {
	end := max(0, len(data)-4)
	r := wire.NewReader(data[:end])
	e.version = format.Version(r.Uint(math.MaxUint32))
	if err := e.version.Check(); err != nil {
		return e, err
	}
	if binary.LittleEndian.Uint32(data[end:]) != persistence.Checksum(data[:end]) {
		return e, fmt.Errorf("%w: a wrong checksum", persistence.ErrCorrupt)
	}
	e.at, e.pressure = limiter.ReadTime(&r), limiter.Pressure(r.Uint(uint64(limiter.NoGrowth)))
	e.Lane, e.Number, e.Calls = r.Uint(math.MaxUint64), r.Uint(math.MaxUint64), readList(&r)
	return e, r.Err()
}

func appendList(dst []byte, items [][]byte) []byte {
	dst = wire.AppendUint(dst, len(items))
	for _, item := range items {
		dst = wire.AppendBytes(dst, item)
	}
	return dst
}

func readList(r *wire.Reader) [][]byte {
	items := make([][]byte, r.Count())
	for i := range items {
		items[i] = r.Bytes(math.MaxInt32)
	}
	return items
}

// appendCall decodes a call of the entry, and appends its ops.
func (e *entry) appendCall(ops []limiter.Op, call []byte) ([]limiter.Op, error) {
	decoder, r := limiter.Decoder{Version: e.version}, wire.NewReader(call)
	for r.Len() > 0 {
		ops = decoder.Group(&r, ops)
	}
	return ops, r.Err()
}
