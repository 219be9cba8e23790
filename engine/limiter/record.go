package limiter

import (
	"encoding/binary"
	"math"
	"slices"

	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/wire"
)

// A saved record is a header (see header.go), a byte that says which of these follow,
// and then each of those in this order. All numbers are varints, and a debt is two of them.
const (
	hasWindow  = 1 << iota // end, current, previous
	hasBucket              // time, debt
	hasLog                 // for each entry cost, calls and time since the last; then 0
	hasPool                // for each lease cost, end and id; then 0
	hasLock                // end
	hasIDs                 // until, forgotten until, generation, refills
	hasReceipt             // expiry, generation, settled, cost, place, reply
	hasMore                // a varint that says which of the parts below follow; not in V1
)

const (
	hasDowngrade = 1 << iota // since, excess, the number of tiers, and for each debt and limit
	hasLowWater              // refunded, changed at, fastest, uneven, the number of marks, and for each since and low
	hasIDCount               // older, newer, older until
	hasTimed                 // refunded
	hasOrigin                // origin
)

// AppendRecord appends the record of a state that has been advanced to now and is not idle. Equal
// states give equal bytes, and a state that only V1's rules have touched gives a V1 record.
func (s *State) AppendRecord(dst, name []byte, now Micros) []byte {
	dst = AppendLimits(append(dst, name...), s.limit, s.capacity)
	flags := len(dst)
	dst = append(dst, 0)
	if w := s.window; w.current|w.previous != 0 {
		dst[flags] |= hasWindow
		dst = appendUints(dst, uint64(w.ends), w.current, w.previous)
	}
	if b := s.bucket; !b.debt.isZero() {
		dst[flags] |= hasBucket
		dst = appendUints(dst, uint64(b.at-now), b.debt.hi, b.debt.lo)
	}
	if !s.log.empty() {
		dst[flags] |= hasLog
		dst = appendLog(dst, &s.log, now)
	}
	if s.pool != nil {
		dst[flags] |= hasPool
		dst = appendPool(dst, s.pool, now)
	}
	if s.lockedUntil != 0 {
		dst[flags] |= hasLock
		dst = wire.AppendUint(dst, s.lockedUntil)
	}
	if ids := &s.ids; ids.any() {
		dst[flags] |= hasIDs
		dst = appendUints(dst, uint64(ids.until), uint64(ids.forgottenUntil), uint64(ids.generation), uint64(ids.refills))
	}
	if rc := s.receipt; rc != nil {
		dst[flags] |= hasReceipt
		dst = appendUints(dst, uint64(rc.expires), uint64(rc.generation), bit(rc.settled), rc.cost, uint64(rc.place))
		dst = appendResult(dst, new(rc.reply()))
	}
	more := bit(s.downgrade != nil)*hasDowngrade | bit(!s.lows.empty())*hasLowWater |
		bit(s.ids.older|s.ids.newer != 0)*hasIDCount | bit(s.receipt != nil && s.receipt.timed)*hasTimed |
		bit(s.receipt != nil && s.receipt.origin != 0)*hasOrigin
	if more != 0 {
		dst[flags] |= hasMore
		dst = s.appendMore(wire.AppendUint(dst, more), more)
	}
	return dst
}

func (s *State) appendMore(dst []byte, more uint64) []byte {
	if d := s.downgrade; more&hasDowngrade != 0 {
		dst = appendUints(dst, uint64(d.since), d.excess.hi, d.excess.lo, uint64(len(d.tiers)))
		for _, t := range d.tiers {
			dst = appendUints(dst, t.debt.hi, t.debt.lo, t.limit)
		}
	}
	if l := &s.lows; more&hasLowWater != 0 {
		dst = appendUints(dst, l.refunded, uint64(l.changedAt), l.fastest, l.uneven.hi, l.uneven.lo, uint64(l.count))
		for _, m := range l.marks[:l.count] {
			dst = appendUints(dst, uint64(m.since), m.low.hi, m.low.lo)
		}
	}
	if more&hasIDCount != 0 {
		dst = appendUints(dst, uint64(s.ids.older), uint64(s.ids.newer), uint64(s.ids.olderUntil))
	}
	if more&hasTimed != 0 {
		dst = wire.AppendUint(dst, s.receipt.refunded)
	}
	if more&hasOrigin != 0 {
		dst = append(dst, byte(s.receipt.origin))
	}
	return dst
}

// appendLog and appendPool make room once. Growing by steps would allocate five times a large record.
func appendLog(dst []byte, log *chargeLog, now Micros) []byte {
	size := 2 * binary.MaxVarintLen64
	for c := range log.chunks() {
		// A saved entry always has its cost and calls, which takes up to two bytes more.
		size += len(c.data) + 2*min(int(c.amount.entries), len(c.data)) + binary.MaxVarintLen64
	}
	dst = slices.Grow(dst, size)
	last := now
	for c := range log.chunks() {
		for expires, entry := range c.all() {
			if expires > now {
				dst, last = appendUints(dst, entry.cost, entry.entries, uint64(expires-last)), expires
			}
		}
	}
	return append(dst, 0)
}

