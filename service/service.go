// Package service is what every front end calls. A front end turns its protocol's requests
// into ops in a Batch (batch.go). The service validates them, replaces policies with their rules
// and applies bans (expand.go), holds back what is filling memory (pressure.go), has the Node
// execute the rest, and counts the outcomes. execute.go has those steps in order.
//
// The service knows no wire protocol, and not whether its Node is alone
// or in a cluster.
package service

import (
	"io"
	"sync"
	"time"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/calendar"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/background"
	"github.com/limitkv/limitkv/internal/clock"
	"github.com/limitkv/limitkv/internal/memory"
	"github.com/limitkv/limitkv/internal/node"
)

// Node is where ops are decided: a single node, or one node of a cluster.
type Node interface {
	// Execute runs b.Ops in order and fills b.Results, for failures too. When it returns,
	// what the results acknowledge is as safe as the node's mode promises.
	Execute(b *engine.Batch)
	// Read returns an engine that has every acknowledged write, for looking at only.
	Read() (*engine.Engine, limiter.Status)
	// Local returns this node's engine as it stands, which on a follower may be behind.
	Local() *engine.Engine
	// Pressure is how short memory is, on the member that has least room.
	Pressure() limiter.Pressure
	// PoliciesCurrent reports whether Local's policies and bans are within a second of the leader's.
	PoliciesCurrent() bool
	Status() node.Status

	// Ask puts a question to the other members, and returns the answers that come in time.
	Ask(question []byte) (answers [][]byte)
	// AnswerWith sets how this node answers the others' questions.
	AnswerWith(answer func(question []byte) []byte)

	AddMember(id, address string) error
	RemoveMember(id string) error
	// TransferLeadership picks a successor if id is empty.
	TransferLeadership(id string) error
}

// BackupFunc returns a snapshot of an engine, ready to be read.
type BackupFunc func(*engine.Engine) (io.ReadCloser, error)

// Config is what a Service needs.
type Config struct {
	Node Node
	// Clock is the one that the Node decides by.
	Clock  *clock.Clock
	Memory *memory.Gauge
	// Shards is nil for a single node, which alone needs Backup.
	Shards Shards
	Backup BackupFunc
	// ObserveLatency, if set, is told the seconds that each batch took.
	ObserveLatency func(seconds float64)
}

// Service is safe for concurrent use.
type Service struct {
	config    Config
	group     *background.Group
	batches   sync.Pool
	calendars *calendar.Cache

	attribution    memoryAttribution
	catalogLimiter catalogLimiter

	stats       Stats
	policyStats policyRegistry
	top         [rankings]*sketch
	audit       *auditLog
}

// New returns a service whose background work runs until Close.
func New(config Config) *Service {
	s := &Service{config: config, group: background.NewGroup(), calendars: calendar.NewCache(), audit: newAuditLog()}
	s.top = [rankings]*sketch{MostDenied: newSketch(exactDenials), MostUsed: newSketch(exactUsages), MostShadowDenied: newSketch(exactDenials)}
	if config.Shards == nil {
		s.config.Shards = soleShard{s}
	}
	s.config.Shards.MarkWith(func(ops []limiter.Op) { s.markRestrictedOps(ops, config.Node.Local()) })
	config.Node.AnswerWith(s.answerPeer)
	s.group.Every(resampleInterval, s.updateRestricted)
	logSkew := s.skewWatcher()
	s.group.Every(time.Second, func() {
		logSkew()
		for _, sketch := range s.top {
			sketch.advance(config.Clock.Now())
		}
		s.audit.reportSkipped()
		s.forgetDeletedPolicies()
	})
	return s
}

// Close stops the background work. The Node is its maker's to close.
func (s *Service) Close() { s.group.Stop() }

// Stats returns the live counters.
func (s *Service) Stats() *Stats { return &s.stats }

// Memory returns the gauge of this process's memory.
func (s *Service) Memory() *memory.Gauge { return s.config.Memory }

// Status returns the node's view of itself and its cluster.
func (s *Service) Status() node.Status { return s.config.Node.Status() }

// Down reports whether no call can be decided now, whichever key it names.
func (s *Service) Down() bool {
	status := s.Status()
	if status.Fence.NeedsOperator() {
		return status.Fence.RejectsRequests()
	}
	return status.Mode == node.Cluster && !status.Ready && len(s.Shards().List()) == 1
}

// AddMember adds a node to the cluster. It gets a vote once it has caught up.
func (s *Service) AddMember(id, address string) error { return s.config.Node.AddMember(id, address) }

// RemoveMember removes a node from the cluster.
func (s *Service) RemoveMember(id string) error { return s.config.Node.RemoveMember(id) }

// TransferLeadership makes a member the leader, or any other if id is empty.
func (s *Service) TransferLeadership(id string) error { return s.config.Node.TransferLeadership(id) }
