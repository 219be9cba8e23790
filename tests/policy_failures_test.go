package tests

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

func TestPolicies_FailedLimitFailsRequest(t *testing.T) {
	t.Parallel()
	upstream := newServer(t)
	checkAddress := testbed.FreeAddr()
	region := newServer(t, "--upstream", upstream.Addr, "--request-timeout=100ms", "--check-addr", checkAddress)
	start(t, upstream, region)
	client := connect(t, region)
	play(t, client, `
> RL.POLICY SET last burst token 600 1m AND monthly fixed 100000 month GLOBAL
OK
> RL.POLICY SET first monthly fixed 100000 month GLOBAL AND burst token 600 1m
OK
> RL.POLICY SET own burst log 600 1h AND calls fixed 100000 month GLOBAL COST 1
OK
> RL.POLICY SET shadow burst token 600 1m AND monthly fixed 100000 month GLOBAL SHADOW
OK
> RL.ASSIGN api: last PREFIX
OK
> RL.BAN banned
OK`)
	require.NoError(t, upstream.Stop())
	// A request that was written to the closed connection is UNCERTAIN, so a peek detects the closure first.
	expect(t, client, "RL.PEEK k DEFAULT last", "(error) NOLEADER ...")
	for _, policyName := range []string{"last", "first"} {
		for _, command := range []string{"RL.PEEK k", "RL.PEEK k DETAILS", "RL.CHECK k", "RL.MCHECK j log 1 1s AND k", "RL.MCHECK banned AND k"} {
			expect(t, client, command+" DEFAULT "+policyName, "(error) NOLEADER ...")
		}
	}
	expect(t, client, "RL.ADJUST k BY 5 DEFAULT own", "(error) UNCERTAIN ...")
	expect(t, client, "RL.PEEK k log 600 1h", "1 600 595 0 #")
	expect(t, client, "RL.PEEK k DEFAULT shadow", "1 600 600 0 0")
	status, _ := get(t, testbed.Web(checkAddress), "/check/api/ip")
	assert.Equal(t, http.StatusServiceUnavailable, status)
}

func TestPolicies_ShardsMirrorNetworksAndBillingDates(t *testing.T) {
	t.Parallel()
	shards := startShards(t, 1)
	client := connect(t, shards[1])
	play(t, client, `
> RL.POLICY SET p a log 5 1h AND b log 9 1d
OK
> RL.ASSIGN ip: p CIDR 10.0.0.0/8 FROM 2026-03-15
OK
> RL.ASSIGN ip: p CIDR 10.0.0.0/8 LIMIT a 7
OK
> RL.ASSIGN ip:10.0.0.1 p LIMIT b 20 FOR 1d
OK
> RL.BAN ip: CIDR 2001:db8::1
OK
> RL.INSPECT ip:10.0.0.1
[type policy ... from 2026-03-15 overrides [[label b limit 20] [label a limit 7]]] [type assignment ... cidr 10.0.0.0/8 ...
> RL.CHECK ip:2001:db8::/64
0 0 0 -1 0`)
}

func TestAudit_UsageWritesAreLogged(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	conn := dial(t, s.Addr)
	conn.exchange("RL.POLICY SET p rate log 5 1d RESETUSAGE\r\nRL.ADJUST a BY 9 DEFAULT p LABEL rate\r\nRL.ADJUST a log 5 1d BY -2\r\n" +
		"RL.MCHECK b log 1 1d AND c log 1 1d\r\nRL.RESET a absent\r\nDEL b\r\nUNLINK c\r\n" +
		"RL.BAN ip: CIDR 10.0.0.0/8\r\nFLUSHALL\r\nRL.CLUSTER REMOVE n2\r\n")
	hashKey := func(key string) string { return fmt.Sprintf("key_sha256=%.8x", sha256.Sum256([]byte(key))) }
	for _, expected := range []string{
		`action="set policy" policy=p limit.rate="log 5 1d" reset_usage=true`,
		"action=adjust " + hashKey("a") + " label=rate by=9", "action=adjust " + hashKey("a") + " rule=",
		"action=reset " + hashKey("a"), "action=reset " + hashKey("b"), "action=reset " + hashKey("c"),
		"action=ban " + hashKey("ip:") + " prefix=true cidr=10.0.0.0/8", "action=flush", `action="cluster remove" id=n2 error=`,
	} {
		assert.Contains(t, s.Log(), "msg=audit caller="+conn.LocalAddr().String()+" "+expected)
	}
	assert.Contains(t, s.Log(), "by=-2")
	assert.NotContains(t, s.Log(), hashKey("absent"))
}

func TestPolicies_Format3MeaningStartsAfterUpgrade(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	runOld(t, c[2])
	start(t, c...)
	play(t, connect(t, c[0]), `
> RL.POLICY SET p a log 5 1h AND b log 9 1d
OK
> RL.POLICY SET p a log 5 1h AND b log 9 2d
OK
> RL.POLICY SET p a log 5 1h AND b log 9 3d RESETUSAGE
OK
> RL.ASSIGN k p FROM 2026-03-15
OK
> RL.ASSIGN k p LIMIT a 7
OK
> RL.ASSIGN k p LIMIT b 20 FOR 1d
OK
> RL.BAN ip: CIDR 10.0.0.0/8
(error) ERR CIDR needs format 3 on every shard...
> RL.ASSIGN k p FROM none FOR 1d
(error) ERR FROM none with FOR needs format 3 on every shard...`)
	expectFormat2Meaning := func() {
		for _, s := range c {
			client := connect(t, s)
			expect(t, client, "RL.ASSIGNMENTS 0", "0 [[type assignment key k prefix 0 ttl_ms -1 policy p overrides ...")
			expect(t, client, "RL.PEEK k", "1 5 5 0 0")
		}
	}
	expectFormat2Meaning()

	require.NoError(t, c[2].Stop())
	c[2].Binary = binary
	start(t, c...)
	for _, s := range c {
		awaitLog(t, s, versionRaised)
	}
	expectFormat2Meaning()
	play(t, connect(t, c[2]), `
> RL.BAN ip: CIDR 10.0.0.0/8
OK
> RL.POLICY SET p a log 5 1h AND b log 9 4d
(error) ERR ...RESETUSAGE...
> RL.ASSIGN k p LIMIT b 20 FOR 1d
OK
> RL.PEEK k
1 7 7 0 0`)
}
