package policy

import (
	"encoding/binary"
	"fmt"
	"hash/maphash"
	"iter"
	"math"
	"slices"
	"sync/atomic"

	"github.com/limitkv/limitkv/engine/limiter"
)

// keyMap maps keys and prefixes to short values. It has one writer at a time and any number of
// readers, who take no lock.
//
// Each shard is an open-addressed index into an arena that is only ever appended to. A write
// appends a record and then stores its offset in the slot, so a reader sees the old record or
// the new one, and neither changes again. A full shard is replaced by a copy of its current
// records. Each record names the one that it replaced, so a shard as it was at any moment can
// be read from its table and the length that its arena had then. That is all a snapshot takes.
type keyMap struct {
	seed   maphash.Seed
	shards [shardCount]atomic.Pointer[table]
	// prefixLengths has the distinct lengths of the prefixes, longest first. It is replaced, never changed.
	prefixLengths atomic.Pointer[[]int]
	// size counts the keys and prefixes that have a value, those that await the sweep included.
	size atomic.Int64

	// networkShapes has the distinct shapes of the CIDR entries in order of precedence, or is nil if there is no such
	// entry. It is replaced, never changed.
	networkShapes atomic.Pointer[[]networkShape]
	// subnets lists the networks that are longer than an IPv6 /64 (network.go). It is nil in that list's own map.
	subnets *keyMap
	// sizeBytes is the memory of the current tables.
	sizeBytes atomic.Int64

	// ends returns when a value, or a part of it, expires, or 0 if nothing in it does.
	ends func(value []byte) limiter.Micros
	// trim returns what is left of a value after that time. If trim is nil, nothing is.
	trim func(value []byte) []byte
	// onChange, if set, is called for each value that is added (delta 1) or removed (delta -1).
	onChange func(value []byte, delta int32)
	// prefixesByLength and networksByShape belong to the writer.
	prefixesByLength [limiter.MaxKeyBytes + 1]int32
	networksByShape  map[networkShape]int32
}

// neverExpires is the expiry of a permanent entry, where expiries are compared.
const neverExpires limiter.Micros = math.MaxInt64

// shardCount keeps the copying of a shard to some tens of microseconds at a million keys.
const shardCount = 1024

// name is a whole key, a prefix of keys, or a CIDR entry.
type name struct {
	key    []byte
	prefix bool
	// network is set, together with prefix, if key ends with an encodedNetwork.
	network bool
}

func (n name) equals(other name) bool {
	return n.prefix == other.prefix && n.network == other.network && string(n.key) == string(other.key)
}

func (n name) String() string {
	switch key, network := n.split(); {
	case network != nil:
		return fmt.Sprintf("prefix %.80q CIDR %s", key, network.decode())
	case n.prefix:
		return fmt.Sprintf("prefix %.80q", key)
	}
	return fmt.Sprintf("key %.80q", n.key)
}

// toChange returns a change whose scope is n. Its Key points into n.
func (n name) toChange(verb Verb) Change {
	key, network := n.split()
	return Change{Verb: verb, Key: key, Prefix: n.prefix, Network: network.decode()}
}

type table struct {
	// A slot is 0, or the high half of a hash above a record's offset. Once readers can reach
	// the table, slots are accessed atomically.
	slots []uint64
	arena []byte

	// The rest belongs to the writer.
	usedBytes, usedSlots int
	// liveRecords and liveBytes count the records that are neither replaced nor deletions.
	liveRecords, liveBytes int
	// firstEnd is the earliest end of any value, or 0.
	firstEnd limiter.Micros
}

// A record is the offset of the one it replaced (4 bytes), the key's length with the prefix
// and network flags (2), the value's length (2), the key and the value. An empty value is a deletion.
// Offset 0 is unused.
const (
	recordHeadBytes = 8
	prefixBit       = 1 << 15
	networkBit      = 1 << 14
)

func (t *table) record(offset uint32) (n name, value []byte) {
	data := t.arena[offset:]
	keyField, valueBytes := binary.LittleEndian.Uint16(data[4:]), int(binary.LittleEndian.Uint16(data[6:]))
	keyEnd := recordHeadBytes + int(keyField&(networkBit-1))
	return name{data[recordHeadBytes:keyEnd], keyField&prefixBit != 0, keyField&networkBit != 0}, data[keyEnd : keyEnd+valueBytes]
}

func recordBytes(n name, value []byte) int { return recordHeadBytes + len(n.key) + len(value) }

func (m *keyMap) hash(n name) uint64 {
	if n.prefix {
		return ^maphash.Bytes(m.seed, n.key)
	}
	return maphash.Bytes(m.seed, n.key)
}

func (m *keyMap) shard(hash uint64) *atomic.Pointer[table] { return &m.shards[hash%shardCount] }

func (t *table) home(hash uint64) int { return int((hash >> 32) * uint64(len(t.slots)) >> 32) }

// probe returns the first slot from a given one on that has the hash or is empty, and its offset.
func (t *table) probe(hash uint64, from int) (slot int, offset uint32) {
	for slot = from; ; slot++ {
		if slot == len(t.slots) {
			slot = 0
		}
		if content := atomic.LoadUint64(&t.slots[slot]); content == 0 || content>>32 == hash>>32 {
			return slot, uint32(content)
		}
	}
}

