package tests

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

const fencingKeyCount = 300

// copyDataDirectory restarts s, and returns a copy of its data directory.
func copyDataDirectory(t *testing.T, s *testbed.Server) string {
	t.Helper()
	copyPath := filepath.Join(t.TempDir(), "copy")
	s.Kill()
	require.NoError(t, os.CopyFS(copyPath, os.DirFS(s.DataDir())))
	start(t, s)
	return copyPath
}

// rollBackDataDirectory restarts s on a result of copyDataDirectory.
func rollBackDataDirectory(t *testing.T, s *testbed.Server, copyPath string) {
	t.Helper()
	wipe(t, s)
	require.NoError(t, os.Rename(copyPath, s.DataDir()))
	launch(t, s)
}

// requireFenced requires that s admits no exhausted key, from its first request on, and then reports the fence.
func requireFenced(t *testing.T, s *testbed.Server, state, remedy string) {
	t.Helper()
	require.Zero(t, allowed(peekFilled(t, s, fencingKeyCount)))
	awaitLog(t, s, remedy)
	require.Equal(t, "0", infoField(t, s, "ready"))
	client := connect(t, s)
	expect(t, client, "RL.CHECK bar log 1 1d", "(error) NOLEADER ...")
	expect(t, client, "FLUSHALL", "(error) ...")
	require.Contains(t, say(client, "RL.SHARD STATUS"), "fenced "+state)
}

func waitUntilStatusContains(t *testing.T, s *testbed.Server, text string) {
	t.Helper()
	client := connect(t, s)
	eventually(t, func() error {
		status := say(client, "RL.SHARD STATUS")
		return unless(strings.Contains(status, text), status)
	})
}

func requireBackupRestores(t *testing.T, s *testbed.Server) {
	t.Helper()
	restore(t, backUp(t, s), newServer(t))
}

func TestFencing_RolledBackShard(t *testing.T) {
	t.Parallel()
	for _, test := range []struct {
		name, shardName string
		shardIndex      int
		// shardCount is the number of shards at the time of the copy.
		shardCount int
	}{
		{"main before the first addition", "main", 0, 1},
		{"main before the second addition", "main", 0, 2},
		{"second shard before it gained slots", "s2", 1, 1},
	} {
		t.Run(test.name, func(t *testing.T) {
			t.Parallel()
			all := testbed.Cluster{startShard(t), startShard(t), startShard(t)}
			target := all[test.shardIndex]
			slotCounts := [][]int{{8192, 8192}, {5461, 5461, 5462}}
			var copyPath string
			for count := 1; count < len(all); count++ {
				if count == test.shardCount {
					copyPath = copyDataDirectory(t, target)
				}
				expect(t, connect(t, all[0]), fmt.Sprint("RL.SHARD ADD s", count+1, " ", all[count].PeerAddr), "OK")
				awaitSlots(t, all[:count+1], slotCounts[count-1]...)
			}
			fill(t, all[2], fencingKeyCount)
			keptCount := fencingKeyCount - keysOf(t, target)

			rollBackDataDirectory(t, target, copyPath)
			requireFenced(t, target, "stale", "RL.SHARD ADD "+test.shardName)
			waitUntilStatusContains(t, all[2], "fenced stale")
			require.Zero(t, allowed(peekFilled(t, all[2], fencingKeyCount)))
			require.Contains(t, fails(t, "backup", filepath.Join(t.TempDir(), "backup"), "--addr", all[2].Addr), "fenced")

			expect(t, connect(t, target), "RL.SHARD ADD "+test.shardName+" "+target.PeerAddr, "OK")
			start(t, all...)
			awaitSlots(t, all, slotCounts[1]...)
			requireServed(t, target, fencingKeyCount, keptCount)
			requireBackupRestores(t, all[2])
		})
	}
}

func TestFencing_LostMainReturnsAfterRecovery(t *testing.T) {
	t.Parallel()
	all := startShards(t, 1)
	lost := all[0]
	recovered := survivorOf(t, lost)
	start(t, recovered)
	addition := "RL.SHARD ADD main " + recovered.PeerAddr
	expect(t, connect(t, recovered), addition, "(error) ERR shard main is still served...")
	lost.Kill()
	expect(t, connect(t, recovered), addition, "OK")
	awaitSlots(t, testbed.Cluster{recovered, all[1]}, 8192, 8192)
	fill(t, recovered, fencingKeyCount)

	launch(t, lost)
	requireFenced(t, lost, "unlisted", "otherwise stop this cluster")
	requireFilled(t, all[1], fencingKeyCount)
}

func TestFencing_WipedShardIsReplaced(t *testing.T) {
	t.Parallel()
	for wipedIndex, name := range []string{"main", "s2"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			wiped, intact := startCluster(t), startShard(t)
			ordered := testbed.Cluster{intact, intact}
			ordered[wipedIndex] = wiped[0]
			client := connect(t, intact)
			expect(t, connect(t, ordered[0]), "RL.SHARD ADD s2 "+ordered[1].PeerAddr, "OK")
			awaitSlots(t, ordered, 8192, 8192)
			expect(t, client, "RL.POLICY SET p daily log 7 1d", "OK")
			expect(t, client, "RL.ASSIGN customer p", "OK")
			expect(t, client, "RL.BAN abuser", "OK")
			fill(t, intact, fencingKeyCount)

			wiped.Kill()
			for _, s := range wiped {
				wipe(t, s)
				launch(t, s)
			}
			requireFenced(t, wiped[0], "unlisted", "RL.SHARD REPLACE "+name)
			waitUntilStatusContains(t, intact, "fenced unlisted")

			expect(t, client, "RL.SHARD REPLACE "+name+" "+wiped[1].PeerAddr, "OK")
			start(t, wiped...)
			awaitSlots(t, ordered, 8192, 8192)
			for _, s := range ordered {
				requireServed(t, s, fencingKeyCount, keysOf(t, intact))
				expect(t, connect(t, s), "RL.PEEK abuser log 1 1d", "0 0 0 -1 0")
				expect(t, connect(t, s), "RL.PEEK customer", "1 7 ...")
			}
			requireBackupRestores(t, intact)
		})
	}
}

