package persistence

import (
	"math"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/wire"
)

// A log frame is the sequence number of its first step, and then steps with consecutive
// numbers. Each step is one of these bytes, followed by what the byte announces. A frame starts
// with a time and a wall offset of zero.
const (
	stepVoid      = iota + 1 // a write that lost a race; nothing follows
	stepSameTime             // a group of ops
	stepNewTime              // a time, and a group of ops
	stepNewOffset            // a wall offset, a time, and a group of ops; not in format 1
)

const (
	// A frame is closed once it has fullFrameBytes. The step that fills it is at most a
	// group of 32 ops with the longest keys, so it stays below maxFrameBytes.
	fullFrameBytes = 64 << 10
	maxFrameBytes  = 2 * fullFrameBytes
)

// appendOffset writes a wall offset with its sign in the lowest bit, so that a small one is short.
func appendOffset(dst []byte, offset limiter.Micros) []byte {
	return wire.AppendUint(dst, uint64(offset<<1^offset>>63))
}

func readOffset(r *wire.Reader) limiter.Micros {
	n := limiter.Micros(r.Uint(uint64(2 * limiter.MaxWallOffset)))
	offset := n>>1 ^ -(n & 1)
	if offset%limiter.Millisecond != 0 {
		r.Fail()
		return 0
	}
	return offset
}

// frameBuilder encodes steps. It starts each frame afresh, so each can be read alone.
type frameBuilder struct {
	payload    []byte
	encoder    limiter.Encoder
	at, offset limiter.Micros
}

func (f *frameBuilder) add(step *engine.Step) {
	if len(f.payload) == 0 {
		*f = frameBuilder{payload: wire.AppendUint(f.payload, step.Sequence)}
	}
	switch {
	case len(step.Ops) == 0:
		f.payload = append(f.payload, stepVoid)
	case step.WallOffset != f.offset:
		f.at, f.offset = step.At, step.WallOffset
		f.payload = wire.AppendUint(appendOffset(append(f.payload, stepNewOffset), f.offset), f.at)
	case step.At != f.at:
		f.at = step.At
		f.payload = wire.AppendUint(append(f.payload, stepNewTime), f.at)
	default:
		f.payload = append(f.payload, stepSameTime)
	}
	f.payload = f.encoder.Append(f.payload, step.Ops)
}

// replayer applies log frames to an engine that was loaded from a snapshot, by the rules of
// that engine's version.
type replayer struct {
	engine *engine.Engine
	// next is the first sequence number that the engine does not have.
	next uint64
	// latest is the latest time that the snapshot or any step has.
	latest limiter.Micros
	batch  engine.Batch
}

// frame applies one frame. It reports false if steps are missing before it.
func (p *replayer) frame(payload []byte) (bool, error) {
	r := wire.NewReader(payload)
	sequence := r.Uint(math.MaxInt64)
	if sequence > p.next {
		return false, nil
	}
	decoder, mode := limiter.Decoder{Version: p.engine.Version()}, engine.Mode{Replay: true}
	for ; r.Len() > 0; sequence++ {
		switch kind := r.Byte(); {
		case kind == stepVoid:
			continue
		case kind == stepSameTime:
		case kind == stepNewTime:
			p.execute(mode)
			mode.At = limiter.ReadTime(&r)
		case kind == stepNewOffset && decoder.Version >= format.V2:
			p.execute(mode)
			mode.WallOffset = readOffset(&r)
			mode.At = limiter.ReadTime(&r)
		default:
			r.Fail()
		}
		// A step that the snapshot already includes is decoded only to get past it.
		if ops := decoder.Group(&r, p.batch.Ops); sequence >= p.next {
			p.batch.Ops = ops
		}
	}
	p.execute(mode)
	p.next = max(p.next, sequence)
	return true, r.Err()
}

// execute runs the ops collected so far, which share a time and a wall offset.
func (p *replayer) execute(mode engine.Mode) {
	p.engine.Execute(&p.batch, mode)
	p.batch.Ops, p.latest = p.batch.Ops[:0], max(p.latest, mode.At)
}
