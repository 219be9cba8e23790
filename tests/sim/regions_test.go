package sim

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/clock"
	"github.com/limitkv/limitkv/service/region"
	"github.com/limitkv/limitkv/tests/workload"
)

// Here a world's cluster is home to three regions of one node each. Faults strike home, the oceans
// in between and the regions' nodes, and globalbound_test.go checks what all of them admitted.

const (
	// crossing is the least time that a message takes between a region and home, and half the most.
	crossing = 30 * time.Millisecond
	// regionFaultsPerWorld keeps the checker, which compares all pairs of calls, quick.
	regionFaultsPerWorld = 24
)

// homeFaults are those of the catalogue that home is struck with.
var homeFaults = []string{
	"kill leader", "kill follower", "kill all", "leader loses power", "partition leader", "partition all",
	"disk of leader stalls", "leader is short of CPU", "rolling restart",
}

// regionFault is a way to fail that needs a region.
type regionFault struct {
	name   string
	strike func(*outpost)
}

var regionFaults = []regionFault{
	{"partition from home", func(o *outpost) { o.requestsStuck.Store(true); o.repliesLost.Store(true) }},
	{"requests to home arrive late", func(o *outpost) { o.requestsStuck.Store(true) }},
	{"replies from home are lost", func(o *outpost) { o.repliesLost.Store(true) }},
	{"crash with blocks", func(o *outpost) { o.crash(); o.start() }},
	{"restart with blocks", func(o *outpost) { o.live.Load().stop(); o.start() }},
}

// sabotage breaks a promise that the bound rests on, to show that the checker notices.
type sabotage struct {
	// forge changes each result on its way from home.
	forge func(*limiter.Result)
	// slowdown is how many times too slowly the regions' clocks run, beyond 1.
	slowdown int64
}

// outpost is the machine of a region's node, and its ocean.
type outpost struct {
	world    *world
	id       string
	sabotage sabotage
	history  *globalHistory

	requestsStuck, repliesLost atomic.Bool
	live                       atomic.Pointer[regionProcess]
	// running has everything that must end before the world does.
	running sync.WaitGroup

	mu     sync.Mutex
	random *rand.Rand
}

// regionProcess is one run of a region's server. It has only GLOBAL limits, and so no node of its own.
type regionProcess struct {
	*outpost
	node *region.Node
	dead atomic.Bool
	// vouched is when the latest request that home has answered was sent, in Unix nanoseconds.
	vouched atomic.Int64

	// closed and the start of each of users are guarded by the outpost's mutex.
	closed bool
	users  sync.WaitGroup
}

// Wall and Elapsed implement clock.Source.
func (o *outpost) Wall() limiter.Micros { return limiter.Micros(time.Now().UnixMicro()) }
func (o *outpost) Elapsed() limiter.Micros {
	return o.Wall() / limiter.Micros(1+o.sabotage.slowdown)
}

func (o *outpost) draw(longest time.Duration) time.Duration {
	o.mu.Lock()
	defer o.mu.Unlock()
	return time.Duration(o.random.Int64N(int64(longest)))
}

func (o *outpost) start() {
	p := &regionProcess{outpost: o}
	var home []region.Upstream
	for _, m := range o.world.members {
		home = append(home, route{p, m})
	}
	p.node = region.New(region.Config{Home: home, Clock: clock.New(o), Timeout: o.world.requestTimeout, MaxBytes: 16 << 20})
	o.live.Store(p)
}

// crash loses all that the process would still send.
func (o *outpost) crash() {
	p := o.live.Load()
	p.dead.Store(true)
	o.running.Go(p.stop)
}

// stop is SIGTERM.
func (p *regionProcess) stop() {
	p.mu.Lock()
	p.closed = true
	p.mu.Unlock()
	p.users.Wait()
	p.node.Close()
}

// call makes one check, without waiting for it.
func (o *outpost) call(op limiter.Op) {
	p := o.live.Load()
	o.mu.Lock()
	defer o.mu.Unlock()
	if p.closed {
		return
	}
	p.users.Go(func() {
		began, b := time.Now(), engine.Batch{Ops: []limiter.Op{op}}
		p.node.Execute(&b)
		o.history.record(o.id, &op, &b.Results[0], began, time.Unix(0, p.vouched.Load()))
	})
}

// drive calls every limiter until ctx ends. Demand surges and dies away, so blocks are left over.
func (o *outpost) drive(ctx context.Context, random *rand.Rand, peak float64) {
	for _, l := range globalLimits {
		random := fork(random)
		o.running.Go(func() {
			for ctx.Err() == nil {
				perSecond, end := peak*workload.Pick(random, 0.02, 0.3, 1), time.Now().Add(time.Duration(random.Int64N(int64(2*time.Second))))
				for time.Now().Before(end) && ctx.Err() == nil {
					o.call(limiter.Op{Key: []byte(l.key), Rule: l.rule, Cost: 1 + random.Uint64N(3)})
					time.Sleep(time.Duration(random.ExpFloat64() / perSecond * float64(time.Second)))
				}
			}
		})
	}
}

// route is the way from a region's process to one of home's machines.
type route struct {
	from *regionProcess
	to   *machine
}

