package cluster

import "sync/atomic"

// broadcast wakes everyone who waits for the next change of something.
type broadcast struct{ next atomic.Pointer[chan struct{}] }

// wait returns a channel that is closed by the next fire.
func (b *broadcast) wait() <-chan struct{} {
	for {
		if next := b.next.Load(); next != nil {
			return *next
		}
		b.next.CompareAndSwap(nil, new(make(chan struct{})))
	}
}

func (b *broadcast) fire() {
	if next := b.next.Swap(nil); next != nil {
		close(*next)
	}
}
