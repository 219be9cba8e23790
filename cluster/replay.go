package cluster

import (
	"sync/atomic"

	"github.com/hashicorp/raft"
)

const (
	// maxAppendEntries is how many entries Raft sends to a follower, or hands to the state machine,
	// at once. All of them are in memory together.
	maxAppendEntries = 16
	// readAhead is how far reading the log may run ahead of applying it.
	readAhead = maxAppendEntries / 2
)

// replayPacer keeps a backlog out of memory. A node that restarts learns at once that its whole log
// is committed, and Raft would read all of that much faster than it is applied.
type replayPacer struct {
	// applying is the index of the entry being applied, or 0.
	applying atomic.Uint64
	ended    broadcast
}

// awaitTurn returns when the state machine is near index, or has nothing to do.
func (p *replayPacer) awaitTurn(index uint64) {
	for {
		ended := p.ended.wait()
		if at := p.applying.Load(); at == 0 || index <= at+readAhead {
			return
		}
		<-ended
	}
}

// pacedLog is a log whose readers wait their turn.
type pacedLog struct {
	raft.LogStore
	pacer *replayPacer
}

// GetLog implements raft.LogStore.
func (l pacedLog) GetLog(index uint64, entry *raft.Log) error {
	l.pacer.awaitTurn(index)
	return l.LogStore.GetLog(index, entry)
}

// pacingFSM tells a pacer how far it is.
type pacingFSM struct {
	raft.FSM
	pacer *replayPacer
}

// Apply implements raft.FSM.
func (f pacingFSM) Apply(entry *raft.Log) any {
	f.pacer.applying.Store(entry.Index)
	defer f.pacer.ended.fire()
	defer f.pacer.applying.Store(0)
	return f.FSM.Apply(entry)
}
