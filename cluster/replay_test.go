package cluster

import (
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// stalledFSM applies an entry when the channel is closed.
type stalledFSM struct {
	raft.FSM
	proceed chan struct{}
}

func (f stalledFSM) Apply(*raft.Log) any {
	<-f.proceed
	return nil
}

func TestReadingTheLogStaysJustAheadOfApplyingIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const last = 100
		log, proceed := pacedLog{raft.NewInmemStore(), new(replayPacer)}, make(chan struct{})
		for index := range uint64(last) {
			require.NoError(t, log.StoreLog(&raft.Log{Index: index + 1}))
		}
		go pacingFSM{stalledFSM{proceed: proceed}, log.pacer}.Apply(&raft.Log{Index: 1})
		synctest.Wait()
		var read atomic.Int64
		go func() {
			for log.GetLog(uint64(read.Load()+1), new(raft.Log)) == nil {
				read.Add(1)
			}
		}()
		synctest.Wait()
		assert.EqualValues(t, 1+readAhead, read.Load())
		close(proceed)
		synctest.Wait()
		assert.EqualValues(t, last, read.Load(), "an idle state machine holds no reader back")
	})
}
