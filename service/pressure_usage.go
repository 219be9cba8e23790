package service

import (
	"fmt"
	"strings"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/format"
)

const (
	// growthFraction of all used memory is how much a consumer may grow under pressure before it is
	// restricted. That is about a quarter of the distance from the refusal threshold to the ceiling.
	// A consumer smaller than this is never restricted for being the largest.
	growthFraction = 0.06
	// largeKeyFraction of all used memory makes a single key a restricted consumer by itself.
	largeKeyFraction = 0.2
)

// resource is what a consumer's memory holds.
type resource uint8

const (
	resourceKeys resource = iota
	resourceIDs
	resourceLogEntries
	resourceLeases
)

func (r resource) String() string { return [...]string{"keys", "ids", "log_entries", "leases"}[r] }

// resourceOf returns the resource that a record's elements count as, or resourceKeys if it has none.
func resourceOf(algorithm limiter.Algorithm, isID bool) resource {
	switch {
	case isID:
		return resourceIDs
	case algorithm == limiter.Log:
		return resourceLogEntries
	case algorithm == limiter.Leases:
		return resourceLeases
	default:
		return resourceKeys
	}
}

// ruleID identifies a rule. Rules that differ only in limit form a rule class.
type ruleID struct {
	algorithm limiter.Algorithm
	window    limiter.Micros
	calendar  string
	// limit is anyLimit to identify the whole class.
	limit uint64
}

// anyLimit is not the limit of any stored record, since a limit of 0 is never charged.
const anyLimit = 0

func ruleIDOf(r *limiter.Rule) ruleID {
	return ruleID{algorithm: r.Algorithm, window: r.Window, calendar: calendarOf(r), limit: r.Limit}
}

// calendarOf returns the name under which the engine stores a rule's calendar, or "" if it has none.
func calendarOf(r *limiter.Rule) string {
	if r.Calendar == nil {
		return ""
	}
	return r.Calendar.NameAt(format.Latest)
}

func (r ruleID) withAnyLimit() ruleID {
	r.limit = anyLimit
	return r
}

// String formats the rule as in RL.CHECK, with * for anyLimit.
func (r ruleID) String() string {
	limit := "*"
	if r.limit != anyLimit {
		limit = fmt.Sprint(r.limit)
	}
	window := r.calendar
	if r.window != 0 {
		window = FormatDuration(r.window)
	}
	return strings.TrimSpace(fmt.Sprint(r.algorithm, " ", limit, " ", window))
}

// consumer is the unit that memory is attributed to and that is restricted: either all that one
// key holds, or one resource of one rule.
type consumer struct {
	// key is empty unless the consumer is a single key. The other fields are then zero.
	key      string
	rule     ruleID
	resource resource
}

// bytesByConsumer has estimated bytes.
type bytesByConsumer map[consumer]float64

// memoryUsage is a node's memory by consumer.
type memoryUsage struct {
	totalBytes   float64
	catalogBytes float64
	// largeKeys has the keys with at least largeKeyFraction. Their records count for no rule.
	largeKeys bytesByConsumer
	// allocated attributes each byte to the resource that holds it.
	allocated bytesByConsumer
	// caused is allocated, except that each key's first ID, log entry or lease counts as
	// resourceKeys. A flood of new keys with one ID each thus leaves the rule's existing keys served.
	caused bytesByConsumer
}

// measureUsage attributes a sample from a node that has usedBytes in use, catalogBytes included.
func measureUsage(sample []engine.Sampled, catalogBytes, usedBytes float64) *memoryUsage {
	var sampledBytes float64
	bytesByKey := map[string]float64{}
	for i := range sample {
		bytes := float64(sample[i].Bytes) * sample[i].Weight
		sampledBytes += bytes
		bytesByKey[sample[i].Key] += bytes
	}
	usage := &memoryUsage{
		totalBytes: max(sampledBytes+catalogBytes, usedBytes), catalogBytes: catalogBytes,
		largeKeys: bytesByConsumer{}, allocated: bytesByConsumer{}, caused: bytesByConsumer{},
	}
	largeKeyBytes := largeKeyFraction * usage.totalBytes
	for key, bytes := range bytesByKey {
		if bytes >= largeKeyBytes {
			usage.largeKeys[consumer{key: strings.Clone(key)}] = bytes
		}
	}
	for i := range sample {
		if bytesByKey[sample[i].Key] < largeKeyBytes {
			usage.addRecord(&sample[i])
		}
	}
	return usage
}

func (u *memoryUsage) addRecord(record *engine.Sampled) {
	rule := ruleID{algorithm: record.Algorithm, window: record.Window, calendar: record.Calendar, limit: record.Limit}
	keys := consumer{rule: rule, resource: resourceKeys}
	elements := consumer{rule: rule, resource: resourceOf(record.Algorithm, record.IsID)}
	keyBytes := float64(record.Bytes-record.ElementBytes) * record.Weight
	elementBytes := float64(record.ElementBytes) * record.Weight
	firstElementBytes := elementBytes / float64(max(record.ElementCount, 1))

	u.allocated[keys] += keyBytes
	u.allocated[elements] += elementBytes
	u.caused[keys] += keyBytes + firstElementBytes
	u.caused[elements] += elementBytes - firstElementBytes
}

// classOf returns the consumer of the same resource for all limits of c's rule class.
func classOf(c consumer) consumer {
	c.rule = c.rule.withAnyLimit()
	return c
}

// selectRestricted returns the consumers that may not grow: every large key, the largest consumer,
// and every consumer that has grown by growthFraction since baseline.
func selectRestricted(usage, baseline *memoryUsage) consumerSet {
	restricted := consumerSet{}
	for key := range usage.largeKeys {
		restricted[key] = true
	}
	if largest, found := usage.findLargestRule(); found {
		restricted[largest] = true
	}

	// Growth that no single limit accounts for is summed by class, so that varying the limit does not evade it.
	maxGrowthBytes := growthFraction * usage.totalBytes
	classGrowth := bytesByConsumer{}
	for c, bytes := range usage.allocated {
		if growth := bytes - baseline.allocated[c]; growth >= maxGrowthBytes {
			restricted[c] = true
		} else {
			classGrowth[classOf(c)] += growth
		}
	}
	// A limit that only the baseline sampled offsets those that only the new sample has.
	for c, bytes := range baseline.allocated {
		if _, isSampled := usage.allocated[c]; !isSampled {
			classGrowth[classOf(c)] -= bytes
		}
	}
	for class, growth := range classGrowth {
		if growth >= maxGrowthBytes {
			restricted[class] = true
		}
	}
	return restricted
}

// findLargestRule returns the largest resource of any rule class, narrowed to one limit if that has
// over half of it. It finds none if the catalog or a single key is larger, or under growthFraction.
func (u *memoryUsage) findLargestRule() (largest consumer, found bool) {
	largestBytes := max(growthFraction*u.totalBytes, u.catalogBytes)
	for _, bytes := range u.largeKeys {
		largestBytes = max(largestBytes, bytes)
	}
	bytesByClass := bytesByConsumer{}
	for c, bytes := range u.caused {
		bytesByClass[classOf(c)] += bytes
	}
	for class, bytes := range bytesByClass {
		if bytes > largestBytes {
			largest = class
			largestBytes = bytes
			found = true
		}
	}
	if !found {
		return consumer{}, false
	}
	for c, bytes := range u.caused {
		if classOf(c) == largest && bytes > largestBytes/2 {
			return c, true
		}
	}
	return largest, true
}
