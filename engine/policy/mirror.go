package policy

import (
	"bytes"
	"hash/maphash"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/wire"
)

// With several shards, one catalog (the source) accepts changes and the others mirror it. A mirror
// normally requests the changes after its revision, which every replica of the source retains. If
// they have been evicted, the mirror resynchronizes one page at a time:
//
//  1. It records the source's revision.
//  2. It sends its own assignments and bans, and applies the source's ListRemovals.
//  3. It applies those entries of the source's pages that differ from its own.
//  4. It repeats step 2 for its policies, which no assignment refers to any longer.
//  5. It replays the changes after the revision of step 1.
//
// The pages come from different revisions. Step 5 corrects that, because each change sets or removes
// an entry regardless of the entry's previous value. For the same reason a mirror can abandon or
// restart any step. An entry is a policy, an assignment or a ban, encoded as the change that creates it.

// maxHistoryBytes is about 100,000 changes with typical keys.
const maxHistoryBytes = 8 << 20

// history has the latest changes that one replica has applied. It is not part of a snapshot.
// Catalog.writing guards it.
type history struct {
	// catalogID identifies the catalog, because a page cursor is valid only for the catalog that returned it.
	catalogID uint64
	// records ends with the change that produced the catalog's revision.
	records   []historyRecord
	sizeBytes int
	// changed is closed by the next add. It is nil while nobody waits.
	changed chan struct{}
}

type historyRecord struct {
	change    []byte
	appliedAt limiter.Micros
}

func (r *historyRecord) sizeBytes() int {
	const overheadBytes = 48
	return len(r.change) + overheadBytes
}

// encodeAt returns the change that has the same effect when it is applied at the time now.
func (r *historyRecord) encodeAt(now limiter.Micros) []byte {
	change, _ := Decode(r.change) // It was decoded when it was applied.
	elapsed := max(0, now-r.appliedAt)
	switch {
	case change.For == 0:
	case change.For > elapsed:
		change.For -= elapsed
	case change.Verb == Assign || change.Verb == Ban:
		return encodeRemoval(&change)
	}
	return change.Append(nil)
}

func (h *history) add(change []byte, appliedAt limiter.Micros) {
	record := historyRecord{bytes.Clone(change), appliedAt}
	h.records = append(h.records, record)
	h.sizeBytes += record.sizeBytes()
	for h.sizeBytes > maxHistoryBytes {
		h.sizeBytes -= h.records[0].sizeBytes()
		h.records[0] = historyRecord{}
		h.records = h.records[1:]
	}
	if h.changed != nil {
		close(h.changed)
		h.changed = nil
	}
}

// EnableHistory makes the catalog retain its latest changes from now on, and returns the catalog's ID.
func (c *Catalog) EnableHistory() (catalogID uint64) {
	c.writing.Lock()
	defer c.writing.Unlock()
	return c.ensureHistory().catalogID
}

// ensureHistory requires c.writing.
func (c *Catalog) ensureHistory() *history {
	if c.history == nil {
		c.history = &history{catalogID: rand.Uint64()}
	}
	return c.history
}

// WatchChanges returns a channel that is closed by the next change.
func (c *Catalog) WatchChanges() <-chan struct{} {
	c.writing.Lock()
	defer c.writing.Unlock()
	h := c.ensureHistory()
	if h.changed == nil {
		h.changed = make(chan struct{})
	}
	return h.changed
}

// ChangesAfter returns the changes that followed revision, until they total maxBytes, with their durations
// adjusted to the time now. retained is false if the history does not reach back to revision.
func (c *Catalog) ChangesAfter(revision uint64, maxBytes int, now limiter.Micros) (changes [][]byte, retained bool) {
	records, retained := c.copyHistory(revision, maxBytes)
	for i := range records {
		changes = append(changes, records[i].encodeAt(now))
	}
	return changes, retained
}

func (c *Catalog) copyHistory(revision uint64, maxBytes int) (_ []historyRecord, retained bool) {
	c.writing.Lock()
	defer c.writing.Unlock()
	records := c.ensureHistory().records
	if revision > c.Revision() || c.Revision()-revision > uint64(len(records)) {
		return nil, false
	}
	records = records[len(records)-int(c.Revision()-revision):]
	count := 0
	for sizeBytes := 0; count < len(records) && sizeBytes < maxBytes; count++ {
		sizeBytes += records[count].sizeBytes()
	}
	return slices.Clone(records[:count]), true
}

// Page is ScanEntries, except that the first page starts with the policies.
func (c *Catalog) Page(cursor, count int, now limiter.Micros) (entries [][]byte, next int) {
	entries, next = c.ScanEntries(cursor, count, now)
	if cursor == 0 {
		entries = append(c.ListPolicyEntries(), entries...)
	}
	return entries, next
}

// ScanEntries is Scan with encoded entries.
func (c *Catalog) ScanEntries(cursor, count int, now limiter.Micros) (entries [][]byte, next int) {
	next = c.Scan(cursor, count, now, func(entry *Change) { entries = append(entries, entry.Append(nil)) })
	return entries, next
}

// ListPolicyEntries returns the encoded policies.
func (c *Catalog) ListPolicyEntries() (entries [][]byte) {
	c.policies.Load().each(func(entry *Change) { entries = append(entries, entry.Append(nil)) })
	return entries
}

