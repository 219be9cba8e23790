//go:build long

package faults

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/tests/testbed"
	"github.com/limitkv/limitkv/tests/workload"
)

// startLoad starts clients on every node, spare or member.
func startLoad(r *rig, tally *workload.Tally) *workload.Load {
	l, targets := workload.NewLoad(r.random, tally), r.nodes
	if !r.clustered() {
		targets = slices.Repeat(targets, founders)
	}
	for _, n := range targets {
		l.AddClients(n.ID, 15*time.Millisecond, connector(r.t, n.Server))
	}
	r.t.Cleanup(l.Stop)
	return l
}

// connector returns a function that makes connections to a server, which last until the test ends.
func connector(t *testing.T, server *testbed.Server) func() workload.Caller {
	return func() workload.Caller {
		c := &caller{server: server}
		t.Cleanup(c.hangUp)
		return c.send
	}
}

// send is a workload.Caller.
func (c *caller) send(calls []workload.Call) (replies []workload.Reply) {
	var commands []command
	for _, call := range calls {
		commands = append(commands, spell(call))
	}
	for _, r := range c.pipeline(commands) {
		replies = append(replies, r.Reply)
	}
	return replies
}

// spell returns the words of a call.
func spell(call workload.Call) command {
	millis := func(d limiter.Micros) string { return fmt.Sprintf("%dms", d/limiter.Millisecond) }
	first := &call.Ops[0]
	switch call.Verb {
	case workload.Reset:
		return words("%s %s", call.Verb, first.Key)
	case workload.Acquire:
		return words("%s %s %d %s %s COST %d", call.Verb, first.Key, first.Rule.Limit, millis(first.Keep), first.ID, first.Cost)
	case workload.Release:
		return words("%s %s %s", call.Verb, first.Key, first.ID)
	}
	cmd := command{string(call.Verb)}
	for _, op := range call.Ops {
		cmd = append(cmd, words("%s %s %d %s COST %d", op.Key, op.Rule.Algorithm, op.Rule.Limit, millis(op.Rule.Window), op.Cost)...)
		if op.Block != 0 {
			cmd = append(cmd, "BLOCK", millis(op.Block))
		}
		if op.More {
			cmd = append(cmd, "AND")
		}
	}
	if len(first.ID) > 0 {
		cmd = append(cmd, "ID", string(first.ID))
	}
	if len(first.ID) > 0 && call.Verb != workload.Settle {
		cmd = append(cmd, "KEEP", millis(first.Keep))
	}
	return cmd
}

func ids(nodes []*node) (all []string) {
	for _, n := range nodes {
		all = append(all, n.ID)
	}
	return all
}
