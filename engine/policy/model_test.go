package policy

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine/calendar"
	"github.com/limitkv/limitkv/engine/limiter"
)

// model is the reference implementation of a catalog: a list of the entries in force, which every operation scans.
type model struct {
	labels  map[string][]string
	entries []modelEntry
}

type modelEntry struct {
	Change
	expiry limiter.Micros
}

func (m *model) deleteEntries(matches func(*modelEntry) bool) (count int) {
	count = len(m.entries)
	m.entries = slices.DeleteFunc(m.entries, func(e modelEntry) bool { return matches(&e) })
	return count - len(m.entries)
}

func hasUnknownLabel(labels []string, c *Change) bool {
	return slices.ContainsFunc(c.Overrides, func(o Override) bool { return !slices.Contains(labels, o.Label) })
}

func (e *modelEntry) hasScope(verb Verb, c *Change) bool {
	return e.Verb == verb && e.Prefix == c.Prefix && e.Network == c.Network && string(e.Key) == string(c.Key)
}

// covers reports whether the entry applies to a whole key, or to every key of a prefix or network.
func (e *modelEntry) covers(scope *Change) bool {
	suffix, hasPrefix := strings.CutPrefix(string(scope.Key), string(e.Key))
	switch {
	case !e.Prefix:
		return e.hasScope(e.Verb, scope)
	case !e.Network.IsValid() || !hasPrefix:
		return hasPrefix
	case scope.Prefix:
		return suffix == "" && e.Network.Bits() <= scope.Network.Bits() && e.Network.Overlaps(scope.Network)
	}
	if network, err := netip.ParsePrefix(suffix); err == nil {
		return network.Bits() == 64 && e.Network.Overlaps(network)
	}
	address, _ := netip.ParseAddr(suffix)
	return e.Network.Contains(address)
}

// findAssignments returns the assignments that cover scope, in order of precedence.
func (m *model) findAssignments(scope *Change) (found []modelEntry) {
	for _, e := range m.entries {
		if e.Verb == Assign && e.covers(scope) {
			found = append(found, e)
		}
	}
	slices.SortFunc(found, func(a, b modelEntry) int {
		return cmp.Or(cmp.Compare(flagIf(a.Prefix, 1), flagIf(b.Prefix, 1)), b.Network.Bits()-a.Network.Bits(), len(b.Key)-len(a.Key),
			a.Network.Addr().Compare(b.Network.Addr()), cmp.Compare(b.For, a.For))
	})
	return found
}

func findModelDate(assignments []modelEntry) calendar.Date {
	for _, e := range assignments {
		if e.From != 0 || e.For == 0 || e.NoFrom {
			return e.From
		}
	}
	return 0
}

func (m *model) applyDefinition(c *Change) (count int, ok bool) {
	var labels []string
	for _, l := range c.Policy.Limits {
		labels = append(labels, l.Label)
	}
	for _, e := range m.entries {
		if e.Verb == Assign && e.Policy.Name == c.Policy.Name && (c.Verb == Delete || hasUnknownLabel(labels, &e.Change)) {
			return 0, false
		}
	}
	oldLabels, exists := m.labels[c.Policy.Name]
	for oldIndex, label := range oldLabels {
		// The index of a label determines its time zone.
		if index := slices.Index(labels, label); c.KeepUsage && index >= 0 && index != oldIndex {
			return 0, false
		}
	}
	if c.Verb == Delete {
		delete(m.labels, c.Policy.Name)
		return int(flagIf(exists, 1)), true
	}
	m.labels[c.Policy.Name] = labels
	return 1, true
}

func (m *model) apply(c *Change, now limiter.Micros) (count int, ok bool) {
	m.deleteEntries(func(e *modelEntry) bool { return e.For != 0 && e.expiry <= now })
	labels, exists := m.labels[c.Policy.Name]
	switch {
	case c.Verb == Set || c.Verb == Delete:
		return m.applyDefinition(c)
	case c.Verb == Unassign:
		return m.deleteEntries(func(e *modelEntry) bool { return e.hasScope(Assign, c) && (e.For != 0 || !c.Temporary) }), true
	case c.Verb == Unban:
		return m.deleteEntries(func(e *modelEntry) bool { return e.hasScope(Ban, c) }), true
	case c.Verb == Assign && (!exists || hasUnknownLabel(labels, c)):
		return 0, false
	}
	added := modelEntry{*c, now + c.For}
	if c.KeepFrom && c.For == 0 {
		added.From = findModelDate(m.findAssignments(c))
	}
	m.deleteEntries(func(e *modelEntry) bool {
		replaced := e.hasScope(c.Verb, c) && (c.Verb == Ban || (e.For == 0) == (c.For == 0))
		if replaced && c.KeepFrom && (e.From != 0 || e.NoFrom) {
			added.From = e.From
			added.NoFrom = e.NoFrom
		}
		return replaced
	})
	m.entries = append(m.entries, added)
	return 1, true
}

