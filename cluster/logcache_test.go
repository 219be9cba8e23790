package cluster

import (
	"testing"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"
)

func TestTheLogCacheIsBoundedAndNeverStale(t *testing.T) {
	c := &logCache{LogStore: raft.NewInmemStore()}
	add := func(from, to, term uint64, size int) {
		for index := from; index <= to; index++ {
			require.NoError(t, c.StoreLog(&raft.Log{Index: index, Term: term, Data: make([]byte, size)}))
		}
	}
	termAt := func(index uint64) uint64 {
		var entry raft.Log
		if c.GetLog(index, &entry) != nil {
			return 0
		}
		require.Equal(t, index, entry.Index)
		return entry.Term
	}
	add(1, 100, 1, 1)
	require.Len(t, c.entries, cachedEntries)
	add(101, 110, 1, cachedBytes/4)
	require.Len(t, c.entries, 4)
	add(111, 113, 1, 2*cachedBytes)
	require.Len(t, c.entries, 2)

	require.NoError(t, c.DeleteRange(112, 113))
	add(112, 112, 2, 1)
	require.Equal(t, []uint64{1, 1, 2, 0}, []uint64{termAt(1), termAt(111), termAt(112), termAt(113)})
	add(120, 122, 3, 1)
	require.Equal(t, []uint64{2, 0, 3}, []uint64{termAt(112), termAt(119), termAt(120)})

	c.shrinkIfIdle()
	require.Len(t, c.entries, 3)
	c.shrinkIfIdle()
	require.Len(t, c.entries, 1)
}