// lookUpEntry returns the catalog's entry that target would replace.
func (c *Catalog) lookUpEntry(target *Change, now limiter.Micros) (entry Change, found bool) {
	if target.Verb != Set {
		return c.findEntry(target, now)
	}
	if p := c.Policy([]byte(target.Policy.Name)); p != nil {
		return Change{Verb: Set, Policy: *p}, true
	}
	return Change{}, false
}

// DeleteUnchanged deletes from entries those that the catalog already has, and returns the remainder.
// Entries that expire always remain, because their durations are relative to different times.
func (c *Catalog) DeleteUnchanged(entries [][]byte, now limiter.Micros) [][]byte {
	var buffer []byte
	return slices.DeleteFunc(entries, func(data []byte) bool {
		target, err := decodeEntry(data)
		if err != nil || target.For != 0 {
			return false
		}
		own, found := c.lookUpEntry(&target, now)
		buffer = own.Append(buffer[:0])
		return found && bytes.Equal(buffer, data)
	})
}

// ListRemovals returns the changes that remove those of a mirror's entries which this catalog does not have.
// If its own entry expires, the changes replace the mirror's: the entry may expire before its page is read.
func (c *Catalog) ListRemovals(entries [][]byte, now limiter.Micros) (changes [][]byte, _ error) {
	for _, data := range entries {
		entry, err := decodeEntry(data)
		if err != nil {
			return nil, err
		}
		switch own, found := c.lookUpEntry(&entry, now); {
		case !found:
			changes = append(changes, encodeRemoval(&entry))
		case own.For != 0 && own.Policy.Name != entry.Policy.Name:
			// The mirror may not have the other policy yet.
			changes = append(changes, encodeRemoval(&entry))
		case own.For != 0:
			changes = append(changes, own.Append(nil))
		}
	}
	return changes, nil
}

// decodeEntry is Decode for the changes that create an entry.
func decodeEntry(data []byte) (Change, error) {
	entry, err := Decode(data)
	if err == nil && entry.Verb != Set && entry.Verb != Assign && entry.Verb != Ban {
		return Change{}, wire.ErrMalformed
	}
	return entry, err
}

// encodeRemoval returns the change that removes entry. It also identifies the entry, since it has no values.
func encodeRemoval(entry *Change) []byte {
	removal := Change{
		Verb: entry.Verb + 1, Policy: Policy{Name: entry.Policy.Name}, Key: entry.Key, Prefix: entry.Prefix, Network: entry.Network,
		Temporary: entry.Verb == Assign && entry.For != 0,
	}
	return removal.Append(nil)
}

// EntrySet has a 64-bit hash of each entry in a source's pages. It replaces Catalog.ListRemovals
// while the source runs a release without that request. The zero value is an empty set.
type EntrySet struct {
	hashes []uint64
	sorted bool
}

var entrySeed = maphash.MakeSeed()

func hashEntry(entry *Change) uint64 { return maphash.Bytes(entrySeed, encodeRemoval(entry)) }

// Add inserts the entries of a page. The mirror must also apply the page, because its entries may expire
// before they are read again.
func (s *EntrySet) Add(entries [][]byte) error {
	s.sorted = false
	for _, data := range entries {
		entry, err := decodeEntry(data)
		if err != nil {
			return err
		}
		s.hashes = append(s.hashes, hashEntry(&entry))
	}
	return nil
}

// ListRemovals returns the changes that remove those entries which are not in the set.
func (s *EntrySet) ListRemovals(entries [][]byte) (removals [][]byte, _ error) {
	if !s.sorted {
		slices.Sort(s.hashes)
		s.sorted = true
	}
	for _, data := range entries {
		entry, err := decodeEntry(data)
		if err != nil {
			return nil, err
		}
		if _, found := slices.BinarySearch(s.hashes, hashEntry(&entry)); !found {
			removals = append(removals, encodeRemoval(&entry))
		}
	}
	return removals, nil
}

// Mirror wraps a change of the source catalog, or none, for Apply on a mirror, whose revision then
// is the given one. term is that of the Raft leader that copies: a mirror rejects earlier ones. It
// also rejects a change whose revision is neither its own, as a page's is, nor the next.
func Mirror(term, revision uint64, change []byte) []byte {
	return append(wire.AppendUint(wire.AppendUint([]byte{byte(mirror)}, term), revision), change...)
}

// Mirrors reports whether the catalog copies another, and so takes no changes of its own.
func (c *Catalog) Mirrors() bool { return c.mirrorTerm.Load() != 0 }

// StopMirroring is for a catalog that is restored into a new cluster, whose terms start again.
func (c *Catalog) StopMirroring() { c.mirrorTerm.Store(0) }

// applyMirrored applies a change without validating it against the catalog: the source has done that.
func (c *Catalog) applyMirrored(data []byte, now limiter.Micros) (ok bool) {
	r := wire.NewReader(data[1:])
	term, revision := r.Uint(math.MaxUint64), r.Uint(maxRevision)
	if r.Err() != nil || term < c.mirrorTerm.Load() {
		return false
	}
	if r.Len() > 0 {
		change, err := Decode(r.Rest())
		// A late copy of an old change would undo newer ones, and nothing would ever repair that.
		if err != nil || revision != c.Revision() && revision != c.Revision()+1 {
			return false
		}
		if change.Verb != Assign || c.Policy([]byte(change.Policy.Name)) != nil {
			c.apply(&change, now)
		}
	}
	c.mirrorTerm.Store(term)
	c.revision.Store(revision)
	return true
}
