package commands

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/node"
)

// redisVersion is what clients are told, so that they use RESP3 and CLUSTER SHARDS.
const redisVersion = "7.2.0"

// section is a heading of INFO, and its names and values in turn.
type section struct {
	title  string
	fields []string
}

func info(s *session, args [][]byte) error {
	wanted := func(title string) bool {
		return len(args) == 0 || slices.ContainsFunc(args, func(arg []byte) bool {
			return is(arg, title) || is(arg, "all") || is(arg, "default") || is(arg, "everything")
		})
	}
	var parts []string
	for _, section := range s.sections() {
		if wanted(section.title) {
			text := "# " + section.title + "\r\n"
			for pair := range slices.Chunk(section.fields, 2) {
				text += pair[0] + ":" + pair[1] + "\r\n"
			}
			parts = append(parts, text)
		}
	}
	s.out.Verbatim(strings.Join(parts, "\r\n"))
	return nil
}

func (s *session) sections() []section {
	server, status := s.server, s.status()
	_, port := hostPort(s.conn.LocalAddr())
	var clients int
	s.guarded(func() { clients = len(server.sessions) })
	var allowed, denied uint64
	for a := range limiter.Algorithms {
		yes, no := s.service.Stats().Decisions(limiter.Algorithm(a))
		allowed, denied = allowed+yes, denied+no
	}
	var keyspace []string
	if status.Records > 0 {
		keyspace = []string{"db0", fmt.Sprintf("keys=%d,expires=%[1]d,avg_ttl=0", status.Records)}
	}
	return []section{
		{"Server", []string{
			"redis_version", redisVersion, "limitkv_version", server.Version, "redis_mode", "standalone",
			"limitkv_mode", string(status.Mode), "process_id", itoa(os.Getpid()), "tcp_port", itoa(port),
			"uptime_in_seconds", itoa(time.Since(server.started) / time.Second), "ready", flag(status.Ready),
		}},
		{"Clients", []string{"connected_clients", itoa(clients), "blocked_clients", "0", "maxclients", server.Settings["maxclients"]}},
		{"Memory", []string{
			"used_memory", itoa(s.service.Memory().Used()), "used_memory_human", humanize.IBytes(s.service.Memory().Used()),
			"maxmemory", itoa(s.service.Memory().Limit), "maxmemory_policy", "noeviction",
		}},
		{"Persistence", []string{
			"loading", "0", "aof_enabled", flag(status.Mode != node.InMemory),
			"disk_bytes", itoa(status.DiskBytes), "disk_failing", flag(status.DiskFailing), "format_version", itoa(int(status.Version)),
		}},
		{"Stats", []string{
			"total_connections_received", itoa(server.Connections.Received()), "rejected_connections", itoa(server.Connections.Rejected()),
			"evicted_clients", itoa(server.Connections.Evicted()),
			"total_commands_processed", itoa(server.processed.Load()), "decisions_allowed", itoa(allowed), "decisions_denied", itoa(denied),
			"decisions_banned", itoa(s.service.Stats().Banned()),
		}},
		{"Replication", replication(&status)},
		{"Cluster", []string{"cluster_enabled", "1"}},
		{"Keyspace", keyspace},
	}
}

func replication(status *node.Status) []string {
	fields := []string{"role", "master", "connected_slaves", itoa(len(status.Others(status.Self.ID)))}
	if !status.Leads() {
		host, port := hostPort(status.Primary().ClientAddress)
		link := "down"
		if status.Ready {
			link = "up"
		}
		fields = []string{"role", "slave", "master_host", host, "master_port", itoa(port), "master_link_status", link}
	}
	return append(fields, "node_id", status.Self.ID, "leader_id", status.Leader,
		"raft_term", itoa(status.Term), "raft_applied", itoa(status.Self.Applied), "raft_lag", itoa(status.Lag))
}

func flag(set bool) string {
	if set {
		return "1"
	}
	return "0"
}

func serverTime(s *session, _ [][]byte) error {
	now := s.service.Time()
	s.out.Texts(itoa(now/limiter.Second), itoa(now%limiter.Second))
	return nil
}

func config(s *session, args [][]byte) error {
	if !is(args[0], "GET") || len(args) < 2 {
		return fmt.Errorf("%w: settings come from flags, and only CONFIG GET exists", errSubcommand("config", args))
	}
	found := map[string]string{}
	for _, pattern := range args[1:] {
		matches, err := compileGlob(strings.ToLower(string(pattern)))
		if err != nil {
			return err
		}
		for name, value := range s.server.Settings {
			if matches(name) {
				found[name] = value
			}
		}
	}
	s.out.Map(len(found))
	for _, name := range slices.Sorted(maps.Keys(found)) {
		s.out.TextField(name, found[name])
	}
	return nil
}
