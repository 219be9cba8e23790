package tests

import (
	"io/fs"
	"os"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

const (
	password      = "password-of-the-clients"
	adminPassword = "password-of-the-operator"
)

// secure gives a server both passwords, and its clients the ordinary one.
func secure(t *testing.T, s *testbed.Server) *testbed.Server {
	s.Flags = append(s.Flags, "--password-file", tempFile(t, password+"\n"), "--admin-password-file", tempFile(t, adminPassword+"\r\n"))
	s.Options.Password = password
	return s
}

func connectWith(t *testing.T, s *testbed.Server, password string) *redis.Client {
	return connect(t, &testbed.Server{Addr: s.Addr, Options: redis.Options{Password: password}})
}

func TestAuth(t *testing.T) {
	t.Parallel()
	s := newServer(t)
	s.Env, s.Options.Password = []string{"LIMITKV_PASSWORD=" + password}, password
	start(t, s)
	const check = "RL.CHECK k log 9 1h\r\n"
	for commands, want := range map[string]string{
		check + "PING\r\nINFO\r\nMULTI\r\nRL.BACKUP\r\nHELLO 3\r\n": `^(-NOAUTH .*\n){6}`,
		"AUTH wrong\r\n" + check:                                    `^-WRONGPASS .*\n-NOAUTH `,
		"AUTH \"\"\r\n" + check:                                     `^-WRONGPASS .*\n-NOAUTH `,
		"AUTH " + password[:8] + "\r\n" + check:                     `^-WRONGPASS .*\n-NOAUTH `,
		"AUTH root " + password + "\r\n" + check:                    `^-WRONGPASS .*\n-NOAUTH `,
		"HELLO 3 AUTH default wrong\r\n" + check:                    `^-WRONGPASS .*\n-NOAUTH `,
		"AUTH " + password + "\r\nRESET\r\n" + check:                `^\+OK\r\n\+RESET\r\n-NOAUTH `,
		"AUTH " + password + "\r\n" + check:                         `^\+OK\r\n\*5\r\n:1`,
		"AUTH default " + password + "\r\n" + check:                 `^\+OK\r\n\*5\r\n:1`,
		"HELLO 3 AUTH default " + password + "\r\n" + check:         `(?s)^%7\r\n.*\*5\r\n:1`,
	} {
		assert.Regexp(t, want, dial(t, s.Addr).lastWords(commands+"QUIT\r\n"), commands)
	}
	assert.EqualValues(t, 3, used(t, closing(t, s.Client()), "k log 9 1h"))
	expect(t, connect(t, s), "FLUSHALL", "OK")
	expect(t, connectWith(t, s, "wrong"), "PING", "(error) WRONGPASS ...")
}

func TestStrangersGetLittleRoomAndLittleTime(t *testing.T) {
	t.Parallel()
	s := secure(t, newServer(t))
	start(t, s)
	known, silent, slow := dial(t, s.Addr), dial(t, s.Addr), dial(t, s.Addr)
	large := strings.Repeat("x", 8000)
	assert.Equal(t, "+OK\r\n$8000\r\n"+large+"\r\n", known.exchange("AUTH "+password+"\r\nECHO "+large+"\r\n"))
	for _, frame := range []string{"*2\r\n$4\r\nAUTH\r\n$8000\r\n", "*17\r\n", "AUTH " + large} {
		assert.Regexp(t, "^-ERR Protocol error", dial(t, s.Addr).lastWords(frame))
	}

	// Neither is a way to keep a connection: saying nothing, or saying something now and then.
	eventually(t, func() error {
		_, err := slow.Write([]byte("PING\r\n"))
		return unless(err != nil, "connected")
	})
	assert.Empty(t, silent.lastWords(""))
	assert.Equal(t, "+PONG\r\n", known.exchange("PING\r\n"))
}

func TestAdminPassword(t *testing.T) {
	t.Parallel()
	s := secure(t, newServer(t))
	start(t, s)
	user, admin := connect(t, s), connectWith(t, s, adminPassword)
	plant(t, s, "a")
	for _, command := range []string{
		"FLUSHALL", "FLUSHDB", "SCAN 0", "RL.TOP", "RL.BACKUP", "RL.CLUSTER TRANSFER", "RL.CLUSTER REMOVE n1", "RL.CLUSTER ADD n4 " + s.Addr,
		"RL.SHARD ADD s " + s.Addr, "RL.SHARD REMOVE s", "RL.POLICY SET p a log 1 1s", "RL.POLICY GET p", "RL.POLICY LIST", "RL.POLICY DEL p",
		"RL.ASSIGN k allow", "RL.UNASSIGN k", "RL.BAN k", "RL.UNBAN k", "RL.ASSIGNMENTS 0",
	} {
		expect(t, user, command, "(error) NOPERM ...")
	}
	assert.Contains(t, dial(t, s.Addr).exchange("AUTH "+password+"\r\nMULTI\r\nFLUSHALL\r\nEXEC\r\n"), "-EXECABORT")
	assert.Contains(t, fails(t, "backup", tempFile(t, ""), "--addr", s.Addr, "--password-file", tempFile(t, password)), "NOPERM")
	expect(t, user, "RL.CLUSTER STATUS", "mode persistent ...")
	verify(t, s, "a")

	backUp(t, s, "--admin-password-file", tempFile(t, adminPassword))
	expect(t, admin, "SCAN 0 COUNT 1000 MATCH a:pool", "0 [a:pool]")
	expect(t, admin, "RL.TOP", "...[a:lock 1]...")
	expect(t, admin, "RL.CLUSTER TRANSFER", "(error) ERR this is a single node...")
	expect(t, admin, "FLUSHALL", "OK")
	expect(t, user, "DBSIZE", "0")
}

func TestAdminPasswordAloneLeavesChecksOpen(t *testing.T) {
	t.Parallel()
	s := newServer(t)
	s.Env = []string{"LIMITKV_ADMIN_PASSWORD=" + adminPassword}
	start(t, s)
	expect(t, connect(t, s), "RL.CHECK k log 5 1h", "1 5 4 0 #")
	expect(t, connect(t, s), "FLUSHALL", "(error) NOPERM ...")
	expect(t, connectWith(t, s, adminPassword), "FLUSHALL", "OK")
}

func TestBeyondLoopbackNeedsASecret(t *testing.T) {
	t.Parallel()
	port := strings.TrimPrefix(testbed.FreeAddr(), "127.0.0.1")
	for _, host := range []string{"0.0.0.0", "", "[::]"} {
		assert.Regexp(t, "beyond loopback.*--password-file.*--no-auth", refusal(t, newServer(t, "--addr", host+port)))
	}
	assert.Contains(t, refusal(t, newServer(t, "--addr", port, "--admin-password-file", tempFile(t, adminPassword))), "beyond loopback")

	member := newSoleMember(t)
	member.Flags = append(member.Flags, "--raft-addr", port, "--no-auth")
	assert.Regexp(t, "--raft-addr.*beyond loopback.*--cluster-secret-file", refusal(t, member))

	// These pass the guard. A file in place of the data directory then stops them before they serve anyone.
	authority := issue(t, "authority", nil)
	onlyTLS := issue(t, "server", authority).flags()
	for _, flags := range [][]string{{"--no-auth"}, {"--password-file", tempFile(t, password)}, append(onlyTLS, "--tls-client-ca", authority.certFile)} {
		assert.Contains(t, refusal(t, newServer(t, append(flags, "--addr", port, "--data-dir", tempFile(t, ""))...)), "not a directory")
	}
	assert.Contains(t, refusal(t, newServer(t, append(onlyTLS, "--addr", port)...)), "beyond loopback")
}

func TestUnsafeSecretsAreRefused(t *testing.T) {
	t.Parallel()
	file := tempFile(t, password)
	for complaint, flags := range map[string][]string{
		"is empty":          {"--password-file", tempFile(t, "\n")},
		"must differ":       {"--password-file", file, "--admin-password-file", file},
		"at least 16 bytes": {"--node-id=n1", "--peers=n1=" + testbed.FreeAddr(), "--cluster-secret-file", tempFile(t, "short")},
	} {
		assert.Contains(t, refusal(t, newServer(t, flags...)), complaint)
	}
	both := newServer(t, "--password-file", file)
	both.Env = []string{"LIMITKV_PASSWORD=another"}
	assert.Contains(t, refusal(t, both), "not both")
}

func TestSecretsAreShownNowhere(t *testing.T) {
	t.Parallel()
	const guess, apiKey = "a-mistyped-password", "sk-a-customers-api-key"
	c := newCluster(t, "--log-level=debug")
	for _, s := range c {
		secure(t, s).Env = []string{"LIMITKV_CLUSTER_SECRET=" + clusterSecret}
	}
	s, web := c[0], c[0].EnableHTTP()
	start(t, c...)
	admin := connectWith(t, s, adminPassword)
	expect(t, admin, "RL.CHECK "+apiKey+" log 1 1h", "1 1 0 0 #")
	expect(t, admin, "RL.CHECK "+apiKey+" log 1 1h", "0 1 0 # #")

	_, metrics := get(t, web, "/metrics")
	shown := map[string]string{"metrics": metrics, "wrong password": say(connectWith(t, s, guess), "PING")}
	for _, command := range []string{"INFO everything", "CONFIG GET *", "CLIENT LIST", "RL.CLUSTER STATUS", "SENTINEL masters"} {
		shown[command] = say(admin, command)
		require.NotContains(t, shown[command], "(error)")
	}
	require.NoError(t, s.Stop())
	for _, s := range c {
		shown["log of "+s.ID] = s.Log()
	}
	for place, text := range shown {
		assert.NotRegexp(t, strings.Join([]string{password, adminPassword, clusterSecret, guess, apiKey}, "|"), text, place)
	}
	walk(t, s.DataDir(), func(path string, info fs.FileInfo) error {
		if !info.IsDir() {
			assert.NotRegexp(t, password+"|"+adminPassword+"|"+clusterSecret, string(readFile(t, path)), path)
		}
		return nil
	})
}

func TestFilesArePrivateWhateverTheUmask(t *testing.T) {
	t.Parallel()
	for _, s := range []*testbed.Server{newServer(t), newSoleMember(t)} {
		s.Wrapper = []string{"sh", "-c", `umask 0 && exec "$@"`, "sh"}
		start(t, s)
		compact(t, s)
		file, restored := backUp(t, s), newServer(t)
		restore(t, file, restored)
		private := func(path string, info fs.FileInfo) error {
			assert.Zero(t, info.Mode().Perm()&0o077, "%s is %s", path, info.Mode())
			return nil
		}
		walk(t, s.DataDir(), private)
		walk(t, restored.DataDir(), private)
		info, err := os.Stat(file)
		require.NoError(t, err)
		require.NoError(t, private(file, info))
	}
}
