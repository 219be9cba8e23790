package shard

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/internal/slots"
)

func keeperAlone() *slotMap {
	return &slotMap{Version: 1, Origin: "c1", LastID: keeperID, Shards: []shardEntry{{ID: keeperID, Name: "main", Slots: []slots.Range{slots.All}}}}
}

func addEmpty(m *slotMap) {
	m.LastID++
	m.Shards = append(m.Shards, shardEntry{ID: m.LastID, Name: fmt.Sprint("s", m.LastID)})
}

// moveSome makes a start of one of the wanted moves, as the coordinator does, and returns its size.
func moveSome(t *testing.T, random *rand.Rand, m *slotMap) (moved int) {
	m.dropEmptied()
	wanted := m.wantedMoves()
	if len(wanted) == 0 {
		return 0
	}
	next := wanted[random.IntN(len(wanted))]
	next.Slots.To = next.Slots.From + slots.Slot(1+random.IntN(next.Slots.Len()))
	source := m.shard(next.From).Slots
	require.Equal(t, slots.Total(source)-next.Slots.Len(), slots.Total(without(source, next.Slots)), "the source has the slots")
	require.False(t, m.shard(next.To).Leaving)
	m.Move = &next
	m.finishMove()
	return next.Slots.Len()
}

func requireEachSlotOwnedOnce(t *testing.T, m *slotMap) {
	var all []slots.Range
	for _, s := range m.Shards {
		for i, r := range s.Slots {
			require.True(t, r.From < r.To && (i == 0 || s.Slots[i-1].To < r.From), "%v is sorted and joined", s.Slots)
			all = with(all, r)
		}
	}
	require.Equal(t, []slots.Range{slots.All}, all)
}

func TestShardsGetEqualSharesWhenTheyComeAndGoAmidMoves(t *testing.T) {
	for seed := range uint64(20) {
		random, m := rand.New(rand.NewPCG(seed, 0)), keeperAlone()
		for range 16 {
			if victim := random.IntN(len(m.Shards)); victim > 0 && random.IntN(3) == 0 {
				m.Shards[victim].Leaving = true
			} else {
				addEmpty(m)
			}
			for range random.IntN(12) {
				before := m.next()
				shared := (&note{Map: *m}).encode()
				moveSome(t, random, before)
				require.Equal(t, shared, (&note{Map: *m}).encode(), "changing a copy has changed the map")
				m = before
			}
			requireEachSlotOwnedOnce(t, m)
		}
		for moved := 0; ; {
			size := moveSome(t, random, m)
			if size == 0 {
				break
			}
			moved += size
			require.LessOrEqual(t, moved, slots.Count, "a slot has moved twice")
		}
		requireEachSlotOwnedOnce(t, m)
		for _, s := range m.Shards {
			require.False(t, s.Leaving)
			require.InDelta(t, float64(slots.Count)/float64(len(m.Shards)), slots.Total(s.Slots), 1)
		}
	}
}

func TestANewShardTakesOnlyItsOwnShare(t *testing.T) {
	random, m := rand.New(rand.NewPCG(1, 0)), keeperAlone()
	for shards := 2; shards <= 16; shards++ {
		addEmpty(m)
		moved := 0
		for size := 1; size > 0; moved += size {
			size = moveSome(t, random, m)
		}
		require.InDelta(t, slots.Count/shards, moved, 1, "%d shards", shards)
	}
}

func TestNothingMovesUntilEverySlotHasAnOwner(t *testing.T) {
	m := keeperAlone()
	m.Shards[0].Slots = []slots.Range{slots.Part(0, 2)}
	addEmpty(m)
	require.Empty(t, m.wantedMoves())
}
