package node

import "github.com/limitkv/limitkv/internal/slots"

// KeeperName is the name of the first shard, which nobody added. It keeps the slot map.
const KeeperName = "main"

// Shard is one Raft group as this node sees it.
type Shard struct {
	Name string
	// Keeper is set for the first shard, and Own for the one that this node belongs to.
	Keeper, Own bool
	Slots       []slots.Range
	// Moving is how many slots are still to come or go.
	Moving int
	Status Status
}