func TestFencing_ReplaceAtNewAddress(t *testing.T) {
	t.Parallel()
	all, replacement := startShards(t, 1), startShard(t)
	client := connect(t, all[0])
	expect(t, client, "RL.SHARD REPLACE s9 "+replacement.PeerAddr, `(error) ERR no shard is called "s9"...`)
	expect(t, client, "RL.SHARD REPLACE s2 "+replacement.PeerAddr, "(error) ERR shard s2 is still served...")
	all[1].Kill()
	expect(t, client, "RL.SHARD REPLACE s2 "+replacement.PeerAddr, "OK")
	expect(t, connect(t, replacement), "RL.CHECK foo log 1 1d", "1 ...")

	launch(t, all[1])
	expect(t, connect(t, all[1]), "RL.CHECK foo log 1 1d", "(error) NOLEADER ...")
	expect(t, client, "RL.SHARD REMOVE s2", "OK")
	awaitSlots(t, all[:1], 16384)
}

func TestFencing_SurvivorOfMainWithoutSlotMap(t *testing.T) {
	t.Parallel()
	main, second := startShard(t), startShard(t)
	fill(t, main, fencingKeyCount)
	survivor := survivorOf(t, main)
	expect(t, connect(t, main), "RL.SHARD ADD s2 "+second.PeerAddr, "OK")
	awaitSlots(t, testbed.Cluster{main, second}, 8192, 8192)
	expect(t, connect(t, second), "RL.BAN abuser", "OK")
	expect(t, connect(t, second), "RL.PEEK abuser log 1 1d", "0 0 0 -1 0")

	wipe(t, main)
	require.NoError(t, os.Rename(survivor.DataDir(), main.DataDir()))
	launch(t, main)
	expect(t, connect(t, main), "RL.CHECK foo log 1 1d", "(error) NOLEADER ...")
	expect(t, connect(t, main), "RL.SHARD REPLACE main "+main.PeerAddr, "OK")
	awaitSlots(t, testbed.Cluster{main, second}, 8192, 8192)
	requireServed(t, main, fencingKeyCount, fencingKeyCount)
	expect(t, connect(t, main), "RL.PEEK abuser log 1 1d", "0 0 0 -1 0")
}

func TestFencing_WipedBootstrapPeersOfLargerCluster(t *testing.T) {
	t.Parallel()
	peers := startCluster(t)
	for _, id := range []string{"n4", "n5"} {
		address := testbed.FreeAddr()
		joiner := newServer(t, "--node-id", id, "--join", "--raft-addr", address)
		launch(t, joiner)
		expect(t, connect(t, peers[0]), "RL.CLUSTER ADD "+id+" "+address, "OK")
		start(t, joiner)
	}
	peers.Kill()
	for _, s := range peers {
		wipe(t, s)
		s.Flags = append(s.Flags, "--request-timeout=1500ms")
		launch(t, s)
	}
	expect(t, connect(t, peers[0]), "RL.CHECK k log 1 1d", "(error) NOLEADER ...")
	for _, s := range peers {
		awaitLog(t, s, "lists this node as a member")
		require.Equal(t, "0", infoField(t, s, "ready"))
	}
}

func TestFencing_NormalBootstrapLogsNoClaim(t *testing.T) {
	t.Parallel()
	for _, s := range startCluster(t) {
		require.NotContains(t, s.Log(), "as a member")
	}
}

func TestRestore_StandardInput(t *testing.T) {
	t.Parallel()
	source, restored := startServer(t), newServer(t)
	plant(t, source, "stdin")
	backup, err := os.Open(backUp(t, source))
	require.NoError(t, err)
	defer backup.Close()
	command := exec.CommandContext(t.Context(), binary, "restore", "-", "--data-dir", restored.DataDir())
	command.Stdin = backup
	output, err := command.CombinedOutput()
	require.NoError(t, err, "%s", output)
	start(t, restored)
	verify(t, restored, "stdin")
}

func TestFencing_RemovedShard(t *testing.T) {
	t.Parallel()
	all := startShards(t, 1)
	fill(t, all[0], fencingKeyCount)
	expect(t, connect(t, all[0]), "RL.SHARD REMOVE s2", "OK")
	awaitSlots(t, all[:1], 16384)

	removed := connect(t, all[1])
	for _, command := range []string{"FLUSHALL", "RL.BAN k", "RL.BACKUP", "RL.SHARD REMOVE s9", "RL.SHARD ADD s2 " + all[1].PeerAddr} {
		expect(t, removed, command, "(error) ERR the shard is fenced as removed...")
	}
	require.Equal(t, "0", infoField(t, all[1], "ready"))
	requireFilled(t, all[1], fencingKeyCount)
	expect(t, removed, "CLUSTER INFO", "cluster_state:ok...")

	expect(t, connect(t, all[0]), "RL.SHARD ADD s2 "+all[1].PeerAddr, "OK")
	start(t, all...)
	awaitSlots(t, all, 8192, 8192)
}

func TestShardAdd_WrongAddress(t *testing.T) {
	t.Parallel()
	s := startShard(t)
	expect(t, connect(t, s), "RL.SHARD ADD s2 "+s.Addr, "(error) ERR no cluster answers at...")
}
