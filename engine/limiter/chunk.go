package limiter

import (
	"encoding/binary"
	"iter"
)

// chunkBytes is where a chunk is sealed. Every append copies the open chunk, and
// every sealed one costs a tree node; at this size both are small.
const chunkBytes = 160

// chunk is a short run of log entries in order of expiry. Calls made in the same
// microsecond share an entry, so expiries strictly increase.
//
// An entry is varint(gap<<1 | long), where gap is the time since the entry before.
// If long is set, varint(cost) and varint(calls) follow; otherwise both are 1.
type chunk struct {
	// from is what the first gap counts from, and to is the last expiry.
	from, to Micros
	amount   amount
	// data is never written to once a chunk holds it.
	data []byte
}

// decodeEntry decodes the entry at the start of data.
func decodeEntry(data []byte) (gap Micros, l amount, size int) {
	head, size := binary.Uvarint(data)
	if head&1 == 0 {
		return Micros(head >> 1), amount{1, 1}, size
	}
	cost, n := binary.Uvarint(data[size:])
	calls, m := binary.Uvarint(data[size+n:])
	return Micros(head >> 1), amount{cost, calls}, size + n + m
}

func appendEntry(data []byte, gap Micros, l amount) []byte {
	if l == (amount{1, 1}) {
		return binary.AppendUvarint(data, uint64(gap)<<1)
	}
	data = binary.AppendUvarint(data, uint64(gap)<<1|1)
	return binary.AppendUvarint(binary.AppendUvarint(data, l.cost), l.entries)
}

// all yields each entry's expiry and amount.
func (c *chunk) all() iter.Seq2[Micros, amount] {
	return func(yield func(Micros, amount) bool) {
		expires := c.from
		for data := c.data; len(data) > 0; {
			gap, l, size := decodeEntry(data)
			expires, data = expires+gap, data[size:]
			if !yield(expires, l) {
				return
			}
		}
	}
}

// after returns the chunk without the entries that have expired at now.
func (c chunk) after(now Micros) chunk {
	if c.to <= now {
		return chunk{}
	}
	for {
		gap, l, size := decodeEntry(c.data)
		if c.from+gap > now {
			return c
		}
		c.from, c.amount, c.data = c.from+gap, c.amount.minus(l), c.data[size:]
	}
}

// with returns the chunk with l added at expires, which is not before c.to.
func (c chunk) with(expires Micros, l amount) chunk {
	if len(c.data) == 0 {
		c.from, c.to = expires, expires
	}
	c.amount = c.amount.plus(l)
	kept, gap := c.data, expires-c.to
	if gap == 0 {
		for rest := c.data; len(rest) > 0; {
			lastGap, last, size := decodeEntry(rest)
			if rest = rest[size:]; len(rest) == 0 {
				kept, gap, l = kept[:len(kept)-size], lastGap, l.plus(last)
			}
		}
	}
	var room [3 * binary.MaxVarintLen64]byte
	added := appendEntry(room[:0], gap, l)
	c.to, c.data = expires, append(append(make([]byte, 0, len(kept)+len(added)), kept...), added...)
	return c
}

// without returns the chunk with up to cost taken from the entry at expires.
func (c chunk) without(expires Micros, cost uint64) chunk {
	return c.reduced(func(at Micros, had uint64) uint64 {
		if at == expires {
			return had - min(cost, had)
		}
		return had
	})
}

// oldest returns the chunk with only the first cost units.
func (c chunk) oldest(cost uint64) chunk {
	return c.reduced(func(_ Micros, had uint64) uint64 {
		kept := min(cost, had)
		cost -= kept
		return kept
	})
}

// reduced returns the chunk with the cost that keep gives for each entry, and without those left with none.
func (c chunk) reduced(keep func(expires Micros, cost uint64) uint64) chunk {
	next := chunk{from: c.from, to: c.from, data: make([]byte, 0, len(c.data))}
	for at, l := range c.all() {
		l.cost = keep(at, l.cost)
		if l.cost > 0 {
			next.data = appendEntry(next.data, at-next.to, l)
			next.to, next.amount = at, next.amount.plus(l)
		}
	}
	if len(next.data) == 0 {
		return chunk{}
	}
	return next
}

// fitsAt returns the first expiry after which the chunk fits in room. It does not fit now.
func (c *chunk) fitsAt(room amount) Micros {
	if room.cost > 0 && room.entries > 0 {
		left := c.amount
		for expires, l := range c.all() {
			if left = left.minus(l); left.fits(room) {
				return expires
			}
		}
	}
	return c.to
}