// describeKey returns the remaining ban of key, its policy, and the date and count of each limit.
func (m *model) describeKey(key string, now limiter.Micros) string {
	scope := &Change{Key: []byte(key)}
	var banned limiter.Micros
	for _, e := range m.entries {
		switch {
		case e.Verb != Ban || !e.covers(scope):
		case e.For == 0 || banned == limiter.Never:
			banned = limiter.Never
		default:
			banned = max(banned, e.expiry-now)
		}
	}
	assignments := m.findAssignments(scope)
	if len(assignments) == 0 {
		return fmt.Sprint(banned)
	}
	policyName := assignments[0].Policy.Name
	overrides := assignments[0].Overrides
	for i := 1; i < len(assignments) && assignments[i-1].InheritOverrides && assignments[i].Policy.Name == policyName; i++ {
		overrides = slices.Concat(overrides, assignments[i].Overrides)
	}
	description := fmt.Sprint(banned, " ", policyName)
	for _, label := range m.labels[policyName] {
		count := uint64(10)
		if i := slices.IndexFunc(overrides, func(o Override) bool { return o.Label == label }); i >= 0 {
			count = overrides[i].Count
		}
		description += fmt.Sprintf(" %d:%d", findModelDate(assignments), count)
	}
	return description
}

func describeKey(c *Catalog, key string, now limiter.Micros) string {
	var plan Plan
	description := fmt.Sprint(c.Ban([]byte(key), now).Left)
	if !c.Plan([]byte(key), now, &plan) {
		return description
	}
	description += " " + plan.Policy.Name
	for i := range plan.Policy.Limits {
		var l Limit
		plan.SetLimit(&l, i)
		description += fmt.Sprintf(" %d:%d", l.Window.From, l.Count)
	}
	return description
}

func pickRandom[T any](r *rand.Rand, values ...T) T { return values[r.IntN(len(values))] }

func generateLetters(r *rand.Rand, minLength, maxLength int) (letters string) {
	for range minLength + r.IntN(maxLength-minLength+1) {
		letters += pickRandom(r, "a", "b")
	}
	return letters
}

// generateKey returns letters, or letters and an address. The letters are hexadecimal digits, so that a key can be
// split into a prefix and an IPv6 address in several ways.
func generateKey(r *rand.Rand) string {
	if r.IntN(2) == 0 {
		return generateLetters(r, 1, 4)
	}
	return generateLetters(r, 0, 1) +
		pickRandom(r, "10.0.0.1", "10.0.1.1", "11.0.0.1", "10.0.0.0/24", "b::/64", "b::1", "b::2", "b:0:0:1::/64", "ab::/64")
}

func generateChange(r *rand.Rand) *Change {
	name := fmt.Sprint("p", r.IntN(3))
	labels := []string{"x", "y", "z"}[r.IntN(2):][:1+r.IntN(2)]
	c := &Change{Verb: pickRandom(r, Set, Delete, Assign, Assign, Assign, Unassign, Unassign, Unassign, Ban, Unban, Unban)}
	if c.Verb == Set || c.Verb == Delete {
		c.Policy.Name = name
		if c.Verb == Set {
			c = definition(name, labels...)
			c.KeepUsage = r.IntN(2) == 0
		}
		return c
	}
	switch r.IntN(3) {
	case 0:
		c.Key = []byte(generateKey(r))
	case 1:
		c.Key = []byte(generateLetters(r, 0, 3))
		c.Prefix = true
	default:
		c.Key = []byte(generateLetters(r, 0, 1))
		c.Prefix = true
		c.Network = netip.MustParsePrefix(pickRandom(r, "0.0.0.0/0", "10.0.0.0/8", "10.0.0.0/24", "10.0.0.1/32",
			"::/0", "b::/64", "b::/126", "b::1/128", "b::2/128", "ab::/16"))
	}
	c.Temporary = r.IntN(2) == 0
	if c.Verb == Ban || r.IntN(3) > 0 {
		c.For = limiter.Micros(r.IntN(200)) * limiter.Second
	}
	if c.Verb == Assign {
		c.Policy.Name = name
		c.From = pickRandom[calendar.Date](r, 0, 0, 0, 1, calendar.MaxDate)
		c.KeepFrom = c.From == 0 && r.IntN(2) == 0
		c.NoFrom = c.From == 0 && !c.KeepFrom && c.For != 0 && r.IntN(2) == 0
		c.InheritOverrides = c.For != 0 && r.IntN(4) > 0
		for _, label := range labels[:r.IntN(len(labels)+1)] {
			c.Overrides = append(c.Overrides, Override{Label: label, Count: r.Uint64N(100)})
		}
	}
	return c
}

