package envoy

import (
	"errors"
	"maps"
	"sync"
	"sync/atomic"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/limitkv/limitkv/gateway/envoy/rules"
	"github.com/limitkv/limitkv/service"
)

// maxDetailedSeries bounds the labels that callers' values make. Once there are so many, new
// values are counted under their rule's own label.
const maxDetailedSeries = 1000

// counters counts the hits under one label.
type counters struct {
	within, near, over, shadowOver, refunded atomic.Uint64
}

func (c *counters) add(m *match, charge *charge, within bool, remaining uint64) {
	switch {
	case charge.op.Refund:
		c.refunded.Add(m.hits)
	case within:
		c.within.Add(m.hits)
		capacity := m.limit.Engine.Capacity
		if lastFifth := capacity - capacity*4/5; remaining < lastFifth {
			c.near.Add(min(m.hits, lastFifth-remaining))
		}
	case charge.isShadow():
		c.shadowOver.Add(m.hits)
	default:
		// A check of 0 hits that is over the limit turns one request away.
		c.over.Add(max(m.hits, 1))
	}
}

type seriesName struct{ domain, label string }

// seriesTable has the counters of every rule, and of the values that detailed rules have seen.
type seriesTable struct {
	mu       sync.RWMutex
	byName   map[seriesName]*counters
	detailed int
}

// newSeriesTable also returns the counters of each rule, which go on from those of an earlier
// table if there is one. Those of values start again, which makes room for new ones.
func newSeriesTable(all []*rules.Rule, earlier *seriesTable) (t *seriesTable, byRule []*counters) {
	t = &seriesTable{byName: map[seriesName]*counters{}}
	var kept map[seriesName]*counters
	if earlier != nil {
		kept = earlier.all()
	}
	for _, rule := range all {
		name := seriesName{rule.Domain, rule.Label}
		if t.byName[name] == nil {
			t.byName[name] = kept[name]
		}
		if t.byName[name] == nil {
			t.byName[name] = new(counters)
		}
		byRule = append(byRule, t.byName[name])
	}
	return t, byRule
}

func (t *seriesTable) all() map[seriesName]*counters {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return maps.Clone(t.byName)
}

// detail returns the counters for a label with values in it, or nil if there is no room for them.
func (t *seriesTable) detail(domain string, label []byte) *counters {
	t.mu.RLock()
	found, full := t.byName[seriesName{domain, string(label)}], t.detailed >= maxDetailedSeries
	t.mu.RUnlock()
	if found != nil || full {
		return found
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	name := seriesName{domain, string(label)}
	if t.byName[name] == nil && t.detailed < maxDetailedSeries {
		t.byName[name] = new(counters)
		t.detailed++
	}
	return t.byName[name]
}

// countersOf returns the counters for the descriptor at index i, which has a rule.
func (c *call) countersOf(i int, loaded *loadedRules) *counters {
	rule := c.matches[i].rule
	if rule.Detailed {
		c.label = rule.AppendDetailedLabel(c.label[:0], c.request.entriesOf(&c.request.descriptors[i]))
		if found := loaded.series.detail(rule.Domain, c.label); found != nil {
			return found
		}
	}
	return loaded.counters[rule.Index]
}

func (c *Config) countCall(code rls.RateLimitResponse_Code, err error) {
	switch {
	case err == nil && code == codeOK:
		c.callsOK.Add(1)
	case err == nil:
		c.callsOverLimit.Add(1)
	case isUndecided(err):
		c.callsUndecided.Add(1)
	default:
		c.callsInvalid.Add(1)
	}
}

func isUndecided(err error) bool {
	_, is := errors.AsType[service.StatusError](err)
	return is
}

var (
	hitsMetric = prometheus.NewDesc("limitkv_envoy_hits_total",
		"Hits that this node has answered, for each rule.", []string{"domain", "rule", "outcome"}, nil)
	nearMetric = prometheus.NewDesc("limitkv_envoy_near_limit_total",
		"Hits within a limit that fell in its last 20%.", []string{"domain", "rule"}, nil)
	callsMetric = prometheus.NewDesc("limitkv_envoy_calls_total",
		"Calls of ShouldRateLimit, by gRPC or as JSON.", []string{"outcome"}, nil)
	unknownDomainMetric = prometheus.NewDesc("limitkv_envoy_unknown_domain_total",
		"Calls that were not limited because no file has their domain.", nil, nil)
	loadFailedMetric = prometheus.NewDesc("limitkv_envoy_config_failing",
		"1 while the files cannot be loaded, and older rules are in force.", nil, nil)
)

// Describe implements prometheus.Collector.
func (c *Config) Describe(out chan<- *prometheus.Desc) {
	for _, metric := range []*prometheus.Desc{hitsMetric, nearMetric, callsMetric, unknownDomainMetric, loadFailedMetric} {
		out <- metric
	}
}

// Collect implements prometheus.Collector.
func (c *Config) Collect(out chan<- prometheus.Metric) {
	counter := func(metric *prometheus.Desc, count *atomic.Uint64, labels ...string) {
		out <- prometheus.MustNewConstMetric(metric, prometheus.CounterValue, float64(count.Load()), labels...)
	}
	counter(callsMetric, &c.callsOK, "ok")
	counter(callsMetric, &c.callsOverLimit, "over_limit")
	counter(callsMetric, &c.callsInvalid, "invalid")
	counter(callsMetric, &c.callsUndecided, "undecided")
	counter(unknownDomainMetric, &c.unknownDomains)
	failing := 0.0
	if c.loadFailed.Load() {
		failing = 1
	}
	out <- prometheus.MustNewConstMetric(loadFailedMetric, prometheus.GaugeValue, failing)

	for name, counts := range c.loaded.Load().series.all() {
		// A file may have thousands of rules that never match.
		if counts.within.Load()|counts.over.Load()|counts.shadowOver.Load()|counts.refunded.Load() == 0 {
			continue
		}
		counter(hitsMetric, &counts.within, name.domain, name.label, "within_limit")
		counter(hitsMetric, &counts.over, name.domain, name.label, "over_limit")
		counter(hitsMetric, &counts.shadowOver, name.domain, name.label, "shadow_over_limit")
		counter(hitsMetric, &counts.refunded, name.domain, name.label, "refunded")
		counter(nearMetric, &counts.near, name.domain, name.label)
	}
}
