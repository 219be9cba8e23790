package limiter

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/internal/format"
)

func TestSplitIDFindsThePartsOfEveryHeader(t *testing.T) {
	for _, r := range []Rule{
		{Algorithm: Token, Window: Hour, Limit: 1, Capacity: 1},
		{Algorithm: Token, Window: MaxWindow - 1, Limit: MaxCount, Capacity: 300, Variant: Shadow},
		{Window: 1000 * Second, Phase: 999 * Second, Limit: 64},
		{Calendar: NewCalendar("month Europe/Paris", [4]Micros{}), Variant: Global},
	} {
		for _, sizes := range [][2]int{{1, 1}, {127, 127}, {128, MaxIDBytes}, {MaxKeyBytes, 16}} {
			key, id := bytes.Repeat([]byte{0xff}, sizes[0]), bytes.Repeat([]byte{0xfe}, sizes[1])
			header := AppendLimits(AppendName(nil, key, &r, id, format.Latest), r.Limit, r.Capacity)
			gotKey, gotID, size := SplitID(append(header, 0xff, 0xff))
			require.Equal(t, key, gotKey)
			require.Equal(t, id, gotID)
			require.Len(t, header, size)
		}
	}
}
