package region

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/background"
	"github.com/limitkv/limitkv/internal/wire"
	"github.com/limitkv/limitkv/service"
)

// Upstream is one of home's addresses.
type Upstream interface {
	// Call has the server there run service.Service.ExecuteForRegion. It returns by ctx's deadline.
	Call(ctx context.Context, chain, ops []byte) (results []byte, err error)
}

// ErrNotExecuted is wrapped by an Upstream's error if the server has certainly run no op.
var ErrNotExecuted = errors.New("nothing was executed")

// ErrWrongPassword is wrapped by an Upstream's error, beside ErrNotExecuted, if the server has refused this one's password.
var ErrWrongPassword = errors.New("home wants another password")

var (
	errNoQuorum  = errors.New("home has no quorum")
	errShardDown = errors.New("home works, but for the shard of these keys")
)

const (
	// maxRequests are under way at once. They are spread over a round trip, so a call waits for at
	// most this fraction of one before it is sent.
	maxRequests = 16
	// retryPause keeps a home that is down from being dialled in a tight loop.
	retryPause = 50 * time.Millisecond
	// identityBytes makes it unlikely that two servers ever draw the same identity.
	identityBytes = 12
	// refundKeep outlasts any delay of a request in the network, since a refund that is made twice
	// would admit too much. A charge that is made twice only wastes quota.
	refundKeep = 5 * limiter.Minute
)

// link batches the ops of concurrent callers into requests, and gets each request to home.
type link struct {
	upstreams []Upstream
	timeout   time.Duration
	// identity stands for this process in chains, and starts the IDs that it makes up.
	identity []byte
	group    *background.Group
	queue    chan *trip
	// requests has an element for each one that is under way.
	requests chan struct{}

	lastID atomic.Uint64
	// preferred grows by one when the upstream that it stands for fails.
	preferred atomic.Uint64
	// smoothed is the time that a request takes.
	smoothed atomic.Int64
	// down is set from a request that has failed for its whole timeout to the next that succeeds.
	// Meanwhile one request at a time tries home, and the other calls fail at once, so that
	// they do not hold up the regional calls on their connections.
	down atomic.Bool
	// refused is set while a wrong password is why home is down.
	refused atomic.Bool
	// failures counts the requests that have set down.
	failures atomic.Uint64
}

// trip is one caller's ops. It shares no memory with the caller, who may stop waiting.
type trip struct {
	ops        []byte
	resendable bool
	results    []limiter.Result
	// claimed is set by the link before it sends the ops, or by the caller to withdraw them.
	claimed atomic.Bool
	done    chan struct{}
}

func newLink(upstreams []Upstream, timeout time.Duration) *link {
	l := &link{
		upstreams: upstreams, timeout: timeout, identity: make([]byte, identityBytes), group: background.NewGroup(),
		queue: make(chan *trip, service.MaxRegionOps), requests: make(chan struct{}, maxRequests),
	}
	rand.Read(l.identity)
	l.preferred.Store(uint64(l.identity[0])) // The nodes of a region spread over those of home.
	l.group.Go(l.dispatch)
	return l
}

func (l *link) close() { l.group.Stop() }

func (l *link) roundTrip() limiter.Micros {
	return limiter.Micros(time.Duration(l.smoothed.Load()).Microseconds())
}

// patience returns a caller's context. It ends just after a request that is sent at once gives up,
// because the request knows better whether anything was charged.
func (l *link) patience() (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.Background(), l.timeout+l.timeout/16)
}

// giveID makes it harmless to send an op again. The ops of a call share one ID.
func (l *link) giveID(ops []limiter.Op) {
	id := binary.AppendUvarint(slices.Clip(l.identity), l.lastID.Add(1))
	for i := range ops {
		switch op := &ops[i]; {
		case len(op.ID) > 0 || onlyReads(op) || op.Kind == limiter.Clear:
		case op.Refund:
			op.ID, op.Keep = id, refundKeep
		default:
			// That leaves time to get a block, to use it, and to give back the rest.
			op.ID, op.Keep = id, 2*(limiter.Micros(l.timeout.Microseconds())+maxAge)
		}
	}
}

func onlyReads(op *limiter.Op) bool { return op.Kind == limiter.Peek || op.DryRun }

// resendable reports whether home would take a second copy of the ops for a repeat.
func (l *link) resendable(ops []limiter.Op) bool {
	for i := range ops {
		op := &ops[i]
		remembered := op.HasReceipt() && op.Keep >= limiter.Micros(l.timeout.Microseconds())
		if !remembered && !onlyReads(op) && op.Kind != limiter.Settle {
			return false
		}
	}
	return true
}

// excuseReads says of the ops that never charge that they have not.
func excuseReads(ops []limiter.Op, results []limiter.Result) {
	for i := range ops {
		if results[i].Status == limiter.Uncertain && onlyReads(&ops[i]) {
			results[i].Status = limiter.NoLeader
		}
	}
}

// send has home execute up to service.MaxRegionOps ops, in order, and returns their results.
func (l *link) send(ctx context.Context, ops []limiter.Op) []limiter.Result {
	var encoder limiter.Encoder
	t := &trip{ops: encoder.Append(nil, ops), resendable: l.resendable(ops), results: make([]limiter.Result, len(ops)), done: make(chan struct{})}
	if ctx.Err() == nil {
		select {
		case l.queue <- t:
		case <-ctx.Done():
		}
	}
	var results []limiter.Result
	select {
	case <-t.done:
		results = t.results
	case <-ctx.Done():
		results = make([]limiter.Result, len(ops))
		withdrawn := t.claimed.CompareAndSwap(false, true)
		if withdrawn {
			limiter.Fail(results, l.unreached())
		} else {
			limiter.Fail(results, limiter.Uncertain)
		}
	}
	excuseReads(ops, results)
	return results
}