func appendPool(dst []byte, p *pool, now Micros) []byte {
	size := 1
	for lease := range p.leases(now) {
		var room [3 * binary.MaxVarintLen64]byte
		size += len(appendUints(room[:0], lease.amount.cost, uint64(lease.to), uint64(len(lease.id)))) + len(lease.id)
	}
	dst = slices.Grow(dst, size)
	for lease := range p.leases(now) {
		dst = wire.AppendBytes(appendUints(dst, lease.amount.cost, uint64(lease.to)), lease.id)
	}
	return append(dst, 0)
}

func appendUints(dst []byte, numbers ...uint64) []byte {
	for _, n := range numbers {
		dst = wire.AppendUint(dst, n)
	}
	return dst
}

func bit(set bool) uint64 {
	if set {
		return 1
	}
	return 0
}

// ReadTime reads a time or a duration.
func ReadTime(r *wire.Reader) Micros { return Micros(r.Uint(uint64(MaxTime))) }

func readDebt(r *wire.Reader) uint128 { return uint128{r.Uint(maxUsage), r.Uint(math.MaxUint64)} }

func readUint32(r *wire.Reader) uint32 { return uint32(r.Uint(math.MaxUint32)) }

// ReadRecord decodes what AppendRecord wrote after the header h, at the time now.
func (s *State) ReadRecord(r *wire.Reader, h *Header, now Micros, version format.Version) {
	rule := &h.Rule
	*s = State{}
	s.limit, s.capacity = rule.Limit, rule.Capacity
	flags := r.Byte()
	if rule.validateName(h.Calendar != nil) != nil || rule.minVersion() > version || flags&^allowedFlags(h, version) != 0 {
		r.Fail()
		return
	}
	if flags&hasWindow != 0 {
		s.window = window{ReadTime(r), r.Uint(maxUsage), r.Uint(maxUsage * bit(rule.Algorithm == Sliding))}
	}
	if flags&hasBucket != 0 {
		s.bucket = bucket{now + ReadTime(r), readDebt(r)}
	}
	if flags&hasLog != 0 {
		readLog(r, &s.log, now)
	}
	if flags&hasPool != 0 {
		s.pool = readPool(r, now)
	}
	if flags&hasLock != 0 {
		s.lockedUntil = ReadTime(r)
	}
	if flags&hasIDs != 0 {
		s.ids = idSummary{until: ReadTime(r), forgottenUntil: ReadTime(r), generation: readUint32(r), refills: readUint32(r)}
	}
	if flags&hasReceipt != 0 {
		s.receipt = &receipt{expires: ReadTime(r), generation: readUint32(r), settled: r.Uint(1) == 1, cost: r.Uint(MaxCount), place: ReadTime(r)}
		s.receipt.setReply(new(readResult(r)))
	}
	if flags&hasMore != 0 {
		s.readMore(r, rule)
	}
}

// A packed receipt is a byte of these flags, then its place, limit, used and reset, and then the
// parts that the last two flags stand for, which most receipts do without.
const (
	packedSettled = 1 << iota
	packedTimed
	packedDenied
	// packedMillis says that the place is counted in milliseconds, which a KEEP nearly always is.
	packedMillis
	packedCost   // cost; otherwise it is 1
	packedRarely // origin, generation, cost not charged, refunded, wait
)

// AppendReceipt appends the state of an ID in fewer bytes than its record takes, for a store's own
// memory. It returns the ID's expiry, which is left out and which ExpandReceipt needs back.
func (s *State) AppendReceipt(dst []byte) (_ []byte, expires Micros) {
	rc := s.receipt
	flags := bit(rc.settled)*packedSettled | bit(rc.timed)*packedTimed | bit(rc.denied)*packedDenied | bit(rc.cost != 1)*packedCost |
		bit(uint64(rc.origin)|uint64(rc.generation)|s.limit|rc.refunded|uint64(rc.wait) != 0)*packedRarely
	// The place is near the expiry, if it is a time.
	place := rc.place - rc.expires
	if place%Millisecond == 0 {
		flags, place = flags|packedMillis, place/Millisecond
	}
	dst = binary.AppendVarint(append(dst, byte(flags)), int64(place))
	dst = appendUints(dst, rc.limit, rc.limit-rc.remaining, uint64(rc.reset))
	if flags&packedCost != 0 {
		dst = wire.AppendUint(dst, rc.cost)
	}
	if flags&packedRarely != 0 {
		dst = appendUints(dst, uint64(rc.origin), uint64(rc.generation), s.limit, rc.refunded, uint64(rc.wait-Never))
	}
	return dst, rc.expires
}