// find returns the slot and the offset of a name's record, or an empty slot and 0.
func (t *table) find(hash uint64, n name) (slot int, offset uint32) {
	for slot, offset = t.probe(hash, t.home(hash)); offset != 0; slot, offset = t.probe(hash, slot+1) {
		if its, _ := t.record(offset); its.equals(n) {
			break
		}
	}
	return slot, offset
}

// get returns a name's value, which is empty if it has none. It repeats find so that it decodes the record only once.
func (m *keyMap) get(n name) []byte {
	hash := m.hash(n)
	t := m.shard(hash).Load()
	for slot, offset := t.probe(hash, t.home(hash)); offset != 0; slot, offset = t.probe(hash, slot+1) {
		if its, value := t.record(offset); its.equals(n) {
			return value
		}
	}
	return nil
}

// getExpiry returns the time from which nothing of value is in force: 0 for no value, or neverExpires.
func (m *keyMap) getExpiry(value []byte) limiter.Micros {
	if ends := m.ends(value); len(value) == 0 || ends != 0 && (m.trim == nil || len(m.trim(value)) == 0) {
		return ends
	}
	return neverExpires
}

// matches yields the values that apply to a key: its own, then its networks' and then its prefixes', each from the longest.
func (m *keyMap) matches(key []byte) iter.Seq2[name, []byte] {
	return func(yield func(name, []byte) bool) {
		if value := m.get(name{key: key}); len(value) > 0 && !yield(name{key: key}, value) {
			return
		}
		if m.networkShapes.Load() != nil {
			var buffer [typicalNetworkMatches]entry
			for _, network := range m.appendNetworks(buffer[:0], key) {
				if !yield(network.name, network.value) {
					return
				}
			}
		}
		m.prefixes(key)(yield)
	}
}

func (m *keyMap) prefixes(key []byte) iter.Seq2[name, []byte] {
	return func(yield func(name, []byte) bool) {
		for _, length := range *m.prefixLengths.Load() {
			if length > len(key) {
				continue
			}
			prefix := name{key: key[:length], prefix: true}
			if value := m.get(prefix); len(value) > 0 && !yield(prefix, value) {
				return
			}
		}
	}
}

// findLongestMatch returns the value of a key's longest network or else of its longest prefix, or nil.
func (m *keyMap) findLongestMatch(key []byte) []byte {
	if m.networkShapes.Load() != nil {
		var buffer [typicalNetworkMatches]entry
		if networks := m.appendNetworks(buffer[:0], key); len(networks) > 0 {
			return networks[0].value
		}
	}
	for _, value := range m.prefixes(key) {
		return value
	}
	return nil
}

func newKeyMap(ends func([]byte) limiter.Micros) *keyMap {
	m := newEmptyKeyMap(ends)
	m.subnets = newEmptyKeyMap(banEnds) // A list starts with its expiry, as a ban does.
	return m
}

func newEmptyKeyMap(ends func([]byte) limiter.Micros) *keyMap {
	m := &keyMap{seed: maphash.MakeSeed(), ends: ends, networksByShape: map[networkShape]int32{}}
	m.prefixLengths.Store(new([]int))
	// All shards start with one table that has no room, so the first write replaces it.
	empty := &table{slots: make([]uint64, 1), arena: make([]byte, 1), usedBytes: 1}
	for shard := range m.shards {
		m.shards[shard].Store(empty)
	}
	m.sizeBytes.Store(shardCount * empty.getSizeBytes())
	return m
}

func (t *table) getSizeBytes() int64 { return int64(len(t.arena) + 8*len(t.slots)) }

// put sets a name's value, or with an empty one deletes it. Values that ended by the time
// horizon may be dropped on the way.
func (m *keyMap) put(n name, value []byte, horizon limiter.Micros) {
	hash, size := m.hash(n), recordBytes(n, value)
	t := m.shard(hash).Load()
	if t.usedBytes+size > len(t.arena) || 4*(t.usedSlots+1) > 3*len(t.slots) {
		t = m.rebuild(m.shard(hash), size, horizon)
	}
	slot, replaced := t.find(hash, n)
	var old []byte
	if replaced == 0 {
		t.usedSlots++
	} else {
		_, old = t.record(replaced)
	}
	// Readers must know a prefix's length for as long as they can find it.
	if len(value) > 0 {
		m.count(n, value, 1)
		t.liveRecords, t.liveBytes = t.liveRecords+1, t.liveBytes+size
		t.noteEnd(m.ends(value))
	}
	atomic.StoreUint64(&t.slots[slot], slotContent(hash, t.append(n, value, replaced)))
	if len(old) > 0 {
		m.count(n, old, -1)
		t.liveRecords, t.liveBytes = t.liveRecords-1, t.liveBytes-recordBytes(n, old)
	}
}

func slotContent(hash uint64, offset uint32) uint64 { return hash>>32<<32 | uint64(offset) }

