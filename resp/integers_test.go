package resp

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestIntsWritesWhatRedconWould(t *testing.T) {
	r := rand.New(rand.NewPCG(2, 2))
	for i := range int64(30_000) {
		power := int64(math.Pow10(int(i % 19)))
		numbers := [5]int64{i, i * 10_000, power - i%3 + 1, r.Int64() >> r.IntN(63), -1 << (i % 64)}
		var got, want Writer
		got.Ints(&numbers)
		want.Array(len(numbers))
		for _, n := range numbers {
			want.Int(n)
		}
		require.Equal(t, string(want.buf), string(got.buf))
	}
}