// ExpandReceipt is the inverse of AppendReceipt, into a state that is zero.
func (s *State) ExpandReceipt(data []byte, expires Micros) {
	flags := data[0]
	place, size := binary.Varint(data[1:])
	if flags&packedMillis != 0 {
		place *= int64(Millisecond)
	}
	r := wire.NewReader(data[1+size:])
	next := func() uint64 { return r.Uint(math.MaxUint64) }
	rc := &receipt{
		expires: expires, place: expires + Micros(place), cost: 1, limit: next(),
		settled: flags&packedSettled != 0, timed: flags&packedTimed != 0, denied: flags&packedDenied != 0,
	}
	s.receipt, rc.remaining, rc.reset = rc, rc.limit-next(), Micros(next())
	if flags&packedCost != 0 {
		rc.cost = next()
	}
	if flags&packedRarely != 0 {
		rc.origin, rc.generation, s.limit, rc.refunded, rc.wait = origin(next()), uint32(next()), next(), next(), Micros(next())+Never
	}
}

// allowedFlags returns what a record with this header can hold.
func allowedFlags(h *Header, version format.Version) byte {
	more := byte(bit(version >= format.V2)) * hasMore
	if h.ID != nil {
		return more | hasReceipt
	}
	return more | hasLock | hasIDs | [Algorithms]byte{hasWindow, hasWindow, hasLog, hasBucket, hasBucket, hasPool}[h.Rule.Algorithm]
}

func (s *State) readMore(r *wire.Reader, rule *Rule) {
	hasIDs, isToken := s.ids.until != 0, rule.Algorithm == Token
	allowed := bit(!s.bucket.debt.isZero())*hasDowngrade | bit(isToken && hasIDs)*hasLowWater |
		bit(hasIDs)*hasIDCount | bit(isToken && s.receipt != nil)*hasTimed | bit(s.receipt != nil)*hasOrigin
	more := r.Uint(allowed)
	if more&^allowed != 0 {
		r.Fail()
		return
	}
	if more&hasDowngrade != 0 {
		s.readDowngrade(r)
	}
	if l := &s.lows; more&hasLowWater != 0 {
		l.refunded, l.changedAt, l.fastest, l.uneven = r.Uint(math.MaxUint64), ReadTime(r), r.Uint(MaxCount), readDebt(r)
		l.count = int(r.Uint(maxMarks))
		for i := range l.count {
			l.marks[i] = mark{ReadTime(r), readDebt(r)}
		}
	}
	if more&hasIDCount != 0 {
		s.ids.older, s.ids.newer, s.ids.olderUntil = readUint32(r), readUint32(r), ReadTime(r)
	}
	if more&hasTimed != 0 {
		s.receipt.timed, s.receipt.refunded = true, r.Uint(math.MaxUint64)
	}
	if more&hasOrigin != 0 {
		s.receipt.origin = origin(r.Uint(uint64(adjustedDown)))
	}
}

func (s *State) readDowngrade(r *wire.Reader) {
	d := &downgrade{since: ReadTime(r), excess: readDebt(r), tiers: make([]tier, r.Uint(maxTiers))}
	sound := d.since <= s.bucket.at
	for i := range d.tiers {
		d.tiers[i] = tier{readDebt(r), r.Uint(MaxCount)}
		sound = sound && d.tiers[i].limit > s.limit && d.tiers[i].debt.hi < maxUsage/maxTiers
	}
	// The tiers are part of the debt, and some of them is left.
	left := d.total().minus(d.repaid(s.limit, s.bucket.at))
	if !sound || left.isZero() || s.bucket.debt.less(left) {
		r.Fail()
		return
	}
	s.downgrade = d
}

func readLog(r *wire.Reader, log *chargeLog, expires Micros) {
	room := amount{maxUsage, math.MaxUint32}
	for cost := r.Uint(room.cost); cost != 0; cost = r.Uint(room.cost) {
		entry := amount{cost, r.Uint(room.entries)}
		expires += Micros(r.Uint(uint64(MaxTime - min(expires, MaxTime))))
		log.addEntry(expires, entry)
		room = room.minus(entry)
	}
}

func readPool(r *wire.Reader, now Micros) (p *pool) {
	for cost := r.Uint(MaxCount); cost != 0; cost = r.Uint(MaxCount) {
		ends, id := ReadTime(r), r.Bytes(MaxIDBytes)
		if ends <= now {
			r.Fail()
			break
		}
		p, _ = p.without(id, now)
		p = p.with(id, cost, ends, now)
	}
	return p
}
