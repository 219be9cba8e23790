package tests

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

func TestWipedNodesComeBackOneByOne(t *testing.T) {
	t.Parallel()
	c := startCluster(t)
	plant(t, c[0], "a")
	for _, s := range c {
		wipe(t, s)
		start(t, c...)
		awaitMembers(t, s, c...)
	}
	verify(t, c[0], "a")
}

func TestWipedFounderFoundsNoSecondCluster(t *testing.T) {
	t.Parallel()
	c := startCluster(t)
	plant(t, c[0], "a")
	c.Kill()
	founder := c[0]
	wipe(t, founder)
	founder.Flags = append(founder.Flags, impatient)
	launch(t, founder)
	client := connect(t, founder)
	expect(t, client, "RL.CHECK a:lock log 2 30d", "(error) NOLEADER ...")

	// With one other node it would be a majority, if it could vote as though it remembered.
	launch(t, c[1])
	expect(t, client, "RL.CHECK a:lock log 2 30d", "(error) NOLEADER ...")

	start(t, c...)
	awaitMembers(t, founder, c...)
	assert.Equal(t, 1, strings.Count(founder.Log(), "founded the cluster"))
	eventually(t, func() error { return replies(client, "RL.CHECK a:lock log 2 30d", "0 2 0 # #") })
	verify(t, c[1], "a")
}

func TestWipedLoneFounderRejoinsItsCluster(t *testing.T) {
	t.Parallel()
	founder := newSoleMember(t)
	c := testbed.Cluster{founder, newJoiner(t, "n2"), newJoiner(t, "n3")}
	start(t, founder)
	client := connect(t, founder)
	for _, joiner := range c[1:] {
		launch(t, joiner)
		expect(t, client, "RL.CLUSTER ADD "+joiner.ID+" "+joiner.PeerAddr, "OK")
		awaitLog(t, founder, `gets its vote" member=`+joiner.ID)
	}
	start(t, c...)
	expect(t, client, "RL.CHECK once log 1 1d", "1 1 0 0 #")

	wipe(t, founder)
	start(t, c...)
	awaitMembers(t, founder, c...)
	expect(t, connect(t, founder), "RL.CHECK once log 1 1d", "0 1 0 # #")
	assert.Equal(t, 1, strings.Count(founder.Log(), "founded the cluster"))
	assert.Contains(t, founder.Log(), "run limitkv init")
}

func TestReplacingANodeUnderLoad(t *testing.T) {
	t.Parallel()
	c, joiner := startCluster(t), newJoiner(t, "n4")
	plant(t, c[0], "a")
	admin := connect(t, c[0])
	l := startLoad(t, admin)
	launch(t, joiner)
	assert.Equal(t, "0", infoField(t, joiner, "ready"))

	expect(t, admin, "RL.CLUSTER ADD n4 "+joiner.PeerAddr, "OK")
	awaitMembers(t, c[0], append(c, joiner)...)
	promote(t, c[2])
	// It is refused while the others do not seem to keep up.
	var reply string
	eventually(t, func() error {
		reply = say(admin, "RL.CLUSTER REMOVE n3")
		return unless(!strings.Contains(reply, "no majority"), reply)
	})
	require.Equal(t, "OK", reply)
	members := testbed.Cluster{c[0], c[1], joiner}
	awaitMembers(t, c[0], members...)
	awaitInfo(t, c[2], "ready", "0")
	logs := c[0].Log() + c[1].Log() + c[2].Log() + joiner.Log()
	for _, line := range []string{`"added a member.* member=n4`, `"transferred leadership" to=`, `"removed a member" member=n3`} {
		assert.Regexp(t, line, logs)
	}
	l.progress(t)

	// A majority now needs the new node.
	c[1:].Kill()
	l.progress(t)
	l.finishExactly(t, joiner)
	verify(t, joiner, "a")

	// Stored membership overrides --peers, which still names n3.
	members.Kill()
	start(t, members...)
	awaitMembers(t, c[1], members...)
}

func TestTransferUnderLoad(t *testing.T) {
	t.Parallel()
	c := startCluster(t)
	l := startLoad(t, connect(t, c[0]), connect(t, c[1]), connect(t, c[2]))
	for _, s := range c {
		promote(t, s)
		l.progress(t)
	}
	client := connect(t, c[0])
	eventually(t, func() error { return replies(client, "RL.CLUSTER TRANSFER", "OK") })
	awaitInfo(t, c[0], "leader_id", "n1", "n2")
	l.finishExactly(t, c[0])
}

func TestUnsoundChangesOfMembershipAreRefused(t *testing.T) {
	t.Parallel()
	c, joiner, stranger := newCluster(t), newJoiner(t, "n4"), initialised(t, newLoneNode(t, "n5"))
	start(t, append(c, stranger)...)
	launch(t, joiner)
	client := connect(t, c[0])
	for command, reply := range map[string]string{
		"ADD n9 " + joiner.PeerAddr:   "calls itself n4",
		"ADD n5 " + stranger.PeerAddr: "has other data",
		"ADD n4 nowhere":              "must be host:port",
		"REMOVE n9":                   "no member is called",
		"TRANSFER n9":                 "no member is called",
	} {
		expect(t, client, "RL.CLUSTER "+command, "(error) ERR ..."+reply+"...")
	}
	joiner.Kill()
	expect(t, client, "RL.CLUSTER ADD n4 "+joiner.PeerAddr, "(error) ERR no node answers ...--join...")
	awaitMembers(t, c[0], c...)

	c[2].Kill()
	for _, s := range c[:2] {
		client := connect(t, s)
		eventually(t, func() error {
			return replies(client, "RL.CLUSTER STATUS", "...client_address "+c[2].Addr+" voter 1 reachable 0...")
		})
	}
	expect(t, client, "RL.CLUSTER REMOVE n2", "(error) ERR ...no majority...")
	expect(t, client, "RL.CLUSTER TRANSFER n3", "(error) ERR no such voter is up...")
	require.Contains(t, say(connect(t, startServer(t)), "RL.CLUSTER TRANSFER"), "this is a single node")
}
