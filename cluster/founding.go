package cluster

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/hashicorp/raft"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/internal/format"
)

var errSeedUnused = errors.New("this node has restored data, but its cluster is already running: " +
	"to restore, stop all nodes and empty the others' directories; to join, empty this one")

// startOrFound starts Raft now if the node has state or is to be added, and otherwise once
// a cluster exists.
func (n *Node) startOrFound() error {
	storage := n.config.Storage
	hasState, err := raft.HasExistingState(storage, storage, storage.SnapshotStore())
	if err != nil {
		return err
	}
	if hasState {
		return n.startRaft()
	}
	seed, err := storage.Seed()
	switch {
	case err != nil:
		return err
	case seed != nil && n.config.Join:
		return errSeedUnused
	case seed != nil:
		n.seedDigest = strconv.FormatUint(seed.Digest(), 16)
	case n.config.Join:
		return n.startRaft()
	case n.config.Peers[n.config.ID] == "":
		return errors.New("it is empty, so the node needs --peers to found a cluster or --join to be added to one")
	case len(n.config.Peers) == 1:
		// Nobody can tell a first start from a wiped founder of a cluster that has since grown.
		slog.Warn("this node is empty and --peers lists no other, so it waits for a cluster that knows it; " +
			"to found a new one, stop it, empty its data directory and run limitkv init")
		return n.startRaft()
	}
	n.group.Go(func() {
		if err := n.awaitCluster(seed); err != nil {
			n.config.Fatal(err)
		}
	})
	return nil
}

// awaitCluster waits until a cluster exists, founding it if that falls to this node, and starts Raft.
func (n *Node) awaitCluster(seed *engine.Engine) error {
	start := time.Now()
	lastUnclaimed := start
	for said := ""; n.group.Sleep(pollEvery / 4); {
		if claim := n.fencing.claim.Load(); claim != nil && claim.Leading && seed == nil && !n.hasClusterAmongPeers() {
			return n.startRaft() // That leader adds this node again.
		}
		founders := map[string]*Report{n.config.ID: new(n.report())}
		for name, address := range n.config.Peers {
			report := n.peers.all()[address].fresh()
			switch {
			case report == nil:
			case report.Empty:
				founders[name] = report
			case len(report.Members) == 0: // It is installing its first snapshot.
			case seed != nil && !slices.Contains(report.Members, n.server.id):
				return errSeedUnused
			default:
				n.fencing.unseeded.Store(report.Unseeded)
				return n.startRaft()
			}
		}
		founder, err := chooseFounder(n.config.Peers, founders)
		if founder == n.config.ID && seed != nil && seed.Version() > commonVersion(founders) {
			founder, err = "", fmt.Errorf("the restored data has format version %d: upgrade limitkv on all of --peers", seed.Version())
		}
		unseeded := founder == "" || founders[founder].Seed == ""
		if claimErr := n.checkUnclaimed(founders); unseeded && claimErr != nil {
			founder = ""
			// In a normal bootstrap, the bootstrap node's claim can precede its first report with state.
			if time.Since(lastUnclaimed) >= claimLogDelay {
				err = claimErr
			}
		} else {
			lastUnclaimed = time.Now()
		}
		if err != nil && err.Error() != said {
			said = err.Error()
			slog.Info("waiting to found the cluster", "reason", said)
		}
		if founder == n.config.ID && (!unseeded || time.Since(start) >= bootstrapDelay) {
			n.fencing.unseeded.Store(unseeded)
			if err := n.writeFirstSnapshot(founders, seed); err != nil {
				return err
			}
			return n.startRaft()
		}
	}
	return nil
}

// hasClusterAmongPeers reports whether one of --peers has state.
func (n *Node) hasClusterAmongPeers() bool {
	for _, polled := range n.peers.all() {
		if report := polled.fresh(); report != nil && !report.Empty {
			return true
		}
	}
	return false
}

// chooseFounder says which node founds the cluster, given the reports of the empty nodes. All of
// peers must be up and empty, so that a wiped node cannot found a second cluster. The founder is
// the first by name of those with restored data, or else of all.
func chooseFounder(peers map[string]string, reports map[string]*Report) (founder string, err error) {
	names := slices.Sorted(maps.Keys(peers))
	for _, name := range names {
		switch report := reports[name]; {
		case report == nil:
			return "", fmt.Errorf("%s has not answered", name)
		case plain(report.ID) != name:
			return "", fmt.Errorf("the node at the address of %s calls itself %s", name, plain(report.ID))
		case !maps.Equal(report.Peers, peers):
			return "", fmt.Errorf("%s has another --peers, or --join", name)
		case report.Seed == "":
		case founder == "":
			founder = name
		case report.Seed != reports[founder].Seed:
			return "", fmt.Errorf("%s and %s were restored from different data", founder, name)
		}
	}
	if founder == "" {
		return names[0], nil
	}
	return founder, nil
}

// commonVersion returns the highest format version that all founders support.
func commonVersion(founders map[string]*Report) format.Version {
	common := format.Latest
	for _, report := range founders {
		common = min(common, orV1(report.Supports))
	}
	return common
}

// writeFirstSnapshot founds the cluster. The snapshot has the members and any restored state.
// This node then wins the first election, as the only one with a configuration.
func (n *Node) writeFirstSnapshot(founders map[string]*Report, seed *engine.Engine) error {
	var members raft.Configuration
	for _, name := range slices.Sorted(maps.Keys(founders)) {
		id := founders[name].ID
		members.Servers = append(members.Servers, raft.Server{ID: id, Address: serverAddress(n.config.Peers[name], id)})
	}
	if seed == nil {
		seed = engine.NewAt(commonVersion(founders))
	}
	if err := n.config.Storage.RaiseFormat(seed.Version()); err != nil {
		return err
	}
	_, encoder := raft.NewInmemTransport("") // Create wants one, for a field that Raft no longer reads.
	sink, err := n.config.Storage.SnapshotStore().Create(raft.SnapshotVersionMax, 1, 1, members, 1, encoder)
	if err != nil {
		return err
	}
	first := newSnapshot(seed.Cut(), snapshotHeader{cluster: incarnationOf(n.server.id)}, func(int64) {})
	if err := first.Persist(sink); err != nil {
		return errors.Join(err, sink.Cancel())
	}
	if err := sink.Close(); err != nil {
		return err
	}
	slog.Info("founded the cluster", "members", len(members.Servers), "version", seed.Version())
	return nil
}
