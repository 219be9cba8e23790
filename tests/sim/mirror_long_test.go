//go:build long

package sim

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/limitkv/limitkv/engine/policy"
	"github.com/limitkv/limitkv/internal/node"
	"github.com/limitkv/limitkv/service"
	"github.com/limitkv/limitkv/tests/workload"
)

func TestPolicyMirror_ResynchronizationSurvivesLeaderChanges(t *testing.T) {
	runMirrorScenario(t, func(s *mirrorScenario) {
		s.applyToKeys(policy.Ban, "removed")
		s.comparePolicies()
		for _, m := range s.mirror.members {
			m.kill()
		}
		// These keys overflow main's history of 8 MiB, and fill about nine pages.
		const batchCount, batchSize = 18, 500
		s.applyToKeys(policy.Unban, "removed")
		for batch := range batchCount {
			var keys []string
			for i := range batchSize {
				keys = append(keys, fmt.Sprintf("%01000d", batch*batchSize+i))
			}
			s.applyToKeys(policy.Ban, keys...)
		}
		s.applyToKeys(policy.Ban, "bar")
		for _, m := range s.mirror.members {
			m.start()
		}
		// The leader of main fails last, so that no later attempt repairs pages that its invalid cursor has skipped.
		for i, shard := range []*simShard{s.mirror, s.main} {
			for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(100 * time.Microsecond) {
				if _, banCount := s.findLeader(s.mirror).catalog().Counts(); banCount > (i+1)*1500 {
					break
				}
			}
			s.requireResynchronizationCount(0)
			s.findLeader(shard).kill()
		}
		s.requireNotAllowed("bar")
		s.heal()
		s.comparePolicies()
		s.requireResynchronizationCount(1)
	})
}

func formatKeys(prefix string, count int) (keys []string) {
	for index := range count {
		keys = append(keys, fmt.Sprint(prefix, index))
	}
	return keys
}

func (s *simShard) setWriteLatency(latency time.Duration) {
	for _, m := range s.members {
		m.setHealth(health{slow: latency})
	}
}

func TestPolicyMirror_KeepsUpWithParallelImport(t *testing.T) {
	runMirrorScenario(t, func(s *mirrorScenario) {
		// With a fixed write latency, the throughput of each shard is proportional to the size of its log entries.
		s.main.setWriteLatency(50 * time.Millisecond)
		s.mirror.setWriteLatency(50 * time.Millisecond)
		const connectionCount, batchCount, batchSize = 24, 12, 1024
		var importers sync.WaitGroup
		var finishedCount atomic.Int64
		for connection := range connectionCount {
			importers.Go(func() {
				defer finishedCount.Add(1)
				for batch := range batchCount {
					s.applyToKeys(policy.Ban, formatKeys(fmt.Sprintf("%d:%d:", connection, batch), batchSize)...)
				}
			})
		}
		for ; finishedCount.Load() < connectionCount; time.Sleep(10 * time.Millisecond) {
			for _, m := range s.mirror.members {
				if reply := peekKey(m, "foo"); reply.Outcome != workload.Answered {
					s.fail(fmt.Errorf("%s failed a request during the import, at policy revision %d", m.id, m.catalog().Revision()))
				}
			}
		}
		importers.Wait()
		s.await("the mirror has the import", func() bool {
			return s.mirror.members[0].catalog().Revision() == s.findLeader(s.main).catalog().Revision()
		})
		s.requireResynchronizationCount(0)
	})
}

func TestPolicyMirror_RestartResumesResynchronizationAfterRollbackOfMain(t *testing.T) {
	runMirrorScenario(t, func(s *mirrorScenario) {
		var copies []contents
		for _, m := range s.main.members {
			copies = append(copies, m.copyDisk())
		}
		// Fencing detects a rollback across a change of the slot map.
		added := &simShard{name: "b", members: s.addFounders("b")}
		s.shards = append(s.shards, added)
		s.heal()
		s.toggle(added)
		s.heal()
		const lostCount = 20_000
		s.applyToKeys(policy.Ban, formatKeys("lost", lostCount)...)
		s.comparePolicies()

		for index, m := range s.main.members {
			m.restoreDisk(copies[index])
		}
		s.resetLogHistory()
		for _, m := range s.main.members {
			m.start()
		}
		s.await("main is fenced", func() bool { return s.main.members[0].status().Fence.State == node.FenceStale })
		s.mirror.setWriteLatency(100 * time.Millisecond)
		s.operateUntilDone(func(main *service.Service) error {
			return main.Shards().AddShard(s.main.name, s.main.members[0].address)
		})
		s.await("the mirror has removed most lost bans", func() bool {
			_, banCount := s.mirror.members[0].catalog().Counts()
			return banCount < lostCount/4
		})
		for _, m := range s.mirror.members {
			m.kill()
		}
		// The revision of main now exceeds the mirror's, and its history reaches back to that.
		s.applyToKeys(policy.Ban, formatKeys("new", lostCount+1)...)
		s.heal()
		s.comparePolicies()
	})
}