// Call implements region.Upstream. A request travels on after its sender has given up.
func (r route) Call(ctx context.Context, chain, ops []byte) ([]byte, error) {
	type reply struct {
		results []byte
		err     error
	}
	p, sent, replies := r.from, time.Now(), make(chan reply, 1)
	if p.dead.Load() {
		return nil, region.ErrNotExecuted
	}
	p.running.Go(func() {
		time.Sleep(crossing + p.draw(crossing))
		for p.requestsStuck.Load() {
			time.Sleep(10 * pollEvery)
		}
		answer := reply{err: errors.Join(errRefused, region.ErrNotExecuted)}
		r.to.use(func(home *process) {
			answer.results, answer.err = home.service.ExecuteForRegion(chain, ops)
			if home.dead.Load() {
				answer.err = errors.New("connection reset")
			}
		})
		time.Sleep(crossing + p.draw(crossing))
		if !p.repliesLost.Load() {
			replies <- answer
		}
	})
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case answer := <-replies:
		if answer.err != nil {
			return nil, answer.err
		}
		p.mu.Lock()
		defer p.mu.Unlock()
		p.vouched.Store(max(p.vouched.Load(), sent.UnixNano()))
		return p.sabotage.apply(answer.results), nil
	}
}

func (s sabotage) apply(reply []byte) []byte {
	if s.forge == nil {
		return reply
	}
	remark, encoded := reply[0], reply[1:]
	for count := 1; count <= len(encoded); count++ {
		if results := make([]limiter.Result, count); limiter.ReadResults(encoded, results) == nil {
			for i := range results {
				s.forge(&results[i])
			}
			return limiter.AppendResults([]byte{remark}, results)
		}
	}
	panic("a reply from home has no results")
}

// regionRun is the life of one home and its regions.
type regionRun struct {
	run
	sabotage sabotage
	history  globalHistory
}

func (r *regionRun) do(t *testing.T) error {
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(&r.log))
	var w *world
	leak := inBubble(t, func() {
		random := rand.New(rand.NewPCG(r.seed, 0))
		w = newWorld(random, workload.NewTally(nil))
		w.heal()
		ctx, stopCalls := context.WithCancel(context.Background())
		var outposts []*outpost
		for i, peak := range []float64{150, 50, 10} {
			o := &outpost{world: w, id: fmt.Sprint("r", i+1), sabotage: r.sabotage, history: &r.history, random: fork(random)}
			o.start()
			o.drive(ctx, random, peak)
			outposts = append(outposts, o)
		}
		// Each kind of fault has its turn, so a short run has them all.
		for i := 0; i < r.faults && w.err() == nil; i++ {
			r.play(w, outposts, int(r.seed)*r.faults+i)
		}
		stopCalls()
		for _, o := range outposts {
			o.live.Load().stop()
			o.running.Wait()
		}
		w.fail(w.insist(func() (err error) {
			w.members[0].use(func(p *process) { err = r.history.readCharges(p.node) })
			return err
		}))
		w.end()
	})
	if err := errors.Join(w.err(), leak, r.history.verify()); err != nil {
		return fmt.Errorf("seed %d: %w\n\nThe schedule:\n%s\n\nThe servers' log ends:\n%s", r.seed, err, strings.Join(r.schedule, "\n"), &r.log)
	}
	return nil
}

// play strikes with one fault, and half of the time with a region's fault on top. After the
// healing, every region must be served again.
func (r *regionRun) play(w *world, outposts []*outpost, turn int) {
	time.Sleep(2 * time.Second)
	strikeRegion := func(f regionFault) {
		o := outposts[w.random.IntN(2)*w.random.IntN(3)] // The busiest holds most blocks.
		r.note("%s: %s", o.id, f.name)
		r.tally.Add(workload.FaultsHeading, f.name)
		f.strike(o)
	}
	if turn %= len(regionFaults) + len(homeFaults); turn < len(regionFaults) {
		strikeRegion(regionFaults[turn])
	} else {
		k := catalogue[slices.IndexFunc(catalogue, func(k kind) bool { return k.name == homeFaults[turn-len(regionFaults)] })]
		r.note("home: %s", k.name)
		r.tally.Add(workload.FaultsHeading, "home: "+k.name)
		k.strike(w, w.cast())
	}
	if workload.Pick(w.random, false, true) {
		time.Sleep(w.upTo(shortestFault / 2))
		strikeRegion(workload.Pick(w.random, regionFaults...))
	}
	time.Sleep(shortestFault + w.upTo(2*time.Second))

	r.note("heal")
	w.heal()
	for _, o := range outposts {
		o.requestsStuck.Store(false)
		o.repliesLost.Store(false)
	}
	healed := time.Now()
	for _, o := range outposts {
		w.require(fmt.Errorf("%w from %s after the healing", errNoService, o.id), func() bool { return r.history.servedSince(o.id, healed) })
	}
}

func TestSimulatedRegions(t *testing.T) {
	goal := *faultCount
	switch {
	case goal > 0:
	case testing.Short():
		t.Skip("package region has quicker tests")
	default:
		goal = len(regionFaults) + len(homeFaults)
	}
	total, seed := workload.NewTally(nil), *firstSeed
	for ; goal > 0; goal, seed = goal-regionFaultsPerWorld, seed+1 {
		tally := workload.NewTally(total)
		r := regionRun{run: run{seed: seed, faults: min(goal, regionFaultsPerWorld), tally: tally}, history: globalHistory{tally: tally}}
		require.NoError(t, r.do(t), "go test ./tests/sim -run SimulatedRegions -seed %d -faults %d", seed, r.faults)
	}
	t.Logf("seeds %d to %d: %d faults %v, and calls %v", *firstSeed, seed-1, total.Total(workload.FaultsHeading), total.Under(workload.FaultsHeading), total.Under(globalHeading))
	for _, outcome := range []string{admittedAtOnce, admittedByHome, deniedAtOnce, deniedByHome, notDecided} {
		require.Positive(t, total.Under(globalHeading)[outcome], "no call was %s", outcome)
	}
}
