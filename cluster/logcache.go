package cluster

import (
	"slices"
	"sync"

	"github.com/hashicorp/raft"
)

const (
	// The cache covers a follower that is a moment behind. Beyond cachedBytes it holds only the
	// latest append and the entry before it, which Raft is about to read.
	cachedEntries = 64
	cachedBytes   = 1 << 20
)

// logCache keeps the end of the log in memory. Unlike raft.LogCache, it is bounded in bytes.
type logCache struct {
	raft.LogStore

	mu sync.Mutex
	// entries have consecutive indexes.
	entries []*raft.Log
	// appended is cleared by each call of shrinkIfIdle.
	appended bool
}

// GetLog implements raft.LogStore.
func (c *logCache) GetLog(index uint64, entry *raft.Log) error {
	cached := c.find(index)
	if cached == nil {
		return c.LogStore.GetLog(index, entry)
	}
	*entry = *cached
	return nil
}

func (c *logCache) find(index uint64) *raft.Log {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.entries) == 0 || index < c.entries[0].Index || index > c.entries[len(c.entries)-1].Index {
		return nil
	}
	return c.entries[index-c.entries[0].Index]
}

// StoreLog implements raft.LogStore.
func (c *logCache) StoreLog(entry *raft.Log) error { return c.StoreLogs([]*raft.Log{entry}) }

// StoreLogs implements raft.LogStore.
func (c *logCache) StoreLogs(entries []*raft.Log) error {
	if err := c.LogStore.StoreLogs(entries); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if n := len(c.entries); n > 0 && c.entries[n-1].Index+1 != entries[0].Index {
		c.keepLast(0)
	}
	c.entries, c.appended = append(c.entries, entries...), true
	fitting, bytes := 0, 0
	for _, entry := range slices.Backward(c.entries) {
		bytes += len(entry.Data)
		if bytes > cachedBytes || fitting == cachedEntries {
			break
		}
		fitting++
	}
	c.keepLast(max(fitting, len(entries)+1))
	return nil
}

func (c *logCache) keepLast(n int) { c.entries = slices.Delete(c.entries, 0, max(0, len(c.entries)-n)) }

// DeleteRange implements raft.LogStore. Raft deletes only the start or the end of the log.
func (c *logCache) DeleteRange(from, to uint64) error {
	c.mu.Lock()
	c.entries = slices.DeleteFunc(c.entries, func(e *raft.Log) bool { return from <= e.Index && e.Index <= to })
	c.mu.Unlock()
	return c.LogStore.DeleteRange(from, to)
}

// shrinkIfIdle lets go of the entries if none has been added since the last call. It keeps the last,
// which an idle leader reads many times a second.
func (c *logCache) shrinkIfIdle() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.appended {
		c.keepLast(1)
	}
	c.appended = false
}