func (t *table) append(n name, value []byte, replaced uint32) (offset uint32) {
	keyField := uint16(len(n.key))
	if n.prefix {
		keyField |= prefixBit
	}
	if n.network {
		keyField |= networkBit
	}
	offset = uint32(t.usedBytes)
	record := binary.LittleEndian.AppendUint32(t.arena[offset:offset], replaced)
	record = binary.LittleEndian.AppendUint16(binary.LittleEndian.AppendUint16(record, keyField), uint16(len(value)))
	t.usedBytes += len(append(append(record, n.key...), value...))
	return offset
}

func (t *table) noteEnd(ends limiter.Micros) {
	if ends != 0 && (t.firstEnd == 0 || ends < t.firstEnd) {
		t.firstEnd = ends
	}
}

// count notes that a name has gained or lost its value.
func (m *keyMap) count(n name, value []byte, change int32) {
	m.size.Add(int64(change))
	if m.onChange != nil {
		m.onChange(value, change)
	}
	if n.network {
		m.countNetwork(n, change)
		return
	}
	if !n.prefix {
		return
	}
	had := m.prefixesByLength[len(n.key)] > 0
	m.prefixesByLength[len(n.key)] += change
	if has := m.prefixesByLength[len(n.key)] > 0; has == had {
		return
	}
	var lengths []int
	for length, count := range slices.Backward(m.prefixesByLength[:]) {
		if count > 0 {
			lengths = append(lengths, length)
		}
	}
	m.prefixLengths.Store(&lengths)
}

// rebuild replaces a shard with a copy that has no replaced, deleted or ended records, and has
// room for half as much again and for a record of the given size.
func (m *keyMap) rebuild(shard *atomic.Pointer[table], room int, horizon limiter.Micros) *table {
	old := shard.Load()
	next := m.copyLive(old, room, horizon)
	if next.liveRecords < old.liveRecords {
		next = m.copyLive(next, room, horizon) // The first copy was sized for values that had ended.
	}
	shard.Store(next)
	m.sizeBytes.Add(next.getSizeBytes() - old.getSizeBytes())
	return next
}

// copyLive hashes no key and compares none: a slot has all of the hash that places it.
func (m *keyMap) copyLive(old *table, room int, horizon limiter.Micros) *table {
	const minSlots, minRecords = 8, 4
	next := &table{
		slots: make([]uint64, 2*old.liveRecords+minSlots),
		arena: make([]byte, 1+old.liveBytes+max(old.liveBytes/2, minRecords*room)), usedBytes: 1,
	}
	for _, content := range old.slots {
		if content == 0 {
			continue
		}
		n, value := old.record(uint32(content))
		if len(value) == 0 {
			continue
		}
		if old.firstEnd != 0 {
			if ends := m.ends(value); ends == 0 || ends > horizon {
				next.noteEnd(ends)
			} else {
				value = m.expire(n, value)
			}
			if len(value) == 0 {
				continue
			}
		}
		slot := next.home(content)
		for next.slots[slot] != 0 {
			if slot++; slot == len(next.slots) {
				slot = 0
			}
		}
		next.slots[slot] = slotContent(content, next.append(n, value, 0))
		next.usedSlots++
	}
	next.liveRecords, next.liveBytes = next.usedSlots, next.usedBytes-1
	return next
}

// expire removes the expired part of a value from the counts, and returns the rest.
func (m *keyMap) expire(n name, value []byte) (rest []byte) {
	if m.trim != nil {
		rest = m.trim(value)
	}
	if len(rest) > 0 {
		m.count(n, rest, 1)
	}
	m.count(n, value, -1)
	return rest
}

// sweep drops the values that ended by horizon, from the shards that have had one for a while. It also
// shrinks a shard in which deletions have left most of the arena unused.
func (m *keyMap) sweep(shard int, horizon limiter.Micros) {
	// sweepDelay keeps a shard whose values expire one after another from being copied for each.
	const sweepDelay = 30 * limiter.Second
	// slackBytes keeps a nearly empty shard from being copied for a few bytes.
	const slackBytes = 256
	t := m.shards[shard].Load()
	hasExpired := t.firstEnd != 0 && t.firstEnd+sweepDelay <= horizon
	if hasExpired || len(t.arena) > 2*t.liveBytes+slackBytes {
		m.rebuild(&m.shards[shard], 0, horizon)
	}
	if m.subnets != nil {
		m.subnets.sweep(shard, horizon)
	}
}

// tableView is a table as it was when so much of its arena was used.
type tableView struct {
	table *table
	used  int
}

// viewOf is for the writer. Anyone may then read the view.
func viewOf(t *table) tableView { return tableView{t, t.usedBytes} }

// all yields each name that had a value.
func (v tableView) all() iter.Seq2[name, []byte] {
	return func(yield func(name, []byte) bool) {
		for slot := range v.table.slots {
			offset := uint32(atomic.LoadUint64(&v.table.slots[slot]))
			for int(offset) >= v.used {
				offset = binary.LittleEndian.Uint32(v.table.arena[offset:])
			}
			if offset == 0 {
				continue
			}
			if n, value := v.table.record(offset); len(value) > 0 && !yield(n, value) {
				return
			}
		}
	}
}
