package client

import (
	"context"
	"strings"

	"github.com/redis/go-redis/v9"
)

// ring is what sets a redis.Ring apart from the clients of one server or one Raft group.
type ring interface {
	Options() *redis.RingOptions
	GetShardClients() []*redis.Client
	GetShardClientForKey(key string) (*redis.Client, error)
}

// together returns an error unless two keys are sure to be on one server. A Ring sends a
// command to the server of its first key, where another key would get a second quota.
// Keys that merely hash alike today would part when a server is added.
func (c *Client) together(first, other string) error {
	if c.ring != nil && hashTag(first) != hashTag(other) {
		return ErrCrossShard
	}
	return nil
}

// hashTag is the part of a key that a Ring hashes.
func hashTag(key string) string {
	_, rest, _ := strings.Cut(key, "{")
	if tag, _, closed := strings.Cut(rest, "}"); closed && tag != "" {
		return tag
	}
	return key
}

// slotRouter is the method that distinguishes a redis.ClusterClient.
type slotRouter interface {
	MasterForKey(ctx context.Context, key string) (*redis.Client, error)
}

// canceledContext makes MasterForKey use the cached slot map or fail, instead of loading the map.
var canceledContext = func() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}()

// shard returns the client of the server that a Ring or a ClusterClient routes key to. It never
// blocks. It returns nil for any other client, if all servers of the Ring are down, and until the
// ClusterClient has loaded its slot map. Lookup errors are dropped because the call reports them.
func (c *Client) shard(key string) (shard *redis.Client) {
	switch {
	case c.ring != nil:
		shard, _ = c.ring.GetShardClientForKey(key)
	case c.cluster != nil:
		shard, _ = c.cluster.MasterForKey(canceledContext, key)
	}
	return shard
}