// unreached is the status of an op that home has certainly not run. A wrong password does not pass
// by itself, so clients must not take it for an outage that they may wait out or ignore.
func (l *link) unreached() limiter.Status {
	if l.refused.Load() {
		return limiter.UpstreamRefused
	}
	return limiter.NoLeader
}

// dispatch turns the queue into requests, until the link is closed.
func (l *link) dispatch() {
	var next *trip
	for {
		if next == nil {
			select {
			case next = <-l.queue:
			case <-l.group.Context().Done():
				return
			}
		}
		l.requests <- struct{}{}
		if l.down.Load() && len(l.requests) > 1 {
			<-l.requests
			limiter.Fail(next.results, l.unreached())
			close(next.done)
			next = nil
			continue
		}
		var trips []*trip
		trips, next = l.gather(next)
		l.group.Go(func() { l.request(trips) })
		// A shorter sleep would last longer than the trip that it saves.
		if gap := time.Duration(l.smoothed.Load()) / maxRequests; gap >= time.Millisecond {
			l.group.Sleep(gap)
		}
	}
}

// gather claims first and the trips that are queued behind it, and returns the one that did not fit.
func (l *link) gather(first *trip) (trips []*trip, next *trip) {
	room := service.MaxRegionOps
	for next = first; len(next.results) <= room && next.resendable == first.resendable; {
		claimed := next.claimed.CompareAndSwap(false, true)
		if claimed {
			trips, room = append(trips, next), room-len(next.results)
		}
		select {
		case next = <-l.queue:
		default:
			return trips, nil
		}
	}
	return trips, next
}

func (l *link) request(trips []*trip) {
	var ops []byte
	var results []limiter.Result
	for _, t := range trips {
		ops, results = append(ops, t.ops...), append(results, t.results...)
	}
	if len(trips) > 0 {
		ctx, cancel := context.WithTimeout(l.group.Context(), l.timeout)
		defer cancel()
		l.exchange(ctx, l.identity, ops, trips[0].resendable, results)
	}
	<-l.requests
	for _, t := range trips {
		results = results[copy(t.results, results):]
		close(t.done)
	}
}

// exchange tries home's addresses in turn until one has decided the ops, or ctx, which has a deadline, ends.
func (l *link) exchange(ctx context.Context, chain, ops []byte, resendable bool, results []limiter.Result) {
	var cause error
	perhapsCharged := false
	for tries := 1; ; tries++ {
		err := l.attempt(ctx, chain, ops, resendable, results)
		if err == nil || errors.Is(err, errShardDown) {
			l.noteState(nil)
			break
		}
		cause = cmp.Or(cause, err) // The last try may only have run out of time.
		perhapsCharged = perhapsCharged || !errors.Is(err, ErrNotExecuted)
		limiter.Fail(results, limiter.NoLeader)
		mayRetry := resendable || !perhapsCharged
		if mayRetry && tries%len(l.upstreams) == 0 {
			select {
			case <-time.After(retryPause):
			case <-ctx.Done():
			}
		}
		// A connection's deadline can strike a moment before the context's own timer does.
		if deadline, _ := ctx.Deadline(); ctx.Err() != nil || !time.Now().Before(deadline) {
			l.noteState(cause)
			limiter.Fail(results, l.unreached())
			break
		}
		if !mayRetry {
			break
		}
	}
	// A refusal says that nothing was charged, which an earlier try may have made untrue.
	for i := range results {
		if perhapsCharged && results[i].Status != limiter.OK {
			results[i].Status = limiter.Uncertain
		}
	}
}

func (l *link) attempt(ctx context.Context, chain, ops []byte, resendable bool, results []limiter.Result) error {
	if resendable && len(l.upstreams) > 1 {
		// An address that has gone silent must leave time for another.
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, l.timeout/2)
		defer cancel()
	}
	preferred, began := l.preferred.Load(), time.Now()
	reply, err := l.upstreams[preferred%uint64(len(l.upstreams))].Call(ctx, chain, ops)
	if err == nil {
		err = readResults(reply, results)
	}
	if err != nil {
		l.preferred.CompareAndSwap(preferred, preferred+1)
		return err
	}
	took := int64(time.Since(began))
	if old := l.smoothed.Load(); old != 0 {
		took = old + (min(took, 2*old)-old)/4 // One slow reply is not to make all calls wait.
	}
	l.smoothed.Store(took)
	return nil
}

// readResults returns an error unless the server could decide some op.
func readResults(reply []byte, results []limiter.Result) error {
	r := wire.NewReader(reply)
	remark := r.Byte()
	if err := limiter.ReadResults(r.Rest(), results); err != nil {
		return err
	}
	err := fmt.Errorf("%w (%w)", errNoQuorum, ErrNotExecuted)
	if remark == service.OtherShardsWork {
		err = errShardDown
	}
	for i := range results {
		switch results[i].Status {
		case limiter.NoLeader:
		case limiter.Uncertain:
			err = errNoQuorum
		default:
			return nil
		}
	}
	return err
}

// noteState takes the outcome of a request that has had its time, and logs a change.
func (l *link) noteState(err error) {
	if err != nil {
		l.failures.Add(1)
	}
	l.refused.Store(errors.Is(err, ErrWrongPassword))
	wasDown := l.down.Swap(err != nil)
	if err != nil && !wasDown {
		slog.Error("home is out of reach, so GLOBAL limits fail", "error", err)
	} else if err == nil && wasDown {
		slog.Info("home answers again")
	}
}
