package tests

import (
	"crypto/sha256"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

// These add, to planting and inspection, every kind of state that needs format 2.
const (
	plantingPolicies = `
> RL.POLICY SET @plan calls token 10 300d BURST 20 COST 1 AND quota fixed 100 year TZ Asia/Tokyo AND trial log 1 30d SHADOW
OK
> RL.ASSIGN @plans: @plan PREFIX
OK
> RL.ASSIGN @plans:own @plan FROM 2020-02-29
OK
> RL.ASSIGN @plans:own @plan LIMIT quota 15 FOR 300d
OK
> RL.BAN @banned FOR 300d
OK
> RL.BAN @all: PREFIX
OK
> RL.CHECK @plans:any COST 90
1 100 10 0 #
> RL.CHECK @plans:own ID first KEEP 1d
1 15 14 0 #
> RL.ADJUST @adjusted fixed 10 300d FROM first BY 12 ID once KEEP 1d
0 10 0 # #
> RL.CHECK @partial fixed 10 300d FROM 2026-03-15 GLOBAL COST 15 PARTIAL ID part KEEP 1d
10 10 0 0 #
> RL.CHECK @lowered token 1000 300d COST 500
1 1000 500 0 #
> RL.CHECK @lowered token 10 300d
0 10 0 # #
> RL.CHECK @cleared log 1 30d
1 1 0 0 #
> RL.CLEAR @cleared log 30d
1
`
	inspectionOfPolicies = `> RL.POLICY GET @plan
[label calls algorithm token limit 10 window 300d burst 20 cost 1] [label quota algorithm fixed limit 100 window year tz Asia/Tokyo] [label trial algorithm log limit 1 window 30d shadow 1]
> RL.PEEK @plans:any
1 100 10 0 #
> RL.CHECK @plans:own ID first KEEP 1d
1 15 14 0 #
> RL.INSPECT @plans:own
[type policy key @plans:own prefix 0 ttl_ms # policy @plan from 2020-02-29 overrides [[label quota limit 15]]] ...window year Asia/Tokyo from 02-29 label quota ... label trial shadow 1 ... used 1 ...
> RL.PEEK @banned log 1 1d
0 0 0 # 0
> RL.PEEK @all:any log 1 1d
0 0 0 -1 0
> RL.ADJUST @adjusted fixed 10 300d FROM first BY 12 ID once KEEP 1d
0 10 0 # #
> RL.INSPECT @adjusted
[type limiter algorithm fixed window 300d from first ... used 12 ...]
> RL.CHECK @partial fixed 10 300d FROM 2026-03-15 GLOBAL COST 15 PARTIAL ID part KEEP 1d
10 10 0 0 #
> RL.PEEK @lowered token 10 300d
0 10 0 152... 38...
> EXISTS @cleared
0
`
)

func TestPoliciesAreAsDurableAsCharges(t *testing.T) {
	t.Parallel()
	inBothModes(t, func(t *testing.T, c testbed.Cluster) {
		start(t, c...)
		c[0].Options.PoolSize = 1
		play(t, connect(t, c[0]), prefixed(plantingPolicies, "snapshot"))
		compact(t, c[0])
		play(t, connect(t, c[0]), prefixed(plantingPolicies, "log"))
		restored := newServer(t)
		restore(t, backUp(t, c[0]), restored)
		c.Kill()
		start(t, append(c, restored)...)
		for _, s := range append(c, restored) {
			play(t, connect(t, s), prefixed(inspectionOfPolicies, "snapshot")+prefixed(inspectionOfPolicies, "log"))
		}
	})
}

func TestAChangeHoldsAtOnceOnItsConnectionAndSoonOnEveryNode(t *testing.T) {
	t.Parallel()
	c := startCluster(t)
	_, followers := leaderOf(t, c)
	conn := dial(t, followers[0].Addr)
	for i := range 5 {
		got := conn.exchange(fmt.Sprintf("RL.POLICY SET p a log %d 1d\r\nRL.ASSIGN k%d p\r\nRL.CHECK k%[2]d\r\nRL.BAN k%[2]d\r\nRL.CHECK k%[2]d\r\n", i+1, i))
		require.Contains(t, got, fmt.Sprintf("+OK\r\n+OK\r\n*5\r\n:1\r\n:%d\r\n", i+1))
		require.Contains(t, got, "+OK\r\n*5\r\n:0\r\n:0\r\n:0\r\n:-1\r\n")
	}
	for _, s := range c {
		client := connect(t, s)
		eventually(t, func() error { return replies(client, "RL.PEEK k4", "0 0 0 -1 0") })
		expect(t, client, "RL.CHECK k4", "0 0 0 -1 0")
	}
	expect(t, connect(t, c[0]), "RL.TOP 1", "[k4 4]")
}

func TestTemporaryCreditKeepsTheBillingMonthOfWhatItHides(t *testing.T) {
	t.Parallel()
	play(t, connect(t, startServer(t)), `
> RL.POLICY SET p yearly fixed 10 year
OK
> RL.ASSIGN acme: p PREFIX FROM 2026-03-15
OK
> RL.CHECK acme:7 COST 10
1 10 0 0 #
> RL.ASSIGN acme:7 p LIMIT yearly 12 FOR 1d
OK
> RL.CHECK acme:7
1 12 1 0 #
> RL.POLICY SET two spring fixed 5 year FROM 2026-04-01 AND autumn fixed 6 year FROM 2026-10-01
OK
> RL.ASSIGN acme:7 two FOR 1d
OK
> RL.CHECK acme:7
1 5 4 0 #`)
}

func TestAPipelineGivesEachKeyItsOwnFigures(t *testing.T) {
	t.Parallel()
	const keys = 500
	conn := dial(t, startServer(t).Addr)
	conn.exchange("RL.POLICY SET p a log 9999 1d\r\nRL.POLICY SET two a log 9999 1d AND b log 9999 2d\r\nRL.ASSIGN other two\r\n" +
		pipeline(0, keys, func(i int) string {
			return fmt.Sprint("RL.ASSIGN k", i, []string{" p", fmt.Sprint(" p LIMIT a ", 10+i)}[i%2])
		}))
	// A call by a policy of two limits takes the others in its batch down the general path.
	for _, middle := range []string{"RL.CHECK k251 log 7 1h", "RL.CHECK other"} {
		replies := strings.Split(conn.exchange(pipeline(0, keys, func(i int) string {
			if i%100 == 51 {
				return middle
			}
			return fmt.Sprint("RL.CHECK k", i)
		})), "*5\r\n:1\r\n")[1:]
		require.Len(t, replies, keys)
		for i, reply := range replies {
			if i%100 != 51 {
				require.Regexp(t, fmt.Sprintf("^:%d\r", []int{9999, 10 + i}[i%2]), reply)
			}
		}
	}
}

func TestTheLargestConsumersAreRankedByTheCostOfTheirCalls(t *testing.T) {
	t.Parallel()
	play(t, connect(t, startServer(t)), `
> RL.POLICY SET one calls log 9 1d COST 1
OK
> RL.POLICY SET two calls log 9 1d COST 1 AND tokens fixed 1000 300d
OK
> RL.ASSIGN a one
OK
> RL.ASSIGN b two
OK
> RL.CHECK a COST 500
1 9 8 0 #
> RL.CHECK b COST 400
1 ...
> RL.TOP USED
[a 500] [b 400]`)
}

func TestChangesAreLoggedWithTheCallerAndWithoutTheKey(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	conn := dial(t, s.Addr)
	const key = "api:sk-live-1234"
	conn.exchange(strings.ReplaceAll("RL.POLICY SET p rate log 5 1m BLOCK 1h\r\nRL.ASSIGN @ p LIMIT rate 9 FOR 1d\r\nRL.CHECK @\r\n"+
		"RL.CLEAR @ rate\r\nRL.BAN @\r\nRL.UNBAN @\r\nRL.UNASSIGN @\r\nRL.ASSIGN @ missing\r\nFLUSHALL\r\n", "@", key))
	caller, hash := "caller="+conn.LocalAddr().String(), fmt.Sprintf("key_sha256=%.8x", sha256.Sum256([]byte(key)))
	for _, line := range []string{
		`action="set policy" policy=p limit.rate="log 5 1m BLOCK 1h"`, "action=assign " + hash + " prefix=false policy=p limit.rate=9 for=1d",
		"action=clear " + hash + " label=rate", "action=ban " + hash, "action=unban " + hash, "action=unassign " + hash,
	} {
		assert.Contains(t, s.Log(), "msg=audit "+caller+" "+line)
	}
	assert.Contains(t, s.Log(), `msg="all keys were flushed" `+caller)
	assert.NotContains(t, s.Log(), "sk-live")
	assert.NotContains(t, s.Log(), "missing")

	conn.exchange(pipeline(0, 20_000, func(i int) string { return fmt.Sprint("RL.ASSIGN k", i, " p") }) + "RL.POLICY SET q a log 1 1s\r\n")
	awaitLog(t, s, "action=skipped")
	assert.Contains(t, s.Log(), "policy=q")
	assert.Less(t, strings.Count(s.Log(), "msg=audit"), 2000)
}

func TestEachLimitOfAPolicyHasMetrics(t *testing.T) {
	t.Parallel()
	s := newServer(t)
	web := s.EnableHTTP()
	start(t, s)
	conn := dial(t, s.Addr)
	conn.exchange("RL.POLICY SET p tight log 10 1d AND loose log 100 2d AND trial log 4 3d SHADOW\r\nRL.BAN b\r\n" +
		strings.Repeat("RL.CHECK k DEFAULT p\r\n", 13) + "RL.PEEK k DEFAULT p\r\nRL.CHECK b DEFAULT p\r\n")
	for series, want := range map[string]int64{
		`policy_decisions_total{label="tight",outcome="allowed",policy="p"}`:       10,
		`policy_decisions_total{label="tight",outcome="denied",policy="p"}`:        3,
		`policy_decisions_total{label="loose",outcome="denied",policy="p"}`:        0,
		`policy_decisions_total{label="trial",outcome="shadow_denied",policy="p"}`: 6,
		`policy_near_limit_total{label="tight",policy="p"}`:                        2,
		`decisions_total{algorithm="log",outcome="allowed"}`:                       20,
		`decisions_total{algorithm="log",outcome="denied"}`:                        3,
		"banned_total": 1, "bans": 1,
	} {
		assert.Equal(t, want, metric(t, web, series), series)
	}
	conn.exchange("RL.POLICY DEL p\r\n")
	_, page := get(t, web, "/metrics")
	assert.NotContains(t, page, `policy="p"`)
}

func TestManyKeysAreResetInOneCommand(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	fill(t, s, 3000)
	keys := strings.ReplaceAll(pipeline(1, 5000, func(i int) string { return fmt.Sprint("fill:", i) }), "\r\n", " ")
	client := connect(t, s)
	expect(t, client, "DEL "+keys+strings.Repeat("k", 1025), "(error) ERR a key must have 1 to 1024 bytes")
	expect(t, client, "RL.RESET "+keys, "2999")
	expect(t, client, "DBSIZE", "1")
}

// redis-cli --stat prints nonsense for any of these that is missing.
func TestInfoHasTheCountersThatToolsRead(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	commands, connections := infoNumber(t, s, "total_commands_processed"), infoNumber(t, s, "total_connections_received")
	fill(t, s, 1000)
	assert.InDelta(t, commands+1000, infoNumber(t, s, "total_commands_processed"), 30)
	assert.Greater(t, infoNumber(t, s, "total_connections_received"), connections)
	assert.Zero(t, infoNumber(t, s, "blocked_clients"))
}
