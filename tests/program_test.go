package tests

import (
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

func TestHelp(t *testing.T) {
	t.Parallel()
	help := succeeds(t, "--help")
	for word := range strings.FieldsSeq(`RL.CHECK backup restore healthcheck 127.0.0.1:6379 LIMITKV_DATA_DIR
		--addr --data-dir --in-memory --fsync --node-id --peers --raft-addr --advertise-addr --join --no-auth
		--password-file --admin-password-file --cluster-secret-file --tls-cert --tls-key --tls-client-ca
		--http-addr --max-memory --max-clients --request-timeout --version`) {
		assert.Contains(t, help, word)
	}
	for _, command := range []string{"backup", "restore", "healthcheck"} {
		help := succeeds(t, command, "--help")
		assert.Contains(t, help, "Usage: limitkv "+command)
		assert.NotContains(t, help, "--max-clients")
	}
}

func TestVersion(t *testing.T) {
	t.Parallel()
	version := infoField(t, startServer(t), "limitkv_version")
	assert.NotEmpty(t, version)
	assert.Equal(t, "limitkv "+version+"\n", succeeds(t, "--version"))
}

func TestTakenPortSaysWhatToDo(t *testing.T) {
	t.Parallel()
	taken := startServer(t).Addr
	for flag, flags := range map[string][]string{
		"--addr":      {"--addr", taken},
		"--http-addr": {"--http-addr", taken},
		"--raft-addr": {"--node-id=n1", "--peers=n1=" + taken},
	} {
		assert.Regexp(t, taken+" is already in use.* another port with "+flag, refusal(t, newServer(t, flags...)))
	}
}

func TestBadFlagsAreNamed(t *testing.T) {
	t.Parallel()
	peer := testbed.FreeAddr()
	for flags, complaint := range map[string]string{
		"--no-such-flag":                              "--no-such-flag",
		"--addr=6379":                                 "--addr must be host:port",
		"--fsync=sometimes":                           "--fsync.*everysec or always",
		"--max-memory=lots":                           "--max-memory.*size",
		"--max-memory=1MB":                            "--max-memory.*32 MiB",
		"--max-clients=0":                             "--max-clients.*at least 1",
		"--request-timeout=0":                         "--request-timeout.*duration",
		"--log-format=xml":                            "--log-format",
		"--advertise-addr=nowhere":                    "--advertise-addr.*host:port",
		"--tls-cert=cert.pem":                         "--tls-cert and --tls-key go together",
		"--tls-client-ca=ca.pem":                      "--tls-client-ca needs",
		"--password-file=absent":                      "--password-file.*absent",
		"--peers=n1=" + peer:                          "need --node-id",
		"--node-id=n1 --peers=" + peer:                "--peers.*id=host:port",
		"--node-id=n2 --peers=n1=" + peer:             "--peers has no entry for n2",
		"--node-id=n1 --in-memory --peers=n1=" + peer: "--in-memory is for a single node",
	} {
		assert.Regexp(t, complaint, refusal(t, newServer(t, strings.Fields(flags)...)), flags)
	}
}

func TestNoArgumentsIsAPersistentNode(t *testing.T) {
	t.Parallel()
	s := newServer(t)
	// The shell drops every flag. The address comes from the environment, as the default one is not ours to take.
	s.Wrapper, s.Env = []string{"sh", "-c", `cd "$0" && exec "$1"`, s.Home}, []string{"LIMITKV_ADDR=" + s.Addr}
	start(t, s)
	plant(t, s, "a")
	s.Kill()
	start(t, s)
	verify(t, s, "a")
	assert.DirExists(t, filepath.Join(s.Home, "limitkv-data"))
	expect(t, connect(t, s), "CONFIG GET appendfsync maxclients request-timeout", "appendfsync everysec maxclients 10000 request-timeout 2s")
}

func TestFlagsComeFromTheEnvironmentUnlessGiven(t *testing.T) {
	t.Parallel()
	s := newServer(t, "--max-clients=77")
	s.Env = []string{"LIMITKV_FSYNC=always", "LIMITKV_MAX_MEMORY=256MiB", "LIMITKV_MAX_CLIENTS=55"}
	start(t, s)
	expect(t, connect(t, s), "CONFIG GET appendfsync maxclients maxmemory", "appendfsync always maxclients 77 maxmemory 268435456")

	bad := newServer(t)
	bad.Env = []string{"LIMITKV_FSYNC=sometimes"}
	assert.Contains(t, refusal(t, bad), "everysec or always")
}

func TestInMemoryKeepsNothing(t *testing.T) {
	t.Parallel()
	s := startServer(t, "--in-memory")
	plant(t, s, "a")
	verify(t, s, "a")
	require.NoError(t, s.Stop())
	assert.NoDirExists(t, s.DataDir())
	start(t, s)
	expect(t, connect(t, s), "DBSIZE", "0")
}

func TestSigtermDeliversRepliesNotYetRead(t *testing.T) {
	t.Parallel()
	const calls = 300_000 // More replies than the kernel's buffers hold.
	s := startServer(t)
	idle, conn, client := dial(t, s.Addr), dial(t, s.Addr), connect(t, s)
	conn.send(strings.Repeat("RL.CHECK "+loadCounter+"\r\n", calls))
	awaitBelow(t, 1, func() int64 { return calls - used(t, client, loadCounter) })

	require.NoError(t, s.Signal(syscall.SIGTERM))
	assert.Empty(t, idle.lastWords(""))
	assert.Equal(t, calls, allowed(conn.lastWords("")))
	require.NoError(t, s.Wait())
}

func TestSigtermUnderLoadAnswersEveryCharge(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	l := startLoad(t, connect(t, s), connect(t, s))
	l.progress(t)
	require.NoError(t, s.Stop())
	acknowledged := l.finish()
	start(t, s)
	assert.Equal(t, acknowledged, charged(t, s))
}

func TestMaxClients(t *testing.T) {
	t.Parallel()
	s := newServer(t, "--max-clients=2")
	web := s.EnableHTTP()
	start(t, s)
	awaitMetric(t, web, "connections", 0)
	rejected := metric(t, web, "connections_rejected_total")
	first, second := dial(t, s.Addr), dial(t, s.Addr)
	assert.Equal(t, "-ERR max number of clients reached\r\n", dial(t, s.Addr).lastWords("PING\r\n"))
	assert.Equal(t, rejected+1, metric(t, web, "connections_rejected_total"))
	assert.Equal(t, "+PONG\r\n", second.exchange("PING\r\n"))

	assert.Equal(t, "+OK\r\n", first.lastWords("QUIT\r\n"))
	assert.Equal(t, "+PONG\r\n", dial(t, s.Addr).exchange("PING\r\n"))
}
