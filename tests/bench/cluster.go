//go:build linux

package main

import "slices"

// waitAOF holds a Redis caller until the primary and one replica have synced its write. That is the
// nearest that Redis comes to what a reply from a limitkv cluster means.
var waitAOF = allowed("WAITAOF 1 1 0")

// awaitingReplica sends waitAOF with the call, in the same round trip. The two count as one call.
func (c call) awaitingReplica() call {
	c.encoded, c.awaits = slices.Concat(c.encoded, waitAOF.encoded), true
	return c
}

// clusterRows compares three nodes with a Redis primary and two replicas, all of which sync every write.
func clusterRows(ours, theirs trial) []row {
	ours, theirs = ours.with(threeNodes), theirs.with(threeNodes)
	replicas := versus("Lua, primary and two replicas", ours, theirs)
	awaited := versus("The same, with `WAITAOF 1 1 0`", ours, theirs.with(calling(theirs.calls[0].awaitingReplica())))
	return []row{
		replicas.as("cluster", "Three nodes").wants(goal{rate, timesBetter, 8}).longer(4),
		replicas.as("cluster-depth-1", "Three nodes, no pipelining", depth(1)).wants(goal{rate, timesBetter, 1.3}).longer(4).sliced(4),
		awaited.as("cluster-waitaof", "Three nodes, no pipelining", depth(1)).wants(goal{rate, timesBetter, 2}).longer(4).sliced(4),
		replicas.as("cluster-one-caller", "Three nodes, one caller", connections(1), depth(1)).wants(goal{rate, timesBetter, 0.6}).longer(4).sliced(4),
	}
}
