// Package metrics serves /metrics, /healthz and /readyz. No label ever holds a key.
package metrics

import (
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/admission"
	"github.com/limitkv/limitkv/internal/node"
	"github.com/limitkv/limitkv/internal/slots"
	"github.com/limitkv/limitkv/service"
)

// NewLatency returns the histogram for service.Config.ObserveLatency.
func NewLatency() prometheus.Histogram {
	return prometheus.NewHistogram(prometheus.HistogramOpts{
		Name:    "limitkv_batch_duration_seconds",
		Help:    "Time to decide a pipeline's calls and make them safe on disk or on a majority.",
		Buckets: prometheus.ExponentialBuckets(4e-6, 2.5, 16),
	})
}

// Handler serves the three endpoints. stopping makes /readyz fail while the server shuts down.
// others are the metrics that the service does not keep itself.
func Handler(server *service.Service, front *admission.Pool, version string, stopping func() bool, others ...prometheus.Collector) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
		prometheus.CollectorFunc(func(out chan<- prometheus.Metric) { collect(out, server, front, version) }),
	)
	registry.MustRegister(others...)
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { answer(w, true) })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		answer(w, server.Status().Ready && !stopping())
	})
	return mux
}

func answer(w http.ResponseWriter, ok bool) {
	if !ok {
		http.Error(w, "not ready", http.StatusServiceUnavailable)
		return
	}
	_, _ = w.Write([]byte("ok\n")) // The prober may have gone.
}

// sink takes one scrape's metrics.
type sink chan<- prometheus.Metric

func (s sink) add(kind prometheus.ValueType, name, help string, value float64, labels prometheus.Labels) {
	s <- prometheus.MustNewConstMetric(prometheus.NewDesc("limitkv_"+name, help, nil, labels), kind, value)
}

func (s sink) gauge(name, help string, value float64) {
	s.add(prometheus.GaugeValue, name, help, value, nil)
}

func (s sink) flag(name, help string, set bool) { s.gauge(name, help, oneIf(set)) }

func oneIf(set bool) float64 {
	if set {
		return 1
	}
	return 0
}

func collect(out sink, server *service.Service, front *admission.Pool, version string) {
	for a := range limiter.Algorithm(limiter.Algorithms) {
		allowed, denied := server.Stats().Decisions(a)
		for outcome, count := range map[string]uint64{"allowed": allowed, "denied": denied} {
			out.add(prometheus.CounterValue, "decisions_total", "Checks and acquisitions answered by this node.",
				float64(count), prometheus.Labels{"algorithm": a.String(), "outcome": outcome})
		}
	}
	for kind, status := range map[string]limiter.Status{
		"oom": limiter.OutOfMemory, "ioerr": limiter.DiskRefused, "noleader": limiter.NoLeader, "uncertain": limiter.Uncertain,
	} {
		out.add(prometheus.CounterValue, "errors_total", "Calls that the server could not decide.",
			float64(server.Stats().Failures(status)), prometheus.Labels{"kind": kind})
	}
	out.add(prometheus.GaugeValue, "build_info", "Always 1.", 1, prometheus.Labels{"version": version})

	status := server.Status()
	out.flag("ready", "1 if the node is caught up and able to serve.", status.Ready)
	out.gauge("keys", "Limiters, lease pools and remembered IDs in memory.", float64(status.Records))
	out.gauge("memory_used_bytes", "Live heap and stacks.", float64(server.Memory().Used()))
	out.gauge("memory_max_bytes", "The value of --max-memory.", float64(server.Memory().Limit))
	out.gauge("memory_refusal_bytes", "The memory in use at which refusals begin.", float64(server.Memory().RefusalBytes()))
	out.gauge("memory_pressure", "1 while what fills memory is refused, 2 while all growth is.", float64(server.Memory().Level()))
	out.gauge("connections", "Open client connections.", float64(front.Clients()))
	out.gauge("connections_max", "The value of --max-clients, or less if open files are limited.", float64(front.MaxClients()))
	out.add(prometheus.CounterValue, "connections_rejected_total", "Connections turned away for lack of places or memory.", float64(front.Rejected()), nil)
	out.add(prometheus.CounterValue, "connections_evicted_total", "Connections closed for holding too much memory.", float64(front.Evicted()), nil)
	out.gauge("clock_skew_seconds", "How far this machine's clock is ahead of TIME.", float64(server.Skew())/float64(limiter.Second))
	out.gauge("clock_offset_seconds", "The sum of all corrections to TIME.", float64(server.WallOffset())/float64(limiter.Second))
	out.gauge("disk_used_bytes", "Size of the data directory.", float64(status.DiskBytes))
	out.flag("disk_failing", "1 while the disk is full or stalled.", status.DiskFailing)
	out.gauge("format_version", "The active format version.", float64(status.Version))
	collectPolicies(out, server)
	if status.Mode == node.Cluster {
		collectRaft(out, &status)
		collectShards(out, server.Shards().List())
	}
}

