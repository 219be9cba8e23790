//go:build linux

package main

import (
	"fmt"
	"strings"
)

// defining has the warm-up start with a policy named plan.
func defining(limits ...string) change {
	return func(t *trial) { t.once = []call{allowed("RL.POLICY SET plan %s", strings.Join(limits, " AND "))} }
}

// policyRows measures checks that bring no rule, and the assignments that they go by.
func policyRows(token trial) []row {
	var (
		assign   = allowed("RL.ASSIGN %s plan", userKey)
		byPolicy = allowed("RL.CHECK %s", userKey)
		inline   = token.calls[0]

		limits, buckets []string
	)
	// The first limit is the usual rule. A policy's limits must differ in their windows.
	for i := range 3 {
		seconds := (i + 1) * windowSeconds
		limits = append(limits, fmt.Sprintf("limit%d token %d %d", i, limit, seconds))
		buckets = append(buckets, fmt.Sprint(limit, seconds*million/limit, 1))
	}
	threeBuckets := allowed("EVALSHA %s 3 a:user:{key} b:user:{=key} c:user:{=key} %s", sha(multiLua), strings.Join(buckets, " "))

	assigned := token.with(defining(limits[0]), holding(assign))
	checked := assigned.with(holding(assign, inline))
	byPrefix := token.with(defining(limits[0]))
	byPrefix.once = append(byPrefix.once, allowed("RL.ASSIGN %s plan PREFIX", userPrefix))
	overridden := assigned.with(holding(allowed("RL.ASSIGN %s plan LIMIT limit0 %d", userKey, limit), inline))
	reassigned := assigned.with(calling(assign, allowed("RL.UNASSIGN user:{=key}")), picking(fresh))
	weighed := assigned.with(by(weigh))
	weighed.keyBytes = len(userPrefix) + digits
	return []row{
		versus("limitkv, the rule in the call", checked.with(calling(byPolicy)), checked).
			as("policy", "A policy of one limit, 1M assignments").wants(goal{cpu, shareOfTheirs, 1.4}).longer(4).sliced(8),
		versus("limitkv, the rule in the call", byPrefix.with(calling(byPolicy)), byPrefix).as("policy-prefix", "A policy of one limit, by a prefix").longer(2).sliced(4),
		versus("limitkv, the rule in the call", overridden.with(calling(byPolicy)), overridden).
			as("policy-override", "A policy of one limit, 1M assignments with `LIMIT`").wants(goal{cpu, shareOfTheirs, 1.4}).longer(4).sliced(8),
		versus("Lua", token.with(defining(limits...), holding(assign, byPolicy), calling(byPolicy)), base(redisServer, threeBuckets)).
			as("policy-3", "A policy of three limits", keys(million/3)).wants(goal{cpu, timesBetter, 14}).longer(4),
		versus("", weighed, trial{}).as("rss-assignments", "Per assignment beyond its key, 1M keys").wants(goal{resident, atMost, 100}),
		versus("limitkv, 1,000 assignments", reassigned, reassigned.with(keys(1000))).
			as("assign", "`RL.ASSIGN`, then `RL.UNASSIGN`, among 1M").wants(goal{cpu, shareOfTheirs, 1.1}).longer(2).sliced(4),
	}
}
