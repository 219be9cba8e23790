package shard

import (
	"bytes"
	"io"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/cluster"
	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/clock"
	"github.com/limitkv/limitkv/internal/node"
	_ "github.com/limitkv/limitkv/internal/onethread"
	"github.com/limitkv/limitkv/internal/slots"
	"github.com/limitkv/limitkv/service"
)

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	os.Exit(m.Run())
}

const testTimeout = time.Second

// loneMember is a shard of one node that needs no log. It is also the clock of its router.
type loneMember struct {
	service.Node
	writing sync.Mutex
	engine  *engine.Engine
}

func (m *loneMember) Execute(b *engine.Batch) {
	m.writing.Lock()
	defer m.writing.Unlock()
	m.engine.Execute(b, engine.Mode{At: m.Wall()})
}

func (m *loneMember) Local() *engine.Engine                  { return m.engine }
func (m *loneMember) Read() (*engine.Engine, limiter.Status) { return m.engine, limiter.OK }
func (*loneMember) Status() node.Status                      { return node.Status{ClusterID: "c1", Leader: "n1"} }
func (*loneMember) GetClusterID() string                     { return "c1" }
func (*loneMember) SetFencer(cluster.Fencer)                 {}
func (*loneMember) GetBootstrapConflict() node.Fence         { return node.Fence{} }
func (*loneMember) Leads() bool                              { return true }
func (*loneMember) Call([]byte) ([]byte, error)              { return nil, node.ErrNoLeader }
func (*loneMember) AnswerWith(func([]byte) []byte)           {}
func (*loneMember) Wall() limiter.Micros                     { return limiter.Micros(time.Now().UnixMicro()) }
func (m *loneMember) Elapsed() limiter.Micros                { return m.Wall() }

// dyingShard says that its slots have moved, and then answers no question.
type dyingShard struct{ Remote }

func (dyingShard) Execute(b *engine.Batch) {
	b.PrepareResults()
	limiter.Fail(b.Results, limiter.Moved)
}

func (dyingShard) Call([]byte) ([]byte, error) {
	time.Sleep(10 * testTimeout)
	return nil, node.ErrNoLeader
}

func (dyingShard) Status() node.Status        { return node.Status{} }
func (dyingShard) Pressure() limiter.Pressure { return limiter.Roomy }
func (dyingShard) Close()                     {}

// halves is the keeper's note of two shards. The second has the key "foo".
func halves() *note {
	m := keeperAlone()
	addEmpty(m)
	m.Shards[0].Cluster = "c1"
	m.Shards[0].Slots, m.Shards[1].Slots = []slots.Range{slots.Part(0, 2)}, []slots.Range{slots.Part(1, 2)}
	return &note{Self: keeperID, Map: *m}
}

// withKeeper runs a test on virtual time, with the router of a keeper that has stored a note.
func withKeeper(t *testing.T, stored []byte, other Remote, test func(*testing.T, *Router)) {
	synctest.Test(t, func(t *testing.T) {
		member := &loneMember{engine: engine.New()}
		require.NoError(t, reshard(member, engine.SlotChange{Verb: engine.Adopt, Slots: slots.Part(0, 2), Note: stored, NoteVersion: 1}))
		r := New(Config{
			Member: member, Clock: clock.New(member), RequestTimeout: testTimeout,
			Connect: func(string, []string) Remote { return other },
			Backup:  func(*engine.Engine) (io.ReadCloser, error) { return io.NopCloser(new(bytes.Buffer)), nil },
		})
		defer func() {
			r.Stop()
			r.Wait()
			time.Sleep(time.Minute) // The other shard's last questions end.
		}()
		<-r.fencing.verifiedSignal
		test(t, r)
	})
}

func check(r *Router, key string) limiter.Status {
	rule := limiter.Rule{Window: limiter.Day, Limit: 9, Capacity: 9}
	b := engine.Batch{Ops: []limiter.Op{{Key: []byte(key), Rule: rule, Cost: 1}}}
	r.Execute(&b)
	return b.Results[0].Status
}

func TestACallIsNotHeldPastItsTimeoutByAShardThatDiesAfterSayingMoved(t *testing.T) {
	withKeeper(t, halves().encode(), dyingShard{}, func(t *testing.T, r *Router) {
		began := time.Now()
		require.Equal(t, limiter.NoLeader, check(r, "foo"))
		require.Less(t, time.Since(began), testTimeout*5/4)
		require.Equal(t, limiter.OK, check(r, "bar"))
	})
}

// fitfulShard holds each call for the request timeout, unless it is up.
type fitfulShard struct {
	dyingShard
	up *atomic.Bool
}

func (s fitfulShard) Execute(b *engine.Batch) {
	b.PrepareResults()
	limiter.Fail(b.Results, limiter.OK)
	if !s.up.Load() {
		time.Sleep(testTimeout)
		limiter.Fail(b.Results, limiter.NoLeader)
	}
}

func (s fitfulShard) Status() (status node.Status) {
	if s.up.Load() {
		status.Leader = "n1"
	}
	return status
}

func timeToRefuse(t *testing.T, r *Router, key string) time.Duration {
	began := time.Now()
	require.Equal(t, limiter.NoLeader, check(r, key))
	return time.Since(began)
}

func TestOnlyTheFirstCallsOfAnOutageWaitForTheShard(t *testing.T) {
	var up atomic.Bool
	withKeeper(t, halves().encode(), fitfulShard{up: &up}, func(t *testing.T, r *Router) {
		require.Equal(t, testTimeout, timeToRefuse(t, r, "foo"))
		time.Sleep(time.Minute)
		require.Zero(t, timeToRefuse(t, r, "foo"))
		up.Store(true)
		require.Equal(t, limiter.OK, check(r, "foo"))

		// Each later outage may be just an election, even if no call saw the last one end.
		for range 2 {
			up.Store(false)
			require.Equal(t, testTimeout, timeToRefuse(t, r, "foo"))
			up.Store(true)
			time.Sleep(2 * time.Second)
		}
	})
}

