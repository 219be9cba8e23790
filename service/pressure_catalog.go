package service

import (
	"fmt"
	"log/slog"
	"math"
	"sync"

	"github.com/dustin/go-humanize"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
	"github.com/limitkv/limitkv/internal/node"
)

// The catalog (assignments, bans and policies) does not expire, and every member of every shard has
// a full copy. It therefore stops growing before the refusal threshold, by a dynamic threshold: it
// may take catalogPercent of its capacity, which is its own size plus the free bytes of the fullest
// member. The rest stays free for checks.
//
// Beyond that limit, each part of the catalog may still grow by a small allowance. So an import of
// assignments blocks no ban, and a flood of keys blocks no occasional assignment.

const (
	// catalogPercent is three quarters, so a node that uses under half of its budget is never limited.
	catalogPercent = 75
	// A part's allowance is minAllowanceBytes and 1/allowanceDivisor of its size when the limit was reached.
	minAllowanceBytes = 256 << 10
	allowanceDivisor  = 256
	// guaranteedBanCount bans are accepted at any memory pressure, because a ban can stop a flood.
	guaranteedBanCount = 1000

	// capacityRefreshInterval bounds how often a stream of changes reads the status of the shards.
	capacityRefreshInterval = 20 * limiter.Millisecond
	// The capacity is the minimum of the readings of the last one to two capacityWindows. Free bytes
	// lag behind an import by a collection, a status poll and replication, so a reading taken
	// during an import is too high.
	capacityWindow = 5 * limiter.Second
)

// catalogPart is a consumer within the catalog.
type catalogPart uint8

const (
	partAssignments catalogPart = iota
	partBans
	partPolicies

	catalogPartCount = iota
)

func (p catalogPart) String() string { return [...]string{"assignments", "bans", "policies"}[p] }

// catalogBytes has the memory of each catalogPart.
type catalogBytes [catalogPartCount]int64

func measureCatalog(catalog *policy.Catalog) catalogBytes {
	usage := catalog.GetMemoryUsage()
	return catalogBytes{partAssignments: usage.AssignmentBytes, partBans: usage.BanBytes, partPolicies: usage.PolicyBytes}
}

func (b catalogBytes) sum() int64 { return b[partAssignments] + b[partBans] + b[partPolicies] }

func totalCatalogBytes(catalog *policy.Catalog) int64 { return measureCatalog(catalog).sum() }

// CheckCatalogFits returns an error if a copy of catalog would exceed the catalog's limit on a
// shard that has no copy yet, and whose fullest member has freeBytes.
func CheckCatalogFits(catalog *policy.Catalog, freeBytes int64) error {
	// The margin admits a shard as large as the others after an import has run into the limit.
	const maxPercent = catalogPercent + 15
	if bytes := totalCatalogBytes(catalog); bytes > max(minAllowanceBytes, freeBytes/100*maxPercent) {
		return fmt.Errorf("every shard stores all assignments, bans and policies, which take %s, "+
			"and the new shard has %s free: raise its --max-memory",
			humanize.IBytes(uint64(bytes)), humanize.IBytes(uint64(max(freeBytes, 0))))
	}
	return nil
}

// admitChange returns StatusError(limiter.OutOfMemory) if there is no memory for change.
func (s *Service) admitChange(change *policy.Change) error {
	catalog := s.config.Node.Local().Policies()
	now := s.config.Clock.Now()
	part, grows := classifyChange(change, catalog, now)
	// At the ceiling even a replacement is refused, since it appends a record. Policies are few and bounded.
	isFull := s.config.Node.Pressure() == limiter.NoGrowth && (change.Verb == policy.Assign || grows && part == partBans)
	if isFull || grows && s.config.Memory.Limit != 0 && !s.catalogLimiter.allowGrowth(part, measureCatalog(catalog), now, s.findMinFreeBytes) {
		s.stats.failures[limiter.OutOfMemory].Add(1)
		return StatusError(limiter.OutOfMemory)
	}
	return nil
}

