package tests

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

const (
	maxMemory     = 64 * mib
	maxMemoryFlag = "--max-memory=64MiB"
	// leastMemory makes a cluster quick to fill.
	leastMemory, leastMemoryFlag = 32 * mib, "--max-memory=32MiB"
	nearMaxMemory                = maxMemory * 6 / 5
)

// The kernel's names for resident memory.
const (
	residentNow  = "VmRSS"
	residentPeak = "VmHWM"
	// residentOwn leaves out mapped files.
	residentOwn = "RssAnon"
)

func resident(t *testing.T, s *testbed.Server, name string) int64 {
	t.Helper()
	_, rest, _ := strings.Cut(string(readFile(t, fmt.Sprintf("/proc/%d/status", s.PID()))), name+":")
	var kib int64
	_, err := fmt.Sscan(rest, &kib)
	require.NoError(t, err)
	return kib << 10
}

// flood sends calls until it has got nothing but OOM for so long, and returns how many were allowed.
func flood(t *testing.T, s *testbed.Server, refusedFor time.Duration, command func(i int) string) (admitted int) {
	t.Helper()
	const batch, most = 1000, 10_000_000
	conn, lastAdmitted := dial(t, s.Addr), time.Now()
	for sent := 0; ; sent += batch {
		require.Less(t, admitted, most, "memory never ran out")
		got := conn.exchange(pipeline(sent, batch, command))
		yes := allowed(got)
		require.Equal(t, batch, yes+strings.Count(got, "-OOM "), "%.200q", got)
		switch {
		case yes > 0:
			admitted, lastAdmitted = admitted+yes, time.Now()
		case time.Since(lastAdmitted) >= refusedFor:
			return admitted
		default:
			time.Sleep(10 * time.Millisecond)
		}
	}
}

func floodKey(i int) string { return fmt.Sprintf("flood:%058d", i) }

// settled is by when the server has collected its garbage, which can cause OOM for a moment, and measured again.
const settled = 1500 * time.Millisecond

// requireNewKeysAllowed checks count new keys of a rule that no flood uses, each with an ID.
func requireNewKeysAllowed(t *testing.T, conn socket, first, count int) {
	t.Helper()
	got := conn.exchange(pipeline(first, count, func(i int) string { return fmt.Sprint("RL.CHECK unrelated:", i, " token 5 1d ID a") }))
	require.Equal(t, count, allowed(got), "after %d unrelated keys: %.200q", first, got)
}

// testIDFlood fills memory with IDs of idBytes on the existing keys of one rule. Before, during and
// after the refusals, only that rule's requests with a new ID may get OOM.
func testIDFlood(t *testing.T, s *testbed.Server, idBytes int) {
	const batchSize, refusedBatchCount = 1000, 60
	withoutID := func(i int) string { return fmt.Sprint("RL.CHECK busy:", i%batchSize, " fixed 100000000 366d") }
	withID := func(i int) string { return fmt.Sprintf("%s KEEP 1d ID %0*d", withoutID(i), idBytes, i) }
	conn := dial(t, s.Addr)
	require.Equal(t, batchSize, allowed(conn.exchange(pipeline(0, batchSize, withoutID))))
	for batch, refusedBatches := 0, 0; refusedBatches < refusedBatchCount; batch++ {
		require.Less(t, batch, 10_000, "no ID was refused")
		got := conn.exchange(pipeline(batch*batchSize, batchSize, withID))
		refusedCount := strings.Count(got, "-OOM ")
		require.Equal(t, batchSize, allowed(got)+refusedCount, "%.200q", got)
		if refusedCount > 0 {
			refusedBatches++
		}
		requireNewKeysAllowed(t, conn, batch, 1)
	}
	require.Equal(t, batchSize, allowed(conn.exchange(pipeline(0, batchSize, withoutID))))
	require.Equal(t, batchSize, allowed(conn.exchange(pipeline(0, batchSize, withID))), "retries of stored IDs")
	awaitLog(t, s, `rule="fixed 100000000 366d" resource=ids`)
}

func TestMemory_IDFlood(t *testing.T) {
	t.Parallel()
	testIDFlood(t, startServer(t, maxMemoryFlag, "--in-memory"), 128)
}

// testAssignmentImport assigns keys of keyBytes through s until it has refused many batches. Checks,
// bans, policies and changes of existing assignments must still be served.
func testAssignmentImport(t *testing.T, s *testbed.Server, keyBytes int) {
	const batchSize, refusedBatchCount = 500, 50
	formatKey := func(i int) string { return fmt.Sprintf("%0*d", keyBytes, i) }
	client := connect(t, s)
	conn := dial(t, s.Addr)
	expect(t, client, "RL.POLICY SET plan calls token 5 1d", "OK")
	assignedCount := 0
	for batch, refusedBatches := 0, 0; refusedBatches < refusedBatchCount; batch++ {
		require.Less(t, assignedCount*(keyBytes+20), maxMemory, "no assignment was refused")
		got := conn.exchange(pipeline(batch*batchSize, batchSize, func(i int) string { return "RL.ASSIGN " + formatKey(i) + " plan" }))
		refusedCount := strings.Count(got, "-OOM ")
		require.Equal(t, batchSize, strings.Count(got, "+OK")+refusedCount, "%.200q", got)
		assignedCount += batchSize - refusedCount
		if refusedCount > 0 {
			refusedBatches++
		}
	}
	t.Logf("%d assignments of %d-byte keys were accepted", assignedCount, keyBytes)
	require.Greater(t, assignedCount*(keyBytes+40), maxMemory/16)
	awaitLog(t, s, "resource=assignments")

	for first := 0; first < 5000; first += batchSize {
		requireNewKeysAllowed(t, conn, first, batchSize)
	}
	expect(t, client, "RL.CHECK "+formatKey(0), "1 5 4 0 #")
	expect(t, client, "RL.POLICY SET other calls token 9 1d", "OK")
	expect(t, client, "RL.ASSIGN "+formatKey(1)+" other", "OK")
	expect(t, client, "RL.UNASSIGN "+formatKey(2), "1")
	got := conn.exchange(pipeline(0, 1100, func(i int) string { return fmt.Sprint("RL.BAN banned:", i) }))
	require.Equal(t, 1100, strings.Count(got, "+OK"), "%.200q", got)
}

func TestMemory_AssignmentImport(t *testing.T) {
	t.Parallel()
	testAssignmentImport(t, startServer(t, maxMemoryFlag, "--in-memory"), 500)
}