func reloadCatalog(t testing.TB, c *Catalog, now limiter.Micros) *Catalog {
	loaded := NewCatalog()
	c.Snapshot().Each(now, func(change []byte) { require.NoError(t, loaded.Load(change, now)) })
	return loaded
}

func TestCatalog_MatchesModel(t *testing.T) {
	for seed := range uint64(10) {
		r := rand.New(rand.NewPCG(seed, 0))
		c := NewCatalog()
		m := &model{labels: map[string][]string{}}
		now := start
		snapshot, snapshotTime, snapshotContents := c.Snapshot(), now, []string(nil)
		for step := range 2500 {
			now += limiter.Micros(r.IntN(4)) * limiter.Second
			change := generateChange(r)
			checkErr := c.Check(change, now)
			result, _ := c.Apply(change.Append(nil), now)
			count, ok := m.apply(change, now)
			require.Equal(t, [2]bool{ok, ok}, [2]bool{result.Status == limiter.OK, checkErr == nil}, "seed %d step %d: %+v", seed, step, change)
			require.EqualValues(t, count, result.Limit, "seed %d step %d: %+v", seed, step, change)
			key := generateKey(r)
			require.Equal(t, m.describeKey(key, now), describeKey(c, key, now), "seed %d step %d: %s", seed, step, key)
			checkPlainPolicies(t, c, now, key, generateKey(r), generateKey(r), key)

			if step%50 == 0 {
				c.Sweep(now)
			}
			if step%500 == 0 {
				require.Equal(t, snapshotContents, contents(snapshot, snapshotTime), "a snapshot has changed")
				expected, revision := contents(c.Snapshot(), now), c.Revision()
				c = reloadCatalog(t, c, now)
				snapshot, snapshotTime = c.Snapshot(), now
				snapshotContents = contents(snapshot, now)
				require.ElementsMatch(t, expected, snapshotContents)
				require.Equal(t, revision, c.Revision())
			}
		}
	}
}

func FuzzChange(f *testing.F) {
	r := rand.New(rand.NewPCG(1, 1))
	for range 40 {
		f.Add(generateChange(r).Append(nil))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		change, err := Decode(data)
		if err != nil {
			return
		}
		again, err := Decode(change.Append(nil))
		require.NoError(t, err)
		require.Equal(t, change, again)
		op := limiter.Op{Kind: limiter.Configure, Change: data}
		require.Equal(t, change.MinVersion(), op.MinVersion())

		c := NewCatalog()
		apply(t, c, definition("p0", "x", "y"))
		c.Apply(data, start)
		require.Equal(t, contents(c.Snapshot(), start), contents(reloadCatalog(t, c, start).Snapshot(), start))
	})
}

func FuzzNetworkLookup(f *testing.F) {
	f.Add("198.51.100.0/24", "198.51.100.7")
	f.Add("2001:db8::1", "2001:db8::/64")
	f.Add("::ffff:10.0.0.0/104", "::FFFF:10.1.2.3")
	f.Add("2001:db8::/32", "2001%3Adb8%3A%3A1")
	f.Add("::/0", "fe80::1%eth0")
	f.Fuzz(func(t *testing.T, networkText, suffix string) {
		network, ok := ParseNetwork(networkText)
		if !ok {
			return
		}
		m := newKeyMap(banEnds)
		ban := Change{Verb: Ban, Key: []byte("ip:"), Prefix: true, Network: network}
		decoded, err := Decode(ban.Append(nil))
		require.NoError(t, err)
		require.Equal(t, ban, decoded)
		m.store(&ban, []byte{0}, start)

		decodedSuffix := strings.ReplaceAll(suffix, "%3A", ":")
		address, _ := netip.ParseAddr(decodedSuffix)
		keyNetwork, _ := netip.ParsePrefix(decodedSuffix)
		isAddress := !strings.ContainsAny(address.Zone(), zoneDelimiters)
		expected := isAddress && network.Contains(address.WithZone("").Unmap()) || keyNetwork.Bits() == 64 && network.Overlaps(keyNetwork)
		require.Equal(t, expected, len(m.findLongestMatch([]byte("ip:"+suffix))) > 0)
	})
}
