// Package faults tests the guarantees against real processes while things fail. It shows what
// the simulation in tests/sim cannot: real signals, sockets, TLS, files and Redis replies, and the
// single node. Its tests need the build tag long.
//
// A rig (rig_test.go) runs the servers, and a seeded schedule strikes it with faults from a
// catalogue (catalogue_test.go). Meanwhile the clients of package workload call every node, and
// its checkers judge what they saw. docs/guarantees.md has the commands for the long runs.
package faults
