package commands

import (
	"bytes"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/clock"
	"github.com/limitkv/limitkv/internal/clock/clocktest"
	"github.com/limitkv/limitkv/internal/memory"
	"github.com/limitkv/limitkv/internal/wire"
	"github.com/limitkv/limitkv/resp"
	"github.com/limitkv/limitkv/service"
	"github.com/limitkv/limitkv/service/standalone"
)

// newTestSession returns a session on a node in memory whose time stands still.
func newTestSession(t testing.TB, wrap func(service.Node) service.Node) *session {
	still, gauge := clock.New(new(clocktest.Source)), &memory.Gauge{}
	node, err := standalone.Open(standalone.Config{Clock: still, Memory: gauge})
	require.NoError(t, err)
	limits := service.New(service.Config{Node: wrap(node), Clock: still, Memory: gauge})
	t.Cleanup(func() {
		limits.Close()
		require.NoError(t, node.Close())
	})
	return NewServer(Config{Service: limits}).NewSession(&resp.Conn{}).(*session)
}

// enqueueLine parses a command into the session's batch.
func enqueueLine(t testing.TB, s *session, args [][]byte) {
	cmd, err := s.admit(args)
	if err == nil {
		err = s.enqueue(cmd, args[1:])
	}
	if err != nil {
		t.Fatal(err)
	}
}

func TestParsingAndDecidingACheckAllocatesNothing(t *testing.T) {
	s := newTestSession(t, func(node service.Node) service.Node { return node })
	for _, line := range []string{
		"rl.policy set one burst token 1000000 1h", "rl.policy set billed monthly fixed 10 month", "rl.assign own one", "rl.ban other",
		"rl.assign api: one prefix", "rl.assign acme billed limit monthly 1000000 from 2026-03-15",
	} {
		s.openBatch().Caller = "test"
		s.batch.configures = true
		enqueueLine(t, s, bytes.Fields([]byte(line)))
	}
	s.runBatch()
	b := s.openBatch()
	for _, line := range []string{
		"k token 1000000 1h BURST 5000", "k Fixed-Window 1000000 60 COST 2", "k fixed 1000000 month TZ Asia/Tokyo",
		"own", "api:k COST 2", "acme", "stranger DEFAULT one",
	} {
		args := bytes.Fields([]byte("rl.check " + line))
		require.Zero(t, testing.AllocsPerRun(100, func() {
			b.Reset()
			b.replies, b.memo = b.replies[:0], ruleMemo{}
			enqueueLine(t, s, args)
			s.execute(b)
		}), line)
		require.True(t, b.Results[0].Allowed, line)
	}
}

// loggingNode fails the test unless the ops that it is given survive encoding. Any other would be
// acknowledged, and then lost by the log or the other replicas.
type loggingNode struct {
	service.Node
	t *testing.TB
}

func (n loggingNode) Execute(b *engine.Batch) {
	var decoded []limiter.Op
	var decoder limiter.Decoder
	encoded := new(limiter.Encoder).Append(nil, b.Ops)
	r := wire.NewReader(encoded)
	for r.Len() > 0 {
		decoded = decoder.Group(&r, decoded)
	}
	require.NoError(*n.t, r.Err())
	for i := range decoded {
		if len(decoded[i].Key) == 0 {
			decoded[i].Key = nil
		}
	}
	require.Equal(*n.t, b.Ops, decoded)
	n.Node.Execute(b)
}

func FuzzLimiterCommands(f *testing.F) {
	for _, line := range []string{
		"rl.check k token 10 1s COST 2 BURST 5 ID a KEEP 1m BLOCK 1h", "rl.peek k fixed 1 month TZ Europe/Paris",
		"rl.mcheck a log 1 1s AND b sliding 2 0.5 ID x", "rl.settle k leaky 1 1d ID a COST 0", "rl.acquire k 1 1s a COST 2",
		"rl.release k a", "cl.throttle k 1 2 3 4", "del a b",
		"rl.policy set p a token 5 1s BURST 2 COST 1 SHADOW AND b fixed 1 year TZ Asia/Tokyo FROM 2026-02-28 GLOBAL BLOCK 1m",
		"rl.assign k p PREFIX LIMIT b 7 LIMIT a 1 BURST 3 FROM 2026-01-31 FOR 1d", "rl.unassign k TEMPORARY", "rl.ban b FOR 1s", "rl.unban b PREFIX",
		"rl.check k COST 2 ID a DETAILS", "rl.mcheck k AND j DEFAULT p AND i fixed 1 7s FROM first", "rl.check k log 9 1s COST 20 PARTIAL",
		"rl.adjust k BY -3 ID b", "rl.adjust k sliding 1 1s BY 3", "rl.clear k b", "rl.clear k fixed 30d FROM 2026-01-02", "rl.policy del p",
	} {
		f.Add([]byte(line))
	}
	var current testing.TB = f
	s := newTestSession(f, func(node service.Node) service.Node { return loggingNode{node, &current} })
	f.Fuzz(func(t *testing.T, line []byte) {
		current = t
		args := bytes.Split(line, []byte(" "))
		cmd, err := s.admit(args)
		if err != nil || !cmd.batches(args[1:]) || len(args) >= maxBatchOps {
			return
		}
		s.conn.Out, s.batch = resp.Writer{}, &batch{Batch: &service.Batch{Caller: "test"}, configures: cmd.flags&configures != 0}
		if err := s.enqueue(cmd, args[1:]); err != nil {
			require.Empty(t, s.batch.Ops)
			require.Regexp(t, `^ERR [^\r\n]+$`, errorReply(err))
		}
		s.runBatch()
	})
}

func TestGlobsWorkOnBytes(t *testing.T) {
	for pattern, names := range map[string][2]string{
		"a*": {"a/b", "ba"}, "a?": {"a\xff", "aé"}, "[^a-c]/": {"d/", "b/"}, `a\*`: {"a*", "ab"},
	} {
		matches, err := compileGlob(pattern)
		require.NoError(t, err)
		require.True(t, matches(names[0]), pattern)
		require.False(t, matches(names[1]), pattern)
	}
}

func TestTheReferenceHasEveryCommand(t *testing.T) {
	page, err := os.ReadFile("../docs/commands.md")
	require.NoError(t, err)
	for _, cmd := range table() {
		require.Regexp(t, "[` \n]"+strings.ToUpper(cmd.name)+"[` \n]", string(page), cmd.name)
	}
}
