package commands

import "github.com/limitkv/limitkv/engine/limiter"

// command is one row of the table. Dispatch, arity errors, COMMAND and the check of the
// reference page all read it.
type command struct {
	name string
	// arity counts the name too. A negative one means at least that many.
	arity int
	flags flags
	// syntax is shown as argument hints. A word in capitals is a keyword, brackets mark
	// what is optional, and "..." what may repeat.
	syntax  string
	summary string
	// parse adds ops to the batch; run replies by itself, after the batch before it has been
	// answered. A command has one of them, or both and runs to choose by its arguments.
	parse func(s *session, args [][]byte) (replyShape, error)
	run   func(s *session, args [][]byte) error
	runs  func(args [][]byte) bool
}

// batches reports whether the command, with these arguments, is for parse.
func (c *command) batches(args [][]byte) bool {
	return c.parse != nil && (c.runs == nil || !c.runs(args))
}

type flags uint8

const (
	writes flags = 1 << iota
	// oneKey means that the first argument is a key; allKeys, that every one is.
	oneKey
	allKeys
	// configures marks a command that changes policies, assignments or bans.
	configures
	noAuth
	adminOnly
	// inMulti commands run at once instead of being queued.
	inMulti
	whileSubscribed
)

const (
	limiterSyntax = "key [algo] [limit] [window]"
	nameSyntax    = " [TZ zone] [FROM start] [GLOBAL]"
)

