package client

import (
	"cmp"
	"context"
	"slices"

	"github.com/redis/go-redis/v9"
)

// KeyCount is a key and its approximate count over the last minute.
type KeyCount struct {
	Key   string
	Count int64
}

// DeniedKey is the KeyCount that Top returns.
type DeniedKey = KeyCount

// Top returns the n most denied keys, most denied first. Like the other rankings it covers all
// nodes that answer, or all servers of a Ring, and needs the admin password if there is one.
func (c *Client) Top(ctx context.Context, n int) ([]KeyCount, error) { return c.top(ctx, n) }

// TopUsed returns the n keys that were charged most.
func (c *Client) TopUsed(ctx context.Context, n int) ([]KeyCount, error) {
	return c.top(ctx, n, "USED")
}

// TopShadowDenied returns the n keys that shadow limits would have denied most.
func (c *Client) TopShadowDenied(ctx context.Context, n int) ([]KeyCount, error) {
	return c.top(ctx, n, "SHADOW")
}

func (c *Client) top(ctx context.Context, n int, ranking ...any) (top []KeyCount, err error) {
	if c.ring != nil {
		return c.topOfRing(ctx, n, ranking)
	}
	reply, err := c.query(ctx, redis.NewCmd(ctx, append([]any{"rl.top", n}, ranking...)...))
	for _, item := range listOf(reply) {
		pair := listOf(item)
		if len(pair) != 2 {
			return nil, errReplyShape
		}
		key, _ := pair[0].(string)
		count, _ := pair[1].(int64)
		top = append(top, KeyCount{key, count})
	}
	return top, err
}

func (c *Client) topOfRing(ctx context.Context, n int, ranking []any) (top []KeyCount, err error) {
	shards := c.ring.GetShardClients()
	if len(shards) == 0 {
		return nil, ErrUnavailable
	}
	for _, shard := range shards {
		part, err := New(shard).top(ctx, n, ranking...)
		if err != nil {
			return nil, err
		}
		top = append(top, part...)
	}
	slices.SortFunc(top, func(a, b KeyCount) int { return cmp.Or(cmp.Compare(b.Count, a.Count), cmp.Compare(a.Key, b.Key)) })
	return top[:min(n, len(top))], nil
}
