package clients

import (
	"fmt"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

func TestRingSpreadsKeysOverIndependentServers(t *testing.T) {
	servers := append(oneNode(t, ""), oneNode(t, "")...)
	rdb := newRing(servers.Addrs(), "")
	defer rdb.Close()
	keysOn := map[int]int{}
	for i := range 40 {
		user, search := meter(fmt.Sprintf("{user:%d}", i)), meter(fmt.Sprintf("{user:%d}:search", i))
		require.NoError(t, rdb.Do(t.Context(), command("RL.CHECK", search)...).Err())
		require.NoError(t, rdb.Do(t.Context(), command("RL.MCHECK", append(append(user, "AND"), search...))...).Err())

		home := 0
		if charged(t, servers[0], user) == 0 {
			home = 1
		}
		keysOn[home]++
		assert.EqualValues(t, 1, charged(t, servers[home], user))
		assert.EqualValues(t, 2, charged(t, servers[home], search), "keys with one hash tag share a server")
		assert.Zero(t, charged(t, servers[1-home], search))
	}
	assert.Len(t, keysOn, 2)
}

func TestRing_KeepsKeysOnADeadServer(t *testing.T) {
	servers := append(oneNode(t, ""), oneNode(t, "")...)
	template := newRing(servers.Addrs(), "").(*redis.Ring)
	defer template.Close()
	options := *template.Options()
	options.DialerRetries = 1
	options.HeartbeatFrequency = time.Millisecond
	documented := redis.NewRing(&options)
	defer documented.Close()
	withDefaultHeartbeat := redis.NewRing(&redis.RingOptions{
		Addrs: options.Addrs, HeartbeatFrequency: 10 * time.Millisecond, DialerRetries: 1,
	})
	defer withDefaultHeartbeat.Close()
	limiter := meter("user:1")
	require.NoError(t, documented.Do(t.Context(), command("RL.CHECK", meter("user:1", "COST", "10"))...).Err())
	owner, other := servers[0], servers[1]
	if charged(t, owner, limiter) == 0 {
		owner, other = other, owner
	}

	owner.Kill()
	require.NoError(t, testbed.Await(func() error { return withDefaultHeartbeat.Do(t.Context(), command("RL.CHECK", limiter)...).Err() }))
	assert.EqualValues(t, 1, charged(t, other, limiter), "by default the key gets a second quota")
	require.Error(t, documented.Do(t.Context(), command("RL.CHECK", limiter)...).Err())
	require.NoError(t, servers.Start())
	assert.EqualValues(t, 10, charged(t, owner, limiter))
}
