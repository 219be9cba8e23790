package policy

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine/limiter"
)

// mirrorFixture is a source that keeps changing, and a mirror that follows it as a shard's leader does.
type mirrorFixture struct {
	t              *testing.T
	random         *rand.Rand
	source, mirror *Catalog
	now            limiter.Micros
}

const mirrorKeyCount = 12

func (m *mirrorFixture) changeSource() {
	for range m.random.IntN(6) {
		name, label := fmt.Sprint("p", m.random.IntN(3)), fmt.Sprint("l", m.random.IntN(2))
		c := &Change{Verb: []Verb{Set, Delete, Assign, Assign, Unassign, Unassign, Ban, Unban}[m.random.IntN(8)], Policy: Policy{Name: name}}
		c.Key, c.Prefix = fmt.Append(nil, "k", m.random.IntN(mirrorKeyCount)), m.random.IntN(5) == 0
		switch special := m.random.IntN(3) == 0; {
		case c.Verb == Set:
			c = definition(name, label)
		case c.Verb == Unassign:
			c.Temporary = special
		case special && c.Verb != Unban:
			c.For = limiter.Micros(1+m.random.IntN(40)) * limiter.Second
		case c.Verb == Assign && m.random.IntN(2) == 0:
			c.Overrides = []Override{{Label: label, Count: 1 + m.random.Uint64N(9)}}
		}
		if c.HasKey() && c.Prefix && m.random.IntN(2) == 0 {
			c.Network, _ = ParseNetwork(fmt.Sprintf("198.51.%d.0/24", m.random.IntN(2)))
		}
		if c.Verb == Assign {
			c.KeepFrom = m.random.IntN(2) == 0
			c.InheritOverrides = c.For != 0 && m.random.IntN(2) == 0
		}
		m.source.Apply(c.Append(nil), m.now) // It rejects some.
	}
	m.now += limiter.Second
}

func (m *mirrorFixture) write(revision uint64, change []byte) {
	result, _ := m.mirror.Apply(Mirror(1, revision, change), m.now)
	require.Equal(m.t, limiter.OK, result.Status)
	// Lookups continue meanwhile, and must find a usable plan or none.
	var plan Plan
	if m.mirror.Plan(fmt.Append(nil, "k", m.random.IntN(mirrorKeyCount)), m.now, &plan) {
		var first Limit
		plan.SetLimit(&first, 0)
		require.Positive(m.t, first.Count)
	}
}

// resynchronize runs the steps in mirror.go, and stops after maxPageCount pages. With useEntrySet it
// finds removals as for a format 2 source.
func (m *mirrorFixture) resynchronize(maxPageCount int, useEntrySet bool) {
	const pageSize = 3
	revision := m.source.Revision()
	listRemovals := func(entries [][]byte) ([][]byte, error) { return m.source.ListRemovals(entries, m.now) }
	if useEntrySet {
		var set EntrySet
		for cursor, first := 0, true; first || cursor != 0; first = false {
			var page [][]byte
			page, cursor = m.source.Page(cursor, pageSize, m.now)
			require.NoError(m.t, set.Add(page))
			for _, change := range m.mirror.DeleteUnchanged(page, m.now) {
				m.write(m.mirror.Revision(), change)
			}
			m.changeSource()
		}
		listRemovals = set.ListRemovals
	}
	applyPage := func(changes [][]byte) {
		if maxPageCount <= 0 {
			return
		}
		maxPageCount--
		for _, change := range changes {
			m.write(m.mirror.Revision(), change)
		}
		m.changeSource()
	}
	removeIfStale := func(entries [][]byte) {
		removals, err := listRemovals(entries)
		require.NoError(m.t, err)
		applyPage(removals)
	}
	var page [][]byte
	for cursor, first := 0, true; first || cursor != 0; first = false {
		page, cursor = m.mirror.ScanEntries(cursor, pageSize, m.now)
		removeIfStale(page)
	}
	for cursor, first := 0, true; first || cursor != 0; first = false {
		page, cursor = m.source.Page(cursor, pageSize, m.now)
		applyPage(m.mirror.DeleteUnchanged(page, m.now))
	}
	removeIfStale(m.mirror.ListPolicyEntries())
	if maxPageCount > 0 {
		m.write(revision, nil)
	}
}

