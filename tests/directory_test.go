package tests

import (
	"bytes"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

// damage is a change to one file, and what the server must then say. An edit that returns nil removes the file.
type damage struct {
	name, file string
	edit       func(data []byte) []byte
	complaint  string
}

func replacing(old, with string) func([]byte) []byte {
	return func(data []byte) []byte { return bytes.ReplaceAll(data, []byte(old), []byte(with)) }
}

func raisingFormat(data []byte) []byte {
	return regexp.MustCompile(`"format":\d+`).ReplaceAll(data, []byte(`"format":99`))
}

func halving(data []byte) []byte { return data[:len(data)/2] }
func emptying([]byte) []byte     { return []byte{} }
func removing([]byte) []byte     { return nil }

// checkDamage gives each of the damages to a copy of a directory that has data in its snapshot and its log.
func checkDamage(t *testing.T, describe func(*testing.T) *testbed.Server, damages []damage) {
	source, sound := startServer(t), describe(t)
	plant(t, source, "snapshot")
	restore(t, backUp(t, source), sound)
	start(t, sound)
	plant(t, sound, "log")
	require.NoError(t, sound.Stop())

	for _, d := range damages {
		t.Run(d.name, func(t *testing.T) {
			s := describe(t)
			require.NoError(t, os.CopyFS(s.DataDir(), os.DirFS(sound.DataDir())))
			path := dataFiles(t, s, d.file)[0]
			data := readFile(t, path)
			if edited := d.edit(data); edited == nil {
				require.NoError(t, os.Remove(path))
			} else {
				require.False(t, bytes.Equal(data, edited), "nothing was damaged")
				require.NoError(t, os.WriteFile(path, edited, 0o600))
			}
			before := fingerprints(t, s)
			assert.Regexp(t, d.complaint, refusal(t, s))
			after := fingerprints(t, s)
			assert.Equal(t, before, after)
		})
	}
}

func TestDamageStopsASingleNode(t *testing.T) {
	t.Parallel()
	checkDamage(t, func(t *testing.T) *testbed.Server { return newServer(t) }, []damage{
		{"changed log", logFiles, replacing("log:fixed", "log:faxed"), "log-.*corrupt"},
		{"changed end of the log", logFiles, replacing("log:reset", "log:resat"), "log-.*corrupt"},
		{"synced log cut short", logFiles, func(data []byte) []byte { return data[:200] }, "log-.*corrupt"},
		{"no log", logFiles, removing, "log-.*missing"},
		{"empty log", logFiles, emptying, "log-.*cut short"},
		{"changed snapshot", snapshotFile, replacing("snapshot:fixed", "snapshot:faxed"), "snapshot.*corrupt"},
		{"half a snapshot", snapshotFile, halving, "snapshot.*corrupt"},
		{"no snapshot", snapshotFile, removing, "snapshot"},
		{"half a description", metaFile, halving, "limitkv.json.*corrupt"},
		{"no description", metaFile, removing, "limitkv.json.*missing"},
		{"newer directory", metaFile, raisingFormat, "99 is newer.*upgrade"},
		{"newer snapshot", snapshotFile, replacing("LKVS\x03", "LKVS\x63"), "99 is newer.*upgrade"},
		{"newer log", logFiles, replacing("LKVL\x03", "LKVL\x63"), "99 is newer.*upgrade"},
	})
}

func TestDamageStopsAClusterNode(t *testing.T) {
	t.Parallel()
	checkDamage(t, func(t *testing.T) *testbed.Server { return newLoneNode(t, "n1") }, []damage{
		{"empty votes", raftVotesFile, emptying, "corrupt.*raft.db is gone"},
		{"no snapshot", raftSnapshotFile, removing, "snapshot"},
		{"changed log", raftLogFile, replacing("log:fixed", "log:faxed"), "raft/log/.*corrupt"},
		{"no log", raftLogFile, removing, "corrupt.*raft/log/.* is gone"},
		{"empty log", raftLogFile, emptying, "raft/log/.*corrupt"},
		{"no votes", raftVotesFile, removing, "corrupt.*raft.db is gone"},
		{"changed snapshot", raftSnapshotFile, replacing("snapshot:fixed", "snapshot:faxed"), "snapshot"},
		{"newer directory", metaFile, raisingFormat, "99 is newer.*upgrade"},
	})
}

func TestDirectoryOfAnotherIsLeftAlone(t *testing.T) {
	t.Parallel()
	single, member := newServer(t), newSoleMember(t)
	start(t, single, member)
	refused := func(owner, intruder *testbed.Server, complaint string) {
		t.Helper()
		intruder.Flags = append(intruder.Flags, "--data-dir", owner.DataDir())
		before := fingerprints(t, owner)
		assert.Regexp(t, complaint, refusal(t, intruder))
		assert.Equal(t, before, fingerprints(t, owner))
	}
	refused(single, newServer(t), "in use by another limitkv")

	for _, s := range []*testbed.Server{single, member} {
		plant(t, s, "a")
		require.NoError(t, s.Stop())
	}
	refused(single, newSoleMember(t), "belongs to a single node.*limitkv restore")
	refused(member, newServer(t), `belongs to cluster node "n1".*limitkv restore`)
	refused(member, newJoiner(t, "n2"), `belongs to node "n1", not "n2"`)

	start(t, single, member)
	verify(t, single, "a")
	verify(t, member, "a")
}

func TestASingleNodeThatLostItsLogsDoesNotStart(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	plant(t, s, "a")
	s.Kill()
	logs := dataFiles(t, s, logFiles)
	for _, log := range slices.Backward(logs) {
		require.NoError(t, os.Remove(log))
		assert.Regexp(t, "log-.*missing", refusal(t, s))
	}
	require.NoError(t, os.Remove(dataFiles(t, s, metaFile)[0]))
	assert.Regexp(t, "limitkv.json.*missing", refusal(t, s))
}

func TestANodeThatLostItsRaftFilesCannotHelpToForgetACharge(t *testing.T) {
	t.Parallel()
	c := startCluster(t)
	leader, followers := leaderOf(t, c)
	amnesiac, behind := followers[0], followers[1]
	behind.Kill()
	expect(t, connect(t, leader), "RL.CHECK once log 1 1d", "1 1 0 0 #")
	c.Kill()

	require.NoError(t, os.RemoveAll(filepath.Join(amnesiac.DataDir(), "raft")))
	launch(t, behind)
	assert.Regexp(t, "raft.db is gone.*empty the directory", refusal(t, amnesiac))

	// Emptied, it is a new node, and the charge comes back with the node that has it.
	wipe(t, amnesiac)
	start(t, c...)
	expect(t, connect(t, amnesiac), "RL.CHECK once log 1 1d", "0 1 0 # #")
}

func TestASingleNodeUpgradesAndTheOldReleaseThenLeavesItAlone(t *testing.T) {
	t.Parallel()
	s := newServer(t)
	runOld(t, s)
	start(t, s)
	plantWithPolicies(t, s, "old")
	s.Kill()

	s.Binary = binary
	start(t, s)
	plantWithPolicies(t, s, "new")
	s.Kill()

	runOld(t, s)
	before := fingerprints(t, s)
	assert.Contains(t, refusal(t, s), "format version 3 is newer")
	assert.Equal(t, before, fingerprints(t, s))

	s.Binary = binary
	start(t, s)
	verifyWithPolicies(t, s, "old", "new")
}