func table() []command {
	return []command{
		{name: "rl.check", arity: -2, flags: writes | oneKey, parse: check,
			syntax:  limiterSyntax + " [COST n] [BURST n] [ID id] [KEEP duration] [BLOCK duration]" + nameSyntax + " [PARTIAL] [DEFAULT policy] [DETAILS]",
			summary: "Charges a limiter, or the key's policy, if the cost fits. Replies allowed, limit, remaining, wait_ms, reset_ms."},
		{name: "rl.peek", arity: -2, flags: oneKey, parse: peek,
			syntax:  limiterSyntax + " [COST n] [BURST n]" + nameSyntax + " [DEFAULT policy] [DETAILS]",
			summary: "Says whether a check would pass, and changes nothing."},
		{name: "rl.mcheck", arity: -2, flags: writes | oneKey, parse: multiCheck,
			syntax:  limiterSyntax + " [COST n] [BURST n] [BLOCK duration]" + nameSyntax + " [DEFAULT policy] [AND limiter...] [ID id] [KEEP duration] [DETAILS]",
			summary: "Charges several limiters, all or none."},
		{name: "rl.settle", arity: -2, flags: writes | oneKey, parse: settle, run: settleWholeKey, runs: settlesWholeKey,
			syntax: limiterSyntax + " ID id COST actual [BURST n] [TZ zone] [FROM start]", summary: "Corrects a remembered charge, once."},
		{name: "rl.adjust", arity: -2, flags: writes | oneKey, parse: adjust,
			syntax:  limiterSyntax + " BY n [BURST n] [ID id] [KEEP duration]" + nameSyntax + " [DEFAULT policy] [LABEL name]",
			summary: "Adds n to the usage, or refunds it if n is negative; with LABEL, on one limit of the key's policy. Replies as a peek would."},
		{name: "rl.clear", arity: -3, flags: writes | oneKey, parse: clearLimiter,
			syntax: "key algo-or-label [window]" + nameSyntax + " [DEFAULT policy]", summary: "Forgets one limiter's usage and lock."},
		{name: "rl.acquire", arity: -5, flags: writes | oneKey, parse: acquire,
			syntax: "key limit ttl id [COST n]", summary: "Takes or renews a concurrency lease."},
		{name: "rl.release", arity: 3, flags: writes | oneKey, parse: release, syntax: "key id", summary: "Ends a lease."},
		{name: "cl.throttle", arity: -5, flags: writes | oneKey, parse: throttle,
			syntax: "key max_burst count period [quantity]", summary: "The token bucket of redis-cell and Dragonfly."},
		{name: "rl.reset", arity: -2, flags: writes | allKeys, parse: resetKeys, run: resetManyKeys, runs: manyKeys,
			syntax: "key...", summary: "Deletes the usage, locks, leases and IDs of the keys. Assignments and bans stay."},
		{name: "del", arity: -2, flags: writes | allKeys, parse: deleteKeys, run: deleteManyKeys, runs: manyKeys,
			syntax: "key...", summary: "RL.RESET for keys of any name."},
		{name: "unlink", arity: -2, flags: writes | allKeys, parse: deleteKeys, run: deleteManyKeys, runs: manyKeys,
			syntax: "key...", summary: "RL.RESET for keys of any name."},
		{name: "rl.inspect", arity: 2, flags: oneKey, run: inspect, syntax: "key",
			summary: "Lists a key's ban, assignments, limiters, locks and leases."},
		{name: "rl.top", arity: -1, flags: adminOnly, run: top, syntax: "[n] [ranking]",
			summary: "Lists the last minute's top keys on all nodes: DENIED, USED or denied by a SHADOW limit."},
		{name: "rl.cluster", arity: -2, run: membership, syntax: "subcommand [id] [address]",
			summary: "Shows or changes membership and leadership: STATUS, ADD, REMOVE or TRANSFER."},
		{name: "rl.shard", arity: -2, run: shard, syntax: "subcommand [name] [peer-address]",
			summary: "Shows or changes the shards: STATUS, ADD, REPLACE or REMOVE."},
		{name: "rl.backup", arity: 1, flags: adminOnly, run: backup, summary: "Returns the next piece of a backup."},
		{name: "rl.upstream", arity: 3, flags: writes, run: upstream, syntax: "chain ops", summary: "Runs the GLOBAL ops of another region's server."},

		{name: "rl.policy", arity: -2, flags: writes | configures | adminOnly, parse: changePolicy, run: readPolicies, runs: readsPolicies,
			syntax:  "subcommand [name] [label] [algo] [limit] [window] [option...] [AND limit...] [RESETUSAGE]",
			summary: "Changes or shows policies: SET, GET, LIST or DEL."},
		{name: "rl.assign", arity: -3, flags: writes | configures | adminOnly, parse: assign,
			syntax:  "key policy [PREFIX] [CIDR network] [LIMIT override...] [FROM date-or-none] [FOR duration]",
			summary: "Assigns a policy to a key, a prefix or a network."},
		{name: "rl.unassign", arity: -2, flags: writes | configures | adminOnly, parse: unassign,
			syntax: "key [PREFIX] [CIDR network] [TEMPORARY]", summary: "Removes the assignments of a key, a prefix or a network."},
		{name: "rl.ban", arity: -2, flags: writes | configures | adminOnly, parse: ban,
			syntax: "key [PREFIX] [CIDR network] [FOR duration]", summary: "Denies every call of a key, a prefix or a network."},
		{name: "rl.unban", arity: -2, flags: writes | configures | adminOnly, parse: unban, syntax: "key [PREFIX] [CIDR network]",
			summary: "Ends a ban."},
		{name: "rl.assignments", arity: -2, flags: adminOnly, run: listAssignments,
			syntax: "cursor [MATCH pattern] [COUNT count]", summary: "Lists assignments and bans."},

		{name: "exists", arity: -2, flags: allKeys, run: exists, syntax: "key...", summary: "Counts the keys that have anything live."},
		{name: "type", arity: 2, flags: oneKey, run: typeOf, syntax: "key", summary: "Replies limiter or none."},
		{name: "ttl", arity: 2, flags: oneKey, run: timeToLive(limiter.Second), syntax: "key", summary: "Seconds until a key is forgotten."},
		{name: "pttl", arity: 2, flags: oneKey, run: timeToLive(limiter.Millisecond), syntax: "key", summary: "Milliseconds until a key is forgotten."},
		{name: "dbsize", arity: 1, run: databaseSize, summary: "Counts the live keys."},
		{name: "scan", arity: -2, flags: adminOnly, run: scan, syntax: "cursor [MATCH pattern] [COUNT count] [TYPE type]", summary: "Lists the live keys."},
		{name: "flushall", arity: -1, flags: writes | adminOnly, run: flushAll,
			summary: "Deletes all usage, locks, leases and IDs. Policies, assignments and bans stay."},
		{name: "flushdb", arity: -1, flags: writes | adminOnly, run: flushAll, summary: "The same as FLUSHALL."},

		{name: "multi", arity: 1, flags: inMulti, run: multi, summary: "Starts queueing commands."},
		{name: "exec", arity: 1, flags: inMulti, run: exec, summary: "Runs the queued commands in order."},
		{name: "discard", arity: 1, flags: inMulti, run: discard, summary: "Drops the queued commands."},

		{name: "ping", arity: -1, flags: whileSubscribed, run: ping, syntax: "[message]", summary: "Replies PONG, or the message."},
		{name: "echo", arity: 2, run: echo, syntax: "message", summary: "Replies with the message."},
		{name: "quit", arity: -1, flags: noAuth | inMulti | whileSubscribed, run: quit, summary: "Closes the connection."},
		{name: "reset", arity: 1, flags: noAuth | inMulti | whileSubscribed, run: resetConnection, summary: "Resets the connection."},
		{name: "hello", arity: -1, flags: noAuth, run: hello, syntax: "[protover] [AUTH credentials...] [SETNAME name]", summary: "Chooses RESP2 or RESP3."},
		{name: "auth", arity: -2, flags: noAuth, run: auth, syntax: "[username] password", summary: "Authenticates the connection."},
		{name: "select", arity: 2, run: selectDatabase, syntax: "index", summary: "Accepts database 0."},
		{name: "client", arity: -2, run: client, syntax: "subcommand [argument...]", summary: "Names and lists connections."},
		{name: "readonly", arity: 1, run: acknowledge, summary: "Replies OK: every node takes every command."},
		{name: "readwrite", arity: 1, run: acknowledge, summary: "Replies OK: every node takes every command."},

		{name: "time", arity: 1, run: serverTime, summary: "The clock that limits are decided by."},
		{name: "info", arity: -1, run: info, syntax: "[section...]", summary: "Describes the server."},
		{name: "config", arity: -2, run: config, syntax: "GET pattern...", summary: "Shows settings."},
		{name: "command", arity: -1, run: describeCommands, syntax: "[subcommand] [name...]", summary: "Describes commands."},
		{name: "role", arity: 1, run: role, summary: "Says who leads."},
		{name: "cluster", arity: -2, run: cluster, syntax: "subcommand", summary: "Tells Redis Cluster clients where to go."},
		{name: "sentinel", arity: -2, run: sentinel, syntax: "subcommand [master]", summary: "Tells Sentinel clients where to go."},
		{name: "subscribe", arity: -2, flags: whileSubscribed, run: subscribe("subscribe", false), syntax: "channel...", summary: "Listens for +switch-master."},
		{name: "psubscribe", arity: -2, flags: whileSubscribed, run: subscribe("psubscribe", true), syntax: "pattern...", summary: "Listens for +switch-master."},
		{name: "unsubscribe", arity: -1, flags: whileSubscribed, run: unsubscribe("unsubscribe", false), syntax: "[channel...]", summary: "Stops listening."},
		{name: "punsubscribe", arity: -1, flags: whileSubscribed, run: unsubscribe("punsubscribe", true), syntax: "[pattern...]", summary: "Stops listening."},
	}
}
