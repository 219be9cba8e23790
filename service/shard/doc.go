// Package shard spreads keys over several Raft groups, by Redis Cluster's hash slots.
//
// A shard is an ordinary cluster, and a process belongs to one. Its Router stands between the
// service and the cluster node, and forwards the ops of other shards' slots (router.go). Routing is
// only a guess: each shard's engine knows which slots it owns, and answers any other op with the
// status Moved, in log order. An op is sent elsewhere only after that answer, so however stale a
// router is, and however often a batch is resent, it is charged once.
//
// The first shard is the keeper. Its log holds the slot map (slotmap.go) and the policies. The
// leaders of the other shards copy both into their own logs (follow.go), so they go on without it.
//
// The keeper's leader moves slots, a few at a time, until all shards have their share
// (coordinator.go). move.go describes the migration protocol and its invariants.
//
// fencing.go describes how a stale, wiped or removed shard is kept from serving, and recovery.go
// and replace.go how an operator then restores service.
package shard
