package limiter

import (
	"cmp"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
)

// plainPool holds the leases that have not ended, by id, with Ends as a time.
type plainPool map[string]Lease

func (p plainPool) usedAfter(at Micros) (sum amount) {
	for _, lease := range p {
		if lease.Ends > at {
			sum = sum.plus(amount{lease.Cost, 1})
		}
	}
	return sum
}

func (p plainPool) until(room amount, now Micros) (wait Micros) {
	for !p.usedAfter(now + wait).fits(room) {
		wait++
	}
	return wait
}

func (p plainPool) inOrder() []Lease {
	return slices.SortedFunc(maps.Values(p), func(a, b Lease) int { return cmp.Or(cmp.Compare(a.Ends, b.Ends), cmp.Compare(a.ID, b.ID)) })
}

// Ends are few, so that they often tie between the recent leases and the older ones.
func TestPoolAgreesWithAPlainMap(t *testing.T) {
	for seed := range uint64(10) {
		rng, plain, now, mostOlder := rand.New(rand.NewPCG(seed, 0)), plainPool{}, Micros(1), uint64(0)
		var p *pool
		for range 400 {
			now += Micros(rng.IntN(9) / 8)
			maps.DeleteFunc(plain, func(_ string, lease Lease) bool { return lease.Ends <= now })
			if rng.IntN(20) == 0 {
				p = p.pruned(now)
			}
			id := strconv.Itoa(rng.IntN(100))
			var held uint64
			p, held = p.advance(now).without([]byte(id), now)
			require.Equal(t, plain[id].Cost, held)
			delete(plain, id)
			if rng.IntN(4) > 0 {
				plain[id] = Lease{id, 1 + rng.Uint64N(3), now + 1 + Micros(rng.IntN(12))}
				p = p.with([]byte(id), plain[id].Cost, plain[id].Ends, now)
				mostOlder = max(mostOlder, p.older.used(now).entries)
			}

			used := plain.usedAfter(now)
			require.Equal(t, used, p.used(now))
			for _, room := range []amount{{}, {rng.Uint64N(used.cost + 1), MaxEntries}, {MaxCount, rng.Uint64N(used.entries + 1)}} {
				require.Equal(t, plain.until(room, now), p.until(room, now))
			}
			var listed []Lease
			for lease := range p.leases(now) {
				listed = append(listed, Lease{lease.id, lease.amount.cost, lease.to})
			}
			require.True(t, slices.Equal(plain.inOrder(), listed), "seed %d: %v", seed, listed)
		}
		require.Greater(t, mostOlder, uint64(2*maxRecent))
	}
}