func collectPolicies(out sink, server *service.Service) {
	assigned, banned := server.PolicyCounts()
	out.gauge("assignments", "Keys and prefixes that have a policy.", float64(assigned))
	out.gauge("bans", "Keys and prefixes that are banned.", float64(banned))
	out.add(prometheus.CounterValue, "banned_total", "Checks and acquisitions that a ban denied.", float64(server.Stats().Banned()), nil)
	for l := range server.PolicyLimits() {
		allowed, denied := "allowed", "denied"
		if l.Shadow {
			allowed, denied = "shadow_allowed", "shadow_denied"
		}
		for outcome, count := range map[string]uint64{allowed: l.Allowed.Load(), denied: l.Denied.Load()} {
			out.add(prometheus.CounterValue, "policy_decisions_total", "Checks answered by this node, for each limit of each policy.",
				float64(count), prometheus.Labels{"policy": l.Policy, "label": l.Label, "outcome": outcome})
		}
		out.add(prometheus.CounterValue, "policy_near_limit_total", "Allowed checks that left over 80% of a limit used.",
			float64(l.NearLimit.Load()), prometheus.Labels{"policy": l.Policy, "label": l.Label})
	}
}

func collectShards(out sink, shards []node.Shard) {
	for _, shard := range shards {
		labels := prometheus.Labels{"shard": shard.Name}
		out.add(prometheus.GaugeValue, "shard_slots", "The slots that each shard owns.", float64(slots.Total(shard.Slots)), labels)
		out.add(prometheus.GaugeValue, "shard_moving_slots", "The slots still to come to each shard, or to leave it.", float64(shard.Moving), labels)
		out.add(prometheus.GaugeValue, "shard_has_leader", "1 if this node knows the shard's leader.", oneIf(shard.Status.Leader != ""), labels)
		out.add(prometheus.GaugeValue, "shard_own", "1 for the shard that this node belongs to.", oneIf(shard.Own), labels)
	}
}

func collectRaft(out sink, status *node.Status) {
	var voters, reachable float64
	for _, m := range status.Members {
		if m.Voter {
			if voters++; m.Reachable {
				reachable++
			}
		}
	}
	out.flag("raft_leader", "1 if this node leads.", status.Leads())
	out.flag("raft_has_leader", "1 if this node knows a leader.", status.Leader != "")
	out.flag("raft_diverged", "1 if this node's state differs from the majority's.", status.Self.Diverged)
	out.gauge("raft_term", "The Raft term.", float64(status.Term))
	out.gauge("raft_applied_index", "The last entry applied.", float64(status.Self.Applied))
	out.gauge("raft_lag_entries", "How far this node is behind the leader.", float64(status.Lag))
	out.gauge("raft_voters", "Members with a vote.", voters)
	out.gauge("raft_voters_reachable", "Members with a vote that this node can reach, itself included.", reachable)
}
