package policy

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine/calendar"
	"github.com/limitkv/limitkv/engine/limiter"
)

const start = 1_800_000_000 * limiter.Second

func definition(name string, labels ...string) *Change {
	c := &Change{Verb: Set, Policy: Policy{Name: name}}
	for i, label := range labels {
		window := calendar.Window{Period: calendar.Month, Zone: fmt.Sprint("Etc/GMT+", i+1)}
		c.Policy.Limits = append(c.Policy.Limits, Limit{Label: label, Count: 10, Window: window})
	}
	return c
}

func assigning(key, policy string) *Change {
	return &Change{Verb: Assign, Key: []byte(key), Policy: Policy{Name: policy}}
}

func apply(t testing.TB, c *Catalog, change *Change) {
	if result, _ := c.Apply(change.Append(nil), start); result.Status != limiter.OK {
		t.Fatal(change.Validate(), c.Check(change, start))
	}
}

func contents(s *Snapshot, at limiter.Micros) (changes []string) {
	s.Each(at, func(change []byte) { changes = append(changes, string(change)) })
	return changes
}

// checkPlainPolicies requires that a policy found for one of several keys is that key's whole plan.
// It returns how many were found.
func checkPlainPolicies(t *testing.T, c *Catalog, now limiter.Micros, texts ...string) (found int) {
	keys, policies := make([][]byte, len(texts)), make([]*Policy, len(texts))
	for i, text := range texts {
		keys[i] = []byte(text)
	}
	custom := c.PlainPolicies(keys, now, policies, nil)
	for i, p := range policies {
		if p == nil {
			continue
		}
		var plan Plan
		require.True(t, c.Plan(keys[i], now, &plan) && plan.Policy == p && plan.Ends == 0, texts[i])
		found++
		if plan.Customized() {
			want := CustomLimit{Key: i}
			plan.SetLimit(&want.Limit, 0)
			require.Len(t, p.Limits, 1)
			require.Equal(t, want, custom[0])
			custom = custom[1:]
		}
	}
	require.Empty(t, custom)
	return found
}

func TestKeysWithPlainAssignmentsAreFoundTogether(t *testing.T) {
	c := NewCatalog()
	// The IDs of so many policies take one byte or two.
	const policies, keys = 200, 300 * BatchKeys
	for i := range policies {
		apply(t, c, definition(fmt.Sprint("p", i), "x"))
	}
	var texts []string
	for i := range keys {
		texts = append(texts, fmt.Sprint("plain", i), fmt.Sprint("unassigned", i))
		change := assigning(texts[2*i], fmt.Sprint("p", i%policies))
		change.From, change.Overrides = calendar.Date(i%3), []Override{{Label: "x", Count: uint64(i)}}[:i%2]
		apply(t, c, change)
	}
	for some := range slices.Chunk(texts, BatchKeys) {
		require.Equal(t, BatchKeys/2, checkPlainPolicies(t, c, start, some...))
	}
}

func TestKeysUnderPlainPrefixesAreFoundTogether(t *testing.T) {
	c := NewCatalog()
	apply(t, c, definition("p", "x"))
	for prefix, lasts := range map[string]limiter.Micros{"api:": 0, "api:trial:": limiter.Hour} {
		change := assigning(prefix, "p")
		change.Prefix, change.For = true, lasts
		apply(t, c, change)
	}
	require.Equal(t, 2, checkPlainPolicies(t, c, start, "api:a", "api:", "api", "api:trial:a"))
}

func TestAKeyIsPlainAgainWhenItsTemporaryAssignmentHasEnded(t *testing.T) {
	c := NewCatalog()
	apply(t, c, definition("p", "x"))
	apply(t, c, assigning("k", "p"))
	apply(t, c, &Change{Verb: Assign, Key: []byte("k"), Policy: Policy{Name: Allow}, For: limiter.Hour})
	require.Zero(t, checkPlainPolicies(t, c, start+limiter.Hour-1, "k"))
	require.Equal(t, 1, checkPlainPolicies(t, c, start+limiter.Hour, "k"))
}

func TestAKeyIsFoundBehindAnotherNameWithItsHash(t *testing.T) {
	for _, other := range []name{{key: []byte("kez")}, {key: []byte("key"), prefix: true}} {
		m, key := newKeyMap(banEnds), name{key: []byte("key")}
		hash := m.hash(key)
		shard := m.rebuild(m.shard(hash), 100, 0)
		shard.slots[shard.home(hash)] = slotContent(hash, shard.append(other, []byte{1}, 0))
		m.put(key, []byte{2}, 0)
		var values [BatchKeys][]byte
		m.getAll([][]byte{key.key}, &values)
		assert.Equal(t, []byte{2}, values[0])
	}
}

func TestWhatHasEndedGivesItsMemoryBack(t *testing.T) {
	c := NewCatalog()
	for i := range 5000 {
		key := fmt.Append(nil, i)
		apply(t, c, &Change{Verb: Ban, Key: key, Prefix: i%2 == 0, For: limiter.Hour})
		apply(t, c, &Change{Verb: Assign, Key: key, Policy: Policy{Name: Allow}, For: limiter.Hour * limiter.Micros(i%2)})
	}
	c.Sweep(start + limiter.Hour + limiter.Minute)
	assigned, banned := c.Counts()
	require.Equal(t, [2]int{2500, 0}, [2]int{assigned, banned})
	require.Empty(t, *c.bans.prefixLengths.Load())
}

func TestCatalog_SweepShrinksAfterRemovals(t *testing.T) {
	c := NewCatalog()
	const keyCount = 20_000
	for _, verb := range []Verb{Ban, Unban} {
		for i := range keyCount {
			apply(t, c, &Change{Verb: verb, Key: fmt.Appendf(nil, "%0100d", i)})
		}
	}
	peakBytes := c.SizeBytes()
	c.Sweep(start)
	require.Less(t, c.SizeBytes(), peakBytes/4)
}

func TestLookupsAlwaysFindAKeyThatIsBeingMovedBetweenPolicies(t *testing.T) {
	c := NewCatalog()
	apply(t, c, assigning("k", Allow))
	done := make(chan struct{})
	var readers sync.WaitGroup
	readers.Go(func() {
		var plan Plan
		for assert.True(t, c.Plan([]byte("k"), start, &plan)) {
			select {
			case <-done:
				return
			default:
			}
		}
	})
	for i := range 5000 {
		apply(t, c, definition(fmt.Sprint("p", i), "x"))
		apply(t, c, assigning("k", fmt.Sprint("p", i)))
		apply(t, c, &Change{Verb: Delete, Policy: Policy{Name: fmt.Sprint("p", i-1)}})
	}
	close(done)
	readers.Wait()
}

func TestAnAssignmentTakesAtMost100BytesBeyondItsKey(t *testing.T) {
	const keys, keyBytes = 100_000, 40
	c := NewCatalog()
	apply(t, c, definition(strings.Repeat("p", MaxNameBytes), "monthly"))
	for i := range 3 * keys {
		change := assigning(fmt.Sprintf("%0*d", keyBytes, i%keys), strings.Repeat("p", MaxNameBytes))
		change.From, change.Overrides = 20_000, []Override{{Label: "monthly", Count: 150_000}}
		apply(t, c, change)
	}
	total := 0
	for shard := range shardCount {
		table := c.assignments.shards[shard].Load()
		total += cap(table.arena) + 8*cap(table.slots)
	}
	require.LessOrEqual(t, total/keys-keyBytes, 100)
}