func (m *mirrorFixture) catchUp() {
	for m.mirror.Revision() < m.source.Revision() {
		changes, retained := m.source.ChangesAfter(m.mirror.Revision(), 200, m.now)
		if !retained {
			m.resynchronize(math.MaxInt, m.random.IntN(2) == 0)
		}
		for _, change := range changes {
			m.write(m.mirror.Revision()+1, change)
		}
	}
}

func listEntries(c *Catalog, now limiter.Micros) (all []string) {
	changes, _ := c.Page(0, math.MaxInt, now)
	for _, data := range changes {
		change, _ := Decode(data)
		all = append(all, fmt.Sprintf("%+v", change))
	}
	slices.Sort(all)
	return all
}

func TestMirror_ConvergesAfterInterruptedResynchronizations(t *testing.T) {
	for seed := range uint64(50) {
		m := mirrorFixture{t: t, random: rand.New(rand.NewPCG(seed, 0)), source: NewCatalog(), mirror: NewCatalog(), now: start}
		m.source.EnableHistory()
		for range 12 {
			for range m.random.IntN(10) {
				m.changeSource()
			}
			switch m.random.IntN(3) {
			case 0:
				m.source.history = &history{} // As after a restart of the source.
			case 1:
				m.resynchronize(m.random.IntN(12), m.random.IntN(2) == 0)
			}
			m.catchUp()
			require.Equal(t, listEntries(m.source, m.now), listEntries(m.mirror, m.now), "seed %d", seed)
		}
	}
}

func TestHistory_EvictsOldestChanges(t *testing.T) {
	c := NewCatalog()
	c.EnableHistory()
	const changes = maxHistoryBytes / limiter.MaxKeyBytes
	for i := range changes {
		apply(t, c, &Change{Verb: Ban, Key: fmt.Appendf(nil, "%0*d", limiter.MaxKeyBytes, i)})
	}
	for revision, expected := range map[uint64]bool{0: false, changes / 2: true, changes: true, changes + 1: false} {
		_, retained := c.ChangesAfter(revision, 1, start)
		require.Equal(t, expected, retained, "revision %d", revision)
	}
}

func TestMirror_RejectsOutOfOrderChanges(t *testing.T) {
	c := NewCatalog()
	status := func(term, revision uint64, verb Verb) limiter.Status {
		result, _ := c.Apply(Mirror(term, revision, (&Change{Verb: verb, Key: []byte("k")}).Append(nil)), start)
		return result.Status
	}
	require.Equal(t, limiter.OK, status(2, 1, Ban))
	require.Equal(t, limiter.OK, status(2, 2, Unban))
	require.Equal(t, limiter.Rejected, status(1, 3, Ban), "from a deposed leader")
	require.Equal(t, limiter.Rejected, status(2, 1, Ban), "a late copy")
	require.Equal(t, limiter.Rejected, status(2, 4, Ban), "after a gap")
	require.Zero(t, c.Ban([]byte("k"), start).Left)
	require.EqualValues(t, 2, c.Revision())
}

func TestMirror_DeleteUnchangedKeepsOnlyDifferences(t *testing.T) {
	source, mirror := NewCatalog(), NewCatalog()
	for _, c := range []*Catalog{source, mirror} {
		apply(t, c, definition("p", "l"))
		apply(t, c, &Change{Verb: Ban, Key: []byte("k"), Prefix: true})
		for _, key := range []string{"unchanged", "changed"} {
			apply(t, c, &Change{Verb: Assign, Key: []byte(key), Policy: Policy{Name: "p"}, Overrides: []Override{{Label: "l", Count: 3}}})
		}
	}
	change := &Change{Verb: Assign, Key: []byte("changed"), Policy: Policy{Name: "p"}, Overrides: []Override{{Label: "l", Count: 4}}}
	apply(t, source, change)
	page, _ := source.Page(0, math.MaxInt, start)
	require.Equal(t, [][]byte{change.Append(nil)}, mirror.DeleteUnchanged(page, start))
}

func TestMirror_ListRemovalsRejectsNonEntries(t *testing.T) {
	for _, data := range [][]byte{nil, {0xff}, (&Change{Verb: Unban, Key: []byte("k")}).Append(nil)} {
		_, err := NewCatalog().ListRemovals([][]byte{data}, start)
		require.Error(t, err, "entry %q", data)
	}
}
