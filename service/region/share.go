package region

import (
	"crypto/sha256"
	"math"
	"slices"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/format"
)

const (
	// maxAge is the longest that a block is used, or a denial repeated, after home was asked.
	maxAge = limiter.Second
	// rateSpan is the time constant over which demand is averaged. A block is sized to last as long.
	rateSpan = maxAge / 2
	// busyCalls in a rateSpan make a limiter busy. With fewer, a block would save few trips.
	busyCalls = 10
	// leastCalls is how many calls the smallest block is for.
	leastCalls = 4
	// holdDivisor says what fraction of the remaining quota one node may hold, so that blocks shrink
	// to nothing towards the end of a quota and the last of it goes to whoever asks.
	holdDivisor = 4
	// leadSlack is for the jitter of a round trip, and for pauses of this process.
	leadSlack = 50 * limiter.Millisecond
)

// digest stands for a limiter, or for an ID on a limiter, in constant space.
type digest [16]byte

func digestOf(op *limiter.Op, id []byte) digest {
	var room [256]byte
	sum := sha256.Sum256(limiter.AppendName(room[:0], op.Key, &op.Rule, id, format.Latest))
	return digest(sum[:])
}

// share is this node's part in one of home's limiters, under one set of figures. Its times are
// the node's elapsed time.
type share struct {
	limit, capacity uint64
	// blocks are in order of expiry.
	blocks []*block
	denial denial
	// last is home's most recent answer.
	last answer
	// silent is set while home has not answered the most recent question.
	silent bool

	// calls and cost are demand, which decays with rateSpan, as it stood at countedAt.
	calls, cost float64
	countedAt   limiter.Micros

	// fetched is closed when the fetch that is under way ends. It is nil if there is none.
	fetched chan struct{}
	// wanted is the cost of the calls that have begun to wait since the last fetch was sent.
	wanted uint64
}

// block is quota that home has charged, for the calls that arrive before it expires.
type block struct {
	left    uint64
	expires limiter.Micros
	// endsWindow is set if it expires with its window, so that no other block could outlast it.
	endsWindow bool
}

// answer is a result, which home decided at some time between the two given.
type answer struct {
	limiter.Result
	asked, received limiter.Micros
}

// denial is repeated to calls that need at least cost, and arrive before until.
type denial struct {
	answer
	cost  uint64
	until limiter.Micros
}

func (d *denial) covers(cost uint64, arrived limiter.Micros) bool {
	return d.cost > 0 && cost >= d.cost && arrived < d.until
}

// outlastsMaxAge reports whether home would still deny when the denial may no longer be repeated.
func (d *denial) outlastsMaxAge() bool { return d.Wait == limiter.Never || d.Wait > maxAge }

// at returns the answer with its times counted from now. A wait that was not over stays above 0.
func (a *answer) at(now limiter.Micros) limiter.Result {
	result, passed := a.Result, max(0, now-a.received)
	result.Reset, result.Granted = max(0, result.Reset-passed), 0
	if result.Wait > 0 {
		result.Wait = max(1, result.Wait-passed)
	}
	return result
}

// hear takes in home's answer to an op that needed cost. A cost of 0 means that it had no verdict.
func (s *share) hear(a answer, cost uint64) {
	s.silent = a.Status != limiter.OK
	if s.silent || a.asked < s.last.asked {
		return
	}
	s.last = a
	switch d := &s.denial; {
	case !a.Allowed && cost > 0 && !d.covers(cost-1, a.asked):
		*d = denial{answer: a, cost: cost, until: a.asked + maxAge}
		if !d.outlastsMaxAge() {
			d.until = a.asked + a.Wait
		}
	case a.Remaining >= d.cost:
		d.cost = 0
	}
}

// count adds to the demand.
func (s *share) count(now limiter.Micros, calls, cost uint64) {
	if now > s.countedAt {
		decay := math.Exp(float64(s.countedAt-now) / float64(rateSpan))
		s.calls, s.cost, s.countedAt = s.calls*decay, s.cost*decay, now
	}
	s.calls, s.cost = s.calls+float64(calls), s.cost+float64(cost)
}