func TestOnlyTheFirstCallsWaitForAMoveThatIsStuck(t *testing.T) {
	stuck := halves()
	stuck.Map.Moves, stuck.Map.Move = 1, &move{slots.Part(0, 2), keeperID, 2}
	withKeeper(t, stuck.encode(), awaitingShard{}, func(t *testing.T, r *Router) {
		require.NoError(t, reshard(r.Member, engine.SlotChange{Verb: engine.Freeze, Move: 1, Slots: slots.Part(0, 2), To: 2}))
		require.GreaterOrEqual(t, timeToRefuse(t, r, "bar"), testTimeout)
		require.Zero(t, timeToRefuse(t, r, "bar"))
	})
}

func TestARecoveredSourceDoesNotServeTheSlotsOfTheMoveUnderWay(t *testing.T) {
	m, recovered := &halves().Map, &loneMember{engine: engine.New()}
	m.Moves, m.Move = 7, &move{slots.Part(0, 4), keeperID, 2}
	require.NoError(t, m.replace(&m.Shards[0], &description{Cluster: "new"}, func(*shardEntry) Group { return recovered }))
	owned := recovered.engine.Ownership()
	require.Equal(t, m.Shards[0].Slots, owned.Ranges())
	require.False(t, owned.Owns(0))
	require.True(t, owned.Owns(m.Move.Slots.To))
}

// awaitingShard is a destination whose slots never arrive.
type awaitingShard struct{ dyingShard }

func (awaitingShard) Call([]byte) ([]byte, error) { return nil, node.ErrNoLeader }

// lateShard is a destination that allows everything once its slots have arrived.
type lateShard struct {
	awaitingShard
	arrived *atomic.Bool
}

func (s lateShard) Execute(b *engine.Batch) {
	s.awaitingShard.Execute(b)
	for i := 0; i < len(b.Ops) && s.arrived.Load(); i++ {
		b.Results[i] = limiter.Result{Allowed: true}
	}
}

func TestAMultiCheckThatWaitsForASlotIsNotOvertakenOnItsOtherKeys(t *testing.T) {
	going, staying := []byte("bar"), []byte("baz")
	frozen := slots.Range{From: slots.Of(going), To: slots.Of(going) + 1}
	moving := halves()
	moving.Map.Moves, moving.Map.Move = 1, &move{frozen, keeperID, 2}
	var arrived atomic.Bool
	withKeeper(t, moving.encode(), lateShard{arrived: &arrived}, func(t *testing.T, r *Router) {
		require.True(t, r.Local().Ownership().Owns(slots.Of(staying)))
		require.NoError(t, reshard(r.Member, engine.SlotChange{Verb: engine.Freeze, Move: 1, Slots: frozen, To: 2}))
		time.AfterFunc(testTimeout/10, func() { arrived.Store(true) })

		rule := limiter.Rule{Window: limiter.Day, Limit: 1, Capacity: 1}
		b := engine.Batch{Ops: []limiter.Op{
			{Key: going, Rule: rule, Cost: 1, More: true}, {Key: staying, Rule: rule, Cost: 1},
			{Key: staying, Rule: rule, Cost: 1},
		}}
		r.Execute(&b)
		require.True(t, limiter.GroupAllowed(b.Ops[:2], b.Results[:2]), "the first call has the one unit")
		require.Equal(t, limiter.OK, b.Results[2].Status)
		require.False(t, b.Results[2].Allowed)
	})
}

// use makes a router route, list and coordinate by whatever it has been given.
func use(r *Router) {
	check(r, "foo")
	check(r, "bar")
	r.List()
	time.Sleep(2 * idlePause)
}

func FuzzQuestion(f *testing.F) {
	moving := halves()
	moving.Map.Version, moving.Map.Moves, moving.Map.Move = 2, 1, &move{slots.Range{From: 0, To: 9}, 1, 2}
	stray := halves()
	stray.Map.Version, stray.Map.Move = 2, &move{slots.Range{From: 9, To: 0}, 7, 8}
	for kind := range askDrain + 2 {
		f.Add(encode(&question{Kind: kind, Data: []byte("bar"), Note: moving, Name: "s2", Slots: slots.Part(0, 4), Count: 5}))
		f.Add(encode(&question{Kind: kind, Note: stray, Slots: slots.Range{From: 60000, To: 3}, Cursor: -7, Count: -1}))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		withKeeper(t, halves().encode(), dyingShard{}, func(t *testing.T, r *Router) {
			_, err := decode[answer](r.handle(data))
			require.NoError(t, err)
			use(r)
		})
	})
}

func FuzzNote(f *testing.F) {
	f.Add(halves().encode())
	f.Add([]byte(`{"self":1,"map":{"shards":[{"id":1,"cluster":"c1","slots":[{"From":0,"To":16384}],"leaving":true}]}}`))
	f.Add([]byte(`{"self":1,"map":{"shards":[{"id":1,"cluster":"c1"}],"move":{"from":5,"to":6}}}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		if n := noteOf(&engine.Ownership{Note: data}); n != nil {
			require.Equal(t, n.encode(), noteOf(&engine.Ownership{Note: n.encode()}).encode())
		}
		if len(data) <= engine.MaxNoteBytes {
			withKeeper(t, data, dyingShard{}, func(_ *testing.T, r *Router) { use(r) })
		}
	})
}
