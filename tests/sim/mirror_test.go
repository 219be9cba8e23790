package sim

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
	"github.com/limitkv/limitkv/internal/node"
	"github.com/limitkv/limitkv/tests/workload"
)

// resynchronizationCounter is a slog.Handler that counts the completed full resynchronizations.
type resynchronizationCounter struct {
	recentLog
	count atomic.Int64
}

func (c *resynchronizationCounter) Handle(ctx context.Context, record slog.Record) error {
	if strings.HasPrefix(record.Message, "resynchronized the policy catalog") {
		c.count.Add(1)
	}
	return c.recentLog.Handle(ctx, record)
}

// mirrorScenario is main and one other shard, without background clients.
type mirrorScenario struct {
	*world
	main, mirror *simShard
	log          *resynchronizationCounter
}

func runMirrorScenario(t *testing.T, scenario func(*mirrorScenario)) {
	defer slog.SetDefault(slog.Default())
	s := &mirrorScenario{log: new(resynchronizationCounter)}
	slog.SetDefault(slog.New(s.log))
	leak := inBubble(t, func() {
		s.world = newWorld(rand.New(rand.NewPCG(*firstSeed, 0)), workload.NewTally(nil))
		s.heal()
		s.setPolicies()
		s.main = &simShard{name: node.KeeperName, members: s.members, listed: true}
		s.mirror = &simShard{name: "a", members: s.addFounders("a")}
		s.shards = []*simShard{s.main, s.mirror}
		s.heal()
		s.toggle(s.mirror)
		s.heal()
		s.comparePolicies()
		s.log.count.Store(0)
		scenario(s)
		s.end()
	})
	require.NoError(t, errors.Join(s.err(), leak), s.log.String())
}

func (s *mirrorScenario) findLeader(shard *simShard) *machine {
	leader := shard.members[0]
	s.await("shard "+shard.name+" has a leader", func() (found bool) {
		for _, m := range shard.members {
			if m.status().Leader == m.id {
				leader = m
				return true
			}
		}
		return false
	})
	return leader
}

// applyToKeys applies one ban or unban for each key, in one batch through main's leader.
func (s *mirrorScenario) applyToKeys(verb policy.Verb, keys ...string) {
	s.fail(s.insist(func() (err error) {
		s.findLeader(s.main).use(func(p *process) {
			b := p.service.Batch()
			defer p.service.Release(b)
			for _, key := range keys {
				s.fail(errors.Join(p.service.AddChange(b, &policy.Change{Verb: verb, Key: []byte(key)}), b.Accept()))
			}
			p.service.Execute(b)
			err = b.Err(0, len(keys))
		})
		return err
	}))
}

func peekKey(m *machine, key string) workload.Reply {
	rule := limiter.Rule{Window: limiter.Second, Limit: 10, Capacity: 10}
	return m.send([]workload.Call{{Verb: workload.Peek, Ops: []limiter.Op{{Kind: limiter.Peek, Key: []byte(key), Rule: rule, Cost: 1}}}})[0]
}

func (s *mirrorScenario) requireNotAllowed(key string) {
	for _, m := range s.mirror.members {
		if reply := peekKey(m, key); reply.Outcome == workload.Answered && reply.Numbers[0] == 1 {
			s.fail(fmt.Errorf("%s allows the banned key %q at policy revision %d", m.id, key, m.catalog().Revision()))
		}
	}
}

func (s *mirrorScenario) requireResynchronizationCount(expected int64) {
	if actual := s.log.count.Load(); actual != expected {
		s.fail(fmt.Errorf("%d full resynchronizations, expected %d", actual, expected))
	}
}

func TestPolicyMirror_FailoverOfMainIsIncremental(t *testing.T) {
	runMirrorScenario(t, func(s *mirrorScenario) {
		for round, stop := range []func(*machine){(*machine).stop, (*machine).kill, (*machine).stop} {
			// The mirror misses one change of the old leader, so the new leader needs its history.
			for _, m := range s.mirror.members {
				m.kill()
			}
			s.applyToKeys(policy.Ban, fmt.Sprint("before", round))
			stop(s.findLeader(s.main))
			s.findLeader(s.main)
			s.heal()
			s.requireNotAllowed(fmt.Sprint("before", round))

			stop(s.findLeader(s.main))
			s.applyToKeys(policy.Ban, fmt.Sprint("after", round))
			time.Sleep(time.Second)
			s.requireNotAllowed(fmt.Sprint("after", round))
			s.heal()
			s.comparePolicies()
		}
		s.requireResynchronizationCount(0)
	})
}

func TestPolicyMirror_StaleNodeRefusesUnlessMainIsDown(t *testing.T) {
	runMirrorScenario(t, func(s *mirrorScenario) {
		// Without a quorum the survivor cannot receive the ban. It forwards the key "bar" to main.
		survivor := s.mirror.members[0]
		for _, m := range s.mirror.members[1:] {
			m.kill()
		}
		time.Sleep(2 * time.Second)
		s.await("the survivor serves a key of main", func() bool { return peekKey(survivor, "bar").Outcome == workload.Answered })
		s.applyToKeys(policy.Ban, "bar")
		time.Sleep(time.Second)
		s.requireNotAllowed("bar")

		s.heal()
		s.comparePolicies()
		for _, m := range s.main.members {
			m.kill()
		}
		time.Sleep(3 * time.Second)
		for _, m := range s.mirror.members {
			s.require(fmt.Errorf("%w from %s while main is down", errNoService, m.id), m.chargesAnOwnKey)
		}
	})
}
