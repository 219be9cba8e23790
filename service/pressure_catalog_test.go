package service

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
	"github.com/limitkv/limitkv/internal/node"
)

const mib = 1 << 20

// catalogModel is a catalog on a node that has capacityBytes for it.
type catalogModel struct {
	limiter       catalogLimiter
	size          catalogBytes
	now           limiter.Micros
	capacityBytes int64
	// lagBytes of the catalog are not yet reflected in the free bytes.
	lagBytes int64
}

// growUntilRefused adds 1 KiB to part every 100 microseconds, and returns the bytes that were admitted.
func (m *catalogModel) growUntilRefused(part catalogPart) int64 {
	readFreeBytes := func() int64 { return max(0, m.capacityBytes-max(0, m.size.sum()-m.lagBytes)) }
	startBytes := m.size[part]
	for m.limiter.allowGrowth(part, m.size, m.now, readFreeBytes) {
		m.size[part] += 1 << 10
		m.now += 100
	}
	return m.size[part] - startBytes
}

func TestCatalogLimiter_LeavesMemoryForChecks(t *testing.T) {
	for _, lagBytes := range []int64{0, 10 * mib} {
		model := &catalogModel{capacityBytes: 24 * mib, lagBytes: lagBytes}
		require.InDelta(t, 18*mib, model.growUntilRefused(partAssignments), mib/2, "lag of %d bytes", lagBytes)
		require.InDelta(t, minAllowanceBytes, model.growUntilRefused(partBans), 2<<10)
		require.InDelta(t, minAllowanceBytes, model.growUntilRefused(partPolicies), 2<<10)

		model.lagBytes = 0
		model.now += limiter.Hour
		require.Zero(t, model.growUntilRefused(partAssignments), "time does not renew the allowance")
		model.size[partAssignments] -= 8 * mib
		require.Greater(t, model.growUntilRefused(partAssignments), int64(7*mib), "removals free memory")
	}
}

func TestCatalogLimiter_AdmitsSomeAssignmentsDuringAKeyFlood(t *testing.T) {
	model := &catalogModel{size: catalogBytes{partAssignments: mib}}
	require.InDelta(t, minAllowanceBytes, model.growUntilRefused(partAssignments), 8<<10)
	model.capacityBytes = 24 * mib
	model.now += 2 * capacityWindow
	require.Greater(t, model.growUntilRefused(partAssignments), int64(16*mib), "the flood has ended")
}

func TestMinFreeBytes(t *testing.T) {
	newShard := func(freeBytes int64, ready bool) node.Shard {
		return node.Shard{Status: node.Status{Mode: node.Cluster, Room: freeBytes, Ready: ready}}
	}
	large := newShard(500, true)
	require.EqualValues(t, 20, minFreeBytes([]node.Shard{large, newShard(20, true)}))
	require.EqualValues(t, 0, minFreeBytes([]node.Shard{large, newShard(0, true)}))
	require.EqualValues(t, 500, minFreeBytes([]node.Shard{large, newShard(0, false)}), "an unreachable shard")
	require.EqualValues(t, unknownBytes, minFreeBytes([]node.Shard{{Status: node.Status{Mode: node.InMemory, Ready: true}}}))
}

func newAssignment(key string) *policy.Change {
	return &policy.Change{Verb: policy.Assign, Key: []byte(key), Policy: policy.Policy{Name: policy.Allow}}
}

func TestClassifyChange(t *testing.T) {
	catalog := policy.NewCatalog()
	prefix := newAssignment("prefix:")
	prefix.Prefix = true
	temporary := newAssignment("existing")
	temporary.For = limiter.Hour
	for _, change := range []*policy.Change{newAssignment("existing"), prefix} {
		_, changed := catalog.Apply(change.Append(nil), limiter.Day)
		require.True(t, changed)
	}
	for change, expected := range map[*policy.Change]bool{
		newAssignment("existing"): false, prefix: false, temporary: true,
		newAssignment("new"): true, newAssignment("prefix:"): true, newAssignment("prefix:key"): true,
		{Verb: policy.Unassign, Key: []byte("existing")}:       false,
		{Verb: policy.Ban, Key: []byte("first")}:               false,
		{Verb: policy.Set, Policy: policy.Policy{Name: "new"}}: true,
	} {
		_, grows := classifyChange(change, catalog, limiter.Day)
		require.Equal(t, expected, grows, "%s %s", change.Verb, change.Key)
	}
}

func TestCheckCatalogFits(t *testing.T) {
	catalog := policy.NewCatalog()
	require.NoError(t, CheckCatalogFits(catalog, 0))
	for i := range 1000 {
		catalog.Apply(newAssignment(fmt.Sprintf("%01000d", i)).Append(nil), limiter.Day)
	}
	require.ErrorContains(t, CheckCatalogFits(catalog, mib), "1.0 MiB free")
	require.NoError(t, CheckCatalogFits(catalog, 16*mib))
}