// held returns the quota that a call can use if it arrived at the given time.
func (s *share) held(arrived limiter.Micros) (held uint64) {
	for _, b := range s.blocks {
		if arrived < b.expires {
			held += b.left
		}
	}
	return held
}

// take uses up quota that is held, the oldest first.
func (s *share) take(cost uint64, arrived limiter.Micros) {
	for _, b := range s.blocks {
		if arrived < b.expires {
			taken := min(cost, b.left)
			b.left, cost = b.left-taken, cost-taken
		}
	}
}

func (s *share) drop(b *block) {
	s.blocks = slices.DeleteFunc(s.blocks, func(other *block) bool { return other == b })
}

// passing returns the result of a call that passes here. What the node holds counts as remaining.
func (s *share) passing(now limiter.Micros) limiter.Result {
	return limiter.Result{Allowed: true, Limit: s.last.Limit, Remaining: min(s.last.Remaining+s.held(now), s.last.Limit), Reset: s.last.at(now).Reset}
}

// suitsBlocks reports whether the limiter is busy, and slow enough to refill that one fetch at a
// time can get all of its quota.
func (s *share) suitsBlocks(r *limiter.Rule, roundTrip limiter.Micros) bool {
	slow := r.Calendar != nil || float64(r.Window)*float64(r.Capacity) >= 2*float64(roundTrip)*float64(r.Limit)
	// A lone caller who waits for home each time manages only one call in a round trip, and is busy too.
	loneCaller := float64(rateSpan) / float64(max(roundTrip, 1))
	return s.calls >= min(busyCalls, 1+loneCaller/2) && slow && !s.silent
}

// contended reports whether home has been denying of late. The calls that find no quota here then
// share one fetch, or a flood of them would go home each time that a denial expires.
func (s *share) contended(now limiter.Micros) bool {
	return s.denial.until != 0 && now < s.denial.until+maxAge
}

// ahead returns how much quota to fetch now, so that calls of this cost will not have to wait for it.
func (s *share) ahead(cost uint64, now, roundTrip limiter.Micros) uint64 {
	lead := leadTime(roundTrip)
	var lasting uint64
	for _, b := range s.blocks {
		if now+lead < b.expires || b.endsWindow && now < b.expires {
			lasting += b.left
		}
	}
	if roundTrip >= maxAge || float64(lasting) >= s.cost*float64(lead)/float64(rateSpan)+float64(cost*leastCalls/2) {
		return 0
	}
	held := s.held(now)
	allowance := (s.last.Remaining + held) / holdDivisor
	if allowance < held+leastCalls*cost {
		return 0
	}
	return min(max(uint64(min(s.cost, limiter.MaxCount)), leastCalls*cost), allowance-held)
}

// leadTime is how long before it is needed an answer is asked for.
func leadTime(roundTrip limiter.Micros) limiter.Micros { return 2*roundTrip + leadSlack }

// shareTable forgets the shares that have not been used for a generation. A generation is cut short
// when it has half of max, so a flood of new keys pushes out only those that are quieter still.
// The blocks of a share that is forgotten are given back as usual.
type shareTable struct {
	max      int
	new, old map[digest]*share
	began    limiter.Micros
}

func (t *shareTable) age(now limiter.Micros) {
	if now-t.began >= 2*maxAge || len(t.new) >= t.max/2 {
		t.new, t.old, t.began = nil, t.new, now
	}
}

// find returns nil unless there is a share with the rule's figures.
func (t *shareTable) find(name digest, r *limiter.Rule) *share {
	s := t.new[name]
	if s == nil {
		s = t.old[name]
	}
	if s == nil || s.limit != r.Limit || s.capacity != r.Capacity {
		return nil
	}
	return s
}

// use returns the limiter's share, which starts afresh if the figures have changed.
func (t *shareTable) use(name digest, r *limiter.Rule, now limiter.Micros) *share {
	s := t.find(name, r)
	if s == nil {
		s = &share{limit: r.Limit, capacity: r.Capacity}
	}
	if t.new[name] != s {
		t.age(now)
		if t.new == nil {
			t.new = map[digest]*share{}
		}
		t.new[name] = s
		delete(t.old, name)
	}
	return s
}

func (t *shareTable) forget(name digest) {
	delete(t.new, name)
	delete(t.old, name)
}
