package commands

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"

	"github.com/limitkv/limitkv/internal/node"
	"github.com/limitkv/limitkv/internal/slots"
)

// To a Redis Cluster client, each shard's leader is a master, and its other members are replicas.

// redisID is a member's ID in the 40 hex digits that Redis has.
func redisID(m node.Member) string {
	sum := sha256.Sum256([]byte(m.ID))
	return hex.EncodeToString(sum[:20])
}

// redisShard is a shard as CLUSTER describes it.
type redisShard struct {
	slots []slots.Range
	// members has those that clients can be sent to, the master first. Their IDs are unique among all shards.
	members []node.Member
	epoch   uint64
}

// redisShards returns the shards that have a member to send clients to, and this node's own ID.
func (s *session) redisShards() (shards []redisShard, myself string) {
	for _, shard := range s.service.Shards().List() {
		status := shard.Status
		if shard.Own {
			status = s.status()
		}
		qualified := func(m node.Member) node.Member {
			if !shard.Keeper {
				m.ID = shard.Name + "/" + m.ID
			}
			return m
		}
		if shard.Own {
			myself = qualified(status.Self).ID
		}
		primary := status.Primary()
		members := append([]node.Member{primary}, slices.DeleteFunc(status.Others(primary.ID), func(m node.Member) bool { return !m.Reachable })...)
		if primary.ClientAddress == "" {
			members = members[1:] // Another shard has no leader now.
		}
		for i := range members {
			members[i] = qualified(members[i])
		}
		if len(members) == 0 {
			// Clients reject a slot map with uncovered slots, so a shard that is down needs an address.
			members = []node.Member{qualified(node.Member{ClientAddress: chooseFallbackAddress(s.status())})}
		}
		shards = append(shards, redisShard{shard.Slots, members, status.Term})
	}
	if myself == "" {
		// This node's shard was removed. Its member IDs can equal those of the first shard.
		status := s.status()
		myself = status.ClusterID + "/" + status.Self.ID
	}
	return shards, myself
}

// chooseFallbackAddress returns the client address, in this node's shard, to list for a shard that is
// down. It prefers a follower: clients keep one connection pool and one pipeline per address, and
// calls that wait for the unavailable shard must not block calls for the leader's own slots.
func chooseFallbackAddress(status node.Status) string {
	if status.Self.ID == status.Leader {
		for _, m := range status.Others(status.Self.ID) {
			if m.Reachable && m.ClientAddress != "" {
				return m.ClientAddress
			}
		}
	}
	return status.Self.ClientAddress
}

// includeSelf appends self as a master without slots unless a shard lists it, because the reply to
// CLUSTER NODES must have a line with the flag myself.
func includeSelf(shards []redisShard, self node.Member) []redisShard {
	for _, shard := range shards {
		if slices.ContainsFunc(shard.members, func(m node.Member) bool { return m.ID == self.ID }) {
			return shards
		}
	}
	return append(shards, redisShard{members: []node.Member{self}})
}

func cluster(s *session, args [][]byte) error {
	sub := lower(args[0])
	if sub == "keyslot" && len(args) == 2 {
		s.out.Int(int64(slots.Of(args[1])))
		return nil
	}
	if err := s.service.Shards().AwaitMap(); err != nil {
		return err
	}
	switch shards, myself := s.redisShards(); {
	case len(args) > 1:
		return errSubcommand("cluster", args)
	case sub == "slots":
		s.writeSlots(shards)
	case sub == "shards":
		s.writeShards(shards)
	case sub == "nodes":
		self := node.Member{ID: myself, ClientAddress: s.status().Self.ClientAddress}
		s.out.Verbatim(describeNodes(includeSelf(shards, self), myself))
	case sub == "myid":
		s.out.Text(redisID(node.Member{ID: myself}))
	case sub == "info":
		s.out.Verbatim(describeCluster(shards))
	default:
		return errSubcommand("cluster", args)
	}
	return nil
}

func describeCluster(shards []redisShard) string {
	var assigned, nodes int
	var epoch uint64
	for _, shard := range shards {
		assigned, nodes, epoch = assigned+slots.Total(shard.slots), nodes+len(shard.members), max(epoch, shard.epoch)
	}
	// The state is ok even during an election, since calls are held through it.
	state := "ok"
	if assigned < slots.Count {
		state = "fail"
	}
	return fmt.Sprintf("cluster_state:%s\r\ncluster_slots_assigned:%d\r\ncluster_slots_ok:%[2]d\r\n"+
		"cluster_slots_pfail:0\r\ncluster_slots_fail:0\r\ncluster_known_nodes:%d\r\ncluster_size:%d\r\ncluster_current_epoch:%d\r\n",
		state, assigned, nodes, len(shards), epoch)
}

func (s *session) writeSlots(shards []redisShard) {
	ranges := 0
	for _, shard := range shards {
		ranges += len(shard.slots)
	}
	s.out.Array(ranges)
	for _, shard := range shards {
		for _, r := range shard.slots {
			s.out.Array(2 + len(shard.members))
			s.writeRange(r)
			for _, m := range shard.members {
				host, port := hostPort(m.ClientAddress)
				s.out.Array(3)
				s.out.IntField(host, port)
				s.out.Text(redisID(m))
			}
		}
	}
}

func (s *session) writeRange(r slots.Range) {
	s.out.Int(int64(r.From))
	s.out.Int(int64(r.To - 1))
}

func (s *session) writeShards(shards []redisShard) {
	s.out.Array(len(shards))
	for _, shard := range shards {
		s.out.Map(2)
		s.out.Text("slots")
		s.out.Array(2 * len(shard.slots))
		for _, r := range shard.slots {
			s.writeRange(r)
		}
		s.out.Text("nodes")
		s.out.Array(len(shard.members))
		role := "master"
		for _, m := range shard.members {
			host, port := hostPort(m.ClientAddress)
			s.out.Map(7)
			s.out.TextField("id", redisID(m))
			s.out.IntField("port", port)
			s.out.TextField("ip", host)
			s.out.TextField("endpoint", host)
			s.out.TextField("role", role)
			s.out.IntField("replication-offset", int64(m.Applied))
			s.out.TextField("health", "online")
			role = "replica"
		}
	}
}

func describeNodes(shards []redisShard, myself string) string {
	var text strings.Builder
	for _, shard := range shards {
		for i, m := range shard.members {
			flags, master, owned := "slave", redisID(shard.members[0]), ""
			if i == 0 {
				flags, master = "master", "-"
				for _, r := range shard.slots {
					owned += fmt.Sprintf(" %d-%d", r.From, r.To-1)
				}
			}
			if m.ID == myself {
				flags = "myself," + flags
			}
			fmt.Fprintf(&text, "%s %s@0 %s %s 0 0 %d connected%s\n", redisID(m), m.ClientAddress, flags, master, shard.epoch, owned)
		}
	}
	return text.String()
}
