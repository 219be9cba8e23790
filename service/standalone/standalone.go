// Package standalone is the single node: an engine and a clock, with or without a disk.
package standalone

import (
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/background"
	"github.com/limitkv/limitkv/internal/clock"
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/memory"
	"github.com/limitkv/limitkv/internal/node"
	"github.com/limitkv/limitkv/persistence"
	"github.com/limitkv/limitkv/service"
	"github.com/limitkv/limitkv/service/enginememory"
)

// Config is what a Node needs.
type Config struct {
	// Directory is nil for a node that keeps nothing.
	Directory *persistence.Directory
	Options   persistence.Options
	Clock     *clock.Clock
	Memory    *memory.Gauge
	// ClientAddress is empty to tell each client the address that it used.
	ClientAddress string
}

// Node implements service.Node.
type Node struct {
	config Config
	engine *engine.Engine
	store  *persistence.Store
	group  *background.Group
}

// Open recovers the node's state, if it has a directory.
func Open(config Config) (n *Node, err error) {
	n = &Node{config: config, engine: engine.New(), group: background.NewGroup()}
	if dir := config.Directory; dir != nil {
		restored := dir.Meta.Mode == persistence.Restored
		if err := dir.Claim(node.Persistent, ""); err != nil {
			return nil, err
		}
		if n.store, err = persistence.OpenStore(dir.FS(), config.Options); err != nil {
			return nil, fmt.Errorf("data directory %s: %w", dir.Path, err)
		}
		n.engine = n.store.Engine()
		dir.LoadBootAnchor(config.Clock)
		// The source of a restored directory is its backup.
		if !restored {
			downtime := config.Clock.GetUnverifiedDowntime(n.engine.Now(), n.engine.WallOffset(), config.Clock.Wall())
			if err := dir.SaveDowntimeBackup(n.engine, downtime); err != nil {
				return nil, errors.Join(err, n.store.Close())
			}
		}
		config.Clock.Resume(n.engine.Now(), n.engine.WallOffset(), config.Clock.Wall())
		dir.SaveBootAnchor(config.Clock)
		n.group.Every(time.Second, func() { dir.SaveBootAnchor(config.Clock) })
		n.steerClock()
		dir.Measure()
		n.group.Every(time.Second, dir.Measure)
	}
	n.group.Every(time.Second, n.steerClock)
	n.group.Every(time.Second, func() {
		n.engine.Advance(n.config.Clock.Now())
		enginememory.Of(config.Memory).Sweep(n.engine)
	})
	return n, nil
}

// steerClock corrects the wall offset once the wall clock has settled somewhere else.
func (n *Node) steerClock() {
	old := n.engine.WallOffset()
	offset, due := n.config.Clock.Steer(n.config.Clock.Wall(), old)
	if !due {
		return
	}
	b := engine.Batch{Ops: []limiter.Op{{Kind: limiter.SetWallOffset, Offset: offset}}}
	n.Execute(&b) // If the disk refuses, the next call tries again.
	if b.Results[0].Status == limiter.OK {
		slog.Warn("corrected the time that calendar windows go by", "seconds", float64(offset-old)/float64(limiter.Second))
	}
}

// Execute implements service.Node.
func (n *Node) Execute(b *engine.Batch) {
	mode := engine.Mode{At: n.config.Clock.Now()}
	// Below the ceiling, the service marks the few ops that are to be refused.
	if n.Pressure() == limiter.NoGrowth {
		mode.Pressure = limiter.NoGrowth
	}
	if n.store == nil {
		n.engine.Execute(b, mode)
	} else {
		n.store.Execute(b, mode)
	}
}

// Read implements service.Node.
func (n *Node) Read() (*engine.Engine, limiter.Status) { return n.engine, limiter.OK }

// Local implements service.Node.
func (n *Node) Local() *engine.Engine { return n.engine }

// Pressure implements service.Node.
func (n *Node) Pressure() limiter.Pressure { return enginememory.Of(n.config.Memory).Pressure() }

// PoliciesCurrent implements service.Node.
func (*Node) PoliciesCurrent() bool { return true }

// Ask implements service.Node. There is nobody to ask.
func (*Node) Ask([]byte) [][]byte { return nil }

// AnswerWith implements service.Node. Nobody asks.
func (*Node) AnswerWith(func([]byte) []byte) {}

// Status implements service.Node.
func (n *Node) Status() node.Status {
	self := node.Member{ID: "single", ClientAddress: n.config.ClientAddress, Voter: true, Reachable: true, Supports: format.Latest}
	status := node.Status{
		Mode: node.InMemory, Self: self, Leader: self.ID, Members: []node.Member{self}, Records: n.engine.Records(),
		Version: n.engine.Version(),
	}
	if n.store != nil {
		status.Mode, status.DiskBytes, status.DiskFailing = node.Persistent, n.config.Directory.Bytes(), n.store.Failing()
	}
	status.Ready = !status.DiskFailing
	return status
}

// AddMember implements service.Node.
func (*Node) AddMember(_, _ string) error { return service.ErrAlone }

// RemoveMember implements service.Node.
func (*Node) RemoveMember(string) error { return service.ErrAlone }

// TransferLeadership implements service.Node.
func (*Node) TransferLeadership(string) error { return service.ErrAlone }

// Close makes everything durable. No Execute may be running.
func (n *Node) Close() error {
	n.group.Stop()
	if n.store == nil {
		return nil
	}
	return n.store.Close()
}
