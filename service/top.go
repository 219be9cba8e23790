package service

import (
	"bytes"
	"cmp"
	"math"
	"slices"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/wire"
)

// Ranking is what Top orders keys by. Nodes send its values to each other.
type Ranking uint8

// The rankings.
const (
	MostDenied Ranking = iota
	// MostUsed sums the costs of allowed calls.
	MostUsed
	MostShadowDenied

	rankings = int(MostShadowDenied) + 1
)

// MaxTop is the most keys that Top returns, and that it takes from each node.
const MaxTop = 1000

// KeyCount is one row of Top.
type KeyCount struct {
	Key   string
	Count int64
}

// Top returns the n keys with the largest counts in the last minute, over all nodes that answer.
func (s *Service) Top(ranking Ranking, n int) []KeyCount {
	counts := s.top[ranking].counts(s.config.Clock.Now())
	for _, answer := range s.config.Node.Ask([]byte{byte(ranking)}) {
		addCounts(counts, answer)
	}
	return largest(counts, n)
}

func largest(counts map[string]int64, n int) (rows []KeyCount) {
	for key, count := range counts {
		rows = append(rows, KeyCount{key, count})
	}
	slices.SortFunc(rows, func(a, b KeyCount) int { return cmp.Or(cmp.Compare(b.Count, a.Count), cmp.Compare(a.Key, b.Key)) })
	return rows[:min(len(rows), n)]
}

// answerPeer returns this node's share of another node's Top: keys and counts in turn.
func (s *Service) answerPeer(question []byte) (answer []byte) {
	if len(question) != 1 || int(question[0]) >= rankings {
		return nil
	}
	for _, row := range largest(s.top[question[0]].counts(s.config.Clock.Now()), MaxTop) {
		answer = wire.AppendUint(wire.AppendBytes(answer, row.Key), row.Count)
	}
	return answer
}

func addCounts(counts map[string]int64, answer []byte) {
	for r := wire.NewReader(answer); r.Len() > 0; {
		key, count := string(r.Bytes(limiter.MaxKeyBytes)), int64(r.Uint(sketchSpans*maxSpanCount))
		if r.Err() == nil {
			counts[key] = min(counts[key], math.MaxInt64-count) + count
		}
	}
}

// watchKeys feeds a batch's results to the sketches of denials and of usage.
func (s *Service) watchKeys(b *Batch) {
	denials := 0
	for i := range b.Results {
		if !b.Results[i].Allowed && b.denied(i) {
			denials++
		}
	}
	if denials > 0 {
		first, stride := s.top[MostDenied].sample(denials)
		for i := first; i < len(b.Ops); i += stride {
			if b.denied(i) {
				s.top[MostDenied].add(b.Ops[i].Key, int64(stride), s.config.Clock.Now())
			}
		}
	}
	if denials < len(b.Ops) {
		first, stride := s.top[MostUsed].sample(len(b.Ops) - denials)
		for i := first; i < len(b.Ops); i += stride {
			if used := b.used(i); used > 0 {
				s.top[MostUsed].add(b.Ops[i].Key, int64(used)*int64(stride), s.config.Clock.Now())
			}
		}
	}
}

func (b *Batch) denied(i int) bool {
	return !b.Results[i].Allowed && b.Results[i].Status == limiter.OK && decides(&b.Ops[i]) && b.Ops[i].Rule.Variant&limiter.Shadow == 0
}

// used returns what the op at index i consumed. A call that names a key several times counts once.
func (b *Batch) used(i int) uint64 {
	op, result := &b.Ops[i], &b.Results[i]
	switch {
	case result.Status != limiter.OK || op.Refund || op.Charging == limiter.Probe || op.Rule.Variant&limiter.Shadow != 0:
		return 0
	case op.Kind == limiter.Adjust || op.Charging == limiter.Overdraw:
		return op.Cost
	case op.Charging == limiter.Partial:
		return result.Granted
	case !decides(op) || !result.Allowed:
		return 0
	}
	first := i
	for ; first > 0 && b.Ops[first-1].More; first-- {
		if bytes.Equal(b.Ops[first-1].Key, op.Key) {
			return 0
		}
	}
	end := first + limiter.GroupLen(b.Ops[first:])
	if !limiter.GroupAllowed(b.Ops[first:end], b.Results[first:end]) {
		return 0
	}
	return op.Cost
}
