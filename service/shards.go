package service

import (
	"errors"
	"io"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/node"
	"github.com/limitkv/limitkv/internal/slots"
)

// Shards is what a cluster node can do beyond its own Raft group. Until a shard is added there is
// one, which has every slot.
type Shards interface {
	AddShard(name, peerAddress string) error
	RemoveShard(name string) error
	// ReplaceShard makes the cluster at peerAddress the shard name, whose own cluster is permanently lost.
	ReplaceShard(name, peerAddress string) error
	// CheckFence returns an error with the remedy if this node's shard is stale, unlisted or removed.
	// Such a node refuses administrative commands.
	CheckFence() error
	// AwaitMap returns node.ErrNoLeader if this node has had no leader since it started, and gets none
	// in time. Such a node cannot know which shards there are.
	AwaitMap() error
	// MinFormatVersion returns the lowest active format version over all shards. It does not block, and never
	// decreases. It can lag an upgrade by a second, but is never too high: RL.SHARD ADD refuses an older shard.
	MinFormatVersion() format.Version
	// List describes the shards from what this node knows, the keeper of the slot map first.
	List() []node.Shard
	// CountKeys returns the live keys of each shard that answers, by its name.
	CountKeys() map[string]int

	// Usages is UsagesIn at the key's owner, with every acknowledged write.
	Usages(key []byte, leases int) ([]Usage, error)
	// Backup returns a backup of all shards.
	Backup() (io.ReadCloser, error)
	// AwaitPolicies waits until the shard's copy of the policies has a revision, and reports whether it does.
	AwaitPolicies(revision uint64) bool
	// MarkWith sets how this node marks, for another shard's node, the ops that may not take memory here.
	MarkWith(mark func(ops []limiter.Op))
}

// ErrAlone is the answer of a single node to what only a cluster can do.
var ErrAlone = errors.New("this is a single node: a cluster is started with --node-id and --peers")

// Shards returns the shards, of which a single node is the only one.
func (s *Service) Shards() Shards { return s.config.Shards }

// soleShard is the Shards of a single node.
type soleShard struct{ service *Service }

func (soleShard) AddShard(_, _ string) error     { return ErrAlone }
func (soleShard) RemoveShard(string) error       { return ErrAlone }
func (soleShard) ReplaceShard(_, _ string) error { return ErrAlone }
func (soleShard) CheckFence() error              { return nil }
func (soleShard) AwaitMap() error                { return nil }
func (soleShard) AwaitPolicies(uint64) bool      { return true }
func (soleShard) MarkWith(func([]limiter.Op))    {}

func (s soleShard) MinFormatVersion() format.Version {
	return s.service.config.Node.Local().Version()
}

func (s soleShard) List() []node.Shard {
	return []node.Shard{{Name: node.KeeperName, Keeper: true, Own: true, Slots: []slots.Range{slots.All}, Status: s.service.Status()}}
}

func (s soleShard) CountKeys() map[string]int {
	config := &s.service.config
	return map[string]int{node.KeeperName: CountKeys(config.Node.Local(), config.Clock.Now())}
}

func (s soleShard) Usages(key []byte, leases int) ([]Usage, error) {
	view, err := s.service.View(0)
	if err != nil {
		return nil, err
	}
	return UsagesIn(view.engine, key, view.now, leases), nil
}

func (s soleShard) Backup() (io.ReadCloser, error) {
	view, err := s.service.View(0)
	if err != nil {
		return nil, err
	}
	if slots.Total(view.engine.Ownership().Ranges()) < slots.Count {
		return nil, errors.New("the data directory has only one shard's slots, and limitkv restore needs a backup of all slots")
	}
	return s.service.config.Backup(view.engine)
}
