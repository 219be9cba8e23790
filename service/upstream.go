package service

import (
	"slices"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/calendar"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/node"
	"github.com/limitkv/limitkv/internal/wire"
)

// MaxRegionOps is how many ops a region may send at once. That many of the largest fit in one
// command, and the largest call, with its shadow limits, has fewer.
const MaxRegionOps = 512

// The faults of a region's request.
const (
	ErrRegionOps   limiter.InvalidError = "a region must send 1 to 512 valid ops, in the encoding of this release"
	ErrRegionScope limiter.InvalidError = "a region may only check, peek at, settle, adjust and clear GLOBAL limits"
)

// The reply to a region starts with one of these. With OtherShardsWork, an op has failed for want
// of its own shard, and the region is not to take all of home for down.
const (
	NothingToAdd byte = iota
	OtherShardsWork
)

// Forwarder is a Node whose GLOBAL limits are counted further upstream.
type Forwarder interface {
	// Forward is Execute for ops that have come through the servers in chain.
	Forward(chain []byte, b *engine.Batch)
}

// ExecuteForRegion runs the encoded ops of a server that has this one as its upstream, and returns
// a byte and their encoded results. Policies and bans stay in their region, so this server's do not apply.
func (s *Service) ExecuteForRegion(chain, encoded []byte) ([]byte, error) {
	b := s.Batch()
	defer s.Release(b)
	var decoder limiter.Decoder
	r := wire.NewReader(encoded)
	for r.Len() > 0 && len(b.Ops) <= MaxRegionOps {
		b.Ops = decoder.Group(&r, b.Ops)
	}
	if r.Err() != nil || len(b.Ops) == 0 || len(b.Ops) > MaxRegionOps {
		return nil, ErrRegionOps
	}
	if err := s.adopt(b.Ops); err != nil {
		return nil, err
	}
	s.config.Memory.Throttle()
	if forwarder, ok := s.config.Node.(Forwarder); ok {
		forwarder.Forward(chain, &b.Batch)
		return limiter.AppendResults([]byte{NothingToAdd}, b.Results), nil
	}
	s.run(&b.Batch, s.config.Node.Local())
	remark := NothingToAdd
	if b.Results[0].Status == limiter.NoLeader && s.someOfSeveralShardsWork() {
		remark = OtherShardsWork
	}
	return limiter.AppendResults([]byte{remark}, b.Results), nil
}

func (s *Service) someOfSeveralShardsWork() bool {
	shards := s.Shards().List()
	return len(shards) > 1 && slices.ContainsFunc(shards, func(shard node.Shard) bool { return shard.Status.Ready })
}

// adopt refuses what is not a region's to ask, and gives calendar windows this server's own bounds.
func (s *Service) adopt(ops []limiter.Op) error {
	for i := range ops {
		op := &ops[i]
		switch op.Kind {
		case limiter.Check, limiter.Peek, limiter.Settle, limiter.Adjust, limiter.Clear:
		default:
			return ErrRegionScope
		}
		if op.Rule.Variant&limiter.Global == 0 || op.Pressure != limiter.Roomy {
			return ErrRegionScope
		}
		if op.Rule.Calendar == nil {
			continue
		}
		if window, known := calendar.Named(op.Rule.Calendar.Name); known && !window.Plain() {
			s.SetWindow(&op.Rule, &window)
		} else {
			// A later release may know more zones. Without bounds the engine refuses this op's call,
			// and decides the other callers' that share the request.
			op.Rule.Calendar = limiter.NewCalendar(op.Rule.Calendar.Name, [4]limiter.Micros{})
		}
	}
	return nil
}
