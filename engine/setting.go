package engine

import (
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/wire"
)

// Besides limiters, a snapshot has records for the engine's settings. They start with settingMark
// and their kind. In any other record the first byte belongs to the length of a key, and no key is empty.
const settingMark = 0

const (
	settingPolicy = iota
	settingOwnership
)

// eachSetting visits the records of the settings. A record is valid only during the visit.
func eachSetting(own *Ownership, policies *policy.Snapshot, at limiter.Micros, visit func(record []byte)) {
	if own != nil {
		visit(own.append([]byte{settingMark, settingOwnership}))
	}
	var record []byte
	policies.Each(at, func(change []byte) {
		record = wire.AppendBytes(append(record[:0], settingMark, settingPolicy), change)
		visit(record)
	})
}

// loadSetting reads one such record into an engine that nobody uses yet.
func (e *Engine) loadSetting(r *wire.Reader, at limiter.Micros) {
	r.Byte()
	switch kind := r.Uint(settingOwnership); {
	case r.Err() != nil || e.Version() == format.V1:
		r.Fail()
	case kind == settingOwnership:
		e.ownership.Store(readOwnership(r))
	default:
		err := e.policies.Load(r.Bytes(r.Len()), at)
		if err != nil {
			r.Fail()
		}
	}
}
