package service

import (
	"log/slog"
	"maps"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/format"
)

// Memory attribution: only the consumer that fills memory gets OOM.
//
// A consumer is an owner (a rule or a single key) and a resource (keys, IDs, log entries or leases).
// From the refusal threshold until the ceiling, where the node refuses all growth, the pipeline is:
//
//  1. measureUsage (pressure_usage.go) attributes a sample of this node's records to consumers.
//  2. selectRestricted (pressure_usage.go) picks the largest consumer, and every consumer that has
//     grown since the pressure began.
//  3. markRestrictedOps sets Op.Pressure on the ops that would grow one of those consumers.
//  4. The engine refuses a marked op only if it does allocate (engine/refusal.go). Denials and
//     retries of a stored ID are therefore still answered.
//
// Ops are marked before they are logged, so replicas need not agree on samples or on what has been
// swept. The marks are the limiter.Pressure values of format 2, which older shards also decode.
//
// Two other types of consumer are limited before the refusal threshold, so that they never cause
// pressure: the catalog (pressure_catalog.go) and connections (package memory).
//
// A new resource needs a constant, a case in resourceOf and a case in pressureFor. A new type of
// owner needs a field in consumer, and attribution in measureUsage.

const (
	// resampleInterval limits sampling to about 1% of a core while there is memory pressure.
	resampleInterval = 200 * time.Millisecond
	// maxSampleAge is how long a sample is reused while the used bytes and the record count stay
	// within resampleChangeRatio. Sampling allocates, which an idle node should not do.
	maxSampleAge        = 5 * limiter.Second
	resampleChangeRatio = 0.01
	// sampleRecordCount estimates a consumer's fraction of memory to within about 1%.
	sampleRecordCount = 4096
	// restrictionLogInterval limits log lines per consumer, since usage can oscillate around the threshold.
	restrictionLogInterval = limiter.Minute
)

// consumerSet is the consumers that may not grow. It is immutable once published.
type consumerSet map[consumer]bool

// containsRule reports whether the set has the resource for the rule's limit, or for all limits of its class.
func (set consumerSet) containsRule(rule ruleID, resource resource) bool {
	return set[consumer{rule: rule, resource: resource}] || set[consumer{rule: rule.withAnyLimit(), resource: resource}]
}

// pressureFor returns the mark for a Check, Acquire or Adjust that e is about to execute.
func (set consumerSet) pressureFor(op *limiter.Op, e *engine.Engine) limiter.Pressure {
	rule := ruleIDOf(&op.Rule)
	element := resourceOf(op.Rule.Algorithm, false)
	switch {
	case set[consumer{key: string(op.Key)}]:
		return limiter.NoGrowth
	case op.HasReceipt() && set.containsRule(rule, resourceIDs):
		return limiter.NoGrowth
	case element != resourceKeys && set.containsRule(rule, element):
		return limiter.NoGrowth
	case set.containsRule(rule, resourceKeys) && !e.Knows(op.Key):
		return limiter.NoNewKeys
	default:
		return limiter.Roomy
	}
}

// markRestrictedOps sets the Pressure of the ops that would grow a restricted consumer.
func (s *Service) markRestrictedOps(ops []limiter.Op, e *engine.Engine) {
	// Format 1 cannot encode a mark, so there the leader refuses all new keys.
	if s.config.Node.Pressure() == limiter.Roomy || e.Version() == format.V1 {
		return
	}
	restricted := s.attribution.restricted.Load()
	if restricted == nil {
		// Requests wait for the first sample. Otherwise a flood could reach the ceiling meanwhile.
		restricted = s.refreshRestricted(false)
	}
	if len(*restricted) == 0 {
		return
	}
	for i := range ops {
		if op := &ops[i]; decides(op) || op.Kind == limiter.Adjust {
			op.Pressure = max(op.Pressure, restricted.pressureFor(op, e))
		}
	}
}

// memoryAttribution is the state of one period of memory pressure.
type memoryAttribution struct {
	// restricted is nil while there is no pressure. It is stored with mu held.
	restricted atomic.Pointer[consumerSet]

	mu sync.Mutex
	// baseline is the usage when the pressure began, or nil while there is none.
	baseline *memoryUsage
	// sampledAt, sampledUsedBytes and sampledRecordCount describe the node at the last sample.
	sampledAt          limiter.Micros
	sampledUsedBytes   float64
	sampledRecordCount float64
	// loggedAt has the time at which each consumer's restriction was last logged.
	loggedAt map[consumer]limiter.Micros
}

// updateRestricted resamples while there is memory pressure, and lifts all restrictions when it ends.
func (s *Service) updateRestricted() {
	a := &s.attribution
	if a.restricted.Load() == nil {
		return
	}
	if s.config.Node.Pressure() != limiter.Roomy {
		s.refreshRestricted(true)
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.baseline = nil
	a.restricted.Store(nil)
}

// refreshRestricted returns the restricted consumers. It samples the engine if there is no sample
// yet, or if replaceStale is set and the last sample is stale.
func (s *Service) refreshRestricted(replaceStale bool) *consumerSet {
	a := &s.attribution
	a.mu.Lock()
	defer a.mu.Unlock()
	e := s.config.Node.Local()
	now := s.config.Clock.Now()
	usedBytes := float64(s.config.Memory.Used())
	recordCount := float64(e.Records())
	isStale := now-a.sampledAt >= maxSampleAge || hasChanged(a.sampledUsedBytes, usedBytes) || hasChanged(a.sampledRecordCount, recordCount)
	if current := a.restricted.Load(); current != nil && (!replaceStale || !isStale) {
		return current
	}

	usage := measureUsage(e.Sample(now, sampleRecordCount), float64(totalCatalogBytes(e.Policies())), usedBytes)
	if a.baseline == nil {
		a.baseline = usage
	}
	restricted := selectRestricted(usage, a.baseline)
	a.sampledAt = now
	a.sampledUsedBytes = usedBytes
	a.sampledRecordCount = recordCount
	a.restricted.Store(&restricted)
	a.logRestrictions(restricted, now)
	return &restricted
}

func hasChanged(previous, current float64) bool {
	return math.Abs(current-previous) > previous*resampleChangeRatio
}

// logRestrictions logs each consumer at most once per restrictionLogInterval. The caller holds mu.
func (a *memoryAttribution) logRestrictions(restricted consumerSet, now limiter.Micros) {
	if a.loggedAt == nil {
		a.loggedAt = map[consumer]limiter.Micros{}
	}
	maps.DeleteFunc(a.loggedAt, func(_ consumer, at limiter.Micros) bool { return now-at >= restrictionLogInterval })
	for c := range restricted {
		if _, isRecent := a.loggedAt[c]; isRecent {
			continue
		}
		a.loggedAt[c] = now
		if c.key != "" {
			slog.Warn("this key is filling memory, so its new log entries, leases and IDs get OOM", "key_sha256", fingerprint([]byte(c.key)))
		} else {
			slog.Warn("this rule is filling memory, so its requests that add to the resource get OOM",
				"rule", c.rule.String(), "resource", c.resource.String())
		}
	}
}
