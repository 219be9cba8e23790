package workload

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// reconnectPause keeps a client of a node that is down from spinning.
const reconnectPause = 50 * time.Millisecond

// Load is clients on any number of nodes, and what they have seen. Only one goroutine may call
// its methods.
type Load struct {
	Tally *Tally

	random  *rand.Rand
	origin  time.Time
	groups  *groups
	windows *windows
	clients []*client

	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup
	paused  atomic.Bool
}

// client is a caller with a seed of its own.
type client struct {
	caller Caller
	node   string
	number int
	origin time.Time
	random *rand.Rand
	// disconnected is set if its last call did not reach a running node.
	disconnected bool
	// charged is when the last charge that it got was sent.
	charged atomic.Int64
}

func (c *client) send(calls ...Call) []Reply {
	sent := time.Since(c.origin)
	replies := c.caller(calls)
	returned := time.Since(c.origin)
	for i := range replies {
		r := &replies[i]
		r.sent, r.returned = sent, returned
		if r.Outcome == Unknown {
			r.returned = never
		}
		c.disconnected = r.Cause == NodeDown || r.Cause == BrokenConnection
	}
	return replies
}

// NewLoad returns a load with no clients yet. Its keys are its own.
func NewLoad(random *rand.Rand, tally *Tally) *Load {
	prefix := fmt.Sprintf("%08x-", random.Uint32())
	l := &Load{
		Tally: tally, random: random, origin: time.Now(), groups: &groups{prefix: prefix, tally: tally},
		windows: &windows{prefix: prefix, tally: tally, histories: map[meter][]Reply{}, allowances: map[string]Allowance{}},
	}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	return l
}

// UsesQuotas makes the clients also send RL.ADJUST, RL.CLEAR and PARTIAL, and go by the Policies,
// which the servers must have. Call it before AddClients.
func (l *Load) UsesQuotas() { l.groups.quotas = true }

// Covered returns an error until the clients have seen every command answered, and every verdict.
func (l *Load) Covered() error { return l.Tally.covered(l.groups.quotas) }

// AddClients starts four clients of a node, each with a connection of its own. The busiest pause
// for meanPause between their calls.
func (l *Load) AddClients(node string, meanPause time.Duration, connect func() Caller) {
	l.start(node, connect(), l.groups.step, meanPause)
	l.start(node, connect(), l.groups.step, meanPause)
	// The slow client is often idle when its node freezes, and calls on its open connection
	// after another has taken over. A deposed leader wakes up to that call.
	l.start(node, connect(), l.groups.step, 400*time.Millisecond)
	l.start(node, connect(), l.windows.step, meanPause*5/3)
}

func (l *Load) newClient(node string, caller Caller) *client {
	c := &client{caller: caller, node: node, number: len(l.clients), origin: l.origin, random: rand.New(rand.NewPCG(l.random.Uint64(), 0))}
	l.clients = append(l.clients, c)
	return c
}

func (l *Load) start(node string, caller Caller, step func(*client), meanPause time.Duration) {
	c := l.newClient(node, caller)
	l.running.Go(func() {
		for l.ctx.Err() == nil {
			if !l.paused.Load() {
				step(c)
			}
			pause := time.Duration(c.random.Int64N(int64(2 * meanPause)))
			if c.disconnected {
				pause += reconnectPause
			}
			time.Sleep(pause)
		}
	})
}

// Pause keeps the clients from starting calls, until resume is called.
func (l *Load) Pause() (resume func()) {
	l.paused.Store(true)
	return func() { l.paused.Store(false) }
}

// Stop ends the clients and waits for them.
func (l *Load) Stop() {
	l.cancel()
	l.running.Wait()
}

// ChargedSince reports whether one of the nodes has granted a charge that was sent after a time.
func (l *Load) ChargedSince(since time.Time, nodes ...string) bool {
	return slices.ContainsFunc(l.clients, func(c *client) bool {
		return c.charged.Load() > int64(since.Sub(l.origin)) && slices.Contains(nodes, c.node)
	})
}

// RotateWindows moves the short windows on to new keys. An unknown outcome excuses a unit of
// quota for good, so old keys would prove less and less.
func (l *Load) RotateWindows() { l.windows.rotate() }

// Allow tells the checker what may have happened to the present keys of the short windows.
func (l *Load) Allow(a Allowance) { l.windows.allow(a) }

// Audit reads back every key of the linearizable history, after Stop. insist repeats an attempt
// until it succeeds or it is time to give up.
func (l *Load) Audit(caller Caller, insist func(attempt func() error) error) error {
	return l.groups.audit(l.newClient("", caller), insist)
}

// VerifyGroups checks the linearizable history, after Stop. It draws one that fails in dir.
func (l *Load) VerifyGroups(dir string) error { return l.groups.verify(dir) }

// VerifyWindows checks the history of the short windows, after Stop.
func (l *Load) VerifyWindows() error { return l.windows.verify() }

// Verify runs both checkers, and also fails if the histories are too thin to prove anything.
func (l *Load) Verify(dir string) error {
	return errors.Join(l.VerifyGroups(dir), l.VerifyWindows(), l.Tally.Surprises(), l.Tally.enoughCalls())
}
