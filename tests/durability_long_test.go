//go:build long

package tests

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

func TestDiskUseDoesNotFollowTraffic(t *testing.T) {
	t.Parallel()
	inBothModes(t, func(t *testing.T, c testbed.Cluster) {
		const traffic = 96 * mib
		start(t, c...)
		churn(t, c[0], traffic)
		for _, s := range c {
			awaitBelow(t, traffic/2, func() int64 { return diskBytes(t, s) })
		}
	})
}

func TestDiskUseFollowsLiveKeys(t *testing.T) {
	t.Parallel()
	const keys = 40_000
	s := startServer(t)
	require.Equal(t, keys, allowed(dial(t, s.Addr).exchange(pipeline(0, keys, func(i int) string {
		return "RL.CHECK " + longKey(i) + " token 1 10s"
	}))))
	require.Greater(t, diskBytes(t, s), int64(30*mib))
	awaitBelow(t, 16*mib, func() int64 { return diskBytes(t, s) })
}
