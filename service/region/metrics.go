package region

import (
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/limitkv/limitkv/engine/limiter"
)

// counts is how calls on GLOBAL limits were answered.
type counts struct{ allowed, denied, sentHome atomic.Uint64 }

// Collector returns the node's metrics.
func (n *Node) Collector() prometheus.Collector {
	return prometheus.CollectorFunc(func(out chan<- prometheus.Metric) {
		calls := prometheus.NewDesc("limitkv_global_calls_total", "Calls on GLOBAL limits, by what answered them.", []string{"answered_by"}, nil)
		for by, count := range map[string]*atomic.Uint64{"block": &n.counts.allowed, "denial": &n.counts.denied, "home": &n.counts.sentHome} {
			out <- prometheus.MustNewConstMetric(calls, prometheus.CounterValue, float64(count.Load()), by)
		}
		gauge := func(name, help string, value float64) {
			out <- prometheus.MustNewConstMetric(prometheus.NewDesc("limitkv_"+name, help, nil, nil), prometheus.GaugeValue, value)
		}
		n.mu.Lock()
		blocks, ids := n.blocks, len(n.ids.receipts)
		n.mu.Unlock()
		var down float64
		if n.link.down.Load() {
			down = 1
		}
		gauge("global_blocks", "Blocks that are being fetched, used or given back.", float64(blocks))
		gauge("global_ids", "IDs of calls on GLOBAL limits that this node remembers.", float64(ids))
		gauge("home_unreachable", "1 from a request that home has not answered in time to the next that it answers.", down)
		gauge("home_round_trip_seconds", "The smoothed time of a request to home.", float64(n.link.roundTrip())/float64(limiter.Second))
	})
}
