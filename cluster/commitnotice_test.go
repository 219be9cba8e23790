package cluster

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine/limiter"
)

func TestRead_FollowerDoesNotWaitForCommitTimeout(t *testing.T) {
	runCluster(t, func(t *testing.T, c *testCluster) {
		leader, followers := c.leader()
		for i := range 20 {
			follower := followers[i%len(followers)]
			require.True(t, follower.check(fmt.Sprint("key", i)).Allowed)
			expectedIndex := leader.machine.applied.Load()
			start := time.Now()
			_, status := follower.Read()
			require.Equal(t, limiter.OK, status)
			require.Less(t, time.Since(start), commitNotice/5)
			require.Equal(t, expectedIndex, follower.machine.applied.Load())
			require.Equal(t, expectedIndex, leader.server.raft.Load().LastIndex(), "a read must not append to the log")
		}
	})
}
