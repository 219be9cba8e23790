package tests

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

func TestTwoRegionsShareGlobalLimits(t *testing.T) {
	t.Parallel()
	password := tempFile(t, "sesame")
	home := newServer(t, "--password-file", password, "--admin-password-file", tempFile(t, "root"))
	home.Options.Password = "root"
	far := newServer(t, "--upstream", home.Addr, "--upstream-password-file", password)
	web := far.EnableHTTP()
	start(t, home, far)
	atHome, abroad := connect(t, home), connect(t, far)

	expect(t, atHome, "RL.CHECK k fixed 5 year TZ Asia/Tokyo GLOBAL", "1 5 4 0 #")
	expect(t, atHome, "RL.BAN u", "OK")
	play(t, abroad, `
> RL.CHECK k fixed 5 year TZ Asia/Tokyo GLOBAL
1 5 3 0 #
> RL.CHECK k fixed 5 year TZ Asia/Tokyo
1 5 4 0 #
> RL.CHECK k fixed 5 year TZ Asia/Tokyo GLOBAL COST 9 PARTIAL
3 5 0 0 #
> RL.MCHECK k log 5 1h AND k fixed 5 year TZ Asia/Tokyo GLOBAL
[0 5 0 # #] [1 5 5 0 0] [0 5 0 # #]
> RL.ADJUST k fixed 5 year TZ Asia/Tokyo GLOBAL BY -2
1 5 2 0 #
> RL.CLEAR k fixed year TZ Asia/Tokyo GLOBAL
1
> RL.POLICY SET plan burst log 10 1h AND quota log 3 1d GLOBAL AND trial log 1 1d GLOBAL SHADOW
OK
> RL.ASSIGN u plan
OK
> RL.CHECK u ID a COST 2
1 3 1 0 #
> RL.CHECK u ID a COST 2
1 3 1 0 #
> RL.CHECK u COST 2
0 3 1 # #
> RL.PEEK u log 10 1h
1 10 8 0 #
> RL.SETTLE u ID a COST 1
(error) ERR ...RL.ADJUST
> RL.CLEAR u quota
1`)
	expect(t, atHome, "RL.PEEK k fixed 5 year TZ Asia/Tokyo GLOBAL", "1 5 5 0 0")
	expect(t, atHome, "RL.UPSTREAM chain nonsense", "(error) ERR a region must send ...")

	const busy = "busy fixed 1000000 366d FROM first GLOBAL"
	admitted := int64(0)
	for ; admitted%100 != 0 || metric(t, web, `global_calls_total{answered_by="block"}`) == 0; admitted++ {
		expect(t, abroad, "RL.CHECK "+busy, "1 1000000 # 0 #")
		require.Less(t, admitted, int64(20_000), "no call was paid from a block")
	}
	require.NoError(t, far.Stop())
	assert.Equal(t, admitted, used(t, atHome, busy), "the rest of the blocks went back")
}

func TestEnvoyRulesMayBeGlobal(t *testing.T) {
	t.Parallel()
	rules := tempFile(t, `
domain: d
descriptors:
  - {key: shared, rate_limit: {unit: day, requests_per_unit: 6, algorithm: sliding, global: true}}
  - {key: own, rate_limit: {unit: day, requests_per_unit: 3, algorithm: log}}
  - {key: quota, quota_mode: true, rate_limit: {unit: day, requests_per_unit: 1, algorithm: log, global: true}}
  - {key: spare, quota_mode: true, rate_limit: {unit: day, requests_per_unit: 1, algorithm: log}}
  - {key: trial, shadow_mode: true, rate_limit: {unit: day, requests_per_unit: 1, algorithm: log, global: true}}
`)
	atHome, abroad := testbed.FreeAddr(), testbed.FreeAddr()
	home := newServer(t, "--envoy-config", rules, "--check-addr", atHome)
	start(t, home, newServer(t, "--envoy-config", rules, "--check-addr", abroad, "--upstream", home.Addr))

	for i, step := range []struct {
		addr, keys string
		hits       int
		allowed    bool
	}{
		{abroad, "shared own trial", 1, true},
		{abroad, "shared own trial", 2, true},
		{abroad, "shared own", 1, false}, // The region's own limit denies, and the shared one keeps 3.
		{atHome, "shared own", 2, true},
		{abroad, "shared", 1, true},
		{atHome, "shared", 1, false},
		{abroad, "shared", 1, false},
		{atHome, "quota", 1, true},
		{abroad, "quota spare", 1, true},
		{abroad, "quota spare", 1, false},
		{abroad, "quota trial", 1, false},
	} {
		var descriptors []string
		for key := range strings.FieldsSeq(step.keys) {
			descriptors = append(descriptors, fmt.Sprintf(`{"entries": [{"key": %q, "value": "v"}]}`, key))
		}
		body := fmt.Sprintf(`{"domain": "d", "hitsAddend": %d, "descriptors": [%s]}`, step.hits, strings.Join(descriptors, ","))
		response, err := http.Post("http://"+step.addr+"/json", "application/json", strings.NewReader(body))
		require.NoError(t, err)
		require.NoError(t, response.Body.Close())
		require.Equal(t, map[bool]int{true: http.StatusOK, false: http.StatusTooManyRequests}[step.allowed], response.StatusCode, "step %d", i)
	}
}

