package cluster

import (
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/limitkv/limitkv/cluster/peer"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/background"
)

const (
	pollEvery = 100 * time.Millisecond
	// staleAfter is how long a poll may take, and how long its report is believed.
	staleAfter = time.Second
)

// remote is another node, and what was last heard from it.
type remote struct {
	*peer.Client
	last    atomic.Pointer[datedReport]
	polling atomic.Bool
	// lost is set if the last poll failed. Only a change of it is logged, and a follower needs it set
	// to take its leader for dead.
	lost atomic.Bool
}

type datedReport struct {
	Report
	// asked is when the report was asked for. It is zero if a later poll has failed.
	asked time.Time
	// The report was made between these two readings of this node's elapsed clock.
	earliest, latest limiter.Micros
}

// fresh returns the node's report if it is recent, and otherwise nil. The receiver may be nil.
func (r *remote) fresh() *Report {
	if r == nil {
		return nil
	}
	if last := r.last.Load(); last != nil && time.Since(last.asked) < staleAfter {
		return &last.Report
	}
	return nil
}

// peerSet polls the other nodes, and keeps their latest reports.
type peerSet struct {
	group     *background.Group
	transport *peer.Transport
	// elapsed reads the time since this process started.
	elapsed func() limiter.Micros
	// heard is told of each report, with the reading of elapsed from before it was asked for.
	heard func(report *Report, earliest limiter.Micros)
	// notify, if set, may send a request to a node after each successful periodic poll of it.
	notify func(polled *remote, report *Report)

	// byAddress is replaced, never changed.
	byAddress atomic.Pointer[map[string]*remote]
}

func (ps *peerSet) all() map[string]*remote {
	if m := ps.byAddress.Load(); m != nil {
		return *m
	}
	return nil
}

// at returns the node at a member's address, or nil. It may be another incarnation.
func (ps *peerSet) at(member raft.Server) *remote { return ps.all()[plain(member.Address)] }

// reportOf returns a recent report from this very member, or nil.
func (ps *peerSet) reportOf(member raft.Server) *Report {
	if report := ps.at(member).fresh(); report != nil && report.ID == member.ID {
		return report
	}
	return nil
}

// lastOf returns the latest report from a member's address, however old, or nil.
func (ps *peerSet) lastOf(member raft.Server) *datedReport {
	if r := ps.at(member); r != nil {
		return r.last.Load()
	}
	return nil
}

// reportsOf returns the recent reports of some members. This node has none.
func (ps *peerSet) reportsOf(members []raft.Server) (reports []*Report) {
	for _, member := range members {
		if report := ps.reportOf(member); report != nil {
			reports = append(reports, report)
		}
	}
	return reports
}

// worstPressure returns the worst memory pressure among those of some members that are up.
func (ps *peerSet) worstPressure(members []raft.Server) (worst limiter.Pressure) {
	for _, report := range ps.reportsOf(members) {
		worst = max(worst, min(report.Pressure, limiter.NoGrowth))
	}
	return worst
}

// pollAll makes these addresses the set, and starts a poll of each that has none running.
func (ps *peerSet) pollAll(addresses []string) {
	previous, next := ps.all(), map[string]*remote{}
	for _, address := range addresses {
		next[address] = previous[address]
		if next[address] == nil {
			next[address] = &remote{Client: ps.transport.NewClient(address)}
		}
	}
	ps.byAddress.Store(&next)
	for address, r := range previous {
		if next[address] == nil {
			r.HangUp()
		}
	}
	for _, r := range next {
		if r.polling.CompareAndSwap(false, true) {
			ps.group.Go(func() {
				defer r.polling.Store(false)
				if report := ps.poll(r); report != nil && ps.notify != nil {
					ps.notify(r, report)
				}
			})
		}
	}
}

// poll asks a node for its report, and returns nil if it gives none.
func (ps *peerSet) poll(r *remote) *Report {
	asked, earliest := time.Now(), ps.elapsed()
	report, err := ps.fetch(r.Client)
	wasLost := r.lost.Swap(err != nil)
	if err != nil {
		if last := r.last.Load(); last != nil {
			r.last.Store(&datedReport{Report: last.Report, earliest: last.earliest, latest: last.latest})
		}
		if !wasLost && ps.group.Context().Err() == nil {
			slog.Warn("cannot reach a peer", "address", r.Address, "error", err)
		}
		return nil
	}
	if wasLost {
		slog.Info("reached a peer", "address", r.Address)
	}
	r.last.Store(&datedReport{report, asked, earliest, ps.elapsed()})
	ps.heard(&report, earliest)
	return &report
}

// pollMember returns a new report from this very member, or nil.
func (ps *peerSet) pollMember(member raft.Server) *Report {
	if r := ps.at(member); r != nil {
		if report := ps.poll(r); report != nil && report.ID == member.ID {
			return report
		}
	}
	return nil
}

// pollStranger asks a node that is not in the set for its report.
func (ps *peerSet) pollStranger(address string) (Report, error) {
	client := ps.transport.NewClient(address)
	defer client.HangUp()
	return ps.fetch(client)
}

// fetch hangs up on a node that is slow to report, which also ends every other call to it.
func (ps *peerSet) fetch(client *peer.Client) (Report, error) {
	if err := client.Connect(); err != nil {
		return Report{}, err
	}
	defer time.AfterFunc(staleAfter, client.HangUp).Stop()
	return askReport.Call(ps.group.Context(), client, true)
}
