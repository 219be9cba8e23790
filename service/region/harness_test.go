package region_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/clock"
	"github.com/limitkv/limitkv/internal/memory"
	_ "github.com/limitkv/limitkv/internal/onethread"
	"github.com/limitkv/limitkv/internal/wire"
	"github.com/limitkv/limitkv/service"
	"github.com/limitkv/limitkv/service/region"
	"github.com/limitkv/limitkv/service/standalone"
)

// All tests but the fuzzer run on the virtual time of testing/synctest, which starts at a midnight.

const (
	roundTrip = 80 * time.Millisecond
	timeout   = 2 * time.Second
)

type virtualTime struct{}

func (virtualTime) Wall() limiter.Micros    { return limiter.Micros(time.Now().UnixMicro()) }
func (virtualTime) Elapsed() limiter.Micros { return limiter.Micros(time.Now().UnixMicro()) }

// server is a single node in memory, with or without an upstream.
type server struct {
	*service.Service
	node service.Node
	stop func()
}

func newServer(t testing.TB, maxBytes uint64, home ...region.Upstream) *server {
	steady, gauge := clock.New(virtualTime{}), &memory.Gauge{}
	local, err := standalone.Open(standalone.Config{Clock: steady, Memory: gauge})
	require.NoError(t, err)
	s := &server{node: local, stop: func() {}}
	if len(home) > 0 {
		node := region.New(region.Config{Node: local, Home: home, Clock: steady, Timeout: timeout, MaxBytes: maxBytes})
		s.node, s.stop = node, sync.OnceFunc(node.Close)
	}
	s.Service = service.New(service.Config{Node: s.node, Clock: steady, Memory: gauge})
	t.Cleanup(func() {
		s.Close()
		s.stop()
		require.NoError(t, local.Close())
	})
	return s
}

func newHome(t testing.TB) *server { return newServer(t, 0) }

func newRegion(t testing.TB, home ...region.Upstream) *server { return newServer(t, 64<<20, home...) }

// do executes ops as one batch.
func (s *server) do(ops ...limiter.Op) []limiter.Result {
	b := engine.Batch{Ops: ops}
	s.node.Execute(&b)
	return b.Results
}

func (s *server) one(op limiter.Op) limiter.Result { return s.do(op)[0] }

// used returns what has been charged to the limiter of a check.
func (s *server) used(op limiter.Op) int {
	result := s.one(limiter.Op{Kind: limiter.Peek, Key: op.Key, Rule: op.Rule, Cost: 1})
	return int(result.Limit - result.Remaining)
}

func check(algorithm limiter.Algorithm, limit uint64, window limiter.Micros) limiter.Op {
	return limiter.Op{Key: []byte("k"), Cost: 1, Rule: limiter.Rule{Algorithm: algorithm, Variant: limiter.Global, Limit: limit, Capacity: limit, Window: window}}
}

// with returns an op after a change.
func with(op limiter.Op, change func(*limiter.Op)) limiter.Op {
	change(&op)
	return op
}

func withID(op limiter.Op, id string) limiter.Op {
	op.ID, op.Keep = []byte(id), 30*limiter.Second
	return op
}

func regional(op limiter.Op) limiter.Op {
	op.Rule.Variant &^= limiter.Global
	return op
}

func group(ops ...limiter.Op) []limiter.Op {
	for i := range ops {
		ops[i].More = i < len(ops)-1
	}
	return ops
}

// ocean is an Upstream that is a round trip away.
type ocean struct {
	home          *server
	requests, ops atomic.Int64
	// refuses makes it a closed port, and losesReplies a connection that goes silent after the request.
	refuses, losesReplies atomic.Bool
}

func (o *ocean) Call(ctx context.Context, chain, ops []byte) ([]byte, error) {
	if o.refuses.Load() {
		return nil, errors.Join(errors.New("connection refused"), region.ErrNotExecuted)
	}
	o.requests.Add(1)
	var decoder limiter.Decoder
	for r := wire.NewReader(ops); r.Len() > 0; {
		o.ops.Add(int64(len(decoder.Group(&r, nil))))
	}
	time.Sleep(roundTrip / 2)
	results, err := o.home.ExecuteForRegion(chain, ops)
	if o.losesReplies.Load() {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	time.Sleep(roundTrip / 2)
	return results, err
}

// pair returns a home, and a region across an ocean.
func pair(t testing.TB) (home, far *server, between *ocean) {
	between = &ocean{home: newHome(t)}
	return between.home, newRegion(t, between), between
}

// outcome is what one call saw.
type outcome struct {
	began, ended time.Time
	limiter.Result
}

type outcomes []outcome

func (all outcomes) count(matches func(outcome) bool) (n int) {
	for _, o := range all {
		if matches(o) {
			n++
		}
	}
	return n
}

func (all outcomes) share(matches func(outcome) bool) float64 {
	return float64(all.count(matches)) / float64(len(all))
}

func allowed(o outcome) bool { return o.Allowed }
func failed(o outcome) bool  { return o.Status != limiter.OK }
func instant(o outcome) bool { return o.ended.Equal(o.began) }

// load makes calls at random times, so many a second, none of which waits for an earlier one.
func (s *server) load(seed uint64, perSecond float64, lasts time.Duration, call func(n int) []limiter.Op) outcomes {
	random, end := rand.New(rand.NewPCG(seed, 0)), time.Now().Add(lasts)
	var all outcomes
	var mu sync.Mutex
	var running sync.WaitGroup
	for n := 0; time.Now().Before(end); n++ {
		ops := call(n)
		running.Go(func() {
			began, results, size := time.Now(), s.do(ops...), limiter.GroupLen(ops)
			mu.Lock()
			defer mu.Unlock()
			all = append(all, outcome{began, time.Now(), limiter.Verdict(ops[:size], results[:size])})
		})
		time.Sleep(time.Duration(random.ExpFloat64() / perSecond * float64(time.Second)))
	}
	running.Wait()
	return all
}

func always(ops ...limiter.Op) func(int) []limiter.Op {
	return func(int) []limiter.Op { return ops }
}

// warm makes a call's limiters busy, and returns how many calls that allowed.
func (s *server) warm(ops ...limiter.Op) int {
	return s.load(1, 200, time.Second, always(ops...)).count(allowed)
}

// waited returns how long some work took.
func waited(work func()) time.Duration {
	began := time.Now()
	work()
	return time.Since(began)
}