func TestAShardThatIsDownAtHomeFailsOnlyItsOwnKeys(t *testing.T) {
	t.Parallel()
	home := startShards(t, 1, impatient)
	far := newServer(t, "--upstream", home[0].Addr, impatient)
	web := far.EnableHTTP()
	start(t, far)
	abroad := connect(t, far)
	home[1].Kill() // It has the key a, and not b.
	eventually(t, func() error {
		err := replies(abroad, "RL.CHECK a log 5 1h GLOBAL", "(error) NOLEADER ...")
		return errors.Join(err, unless(metric(t, web, "home_unreachable") == 0, "all of home is taken for down"))
	})
	expect(t, abroad, "RL.CHECK b log 5 1h GLOBAL", "1 5 4 0 #")
}

func TestARegionOutlivesHomesNodes(t *testing.T) {
	t.Parallel()
	home := startCluster(t)
	far := startServer(t, "--upstream", strings.Join(home.Addrs(), ","), impatient)
	abroad := connect(t, far)
	for i, s := range home {
		s.Kill()
		id := "RL.CHECK k log 5 1h GLOBAL ID " + s.ID
		eventually(t, func() error { return replies(abroad, id, "1 5 # 0 #") })
		start(t, s)
		assert.EqualValues(t, i+1, used(t, connect(t, s), "k log 5 1h GLOBAL"))
	}

	home.Kill()
	eventually(t, func() error { return replies(abroad, "RL.CHECK k log 5 1h GLOBAL", "(error) NOLEADER ...home...") })
	expect(t, abroad, "RL.CHECK k log 5 1h", "1 5 4 0 #")
	awaitLog(t, far, "home is out of reach")
}

func TestHomeAndARegionMayHaveShards(t *testing.T) {
	t.Parallel()
	home := startShards(t, 1)
	far := startShards(t, 1, "--upstream", home[0].Addr)
	// The keys a and b are on different shards.
	const call = "RL.MCHECK a log 2 1h GLOBAL AND b log 2 1h GLOBAL AND a log 9 1h AND b log 9 1h"
	expect(t, connect(t, far[0]), call, "[1 2 1 0 #] ...")
	expect(t, connect(t, far[1]), call, "[1 2 0 0 #] [1 2 0 0 #] [1 2 0 0 #] [1 9 7 0 #] [1 9 7 0 #]")
	expect(t, connect(t, home[1]), call, "[0 2 0 # #] [0 2 0 # #] [0 2 0 # #] [1 9 9 0 0] [1 9 9 0 0]")
}

func TestALoopOfUpstreamsIsAnError(t *testing.T) {
	t.Parallel()
	first := newServer(t)
	second := newServer(t, "--upstream", first.Addr)
	first.Flags = append(first.Flags, "--upstream", second.Addr)
	start(t, first, second)
	for _, s := range []*testbed.Server{first, second} {
		expect(t, connect(t, s), "RL.CHECK k log 5 1h GLOBAL", "(error) ERR ...loop...")
		expect(t, connect(t, s), "RL.CHECK k log 5 1h", "1 5 4 0 #")
	}
}

func TestHomesPasswordAndCertificatesAreReloaded(t *testing.T) {
	t.Parallel()
	authority := issue(t, "authority", nil)
	friend := issue(t, "friend", authority)
	home := newServer(t, append(issue(t, "home", authority).flags(), "--tls-client-ca", authority.certFile, "--password-file", tempFile(t, "right"))...)
	home.Options.TLSConfig, home.Options.Password = trusting(authority, friend), "right"
	files := func(password string, trusted *identity) map[string]string {
		return map[string]string{"password": password, "ca.crt": string(readFile(t, trusted.certFile))}
	}
	secrets := newVolume(t, files("wrong", authority))
	far := newServer(t, impatient, "--upstream", home.Addr, "--upstream-password-file", secrets.path("password"),
		"--upstream-tls-ca", secrets.path("ca.crt"), "--upstream-tls-cert", friend.certFile, "--upstream-tls-key", friend.keyFile)
	start(t, home, far)
	abroad := connect(t, far)
	const call = "RL.CHECK k log 5 1h GLOBAL ID a"

	eventually(t, func() error { return replies(abroad, call, "(error) ERR home refuses ...password...") })
	awaitLog(t, far, "home is out of reach")
	secrets.update(files("right", authority))
	eventually(t, func() error { return replies(abroad, call, "1 5 4 0 #") })

	awaitNewLog(t, far, "reloaded the certificates for home", func() { secrets.update(files("right", issue(t, "another authority", nil))) })
	home.Kill()
	start(t, home)
	eventually(t, func() error { return replies(abroad, call, "(error) NOLEADER ...") })
	expect(t, abroad, call, "(error) ...")
}

func TestAMissingPasswordForHomeIsNamed(t *testing.T) {
	t.Parallel()
	home := newServer(t, "--password-file", tempFile(t, "right"))
	home.Options.Password = "right"
	far := newServer(t, impatient, "--upstream", home.Addr)
	start(t, home, far)
	abroad := connect(t, far)
	eventually(t, func() error { return replies(abroad, "RL.CHECK k log 5 1h GLOBAL", "(error) ERR home refuses ...") })
	expect(t, abroad, "RL.CHECK k log 5 1h", "1 5 4 0 #")
}

func TestUpstreamFlagsAreChecked(t *testing.T) {
	t.Parallel()
	unused := testbed.FreeAddr()
	for flags, complaint := range map[string]string{
		"--upstream nowhere":                               "must be host:port",
		"--upstream " + unused + ",":                       "must be host:port",
		"--upstream-tls":                                   "need --upstream",
		"--upstream " + unused + " --upstream-tls-key key": "--upstream-tls-cert and --upstream-tls-key go together",
	} {
		assert.Contains(t, refusal(t, newServer(t, strings.Fields(flags)...)), complaint)
	}
}
