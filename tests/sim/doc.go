// Package sim tests whole clusters in one process, on the virtual time of testing/synctest.
//
// Each node is the real service, cluster node, Raft library and engine. Only what lies below them
// is simulated: the network (network_test.go), the disk (disk_test.go), and the machine with its
// clocks (machine_test.go). A seeded schedule strikes the world (world_test.go) with faults from a
// catalogue (catalogue_test.go), while the clients of package workload call every node.
//
// raft_test.go adds the faults that target snapshots, delayed messages and restored directories.
//
// A world is one cluster of three or five nodes, or three shards whose slots move during every fault (shards_test.go).
//
// A run fails if
//
//   - either checker of package workload objects to what the clients saw;
//   - a caller does not see its own change of an assignment or a ban, or a multi-check across
//     shards grants quota (side_test.go);
//   - moves do not finish by themselves, or a shard does not end with the keeper's policies;
//   - two disks ever hold different entries with the same index and term;
//   - the replicas' digests differ after a healing;
//   - no node serves during a fault that leaves a majority, or any member fails to serve after it;
//   - a node gives up by itself, or leaves a goroutine behind.
//
// A seed fixes the schedule and every random choice of the simulation. It does not fix the order
// in which goroutines run, or Raft's own random timeouts, so a failure may take several runs to
// come back.
package sim