// classifyChange returns the part of the catalog that change writes, and whether the limit applies
// to it. It does not to a removal, to a replacement that is no larger, or to the first bans.
func classifyChange(change *policy.Change, catalog *policy.Catalog, now limiter.Micros) (part catalogPart, grows bool) {
	switch change.Verb {
	case policy.Assign:
		if change.For != 0 || len(change.Overrides) > 0 || change.Network.IsValid() {
			return partAssignments, true
		}
		var plan policy.Plan
		isReplacement := catalog.Plan(change.Key, now, &plan) && plan.Prefix == change.Prefix && len(plan.Key) == len(change.Key)
		return partAssignments, !isReplacement
	case policy.Ban:
		_, banCount := catalog.Counts()
		return partBans, banCount >= guaranteedBanCount
	case policy.Set:
		return partPolicies, catalog.Policy([]byte(change.Policy.Name)) == nil
	default:
		return 0, false
	}
}

// findMinFreeBytes returns the free bytes of the fullest running member of any shard.
func (s *Service) findMinFreeBytes() int64 {
	return min(s.config.Memory.FreeBytes(), minFreeBytes(s.Shards().List()))
}

// unknownBytes is the free bytes or the capacity when no shard has reported any. It never limits.
const unknownBytes = math.MaxInt64 / 2

func minFreeBytes(shards []node.Shard) int64 {
	freeBytes := int64(unknownBytes)
	for i := range shards {
		// A single node, and a shard of which no member is reachable, report 0 for unknown.
		if status := &shards[i].Status; status.Mode == node.Cluster && (status.Room > 0 || status.Ready) {
			freeBytes = min(freeBytes, status.Room)
		}
	}
	return freeBytes
}

// catalogLimiter decides whether the catalog may grow. The zero value is ready for use.
type catalogLimiter struct {
	mu sync.Mutex
	// refreshAt is when the free bytes are next read, and windowEnd when currentCapacity becomes previousCapacity.
	refreshAt, windowEnd limiter.Micros
	// currentCapacity and previousCapacity are the minimum readings of two consecutive windows.
	currentCapacity, previousCapacity int64
	// baseline is the size of each part when the limit was reached. It is valid while isLimited is set.
	baseline  catalogBytes
	isLimited bool
	// nextLogAt is when a refusal may next be logged.
	nextLogAt limiter.Micros
}

// allowGrowth reports whether part may grow in a catalog of the given size.
func (l *catalogLimiter) allowGrowth(part catalogPart, size catalogBytes, now limiter.Micros, readFreeBytes func() int64) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if now >= l.refreshAt {
		l.refreshAt = now + capacityRefreshInterval
		l.recordCapacity(size.sum()+readFreeBytes(), now)
	}
	limitBytes := min(l.currentCapacity, l.previousCapacity) / 100 * catalogPercent
	if size.sum() < limitBytes {
		l.isLimited = false
		return true
	}
	if !l.isLimited {
		l.isLimited = true
		l.baseline = size
	}
	l.baseline[part] = min(l.baseline[part], size[part])
	if size[part]-l.baseline[part] < minAllowanceBytes+l.baseline[part]/allowanceDivisor {
		return true
	}
	if now >= l.nextLogAt {
		l.nextLogAt = now + restrictionLogInterval
		slog.Warn("the catalog is at its memory limit, so additions get OOM: raise --max-memory on the smallest member of any shard",
			"resource", part.String(), "catalog_size", humanize.IBytes(uint64(size.sum())), "catalog_limit", humanize.IBytes(uint64(limitBytes)))
	}
	return false
}

func (l *catalogLimiter) recordCapacity(capacity int64, now limiter.Micros) {
	if now >= l.windowEnd {
		l.previousCapacity = l.currentCapacity
		if l.windowEnd == 0 || now >= l.windowEnd+capacityWindow {
			l.previousCapacity = unknownBytes
		}
		l.currentCapacity = unknownBytes
		l.windowEnd = now + capacityWindow
	}
	l.currentCapacity = min(l.currentCapacity, capacity)
}
