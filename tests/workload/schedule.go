package workload

import (
	"math/rand/v2"
	"slices"
)

// Traits are what a schedule has to know of a kind of fault.
type Traits uint8

const (
	// Outage faults may leave no working majority. Under any other, alone, some node must go on serving.
	Outage Traits = 1 << iota
	// Sudden faults ask nothing of the servers, so they can strike on top of another.
	Sudden
)

// fewMixes is how many rounds of mixed faults the shortest schedule has.
const fewMixes = 2

// Schedule returns rounds of faults, each of which ends with a healing. It has every kind once by
// itself and a few mixes, and goes on, with as many mixes as lone faults, until it has at least
// count faults. In a mix, only a sudden fault strikes on top of another.
func Schedule[Kind any](random *rand.Rand, kinds []Kind, traits func(Kind) Traits, count int) (rounds [][]Kind) {
	onTop := slices.DeleteFunc(slices.Clone(kinds), func(k Kind) bool { return traits(k)&Sudden == 0 })
	for _, i := range random.Perm(len(kinds)) {
		rounds = append(rounds, []Kind{kinds[i]})
	}
	for struck, extra := len(kinds), 0; len(kinds) > 0 && (struck < count || extra < fewMixes); extra++ {
		next := []Kind{Pick(random, kinds...)}
		if len(onTop) > 0 && (extra < fewMixes || extra%2 == 0) {
			for range Pick(random, 1, 1, 2) {
				next = append(next, Pick(random, onTop...))
			}
		}
		rounds, struck = append(rounds, next), struck+len(next)
	}
	return rounds
}
