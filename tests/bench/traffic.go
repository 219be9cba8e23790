//go:build linux

package main

import (
	"math/rand/v2"
	"slices"
	"sync/atomic"
)

// distribution says how keys are picked.
type distribution int

const (
	uniform distribution = iota
	zipf
	// fresh never picks a key twice.
	fresh
	// inOrder goes round the keys.
	inOrder
)

// zipfDraws are made ahead, because drawing one costs about as much as a decision.
const zipfDraws = 1 << 22

// traffic is what all the connections of a trial draw their calls from.
type traffic struct {
	calls []call
	keys  uint64
	pick  distribution
	drawn []uint32
	// ids outlives the traffic, since a server may remember an ID from an earlier row.
	ids           *atomic.Uint64
	picked, seeds atomic.Uint64
}

func newTraffic(calls []call, keys int, pick distribution, ids *atomic.Uint64) *traffic {
	t := &traffic{calls: calls, keys: uint64(keys), pick: pick, ids: ids}
	if pick == zipf {
		source := rand.NewZipf(rand.New(rand.NewPCG(0, 0)), 1.01, 1, t.keys-1)
		t.drawn = make([]uint32, zipfDraws)
		for i := range t.drawn {
			// Spread the popular keys, which the warm-up would otherwise store side by side.
			const prime = 2654435761
			t.drawn[i] = uint32(source.Uint64() * prime % t.keys)
		}
	}
	return t
}

// stream is one connection's share of the traffic.
type stream struct {
	*traffic
	random         *rand.Rand
	sent, answered int
	key, id        uint64
	// among, if it is set, has the only keys to pick.
	among []uint32
}

func (t *traffic) stream() *stream {
	return &stream{traffic: t, random: rand.New(rand.NewPCG(t.seeds.Add(1), 0))}
}

func (s *stream) pickKey() uint64 {
	if s.among != nil {
		return uint64(s.among[s.random.IntN(len(s.among))])
	}
	switch s.pick {
	case zipf:
		return uint64(s.drawn[s.picked.Add(1)%zipfDraws])
	case fresh:
		return s.keys + s.picked.Add(1)
	case inOrder:
		return s.picked.Add(1) % s.keys
	}
	return s.random.Uint64N(s.keys)
}

// appendCall appends the next request.
func (s *stream) appendCall(out []byte) []byte {
	c, start := s.advance(&s.sent), len(out)
	out = append(out, c.encoded...)
	var room [4]uint64
	taken := room[:0]
	for _, slot := range c.slots {
		number := &s.key
		switch {
		case slot.id:
			if number = &s.id; !slot.repeat {
				s.id = s.ids.Add(1)
			}
		case !slot.repeat:
			for s.key = s.pickKey(); c.apart && slices.Contains(taken, s.key); {
				s.key++
			}
			taken = append(taken, s.key)
		}
		putDigits(out[start+slot.at:], *number)
	}
	return out
}

// advance returns the call at a position, and moves the position on.
func (s *stream) advance(position *int) *call {
	c := &s.calls[*position]
	if *position++; *position == len(s.calls) {
		*position = 0
	}
	return c
}
