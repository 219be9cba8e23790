package policy

import (
	"sync/atomic"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/prefetch"
	"github.com/limitkv/limitkv/internal/wire"
)

// BatchKeys is the most keys that are looked up together.
const BatchKeys = 64

// CustomLimit is the only limit of a key's policy, with the figures and date of the key's assignment.
type CustomLimit struct {
	// Key is the key's index.
	Key int
	Limit
}

// PlainPolicies looks up at most BatchKeys keys together, which is much faster than a Plan for each.
// It sets policies[i] if the nearest assignment of key i is plain, and otherwise sets nil. A plain
// assignment lasts, and no temporary one hides it. It has overrides or a date only if its policy has one
// limit, and is then appended to custom.
func (c *Catalog) PlainPolicies(keys [][]byte, now limiter.Micros, policies []*Policy, custom []CustomLimit) []CustomLimit {
	var values [BatchKeys][]byte
	index, before := c.policies.Load(), len(custom)
	c.assignments.getAll(keys, &values)
	var lastID policyID
	var plan Plan
	for i, value := range values[:len(keys)] {
		if len(value) == 0 {
			value = c.assignments.findLongestMatch(keys[i])
		}
		if id := readPermanent(value, now, &plan); id != lastID {
			lastID, plan.Policy = id, index.byID[id]
		}
		if policies[i] = plan.Policy; plan.Policy == nil || !plan.Customized() {
			continue
		}
		custom = append(custom, CustomLimit{Key: i})
		if !plan.setOnlyLimit(&custom[len(custom)-1].Limit) {
			policies[i], custom = nil, custom[:len(custom)-1]
		}
	}
	// An assignment and a policy from different moments may not fit together.
	if c.policies.Load() != index {
		clear(policies[:len(keys)])
		return custom[:before]
	}
	return custom
}

// setOnlyLimit reports false unless the plan has one limit, and that is sound. In a mirror that is
// being copied, a policy may not suit an assignment's figures yet.
func (p *Plan) setOnlyLimit(l *Limit) bool {
	if len(p.Policy.Limits) != 1 {
		return false
	}
	p.SetLimit(l, 0)
	return l.Burst == 0 || l.validateFigures() == nil
}

// Prefetch touches the memory that the first few ops will need to assign or unassign their keys.
// Among a million assignments, each would otherwise wait for its own cache misses.
func (c *Catalog) Prefetch(ops []limiter.Op) {
	keys := make([][]byte, 0, BatchKeys)
	for i := range min(len(ops), BatchKeys) {
		r := wire.NewReader(ops[i].Change)
		if verb, _ := readHeader(&r); ops[i].Kind == limiter.Configure && (verb == Assign || verb == Unassign) {
			keys = append(keys, r.Bytes(limiter.MaxKeyBytes))
		}
	}
	var s searches
	c.assignments.search(keys, &s)

	c.writing.Lock()
	defer c.writing.Unlock()
	ends := make([]*byte, 0, BatchKeys)
	for i, key := range keys {
		t := s.tables[i]
		ends = append(ends, t.lastByteOfBare(t.usedBytes, key))
	}
	prefetch.Lines(ends)
}

// getAll is get for several whole keys.
func (m *keyMap) getAll(keys [][]byte, values *[BatchKeys][]byte) {
	var s searches
	m.search(keys, &s)
	longEnds := make([]*byte, 0, BatchKeys)
	for i, key := range keys {
		if s.offsets[i] == 0 {
			continue
		}
		its, value := s.tables[i].record(s.offsets[i])
		if its.prefix || string(its.key) != string(key) {
			value = m.get(name{key: key}) // Another name has the same hash.
		}
		if values[i] = value; len(value) > bareValueBytes {
			longEnds = append(longEnds, &value[len(value)-1])
		}
	}
	prefetch.Lines(longEnds)
}

// searches has, for each of some keys, the first record with its hash, or an offset of 0.
type searches struct {
	tables  [BatchKeys]*table
	offsets [BatchKeys]uint32
}

// search follows the chain from shard to slot to record for all keys, one link at a time, and leaves
// the records in the cache. The loads of each short loop are independent, so the processor waits for
// their cache misses together.
func (m *keyMap) search(keys [][]byte, s *searches) {
	// Most searches end within so many slots of their home.
	const usualProbes = 3
	var (
		hashes [BatchKeys]uint64
		homes  [BatchKeys]int
		slots  [2 * BatchKeys]*uint64
		lines  [2 * BatchKeys]*byte
	)
	keys = keys[:min(len(keys), BatchKeys)] // This spares the loops their bounds checks.
	for i, key := range keys {
		hashes[i] = m.hash(name{key: key})
	}
	for i := range keys {
		t := m.shard(hashes[i]).Load()
		home := t.home(hashes[i])
		s.tables[i], homes[i] = t, home
		slots[2*i], slots[2*i+1] = &t.slots[home], &t.slots[min(home+usualProbes, len(t.slots)-1)]
	}
	for _, slot := range slots[:2*len(keys)] {
		atomic.LoadUint64(slot)
	}
	for i, key := range keys {
		t := s.tables[i]
		_, offset := t.probe(hashes[i], homes[i])
		s.offsets[i], lines[2*i], lines[2*i+1] = offset, &t.arena[offset], t.lastByteOfBare(int(offset), key)
	}
	prefetch.Lines(lines[:2*len(keys)])
}

// bareValueBytes is the usual length of an assignment without an end, a date or overrides.
const bareValueBytes = 4

// lastByteOfBare returns where a key's record at an offset would end, if its value had that length.
func (t *table) lastByteOfBare(offset int, key []byte) *byte {
	return &t.arena[min(offset+recordHeadBytes+len(key)+bareValueBytes, len(t.arena))-1]
}
